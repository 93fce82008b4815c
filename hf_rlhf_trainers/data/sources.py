"""Whatever was given as a dataset, as rows that can say where they came from."""

import os
import random
import re
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import datasets
import numpy as np
import torch
from datasets.features.features import FeatureType

from .columns import KNOWN_COLUMNS, plain_name
from .errors import DataError, short
from .fields import Row
from .io.reading import SUFFIXES, FileRows, read_file
from .options import DataOptions

Rows: TypeAlias = Sequence[Row] | FileRows | torch.utils.data.Dataset[Row] | datasets.Dataset | datasets.IterableDataset
"""A dataset or a stream of any kind."""

UNREAD = object()
"""Stands for the first row of a stream that reading might use up."""

_NAME_AND_SPLIT = re.compile(r"(?P<name>([A-Za-z]:[\\/])?[^:]+)(:(?P<config>[\w.-]+))?:(?P<split>\w[\w.+%:\[\]-]*)")


@dataclass(frozen=True)
class RowSource:
    """A dataset and what messages call it.

    Attributes:
        name: A file's path, a Hub name, or the name of the argument that held the dataset.
        rows: A `datasets.Dataset`, `FileRows`, any other sequence, or a stream.
        is_file: A file's rows count from 1, as in an editor; others count from 0, as in Python.
    """

    name: str
    rows: Any  # `Rows`, but torch's `Dataset` declares neither a length nor iteration.
    is_file: bool = False

    @property
    def is_stream(self) -> bool:
        """Whether the rows can only be read in order."""
        return isinstance(self.rows, torch.utils.data.IterableDataset | datasets.IterableDataset)

    def __iter__(self) -> Iterator[Any]:
        if self.is_stream or isinstance(self.rows, FileRows | datasets.Dataset):
            features = getattr(self.rows, "features", None)
            return (without_filler(row, features) for row in self.rows)
        return (self.rows[index] for index in range(len(self.rows)))

    def place(self, index: int) -> str:
        """Which dataset a row is in, and where."""
        return f"{self.name}, {self.row_name(index)}"

    def row_name(self, index: int) -> str:
        """A row's number, and its line if that differs."""
        number, line = index + self.is_file, self.rows.line(index) if isinstance(self.rows, FileRows) else 0
        return f"row {number}" + (f" (line {line})" if line not in (0, number) else "")

    @cached_property
    def first_row(self) -> object:
        """The first row that could be parsed, or `UNREAD`."""
        if self.is_stream and not isinstance(self.rows, datasets.IterableDataset):
            return UNREAD
        # A dataset that draws random numbers must give training the rows that it would have given without this look.
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            with torch.random.fork_rng(devices=[]):
                rows = self if self.is_stream or self.is_file else (self.rows[0] for _ in range(len(self.rows)))
                return next((row for row in rows if not isinstance(row, DataError)), UNREAD)
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def open_source(dataset: object, name: str, options: DataOptions, quiet: bool = False) -> RowSource:
    """Open a file, a folder from `save_to_disk`, or `hub_name[:config]:split`. A dataset is taken as it is."""
    if isinstance(dataset, str | os.PathLike):
        name, path = os.fspath(dataset), Path(dataset).expanduser()
        if path.is_file():
            wanted = KNOWN_COLUMNS | {plain_name(source) for _, source in options.columns.pairs}
            return RowSource(name, read_file(path, options.data_encoding, wanted, quiet), is_file=True)
        dataset = _saved_dataset(path) if path.exists() else _named_split(name)
    if isinstance(dataset, Mapping) and not isinstance(dataset, torch.utils.data.Dataset):
        raise DataError(f"{name} has the splits {short(list(dataset))}; pass one of them.")
    if hasattr(dataset, "iterrows"):
        raise DataError(f"{name} is a DataFrame; pass its to_dict('records').")
    source = RowSource(name, dataset)
    if not source.is_stream and not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
        raise DataError(f"{name} is a {type(dataset).__name__}; expected a dataset, a list of dicts or a file's path.")
    return source


def check_source_name(name: str) -> None:
    """Raise if `name` is neither a path that exists nor in the form of a Hub dataset's name."""
    if not Path(name).expanduser().exists():
        _hub_parts(name)


def without_filler(row: object, features: FeatureType) -> object:
    """Arrow gives nested dicts each other's keys, as None, and a chat template would write those into tool calls."""
    if not isinstance(features, dict) or not isinstance(row, Mapping):
        return row
    return {column: _without_filler(row[column], features.get(column)) for column in row}


def _without_filler(value: object, feature: FeatureType) -> object:
    if isinstance(feature, dict) and isinstance(value, dict):
        return {key: _without_filler(entry, feature.get(key)) for key, entry in value.items() if entry is not None}
    item = getattr(feature, "feature", None)
    if isinstance(value, list) and (isinstance(item, dict) or hasattr(item, "feature")):
        return [_without_filler(entry, item) for entry in value]
    return value


def _saved_dataset(folder: Path) -> datasets.Dataset | datasets.DatasetDict:
    if not folder.is_dir():
        raise DataError(f"{folder} is a pipe or a device, and data is read more than once; save it to a file.")
    if (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file():
        return datasets.load_from_disk(str(folder))
    files = sorted(file.name for file in folder.iterdir() if file.name.lower().removesuffix(".gz").endswith(SUFFIXES))
    raise DataError(f"{folder} is a folder; name a file in it" + (f": {short(files)}." if files else "."))


def _hub_parts(name: str) -> re.Match[str]:
    parts = _NAME_AND_SPLIT.fullmatch(name)
    if parts is None or Path(parts["name"]).is_file():
        raise DataError(f"There is no file {name}. For a dataset on the Hub, write name:split or name:config:split.")
    return parts


def _named_split(name: str) -> datasets.Dataset:
    parts = _hub_parts(name)
    try:
        return datasets.load_dataset(parts["name"], parts["config"], split=parts["split"])
    except (OSError, ValueError, RuntimeError) as error:
        raise DataError(f"{name} cannot be loaded: {error}") from error
