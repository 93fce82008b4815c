"""Losses over ranked responses."""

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
