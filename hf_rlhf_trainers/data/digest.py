"""A digest of a dataset's content, which is the same wherever the data is stored and however it was cached."""

import hashlib
import json
from collections.abc import Iterator

import datasets
import pyarrow as pa
import torch

from .io.reading import FileRows
from .rows import RowSource

_ROWS_AT_A_TIME = 1000


def content_digest(source: RowSource) -> str:
    """A digest of the rows as they were given, before any chat template, which may hold today's date.

    A stream counts by its name alone, and a dataset class of the user's by its length: reading those may use them up,
    or give other rows each time.
    """
    digest = hashlib.sha256()
    for part in source.members:
        digest.update(_as_bytes([float(part.weight), part.name if part.is_stream else len(part.rows)]))
        for chunk in _chunks(part):
            digest.update(chunk)
    return digest.hexdigest()


def _chunks(source: RowSource) -> Iterator[bytes]:
    rows = source.rows.table.select_columns("fields") if isinstance(source.rows, FileRows) else source.rows
    if isinstance(rows, datasets.Dataset):
        for table in rows.with_format("arrow").iter(_ROWS_AT_A_TIME):
            for name in sorted(table.column_names):
                yield name.encode()
                yield from _array_chunks(table[name].combine_chunks())
    elif isinstance(rows.dataset if isinstance(rows, torch.utils.data.Subset) else rows, list | tuple):
        yield from map(_as_bytes, source)


def _array_chunks(array: pa.Array) -> Iterator[bytes]:
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        yield _as_bytes(array.value_lengths().to_pylist())
        yield from _array_chunks(array.flatten())
    elif isinstance(array, pa.StructArray):
        if array.type.get_field_index("bytes") < 0:  # Images and sounds are large, and may name a place in a cache.
            for field in array.flatten():
                yield from _array_chunks(field)
    elif pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
        yield array.to_numpy(zero_copy_only=False).tobytes()
    else:
        yield _as_bytes(array.to_pylist())


def _as_bytes(value: object) -> bytes:
    def plain(other: object) -> object:
        if hasattr(other, "keys"):
            return dict(other)  # type: ignore[call-overload]
        return other.tolist() if hasattr(other, "tolist") else type(other).__name__  # Its repr may hold an address.

    return json.dumps(value, default=plain, skipkeys=True).encode()
