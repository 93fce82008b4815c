"""Rollouts in TRL's order: which process samples an episode, which batch trains on it, and what is logged of them."""

import math
from collections.abc import Callable, Iterator, Sequence, Sized
from itertools import count
from statistics import fmean, stdev
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import TrainerState

from ..checkpoints.folder import SavedFolder
from ..data.processors.prompt import Prompt
from ..introspection import Model
from ..losses.policy import importance_weights
from ..rollouts.buffer import select_episodes
from ..rollouts.schedule import Schedule, SizedSchedule
from ..rollouts.types import Episode, Rollout, RolloutShape
from ..trainers.arguments import OnlineArguments
from ..trainers.components.episode_report import EpisodeReport
from ..trainers.components.episodes import EpisodeSampler
from ..trainers.components.rollout_manager import RolloutManager
from .prompts import PromptCollator, batches_per_rollout, prompts_per_rollout, training_rows
from .reward_funcs import TrlRewards
from .rows import Dataset
from .table import write_table

_ENTROPY_STATE_NAME = "entropy_ctrl_state.json"
_SUMMARIES: dict[str, Callable[[list[int]], float]] = {"mean": fmean, "min": min, "max": max}


class RolloutPrompts(list[Prompt]):
    """One for each episode of the run's rollout with this `number`, which may be the first of an epoch."""

    def __init__(self, prompts: Sequence[Prompt], group_size: int, number: int, starts_epoch: bool) -> None:
        super().__init__(prompt for prompt in prompts for _ in range(group_size))
        self.number, self.starts_epoch = number, starts_epoch


class TrlReport(EpisodeReport):
    """With TRL's names for the metrics. One that has no value is NaN, and sources that share a name are averaged."""

    def statistics(self, episodes: Sequence[Episode]) -> dict[str, float | None]:
        lengths, found = [each.length for each in episodes], dict[str, float | None]()
        ended = [each.length for each in episodes if each.trajectory.stopped]
        for kind, values in (("length", lengths), ("terminated_length", ended or [0])):
            found |= {f"completions/{name}_{kind}": each(values) for name, each in _SUMMARIES.items()}
        found["completions/clipped_ratio"] = 1 - len(ended) / len(episodes)
        for name in self.names:
            parts = (part for part, other in enumerate(self.names) if other == name)
            means, deviations = zip(*(_moments([each.rewards[at] for each in episodes]) for at in parts), strict=True)
            found |= {f"rewards/{name}/mean": _moments(means)[0], f"rewards/{name}/std": _moments(deviations)[0]}
        if self.names:
            found["reward"], found["reward_std"] = _moments([each.reward for each in episodes])
        shared = super().statistics(episodes)
        return found | {name: value for name, value in shared.items() if name.startswith(("tools/", "sampling/"))}


