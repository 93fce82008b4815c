"""Telling a user's mistake, which gets one line, from a fault of ours, which keeps its traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..data.errors import DataError


class UsageError(Exception):
    """An option or a model cannot be used."""


@contextmanager
def setting_up() -> Iterator[None]:
    """While options are read and models opened, a bad value or an unreadable file is the user's to mend."""
    try:
        yield
    except DataError:
        raise
    except (ValueError, OSError, ModuleNotFoundError) as error:
        raise UsageError(" ".join(str(error).split())) from error
