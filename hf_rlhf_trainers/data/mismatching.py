"""Each row's prompt with the responses of another row, from which KTO estimates how far the policy has moved.

A row's partner depends on the dataset's order alone, and not on the batches. So shuffling is free, and what a reference
makes of these rows can be computed beforehand.
"""

from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, NamedTuple

from torch.utils.data import Dataset, IterableDataset

from ..kernels.cross_entropy import IGNORE_INDEX
from .branches import split_branches
from .fields import Row
from .processors.base import Limits
from .processors.feedback import responses_of
from .rows import Rows

MISMATCHED = "mismatched"
"""The column in which an encoded row has, for each of its responses, its prompt with another row's response."""

_LOOK_BACK = 16
_STREAM_BLOCK = 64


class _Response(NamedTuple):
    prompt: list[int]
    ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class Mismatcher:
    """Gives encoded rows a `mismatched` response for each of their own, which fits the `limits`."""

    limits: Limits
    encoder_decoder: bool = False

    def __call__(self, rows: Rows) -> Rows:
        if not isinstance(rows, IterableDataset):
            return _MismatchedRows(rows, self)
        return (_SizedMismatchedStream if isinstance(rows, Sized) else _MismatchedStream)(rows, self)

    def row(self, rows: Sequence[Row], index: int) -> Row:
        """One row. Its partner is the nearest earlier one with another prompt, and the last comes before the first."""
        own = self._divided(row := rows[index])
        for distance in (*range(1, min(len(rows), _LOOK_BACK + 1)), 1):
            if (others := self._divided(rows[(index - distance) % len(rows)]))[0].prompt != own[0].prompt:
                break
        return {**row, MISMATCHED: [self._joined(each.prompt, other) for each, other in zip(own, cycle(others))]}

    def _divided(self, row: Row) -> list[_Response]:
        """A prompt ends at the first label. Of a conversation with branches, the first stands for it."""
        responses = []
        for first, *_ in map(split_branches, responses_of(row)):
            ids, labels = first["input_ids"], first["labels"]
            start = next((at for at, label in enumerate(labels) if label != IGNORE_INDEX), len(labels))
            parts = (ids, [], labels) if self.encoder_decoder else (ids[:start], ids[start:], labels[start:])
            responses.append(_Response(*parts))
        return responses

    def _joined(self, prompt: list[int], response: _Response) -> Row:
        """The prompt stays whole, so that it is computed once."""
        kept = slice(self.limits.max_length or self.limits.positions)
        labels = response.labels if self.encoder_decoder else [IGNORE_INDEX] * len(prompt) + response.labels
        return {"input_ids": (prompt + response.ids)[kept], "labels": labels[kept]}


@dataclass(eq=False)
class _MismatchedRows(Dataset[Row]):
    rows: Any
    mismatcher: Mismatcher

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row:
        return self.mismatcher.row(self.rows, index)


@dataclass(eq=False)
class _MismatchedStream(IterableDataset[Row]):
    """Partners are found within blocks of rows."""

    rows: Any
    mismatcher: Mismatcher

    def __iter__(self) -> Iterator[Row]:
        remaining = iter(self.rows)
        while block := list(islice(remaining, _STREAM_BLOCK)):
            yield from (self.mismatcher.row(block, index) for index in range(len(block)))

    def set_epoch(self, epoch: int) -> None:
        """Let a shuffled source reshuffle."""
        if hasattr(self.rows, "set_epoch"):
            self.rows.set_epoch(epoch)


class _SizedMismatchedStream(_MismatchedStream):
    def __len__(self) -> int:
        return len(self.rows)
