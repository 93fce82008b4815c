"""Losses over ranked responses. Each has an entry for each comparison."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

ABSENT = -100
"""The rank of a response that an example does not have. `Trainer` pads with the same value."""


class Comparisons(NamedTuple):
    """Every (better, worse) pair in a batch, as three index tensors of shape [comparisons]."""

    example: Tensor
    better: Tensor
    worse: Tensor

    def sides(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Pick the better and the worse side, each [comparisons], from `values` [examples, K]."""
        return values[self.example, self.better], values[self.example, self.worse]


def comparisons(ranks: Tensor) -> Comparisons:
    """List the comparisons in `ranks` [examples, K], where 0 is best. Tied and absent responses give none."""
    present = ranks != ABSENT
    beats = (ranks[:, :, None] < ranks[:, None, :]) & present[:, :, None] & present[:, None, :]
    return Comparisons(*beats.nonzero(as_tuple=True))


def bradley_terry_loss(
    chosen: Tensor,
    rejected: Tensor,
    margin: Tensor | float = 0.0,
    label_smoothing: float = 0.0,
    center_rewards_coefficient: float = 0.0,
) -> Tensor:
    """The negative log-likelihood that each chosen response wins.

    Args:
        chosen: [comparisons] scores of the better responses.
        rejected: [comparisons] scores of the worse responses.
        margin: A number or [comparisons]; how far ahead the better response should be.
        label_smoothing: The probability that a label is the wrong way round.
        center_rewards_coefficient: Weight of `(chosen + rejected) ** 2`, which pulls the mean score to zero.

    Returns:
        [comparisons] losses in fp32.
    """
    chosen, rejected = chosen.float(), rejected.float()
    gap = chosen - rejected - margin
    losses = -(1 - label_smoothing) * logsigmoid(gap) - label_smoothing * logsigmoid(-gap)
    return losses + center_rewards_coefficient * torch.square(chosen + rejected)


def hinge_loss(chosen: Tensor, rejected: Tensor, margin: Tensor | float = 0.0) -> Tensor:
    """How far the chosen reward is from leading by 1 + `margin` (Liu et al. 2023, arXiv 2309.06657)."""
    return (1 + margin - chosen.float() + rejected.float()).relu()


def ipo_loss(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """The squared distance of two log-ratios' gap from 1 / (2 `beta`) (Azar et al. 2023, arXiv 2310.12036)."""
    return (chosen.float() - rejected.float() - 1 / (2 * beta)).square()


def odds_ratio_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """Minus the log-sigmoid of the log odds ratio, from log-probabilities (Hong et al. 2024, arXiv 2403.07691)."""
    return -logsigmoid(_log_odds(chosen) - _log_odds(rejected))


def _log_odds(log_probs: Tensor) -> Tensor:
    log_probs = log_probs.float().clamp(max=-torch.finfo(torch.float32).eps)  # Certainty has infinite odds.
    return log_probs - (-log_probs.expm1()).log()


class Responses(NamedTuple):
    """One side of each comparison under a language model, [comparisons] each. Log-probabilities are sums."""

    log_probs: Tensor
    reference_log_probs: Tensor
    lengths: Tensor

    @property
    def log_ratios(self) -> Tensor:
        """How much likelier the policy finds the response than the reference does."""
        return self.log_probs - self.reference_log_probs

    @property
    def mean_log_probs(self) -> Tensor:
        """The policy's, for one token."""
        return self.log_probs / self.lengths


class PairwiseOptions(NamedTuple):
    """The `DPOArguments` of the same names, and the rows' own `margin`."""

    beta: float
    margin: Tensor | float
    label_smoothing: float
    simpo_gamma: float


def _sigmoid(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    rewards = options.beta * chosen.log_ratios, options.beta * rejected.log_ratios
    return bradley_terry_loss(*rewards, options.margin, options.label_smoothing)


def _ipo(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    return ipo_loss(chosen.log_ratios / chosen.lengths, rejected.log_ratios / rejected.lengths, options.beta)


def _hinge(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    return hinge_loss(options.beta * chosen.log_ratios, options.beta * rejected.log_ratios, options.margin)


def _simpo(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    rewards = options.beta * chosen.mean_log_probs, options.beta * rejected.mean_log_probs
    return bradley_terry_loss(*rewards, options.margin + options.simpo_gamma, options.label_smoothing)


def _orpo(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    return options.beta * odds_ratio_loss(chosen.mean_log_probs, rejected.mean_log_probs)


class PairwiseLoss(NamedTuple):
    """A `function` that gives each comparison's loss, and what it reads."""

    function: Callable[[Responses, Responses, PairwiseOptions], Tensor]
    needs_reference: bool = True
    takes_margin: bool = True
    takes_smoothing: bool = False


PAIRWISE_LOSSES = {
    "sigmoid": PairwiseLoss(_sigmoid, takes_smoothing=True),
    "ipo": PairwiseLoss(_ipo, takes_margin=False),
    "hinge": PairwiseLoss(_hinge),
    "simpo": PairwiseLoss(_simpo, needs_reference=False, takes_smoothing=True),
    "orpo": PairwiseLoss(_orpo, needs_reference=False, takes_margin=False),
}
