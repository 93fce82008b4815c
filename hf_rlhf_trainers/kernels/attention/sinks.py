"""Attention sinks in variable-length FlashAttention, from the two CUDA operators below `varlen_attn`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class FlashWithSinks(torch.autograd.Function):
    """A sink adds to the softmax's denominator alone, so it only scales the output.

    The kernel's log-sum-exp has no gradient. But its backward is exact, given that output and the whole denominator.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor,
        bounds: tuple[Tensor, Tensor, int, int],
        reach: int,
        scale: float | None,
    ) -> Tensor:
        """As `varlen_attn`, with `sinks` [heads] as logits. A query sees `reach` earlier keys, or with -1 all."""
        ctx.sizes = (*bounds, 0.0, True)  # No dropout, and causal.
        ctx.options = {"scale": scale, "window_size_left": reach, "window_size_right": 0}
        output, lse, *random_state, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, *ctx.sizes, False, **ctx.options
        )
        whole = torch.logaddexp(lse, sinks.float()[:, None])
        output.mul_((lse - whole).exp().T[..., None])
        ctx.save_for_backward(query, key, value, sinks, output, whole, *random_state)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Of the inputs and the sinks."""
        query, key, value, sinks, output, lse, *random_state = ctx.saved_tensors
        to_inputs = torch.ops.aten._flash_attention_backward(
            gradient.contiguous(), query, key, value, output, lse, *ctx.sizes, *random_state, **ctx.options
        )
        to_sinks = None
        if ctx.needs_input_grad[3]:
            shares = (sinks.float()[:, None] - lse).exp()
            to_sinks = -(shares * (gradient * output).sum(-1, dtype=torch.float32).T).sum(1)
        return *to_inputs, to_sinks, None, None, None
