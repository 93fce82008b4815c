"""CSV and TSV files, whose cells stay as they were typed."""

import ast
import csv
import json
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TextIO

from ..columns import plain_name
from ..errors import DataError, short, unexpected
from ..layouts import EXPECTED_LAYOUTS
from ..messages import ROLES
from ..values import MAX_ROW_SIZE
from .lines import TOO_LARGE, ParsedRow, limited_lines

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # With one column, a comma is text whether or not its cell is quoted.
_HEADER_SEARCH_LINES = 50
_MESSAGES_START = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']""")
_NUMPY_SEPARATOR = re.compile(r"\}\n \{")


@dataclass(frozen=True)
class Table:
    """How a file is laid out.

    Attributes:
        header: The columns' names.
        header_line: The line that holds them, from 1.
        delimiter: What separates cells.
        spaced: Whether a space follows each delimiter.
        quoted: Whether quotation marks enclose cells, or are only text.
    """

    header: tuple[str, ...]
    header_line: int
    delimiter: str
    spaced: bool = False
    quoted: bool = True

    @classmethod
    def find(cls, file: TextIO, wanted: Collection[str]) -> "Table":
        """Take as the header the line that has most of the `wanted` names, under whichever delimiter."""
        lines = [line or "" for line in islice(limited_lines(file), _HEADER_SEARCH_LINES)]
        candidates = [table for number, line in enumerate(lines, 1) for table in _as_headers(line, number)]
        if not candidates:
            raise DataError("it has no rows")

        def matches(table: Table) -> int:
            return len({plain_name(name) for name in table.header} & {*wanted})

        table = max(candidates, key=lambda table: (matches(table), -table.header_line, len(table.header)))
        if not matches(table):
            found = short(list(max(candidates[: 3 * len(_DELIMITERS)], key=lambda table: len(table.header)).header))
            raise DataError(f"found the header {found}; expected {EXPECTED_LAYOUTS}")
        names = [name for name in table.header if name]
        if repeated := [name for name in names if names.count(name) > 1 and plain_name(name) in wanted]:
            raise DataError(f"line {table.header_line}: the header has {repeated[0]!r} twice; expected it once")
        return table if len(table.header) > 1 else replace(table, delimiter=_NO_DELIMITER)

    def rows(self, file: TextIO) -> Iterator[ParsedRow]:
        """The rows below the header, but for blank ones and repeats of the header."""
        table = self
        # Spreadsheets quote the cells of a TSV file, and most programs do not.
        if self.delimiter == "\t" and not self._is_regular(file) and replace(self, quoted=False)._is_regular(file):
            table = replace(self, quoted=False)
        return (table._row(line, cells) for line, cells in table._cells(file))

    def _is_regular(self, file: TextIO) -> bool:
        with suppress(DataError):
            return all(self._fits(cells) for _, cells in self._cells(file))
        return False

    def _fits(self, cells: list[str]) -> bool:
        named = max(index for index, name in enumerate(self.header) if name) + 1
        return len(cells) >= named and not "".join(cells[named:]).strip()

    def _cells(self, file: TextIO) -> Iterator[tuple[int, list[str]]]:
        file.seek(0)
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        lines = _refusing_long(islice(limited_lines(file), self.header_line, None))
        reader = csv.reader(lines, delimiter=self.delimiter, quoting=quoting, skipinitialspace=self.spaced, strict=True)
        while True:
            line = self.header_line + reader.line_num + 1
            try:
                with _cells_of_any_size():
                    cells = next(reader, None)
            except DataError as error:
                raise DataError(f"line {line}: {error}") from None
            except csv.Error as error:  # Final, because nothing shows where the next row starts.
                cause = f"{TOO_LARGE}, or a quoted cell is not closed" if "limit" in str(error) else _QUOTING
                raise DataError(f"line {line}: {cause}") from None
            if cells is None:
                return
            if "".join(cells).strip(" \t\x1a") and tuple(cell.strip(" \ufeff") for cell in cells) != self.header:
                yield line, cells

    def _row(self, line: int, cells: list[str]) -> ParsedRow:
        if not self._fits(cells):
            advice = f"; a cell that holds {self.delimiter!r} or a line break must be in double quotes"
            problem = f"found {len(cells)} cells, {short(cells)}; expected {len(self.header)}, as in the header{advice}"
            return ParsedRow(line, problem=problem)
        try:
            named = zip(self.header, cells, strict=False)
            return ParsedRow(line, {name: _text_or_messages(cell, name) for name, cell in named if name})
        except DataError as error:
            return ParsedRow(line, problem=str(error))


_QUOTING = 'a quoted cell is not closed, or goes on after its closing quote; inside a cell, write " as ""'


def _as_headers(line: str, number: int) -> Iterator[Table]:
    for delimiter in _DELIMITERS if line.strip() else ():
        spaced = delimiter in line and line.count(delimiter) == line.count(f"{delimiter} ")
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=spaced))
            yield Table(tuple(cell.strip() for cell in cells), number, delimiter, spaced)


def _refusing_long(lines: Iterable[str | None]) -> Iterator[str]:
    for line in lines:
        if line is None:
            raise DataError(TOO_LARGE)
        yield line


@contextmanager
def _cells_of_any_size() -> Iterator[None]:
    """The csv module's limit, 131,072 characters, is one setting for the whole process."""
    previous = csv.field_size_limit(MAX_ROW_SIZE)
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def _text_or_messages(cell: str, column: str) -> Any:
    """A cell that spells out messages, in JSON or as pandas and `datasets` write them, is those messages."""
    if not _MESSAGES_START.match(cell):
        return cell
    for parse in (json.loads, _python_literal):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(cell)
            items = value if isinstance(value, list) else [value]
            return value if any(map(_is_message, items)) else cell
    if cell.lstrip().startswith("[") and re.search(r"""["'](user|human|assistant|gpt)["']""", cell):
        raise unexpected(column, cell, "these messages to be complete JSON")
    return cell


def _python_literal(cell: str) -> Any:
    with warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval(_NUMPY_SEPARATOR.sub("}, {", cell.strip()))
    return json.loads(json.dumps(value))


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and str(item.get("role", item.get("from"))).lower() in ROLES
