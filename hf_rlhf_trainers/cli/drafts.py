"""Replacing a file in one step."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yield a hidden draft to write, which then becomes `file`. After a kill or an error, `file` is as it was."""
    draft = file.with_name(f".{file.name}")
    try:
        yield draft
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
