"""JSON Lines, a JSON array, or indented objects one after another, read a row at a time."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import TextIO

from ..errors import DataError, short
from ..fields import MAX_ROW_SIZE
from .decoding import CHUNK, TOO_LARGE, ParsedRow, limited_lines

_WRAPPERS = ("data", "rows", "records", "examples", "items")
_BLANK = " \t\n\ufeff\x1a"  # Joined files have byte-order marks inside, and DOS ends a file with Ctrl-Z.
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_PANDAS_START = re.compile(r'\{\s*"[^"]*"\s*:\s*\{\s*"\d+"\s*:')
_GAP = re.compile(f"[{_BLANK},]*")


def json_rows(file: TextIO) -> Iterator[ParsedRow]:
    """The file's rows. Its content says which form it has, since `.json` is used for all of them."""
    opening = file.read(CHUNK).lstrip(_BLANK)
    file.seek(0)
    if _PANDAS_START.match(opening) and (rows_of_columns := _column_rows(file)) is not None:
        return rows_of_columns
    file.seek(0)
    spans_lines = re.match(r'\[|\{\s*\n|\{\s*"\w+"\s*:\s*\[\s*\n', opening)
    rows = _Scanner(file).rows() if spans_lines else _line_rows(file)
    first = list(islice(rows, 2))
    if len(first) == 1 and isinstance(only := first[0].fields, dict):
        wrapped = [only[key] for key in _WRAPPERS if isinstance(only.get(key), list)]
        if len(wrapped) == 1 and all(isinstance(row, dict) for row in wrapped[0]):
            first = [ParsedRow(0, row) for row in wrapped[0]]
    return chain(first, rows)


def _column_rows(file: TextIO) -> Iterator[ParsedRow] | None:
    """As pandas writes a table by default: one object, in which each column maps the rows' indices to their cells."""
    try:
        columns, end = _DECODER.raw_decode(text := file.read().strip(_BLANK))
    except (ValueError, RecursionError):
        return None
    if end < len(text) or not all(isinstance(cells, dict) for cells in columns.values()):
        return None
    indices = dict.fromkeys(index for cells in columns.values() for index in cells)
    return (ParsedRow(0, {name: cells.get(index) for name, cells in columns.items()}) for index in indices)


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        seen: set[str] = set()
        repeated = next(key for key, _ in pairs if key in seen or seen.add(key))  # type: ignore[func-returns-value]
        raise DataError(f"the key {short(repeated)} appears twice; expected it once")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _describe(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        found = error.doc[error.pos : error.pos + 30].partition("\n")[0]
        reason = error.msg.removesuffix(" at")
        return f"found {short(found) if found else 'the end of the line'}; expected JSON ({reason})"
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)


def _line_rows(file: TextIO) -> Iterator[ParsedRow]:
    for number, line in enumerate(limited_lines(file), 1):
        if line is None:
            yield ParsedRow(number, error=TOO_LARGE)
        elif text := line.strip(_BLANK).removesuffix(","):
            try:
                yield ParsedRow(number, _DECODER.decode(text))
            except (ValueError, RecursionError) as error:
                yield ParsedRow(number, error=_describe(error))


class _Scanner:
    """Reads values that may span lines. After an error nothing shows where the next row starts, so it is final."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.text, self.position, self.line = file, "", 0, 1

    def rows(self) -> Iterator[ParsedRow]:
        closing = "]" if self._next_character() == "[" else ""
        self._advance(self.position + len(closing))
        while (character := self._next_character()) != closing:
            if not character:
                raise DataError(f"line {self.line}: the file ends before the array does, so it is incomplete")
            yield ParsedRow(self.line, self._value())
        self._advance(self.position + len(closing))
        if self._next_character():
            raise DataError(
                f"line {self.line}: found more text after the array; expected one array of objects, or one object per "
                "line"
            )

    def _next_character(self) -> str:
        while True:
            gap = _GAP.match(self.text, self.position)
            self._advance(gap.end() if gap else self.position)
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def _value(self) -> object:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                cut_short = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated string")
                line = self.line + self.text.count("\n", self.position, error.pos)
                if cut_short and len(self.text) - self.position > MAX_ROW_SIZE:
                    raise DataError(f"line {self.line}: {TOO_LARGE}") from None
                if not (cut_short and self._read_more()):
                    raise DataError(f"line {line}: {_describe(error)}") from None
            except (ValueError, RecursionError) as error:
                raise DataError(f"line {self.line}: {_describe(error)}") from None
            else:
                if end - self.position > MAX_ROW_SIZE:
                    raise DataError(f"line {self.line}: {TOO_LARGE}")
                self._advance(end)
                return value

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        more = self.file.read(max(CHUNK, len(self.text) - self.position))  # A long row is parsed again each time.
        self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)
