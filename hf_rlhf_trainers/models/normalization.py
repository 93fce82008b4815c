"""Bringing a reward model's scores to mean 0 and deviation 1."""

import math
from dataclasses import asdict, dataclass

from torch import Tensor
from transformers import PreTrainedConfig

_ROUNDING = 1e-6


@dataclass(frozen=True)
class Normalization:
    """Three fields of a model's config, under the names that OpenRLHF gives them.

    Attributes:
        normalize_reward: Whether scores are normalised.
        mean: The mean of the head's output on some dataset.
        std: Its standard deviation.
    """

    normalize_reward: bool = False
    mean: float = 0.0
    std: float = 1.0

    def __post_init__(self) -> None:
        if not (math.isfinite(self.mean) and math.isfinite(self.std) and self.std >= 0):
            raise ValueError(
                f"Rewards cannot be normalised with a mean of {self.mean} and a standard deviation of {self.std}."
            )

    @classmethod
    def of(cls, config: PreTrainedConfig | None, normalize_reward: bool | None = None) -> "Normalization":
        """What `config` says, but for `normalize_reward` if that is given."""
        stored = getattr(config, "normalize_reward", None)
        # Without that field, another kind of model may mean something else by the other two.
        mean, std = (None if stored is None else getattr(config, name, None) for name in ("mean", "std"))
        if normalize_reward and mean is None and std is None:
            raise ValueError(
                "normalize_reward=True needs the mean and standard deviation of the rewards, which this model has "
                "not saved. Call RewardTrainer.measure_rewards first."
            )
        applies = stored if normalize_reward is None else normalize_reward
        return cls(bool(applies), float(mean or 0.0), 1.0 if std is None else float(std))

    def store(self, config: PreTrainedConfig) -> None:
        """Write the fields into `config`, or remove them if they say nothing."""
        if self != Normalization():
            vars(config).update(asdict(self))
        elif hasattr(config, "normalize_reward"):
            for name in asdict(self):
                vars(config).pop(name, None)

    @property
    def divisor(self) -> float:
        """The deviation, or 1 if it is zero but for rounding."""
        return self.std if self.std > _ROUNDING * abs(self.mean) else 1.0

    def __call__(self, scores: Tensor) -> Tensor:
        """Normalise `scores` of any shape, if that is switched on."""
        return (scores - self.mean) / self.divisor if self.normalize_reward else scores
