"""Rewards and advantages. Tensors are [episodes, actions], and `mask` is true from a row's start to its last action."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad


def at_last_action(rewards: Tensor, mask: Tensor) -> Tensor:
    """Each episode's reward [episodes] at its last action, and 0 elsewhere. An episode without actions gets none."""
    return torch.where(mask & ~following(mask), rewards[:, None].float(), 0.0)


def following(values: Tensor) -> Tensor:
    """What the next action has, and 0 after the last column."""
    return pad(values, (0, 1))[:, 1:]


def generalized_advantages(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """GAE (Schulman et al. 2015, arXiv 1506.02438), with a value of 0 after the last action. It is 0 at padding."""
    rewards, values = (torch.where(mask, each.float(), 0.0) for each in (rewards, values))
    advantages = rewards + gamma * following(values) - values
    for step in reversed(range(advantages.shape[1] - 1)):
        advantages[:, step] += gamma * lam * advantages[:, step + 1]
    return advantages


def whitened(values: Tensor, mask: Tensor) -> Tensor:
    """`values` with mean 0 and population deviation 1 under `mask`, and 0 at padding. Equal values all give 0."""
    variance, mean = torch.var_mean(values[mask].float(), correction=0)
    return torch.where(mask, (values - mean) * (variance + 1e-8).rsqrt(), 0.0)


def group_advantages(rewards: Tensor, leave_one_out: bool, scaling: str) -> Tensor:
    """How much better each of `rewards` [groups, completions] is than its group's mean. Equal rewards give exactly 0.

    Args:
        rewards: Two or more to a group. One that is NaN counts in no statistic, and its advantage is 0.
        leave_one_out: The mean is that of the group's other rewards (Ahmadian et al. 2024, arXiv 2402.14740).
        scaling: Divide by the sample deviation of the `group` or of the whole `batch`, plus 1e-4; or `none`.
    """
    shifted = (rewards - rewards.nanmedian(1, keepdim=True).values).double()  # A mean of equal numbers may be rounded.
    advantages, sizes = shifted - shifted.nanmean(1, keepdim=True), (~rewards.isnan()).sum(1, keepdim=True)
    advantages = advantages * sizes / (sizes - 1) if leave_one_out else advantages
    if scaling != "none":
        advantages = advantages / (deviation(shifted if scaling == "group" else rewards.reshape(1, -1)) + 1e-4)
    return advantages.nan_to_num(0.0).float()


def standardized(values: Tensor) -> Tensor:
    """`values` [n] minus their mean, over their sample deviation plus 1e-4. NaN does not count, and gives 0."""
    return group_advantages(values[None], leave_one_out=False, scaling="group")[0]


def decoupled_rewards(rewards: Tensor, weights: Tensor) -> Tensor:
    """GDPO's reward (arXiv 2601.05242): the weighted sum of what each source gave, standardised within its group.

    `rewards` is [sources, groups, completions], and `weights` [sources]. It is NaN where every source gave NaN.
    """
    each = group_advantages(rewards.flatten(0, 1), leave_one_out=False, scaling="group").view_as(rewards)
    return (weights[:, None, None] * each).sum(0).where(~rewards.isnan().all(0), torch.nan)


def differ(rewards: Tensor) -> Tensor:
    """[groups] whether a group of `rewards` [groups, completions] has two that differ. NaN does not count."""
    return rewards.nan_to_num(-torch.inf).amax(1) > rewards.nan_to_num(torch.inf).amin(1)


def deviation(rows: Tensor) -> Tensor:
    """[rows, 1] the sample deviation of each of `rows` [rows, n], in which NaN does not count."""
    squares = (rows - rows.nanmean(1, keepdim=True)).square()
    return (squares.nansum(1, keepdim=True) / ((~rows.isnan()).sum(1, keepdim=True) - 1).clamp(min=0)).sqrt()


def explained_variance(values: Tensor, returns: Tensor) -> Tensor:
    """1 if `values` [n] predict `returns` [n] up to a constant, and 0 if they do no better than one."""
    return 1 - (returns - values).var(correction=0) / returns.var(correction=0).clamp(min=1e-12)


@dataclass
class RunningMoments:
    """The mean and the population variance of all numbers so far."""

    count: int = 0
    mean: float = 0.0
    variance: float = 0.0

    def add(self, values: Tensor) -> None:
        """Take in `values` [n]."""
        mean, variance = values.double().mean().item(), values.double().var(correction=0).item()
        self.count += len(values)
        share, gap = len(values) / self.count, mean - self.mean
        self.variance = (1 - share) * self.variance + share * variance + share * (1 - share) * gap**2
        self.mean += share * gap

    @property
    def divisor(self) -> float:
        """The deviation, or 1 while all numbers are equal."""
        return self.variance**0.5 if self.variance**0.5 > 1e-6 * abs(self.mean) else 1.0


def adapted_kl_coefficient(coefficient: float, kl: float, target: float, episodes: int, horizon: int) -> float:
    """The proportional controller of Ziegler et al. 2019 (arXiv 1909.08593), after `episodes` with this mean `kl`."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coefficient * (1 + error * min(episodes / horizon, 1.0))
