"""Losses over ranked responses. Each has an entry for each comparison."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..host import on_host, to_device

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
    device, ranks = ranks.device, on_host(ranks)
    present = ranks != ABSENT
    beats = (ranks[:, :, None] < ranks[:, None, :]) & present[:, :, None] & present[:, None, :]
    return Comparisons(*(to_device(each, device) for each in beats.nonzero(as_tuple=True)))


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


class Responses(NamedTuple):
    """One side of each comparison under a language model, [comparisons] each. Log-probabilities are fp32 sums."""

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

    @property
    def log_odds(self) -> Tensor:
        """Those of `mean_log_probs`."""
        log_probs = self.mean_log_probs.clamp(max=-torch.finfo(torch.float32).eps)  # Certainty has infinite odds.
        return log_probs - (-log_probs.expm1()).log()


class PairwiseOptions(NamedTuple):
    """The `DPOArguments` of the same names, and the rows' own `margin`."""

    beta: float
    margin: Tensor | float
    label_smoothing: float
    simpo_gamma: float


def sigmoid_loss(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    """DPO: Bradley-Terry on scaled log-ratios (Rafailov et al. 2023, arXiv 2305.18290)."""
    rewards = options.beta * chosen.log_ratios, options.beta * rejected.log_ratios
    return bradley_terry_loss(*rewards, options.margin, options.label_smoothing)


def ipo_loss(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    """The squared distance of the mean log-ratios' gap from 1 / (2 `beta`) (Azar et al. 2023, arXiv 2310.12036)."""
    gap = chosen.log_ratios / chosen.lengths - rejected.log_ratios / rejected.lengths
    return (gap - 1 / (2 * options.beta)).square()


def hinge_loss(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    """How far the chosen reward is from leading by 1 + `margin` (Liu et al. 2023, arXiv 2309.06657)."""
    return (1 + options.margin - options.beta * chosen.log_ratios + options.beta * rejected.log_ratios).relu()


def simpo_loss(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    """Bradley-Terry on scaled mean log-probabilities (Meng et al. 2024, arXiv 2405.14734)."""
    rewards = options.beta * chosen.mean_log_probs, options.beta * rejected.mean_log_probs
    return bradley_terry_loss(*rewards, options.margin + options.simpo_gamma, options.label_smoothing)


def odds_ratio_loss(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    """Minus the log-sigmoid of the log odds ratio, times `beta` (Hong et al. 2024, arXiv 2403.07691)."""
    return options.beta * -logsigmoid(chosen.log_odds - rejected.log_odds)


class PairwiseLoss(NamedTuple):
    """A `function` that gives each comparison's loss, and what it reads."""

    function: Callable[[Responses, Responses, PairwiseOptions], Tensor]
    needs_reference: bool = True
    takes_margin: bool = True
    takes_smoothing: bool = False


PAIRWISE_LOSSES = {
    "sigmoid": PairwiseLoss(sigmoid_loss, takes_smoothing=True),
    "ipo": PairwiseLoss(ipo_loss, takes_margin=False),
    "hinge": PairwiseLoss(hinge_loss),
    "simpo": PairwiseLoss(simpo_loss, needs_reference=False, takes_smoothing=True),
    "orpo": PairwiseLoss(odds_ratio_loss, needs_reference=False, takes_margin=False),
}
