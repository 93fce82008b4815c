"""What an online trainer learns about its own run."""

from dataclasses import dataclass

from torch import Tensor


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
