"""Rollouts on the stock loop: the loader gives tickets, and the batch hook redeems them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sized
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, RandomSampler
from transformers.trainer import TRAINER_STATE_NAME

from ...checkpoints.folder import SavedFolder
from ...checkpoints.names import ROLLOUT_NAME, ROLLOUT_STATE_NAME
from ...checkpoints.tensor_files import read_tensors, write_tensors
from ...data.processors.prompt import Prompt, collate_prompts
from ...forward.actions import action_mask
from ...introspection import is_encoder_decoder
from ...kernels.cross_entropy import IGNORE_INDEX
from ...metrics.output_files import drop_steps_from
from ...rollouts.buffer import Buffer, episode_batch
from ...rollouts.schedule import Schedule, SizedSchedule
from .columns import ExampleColumnsMixin
from .episodes import COMPLETIONS_NAME, EpisodesMixin
from .predictions import Rows
from .terms import TermsMixin


class OnlineMixin(TermsMixin, EpisodesMixin, ExampleColumnsMixin, ABC):
    """Makes a rollout whenever the last one is used up, and keeps the pending one in each checkpoint.

    Every process holds the whole rollout. Its statistics are therefore global, and one process can save it.
    """

    _buffer: Buffer | None = None
    _unloaded_random_state: str | None = None

    @property
    @abstractmethod
    def _rollout_use(self) -> tuple[int, int]:
        """How many optimizer steps' episodes a rollout holds, and how often it is gone through."""

    @abstractmethod
    def _learning_signals(self, rows: Rows, mask: Tensor) -> tuple[dict[str, Tensor], dict[str, float]]:
        """What the loss needs of a rollout's rows, like their actions' `mask` [episodes, actions]; and what to log."""

    def _online_state(self) -> dict[str, Any]:
        """What a resumed run needs besides the rollout, as JSON."""
        return {"metrics": self._rollout_metrics}

    def _set_online_state(self, state: dict[str, Any]) -> None:
        """Take back what `_online_state` gave. An empty state starts afresh."""
        self._rollout_metrics: dict[str, float] = state.get("metrics", {})

    def get_train_dataloader(self) -> DataLoader:
        """A loader of `BatchPlan`s, each of which `get_batch_samples` turns into a batch of episodes."""
        if self.train_dataset is None:
            raise ValueError("Trainer: training requires a train_dataset.")
        args, (steps, reuses) = self.args, self._rollout_use
        dataset = self._encode(self._open(self.train_dataset, "train_dataset"), "train")
        step_size = self.get_total_train_batch_size(args)
        size = steps * step_size // self._group_size  # A rollout's prompts.
        seed = args.seed if args.data_seed is None else args.data_seed

        def rollouts() -> Iterator[list[Prompt]]:
            # The loader that skips batches on resuming has no `set_epoch`, so the trainer's state has to tell. And it
            # skips within one pass only, so that of a stream never ends.
            for epoch in [int(self.state.epoch or 0)] if isinstance(dataset, Sized) else count():
                prompts = self._prompts(dataset, size, seed + epoch, epoch)
                if (first := next(prompts, None)) is None:
                    return
                yield from chain([first], prompts)

        processes = (args.gradient_accumulation_steps, args.process_index, args.world_size)
        plan = (rollouts, self._group_size, step_size, reuses, *processes, seed)
        if not isinstance(dataset, Sized):
            schedule = Schedule(*plan)
        elif number := len(dataset) - args.dataloader_drop_last * (len(dataset) % size):
            schedule = SizedSchedule(*plan, number * self._group_size)
        else:
            raise ValueError(f"dataloader_drop_last leaves nothing of {len(dataset)} prompts: a rollout has {size}.")
        return DataLoader(schedule, batch_size=None, collate_fn=_unchanged, generator=torch.Generator())

    def num_examples(self, dataloader: Any) -> int:
        """For training, how many episodes one pass trains on: each as often as it is used."""
        schedule = dataloader.dataset
        return (
            schedule.number * schedule.reuses
            if isinstance(schedule, SizedSchedule)
            else super().num_examples(dataloader)
        )

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        """The batches of one optimizer step, and their number of actions. The rollout is made first if it is due."""
        batches, tickets = [], list(islice(epoch_iterator, num_batches))
        self._load_rng_state(self._unloaded_random_state)  # `Trainer` would do that after the reward functions ran.
        for ticket in tickets:
            if ticket.starts_rollout:
                self._buffer = self._roll_out(ticket.prompts)
            elif self._buffer is None or len(self._buffer) != len(ticket.prompts):
                raise ValueError(
                    "The checkpoint holds no rollout that fits. Resume with the batch sizes and data of its run."
                )
            batches.append(self._buffer.batch(ticket.episodes))
        self._means.add({name: torch.tensor(value) for name, value in self._rollout_metrics.items()})
        return batches, self._get_num_items_in_batch(batches, device)

    def _roll_out(self, prompts: list[Prompt]) -> Buffer:
        rows = self._rollout_rows(prompts)
        batch = episode_batch([row["episode"] for row in rows], is_encoder_decoder(self.model))
        signals, metrics = self._learning_signals(rows, action_mask(batch["labels"] != IGNORE_INDEX))
        self._rollout_metrics = self._episode_metrics(rows) | metrics
        return Buffer(batch | signals)

    def _prompts(self, dataset: Any, size: int, seed: int, epoch: int) -> Iterator[list[Prompt]]:
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        generator = torch.Generator().manual_seed(seed)
        shuffles = not isinstance(dataset, IterableDataset) and self.args.train_sampling_strategy != "sequential"
        sampler = RandomSampler(dataset, generator=generator) if shuffles else None
        options = {"collate_fn": collate_prompts, "drop_last": self.args.dataloader_drop_last, "generator": generator}
        for batch in DataLoader(dataset, size, sampler=sampler, **options):
            yield [prompt for prompt in batch["prompts"] for _ in range(self._group_size)]

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        self._buffer, self._unloaded_random_state, state = None, resume_from_checkpoint, {}
        if resume_from_checkpoint is not None:
            saved = SavedFolder(resume_from_checkpoint)
            saved.required(ROLLOUT_STATE_NAME)
            self._buffer, state = Buffer(read_tensors(saved.required(ROLLOUT_NAME))), saved.json(ROLLOUT_STATE_NAME)
            if self.is_world_process_zero():
                drop_steps_from(
                    saved.json(TRAINER_STATE_NAME)["global_step"], Path(self.args.output_dir, COMPLETIONS_NAME)
                )
        self._set_online_state(state)
        if self.is_deepspeed_enabled:  # accelerate reads an `auto` batch size from the loader, which has none.
            self.accelerator.state.deepspeed_plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = (
                self._train_batch_size
            )
        return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._unloaded_random_state is not None:
            self._unloaded_random_state = None
            super()._load_rng_state(checkpoint)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._buffer is None or all(tensor.isfinite().all() for tensor in self._buffer.tensors.values()):
            super()._save_checkpoint(model, trial)
        else:
            self.warning_once(f"Step {self.state.global_step} gets no checkpoint, because its rollout is not finite.")

    def _checkpoint_needs(self) -> list[tuple[str, ...]]:
        return [*super()._checkpoint_needs(), (ROLLOUT_NAME,), (ROLLOUT_STATE_NAME,)]

    def _save_checkpoint_extras(self, folder: Path) -> None:
        super()._save_checkpoint_extras(folder)
        if self._buffer is not None and self.args.should_save:
            write_tensors(folder / ROLLOUT_NAME, self._buffer.tensors)
            (folder / ROLLOUT_STATE_NAME).write_text(
                json.dumps(self._online_state(), indent=2) + "\n", encoding="utf-8"
            )


def _unchanged(ticket: Any) -> Any:
    return ticket
