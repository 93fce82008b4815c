"""Training and evaluation on ranked responses, whatever gives a response its score."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ...data.batches import batch_ranks, by_example
from ...data.collators import PairwiseDataCollator
from ...data.formats import is_raw
from ...data.processors.reward import RewardProcessor
from ...data.ranking import CUT_COLUMN
from ...losses.preference import ABSENT, comparisons
from ...metrics.output_files import scores_row
from ...metrics.ranking import RankingTally
from .accumulation import AccumulationMixin
from .columns import ExampleColumnsMixin
from .predictions import PredictionsMixin, Rows


class RankingMixin(PredictionsMixin, AccumulationMixin, ExampleColumnsMixin, ABC):
    """A step's loss is a mean over comparisons. `outputs` are those of `compute_loss`, with scores as `logits`."""

    _collator_class = PairwiseDataCollator

    def __init__(self, **arguments: Any) -> None:
        if "inputs" in arguments["args"].include_for_metrics:
            raise ValueError("include_for_metrics cannot hold 'inputs': a batch has several rows for each example.")
        self._train_tally = RankingTally()
        super().__init__(**arguments)
        # `Trainer` then averages over a step's batches, so a subclass's `compute_loss` may return a plain mean.
        self.model_accepts_loss_kwargs = False

    @abstractmethod
    def _comparison_losses(self, outputs: Mapping[str, Tensor], inputs: Mapping[str, Any]) -> Tensor:
        """[comparisons] the built-in loss."""

    @property
    @abstractmethod
    def _uses_our_loss(self) -> bool:
        """Whether the user has replaced neither `compute_loss` nor the function in it."""

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return a batch's loss, and its scores and ranks [examples, K], which are -100 where a response is absent."""
        inputs = self._prepare_inputs(inputs)
        with torch.no_grad(), self.compute_loss_context_manager():
            loss, outputs = self.compute_loss(model, inputs, return_outputs=True)
        ranks = batch_ranks(inputs)
        columns = {name: by_example(values, ranks) for name, values in self._row_measures(outputs, inputs).items()}
        columns["ranks"] = ranks
        columns["loss"] = self._example_losses(outputs, inputs) if self._uses_our_loss else loss.expand(len(ranks))
        examples = zip(*(column.tolist() for column in columns.values()), strict=True)
        self._record([dict(zip(columns, example, strict=True)) for example in examples])
        return (loss, None, None) if prediction_loss_only else (loss, columns["scores"], ranks)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log as `Trainer` does, adding the ranking metrics of the batches since the last training log."""
        if "loss" in logs:
            logs.update(self._train_tally.read(self.accelerator.gather))
        elif "train_loss" in logs:
            self._train_tally = RankingTally()  # The run is over; its last batches do not belong to the next one.
        super().log(logs, start_time)

    def _ranking_loss(self, outputs: Any, inputs: Mapping[str, Any], num_items_in_batch: Any) -> Tensor:
        """The batch's share of the step's loss. In training, its scores also count in the next log."""
        ranks, count = batch_ranks(inputs), self._count_items(inputs)
        if self.model.training:
            scores, lengths = outputs["logits"][:, 0], self._whole_lengths(inputs)
            self._train_tally.add(by_example(scores, ranks), ranks, by_example(lengths, ranks))
        if self.compute_loss_func is None:
            return self.normalize_loss(self._comparison_losses(outputs, inputs).sum(), count, num_items_in_batch)
        if num_items_in_batch is None:
            return self.compute_loss_func(outputs, ranks, num_items_in_batch=count)
        return self.compute_loss_func(outputs, ranks, num_items_in_batch=num_items_in_batch) * self._averaged_processes

    def _row_measures(self, outputs: Mapping[str, Tensor], inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """What evaluation records for each response, [rows] each."""
        return {"scores": outputs["logits"][:, 0], "whole_lengths": self._whole_lengths(inputs)}

    def _whole_lengths(self, inputs: Mapping[str, Any]) -> Tensor:
        """[rows] by which one response counts as longer than another, before any cut."""
        return self._lengths(inputs) + inputs.get(CUT_COLUMN, 0)

    def _lengths(self, inputs: Mapping[str, Any]) -> Tensor:
        """[rows] the tokens that are scored."""
        return (inputs["attention_mask"] != 0).sum(1)

    def _example_losses(self, outputs: Mapping[str, Tensor], inputs: Mapping[str, Any]) -> Tensor:
        """[examples] means. Unlike the batch's, they leave out the examples that only fill up a last batch."""
        ranks, losses = batch_ranks(inputs), self._comparison_losses(outputs, inputs)
        example = comparisons(ranks).example
        totals = losses.new_zeros(len(ranks)).index_add_(0, example, losses)
        return totals / example.bincount(minlength=len(ranks)).clamp(min=1)

    def _count_items(self, batch: Mapping[str, Any]) -> Tensor:
        return torch.tensor(len(comparisons(batch_ranks(batch)).example))

    def _summarize(self, rows: Rows) -> dict[str, float | None]:
        ranks, tally = recorded(rows, "ranks"), RankingTally()
        tally.add(recorded(rows, "scores"), ranks, recorded(rows, "whole_lengths"))
        # Each row holds its own mean or its batch's, so weighting by comparisons makes the batch size irrelevant.
        losses = torch.tensor([row["loss"] for row in rows])[comparisons(ranks).example]
        return {"loss": losses.mean().item() if len(losses) else None, **tally.read()}

    def _public_row(self, row: dict[str, Any]) -> dict[str, Any]:
        present = [(score, rank) for score, rank in zip(row["scores"], row["ranks"], strict=True) if rank != ABSENT]
        return scores_row([score for score, _ in present], [rank for _, rank in present])

    def _passes_unchanged(self, row: Any, is_file: bool) -> bool:
        if self._uses_our_collator:
            return False
        return RewardProcessor.is_tokenized(row) or not is_raw(row) or self._collator_reads_text()

    def _default_collator(self) -> PairwiseDataCollator:
        return PairwiseDataCollator(self._tokenizer)


def recorded(rows: Rows, name: str) -> Tensor:
    """[examples, K] one measure of the rows that evaluation recorded, with -100 for absent responses."""
    return pad_sequence([torch.tensor(row[name]) for row in rows], batch_first=True, padding_value=ABSENT)
