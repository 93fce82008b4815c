"""CSV and TSV files, whose cells stay as they were typed."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Final, TextIO

from ..chat.messages import spelt_messages
from ..errors import DataError, short, unexpected
from ..fields import MAX_ROW_SIZE, check_width, plain_name
from ..formats import EXPECTED_FORMATS, OPTIONAL_COLUMNS, PROMPT_COLUMNS
from ..layouts import LAYOUT_COLUMNS
from .decoding import TOO_LARGE, ParsedRow, limited_lines

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # With one column, a comma is text whether or not its cell is quoted.
HEADER_SEARCH_LINES = 50
_HEADINGS = {*OPTIONAL_COLUMNS, *LAYOUT_COLUMNS} - {*PROMPT_COLUMNS, "messages"}  # No table has only such a column.
_BROKEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["'].*["'](user|human|assistant|gpt)["']""")
_QUOTED_CELL = re.compile(r'"[^"]*(""[^"]*)*"')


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
    def find(
        cls, file: TextIO, wanted: Collection[str], say: Callable[[str], None], may_be_prose: bool
    ) -> "Table | None":
        """Take as the header the line that has most of the `wanted` names, under whichever delimiter.

        A file that `may_be_prose` gives None unless it has a header or columns.
        """
        lines = [line or "" for line in islice(limited_lines(file), HEADER_SEARCH_LINES)]
        candidates = [table for number, line in enumerate(lines, 1) for table in _as_headers(line, number)]
        if not candidates:
            raise DataError("it has no rows")

        def matches(table: Table) -> int:
            return len({plain_name(name) for name in table.header} & {*wanted})

        table = max(candidates, key=lambda table: (matches(table), -table.header_line, len(table.header)))
        has_columns = all("\t" in line.strip() for line in lines if line.strip())
        is_heading = plain_name(table.header[0]) in _HEADINGS
        starts_with_header = matches(table) == 1 and table.header_line == candidates[0].header_line and not is_heading
        if may_be_prose and matches(table) < 2 and not (has_columns or starts_with_header):
            say("it has no header, so each line is read as a `text`")
            return None
        check_width(len(table.header))
        names = [name for name in table.header if name]
        above = [other for other in candidates if other.header_line < table.header_line]
        # One known name in a line that is as full as those above it is more likely a cell than a header.
        widths = [len([*filter(None, other.header)]) for other in above if other.delimiter == table.delimiter]
        if not matches(table) or (matches(table) == 1 < len(names) <= max(widths, default=0)):
            found = short(list(max(candidates[: 3 * len(_DELIMITERS)], key=lambda table: len(table.header)).header))
            raise DataError(f"found the header {found}; expected {EXPECTED_FORMATS}")
        if repeated := [name for name in names if names.count(name) > 1 and plain_name(name) in wanted]:
            raise DataError(f"line {table.header_line}: the header has {repeated[0]!r} twice; expected it once")
        if table.header_line > 1:
            say(f"taking line {table.header_line} as the header, and skipping what is above it")
        if len(table.header) == 1:
            return replace(table, delimiter=_NO_DELIMITER)
        is_tsv = table.delimiter == "\t" and '"' not in lines[table.header_line - 1]
        return table._with_tsv_quoting(file, say) if is_tsv else table

    def rows(self, file: TextIO) -> Iterator[ParsedRow]:
        """The rows below the header, but for blank ones and repeats of the header."""
        return (self._row(line, cells) for line, cells in self._cells(file))

    def _with_tsv_quoting(self, file: TextIO, say: Callable[[str], None]) -> "Table":
        """Spreadsheets quote the cells of a TSV file, and most programs do not."""
        plain = replace(self, quoted=False)
        if (plain_rows := plain._regular_rows(file)) is None:
            return self
        example, has_doubled_mark, has_loose_mark = None, False, False
        for cell in (cell for _, cells in plain._cells(file) for cell in cells if '"' in cell):
            is_quoted, example = bool(_QUOTED_CELL.fullmatch(cell)), example or cell
            has_doubled_mark |= is_quoted and '"' in cell[1:-1]
            has_loose_mark |= not is_quoted
        if not has_loose_mark:
            if example and not has_doubled_mark:
                say(
                    f"the quotation marks around {short(example)} are read as quoting and removed; to keep them in "
                    "the text, save the file as CSV"
                )
            return self
        if (quoted_rows := self._regular_rows(file)) in (None, plain_rows):
            return plain
        if has_doubled_mark:
            return self
        raise DataError(
            f"it has {quoted_rows} rows if the quotation mark in {short(example)} starts a quoted cell, and "
            f"{plain_rows} if it is ordinary text; save it as CSV or JSON Lines"
        )

    def _regular_rows(self, file: TextIO) -> int | None:
        """The number of rows, if all fit the header."""
        with suppress(DataError):
            fitting = Counter(self._fits(cells) for _, cells in self._cells(file))
            return None if fitting[False] else fitting[True]
        return None

    def _fits(self, cells: list[str]) -> bool:
        named = max(index for index, name in enumerate(self.header) if name) + 1
        return len(cells) >= named and not "".join(cells[named:]).strip()

    def _cells(self, file: TextIO) -> Iterator[tuple[int, list[str]]]:
        file.seek(0)
        quoting: Final = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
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
            found = f"found {len(cells)} cells, {short(cells)}; expected {len(self.header)}, as in the header{advice}"
            return ParsedRow(line, error=found)
        try:
            named = zip(self.header, cells, strict=False)
            return ParsedRow(line, {name: _text_or_messages(cell, name) for name, cell in named if name})
        except DataError as error:
            return ParsedRow(line, error=str(error))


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


def _text_or_messages(cell: str, column: str) -> object:
    if (messages := spelt_messages(cell)) is None and _BROKEN_MESSAGES.match(cell):
        raise unexpected(column, cell, "these messages to be complete JSON")
    return messages or cell


def text_rows(file: TextIO) -> Iterator[ParsedRow]:
    """A row for each line that is not blank."""
    for number, line in enumerate(limited_lines(file), 1):
        if line is None:
            yield ParsedRow(number, error=TOO_LARGE)
        elif line.strip(" \t\n\x1a"):
            yield ParsedRow(number, {"text": line.removesuffix("\n")})
