"""Saying what is wrong with data, without letting the data act on a terminal."""

import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager

# Control characters but for tab and newline, line separators, overrides of the writing direction, lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SHORT = reprlib.Repr()
_SHORT.maxstring, _SHORT.maxlist, _SHORT.maxlevel = 60, 12, 3


class DataError(ValueError):
    """A row or a dataset cannot be used. The message says which, and why."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


@contextmanager
def naming(source: str) -> Iterator[None]:
    """Put the name of a file or a dataset before what is wrong with it."""
    try:
        yield
    except DataError as error:
        separator = "," if str(error).startswith("line ") else ":"
        raise DataError(f"{source}{separator} {error}.") from None


def printable(text: str) -> str:
    """`text` with the characters that a terminal would obey spelled as Python escapes."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def short(value: object) -> str:
    """A `repr` that fits in a message."""
    return _SHORT.repr(value)


def unexpected(column: str, value: object, expected: str) -> DataError:
    """The error for a field that holds the wrong thing."""
    return DataError(f"`{column}` holds {short(value)}; expected {expected}")


@contextmanager
def naming_row(place: str) -> Iterator[None]:
    """Have a `DataError` that describes a row say where that row is."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{place}: {error}.") from None
