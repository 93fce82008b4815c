"""Losses over ranked responses. Each has an entry for each comparison."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..host import on_host, to_device
from .log_ratios import f_divergence_scores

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
    discopop_tau: float = 0.05
    f_divergence_type: str = "reverse_kl"
    f_alpha_divergence_coef: float = 0.5

    def scores(self, side: Responses) -> Tensor:
        """What stands for the log-ratios under the chosen divergence."""
        return f_divergence_scores(side.log_ratios, self.f_divergence_type, self.f_alpha_divergence_coef)

    def gap(self, chosen: Responses, rejected: Responses) -> Tensor:
        """How far the chosen reward is ahead of the rejected one, beyond the margin."""
        return self.beta * self.scores(chosen) - self.beta * self.scores(rejected) - self.margin


# Losses on the gap between two rewards.


def sigmoid_loss(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    """DPO: Bradley-Terry on scaled log-ratios (Rafailov et al. 2023, arXiv 2305.18290)."""
    rewards = options.beta * options.scores(chosen), options.beta * options.scores(rejected)
    return bradley_terry_loss(*rewards, options.margin, options.label_smoothing)


def sigmoid_norm_loss(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    """The same on the log-ratios' means for one token."""
    better, worse = (options.beta * options.scores(side) / side.lengths for side in (chosen, rejected))
    return bradley_terry_loss(better, worse, options.margin)


