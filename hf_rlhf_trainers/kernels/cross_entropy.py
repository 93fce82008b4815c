"""Cross-entropy over a vocabulary, holding the logits of one chunk of tokens at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import cross_entropy, linear
from torch.utils.checkpoint import checkpoint

IGNORE_INDEX = -100
"""The label of a position that carries no loss."""

CHUNK_TOKENS = 512


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, counts: Tensor, label_smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Cross-entropy of `hidden @ weight.T + bias`.

    A chunk's gradients are formed while its logits exist, so nothing is projected twice.

    Args:
        hidden: [tokens, width].
        weight: [vocabulary, width].
        bias: [vocabulary], or None.
        targets: [tokens] ids.
        counts: [tokens] how often each token counts in the sum.
        label_smoothing: The share of the target that is spread over the whole vocabulary.

    Returns:
        The summed loss, and each token's unsmoothed negative log-likelihood [tokens], which has no gradient.
    """
    return _LinearCrossEntropy.apply(hidden, weight, bias, targets, counts, label_smoothing, torch.is_grad_enabled())


def chunked_cross_entropy(
    hidden: Tensor,
    project: Callable[[Tensor], Tensor],
    targets: Tensor,
    counts: Tensor,
    label_smoothing: float = 0.0,
    sized_for: int = 0,
) -> tuple[Tensor, Tensor]:
    """`linear_cross_entropy` for any `project` from [tokens, width] to logits; backward runs it a second time.

    `project` is called as often as it would be for `sized_for` tokens, if those are more.
    """

    def chunk_loss(hidden: Tensor, targets: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = project(hidden).to(targets.device).log_softmax(-1, dtype=torch.float32)
        return _summed_loss(log_probs, targets, counts, label_smoothing)

    calls = chunk_count(len(targets), sized_for)
    chunks = zip(*(tensor.tensor_split(calls) for tensor in (hidden, targets, counts)), strict=True)
    losses, nll = zip(*(checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks), strict=True)
    return torch.stack(losses).sum(), torch.cat(nll).detach()


def chunk_count(tokens: int, sized_for: int) -> int:
    """How many chunks hold `tokens`, or `sized_for` if that is more. Never none, so that every process projects."""
    return -(-max(tokens, sized_for, 1) // CHUNK_TOKENS)


def row_nll(logits: Tensor, targets: Tensor) -> Tensor:
    """Sum the loss of each row of `logits` [rows, length, vocabulary] at `targets` [rows, length], giving [rows]."""
    rows = zip(logits, targets.to(logits.device), strict=True)  # One row at a time bounds the fp32 copy.
    return torch.stack([cross_entropy(row.float(), ids, reduction="sum") for row, ids in rows])


def _summed_loss(log_probs: Tensor, targets: Tensor, counts: Tensor, label_smoothing: float) -> tuple[Tensor, Tensor]:
    nll = -log_probs.gather(-1, targets[:, None]).squeeze(-1)
    losses = (1 - label_smoothing) * nll - label_smoothing * log_probs.mean(-1) if label_smoothing else nll
    return (losses * counts).sum(), nll


def _logit_gradient_(log_probs: Tensor, targets: Tensor, counts: Tensor, label_smoothing: float) -> Tensor:
    """Overwrite `log_probs` with the summed loss's gradient: the softmax minus the smoothed target."""
    gradient = log_probs.exp_()
    if label_smoothing:
        gradient -= label_smoothing / gradient.shape[-1]
    gradient[torch.arange(len(targets), device=targets.device), targets] -= 1 - label_smoothing
    return gradient.mul_(counts[:, None])


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        counts: Tensor,
        label_smoothing: float,
        grad_enabled: bool,
    ) -> tuple[Tensor, Tensor]:
        needs_hidden, needs_weight, needs_bias = (grad_enabled and needed for needed in ctx.needs_input_grad[:3])
        grad_hidden = torch.empty_like(hidden, dtype=torch.float32) if needs_hidden else None
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if needs_bias and bias is not None else None
        grad_weight = grad_logits = None
        # With few tokens the weight's gradient is larger than its two factors, so backward forms it, once.
        defers = needs_weight and len(targets) <= min(CHUNK_TOKENS, weight.shape[1])
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        loss = hidden.new_zeros((), dtype=torch.float32)
        nll = hidden.new_empty(len(targets), dtype=torch.float32)

        for start in range(0, max(len(targets), 1), CHUNK_TOKENS):
            chunk = slice(start, start + CHUNK_TOKENS)
            logits = linear(hidden[chunk], weight, bias).float()
            log_probs = torch.log_softmax(logits, -1, out=logits)
            chunk_loss, nll[chunk] = _summed_loss(log_probs, targets[chunk], counts[chunk], label_smoothing)
            loss += chunk_loss
            if not grad_enabled:
                continue
            grad_logits = _logit_gradient_(log_probs, targets[chunk], counts[chunk], label_smoothing).to(dtype)
            if grad_hidden is not None:
                grad_hidden[chunk] = grad_logits @ weight
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0, dtype=torch.float32)
            if needs_weight and not defers:
                grad_weight = _add_product_(grad_weight, grad_logits.T, hidden[chunk])

        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias, *((grad_logits, hidden) if defers else (None, None)))
        ctx.mark_non_differentiable(nll)
        return loss, nll

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor, _grad_nll: Tensor) -> tuple[Tensor | None, ...]:
        *gradients, grad_logits, hidden = ctx.saved_tensors
        grad_hidden, grad_weight, grad_bias = (None if each is None else each * grad_loss for each in gradients)
        if grad_logits is not None:
            grad_weight = _add_product_(None, grad_logits.T, hidden).mul_(grad_loss)
        return grad_hidden, grad_weight, grad_bias, None, None, None, None


def _add_product_(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right` in fp32, in place if there is a `total`."""
    if total is None:
        return (left @ right).float()
    return total.addmm_(left, right) if left.dtype == torch.float32 else total.add_(left @ right)
