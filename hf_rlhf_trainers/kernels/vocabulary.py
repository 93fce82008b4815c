"""Log-probabilities and cross-entropy over a vocabulary, from one tile of logits at a time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from .cross_entropy import chunked_cross_entropy, linear_cross_entropy
from .log_probs import chunked_log_probs


class LogitRule(NamedTuple):
    """What a language model does to its head's output: it multiplies by `scale`, and may then apply a soft `cap`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1.0 else logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


class LinearHead(NamedTuple):
    """A head that is `hidden @ weight.T + bias`, with `weight` [vocabulary, width]."""

    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.weight, self.bias)


Head = LinearHead | Callable[[Tensor], Tensor]
"""From [tokens, width] to new logits [tokens, vocabulary]."""


def token_scores(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    *,
    rule: LogitRule = LogitRule(),
    temperature: float = 1.0,
    entropy_gradient: bool = False,
    sized_for: int = 0,
) -> Tensor:
    """[2, n] in fp32: the log-probability of each of `targets` [n], and the entropy there."""
    return chunked_log_probs(hidden, lambda each: rule(head(each)), targets, temperature, entropy_gradient, sized_for)


def summed_cross_entropy(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    counts: Tensor,
    *,
    rule: LogitRule = LogitRule(),
    label_smoothing: float = 0.0,
    sized_for: int = 0,
) -> tuple[Tensor, Tensor]:
    """The loss summed with `counts` [n], and each token's unsmoothed negative log-likelihood [n] without gradient."""
    if isinstance(head, LinearHead) and rule == LogitRule():
        return linear_cross_entropy(hidden, *head, targets, counts, label_smoothing)
    return chunked_cross_entropy(hidden, lambda each: rule(head(each)), targets, counts, label_smoothing, sized_for)
