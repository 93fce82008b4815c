"""Scores under a linear head, whose logits are formed one tile of the vocabulary at a time.

The gradient is formed on one of two schedules:

- Deferred. Forward keeps tiles up to a budget, and backward forms the others again. Each slice of the weight's gradient
  is one product over all tokens, so it is rounded and written once.
- Eager. If the gradient is known but for a factor, forward forms it for one block of tokens after another, and
  backward only multiplies. Nothing is projected twice.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from .devices import backend_for, computing_dtype
from .softmax import Scores, Softmax, checked_targets, exponentials_to_gradient_, initial_statistics, update_statistics_

_LEAST_KEPT = 0.6  # The share of a sum's logits that must be kept for the deferred schedule to be worth its time.


def linear_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, counts: Tensor | None, softmax: Softmax
) -> Scores:
    """The scores of `targets` [n] under `hidden @ weight.T + bias`. Given `counts` [n], the likelihood is summed."""
    hidden = hidden.to(computing_dtype(weight))
    targets = checked_targets(targets, len(weight), weight.device)
    counts = None if counts is None else counts.to(weight.device, non_blocking=counts.is_cpu)
    return Scores(*_LinearScores.apply(hidden, weight, bias, targets, counts, softmax, torch.is_grad_enabled()))


class _Gradients(NamedTuple):
    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


@dataclass
class _Buffer:
    """Room for a tile that is kept. It holds logits, or exp(z - `peak`) if there is a `peak` [n, 1]."""

    values: Tensor
    peak: Tensor | None = None


class _Projection:
    """The passes over the vocabulary, for up to `tokens` tokens at once. They compute in the dtype of `hidden`."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, softmax: Softmax, tokens: int) -> None:
        self.weight, self.bias, self.softmax, self.backend = weight, bias, softmax, backend_for(hidden)
        # Autocast's copy of a slice of the weight is to be no larger than a tile either.
        self.tiles = self.backend.sizes.tiles(len(weight), max(tokens, weight.shape[1]))

    def new_buffers(self, hidden: Tensor) -> list[_Buffer]:
        """Room for as many of the tiles of `hidden` as may be kept."""
        column_bytes, budget = len(hidden) * hidden.itemsize, self.backend.sizes.kept_bytes
        fitting = (tile for tile in self.tiles if tile.stop * column_bytes <= budget)
        return [_Buffer(hidden.new_empty(len(hidden), tile.stop - tile.start)) for tile in fitting]

    def new_gradients(self, hidden: Tensor, needs: tuple[bool, ...], in_blocks: bool) -> _Gradients:
        """Room for the gradients that are needed. Whatever is added to is in fp32."""
        wide = torch.promote_types(hidden.dtype, torch.float32)
        is_plain = not in_blocks and self.weight.dtype == hidden.dtype
        return _Gradients(
            torch.empty_like(hidden, dtype=wide) if needs[0] else None,
            torch.empty_like(self.weight, dtype=hidden.dtype if is_plain else wide) if needs[1] else None,
            self.weight.new_zeros(len(self.weight), dtype=wide) if needs[2] else None,
        )

    def forward(self, hidden: Tensor, targets: Tensor, buffers: list[_Buffer]) -> Tensor:
        """The softmax's statistics [n, 5 or 7]. The first tiles are left in `buffers`."""
        softmax, statistics = self.softmax, initial_statistics(targets, self.softmax.finds_argmax)
        # A CPU would notice taking them twice, and only fp32 holds them well enough.
        keeps_exponentials = hidden.is_cpu and hidden.dtype == torch.float32
        keeps_exponentials &= softmax.cap is None and not softmax.entropy_gradient
        for tile, weight, buffer in self._walk(hidden, buffers):
            logits = self._logits(hidden, tile, weight, buffer)
            if buffer is not None and keeps_exponentials:
                update_statistics_(softmax, statistics, logits, targets - tile.start, exponentiate=True)
                buffer.peak = statistics[:, :1].clone()
            else:
                self.backend.update_statistics_(softmax, statistics, logits, targets - tile.start)
            del logits  # Or two tiles would exist at once.
        return statistics

    def backward(
        self, hidden: Tensor, targets: Tensor, buffers: list[_Buffer], coefficients: Tensor, out: _Gradients, adds: bool
    ) -> None:
        """Write the gradients to `out`, or add to the head's if `adds`. This overwrites the tiles in `buffers`."""
        for tile, weight, buffer in self._walk(hidden, buffers):
            logits = self._logits(hidden, tile, weight, None) if buffer is None else buffer.values[: len(hidden)]
            if buffer is not None and buffer.peak is not None:
                exponentials_to_gradient_(self.softmax, coefficients, logits, targets - tile.start, buffer.peak)
            else:
                self.backend.write_gradient_(self.softmax, coefficients, logits, targets - tile.start, logits)
            if out.hidden is not None:
                self.backend.add_product_(out.hidden, logits, weight, int(tile.start > 0))
            if out.weight is not None:
                self.backend.add_product_(out.weight[tile], logits.T, hidden, int(adds))
            if out.bias is not None:
                out.bias[tile].add_(logits.sum(0, dtype=out.bias.dtype))
            del logits

    def _walk(self, hidden: Tensor, buffers: list[_Buffer]) -> Iterator[tuple[slice, Tensor, _Buffer | None]]:
        for number, tile in enumerate(self.tiles):
            yield tile, self.weight[tile].to(hidden.dtype), buffers[number] if number < len(buffers) else None

    def _logits(self, hidden: Tensor, tile: slice, weight: Tensor, buffer: _Buffer | None) -> Tensor:
        # With `out`, autocast leaves the product alone, so that backward forms the logits that forward did.
        out = hidden.new_empty(len(hidden), len(weight)) if buffer is None else buffer.values[: len(hidden)]
        if self.bias is None:
            return torch.mm(hidden, weight.T, out=out)
        return torch.addmm(self.bias[tile].to(hidden.dtype), hidden, weight.T, out=out)


