"""From prompts to episodes: an engine's trajectories, their texts, and the trainer's own numbers for them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ...data.batches import TokenBatch
from ...data.chat.replies import Reply, ReplyReader
from ...data.processors.prompt import Prompt
from ...forward.modes import in_eval_mode
from ...forward.probe import is_half_precision
from ...forward.readouts.language import LogProbs
from ...forward.runner import ModelRunner
from ...host import to_device
from ...introspection import check_token_ids, is_encoder_decoder
from ...rollouts.buffer import episode_tokens
from ...rollouts.engines.base import RolloutEngine
from ...rollouts.types import Episode, RolloutRequest, Trajectory
from ..arguments import OnlineArguments
from .critic import Critic, critic_of
from .reference import Reference


@dataclass(frozen=True)
class EpisodeSampler:
    """Samples with the `engine`, and measures with the policy's `runner`, the `reference` and the `critic`."""

    engine: RolloutEngine
    tokenizer: PreTrainedTokenizerBase
    runner: ModelRunner
    reference: Reference | None
    critic: Critic | None
    args: OnlineArguments
    is_on_policy: bool

    def __call__(self, prompts: Sequence[Prompt], seeds: Sequence[Sequence[int]]) -> list[Episode]:
        """One episode for each prompt, still without its reward."""
        model, limits = self.runner.model, (self.args.max_completion_length, self.args.temperature)
        with torch.no_grad(), in_eval_mode(model):
            requests = [RolloutRequest(*each, *limits) for each in zip(prompts, seeds, strict=True)]
            if len(trajectories := self.engine.generate(requests)) != len(requests):
                name = type(self.engine).__name__
                raise ValueError(f"{name} returned {len(trajectories)} trajectories for {len(requests)} requests.")
            check_token_ids(model, torch.tensor([token for each in trajectories for token in each.token_ids]))
            episodes = list(map(self._episode, prompts, trajectories))
            batch = episode_tokens(episodes, is_encoder_decoder(model))
            batch = replace(
                batch, inputs={name: to_device(each, self.args.device) for name, each in batch.inputs.items()}
            )
            measures = self.runner.redirect(lambda: self._measure(batch))
        for name, values in measures.items():
            for episode, row in zip(episodes, values.float().tolist(), strict=True):
                episode.measures[name] = row[: sum(episode.trajectory.loss_mask)]
        return episodes

    def _measure(self, batch: TokenBatch) -> dict[str, Tensor]:
        """Numbers like `batch.loss_mask`. The policy runs only if the engine's own will not do."""
        runner, readout, found, policy = self.runner, LogProbs(self.args.temperature), {}, None
        is_compared = self.reference is not None or not self.is_on_policy
        # In fewer bits generation rounds otherwise than training does, and the first ratio would not be 1.
        is_rounded = is_compared and (is_half_precision(runner.model) or self.args.tf32)
        needs_states = self.critic is not None and critic_of(runner.model) is None
        if not self.engine.matches_trainer or is_rounded or needs_states:
            if self.reference is None:
                policy = runner.forward(batch, readout)
            else:
                policy, found["reference_log_probs"] = self.reference.with_policy(runner, batch, readout)
            found |= {"log_probs": policy.logprobs, "entropy": policy.entropy}
        elif self.reference is not None:
            found["reference_log_probs"] = self.reference.logprobs(runner, batch, self.args.temperature)
        return found if self.critic is None else found | {"values": self.critic.values(runner.model, batch, policy)}

    @cached_property
    def _reader(self) -> ReplyReader:
        return ReplyReader(self.tokenizer)

    def _episode(self, prompt: Prompt, trajectory: Trajectory) -> Episode:
        reader, ids, is_seq2seq = self._reader, trajectory.token_ids, is_encoder_decoder(self.runner.model)
        has_stop_text = reader.length_to_stop(ids) is not None
        ids = ids[:-1] if trajectory.stopped and not has_stop_text else ids
        text = reader.text(ids)
        if isinstance(prompt.content, str) and not is_seq2seq:
            # On its own, SentencePiece would drop the space that joins a completion to its prompt.
            before, joined = reader.text(prompt.ids[-4:]), reader.text(prompt.ids[-4:] + ids)
            text = joined.removeprefix(before) if joined.startswith(before) else text
        text = text.partition(reader.stop_text)[0] if has_stop_text else text
        answer, reasoning = Reply(text) if isinstance(prompt.content, str) else reader.reply(text, prompt.ids)
        measures = dict.fromkeys(("sampler_log_probs", "log_probs"), trajectory.masked(trajectory.logprobs))
        measures["entropy"] = trajectory.masked(trajectory.entropy or [])
        return Episode(prompt, trajectory, answer, " " if is_seq2seq else "", measures, reasoning=reasoning)
