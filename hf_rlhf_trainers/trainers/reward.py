"""Reward modelling from preferences."""

import os
from collections.abc import Callable, Mapping, Sized
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, TrainerCallback, TrainingArguments
from transformers.modeling_outputs import SequenceClassifierOutput

from ..data.batches import batch_ranks, by_example
from ..data.processors.base import Limits
from ..data.processors.reward import RewardProcessor, TrainingRewardProcessor
from ..forward.router_loss import router_loss_coefficient, router_losses
from ..forward.rows import RowRunner
from ..forward.scoring import scoring_runner
from ..introspection import is_language_model, text_config, unwrap_peft
from ..losses.preference import ABSENT, bradley_terry_loss, comparisons
from ..models.classes import has_classifier
from ..models.heads.base import ModelWithHead
from ..models.heads.reward_critic import RewardModel
from ..models.limits import row_limits
from ..models.loading import build_reward_model, load_reward_model
from ..models.normalization import Normalization
from ..models.options import Loading
from ..models.peft.setup import check_head_is_saved
from ..models.towers import tower_names
from .arguments import RewardArguments
from .base import BaseTrainer
from .base.datasets import Split
from .base.ranking import RankingMixin, recorded
from .validation import check_ranges, complete_arguments


class RewardTrainer(RankingMixin, BaseTrainer):
    """A `Trainer` that teaches a model to score better responses higher.

    It takes the stock arguments in the stock order. These differ:

    Args:
        model: An `AutoModelForSequenceClassification` with `num_labels=1`, a `PeftModel` of one, a `RewardModel`, a
            model with a value head, a name or a config; or a language model that has towers or no such class.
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
    _trained_max_length: int | None = None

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
        self._current_runner = self._make_runner()  # Settles the pad token before anything is saved.

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train as the stock class does. With `normalize_reward`, then `measure_rewards`."""
        measures = self._own_option("normalize_reward")
        if measures:
            self._measured_dataset()  # If there is none, say so before the work.
            Normalization().store(self.model.config)
        elif Normalization.of(self.model.config).normalize_reward:
            self.warning_once(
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
        count, extra = self._count_items(inputs), self._runner.extra_inputs(inputs)
        self._path(model, f"the batch holds {', '.join(extra)}" if extra else None)
        coefficient = self._balancing_coefficient(self.model) if self.model.training else 0.0
        with router_losses(self.model, wanted=coefficient > 0) as balancing:
            outputs = SequenceClassifierOutput(logits=self._runner.scores(model, inputs)[:, None])
        loss = self._ranking_loss(outputs, inputs, num_items_in_batch)
        if balancing:
            mean = torch.stack([each.to(loss.device) for each in balancing]).mean()
            loss = loss + self.normalize_loss(coefficient * count * mean, count, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def _comparison_losses(self, outputs: Mapping[str, Tensor], inputs: Mapping[str, Any]) -> Tensor:
        ranks = batch_ranks(inputs)
        pairs, scores = comparisons(ranks), by_example(outputs["logits"][:, 0], ranks)
        margin = self.args.margin + (inputs["margin"].float().flatten()[pairs.example] if "margin" in inputs else 0.0)
        centering = self.args.center_rewards_coefficient or 0.0
        return bradley_terry_loss(*pairs.sides(scores), margin, self.args.label_smoothing_factor, centering)

    def _row_measures(self, outputs: Mapping[str, Tensor], inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        measures = super()._row_measures(outputs, inputs)
        return measures | {"raw": measures["scores"], "scores": Normalization.of(self.model.config)(measures["scores"])}

    @property
    def _uses_our_loss(self) -> bool:
        return self.compute_loss_func is None and type(self).compute_loss is RewardTrainer.compute_loss

    def _measured_dataset(self) -> Any:
        has_one = self.eval_dataset is not None and not isinstance(self.eval_dataset, dict)
        if not has_one and not isinstance(self.train_dataset, Sized):
            raise ValueError("Measuring rewards needs one eval_dataset, or a train_dataset that is not a stream.")
        return self.eval_dataset if has_one else self.train_dataset

    def _balancing_coefficient(self, model: Any) -> float:
        return router_loss_coefficient(model, self._own_option("router_aux_loss_coef"))

    def _make_runner(self) -> RowRunner:
        return scoring_runner(self.model, self._tokenizer)

    def _load_model(self, name: str, **options: Any) -> Any:
        if self._training_source is None:  # It is only evaluated, and must score as `RewardScorer` does.
            self._trained_max_length = Loading.parse(options).folder(name).metadata.max_length
        return load_reward_model(name, for_training=True, **options)

    def _build_model(self, config: Any, dtype: torch.dtype) -> Any:
        return build_reward_model(config, dtype=dtype)

    def _unused_weights(self) -> list[Any]:
        return self.model.weights_beside_head() if isinstance(self.model, ModelWithHead) and self._uses_our_loss else []

    def _trains_on_text_alone(self, model: Any) -> bool:
        return self._uses_our_collator or not tower_names(model) or self._rows_hold_only_text(model)

    def _peft_task(self, model: Any) -> str:
        return "SEQ_CLS"

    def _wrapped(self, model: Any) -> Any:
        is_language = isinstance(model, PreTrainedModel) and model.can_generate()
        if is_language and (tower_names(model) or not has_classifier(model.config)):
            model = RewardModel.from_backbone(model)
        if isinstance(model, ModelWithHead):
            model.check_gives_values()
            model.gives_rewards = True
        return model

    def _check_model(self, model: Any) -> None:
        self._balancing_coefficient(model)
        if isinstance(model, ModelWithHead):
            return None
        base = unwrap_peft(model)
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

    def _limits(self) -> Limits:
        if self.args.max_length is None and self._trained_max_length is not None:
            return row_limits(self.model, self._tokenizer, self._trained_max_length)
        return super()._limits()

    def _encoder(self, split: Split, is_file: bool) -> RewardProcessor:
        return (TrainingRewardProcessor if split == "train" else RewardProcessor)(self._tokenizer, self._limits())


def scored_responses(trainer: RewardTrainer, most: int = 256) -> tuple[str, Tensor, Tensor, Tensor] | None:
    """What was scored, and its scores, ranks and lengths [examples, K]; or None if that has no row.

    It is the latest evaluation, or without an evaluation set up to `most` training rows.
    """
    if trainer.eval_dataset is None:
        title, rows = "training rows", trainer._rows_of(trainer._sample_dataloader(most), "Scoring")
    else:
        title, rows = "evaluation rows", trainer._rows
    return (title, recorded(rows, "scores"), recorded(rows, "ranks"), recorded(rows, "whole_lengths")) if rows else None


def _check_options(args: Any, compute_loss_func: Any) -> None:
    if not 0 <= args.label_smoothing_factor < 0.5:
        raise ValueError(f"label_smoothing_factor must be at least 0 and below 0.5; got {args.label_smoothing_factor}.")
    check_ranges(args, not_negative=("center_rewards_coefficient", "router_aux_loss_coef"))
    if args.neftune_noise_alpha:
        raise ValueError("neftune_noise_alpha is for SFTTrainer: noise would differ between the sides of a pair.")
    options = ("margin", "label_smoothing_factor", "center_rewards_coefficient")
    if compute_loss_func is not None and (unused := [name for name in options if getattr(args, name)]):
        raise ValueError(f"compute_loss_func replaces the built-in loss, so {', '.join(unused)} would have no effect.")
