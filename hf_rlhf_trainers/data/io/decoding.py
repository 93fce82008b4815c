"""A file's bytes as text and lines for the parsers, in whichever encoding."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import filterfalse, islice
from pathlib import Path
from typing import NamedTuple, TextIO

import chardet

from ..errors import short
from ..fields import MAX_ROW_SIZE

CHUNK = 1 << 16  # Decoding megabytes at a time leaves holes in the heap that add up to the file's size.
TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_SIZE:,} characters"
_SAMPLE_LINES = 1000
_UNDECODED = re.compile("[\udc80-\udcff]")
_ENCODINGS = ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp874", "cp932", "gb18030", "cp949", "cp950"]
_ENCODINGS += [f"cp{page}" for page in range(1250, 1258)]


class ParsedRow(NamedTuple):
    """A row and the line that it starts on (0 if unknown), or why it could not be parsed."""

    line: int
    fields: object = None
    error: str = ""


def open_text(path: Path, encoding: str) -> TextIO:
    """The file with any line ending as a newline. Bytes that do not decode spoil only their own row."""
    return path.open(encoding=encoding, errors="surrogateescape")


def limited_lines(file: TextIO) -> Iterator[str | None]:
    """The file's lines, with None for one that is too long to hold."""
    while line := file.readline(MAX_ROW_SIZE + 1):
        if len(line) <= MAX_ROW_SIZE or line.endswith("\n"):
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = file.readline(CHUNK)


def find_encoding(path: Path, fallback: str | None, say: Callable[[str], None]) -> str:
    """The file's encoding. If that is not Unicode, it is `fallback`, or else a guess among Windows' code pages."""
    with path.open("rb") as file:
        if b"\0" not in (sample := file.read(CHUNK)):  # ASCII says nothing of the encoding, and may go on for long.
            file.seek(0)
            lines = filterfalse(bytes.isascii, iter(partial(file.readline, CHUNK), b""))
            sample = b"".join(islice(lines, _SAMPLE_LINES))
            text = sample.decode(errors="surrogateescape")
            if 2 * len(_UNDECODED.findall(text)) <= len(text) - len(text.encode("ascii", "ignore")):
                return "utf-8-sig"  # A few stray bytes then spoil only their own rows.
    guesses = chardet.detect_all(sample, ignore_threshold=True, include_encodings=_ENCODINGS)
    # A few letters fit several code pages about as well, and then the most common one is meant.
    best = max(guesses, key=lambda guess: guess["confidence"] + 0.015 * (guess["encoding"] == "Windows-1252"))
    encoding = best["encoding"] or "utf-8"
    if encoding.lower().startswith("utf"):
        return encoding
    if fallback:
        return fallback
    example = short("".join(re.findall(r".{0,15}[^\0-\x7f].{0,25}", sample.decode(encoding, "replace"))[:1]))
    say(f"it is not UTF-8, so it is read as {encoding}. If {example} is wrong, set `data_encoding`")
    return encoding
