"""Ring attention (Liu et al. 2023, arXiv 2310.01889) over a `Layout`.

The ranks of a ring share a batch, and each holds a slice of its distinct tokens. Keys and values go round, and each
rank merges what its queries make of each visitor's block by their log-sum-exp. Backward goes round again, with the
blocks' gradients beside them.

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

from .flash import computing_dtype
from .fused import fused_backward, fused_forward
from .layout import Layout

_WINDOW_TILE = 1024  # Queries under one explicit mask.


class Block(NamedTuple):
    """One kernel call: some of this rank's `queries` on some of a visitor's `keys`.

    `visible` is None if each query sees every key, `causal` if query i sees the keys up to i, or else a window's
    query positions, key positions and size.
    """

    queries: slice
    keys: Tensor
    visible: Any


class RingSlice(Layout):
    """This rank's slice of a `Layout`. `token_index` still counts among all N tokens.

    All slices are equally long, and end in at least one token that belongs to no row. That has the batch's last
    position, so that a rotary embedding that rescales with length does so alike on every rank.
    """

    def __init__(self, input_ids: Tensor, attention_mask: Tensor, share_prefixes: bool, group: Any) -> None:
        super().__init__(input_ids, attention_mask, share_prefixes)
        self.group, self.rank, self.ranks = group, distributed.get_rank(group), distributed.get_world_size(group)
        self.size = self.input_ids.shape[1]
        self._check_same_batch()
        self.input_ids = self.part(self.input_ids, filler=int(self.input_ids[0, 0]))
        self.position_ids = self.part(self.position_ids, filler=int(self.position_ids.max()))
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
        content = (tensor.cpu().numpy().tobytes() for tensor in (self.input_ids, self.position_ids, self.token_index))
        checksums = _Gather.apply(torch.tensor(zlib.crc32(b"".join(content)), device=self._device), self.group)
        if (checksums != checksums[0]).any():
            raise ValueError("The ranks of a ring must be given the same batch, and these were given different ones.")


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: RingSlice,
    window: int | None,
    scale: float | None,
    dropout: float,
) -> Tensor:
    """`attend` for a slice: [n, heads, width] each, giving [n, heads, value width]."""
    if dropout:
        raise ValueError(f"Ring attention has no attention dropout, and the model's is {dropout}. Set it to 0.")
    dtype = computing_dtype(query)
    scale, value_width = query.shape[-1] ** -0.5 if scale is None else scale, value.shape[-1]
    width = -(-max(query.shape[-1], value_width) // 8) * 8  # The kernels want one width, in steps of 8.
    query, key, value = (pad(each.to(dtype), (0, width - each.shape[-1])) for each in (query, key, value))
    with torch.autocast(query.device.type, enabled=False):
        return _RingAttention.apply(query, torch.stack([key, value]), layout, window, scale)[..., :value_width]


class _RingAttention(torch.autograd.Function):
    """The kernels' log-sum-exp has no gradient, so autograd cannot go through the merge."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, own: Tensor, layout: RingSlice, window: int | None, scale: float) -> Tensor:
        output = torch.zeros_like(query, dtype=torch.float32)
        lse = output.new_full(query.shape[:2], -torch.inf)
        for source, visitor in _going_round(own, layout):
            for rows, keys, visible in layout.blocks(source, window):
                key, value = visitor[:, keys]
                block_output, block_lse = fused_forward(query[rows], key, value, _mask(visible), scale)
                # The rank's own block comes first and shows each query itself, so `merged` is finite.
                merged = torch.logaddexp(lse[rows], block_lse)
                output[rows] = output[rows].lerp(block_output.float(), (block_lse - merged).exp()[..., None])
                lse[rows] = merged
        output = output.to(query.dtype)
        ctx.save_for_backward(query, own, output, lse)
        ctx.settings = (layout, window, scale)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (query, own, output, lse), (layout, window, scale) = ctx.saved_tensors, ctx.settings
        query_gradient, visitor_gradient = (torch.zeros_like(each, dtype=torch.float32) for each in (query, own))
        for source, visitor in _going_round(own, layout):
            for rows, keys, visible in layout.blocks(source, window):
                # Given the merged output and log-sum-exp, the kernel's backward gives this block's exact share.
                (key, value), merged = visitor[:, keys], (gradient[rows], output[rows], lse[rows])
                to_query, *to_visitor = fused_backward(query[rows], key, value, _mask(visible), scale, *merged)
                query_gradient[rows] += to_query
                visitor_gradient.index_add_(1, keys, torch.stack(to_visitor))
            visitor_gradient = _Passing(visitor_gradient, layout).received()  # The last step takes it home.
        return query_gradient.to(query.dtype), visitor_gradient.to(own.dtype), None, None, None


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


class _Passing:
    """A tensor on its way to the next rank, and the previous rank's on its way here."""

    def __init__(self, sent: Tensor, layout: RingSlice) -> None:
        self._arriving, self._requests = sent, []
        if layout.ranks > 1:
            self._arriving = torch.empty_like(sent)
            after, before = (
                distributed.get_global_rank(layout.group, (layout.rank + step) % layout.ranks) for step in (1, -1)
            )
            transfers = [(distributed.isend, sent, after), (distributed.irecv, self._arriving, before)]
            self._requests = distributed.batch_isend_irecv(
                [distributed.P2POp(*each, layout.group) for each in transfers]
            )

    def received(self) -> Tensor:
        for request in self._requests:
            request.wait()
        return self._arriving


def _going_round(own: Tensor, layout: RingSlice) -> Iterator[tuple[int, Tensor]]:
    """Each rank's number and block, starting with this one's. The next block travels while the caller computes."""
    visitor = own
    for step in range(layout.ranks):
        passing = _Passing(visitor, layout) if step + 1 < layout.ranks else None
        yield (layout.rank - step) % layout.ranks, visitor
        visitor = visitor if passing is None else passing.received()


def _mask(visible: Any) -> Tensor | bool:
    """A `Block`'s `visible` as the kernels take it."""
    if not isinstance(visible, tuple):
        return visible == "causal"
    queries, keys, window = visible
    distance = queries[:, None] - keys
    return (distance >= 0) & (distance < window)
