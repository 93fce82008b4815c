"""Rollouts on the stock loop: the loader gives plans for batches, and a rollout is made when a plan needs it."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from itertools import chain, count
from math import gcd
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, RandomSampler
from transformers.trainer import TRAINER_STATE_NAME

from ...checkpoints.folder import SavedFolder
from ...checkpoints.names import ROLLOUT_NAME, ROLLOUT_STATE_NAME
from ...checkpoints.tensor_files import read_tensors, write_tensors
from ...data.processors.prompt import Prompt, collate_prompts
from ...data.rows import Rows
from ...errors import naming_failed_write
from ...introspection import Model
from ...metrics.output_files import append_lines, drop_steps_from
from ...rollouts.buffer import episode_tokens, make_rollout, rollout_tensors, select_episodes
from ...rollouts.rewards import Rewards
from ...rollouts.schedule import BatchPlan, Schedule, SizedSchedule
from ...rollouts.types import Advantages, Episode, Rollout, RolloutShape
from ..arguments import OnlineArguments
from .checkpointer import CheckpointPart
from .episodes import EpisodeSampler

COMPLETIONS_NAME = "completions.jsonl"


class RolloutManager(CheckpointPart):
    """Plans, samples, rewards and holds rollouts, and keeps the pending one in each checkpoint.

    Every process holds the whole rollout. Its statistics are therefore global, and one process can save it.

    Args:
        get_state: Gives what else the method needs in order to resume, as JSON.
        set_state: Takes that back, or an empty dict for a new run.

    Attributes:
        tensors: The pending rollout's, or nothing.
        metrics: What is logged of it.
    """

    def __init__(
        self,
        args: OnlineArguments,
        rewards: Rewards,
        get_state: Callable[[], Mapping[str, object]],
        set_state: Callable[[Mapping[str, Any]], None],
    ) -> None:
        self.args, self._rewards, self._get_state, self._set_state = args, rewards, get_state, set_state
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
            raise ValueError(f"dataloader_drop_last leaves nothing of {len(dataset)} prompts: a rollout has {size}.")
        return DataLoader(schedule, batch_size=None, collate_fn=lambda plan: plan, generator=torch.Generator())

    def sample(self, prompts: list[Prompt], group_size: int, step: int, sampler: EpisodeSampler) -> list[Episode]:
        """A rewarded episode for each of all processes' `prompts`, of which this process samples its share."""
        args, size = self.args, self.args.per_device_rollout_batch_size
        # Neighbours in length are padded little, and the stride gives each process its share of the long ones.
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
        groups = torch.tensor(order).view(-1, gcd(group_size, -(-len(order) // args.world_size)))
        own, episodes = groups[args.process_index :: args.world_size].flatten().tolist(), []
        for start in range(0, groups[:: args.world_size].numel(), size):
            chosen = own[start : start + size]
            run = chosen or order[:1]  # A sharded model needs every process in every pass.
            seeds = [[args.seed, step, index] for index in run]
            episodes += sampler([prompts[index] for index in run], seeds)[: len(chosen)]
        numbered = gather_object(list(zip(own, self.reward(episodes), strict=True)))
        episodes = [episode for _, episode in sorted(numbered, key=lambda pair: pair[0])]
        if args.process_index == 0 and (shown := episodes[: args.num_logged_completions]):
            with naming_failed_write(file := Path(args.output_dir, COMPLETIONS_NAME)):
                append_lines([{"step": step, **self.describe(episode)} for episode in shown], file)
        return episodes

    def reward(self, episodes: list[Episode]) -> list[Episode]:
        """Give the episodes their rewards."""
        parts = self._rewards(episodes)
        totals = parts @ self._rewards.weights
        for episode, each, total in zip(episodes, parts.tolist(), totals.tolist(), strict=True):
            episode.rewards, episode.reward = each, total
        return episodes

    def store(
        self,
        episodes: list[Episode],
        encoder_decoder: bool,
        columns: Sequence[str],
        estimate: Callable[[Rollout], Tensor | Advantages],
    ) -> None:
        """Make these episodes the pending rollout, with the advantages that `estimate` gives."""
        tokens = episode_tokens(episodes, encoder_decoder)
        advantages = estimate(rollout := make_rollout(episodes, tokens.loss_mask, columns))
        advantages = advantages if isinstance(advantages, Advantages) else Advantages(advantages)
        self.tensors = rollout_tensors(tokens, rollout, advantages)
        self.metrics = {**self.summarize(episodes), **{name: float(each) for name, each in advantages.metrics.items()}}

    def batch(self, plan: BatchPlan, encoder_decoder: bool) -> dict[str, Tensor]:
        """The batch of the pending rollout that `plan` names."""
        if not self.tensors or len(self.tensors["labels"]) != len(plan.prompts):
            raise ValueError(
                "The checkpoint holds no rollout that fits. Resume with the batch sizes and data of its run."
            )
        return select_episodes(self.tensors, plan.episodes, encoder_decoder)

    def summarize(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """The metrics of rewarded episodes."""
        names = self._rewards.names if len(self._rewards.names) > 1 else []
        return {
            "reward": fmean(each.reward for each in episodes),
            "reward_std": pstdev(each.reward for each in episodes),
            **{f"rewards/{name}": fmean(each.rewards[part] for each in episodes) for part, name in enumerate(names)},
            **({"kl": fmean(each.kl for each in episodes)} if "reference_log_probs" in episodes[0].measures else {}),
            "entropy": fmean(entropy for each in episodes for entropy in each.measures["entropy"]),
            "completion_length": fmean(len(each.trajectory.token_ids) for each in episodes),
            "stopped": fmean(each.trajectory.stopped for each in episodes),
        }

    def describe(self, episode: Episode) -> dict[str, object]:
        """An episode as the files of completions and of predictions have it."""
        names = self._rewards.names
        parts = {"rewards": dict(zip(names, episode.rewards, strict=True))} if len(names) > 1 else {}
        kl = {"kl": episode.kl} if "reference_log_probs" in episode.measures else {}
        texts = {"predict": episode.text} | ({"reasoning": episode.reasoning} if episode.reasoning else {})
        return {"prompt": episode.prompt.content, **texts, "reward": episode.reward, **parts, **kl}

    def required_files(self, model: Model) -> list[tuple[str, ...]]:
        return [(ROLLOUT_NAME,), (ROLLOUT_STATE_NAME,)]

    def reason_not_to_save(self) -> str | None:
        return None if all(each.isfinite().all() for each in self.tensors.values()) else "its rollout is not finite"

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
                drop_steps_from(step, Path(self.args.output_dir, COMPLETIONS_NAME))
        self.metrics = state.pop("metrics", {})
        self._set_state(state)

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
