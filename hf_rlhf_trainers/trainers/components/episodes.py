"""An actor's episodes, and the trainer's own numbers for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from accelerate.utils import gather_object
from torch import Tensor

from ...data.batches import TokenBatch
from ...data.processors.prompt import Prompt
from ...distributed.collectives import all_reduce_max
from ...errors import EngineError
from ...forward.modes import in_eval_mode
from ...forward.probe import is_half_precision
from ...forward.readouts.language import LogProbs
from ...forward.runner import ModelRunner
from ...introspection import is_encoder_decoder
from ...rollouts.actor import Actor, Seeds
from ...rollouts.buffer import batch_on, episode_tokens
from ...rollouts.engines.base import RolloutEngine
from ...rollouts.types import Episode, Trajectory
from ..arguments import OnlineArguments
from .critic import Critic, critic_of
from .reference import Reference

# The mean gap for each token that rounding explains. In bf16 it is usually a fifth of this.
_HALF_GAP, _FP32_GAP = 0.1, 2e-3
_ENOUGH_TOKENS = 64


class StaleEngineError(EngineError):
    """The engine's log-probabilities are not those of the model that is trained."""

    def __init__(self, finding: str) -> None:
        super().__init__(
            f"{finding} It seems to sample from other weights than the trainer's, so training on its samples would be "
            "wrong. Check that a server was started with the same model, or for an adapter with the same base model. "
            "If the two are meant to differ, as when only one is quantised, raise vllm_max_logprob_gap."
        )
        self.finding = finding


@dataclass
class EpisodeSampler:
    """Has the `player` use the `actor`, and measures with the policy's `runner`, the `reference` and the `critic`.

    All processes call each method together, also those that have no episode to measure.
    """

    actor: Actor
    player: Callable[[Actor, Sequence[Prompt], Seeds], list[Episode]]
    runner: ModelRunner
    reference: Reference | None
    critic: Critic | None
    args: OnlineArguments
    is_on_policy: bool
    _seed: Sequence[int] = ()
    _turns: int = 0

    @property
    def engine(self) -> RolloutEngine:
        """What the actor samples with."""
        return self.actor.engine

    def sync(self) -> None:
        """Give the engine the policy's weights."""
        self.engine.sync_weights(self.runner.model)

    def play(self, prompts: Sequence[Prompt], seeds: Seeds) -> list[Episode]:
        """One episode for each prompt, still without its reward and with only the engine's numbers."""
        self._seed, self._turns = seeds[0], 0
        with torch.no_grad(), in_eval_mode(self.runner.model):
            return self.player(self.actor, prompts, seeds)

    def sample(self, contexts: Sequence[Sequence[int]], max_new_tokens: int | None) -> list[Trajectory]:
        """For a `rollout_func` that is playing: one turn for each context."""
        like, self._turns = self.actor.settings, self._turns + 1
        like = like._replace(max_new_tokens=max_new_tokens or like.max_new_tokens)
        prompts = (replace(like.prompt, ids=[*map(int, ids)]) for ids in contexts)
        seed = [*self._seed, 0, 0, self._turns]
        return self.actor.generate([like._replace(prompt=each, seed=[*seed, row]) for row, each in enumerate(prompts)])

    def measure(self, episodes: list[Episode]) -> list[Episode]:
        """Give the episodes the numbers that training needs. It raises if the engine's own show that it is stale."""
        model, size, device = self.runner.model, self.args.per_device_rollout_batch_size, self.args.device
        most = all_reduce_max(len(episodes), device) if self.args.world_size > 1 else len(episodes)
        for start in range(0, most, size):
            own = episodes[start : start + size]
            batch = batch_on(episode_tokens(own, is_encoder_decoder(model)), device)
            with torch.no_grad(), in_eval_mode(model):
                measures = self.runner.redirect(partial(self._measures, batch))
            for name, values in measures.items():
                for episode, row in zip(own, values.float().tolist(), strict=False):
                    episode.measures[name] = row[: episode.length]
        if self.engine.dtype is not None:
            for episode in episodes:
                self._compare(episode)
            self._check_gap(episodes)
        return episodes

    def repeating_if_stale(self, work: Callable[[], list[Episode]]) -> list[Episode]:
        """Do `work`, and once more after a new sync if need be: a server may restart, unseen, between two requests."""
        try:
            return work()
        except StaleEngineError as error:
            self.runner.warn(f"{error.finding} The weights are sent again, and the episodes are repeated.")
            self.sync()
            return work()

    def _check_gap(self, episodes: Sequence[Episode]) -> None:
        """Each process may have an engine of its own, so any that has enough tokens is also judged alone."""
        own = sum(each.logprob_gap or 0 for each in episodes), sum(each.length for each in episodes)
        parts = gather_object([own])
        parts = [tuple(map(sum, zip(*parts, strict=True))), *(each for each in parts if each[1] >= _ENOUGH_TOKENS)]
        gap = max(total / count for total, count in parts)
        is_exact = self.engine.dtype == torch.float32 and not (is_half_precision(self.runner.model) or self.args.tf32)
        sharpening = 1 if self.engine.raw_logprobs else min(self.args.temperature, 1)
        limit = self.args.vllm_max_logprob_gap or (_FP32_GAP if is_exact else _HALF_GAP) / sharpening
        if not gap <= limit:
            raise StaleEngineError(
                f"{self.engine} gives log-probabilities that differ from the trainer's by {gap:.3g} per token on "
                f"average, and the limit is {limit:.3g}."
            )

    def _compare(self, episode: Episode) -> None:
        measures, scale = episode.measures, 1 / self.args.temperature if self.engine.raw_logprobs else 1
        pairs = zip(measures.pop("raw_log_probs", measures["log_probs"]), measures["sampler_log_probs"], strict=True)
        gaps = [own - engines if engines else 0.0 for own, engines in pairs]
        episode.logprob_gap = sum(map(abs, gaps))
        # An error in the logits grows with 1 / temperature, to the first order.
        measures["sampler_log_probs"] = [
            own - scale * gap for own, gap in zip(measures["log_probs"], gaps, strict=True)
        ]

    def _measures(self, batch: TokenBatch) -> dict[str, Tensor]:
        """Numbers like `batch.loss_mask`. The policy runs only if the engine's own will not do."""
        runner, readout, found, policy = self.runner, LogProbs(self.args.temperature), {}, None
        is_compared = self.reference is not None or not self.is_on_policy
        # In fewer bits generation rounds otherwise than training does, and the first ratio would not be 1.
        is_rounded = is_compared and (is_half_precision(runner.model) or self.args.tf32)
        needs_states = self.critic is not None and critic_of(runner.model) is None
        if self.engine.dtype is not None and self.engine.raw_logprobs and self.args.temperature != 1:
            found["raw_log_probs"] = runner.forward(batch, LogProbs()).logprobs
        if not self.engine.matches_trainer or self.actor.rollout_func or is_rounded or needs_states:
            if self.reference is None:
                policy = runner.forward(batch, readout)
            else:
                policy, found["reference_log_probs"] = self.reference.with_policy(runner, batch, readout)
            found |= {"log_probs": policy.logprobs, "entropy": policy.entropy}
        elif self.reference is not None:
            found["reference_log_probs"] = self.reference.logprobs(runner, batch, self.args.temperature)
        return found if self.critic is None else found | {"values": self.critic.values(runner.model, batch, policy)}
