"""Supervised fine-tuning."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DataCollatorForLanguageModeling, PreTrainedConfig, Trainer, TrainerCallback, TrainingArguments

from ..data.batches import SourceCarrier, join_labels, labels_stand_apart
from ..data.collators import SFTDataCollator
from ..data.formats import is_raw
from ..data.processors.sft import LABEL_MASKS, SOURCE_COLUMN, SFTProcessor
from ..introspection import is_encoder_decoder, is_language_model
from ..kernels.cross_entropy import IGNORE_INDEX
from ..metrics.perplexity import perplexity
from ..models.heads.language import LanguageModelWithHead
from ..models.heads.policy import PolicyWithValueHead
from ..models.heads.reward_critic import ScoringModel
from ..models.towers import tower_names
from .arguments import SFTArguments
from .base import BaseTrainer
from .base.columns import RowColumnsMixin
from .base.datasets import Split
from .base.frozen_tokens import FrozenTokensMixin
from .base.generation import PredictWithGenerateMixin
from .base.language_loss import LanguageLossMixin
from .base.predictions import Predictions, Rows
from .validation import complete_arguments


class SFTTrainer(FrozenTokensMixin, LanguageLossMixin, BaseTrainer, RowColumnsMixin, PredictWithGenerateMixin):
    """A `Seq2SeqTrainer` that can replace it, or `Trainer`, in any language-model script.

    It takes the stock arguments in the stock order. Beyond them:

    Args:
        model: May also be a name, a folder (full or adapter), a config, or a model with a value head.
        args: `TrainingArguments`, `Seq2SeqTrainingArguments` or `SFTArguments`.
        train_dataset: Rows may also be raw `text`, `prompt` + `completion`, or conversations; so may evaluation
            rows. Any dataset may also be a file's path or `hub_name:split`.
        optimizer_cls_and_kwargs: As in `Trainer`.
        peft_config: A `PeftConfig`, or a dict of one, to train an adapter instead of the whole model.
        neftune_noise_alpha: The same as the training argument of that name.
    """

    _arguments_class: type[Any] = SFTArguments
    _collator_class = SFTDataCollator
    _encoder_class = SFTProcessor
    _model_reads_whole_batch = True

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
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        peft_config: Any = None,
        neftune_noise_alpha: float | None = None,
    ) -> None:
        args = complete_arguments(args, self._arguments_class)
        self._check_options(args, compute_loss_func, neftune_noise_alpha)
        if optimizer_cls_and_kwargs is not None and optimizers[0] is not None:
            raise ValueError("Pass either optimizers or optimizer_cls_and_kwargs, not both.")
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
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
            peft_config=peft_config,
        )
        self.optimizer_cls_and_kwargs = optimizer_cls_and_kwargs
        if neftune_noise_alpha is not None:
            self.neftune_noise_alpha = neftune_noise_alpha
        self._check_sequence_parallelism()

    def prediction_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
        **gen_kwargs: Any,
    ) -> tuple[Tensor | None, Any, Any]:
        """Return a batch's teacher-forced loss, its logits or generated tokens, and its labels."""
        if not is_language_model(self.model):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys, **gen_kwargs)
        generating = self.args.predict_with_generate and not prediction_loss_only
        inputs = {name: value for name, value in inputs.items() if value is not None}
        sources = inputs.pop(SOURCE_COLUMN, None)
        inputs = self._prepare_inputs(inputs)
        is_labelled_decoder = not is_encoder_decoder(self.model) and {"input_ids", "labels"} <= inputs.keys()
        if is_labelled_decoder and labels_stand_apart(inputs, compare_ids=generating):
            inputs = join_labels(inputs)

        loss_only = prediction_loss_only or generating
        with self._keeping_prompts(model, gen_kwargs) if generating else nullcontext() as cache:
            loss, predictions, labels = self._teacher_force(model, inputs, loss_only, ignore_keys)
        rows = self._likelihood_rows(inputs, loss)
        if generating:
            predictions, labels, texts = self._generate(model, self._with_valid_ids(inputs), sources, gen_kwargs, cache)
            rows = [{**(text or {}), **(row or {})} for text, row in zip_longest(texts, rows)]
        self._record(rows)
        return loss, predictions, labels

    def save_predictions(self, predictions: Predictions, path: str | os.PathLike[str] | None = None) -> Path:
        """Write each row's `prompt`, `predict`, `label` and `perplexity` as a JSON line, and return the file's path.

        Args:
            predictions: What `predict` returned under `predict_with_generate`.
            path: By default `generated_predictions.jsonl` in `args.output_dir`.
        """
        if isinstance(predictions, Predictions) and not (predictions.rows and "predict" in predictions.rows[0]):
            raise ValueError(
                "These predictions hold no text. That needs predict_with_generate=True, in SFTArguments or "
                "Seq2SeqTrainingArguments, and a tokenizer as processing_class."
            )
        return super().save_predictions(predictions, path)

    def _teacher_force(
        self, model: nn.Module, inputs: dict[str, Any], loss_only: bool, ignore_keys: list[str] | None
    ) -> tuple[Tensor | None, Any, Any]:
        self._row_nll = None
        if isinstance(self.model, PolicyWithValueHead) and ignore_keys is None:  # As without the head.
            ignore_keys = [
                *getattr(self.model.config, "keys_to_ignore_at_inference", ["past_key_values", "cache"]),
                "value",
            ]
        if loss_only and inputs.get("labels") is None:
            return None, None, None
        if not (loss_only and self._count_items(inputs) is not None and self._packs(model, inputs)):
            return Trainer.prediction_step(self, model, dict(inputs), loss_only, ignore_keys)
        with torch.no_grad(), self.compute_loss_context_manager():
            _, items = self.get_batch_samples(iter([inputs]), 1, self.args.device)
            return self.compute_loss(model, dict(inputs), num_items_in_batch=items).detach(), None, None

    def _likelihood_rows(self, inputs: dict[str, Any], loss: Tensor | None) -> Rows:
        if self._row_nll is None or loss is None:
            return []
        tokens = (self._targets(inputs["labels"]) != IGNORE_INDEX).sum(1)
        batch_loss = loss.item() if self.accelerator.gather(tokens.sum()).any() else None
        rows = zip(self._row_nll.tolist(), tokens.tolist(), strict=True)
        return [{"nll": nll, "tokens": count, "batch_loss": batch_loss} for nll, count in rows]

    def _summarize(self, rows: Rows) -> dict[str, float | None]:
        metrics: dict[str, float | None] = {}
        if tokens := sum(row.get("tokens", 0) for row in rows):
            metrics["perplexity"] = perplexity(sum(row["nll"] for row in rows), tokens)
        losses = [row["batch_loss"] for row in rows if "batch_loss" in row]
        if None in losses:  # A batch without labels has no loss, which is not a loss of 0.
            metrics["loss"] = fmean(loss for loss in losses if loss is not None) if tokens else None
        if losses and not tokens and "predict" not in rows[0]:
            self.warning_once("No row has a completion, an assistant turn or a label, so there is no loss to report.")
        if self.compute_metrics is None and (answered := [row for row in rows if row.get("label")]):
            from ..metrics.text import Bleu, Rouge

            texts = {
                "predictions": [row["predict"] for row in answered],
                "references": [row["label"] for row in answered],
            }
            metrics |= Rouge().compute(**texts) | Bleu().compute(**texts)
        return metrics

    def _public_row(self, row: dict[str, Any]) -> dict[str, Any]:
        texts: dict[str, Any] = {key: row[key] for key in ("prompt", "predict", "label") if key in row}
        return {**texts, "perplexity": perplexity(row["nll"], row["tokens"]) if row.get("tokens") else None}

    @property
    def _extra_columns(self) -> tuple[str, ...]:
        return (SOURCE_COLUMN, *LABEL_MASKS) if self._uses_our_collator else (SOURCE_COLUMN,)

    def _check_model(self, model: Any) -> None:
        if isinstance(model, ScoringModel):
            raise ValueError(f"SFTTrainer trains language models, and a {type(model).__name__} gives no logits.")

    def _trains_on_text_alone(self, model: Any) -> bool:
        return not tower_names(model) or self._rows_hold_only_text(model)

    def _unused_weights(self) -> list[Any]:
        uses_values = self.compute_loss_func is not None or type(self).compute_loss is not SFTTrainer.compute_loss
        return (
            list(self.model.head.parameters())
            if isinstance(self.model, LanguageModelWithHead) and not uses_values
            else []
        )

    def _passes_unchanged(self, row: Any, is_file: bool) -> bool:
        if SFTProcessor.is_tokenized(row):
            return not self._checks_token_ids(is_file)
        has_model_input = isinstance(row, Mapping) and getattr(self.model, "main_input_name", None) in row
        if has_model_input or not is_language_model(self.model) or self._collator_reads_text():
            return True
        if is_raw(row) and isinstance(self.data_collator, DataCollatorForLanguageModeling):
            raise ValueError("DataCollatorForLanguageModeling would discard the labels of raw rows; leave it out.")
        return not is_raw(row) and not self._uses_our_collator

    def _checks_token_ids(self, is_file: bool) -> bool:
        """A stock script's tokenised rows stay as they are. It has no files and none of our options."""
        return (is_file and self.args.remove_unused_columns) or bool(self._row_options_in_use())

    def _encoder(self, split: Split, is_file: bool) -> SFTProcessor:
        return self._encoder_class(
            self._tokenizer,
            self._limits(),
            encoder_decoder=is_encoder_decoder(self.model),
            training=split == "train",
            cut_tokenized=self._checks_token_ids(is_file),
            train_on=self._data_options.train_on,
        )

    def _default_collator(self) -> Any:
        if not is_language_model(self.model) or self.model.main_input_name != "input_ids":
            return self.data_collator  # The stock default.
        return SFTDataCollator(self._tokenizer, label_inputs=not is_encoder_decoder(self.model))

    def _evaluation_collator(self, split: Split) -> SourceCarrier:
        collator, generating = self.data_collator, self.args.predict_with_generate
        if (generating or split == "test") and type(collator) is SFTDataCollator:
            collator = replace(collator, label_inputs=False)  # A row without labels is then a prompt.
        return SourceCarrier(collator, carry=generating)

    def _needs_every_row(self, split: Split) -> bool:
        return split == "test" or (split == "eval" and self.args.predict_with_generate)

    def _check_options(self, args: Any, compute_loss_func: Any, neftune_noise_alpha: float | None) -> None:
        alphas = {alpha for alpha in (neftune_noise_alpha, args.neftune_noise_alpha) if alpha is not None}
        if len(alphas) > 1 or any(alpha < 0 for alpha in alphas):
            raise ValueError(f"neftune_noise_alpha must be one value that is not negative; got {sorted(alphas)}.")
        if args.max_new_tokens is not None and args.max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be 1 or more; got {args.max_new_tokens}.")
        if isinstance(args, SFTArguments) and args.max_new_tokens and args.generation_max_length:
            raise ValueError("Set either max_new_tokens or generation_max_length, not both.")
