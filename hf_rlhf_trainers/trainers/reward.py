"""Reward modelling from preferences."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import TrainerCallback, TrainingArguments
from transformers.modeling_outputs import SequenceClassifierOutput

from ..data.batches import batch_ranks, by_example
from ..data.collators import PairwiseDataCollator
from ..data.encoders import RankingEncoder, TrainingRankingEncoder
from ..data.layouts import is_raw
from ..losses.ranking import ABSENT, bradley_terry_loss, comparisons
from ..metrics.ranking import RankingTally
from ..models.adapters import check_head_is_saved
from ..models.anatomy import is_language_model, text_config, without_peft
from ..models.loading import load_reward_model
from ..models.score_runner import ScoreRunner
from .arguments import RewardArguments, complete_arguments
from .base import BaseTrainer
from .base.columns import ExampleColumnsMixin
from .base.datasets import Split
from .base.predictions import Rows


class RewardTrainer(BaseTrainer, ExampleColumnsMixin):
    """A `Trainer` that teaches a sequence classifier to score better responses higher.

    It takes the stock arguments in the stock order. These differ:

    Args:
        model: An `AutoModelForSequenceClassification` with `num_labels=1`, a `PeftModel` of one, or a name.
        args: `TrainingArguments` or `RewardArguments`.
        data_collator: Must return what `PairwiseDataCollator`, the default, returns.
        train_dataset: Rows of `chosen` + `rejected` or of ranked `responses`, as text, messages or token ids. Any
            dataset may also be a file's path or `hub_name:split`.
        compute_loss_func: `f(outputs, labels, num_items_in_batch)`, to replace the Bradley-Terry loss.
            `outputs.logits` [rows, 1] has the batch's scores, `labels` [examples, K] its ranks, and
            `num_items_in_batch` is the number of comparisons in the whole optimizer step.
        compute_metrics: Gets scores as `predictions` and ranks as `label_ids`, both [examples, K].
        peft_config: A `PeftConfig`, or a dict of one, to train an adapter and the head instead of the whole model.
    """

    _arguments_class = RewardArguments
    _collator_class = PairwiseDataCollator

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str] | None = None,
        args: TrainingArguments | None = None,
        data_collator: Callable[..., Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable[..., nn.Module] | None = None,
        compute_loss_func: Callable[..., Tensor] | None = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        peft_config: Any = None,
    ) -> None:
        args = complete_arguments(args, RewardArguments)
        _check_options(args, compute_loss_func)
        self._train_tally = RankingTally()
        super().__init__(
            model=model,
            args=args,
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            model_init=model_init,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
            peft_config=peft_config,
        )
        if self._splits_model_or_rows:
            raise ValueError("RewardTrainer does not support tensor, context or sequence parallelism.")
        # `Trainer` then averages over a step's batches, so a subclass's `compute_loss` may return a plain mean.
        self.model_accepts_loss_kwargs = False
        self._current_runner = self._make_runner()  # Settles the pad token before anything is saved.

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The batch's loss, from one forward pass. With `return_outputs`, also its scores as `logits` [rows, 1]."""
        ranks, extra = batch_ranks(inputs), self._runner.extra_inputs(inputs)
        self._path(model, f"the batch holds {', '.join(extra)}" if extra else None)
        outputs = SequenceClassifierOutput(logits=self._runner.scores(model, inputs)[:, None])
        scores, count = by_example(outputs.logits[:, 0], ranks), self._count_items(inputs)
        if self.model.training:
            self._train_tally.add(scores, ranks, _lengths(inputs, ranks))

        if self.compute_loss_func is None:
            loss = self._share_of_step(self._comparison_losses(scores, ranks, inputs).sum(), count, num_items_in_batch)
        elif num_items_in_batch is None:
            loss = self.compute_loss_func(outputs, ranks, num_items_in_batch=count)
        else:
            loss = self.compute_loss_func(outputs, ranks, num_items_in_batch=num_items_in_batch)
            loss = loss * self._averaged_processes
        return (loss, outputs) if return_outputs else loss

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return a batch's loss, and its scores and ranks [examples, K], which are -100 where a response is absent."""
        inputs = self._prepare_inputs(inputs)
        with torch.no_grad(), self.compute_loss_context_manager():
            loss, outputs = self.compute_loss(model, inputs, return_outputs=True)
        ranks = batch_ranks(inputs)
        scores = by_example(outputs["logits"][:, 0], ranks)
        columns = {"scores": scores, "ranks": ranks, "lengths": _lengths(inputs, ranks)}
        examples = zip(*(column.tolist() for column in columns.values()), strict=True)
        self._record([dict(zip(columns, example, strict=True), loss=loss.item()) for example in examples])
        return (loss, None, None) if prediction_loss_only else (loss, scores, ranks)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log as `Trainer` does, adding the ranking metrics of the batches since the last training log."""
        if "loss" in logs:
            logs.update(self._train_tally.read(self.accelerator.gather))
        elif "train_loss" in logs:
            self._train_tally = RankingTally()  # The run is over; its last batches do not belong to the next one.
        super().log(logs, start_time)

    def _comparison_losses(self, scores: Tensor, ranks: Tensor, inputs: Mapping[str, Any]) -> Tensor:
        """[comparisons] Bradley-Terry losses, given `scores` and `ranks` [examples, K]."""
        pairs = comparisons(ranks)
        margin = self.args.margin + (inputs["margin"].float().flatten()[pairs.example] if "margin" in inputs else 0.0)
        centering = self.args.center_rewards_coefficient or 0.0
        return bradley_terry_loss(*pairs.sides(scores), margin, self.args.label_smoothing_factor, centering)

    def _count_items(self, batch: Mapping[str, Any]) -> Tensor:
        return torch.tensor(len(comparisons(batch_ranks(batch)).example))

    def _summarize(self, rows: Rows) -> dict[str, float | None]:
        def column(name: str) -> Tensor:
            return pad_sequence([torch.tensor(row[name]) for row in rows], batch_first=True, padding_value=ABSENT)

        ranks, tally = column("ranks"), RankingTally()
        tally.add(column("scores"), ranks, column("lengths"))
        # Each row holds its batch's mean, so weighting by comparisons makes the batch size irrelevant.
        losses = torch.tensor([row["loss"] for row in rows])[comparisons(ranks).example]
        return {"loss": losses.mean().item() if len(losses) else None, **tally.read()}

    def _public_row(self, row: dict[str, Any]) -> dict[str, Any]:
        present = [(score, rank) for score, rank in zip(row["scores"], row["ranks"], strict=True) if rank != ABSENT]
        scores, ranks = map(list, zip(*present, strict=True))
        if len(scores) == 1:
            return {"score": scores[0]}
        return {"chosen": scores[0], "rejected": scores[1]} if ranks == [0, 1] else {"scores": scores}

    def _make_runner(self) -> ScoreRunner:
        return ScoreRunner(self.model, self._tokenizer)

    def _load_model(self, name: str, dtype: torch.dtype) -> Any:
        return load_reward_model(name, dtype, for_training=True)

    def _peft_task(self, model: Any) -> str:
        return "SEQ_CLS"

    def _check_model(self, model: Any) -> None:
        base = without_peft(model)
        if text_config(model) is None or is_language_model(model) or base.base_model is base:
            problem = f"got {type(base).__name__}"
        elif model.config.num_labels != 1:
            problem = f"this one has num_labels={model.config.num_labels}"
        else:
            return check_head_is_saved(model) if getattr(model, "peft_config", None) else None
        raise ValueError(f"RewardTrainer needs an AutoModelForSequenceClassification with num_labels=1; {problem}.")

    def _passes_unchanged(self, row: Any, is_file: bool) -> bool:
        if self._has_own_collator:
            return False
        return RankingEncoder.is_tokenized(row) or not is_raw(row) or self._collator_reads_text()

    def _encoder(self, split: Split, is_file: bool) -> RankingEncoder:
        return (TrainingRankingEncoder if split == "train" else RankingEncoder)(self._tokenizer, self._limits())

    def _default_collator(self) -> PairwiseDataCollator:
        return PairwiseDataCollator(self._tokenizer)


def _lengths(inputs: Mapping[str, Any], ranks: Tensor) -> Tensor:
    return by_example((inputs["attention_mask"] != 0).sum(1), ranks)


def _check_options(args: Any, compute_loss_func: Any) -> None:
    if not 0 <= args.label_smoothing_factor < 0.5:
        raise ValueError(f"label_smoothing_factor must be at least 0 and below 0.5; got {args.label_smoothing_factor}.")
    if (args.center_rewards_coefficient or 0) < 0:
        raise ValueError(f"center_rewards_coefficient must not be negative; got {args.center_rewards_coefficient}.")
    if args.neftune_noise_alpha:
        raise ValueError("neftune_noise_alpha is for SFTTrainer: noise would differ between the sides of a pair.")
    if "inputs" in args.include_for_metrics:
        raise ValueError("include_for_metrics cannot hold 'inputs': a batch has several rows for each example.")
    options = ("margin", "label_smoothing_factor", "center_rewards_coefficient")
    if compute_loss_func is not None and (unused := [name for name in options if getattr(args, name)]):
        raise ValueError(f"compute_loss_func replaces the built-in loss, so {', '.join(unused)} would have no effect.")
