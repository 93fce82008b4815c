"""What a trainer asks of whatever samples for it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import nn

from ..types import RolloutRequest, Trajectory


class RolloutEngine(ABC):
    """Writes completions for an online trainer. Each process has its own, and all make the same calls.

    Attributes:
        matches_trainer: Whether trajectories have the `logprobs` and `entropy` of the very model that is trained. If
            not, the trainer computes its own, and the engine's are only the rollout's `sampler_logprobs`.
    """

    matches_trainer = False

    @abstractmethod
    def generate(self, requests: Sequence[RolloutRequest]) -> list[Trajectory]:
        """One trajectory for each request, in order."""

    def sync_weights(self, model: nn.Module) -> None:  # noqa: B027
        """Take the weights of the policy, which may be sharded. It is called before each rollout and evaluation."""