class _Context(FunctionCtx):
    """What forward leaves for backward. The first backward uses up `buffers` or `gradients`; a second needs neither."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]
    softmax: Softmax
    buffers: list[_Buffer]
    gradients: _Gradients | None


class _LinearScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        counts: Tensor | None,
        softmax: Softmax,
        grad_enabled: bool,
    ) -> tuple[Tensor, ...]:
        needs = tuple(grad_enabled and needed for needed in ctx.needs_input_grad[:3])
        ctx.softmax, ctx.buffers, ctx.gradients = softmax, [], None
        if blocks := _eager_blocks(hidden, weight, softmax, needs, is_summed=counts is not None):
            statistics, ctx.gradients = _eager_pass(hidden, weight, bias, targets, counts, softmax, needs, blocks)
        else:
            projection = _Projection(hidden, weight, bias, softmax, len(hidden))
            ctx.buffers = projection.new_buffers(hidden) if any(needs) else []
            statistics = projection.forward(hidden, targets, ctx.buffers)
        # The weight itself, not a copy or a view: ZeRO-3 and FSDP free it, and gather it again for backward.
        ctx.save_for_backward(hidden, weight, bias, targets, counts, statistics)  # type: ignore[arg-type]
        likelihood, entropy, log_prob, summary = softmax.scores(statistics, len(weight))
        ctx.mark_non_differentiable(log_prob, summary)
        return likelihood if counts is None else (likelihood * counts).sum(), entropy, log_prob, summary

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, to_likelihood: Tensor, to_entropy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        # With no other reference to a gradient, autograd stores it in `.grad` without a copy.
        buffers, gradients, ctx.buffers, ctx.gradients = ctx.buffers, ctx.gradients, [], None
        if gradients is not None:
            for gradient, factor in zip(
                gradients, (to_likelihood[..., None], to_likelihood, to_likelihood), strict=True
            ):
                if gradient is not None:
                    gradient.mul_(factor)
        else:
            hidden, weight, bias, targets, counts, statistics = ctx.saved_tensors
            to_likelihood = to_likelihood if counts is None else to_likelihood * counts
            coefficients = ctx.softmax.coefficients(statistics, len(weight), to_likelihood, to_entropy)
            projection = _Projection(hidden, weight, bias, ctx.softmax, len(hidden))
            gradients = projection.new_gradients(hidden, ctx.needs_input_grad, in_blocks=False)
            projection.backward(hidden, targets, buffers, coefficients, gradients, adds=False)
        return *gradients, None, None, None, None


def _eager_blocks(hidden: Tensor, weight: Tensor, softmax: Softmax, needs: tuple[bool, ...], is_summed: bool) -> int:
    """The number of blocks on the eager schedule, or 0 for the deferred one."""
    trains_head = needs[1] or needs[2]
    if not any(needs) or softmax.entropy_gradient or (trains_head and not is_summed):
        return 0
    sizes, token_bytes = backend_for(hidden).sizes, len(weight) * hidden.itemsize
    blocks = -(-len(hidden) // max(min(sizes.block_tokens, sizes.kept_bytes // token_bytes), 1))
    if not trains_head:
        return blocks
    # Blocks add up in an fp32 copy of a half-precision weight's gradient, which may be larger than all the logits.
    copy_bytes = 4 * weight.numel() if weight.itemsize < 4 else 0
    defers = blocks == 1 or len(hidden) * token_bytes <= min(copy_bytes, sizes.kept_bytes / _LEAST_KEPT)
    return 0 if defers else blocks


def _eager_pass(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    counts: Tensor | None,
    softmax: Softmax,
    needs: tuple[bool, ...],
    blocks: int,
) -> tuple[Tensor, _Gradients]:
    """The statistics [n, 5 or 7], and the gradients of the likelihood summed with `counts`, which default to 1."""
    tokens = -(-len(hidden) // blocks)
    projection = _Projection(hidden, weight, bias, softmax, tokens)
    buffers, gradients = projection.new_buffers(hidden[:tokens]), projection.new_gradients(hidden, needs, True)
    counts, statistics = torch.ones_like(targets) if counts is None else counts, []
    for start in range(0, len(hidden), tokens):
        block = slice(start, start + tokens)
        statistics.append(projection.forward(hidden[block], targets[block], buffers))
        coefficients = softmax.coefficients(statistics[-1], len(weight), counts[block])
        out = gradients._replace(hidden=None if gradients.hidden is None else gradients.hidden[block])
        projection.backward(hidden[block], targets[block], buffers, coefficients, out, adds=start > 0)
    return torch.cat(statistics), gradients
