"""Log-probabilities of chosen tokens, from the logits of one chunk of tokens at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from .cross_entropy import chunk_count

_KEPT_CHUNKS = 2  # With more, backward projects each a second time instead of keeping its logits.
_CPU_ROWS = 16  # A CPU is fastest on as many logits as its cache holds.


def chunked_log_probs(
    hidden: Tensor,
    project: Callable[[Tensor], Tensor],
    tokens: Tensor,
    temperature: float = 1.0,
    entropy_gradient: bool = False,
    sized_for: int = 0,
) -> Tensor:
    """The log-probability of each token under `project(hidden)`, and the entropy there.

    Args:
        hidden: [n, width].
        project: From [chunk, width] to new logits [chunk, vocabulary], which are then overwritten.
        tokens: [n] ids.
        temperature: What the logits are divided by.
        entropy_gradient: If False, the entropy counts as a constant, which is cheaper.
        sized_for: `project` is called as often as it would be for this many tokens, if those are more.

    Returns:
        [2, n] in fp32: the log-probabilities and the entropies.
    """

    def of_chunk(hidden: Tensor, tokens: Tensor) -> Tensor:
        logits = project(hidden).float()
        with torch.autocast(logits.device.type, enabled=False):
            return _LogProbs.apply(logits, tokens.to(logits.device)[:, None], temperature, entropy_gradient)

    calls = chunk_count(len(tokens), sized_for)
    if calls <= _KEPT_CHUNKS and torch.is_grad_enabled():
        return of_chunk(hidden, tokens)  # Chunks would save no memory, and each make a gradient of the head's size.
    chunks = zip(hidden.tensor_split(calls), tokens.tensor_split(calls), strict=True)
    if not torch.is_grad_enabled():
        return torch.cat([of_chunk(*chunk) for chunk in chunks], dim=1)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks], dim=1)


class _LogProbs(torch.autograd.Function):
    """One buffer holds the logits, then the probabilities, then the gradient. Autograd would make six of that size."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, temperature: float, entropy_gradient: bool) -> Tensor:
        probabilities, results = logits.detach(), []
        rows = _CPU_ROWS if logits.device.type == "cpu" else max(len(logits), 1)
        for block, chosen in zip(probabilities.split(rows), tokens.split(rows), strict=True):
            log_probs = (block if temperature == 1.0 else block.div_(temperature)).log_softmax(-1)
            picked = log_probs.gather(-1, chosen).squeeze(-1)
            # A token that the model rules out gives 0 x -inf, and adds nothing.
            results.append(torch.stack([picked, -log_probs.mul_(torch.exp(log_probs, out=block)).nansum(-1)]))
        result = torch.cat(results, dim=1)
        ctx.save_for_backward(probabilities, tokens, result)
        ctx.temperature, ctx.entropy_gradient = temperature, entropy_gradient
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        probabilities, tokens, (_, entropy) = ctx.saved_tensors
        to_log_prob, to_entropy = gradient[..., None] / ctx.temperature
        factor = -to_log_prob
        if ctx.entropy_gradient:
            log_probs = probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log_()
            factor = log_probs.add_(entropy[:, None]).mul_(-to_entropy).add_(factor)
        return probabilities.mul_(factor).scatter_add_(-1, tokens, to_log_prob), None, None, None
