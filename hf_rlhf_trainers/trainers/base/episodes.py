"""Sampling and scoring episodes, for rollouts and for evaluation."""

from abc import ABC
from collections.abc import Mapping, Sequence
from math import gcd
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ...checkpoints.failures import naming_failed_write
from ...data.processors.prompt import Prompt, PromptProcessor, collate_prompts
from ...forward.actions import TokenOutputs
from ...forward.hooks import in_eval_mode
from ...introspection import is_encoder_decoder
from ...kernels.cross_entropy import IGNORE_INDEX
from ...metrics.output_files import append_lines
from ...rollouts.buffer import episode_batch
from ...rollouts.rewards import Rewards
from ...rollouts.sampling import Episode, sample
from ..validation import check_ranges
from .datasets import Split
from .predictions import PredictionsMixin, Rows
from .reference import ReferenceMixin

COMPLETIONS_NAME = "completions.jsonl"


class EpisodesMixin(PredictionsMixin, ReferenceMixin, ABC):
    """Turns prompts into rows: each an `episode`, its `reward`, the `parts` of that, and a list for each measure."""

    _collator_class = type(None)

    def __init__(self, *, reward_funcs: Any, **arguments: Any) -> None:
        if arguments["data_collator"] is not None:
            raise ValueError(f"{type(self).__name__} makes its own batches from prompts, so it takes no data_collator.")
        args = arguments["args"]
        if args.max_completion_length is None:
            raise ValueError("max_completion_length must be a number, so that prompts can be cut to leave room.")
        check_ranges(args, positive=("per_device_rollout_batch_size", "max_completion_length", "temperature"))
        check_ranges(args, not_negative=("num_logged_completions",))
        if args.train_sampling_strategy not in ("random", "sequential"):
            raise ValueError(
                "A rollout sorts its own prompts, so train_sampling_strategy must be random or sequential."
            )
        if "inputs" in args.include_for_metrics:
            raise ValueError("include_for_metrics cannot hold 'inputs': a batch of prompts is no tensor.")
        self._rewards = Rewards(reward_funcs, args.reward_weights, args.device)
        super().__init__(**arguments)
        if self._tokenizer_for(self.model) is None:
            raise ValueError(
                "Rewards are given for text, so the trainer needs a tokenizer. Pass it as processing_class."
            )

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return minus the batch's mean reward, its completions [rows, length] filled with -100, and their rewards."""
        prompts = inputs["prompts"]
        # The same random numbers in every evaluation, so that two of them differ by the policy alone.
        first = len(self._rows) + self.args.process_index * len(prompts)
        seeds = [[self.args.seed, 0, first + row, 1] for row in range(len(prompts))]
        rows = self._scored(self._sampled(model, prompts, seeds))
        self._record(rows)
        rewards = torch.tensor([row["reward"] for row in rows], device=self.args.device)
        ids = pad_sequence(
            [torch.tensor(row["episode"].ids) for row in rows], batch_first=True, padding_value=IGNORE_INDEX
        )
        return (
            (-rewards.mean(), None, None)
            if prediction_loss_only
            else (-rewards.mean(), ids.to(rewards.device), rewards)
        )

    @property
    def _group_size(self) -> int:
        """How many completions a rollout has for each prompt."""
        return 1

    @property
    def _reads_sampled_numbers(self) -> bool:
        """Whether the sampler's log-probabilities are compared with those of another pass."""
        return True

    @property
    def _reads_sampled_states(self) -> bool:
        """Whether `_other_measures` needs the final states in which the actions were chosen."""
        return False

    def _other_measures(self, batch: Mapping[str, Tensor], actions: TokenOutputs) -> dict[str, Tensor]:
        """What else is recorded for each action, [n] each."""
        return {}

    def _rollout_rows(self, prompts: list[Prompt]) -> Rows:
        """One row for each of all processes' `prompts`, of which this process samples its share."""
        rank, ranks, size = self.args.process_index, self.args.world_size, self.args.per_device_rollout_batch_size
        # Neighbours in length are padded little, and the stride gives each process its share of the long ones.
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
        groups = torch.tensor(order).view(-1, gcd(self._group_size, -(-len(order) // ranks)))
        own, rows = groups[rank::ranks].flatten().tolist(), []
        for start in range(0, groups[::ranks].numel(), size):
            chosen = own[start : start + size]
            run = chosen or order[:1]  # A sharded model needs every process in every pass.
            seeds = [[self.args.seed, self.state.global_step, index] for index in run]
            rows += self._sampled(self.model_wrapped, [prompts[index] for index in run], seeds)[: len(chosen)]
        numbered = list(zip(own, self._scored(rows), strict=True))
        rows = [row for _, row in sorted(gather_object(numbered), key=lambda pair: pair[0])]
        if self.is_world_process_zero() and (shown := rows[: self.args.num_logged_completions]):
            lines = [{"step": self.state.global_step, **self._public_row(row)} for row in shown]
            with naming_failed_write(file := Path(self.args.output_dir, COMPLETIONS_NAME)):
                append_lines(lines, file)
        return rows

    def _sampled(self, model: nn.Module, prompts: Sequence[Prompt], seeds: Sequence[Sequence[int]]) -> Rows:
        args = self.args
        with torch.no_grad(), in_eval_mode(self.model), self.compute_loss_context_manager():
            fast, settings = self._path(model).fast, (args.max_completion_length, args.temperature, args.device)
            with self.accelerator.autocast():  # Which accelerate puts around the model's `forward` only.
                episodes, actions = sample(
                    self.model, self._tokenizer, prompts, seeds, *settings, fast, self._reads_sampled_states
                )
            batch = self._prepare_inputs(episode_batch(episodes, is_encoder_decoder(self.model)))
            tensors = model(within=lambda: self._measures(batch, fast, actions))
        measures = {name: values.float().tolist() for name, values in tensors.items()}
        return [
            {"episode": episode, **{name: values[row][: len(episode.ids)] for name, values in measures.items()}}
            for row, episode in enumerate(episodes)
        ]

    def _measures(self, batch: Mapping[str, Tensor], fast: bool, sampled: TokenOutputs) -> dict[str, Tensor]:
        """Numbers [rows, actions] for an `episode_batch`."""
        actions, found, temperature = sampled, {}, self.args.temperature
        # In fewer bits generation rounds otherwise than training does, and the first ratio would not be 1.
        is_rounded = self._reads_sampled_numbers and (self._runner.is_half_precision or self.args.tf32)
        if is_rounded and self._needs_reference:
            actions, found["reference_log_probs"] = self._with_reference(batch, fast, temperature)
        elif is_rounded:
            actions = self._runner.actions(batch, fast, temperature)
        elif self._needs_reference:
            found["reference_log_probs"] = self._reference_log_probs(batch, fast, temperature)
        found |= {"log_probs": actions.log_probs, "entropy": actions.entropy, **self._other_measures(batch, actions)}
        return {name: actions.by_row(values) for name, values in found.items()}

    def _scored(self, rows: Rows) -> Rows:
        parts = self._rewards([row["episode"] for row in rows])
        totals = (parts @ self._rewards.weights).tolist()
        return [
            {**row, "parts": each, "reward": total}
            for row, each, total in zip(rows, parts.tolist(), totals, strict=True)
        ]

    def _episode_metrics(self, rows: Rows) -> dict[str, float]:
        episodes: list[Episode] = [row["episode"] for row in rows]
        names = self._rewards.names if len(self._rewards.names) > 1 else []
        return {
            "reward": fmean(row["reward"] for row in rows),
            "reward_std": pstdev(row["reward"] for row in rows),
            **{f"rewards/{name}": fmean(row["parts"][part] for row in rows) for part, name in enumerate(names)},
            **({"kl": fmean(map(episode_kl, rows))} if self._needs_reference else {}),
            "entropy": fmean(entropy for row in rows for entropy in row["entropy"]),
            "completion_length": fmean(len(episode.ids) for episode in episodes),
            "stopped": fmean(episode.has_stopped for episode in episodes),
        }

    def _summarize(self, rows: Rows) -> dict[str, float | None]:
        metrics = self._episode_metrics(rows)
        return {"loss": -metrics["reward"], **metrics}

    def _public_row(self, row: dict[str, Any]) -> dict[str, Any]:
        episode, names = row["episode"], self._rewards.names
        parts = {"rewards": dict(zip(names, row["parts"], strict=True))} if len(names) > 1 else {}
        return {
            "prompt": episode.prompt.content,
            "predict": episode.text,
            "reward": row["reward"],
            **parts,
            **({"kl": episode_kl(row)} if self._needs_reference else {}),
        }

    def _encoder(self, split: Split, is_file: bool) -> PromptProcessor:
        limits, is_seq2seq = self._limits(), is_encoder_decoder(self.model)
        limits = limits if is_seq2seq else limits.leaving(self.args.max_completion_length)
        return PromptProcessor(self._tokenizer_for(self.model), limits, is_seq2seq)

    def _default_collator(self) -> Any:
        return collate_prompts

    def _passes_unchanged(self, row: Any, is_file: bool) -> bool:
        return False


def episode_kl(row: dict[str, Any]) -> float:
    """The completion's log-ratio to the reference, whose mean over samples is the KL divergence, in nats."""
    return sum(row["log_probs"]) - sum(row["reference_log_probs"])