def ipo_loss(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    """The squared distance of the mean log-ratios' gap from 1 / (2 `beta`) (Azar et al. 2023, arXiv 2310.12036)."""
    gap = options.scores(chosen) / chosen.lengths - options.scores(rejected) / rejected.lengths
    return (gap - 1 / (2 * options.beta)).square()


def hinge_loss(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    """How far the chosen reward is from leading by 1 + `margin` (Liu et al. 2023, arXiv 2309.06657)."""
    return (1 - options.gap(chosen, rejected)).relu()


def robust_loss(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    """An unbiased estimate of DPO's loss from labels that flip (Chowdhury et al. 2024, arXiv 2403.00409)."""
    gap, flipped = options.gap(chosen, rejected), options.label_smoothing
    return (flipped * logsigmoid(-gap) - (1 - flipped) * logsigmoid(gap)) / (1 - 2 * flipped)


def udpo_loss(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    """The negative log-likelihood of a label that may have flipped, less its floor, with a steepest slope of 1."""
    gap, odds = options.gap(chosen, rejected), options.label_smoothing / (1 - options.label_smoothing)
    if not odds:
        return -logsigmoid(gap)
    scale = (1 + math.sqrt(odds)) / (1 - math.sqrt(odds))
    return -scale * (odds + (1 - odds) * gap.sigmoid()).log()


def exo_loss(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    """The KL divergence of the policy's preference from the smoothed label (Ji et al. 2024, arXiv 2402.00856)."""
    gap, flipped = options.gap(chosen, rejected), options.label_smoothing
    wins, loses = logsigmoid(gap), logsigmoid(-gap)
    return wins.exp() * (wins - math.log1p(-flipped)) + loses.exp() * (loses - math.log(flipped))


def discopop_loss(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    """The logistic loss below a gap of 0, and the exponential one above (Lu et al. 2024, arXiv 2406.08414)."""
    gap = options.gap(chosen, rejected)
    gate = gap / options.discopop_tau
    return -logsigmoid(gap) * (-gate).sigmoid() + (logsigmoid(gate) - gap).exp()  # exp(-gap) alone would overflow.


# Losses on each reward by itself.


def nca_loss(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    """Raises the chosen reward, and holds both down half as hard (Chen et al. 2024, arXiv 2402.05369)."""
    better, worse = options.beta * chosen.log_ratios, options.beta * rejected.log_ratios
    return -logsigmoid(better) - (logsigmoid(-better) + logsigmoid(-worse)) / 2


def bco_loss(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    """Takes each reward for a classifier's logit of being chosen (Jung et al. 2024, arXiv 2404.04656)."""
    return -logsigmoid(options.beta * chosen.log_ratios) - logsigmoid(-options.beta * rejected.log_ratios)


def sppo_loss(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    """The log-ratios' squared distances from plus and minus 1 / (2 `beta`) (Wu et al. 2024, arXiv 2405.00675)."""
    target = 1 / (2 * options.beta)
    return (chosen.log_ratios - target).square() + (rejected.log_ratios + target).square()


def apo_zero_loss(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    """Raises the chosen reward and lowers the rejected one (D'Oosterlinck et al. 2024, arXiv 2408.06266)."""
    return (-options.beta * chosen.log_ratios).sigmoid() + (options.beta * rejected.log_ratios).sigmoid()


def apo_down_loss(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    """Lowers the chosen reward, and the rejected one further. It is from the same paper."""
    better, worse = options.beta * chosen.log_ratios, options.beta * rejected.log_ratios
    return better.sigmoid() + (worse - better).sigmoid()


# Losses on the batch's distribution of rewards. Their k-th entry is that of the k-th quantile.


def aot_loss(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    """The policy's sorted gaps in log-probability against the reference's (Melnyk et al. 2024, arXiv 2406.05882)."""
    gaps = chosen.log_probs - rejected.log_probs, chosen.reference_log_probs - rejected.reference_log_probs
    return _dominance_loss(*gaps, options)


def aot_unpaired_loss(chosen: Responses, rejected: Responses, options: PairwiseOptions) -> Tensor:
    """The sorted chosen log-ratios against the sorted rejected ones. It is from the same paper."""
    return _dominance_loss(chosen.log_ratios, rejected.log_ratios, options)


def _dominance_loss(higher: Tensor, lower: Tensor, options: PairwiseOptions) -> Tensor:
    gaps = options.beta * (higher.sort().values - lower.sort().values)
    return bradley_terry_loss(gaps, torch.zeros_like(gaps), label_smoothing=options.label_smoothing)


# Losses without a reference.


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
    takes_divergence: bool = False
    sorts_batch: bool = False


PAIRWISE_LOSSES = {
    "sigmoid": PairwiseLoss(sigmoid_loss, takes_smoothing=True, takes_divergence=True),
    "ipo": PairwiseLoss(ipo_loss, takes_margin=False, takes_divergence=True),
    "hinge": PairwiseLoss(hinge_loss, takes_divergence=True),
    "simpo": PairwiseLoss(simpo_loss, needs_reference=False, takes_smoothing=True),
    "orpo": PairwiseLoss(odds_ratio_loss, needs_reference=False, takes_margin=False),
    "sigmoid_norm": PairwiseLoss(sigmoid_norm_loss, takes_divergence=True),
    "robust": PairwiseLoss(robust_loss, takes_smoothing=True, takes_divergence=True),
    "udpo": PairwiseLoss(udpo_loss, takes_smoothing=True, takes_divergence=True),
    "exo_pair": PairwiseLoss(exo_loss, takes_smoothing=True, takes_divergence=True),
    "discopop": PairwiseLoss(discopop_loss, takes_divergence=True),
    "nca_pair": PairwiseLoss(nca_loss, takes_margin=False),
    "bco_pair": PairwiseLoss(bco_loss, takes_margin=False),
    "sppo_hard": PairwiseLoss(sppo_loss, takes_margin=False),
    "apo_zero": PairwiseLoss(apo_zero_loss, takes_margin=False),
    "apo_down": PairwiseLoss(apo_down_loss, takes_margin=False),
    "aot": PairwiseLoss(aot_loss, takes_margin=False, takes_smoothing=True, sorts_batch=True),
    "aot_unpaired": PairwiseLoss(aot_unpaired_loss, takes_margin=False, takes_smoothing=True, sorts_batch=True),
}
