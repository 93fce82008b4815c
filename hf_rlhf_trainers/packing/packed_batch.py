"""The distinct tokens of a padded batch.

Sorted, a row shares its longest common prefix with the row before it. Each row therefore adds one *segment* to
the packed sequence: its tokens after that prefix. A segment attends to its whole row.

    rows                 packed        segments (shared, length)
    a b c d              a b c d       (0, 4)
    a b x      ----->    x             (2, 3)
    y z                  y z           (0, 2)
"""

from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..host import on_host, to_device
from .token_index import TokenIndex


class Segment(NamedTuple):
    """A row of `length` tokens, of which earlier segments already hold the first `shared`."""

    shared: int
    length: int


class PackedBatch:
    """A padded batch as one sequence of N distinct tokens.

    Args:
        input_ids: [rows, width].
        attention_mask: [rows, width], non-zero at real tokens. Padding may be on either side.
        share_prefixes: If False, only padding is removed and tokens keep the batch's order.

    Attributes:
        input_ids: [1, N].
        position_ids: [1, N], each token's position in its own row.
        multiplicity: [1, N], the number of rows that hold each token.
        token_index: [rows, width], where each real token of the batch lies among the N; 0 at padding.
        segments: The rows that add a token, in packed order.
        paths: For each segment, the packed index of every token of its row.
        queries: The tokens that attention is computed for, if `pruned` has left some out.
    """

    queries: TokenIndex | None = None

    def __init__(self, input_ids: Tensor, attention_mask: Tensor, share_prefixes: bool = True) -> None:
        self._device = input_ids.device
        ids, mask = on_host(input_ids).long().numpy(), on_host(attention_mask).bool().numpy()
        if not mask.any():
            raise ValueError("The batch has no tokens: its attention_mask is zero everywhere.")
        rows = [row[attended] for row, attended in zip(ids, mask, strict=True)]
        order = sorted(range(len(rows)), key=lambda row: rows[row].tobytes()) if share_prefixes else range(len(rows))

        self.segments: list[Segment] = []
        self.paths: list[np.ndarray] = []
        token_index = np.zeros_like(ids)
        size, previous, path = 0, rows[0][:0], np.arange(0)
        for row in order:
            tokens = rows[row]
            shared = common_prefix(previous, tokens) if share_prefixes else 0
            added = len(tokens) - shared
            path = np.concatenate([path[:shared], np.arange(size, size + added)])
            token_index[row, mask[row]] = path
            if added:
                self.segments.append(Segment(shared, len(tokens)))
                self.paths.append(path)
            size, previous = size + added, tokens

        packed_ids = np.empty(size, dtype=np.int64)
        packed_ids[token_index[mask]] = ids[mask]
        self.input_ids = self._tensor(packed_ids[None])
        self.position_ids = self._tensor(np.concatenate([np.arange(*segment) for segment in self.segments])[None])
        self.multiplicity = self._tensor(np.bincount(token_index[mask])[None])
        self.token_index, self._real_tokens = self._tensor(token_index), torch.from_numpy(token_index[mask])

    # A `RingSlice` holds only some of the N tokens. These say the same of a batch that holds them all.

    def part(self, values: Tensor, filler: int = 0) -> Tensor:
        """Those of `values` [1, N] that belong to the tokens held here."""
        return values

    def held(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Which of the indices `tokens`, which are on the host, are held here, and where."""
        return torch.ones_like(tokens, dtype=torch.bool), tokens

    def joined(self, values: Tensor) -> Tensor:
        """[1, N, ...] from the `values` of the tokens held here."""
        return values

    def summed(self, value: Tensor) -> Tensor:
        """A sum over all tokens, from that over those held here."""
        return value

    def drawing(self) -> AbstractContextManager[None]:
        """The random state for a pass over the tokens held here."""
        return nullcontext()

    @property
    def row_lengths(self) -> Tensor:
        """[1, tokens held] the length of the row that added each token."""
        lengths = [np.full(segment.length - segment.shared, segment.length) for segment in self.segments]
        return self.part(self._tensor(np.concatenate(lengths)[None]))

    @cached_property
    def ragged_rows(self) -> Tensor | None:
        """[sum of segment lengths] packed indices of the segments' rows, end to end. None if that is 0 to N - 1."""
        shares = any(segment.shared for segment in self.segments)
        return self._tensor(np.concatenate(self.paths)) if shares else None

    @cached_property
    def cu_seqlens(self) -> tuple[Tensor, Tensor, int, int]:
        """[segments + 1] int32 bounds among the N tokens and among `ragged_rows`, and the widest gap in each."""
        sizes = np.array([(0, 0), *((segment.length - segment.shared, segment.length) for segment in self.segments)])
        added, whole = (self._tensor(column.cumsum(dtype=np.int32)) for column in sizes.T)
        return added, whole, int(sizes[:, 0].max()), int(sizes[:, 1].max())

    @cached_property
    def row_index(self) -> TokenIndex:
        """The segments' rows, padded on the right with their last token."""
        longest = max(segment.length for segment in self.segments)
        rows = np.stack([np.pad(path, (0, longest - len(path)), mode="edge") for path in self.paths])
        places = [number * longest + np.arange(*segment) for number, segment in enumerate(self.segments)]
        return TokenIndex(self._tensor(rows), self._tensor(np.concatenate(places)))

    def pruned(self, read: Tensor) -> "PackedBatch":
        """For attention alone: each segment starts at its first token among the indices `read`, or else at its last."""
        added = np.array([segment.length - segment.shared for segment in self.segments])
        ends, is_read = added.cumsum(), np.zeros(added.sum(), dtype=bool)
        is_read[read.numpy()] = is_read[ends - 1] = True
        candidates = np.flatnonzero(is_read)
        kept = ends - candidates[candidates.searchsorted(ends - added)]
        if (kept == added).all():
            return self
        places = np.concatenate([np.arange(end - count, end) for end, count in zip(ends, kept, strict=True)])
        pruned = copy(self)
        for name in [name for name in vars(self) if isinstance(getattr(PackedBatch, name, None), cached_property)]:
            delattr(pruned, name)
        pruned.ragged_rows = self.ragged_rows  # The keys stay as they are.
        lengths = (segment.length for segment in self.segments)
        pruned.segments = [
            Segment(length - count, length) for length, count in zip(lengths, kept.tolist(), strict=True)
        ]
        pruned.queries = TokenIndex(self._tensor(places.searchsorted(np.arange(ends[-1]))[None]), self._tensor(places))
        return pruned

    def index_in(self, places: Tensor) -> TokenIndex:
        """For padded rows that hold the batch's real tokens, in order, where `places` [rows, width] is true."""
        return TokenIndex.of(self._real_tokens, places, self.input_ids.shape[1])

    def _tensor(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), self._device)


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    """How many tokens two rows have in common at their start."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
