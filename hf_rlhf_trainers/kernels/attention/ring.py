"""Ring attention (Liu et al. 2023, arXiv 2310.01889) over a `PackedBatch`.

The ranks of a ring share a batch, and each holds a slice of its distinct tokens. Keys and values go round, and each
rank merges what its queries make of each visitor's block by their log-sum-exp. Backward goes round again, with the
blocks' gradients beside them.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, distributed
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from ...packing.ring_slice import RingSlice
from ..devices import computing_dtype
from .fused import fused_backward, fused_forward
from .sdpa import AttentionSettings


def ring_attention(query: Tensor, key: Tensor, value: Tensor, packed: RingSlice, settings: AttentionSettings) -> Tensor:
    """`attend` for a slice: [n, heads, width] each, giving [n, heads, value width]."""
    window, scale, dropout, *_ = settings
    if not settings.is_plain(packed) or settings.sinks is not None:
        raise ValueError(
            "Ring attention does not support soft-capped attention logits, attention sinks or chunked attention, and "
            "this model uses one of them. Set ring_attention_size=1."
        )
    if dropout:
        raise ValueError(
            f"Ring attention does not support attention dropout, which is {dropout} in this model. Set it to 0 in the "
            "model's config."
        )
    dtype = computing_dtype(query)
    scale, value_width = query.shape[-1] ** -0.5 if scale is None else scale, value.shape[-1]
    width = -(-max(query.shape[-1], value_width) // 8) * 8  # The kernels want one width, in steps of 8.
    query, key, value = (pad(each.to(dtype), (0, width - each.shape[-1])) for each in (query, key, value))
    with torch.autocast(query.device.type, enabled=False):
        return _RingAttention.apply(query, torch.stack([key, value]), packed, window, scale)[..., :value_width]


class _RingAttention(torch.autograd.Function):
    """The kernels' log-sum-exp has no gradient, so autograd cannot go through the merge."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, own: Tensor, packed: RingSlice, window: int | None, scale: float) -> Tensor:
        output = torch.zeros_like(query, dtype=torch.float32)
        lse = output.new_full(query.shape[:2], -torch.inf)
        for source, visitor in _going_round(own, packed):
            for rows, keys, visible in packed.blocks(source, window):
                key, value = visitor[:, keys]
                block_output, block_lse = fused_forward(query[rows], key, value, _mask(visible), scale)
                # The rank's own block comes first and shows each query itself, so `merged` is finite.
                merged = torch.logaddexp(lse[rows], block_lse)
                output[rows] = output[rows].lerp(block_output.float(), (block_lse - merged).exp()[..., None])
                lse[rows] = merged
        output = output.to(query.dtype)
        ctx.save_for_backward(query, own, output, lse)
        ctx.settings = (packed, window, scale)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (query, own, output, lse), (packed, window, scale) = ctx.saved_tensors, ctx.settings
        query_gradient, visitor_gradient = (torch.zeros_like(each, dtype=torch.float32) for each in (query, own))
        for source, visitor in _going_round(own, packed):
            for rows, keys, visible in packed.blocks(source, window):
                # Given the merged output and log-sum-exp, the kernel's backward gives this block's exact share.
                (key, value), merged = visitor[:, keys], (gradient[rows], output[rows], lse[rows])
                to_query, *to_visitor = fused_backward(query[rows], key, value, _mask(visible), scale, *merged)
                query_gradient[rows] += to_query
                visitor_gradient.index_add_(1, keys, torch.stack(to_visitor))
            visitor_gradient = _Passing(visitor_gradient, packed).received()  # The last step takes it home.
        return query_gradient.to(query.dtype), visitor_gradient.to(own.dtype), None, None, None


class _Passing:
    """A tensor on its way to the next rank, and the previous rank's on its way here."""

    def __init__(self, sent: Tensor, packed: RingSlice) -> None:
        self._arriving, self._requests = sent, []
        if packed.ranks > 1:
            self._arriving = torch.empty_like(sent)
            after, before = (
                distributed.get_global_rank(packed.group, (packed.rank + step) % packed.ranks) for step in (1, -1)
            )
            transfers = [(distributed.isend, sent, after), (distributed.irecv, self._arriving, before)]
            self._requests = distributed.batch_isend_irecv(
                [distributed.P2POp(*each, packed.group) for each in transfers]
            )

    def received(self) -> Tensor:
        for request in self._requests:
            request.wait()
        return self._arriving


def _going_round(own: Tensor, packed: RingSlice) -> Iterator[tuple[int, Tensor]]:
    """Each rank's number and block, starting with this one's. The next block travels while the caller computes."""
    visitor = own
    for step in range(packed.ranks):
        passing = _Passing(visitor, packed) if step + 1 < packed.ranks else None
        yield (packed.rank - step) % packed.ranks, visitor
        visitor = visitor if passing is None else passing.received()


def _mask(visible: Any) -> Tensor | bool:
    """A `Block`'s `visible` as the kernels take it."""
    if not isinstance(visible, tuple):
        return visible == "causal"
    queries, keys, window = visible
    distance = queries[:, None] - keys
    return (distance >= 0) & (distance < window)
