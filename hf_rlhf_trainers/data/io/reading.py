"""A file of any supported format as rows in the `datasets` cache."""

import glob
import gzip
import hashlib
import json
import logging
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TextIO, TypeAlias

import datasets

from ..caching import cache_folder, code_digest
from ..errors import DataError, printable
from ..fields import Row
from .decoding import ParsedRow, chunks, find_encoding, is_gzipped, open_text
from .json_rows import json_rows
from .table_rows import Table

logger = logging.getLogger(__name__)

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
SUFFIXES = (*_JSON_SUFFIXES, *_TABLE_SUFFIXES, ".parquet")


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

    def line(self, index: int) -> int:
        """The line on which a row starts, or 0."""
        return self.table[index]["line"]

    @staticmethod
    def restore(stored: Row) -> Row | DataError:
        """A row of `table` as the file has it."""
        return DataError(stored["error"]) if stored["error"] else json.loads(stored["fields"])


FileData: TypeAlias = FileRows | datasets.Dataset


def read_file(path: Path, encoding: str | None, wanted_columns: Collection[str], quiet: bool = False) -> FileData:
    """Return `FileRows`, or for Parquet a `datasets.Dataset`.

    Args:
        path: The file, which may be gzipped.
        encoding: The encoding of a file that is neither UTF-8 nor marked. By default it is guessed.
        wanted_columns: The names by which a table's header is recognised.
        quiet: Leave it to another process to say what was assumed about the file.
    """
    say = (lambda _: None) if quiet else (lambda notice: logger.warning(printable(f"{path}: {notice}.")))
    try:
        return _read(path, encoding, wanted_columns, say)
    except DataError as error:
        separator = "," if str(error).startswith("line ") else ":"
        raise DataError(f"{path}{separator} {error}.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"{path}: the gzip file is damaged or incomplete ({error}).") from None
    except UnicodeError as error:
        raise DataError(f"{path}: it is damaged, or in another encoding ({error}).") from None


def _read(path: Path, encoding: str | None, wanted_columns: Collection[str], say: Callable[[str], None]) -> FileData:
    suffix, start = Path(path.name.lower().removesuffix(".gz")).suffix, next(chunks(path), b"")
    if start.startswith(b"PAR1") or suffix == ".parquet":
        return _read_parquet(path)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DataError("it is a workbook or a zip archive; save the sheet as CSV, or unpack the archive")
    if start.startswith(b"version https://git-lfs"):
        raise DataError("it is only a Git LFS pointer; fetch the data with `git lfs pull`")
    if suffix not in SUFFIXES:
        raise DataError(f"expected a name that ends in {', '.join(SUFFIXES)}, or in one of those and .gz")

    encoding, table = find_encoding(path, encoding, say), None
    with open_text(path, encoding) as file:
        if suffix in _TABLE_SUFFIXES and not (suffix == ".txt" and file.read(1) in ("{", "[")):
            file.seek(0)
            table = Table.find(file, wanted_columns, say)
    return FileRows(_stored(path, encoding, table))


def _stored(path: Path, encoding: str, table: Table | None) -> datasets.Dataset:
    parse: Callable[[TextIO], Iterator[ParsedRow]] = json_rows if table is None else table.rows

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
        return datasets.Dataset.from_generator(generate, features, fingerprint=_content_key(path, encoding, table))
    except datasets.exceptions.DatasetGenerationError as error:
        raise error.__cause__ or error from None


def _read_parquet(path: Path) -> datasets.Dataset:
    if is_gzipped(path):  # Parquet is read from its end, so it has to be unpacked first.
        packed, path = path, cache_folder() / f"{_content_key(path)}.parquet"
        if not path.is_file():
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as unpacked:
                unpacked.writelines(chunks(packed))
            Path(unpacked.name).replace(path)
    try:
        return datasets.Dataset.from_parquet(glob.escape(str(path.absolute())))
    except (ValueError, OSError, datasets.exceptions.DatasetGenerationError) as error:
        raise DataError(f"it cannot be read as Parquet: {str(error.__cause__ or error).rstrip('.')}") from None


def _content_key(path: Path, *settings: object) -> str:
    """A cache key from the file's content, which can change without its size or time changing."""
    digest = hashlib.sha256(ascii((code_digest(), *settings)).encode())
    for chunk in chunks(path):
        digest.update(chunk)
    return digest.hexdigest()[:32]
