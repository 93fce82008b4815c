"""What a trainer asks of whatever samples for it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import nn

from ...data.chat.replies import ReplyReader
from ..types import RolloutRequest, Trajectory


class RolloutEngine(ABC):
    """Writes completions for an online trainer. Each process has its own.

    All processes call `sync_weights` together. If the model is sharded, they also call `generate` equally often.

    Attributes:
        matches_trainer: Whether trajectories have the `logprobs` and `entropy` of the very model that is trained. If
            not, the trainer computes its own, and the engine's are only the rollout's `sampler_logprobs`.
        dtype: The precision of an engine that holds a copy of the policy. If it is set, the trainer compares the
            engine's log-probabilities with its own, stops if rounding cannot explain the gap, and else corrects it.
        raw_logprobs: Whether that engine's log-probabilities are at a temperature of 1, whatever the request's is.
        queues_requests: Whether one call takes any number of requests, and not `per_device_rollout_batch_size`.
    """

    matches_trainer = raw_logprobs = queues_requests = False
    dtype: torch.dtype | None = None

    def __str__(self) -> str:
        return f"The rollout engine {type(self).__name__}"

    @abstractmethod
    def generate(self, requests: Sequence[RolloutRequest]) -> list[Trajectory]:
        """One trajectory for each request, in order."""

    def sync_weights(self, model: nn.Module) -> None:  # noqa: B027
        """Take the weights of the policy, which may be sharded. It is called before each rollout and evaluation."""

    def sleep(self) -> None:  # noqa: B027
        """Free what training can use. Nothing is sampled before the next `sync_weights`."""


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
