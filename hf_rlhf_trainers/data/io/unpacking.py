"""Compressed files, archives and workbooks, unpacked into the cache."""

import bz2
import csv
import datetime
import gzip
import lzma
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..caching import cache_folder, content_key
from ..errors import DataError
from ..fields import plain_name
from .table_rows import HEADER_SEARCH_LINES

PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
_STREAMS: dict[bytes, tuple[str, Callable[[Path], Any]]] = {
    b"\x1f\x8b": ("gzip", gzip.open),
    b"BZh": ("bzip2", bz2.open),
    b"\xfd7zXZ": ("xz", lzma.open),
    b"\x28\xb5\x2f\xfd": ("zstd", partial(pa.input_stream, compression="zstd")),
}
_ZIP = b"PK\x03\x04"


def unpacked(path: Path, wanted_columns: Collection[str]) -> Path:
    """The plain file or the folder that `path` holds, by its content and whatever its name; or else `path`.

    A workbook gives a CSV file for each sheet that has some of the `wanted_columns`.
    """
    with path.open("rb") as file:
        start = file.read(8)
    kind, opener = next((each for magic, each in _STREAMS.items() if start.startswith(magic)), ("zip", None))
    if opener is None and not start.startswith(_ZIP):
        return path
    folder = cache_folder() / content_key(path, path.name, sorted(wanted_columns))
    if not folder.is_dir():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (staging := Path(scratch, "files")).mkdir()
            try:
                if opener is None:
                    _unzip(path, staging, wanted_columns)
                else:
                    name = path.stem if path.suffix.lower() in PACKED_SUFFIXES else path.name
                    with opener(path) as packed, (staging / name).open("wb") as plain:
                        shutil.copyfileobj(packed, plain)
            except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
                if getattr(error, "errno", None):  # The disk's fault, and not the file's.
                    raise
                raise DataError(f"the {kind} file is damaged or incomplete ({error})") from None
            with suppress(OSError):  # Another process was first.
                staging.rename(folder)
    only, *others = [each for each in folder.iterdir() if each.name != "__MACOSX"] or [folder]
    if others or only.is_dir():
        return folder if others else only
    return unpacked(only, wanted_columns) if only.suffix.lower() in (*PACKED_SUFFIXES[:-1], ".xlsx") else only


def _unzip(path: Path, folder: Path, wanted_columns: Collection[str]) -> None:
    with zipfile.ZipFile(path) as archive:
        if "xl/workbook.xml" in archive.namelist():
            return _write_sheets(path, folder, wanted_columns)
        if any(name.lower().endswith(".zip") for name in archive.namelist()):
            raise DataError("it holds another zip archive; unpack it first")
        archive.extractall(folder)
    return None


def _write_sheets(path: Path, folder: Path, wanted_columns: Collection[str]) -> None:
    from openpyxl import load_workbook
    from openpyxl.utils.escape import unescape

    with ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        # pandas writes a text that starts with = as a formula that has no value, so the formulas are read too.
        books = (load_workbook(file, read_only=True, data_only=has_values) for has_values in (True, False))
        workbook, formulas = (stack.enter_context(closing(book)) for book in books)
        for sheets in zip(workbook.worksheets, formulas.worksheets, strict=True):
            for sheet in sheets:
                sheet.reset_dimensions()  # Some programs write them wrongly.
            width, has_header, table = 0, False, folder / f"{Path(sheets[0].title).name}.sheet"
            with table.open("w", encoding="utf-8", newline="") as out:
                for number, rows in enumerate(zip(*(sheet.iter_rows() for sheet in sheets), strict=True)):
                    cells, width = (
                        [unescape(_cell_text(*each)) for each in zip(*rows, strict=True)],
                        max(width, len(rows[0])),
                    )
                    has_header |= number < HEADER_SEARCH_LINES and any(plain_name(c) in wanted_columns for c in cells)
                    csv.writer(out).writerow(cells + [""] * (width - len(cells)))
            if not width:
                table.unlink()
            elif has_header or len(workbook.worksheets) == 1:
                table.rename(table.with_suffix(".csv"))


def _cell_text(saved: Any, typed: Any) -> str:
    value = typed.value if saved.value is None and saved.data_type == "n" else saved.value
    is_date = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    return "" if value is None else str(value).removesuffix(" 00:00:00" * is_date)
