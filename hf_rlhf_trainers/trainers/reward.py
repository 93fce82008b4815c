"""Reward modelling from preferences."""

import copy
import os
from collections.abc import Callable, Mapping, Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, TrainerCallback, TrainingArguments
from transformers.modeling_outputs import SequenceClassifierOutput

from ..data.batches import batch_ranks, by_example
from ..data.collators import PairwiseDataCollator
from ..data.encoders import RankingEncoder, TrainingRankingEncoder
from ..data.layouts import is_raw
from ..losses.ranking import ABSENT, bradley_terry_loss, comparisons
from ..metrics.ranking import RankingTally
from ..models.adapters import check_head_is_saved
from ..models.anatomy import is_language_model, text_config, without_peft
from ..models.balancing import balancing_coefficient, balancing_losses
from ..models.headed.base import HeadedModel
from ..models.loading import load_reward_model
from ..models.normalization import Normalization
from ..models.opening import build_model
from ..models.row_runner import RowRunner
from ..models.scoring_runners import scoring_runner
from .arguments import RewardArguments, complete_arguments
from .base import BaseTrainer
from .base.columns import ExampleColumnsMixin
from .base.datasets import Split
from .base.predictions import Rows


class RewardTrainer(BaseTrainer, ExampleColumnsMixin):
    """A `Trainer` that teaches a model to score better responses higher.

    It takes the stock arguments in the stock order. These differ:

    Args:
        model: An `AutoModelForSequenceClassification` with `num_labels=1`, a `PeftModel` of one, a `RewardModel`, a
            model with a value head, a name or a config.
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
        model: nn.Module | PreTrainedConfig | str | os.PathLike[str] | None = None,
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
            raise ValueError(
                "RewardTrainer does not support tensor, context or sequence parallelism. See ring_attention_size."
            )
        # `Trainer` then averages over a step's batches, so a subclass's `compute_loss` may return a plain mean.
        self.model_accepts_loss_kwargs = False
        self._current_runner = self._make_runner()  # Settles the pad token before anything is saved.

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train as the stock class does. With `normalize_reward`, then `measure_rewards`."""
        measures = self._own_option("normalize_reward")
        if measures:
            self._measured_dataset()  # If there is none, say so before the work.
            Normalization().store(self.model.config)
        elif Normalization.of(self.model.config).normalize_reward:
            self._say_once(
                "The model's mean and deviation of rewards date from before this training. See measure_rewards."
            )
        output = super().train(*args, **kwargs)
        if measures:
            self.measure_rewards()
        return output

    def measure_rewards(self, dataset: Any = None, normalize_reward: bool = True) -> tuple[float, float]:
        """Store in the model's config the mean and standard deviation of its raw scores, and return them.

        Args:
            dataset: Each of its responses counts once. By default the evaluation set, or else the training set.
            normalize_reward: Whether scoring, and a critic that starts from this model, apply them.
        """
        dataloader = self._whole_dataloader(self._measured_dataset() if dataset is None else dataset)
        rows = self._rows_of(dataloader, "Measuring rewards")
        scores = [score for row in rows for score, rank in zip(row["raw"], row["ranks"], strict=True) if rank != ABSENT]
        if not scores:
            raise ValueError("The dataset has no rows, so rewards cannot be measured on it.")
        std, mean = map(float, torch.std_mean(torch.tensor(scores, dtype=torch.float64), correction=0))
        Normalization(normalize_reward, mean, std).store(self.model.config)
        return mean, std

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The batch's loss, from one forward pass. With `return_outputs`, also its raw scores as `logits` [rows, 1]."""
        ranks, extra = batch_ranks(inputs), self._runner.extra_inputs(inputs)
        self._path(model, f"the batch holds {', '.join(extra)}" if extra else None)
        coefficient = self._balancing_coefficient(self.model) if self.model.training else 0.0
        with balancing_losses(self.model, wanted=coefficient > 0) as balancing:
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
        if balancing:
            mean = torch.stack([each.to(loss.device) for each in balancing]).mean()
            loss = loss + self._share_of_step(coefficient * count * mean, count, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return a batch's loss, and its scores and ranks [examples, K], which are -100 where a response is absent."""
        inputs = self._prepare_inputs(inputs)
        with torch.no_grad(), self.compute_loss_context_manager():
            loss, outputs = self.compute_loss(model, inputs, return_outputs=True)
        ranks = batch_ranks(inputs)
        raw = outputs["logits"][:, 0]
        scores = by_example(Normalization.of(self.model.config)(raw), ranks)
        columns = {"scores": scores, "raw": by_example(raw, ranks), "ranks": ranks, "lengths": _lengths(inputs, ranks)}
        columns["loss"] = (
            self._example_losses(columns["raw"], ranks, inputs) if self._has_own_loss else loss.expand(len(ranks))
        )
        examples = zip(*(column.tolist() for column in columns.values()), strict=True)
        self._record([dict(zip(columns, example, strict=True)) for example in examples])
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

    def _example_losses(self, scores: Tensor, ranks: Tensor, inputs: Mapping[str, Any]) -> Tensor:
        """[examples] means. Unlike the batch's, they leave out the examples that only fill up a last batch."""
        example, losses = comparisons(ranks).example, self._comparison_losses(scores, ranks, inputs)
        return losses.new_zeros(len(ranks)).index_add_(0, example, losses) / example.bincount(
            minlength=len(ranks)
        ).clamp(min=1)

    @property
    def _has_own_loss(self) -> bool:
        return self.compute_loss_func is None and type(self).compute_loss is RewardTrainer.compute_loss

    def _count_items(self, batch: Mapping[str, Any]) -> Tensor:
        return torch.tensor(len(comparisons(batch_ranks(batch)).example))

    def _summarize(self, rows: Rows) -> dict[str, float | None]:
        def column(name: str) -> Tensor:
            return pad_sequence([torch.tensor(row[name]) for row in rows], batch_first=True, padding_value=ABSENT)

        ranks, tally = column("ranks"), RankingTally()
        tally.add(column("scores"), ranks, column("lengths"))
        # Each row holds its own mean or its batch's, so weighting by comparisons makes the batch size irrelevant.
        losses = torch.tensor([row["loss"] for row in rows])[comparisons(ranks).example]
        return {"loss": losses.mean().item() if len(losses) else None, **tally.read()}

    def _public_row(self, row: dict[str, Any]) -> dict[str, Any]:
        present = [(score, rank) for score, rank in zip(row["scores"], row["ranks"], strict=True) if rank != ABSENT]
        scores, ranks = map(list, zip(*present, strict=True))
        if len(scores) == 1:
            return {"score": scores[0]}
        return {"chosen": scores[0], "rejected": scores[1]} if ranks == [0, 1] else {"scores": scores}

    def _measured_dataset(self) -> Any:
        has_one = self.eval_dataset is not None and not isinstance(self.eval_dataset, dict)
        if not has_one and not isinstance(self.train_dataset, Sized):
            raise ValueError("Measuring rewards needs one eval_dataset, or a train_dataset that is not a stream.")
        return self.eval_dataset if has_one else self.train_dataset

    def _balancing_coefficient(self, model: Any) -> float:
        return balancing_coefficient(model, self._own_option("router_aux_loss_coef"))

    def _make_runner(self) -> RowRunner:
        return scoring_runner(self.model, self._tokenizer)

    def _load_model(self, name: str, dtype: torch.dtype) -> Any:
        return load_reward_model(name, for_training=True, dtype=dtype)

    def _build_model(self, config: Any, dtype: torch.dtype) -> Any:
        config = copy.deepcopy(config)
        config.num_labels = 1
        return build_model(AutoModelForSequenceClassification, config, dtype=dtype)

    def _unused_weights(self) -> list[Any]:
        return self.model.weights_beside_head() if isinstance(self.model, HeadedModel) and self._has_own_loss else []

    def _peft_task(self, model: Any) -> str:
        return "SEQ_CLS"

    def _check_model(self, model: Any) -> None:
        self._balancing_coefficient(model)
        if isinstance(model, HeadedModel):
            model.gives_rewards = True
            return None
        base = without_peft(model)
        if text_config(model) is None or is_language_model(model) or base.base_model is base:
            problem = f"got {type(base).__name__}"
        elif model.config.num_labels != 1:
            problem = f"this one has num_labels={model.config.num_labels}"
        else:
            return check_head_is_saved(model) if getattr(model, "peft_config", None) else None
        raise ValueError(
            "RewardTrainer needs an AutoModelForSequenceClassification with num_labels=1, a RewardModel or a model "
            f"with a value head; {problem}."
        )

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
    for name in ("center_rewards_coefficient", "router_aux_loss_coef"):
        if (getattr(args, name) or 0) < 0:
            raise ValueError(f"{name} must not be negative; got {getattr(args, name)}.")
    if args.neftune_noise_alpha:
        raise ValueError("neftune_noise_alpha is for SFTTrainer: noise would differ between the sides of a pair.")
    if "inputs" in args.include_for_metrics:
        raise ValueError("include_for_metrics cannot hold 'inputs': a batch has several rows for each example.")
    options = ("margin", "label_smoothing_factor", "center_rewards_coefficient")
    if compute_loss_func is not None and (unused := [name for name in options if getattr(args, name)]):
        raise ValueError(f"compute_loss_func replaces the built-in loss, so {', '.join(unused)} would have no effect.")
