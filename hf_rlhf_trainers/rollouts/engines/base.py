"""What a trainer asks of whatever samples for it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import nn

from ...data.chat.replies import ReplyReader
from ..types import RolloutRequest, Trajectory


class RolloutEngine(ABC):
    """Generates completions for an online trainer. Subclass it and pass an instance as `rollout_engine`.

    Each process has its own engine. All processes call `sync_weights` together. If the model is sharded, they also call
    `generate` the same number of times.

    Attributes:
        matches_trainer: Set it to True if the trajectories' `logprobs` and `entropy` come from the very model that is
            being trained. Otherwise the trainer computes its own, and keeps the engine's as `sampler_logprobs`.
        dtype: Set it to the engine's precision if the engine holds a copy of the policy. The trainer then compares the
            engine's log-probabilities with its own. It corrects for a gap that rounding explains, and stops at a larger
            one.
        raw_logprobs: Set it to True if such an engine reports log-probabilities at a temperature of 1, whatever the
            request's temperature is.
        queues_requests: Set it to True if `generate` takes any number of requests. Otherwise it gets at most
            `per_device_rollout_batch_size` at a time.
    """

    matches_trainer = raw_logprobs = queues_requests = False
    dtype: torch.dtype | None = None

    def __str__(self) -> str:
        return f"The rollout engine {type(self).__name__}"

    @abstractmethod
    def generate(self, requests: Sequence[RolloutRequest]) -> list[Trajectory]:
        """Return one `Trajectory` for each `RolloutRequest`, in the same order."""

    def sync_weights(self, model: nn.Module) -> None:  # noqa: B027
        """Load the policy's current weights, which may be sharded. It is called before each rollout and evaluation."""

    def sleep(self) -> None:  # noqa: B027
        """Free memory for training. It is called after sampling, and `sync_weights` precedes the next `generate`."""


def up_to_stop(
    request: RolloutRequest,
    reader: ReplyReader,
    ids: list[int],
    logprobs: list[float],
    entropy: list[float] | None = None,
) -> Trajectory:
    """The trajectory of sampled tokens, without any that came after it should have ended."""
    ids = ids[: request.max_new_tokens]
    at_token = next((at for at, token in enumerate(ids, 1) if token in request.stop_token_ids), None)
    stop = reader.length_to_stop(ids[:at_token], request.stop_strings) or at_token
    end = stop or len(ids)
    return Trajectory(ids[:end], [True] * end, logprobs[:end], stop is not None, entropy and entropy[:end])