class TrlRolloutManager(RolloutManager):
    """Each process samples one stretch of a rollout's episodes, and trains on those alone."""

    rewards: TrlRewards
    report_class = TrlReport
    collator: PromptCollator
    _unlogged: tuple[list[Episode], list[float]] = [], []

    def loader(self, dataset: Dataset, shape: RolloutShape, step_size: int, epoch_now: Callable[[], int]) -> DataLoader:
        """Plans that take a rollout's episodes in their order, into which `shuffle` has put them by then."""
        args, size, is_sized = self.args, prompts_per_rollout(self.args), isinstance(dataset, Sized)
        seed = args.seed if getattr(args, "shuffle_dataset", True) else None
        if is_sized and len(dataset) < size:
            raise ValueError(
                f"A rollout takes {size} prompts, and the training set has only {len(dataset)}. Add prompts, or lower "
                "the batch size or generation_batch_size."
            )

        def rollouts() -> Iterator[RolloutPrompts]:
            numbers = count(epoch_now() * (len(dataset) // size) if is_sized else 0)
            for epoch in [epoch_now()] if is_sized else count():
                place = None
                for place, rows in enumerate(training_rows(dataset, size, seed, epoch)):
                    yield RolloutPrompts(self.collator(rows)["prompts"], shape.group_size, next(numbers), place == 0)
                if place is None:
                    return

        # To this schedule a whole rollout is one step, so it may begin and end anywhere within the optimizer's.
        sizes = (shape.group_size, size * shape.group_size, shape.epochs, batches_per_rollout(args))
        plan = (rollouts, *sizes, args.process_index, args.world_size, args.seed)
        schedule = SizedSchedule(*plan, len(dataset) // size * size * shape.group_size) if is_sized else Schedule(*plan)
        return DataLoader(schedule, batch_size=None, collate_fn=lambda plan: plan, generator=torch.Generator())

    def share(self, prompts: list[Prompt], group_size: int) -> list[int]:
        return torch.arange(len(prompts)).view(self.args.world_size, -1)[self.args.process_index].tolist()

    def sample(
        self, prompts: list[Prompt], group_size: int, state: TrainerState, sampler: EpisodeSampler, skips_equal: bool
    ) -> list[Episode]:
        """Every episode is measured, since each counts in the logged entropy."""
        return super().sample(prompts, group_size, state, sampler, skips_equal=False)

    def reward(self, episodes: list[Episode], sampler: EpisodeSampler, state: TrainerState) -> None:
        self.report.names = self.rewards.names  # A script may have replaced them.
        super().reward(episodes, sampler, state)

    def tabulate(self, episodes: list[Episode], *rest: Any) -> tuple[dict[str, Tensor], dict[str, float]]:
        tensors, metrics = super().tabulate(episodes, *rest)
        entropy = pad_sequence([torch.tensor(each.measures["entropy"]) for each in episodes], batch_first=True)
        return tensors | {"entropy": entropy}, metrics

    def store(self, episodes: list[Episode], step: int, tensors: dict[str, Tensor], metrics: dict[str, float]) -> None:
        super().store(episodes, step, tensors, metrics)
        if self.args.log_completions and self.args.process_index == 0:
            self._unlogged = episodes, tensors["advantages"][:, 0].tolist()

    def load(self, saved: SavedFolder | None, model: Model) -> None:
        """TRL's own checkpoints hold no rollout, so the run samples again, as it would there."""
        is_trls = saved is not None and saved.is_foreign
        super().load(None if is_trls else saved, model)
        if saved is not None and is_trls and (state := saved.json(_ENTROPY_STATE_NAME)):
            was_low = state["last_world_entropy"] <= getattr(self.args, "entropy_target", 0)
            self._set_state({"entropy_coef": state["entropy_coef"], "entropy_was_low": was_low})

    def log_table(self, step: int) -> None:
        """For `log_completions`, log the latest rollout unless it has been."""
        (episodes, advantages), self._unlogged = self._unlogged, ([], [])
        if episodes:
            write_table(episodes, self.rewards.names, advantages, step, self.args)

    def shuffle(self, episodes: list[Episode], prompts: RolloutPrompts, iterations: int) -> None:
        """Deal the pending rollout's episodes to optimizer steps at random, and sort those of a step by length."""
        args, batches = self.args, batches_per_rollout(self.args)
        share = self.share(prompts, 1)
        own = [share[place] for place in torch.randperm(len(share)).tolist()]
        masks_cut = getattr(args, "mask_truncated_completions", False)

        def key(place: int) -> tuple[list[int], int]:
            first = prompts.number * iterations * batches + place // args.per_device_train_batch_size
            steps = [(first + reuse * batches) // args.gradient_accumulation_steps for reuse in range(iterations)]
            trajectory = episodes[own[place]].trajectory
            return steps, len(trajectory.token_ids) if trajectory.stopped or not masks_cut else 0

        order = gather_object([own[place] for place in sorted(range(len(own)), key=key)])
        self.tensors = select_episodes(self.tensors, order, encoder_decoder=False)


def correction_metrics(rollout: Rollout, args: OnlineArguments) -> dict[str, float]:
    """How far vLLM's log-probabilities are from the trainer's, and the ratios that correct for that."""
    mode, log_ratio = args.vllm_importance_sampling_mode, rollout.logprobs - rollout.sampler_logprobs
    bounds = args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max
    places = (slice(None), 0) if mode.startswith("sequence") else rollout.loss_mask
    ratios, raw = (importance_weights(log_ratio, mode, *each)[places] for each in (bounds, (None, None)))
    series = {"importance_sampling_ratio": ratios, "raw_importance_sampling_ratio": raw}
    series["sampling_logp_difference"] = log_ratio[rollout.loss_mask].abs()
    found = {
        f"sampling/{name}/{kind}": summary(each.tolist())
        for name, each in series.items()
        for kind, summary in _SUMMARIES.items()
    }
    return found | {"sampling/frac_modified_importance_sampling_ratio": (ratios != raw).float().mean().item()}


def _moments(values: Sequence[float | None]) -> tuple[float, float]:
    """The mean and the sample deviation of those that are numbers."""
    known = [each for each in values if each is not None and not math.isnan(each)]
    return fmean(known) if known else math.nan, stdev(known) if len(known) > 1 else math.nan
