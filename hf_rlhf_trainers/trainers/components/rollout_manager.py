"""Rollouts on the stock loop: the loader gives plans for batches, and a rollout is made when a plan needs it."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from itertools import chain, count
from math import gcd
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate.utils import gather_object
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, RandomSampler
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from ...checkpoints.folder import SavedFolder
from ...checkpoints.names import ROLLOUT_NAME, ROLLOUT_STATE_NAME
from ...checkpoints.tensor_files import read_tensors, write_tensors
from ...data.processors.prompt import Prompt, collate_prompts
from ...data.rows import Rows
from ...introspection import Model
from ...losses.advantages import differ
from ...losses.policy import importance_weights
from ...metrics.output_files import drop_steps_from
from ...rollouts.buffer import episode_rewards, episode_tokens, make_rollout, rollout_tensors, select_episodes
from ...rollouts.rewards import Rewards
from ...rollouts.schedule import BatchPlan, Schedule, SizedSchedule
from ...rollouts.types import Advantages, Episode, Rollout, RolloutShape
from ..arguments import OnlineArguments
from .checkpointer import CheckpointPart
from .episode_report import COMPLETIONS_NAME, EpisodeReport, mean_logprob_gap
from .episodes import EpisodeSampler

_ROLLOUTS_WITHOUT_SIGNAL, _GAP_GROWTH = 10, 10
_Value = TypeVar("_Value")


class RolloutManager(CheckpointPart):
    """Plans, samples, rewards and holds rollouts, and keeps the pending one in each checkpoint.

    Every process holds the whole rollout. Its statistics are therefore global, and one process can save it.

    Args:
        get_state: Gives what else the method needs in order to resume, as JSON.
        set_state: Takes that back, or an empty dict for a new run.
        warn: Says a thing once.

    Attributes:
        tensors: The pending rollout's, or nothing.
        metrics: What is logged of it.
        rewards: Scores episodes.
        report: Turns episodes into metrics, lines of a file and tables.
    """

    report_class = EpisodeReport

    def __init__(
        self,
        args: OnlineArguments,
        rewards: Rewards,
        get_state: Callable[[], Mapping[str, object]],
        set_state: Callable[[Mapping[str, Any]], None],
        warn: Callable[[str], None],
    ) -> None:
        self.args, self.rewards, self._get_state, self._set_state = args, rewards, get_state, set_state
        self._warn, self._rollouts_without_signal, self.report = warn, 0, self.report_class(rewards.names)
        self._first_gap: float | None = None
        self.tensors: dict[str, Tensor] = {}
        self.metrics: dict[str, float] = {}

    def loader(self, dataset: Rows, shape: RolloutShape, step_size: int, epoch_now: Callable[[], int]) -> DataLoader:
        """A loader of `BatchPlan`s, for optimizer steps of `step_size` episodes."""
        args, size = self.args, shape.mini_batches * step_size // shape.group_size  # A rollout's prompts.
        seed = args.seed if args.data_seed is None else args.data_seed

        def rollouts() -> Iterator[list[Prompt]]:
            # The loader that skips batches on resuming has no `set_epoch`, so the trainer's state has to tell. And it
            # skips within one pass only, so that of a stream never ends.
            for epoch in [epoch_now()] if isinstance(dataset, Sized) else count():
                batches = self._prompts(dataset, size, seed + epoch, epoch)
                if (first := next(batches, None)) is None:
                    return
                for prompts in chain([first], batches):
                    yield [prompt for prompt in prompts for _ in range(shape.group_size)]

        processes = (args.gradient_accumulation_steps, args.process_index, args.world_size)
        plan = (rollouts, shape.group_size, step_size, shape.epochs, *processes, seed)
        if not isinstance(dataset, Sized):
            schedule = Schedule(*plan)
        elif number := len(dataset) - args.dataloader_drop_last * (len(dataset) % size):
            schedule = SizedSchedule(*plan, number * shape.group_size)
        else:
            raise ValueError(
                f"dataloader_drop_last would drop all {len(dataset)} prompts, since a rollout needs {size}. Set it to "
                "False, or lower the batch size."
            )
        return DataLoader(schedule, batch_size=None, collate_fn=lambda plan: plan, generator=torch.Generator())

    def sample(
        self, prompts: list[Prompt], group_size: int, state: TrainerState, sampler: EpisodeSampler, skips_equal: bool
    ) -> list[Episode]:
        """A rewarded and measured episode for each of all processes' `prompts`. This process samples its share.

        With `skips_equal`, a group whose rewards are equal keeps the engine's numbers, and costs no pass.
        """
        sampler.sync()
        episodes = sampler.repeating_if_stale(lambda: self._sample(prompts, group_size, state, sampler, skips_equal))
        if (gap := mean_logprob_gap(episodes)) is not None:
            self._first_gap = gap if self._first_gap is None else self._first_gap
            if gap > _GAP_GROWTH * max(self._first_gap, 1e-3):
                self._warn(
                    f"sampling/logprob_gap has grown {_GAP_GROWTH}-fold. {sampler.engine} may be missing new weights."
                )
        return episodes

    def _sample(
        self, prompts: list[Prompt], group_size: int, state: TrainerState, sampler: EpisodeSampler, skips_equal: bool
    ) -> list[Episode]:
        own = self.share(prompts, group_size)
        played = own or [0]  # A sharded model needs every process in every pass.
        seeds = [[self.args.seed, state.global_step, index] for index in played]
        episodes = sampler.play([prompts[index] for index in played], seeds)[: len(own)]
        sampler.engine.sleep()
        self.reward(episodes, sampler, state)

        rewards = _in_order(own, episode_rewards(episodes).tolist())
        is_needed = differ(torch.tensor(rewards, dtype=torch.float64).view(-1, group_size)) | (not skips_equal)
        needed = [episode for index, episode in zip(own, episodes, strict=True) if is_needed[index // group_size]]
        sampler.measure(needed or episodes[:1])  # One is enough to see whether the engine is stale.
        return _in_order(own, episodes)

    def share(self, prompts: list[Prompt], group_size: int) -> list[int]:
        """The indices of the episodes that this process samples, in that order."""
        # Neighbours in length are padded little, and the stride gives each process its share of the long ones.
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
        groups = torch.tensor(order).view(-1, gcd(group_size, -(-len(order) // self.args.world_size)))
        return groups[self.args.process_index :: self.args.world_size].flatten().tolist()

    def reward(self, episodes: list[Episode], sampler: EpisodeSampler, state: TrainerState) -> None:
        """Give their rewards to the episodes that the `sampler` has just played."""
        environments = {"environments": sampler.actor.environments} if sampler.actor.environments else {}
        self.rewards(episodes, {"trainer_state": state, **environments})

    def watch_signal(self, episodes: list[Episode], group_size: int) -> None:
        """Warn if rewards are missing from this rollout, or have taught nothing for long."""
        rewards = episode_rewards(episodes).view(-1, group_size if group_size > 1 else len(episodes))
        if rewards.isnan().any():
            self._warn("Every reward function gave None for some completions. Those completions get an advantage of 0.")
        self._rollouts_without_signal = (
            0 if differ(rewards).any() or rewards.numel() == 1 else self._rollouts_without_signal + 1
        )
        if self._rollouts_without_signal == _ROLLOUTS_WITHOUT_SIGNAL:
            self._warn(
                f"For {_ROLLOUTS_WITHOUT_SIGNAL} rollouts in a row, all completions of each prompt got the same "
                f"reward, so the rewards teach nothing. Read {COMPLETIONS_NAME}: the task may be too hard or too "
                "easy, completions may be cut at max_completion_length, or a reward function may not find the answer."
            )

    def tabulate(
        self,
        episodes: list[Episode],
        encoder_decoder: bool,
        columns: Sequence[str],
        estimate: Callable[[Rollout], Tensor | Advantages],
    ) -> tuple[dict[str, Tensor], dict[str, float]]:
        """The episodes as the tensors that batches are cut from, with `estimate`'s advantages; and their metrics."""
        args, tokens = self.args, episode_tokens(episodes, encoder_decoder)
        advantages = estimate(rollout := make_rollout(episodes, tokens.loss_mask, columns))
        advantages = advantages if isinstance(advantages, Advantages) else Advantages(advantages)
        metrics, weights = {name: float(each) for name, each in advantages.metrics.items()}, None
        if args.vllm_importance_sampling_correction and any(each.logprob_gap is not None for each in episodes):
            bounds = args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max
            log_ratio = rollout.logprobs - rollout.sampler_logprobs
            weights = importance_weights(log_ratio, args.vllm_importance_sampling_mode, *bounds)
            metrics["sampling/importance_weight"] = weights[rollout.loss_mask].mean().item()
        return rollout_tensors(tokens, rollout, advantages, weights), self.report.metrics(episodes) | metrics

    def store(self, episodes: list[Episode], step: int, tensors: dict[str, Tensor], metrics: dict[str, float]) -> None:
        """Make these episodes the pending rollout, given what `tabulate` makes of them."""
        self.tensors, self.metrics = tensors, metrics
        if self.args.process_index == 0:
            means = tensors["advantages"].sum(1) / torch.tensor([each.length for each in episodes])
            self.report.keep(step, episodes, means.tolist(), self.args)

    def batch(self, plan: BatchPlan, encoder_decoder: bool) -> dict[str, Tensor]:
        """The batch of the pending rollout that `plan` names."""
        if len(self.tensors["advantages"]) != len(plan.prompts):
            raise ValueError(
                "The rollout in the checkpoint does not fit this run. Resume with the same batch sizes and data as "
                "the run that saved it."
            )
        return select_episodes(self.tensors, plan.episodes, encoder_decoder)

    def required_files(self, model: Model) -> list[tuple[str, ...]]:
        return [(ROLLOUT_NAME,), (ROLLOUT_STATE_NAME,)]

    def reason_not_to_save(self) -> str | None:
        return (
            None
            if all(each.isfinite().all() for each in self.tensors.values())
            else "its rollout has values that are not finite"
        )

    def save(self, folder: Path, model: Model) -> None:
        if self.tensors and self.args.should_save:
            write_tensors(folder / ROLLOUT_NAME, self.tensors)
            state = json.dumps({"metrics": self.metrics, **self._get_state()}, indent=2)
            (folder / ROLLOUT_STATE_NAME).write_text(state + "\n", encoding="utf-8")

    def load(self, saved: SavedFolder | None, model: Model) -> None:
        self.tensors, state = {}, {}
        if saved is not None:
            saved.required(ROLLOUT_STATE_NAME)
            self.tensors, state = read_tensors(saved.required(ROLLOUT_NAME)), dict(saved.json(ROLLOUT_STATE_NAME))
            if self.args.process_index == 0:
                step = saved.json(TRAINER_STATE_NAME)["global_step"]
                drop_steps_from(step, self.report.file(self.args))
        self.metrics = state.pop("metrics", {})
        self._set_state(state)

    def discard_earlier_start(self) -> None:
        if self.args.process_index == 0:
            drop_steps_from(0, self.report.file(self.args))

    def _prompts(self, dataset: Any, size: int, seed: int, epoch: int) -> Iterator[list[Prompt]]:
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        generator, drops = torch.Generator().manual_seed(seed), self.args.dataloader_drop_last
        shuffles = not isinstance(dataset, IterableDataset) and self.args.train_sampling_strategy != "sequential"
        sampler = RandomSampler(dataset, generator=generator) if shuffles else None
        loader = DataLoader(
            dataset, size, None, sampler, collate_fn=collate_prompts, drop_last=drops, generator=generator
        )
        return (batch["prompts"] for batch in loader)


def _in_order(indices: list[int], values: list[_Value]) -> list[_Value]:
    """All processes' `values`, by their `indices`."""
    return [
        value for _, value in sorted(gather_object(list(zip(indices, values, strict=True))), key=lambda pair: pair[0])
    ]
