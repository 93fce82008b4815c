"""What the parsers of text files share."""

from collections.abc import Iterator
from typing import NamedTuple, TextIO

from ..values import MAX_ROW_SIZE
from .decoding import CHUNK

TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_SIZE:,} characters"


class ParsedRow(NamedTuple):
    """A row and the line that it starts on (0 if unknown), or why it could not be parsed."""

    line: int
    fields: object = None
    error: str = ""


def limited_lines(file: TextIO) -> Iterator[str | None]:
    """The file's lines, with None for one that is too long to hold."""
    while line := file.readline(MAX_ROW_SIZE + 1):
        if len(line) <= MAX_ROW_SIZE or line.endswith("\n"):
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = file.readline(CHUNK)
