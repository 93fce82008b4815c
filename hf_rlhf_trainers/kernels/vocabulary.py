"""Log-probabilities and cross-entropy over a vocabulary, from one tile of logits at a time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .any_head import chunked_scores
from .linear_head import linear_scores
from .softmax import Scores, Softmax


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
    statistics: bool = False,
    sized_for: int = 0,
) -> Tensor:
    """The log-probability of each target, and the entropy there.

    Args:
        hidden: [n, width].
        head: A `LinearHead` is tiled over the vocabulary. Any other is called on chunks of tokens.
        targets: [n] ids.
        rule: What the model does to the head's output.
        temperature: What the logits are then divided by.
        entropy_gradient: If False, the entropy counts as a constant, which is cheaper.
        statistics: Also give, as constants: 1 if the target is the likeliest token, the mean logit, and the log of the
            sum of the squared probabilities.
        sized_for: A head that is called is called as often as it would be for this many tokens, if those are more.

    Returns:
        [2, n] in fp32, or [5, n] with `statistics`, on the head's device.
    """
    softmax = Softmax(*rule, temperature, entropy=True, entropy_gradient=entropy_gradient, summary=statistics)
    scores = _scores(hidden, head, targets, None, softmax, sized_for)
    return torch.stack([scores.likelihood, scores.entropy, *scores.summary.T])


def summed_cross_entropy(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    counts: Tensor,
    *,
    rule: LogitRule = LogitRule(),
    label_smoothing: float = 0.0,
    top1: bool = False,
    entropy: bool = False,
    sized_for: int = 0,
) -> tuple[Tensor, ...]:
    """The cross-entropy, in which each token counts `counts` [n] times. The other arguments are `token_scores`'s.

    Returns:
        The summed loss, and each token's unsmoothed negative log-likelihood [n], which has no gradient. Then, if they
        are asked for, `top1` [n], which is 1 if its target is the likeliest token, and its `entropy` [n].
    """
    softmax = Softmax(*rule, smoothing=label_smoothing, entropy=entropy, top1=top1)
    scores = _scores(hidden, head, targets, counts, softmax, sized_for)
    return -scores.likelihood, -scores.log_prob, *scores.summary.T, *([scores.entropy.detach()] if entropy else [])


def _scores(
    hidden: Tensor, head: Head, targets: Tensor, counts: Tensor | None, softmax: Softmax, sized_for: int
) -> Scores:
    # A weight that wraps other tensors, as a quantised one does, may support `linear` and little else.
    if isinstance(head, LinearHead) and not is_traceable_wrapper_subclass(head.weight):
        return linear_scores(hidden, *head, targets, counts, softmax)
    return chunked_scores(hidden, head, targets, counts, softmax, sized_for)
