"""Datasets as rows that can say where they came from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import datasets
import numpy as np
import torch
from datasets.features.features import FeatureType

from ..random_state import keeping_random_state
from .columns import ColumnMapping
from .errors import DataError
from .fields import Row
from .io.reading import FileRows

Rows: TypeAlias = Sequence[Row] | FileRows | torch.utils.data.Dataset[Row] | datasets.Dataset | datasets.IterableDataset
"""A dataset or a stream of any kind."""

UNREAD = object()
"""Stands for the first row of a stream that reading might use up."""


@dataclass(frozen=True, eq=False)
class RowSource:
    """A dataset and what messages call it.

    Attributes:
        name: A file's path, a Hub name, or the name of the argument that held the dataset.
        rows: A `datasets.Dataset`, `FileRows`, any other sequence, or a stream.
        is_file: A file's rows count from 1, as in an editor; others count from 0, as in Python.
        parts: The sources of a mix.
        weight: In a mix, how often each of its rows is seen in an epoch.
        columns: Its own names for columns, in place of the trainer's.
        indices: If it has only some of a dataset's rows, their indices there.
    """

    name: str
    rows: Any  # `Rows`, but torch's `Dataset` declares neither a length nor iteration.
    is_file: bool = False
    parts: tuple["RowSource", ...] = ()
    weight: float = 1
    columns: ColumnMapping | None = None
    indices: np.ndarray | None = None

    @property
    def is_stream(self) -> bool:
        """Whether the rows can only be read in order."""
        return isinstance(self.rows, torch.utils.data.IterableDataset | datasets.IterableDataset)

    @property
    def members(self) -> tuple["RowSource", ...]:
        """The `parts` of a mix, or else this source alone."""
        return self.parts or (self,)

    def __iter__(self) -> Iterator[Any]:
        if self.parts:
            return (row for part in self.parts for row in part)
        if self.is_stream or isinstance(self.rows, FileRows | datasets.Dataset):
            features = getattr(self.rows, "features", None)
            return (without_filler(row, features) for row in self.rows)
        return (self.rows[index] for index in range(len(self.rows)))

    def place(self, index: int) -> str:
        """Which dataset a row is in, and where."""
        return self.row_name(index) if self.parts else f"{self.name}, {self.row_name(index)}"

    def row_name(self, index: int) -> str:
        """A row's number, and its line if that differs. In a mix, its source comes first."""
        if self.parts:
            part, index = self.rows.locate(index)
            return self.parts[part].place(index)
        number = (index if self.indices is None else int(self.indices[index])) + self.is_file
        line = self.rows.line(index) if isinstance(self.rows, FileRows) else 0
        return f"row {number}" + (f" (line {line})" if line not in (0, number) else "")

    def select(self, indices: np.ndarray) -> "RowSource":
        """Some of the rows of a source that is no mix. They keep their numbers."""
        if len(indices) == len(self.rows):
            return self
        if isinstance(self.rows, FileRows | datasets.Dataset):
            rows = self.rows.select(indices)
        else:
            rows = torch.utils.data.Subset(self.rows, indices.tolist())
        return replace(self, rows=rows, indices=indices if self.indices is None else self.indices[indices])

    @cached_property
    def first_row(self) -> object:
        """The first row that could be parsed, or `UNREAD`."""
        if self.is_stream and not isinstance(self.rows, datasets.IterableDataset):
            return UNREAD
        # A dataset that draws random numbers must give training the rows that it would have given without this look.
        with keeping_random_state(with_accelerator=False):
            rows = (
                self if self.is_stream or self.is_file or self.parts else (self.rows[0] for _ in range(len(self.rows)))
            )
            return next((row for row in rows if not isinstance(row, DataError)), UNREAD)


class MixedRows(torch.utils.data.Dataset[Any]):
    """Several datasets, one after another. A weight is how often each of a dataset's rows is among them.

    For the fraction of a weight, `seed` picks that share of the rows.
    """

    def __init__(self, parts: Sequence[Any], weights: Sequence[float] | None = None, seed: int = 0) -> None:
        self.parts, chosen = parts, []
        for part, weight in zip(parts, weights or [1] * len(parts), strict=True):
            repeats, rest = divmod(max(round(len(part) * weight), 1) if len(part) else 0, len(part) or 1)
            chosen.append(np.concatenate([np.tile(np.arange(len(part)), repeats), sample_rows(len(part), rest, seed)]))
        self._indices, self._ends = np.concatenate(chosen), np.cumsum([len(each) for each in chosen])

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Any:
        part, index = self.locate(index)
        return self.parts[part][index]

    def locate(self, index: int) -> tuple[int, int]:
        """Which dataset a row is of, and its index there."""
        within = int(self._indices[index])
        return int(np.searchsorted(self._ends, index % len(self), side="right")), within


def mix_of(name: str, parts: Sequence[RowSource]) -> RowSource:
    """One source of several. Its `rows` have each row once, and the weights apply when they are encoded."""
    if len(parts) == 1 and parts[0].weight == 1:
        return parts[0]
    return RowSource(name, MixedRows([part.rows for part in parts]), parts=tuple(parts))


def sample_rows(rows: int, count: int, seed: int) -> np.ndarray:
    """`count` of the indices below `rows`, in order."""
    return np.sort(np.random.RandomState(seed % 2**32).permutation(rows if count else 0)[:count])


def without_filler(row: object, features: FeatureType) -> object:
    """Arrow gives nested dicts each other's keys, as None, and a chat template would write those into tool calls."""
    if not isinstance(features, dict) or not isinstance(row, Mapping):
        return row
    return {column: _without_filler(row[column], features.get(column)) for column in row}


def _without_filler(value: object, feature: FeatureType) -> object:
    if isinstance(feature, dict) and isinstance(value, dict):
        present = ((key, entry) for key, entry in value.items() if entry is not None)
        return {
            key: entry if type(entry) is str else _without_filler(entry, feature.get(key)) for key, entry in present
        }
    item = getattr(feature, "feature", None)
    if isinstance(value, list) and (isinstance(item, dict) or hasattr(item, "feature")):
        return [_without_filler(entry, item) for entry in value]
    return value
