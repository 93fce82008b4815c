"""Digests of a dataset's content, which are the same wherever the data is stored and however it was cached."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import datasets
import pyarrow as pa
import torch

from .io.reading import FileRows
from .rows import RowSource

_ROWS_AT_A_TIME = _SAMPLED_ROWS = 1000


def content_digests(source: RowSource) -> dict[str, str]:
    """Digests of the rows as they were given, before any chat template, which may hold today's date.

    The one named `sample` is equal for a list, a `Dataset` and a file with the same rows. The other covers every row,
    which is fast only in the form that they are stored in, and it is named after that form.

    A stream counts by its name alone, and a dataset class of the user's by its length: reading those may use them up,
    or give other rows each time.
    """
    sample, whole = hashlib.sha256(), hashlib.sha256()
    for part in source.members:
        size = len(part.rows) if isinstance(part.rows, Sized) and not part.is_stream else part.name
        sample.update(_as_bytes(_plain([part.weight, size, _sample(part.rows)])))
        for chunk in _chunks(part):
            whole.update(chunk)
    forms = dict.fromkeys(type(part.rows).__name__ for part in source.members)
    return {"sample": sample.hexdigest(), " and ".join(forms): whole.hexdigest()}


def _is_list(rows: object) -> bool:
    return isinstance(rows.dataset if isinstance(rows, torch.utils.data.Subset) else rows, list | tuple)


def _sample(rows: Any) -> list[object]:
    if not (_is_list(rows) or isinstance(rows, FileRows | datasets.Dataset)) or not len(rows):
        return []
    indices = list(range(0, len(rows), -(-len(rows) // _SAMPLED_ROWS)))
    if isinstance(rows, datasets.Dataset):
        return rows.with_format("arrow")[indices].to_pylist()  # Without its transform, which may be random.
    return [rows[index] for index in indices]


def _plain(value: object) -> object:
    """Without what Arrow changes: the order of keys, None for a missing one, whole numbers beside others, images."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        entries = () if "bytes" in value else sorted(value.items(), key=lambda entry: str(entry[0]))
        return {key: _plain(entry) for key, entry in entries if entry is not None}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _chunks(source: RowSource) -> Iterator[bytes]:
    rows = source.rows.table.select_columns("fields") if isinstance(source.rows, FileRows) else source.rows
    if isinstance(rows, datasets.Dataset):
        for table in rows.with_format("arrow").iter(_ROWS_AT_A_TIME):
            for name in sorted(table.column_names):
                yield name.encode()
                yield from _array_chunks(table[name].combine_chunks())
    elif _is_list(rows):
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
        if isinstance(other, Mapping):
            return dict(other)
        return other.tolist() if hasattr(other, "tolist") else type(other).__name__  # Its repr may hold an address.

    return json.dumps(value, default=plain, skipkeys=True).encode()
