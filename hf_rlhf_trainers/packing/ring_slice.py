"""One rank's slice of a packed batch that a ring of ranks shares.

Rank r of R holds the tokens r, r + R, r + 2R and so on. Such stripes give every rank the same share of each row's
causal triangle and of its labels, wherever the rows end (Brandon et al. 2023, arXiv 2311.09431).
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from ..host import on_host, to_device
from .packed_batch import PackedBatch

_WINDOW_TILE = 1024  # Queries under one explicit mask.


class Block(NamedTuple):
    """One kernel call: some of this rank's `queries` on some of a visitor's `keys`.

    `visible` is None if each query sees every key, `causal` if query i sees the keys up to i, or else a window's
    query positions, key positions and size.
    """

    queries: slice
    keys: Tensor
    visible: Any


class RingSlice(PackedBatch):
    """This rank's slice of a `PackedBatch`. `token_index` still counts among all N tokens.

    All slices are equally long, and end in at least one token that belongs to no row. That has the batch's last
    position, so that a rotary embedding that rescales with length does so alike on every rank.
    """

    def __init__(self, input_ids: Tensor, attention_mask: Tensor, share_prefixes: bool, group: Any) -> None:
        super().__init__(input_ids, attention_mask, share_prefixes)
        self.group, self.rank, self.ranks = group, distributed.get_rank(group), distributed.get_world_size(group)
        self.size = self.input_ids.shape[1]
        self._check_same_batch()
        self.input_ids = self.part(self.input_ids, filler=int(on_host(self.input_ids)[0, 0]))
        self.position_ids = self.part(self.position_ids, filler=int(on_host(self.position_ids).max()))
        self.multiplicity = self.part(self.multiplicity)
        self._blocks: dict[tuple[int, int | None], list[Block]] = {}

    def part(self, values: Tensor, filler: int = 0) -> Tensor:
        """This rank's [1, n] of `values` [1, N]."""
        return pad(values, (0, -self.size % self.ranks + self.ranks), value=filler)[:, self.rank :: self.ranks]

    def held(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Which of the indices `tokens` this rank holds, and where it holds those."""
        is_held = tokens % self.ranks == self.rank
        return is_held, tokens[is_held] // self.ranks

    def joined(self, values: Tensor) -> Tensor:
        """[1, N, ...] from every rank's `values` [1, n, ...]."""
        return _Gather.apply(values[0], self.group).transpose(0, 1).flatten(0, 1)[None, : self.size]

    def summed(self, value: Tensor) -> Tensor:
        """The sum of every rank's `value`."""
        return _Gather.apply(value, self.group).sum(0)

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Give this rank's tokens dropout and noise of their own, and leave the ranks' random states in step."""
        seed, device = int(torch.randint(2**62, ())) + self.rank, self._device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                torch.get_device_module(device).manual_seed(seed)
            yield

    def blocks(self, source: int, window: int | None) -> list[Block]:
        """The kernel calls for the keys of rank `source`. Every layer asks, so they are worked out once."""
        if (source, window) not in self._blocks:
            rows = zip(self.segments, self.paths, strict=True)
            found = (self._row_blocks(segment.shared, path, source, window) for segment, path in rows)
            self._blocks[source, window] = [block for blocks in found for block in blocks]
        return self._blocks[source, window]

    def _row_blocks(self, shared: int, path: np.ndarray, source: int, window: int | None) -> Iterator[Block]:
        """For one row, whose tokens are `path` and whose queries are those after its `shared` prefix."""
        keys = np.flatnonzero(path % self.ranks == source)  # Positions in the row, as are the queries.
        queries = shared + np.flatnonzero(path[shared:] % self.ranks == self.rank)
        queries = queries[queries >= keys[0]] if len(keys) else queries[:0]
        if not len(queries):
            return

        def block(queries: np.ndarray, keys: np.ndarray, visible: Any) -> Block:
            first = int(path[queries[0]]) // self.ranks
            return Block(slice(first, first + len(queries)), self._tensor(path[keys] // self.ranks), visible)

        if window is not None and window < len(path):
            for tile in np.split(queries, range(_WINDOW_TILE, len(queries), _WINDOW_TILE)):
                if len(near := keys[(keys > tile[0] - window) & (keys <= tile[-1])]):
                    yield block(tile, near, (self._tensor(tile), self._tensor(near), window))
            return
        # Exactly one key lies between two queries, so from the first query's last key on, the block is a causal square.
        diagonal = int(np.searchsorted(keys, queries[0], side="right")) - 1
        yield block(queries, keys[diagonal : diagonal + len(queries)], "causal")
        if diagonal:
            yield block(queries, keys[:diagonal], None)

    def _check_same_batch(self) -> None:
        content = (
            on_host(tensor).numpy().tobytes() for tensor in (self.input_ids, self.position_ids, self.token_index)
        )
        checksums = _Gather.apply(to_device(torch.tensor(zlib.crc32(b"".join(content))), self._device), self.group)
        if (checksums != checksums[0]).any():
            raise ValueError(
                "Ring attention needs the same batch on every process of a ring, but they were given different ones."
            )


class _Gather(torch.autograd.Function):
    """Every rank's tensor, stacked. Backward sums what all ranks make of this one's, so DDP's mean is the gradient."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Any) -> Tensor:
        ctx.group, parts = group, own.new_empty(distributed.get_world_size(group), *own.shape)
        distributed.all_gather(list(parts), own.contiguous(), group)
        return parts

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=ctx.group)
        return total[distributed.get_rank(ctx.group)], None
