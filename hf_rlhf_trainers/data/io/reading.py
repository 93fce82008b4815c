"""A file of any supported format as rows in the `datasets` cache."""

import glob
import json
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TextIO, TypeAlias

import datasets
import numpy as np
import pyarrow.parquet as pq

from ..caching import content_key
from ..errors import DataError, printable
from ..fields import Row, check_width
from .decoding import ParsedRow, find_encoding, open_text
from .json_rows import JSON_START, json_rows
from .table_rows import Table, text_rows
from .unpacking import PACKED_SUFFIXES

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (*_JSON_SUFFIXES, ".csv", ".tsv", ".txt", ".parquet", ".xlsx")


class FileRows:
    """A text file's rows, memory-mapped. A row that could not be parsed is a `DataError` in its place.

    Attributes:
        table: A `datasets.Dataset` with each row as JSON, so that no column needs a type.
    """

    def __init__(self, table: datasets.Dataset) -> None:
        self.table = table

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Row | DataError:
        return self.restore(self.table[index])

    def __iter__(self) -> Iterator[Row | DataError]:
        return map(self.restore, self.table)

    def select(self, indices: np.ndarray) -> "FileRows":
        """The rows at `indices`."""
        return FileRows(self.table.select(indices))

    def line(self, index: int) -> int:
        """The line on which a row starts, or 0."""
        return self.table[index]["line"]

    @staticmethod
    def restore(stored: Row) -> Row | DataError:
        """A row of `table` as the file has it."""
        return DataError(stored["error"]) if stored["error"] else json.loads(stored["fields"])


FileData: TypeAlias = FileRows | datasets.Dataset


def is_data_name(name: str) -> bool:
    """Whether a file's name says that it is data, compressed or not."""
    path = Path(name.lower())
    return path.suffix == ".zip" or (Path(path.stem) if path.suffix in PACKED_SUFFIXES else path).suffix in SUFFIXES


def read_file(
    path: Path, encoding: str | None, wanted_columns: Collection[str], say: Callable[[str], None]
) -> FileData:
    """Return `FileRows`, or for Parquet a `datasets.Dataset`.

    Args:
        path: The file, which is not compressed.
        encoding: The encoding of a file that is neither UTF-8 nor marked. By default it is guessed.
        wanted_columns: The names by which a table's header is recognised.
        say: Is told what was assumed about the file.
    """
    with path.open("rb") as binary:
        suffix, start = path.suffix.lower(), binary.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise DataError("it is only a Git LFS pointer; fetch the data with `git lfs pull`")
    if start.startswith(b"PAR1") or suffix == ".parquet":
        return _read_parquet(path)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) or suffix == ".xlsx":
        raise DataError("it is an old, locked, damaged or compressed workbook; save it as a plain .xlsx or as CSV")
    if suffix not in SUFFIXES:
        raise DataError(
            f"expected a file name that ends in {', '.join(SUFFIXES)}, optionally followed by "
            f"{', '.join(PACKED_SUFFIXES)}"
        )

    try:
        with open_text(path, encoding := find_encoding(path, encoding, say)) as file:
            if suffix in _JSON_SUFFIXES or (suffix == ".txt" and JSON_START.match(file.read(256))):
                return FileRows(_stored(path, encoding, json_rows, "JSON"))
            file.seek(0)
            table = Table.find(file, wanted_columns, say, may_be_prose=suffix == ".txt")
        return FileRows(_stored(path, encoding, text_rows if table is None else table.rows, table))
    except UnicodeError as error:
        raise DataError(f"it is damaged, or in another encoding ({error})") from None


def _stored(
    path: Path, encoding: str, parse: Callable[[TextIO], Iterator[ParsedRow]], form: object
) -> datasets.Dataset:
    def generate() -> Iterator[Row]:
        stored = None
        with open_text(path, encoding) as file:
            for row in parse(file):
                yield (stored := {"line": row.line, "fields": json.dumps(row.fields), "error": printable(row.error)})
        if stored is None:
            raise DataError("it has no rows")

    text = datasets.Value("large_string")
    features = datasets.Features(line=datasets.Value("int64"), fields=text, error=text)
    try:
        return datasets.Dataset.from_generator(generate, features, fingerprint=content_key(path, encoding, form))
    except datasets.exceptions.DatasetGenerationError as error:
        raise error.__cause__ or error from None


def _read_parquet(path: Path) -> datasets.Dataset:
    try:
        check_width(len(pq.read_schema(path)))
        return datasets.Dataset.from_parquet(glob.escape(str(path.absolute())))
    except (ValueError, OSError, datasets.exceptions.DatasetGenerationError) as error:
        raise DataError(f"it cannot be read as Parquet: {str(error.__cause__ or error).rstrip('.')}") from None
