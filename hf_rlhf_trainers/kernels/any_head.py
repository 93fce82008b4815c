"""Scores under a head that can only be called, such as a quantised one or one with an adapter."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.utils.checkpoint import checkpoint

from .devices import backend_for, sizes_for
from .softmax import Scores, Softmax, checked_targets, initial_statistics

Result = TypeVar("Result")


def chunked_scores(
    hidden: Tensor,
    head: Callable[[Tensor], Tensor],
    targets: Tensor,
    counts: Tensor | None,
    softmax: Softmax,
    sized_for: int,
) -> Scores:
    """The scores of `targets` [n] under `head(hidden)`. Given `counts` [n], the likelihood is summed."""

    def score(hidden: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        logits = head(hidden).contiguous()
        return _LogitScores.apply(logits, checked_targets(targets, logits.shape[1], logits.device), softmax)

    chunks = in_chunks(score, (hidden, targets), sizes_for(hidden).chunk_tokens, sized_for)
    likelihood, *rest = (torch.cat(parts) for parts in zip(*chunks, strict=True))
    if counts is not None:
        likelihood = (likelihood * counts.to(likelihood.device, non_blocking=counts.is_cpu)).sum()
    return Scores(likelihood, *rest)


def in_chunks(score: Callable[..., Result], tensors: Sequence[Tensor], size: int, sized_for: int) -> list[Result]:
    """Call `score` on chunks of at most `size` tokens of the `tensors`, which are [n, ...] each.

    A sharded head communicates in every call, so the number of calls depends only on the larger of n and `sized_for`.
    """
    calls = -(-max(len(tensors[0]), sized_for, 1) // size)
    *chunks, last = zip(*(each.tensor_split(calls) for each in tensors), strict=True)
    # Backward forms each chunk's logits again. It starts with the last, for which that would save no memory.
    run = partial(checkpoint, score, use_reentrant=False) if torch.is_grad_enabled() else score
    # If chunks shared one half-precision copy of an fp32 weight, their gradients would add up in half precision.
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        return [*(run(*chunk) for chunk in chunks), score(*last)]
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    softmax: Softmax


class _LogitScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, logits: Tensor, targets: Tensor, softmax: Softmax) -> tuple[Tensor, ...]:
        (tokens, vocabulary), backend = logits.shape, backend_for(logits)
        statistics = initial_statistics(targets, softmax.finds_argmax)
        for tile in backend.sizes.tiles(vocabulary, tokens):
            backend.update_statistics_(softmax, statistics, logits[:, tile], targets - tile.start)
        scores, ctx.softmax = softmax.scores(statistics, vocabulary), softmax
        ctx.save_for_backward(logits, targets, statistics)
        ctx.mark_non_differentiable(scores.log_prob, scores.summary)
        return tuple(scores)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, to_likelihood: Tensor, to_entropy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        logits, targets, statistics = ctx.saved_tensors
        (tokens, vocabulary), backend = logits.shape, backend_for(logits)
        coefficients = ctx.softmax.coefficients(statistics, vocabulary, to_likelihood, to_entropy)
        gradient = torch.empty_like(logits)  # The head's own backward may still need the logits.
        for tile in backend.sizes.tiles(vocabulary, tokens):
            backend.write_gradient_(ctx.softmax, coefficients, logits[:, tile], targets - tile.start, gradient[:, tile])
        return gradient, None, None
