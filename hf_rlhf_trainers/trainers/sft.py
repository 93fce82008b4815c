"""Supervised fine-tuning."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DataCollatorForLanguageModeling, Seq2SeqTrainer, Trainer, TrainerCallback, TrainingArguments

from ..data.batches import SourceCarrier, join_labels, labels_stand_apart, prompts_and_answers
from ..data.collators import SFTDataCollator
from ..data.encoders import SOURCE_COLUMN, DemonstrationEncoder
from ..data.records import is_raw
from ..data.tokenizing import stop_token_ids
from ..losses.cross_entropy import IGNORE
from ..metrics.perplexity import perplexity
from ..models.anatomy import is_encoder_decoder, is_language_model
from ..models.loading import load_language_model
from .arguments import SFTArguments, complete_arguments
from .base import BaseTrainer
from .base.datasets import RowColumnsMixin, Split
from .base.generation import GenerationMixin
from .base.language_loss import LanguageLossMixin
from .base.predictions import Predictions, Rows


class SFTTrainer(LanguageLossMixin, BaseTrainer, RowColumnsMixin, GenerationMixin, Seq2SeqTrainer):
    """A `Seq2SeqTrainer` that can replace it, or `Trainer`, in any language-model script.

    It takes the stock arguments in the stock order. Beyond them:

    Args:
        model: May also be a name or a folder, full or adapter.
        args: `TrainingArguments`, `Seq2SeqTrainingArguments` or `SFTArguments`.
        train_dataset: Rows may also be raw `text`, `prompt` + `completion`, or `messages`; so may evaluation rows.
        optimizer_cls_and_kwargs: As in `Trainer`.
        peft_config: A `PeftConfig`, or a dict of one, to train an adapter instead of the whole model.
        neftune_noise_alpha: The same as the training argument of that name.
    """

    _arguments_class = SFTArguments
    _collator_class = SFTDataCollator
    _extra_columns = (SOURCE_COLUMN,)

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
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        peft_config: Any = None,
        neftune_noise_alpha: float | None = None,
    ) -> None:
        args = complete_arguments(args, SFTArguments)
        _check_options(args, neftune_noise_alpha)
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
        inputs = dict(inputs)
        sources = inputs.pop(SOURCE_COLUMN, None)
        inputs = self._prepare_inputs(inputs)
        is_labelled_decoder = not is_encoder_decoder(self.model) and {"input_ids", "labels"} <= inputs.keys()
        if is_labelled_decoder and labels_stand_apart(inputs, compare_ids=generating):
            inputs = join_labels(inputs)

        loss, predictions, labels = self._teacher_force(model, inputs, prediction_loss_only or generating, ignore_keys)
        rows = self._likelihood_rows(inputs)
        if generating:
            predictions, labels = self._generate(model, self._with_valid_ids(inputs), self._stop_ids, gen_kwargs)
            if self._tokenizer is not None and "input_ids" in inputs:
                texts = self._text_rows(inputs, predictions, sources)
                rows = [{**text, **row} for text, row in zip(texts, rows or [{}] * len(texts), strict=True)]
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
        if loss_only and inputs.get("labels") is None:
            return None, None, None
        if not (loss_only and self._count_items(inputs) is not None and self._packs(model, inputs)):
            return Trainer.prediction_step(self, model, dict(inputs), loss_only, ignore_keys)
        with torch.no_grad(), self.compute_loss_context_manager():
            _, items = self.get_batch_samples(iter([inputs]), 1, self.args.device)
            return self.compute_loss(model, dict(inputs), num_items_in_batch=items).detach(), None, None

    def _likelihood_rows(self, inputs: dict[str, Any]) -> Rows:
        if self._row_nll is None:
            return []
        tokens = (self._targets(inputs["labels"]) != IGNORE).sum(1)
        return [
            {"nll": nll, "tokens": count} for nll, count in zip(self._row_nll.tolist(), tokens.tolist(), strict=True)
        ]

    def _text_rows(self, inputs: dict[str, Any], predictions: Tensor, sources: Rows | None) -> Rows:
        def decode(ids: list[int]) -> str:
            return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

        if sources is None:
            pairs = zip(*prompts_and_answers(inputs, is_encoder_decoder(self.model)), strict=True)
            sources = [{"prompt": decode(prompt), "label": decode(answer)} for prompt, answer in pairs]
        texts = [decode(ids) for ids in predictions[:: len(predictions) // len(sources)].tolist()]
        rows = zip(sources, texts, strict=True)
        return [{"prompt": source["prompt"], "predict": text, "label": source["label"]} for source, text in rows]

    def _summarize(self, rows: Rows) -> dict[str, float | None]:
        metrics: dict[str, float | None] = {}
        if tokens := sum(row.get("tokens", 0) for row in rows):
            metrics["perplexity"] = perplexity(sum(row["nll"] for row in rows), tokens)
        elif "tokens" in rows[0]:
            metrics["loss"] = None  # Bare prompts have none.
        if self.compute_metrics is None and (answered := [row for row in rows if row.get("label")]):
            from ..metrics.text import Bleu, Rouge  # Importing `evaluate` takes seconds.

            texts = {
                "predictions": [row["predict"] for row in answered],
                "references": [row["label"] for row in answered],
            }
            metrics |= Rouge().compute(**texts) | Bleu().compute(**texts)
        return metrics

    def _public_row(self, row: dict[str, Any]) -> dict[str, Any]:
        texts: dict[str, Any] = {key: row[key] for key in ("prompt", "predict", "label") if key in row}
        return {**texts, "perplexity": perplexity(row["nll"], row["tokens"]) if row.get("tokens") else None}

    @cached_property
    def _stop_ids(self) -> list[int]:
        return [] if self._tokenizer is None else stop_token_ids(self._tokenizer)

    def _load_model(self, name: str, dtype: torch.dtype) -> Any:
        return load_language_model(name, dtype)

    def _peft_task(self, model: Any) -> str:
        return "SEQ_2_SEQ_LM" if is_encoder_decoder(model) else "CAUSAL_LM"

    def _passes_unchanged(self, row: Any) -> bool:
        if DemonstrationEncoder.is_tokenized(row):
            return not self._asks_for_max_length
        has_model_input = isinstance(row, Mapping) and getattr(self.model, "main_input_name", None) in row
        if has_model_input or not is_language_model(self.model) or self._collator_reads_text():
            return True
        if is_raw(row) and isinstance(self.data_collator, DataCollatorForLanguageModeling):
            raise ValueError("DataCollatorForLanguageModeling would discard the labels of raw rows; leave it out.")
        return not is_raw(row) and not self._has_own_collator

    def _encoder(self, split: Split) -> DemonstrationEncoder:
        encoder_decoder, training = is_encoder_decoder(self.model), split == "train"
        return DemonstrationEncoder(
            self._tokenizer, self._limits(), encoder_decoder, training, self._asks_for_max_length
        )

    def _default_collator(self) -> Any:
        if not is_language_model(self.model) or self.model.main_input_name != "input_ids":
            return self.data_collator  # The stock default.
        return SFTDataCollator(self._tokenizer, label_inputs=not is_encoder_decoder(self.model))

    def _evaluation_collator(self) -> SourceCarrier:
        collator, generating = self.data_collator, self.args.predict_with_generate
        if generating and type(collator) is SFTDataCollator:
            collator = replace(collator, label_inputs=False)  # A row without labels is then a prompt.
        return SourceCarrier(collator, carry=generating)

    def _needs_every_row(self, split: Split) -> bool:
        return split == "test" or (split == "eval" and self.args.predict_with_generate)


def _check_options(args: Any, neftune_noise_alpha: float | None) -> None:
    alphas = {alpha for alpha in (neftune_noise_alpha, args.neftune_noise_alpha) if alpha is not None}
    if len(alphas) > 1 or any(alpha < 0 for alpha in alphas):
        raise ValueError(f"neftune_noise_alpha must be one value that is not negative; got {sorted(alphas)}.")
    if args.max_new_tokens is not None and args.max_new_tokens < 1:
        raise ValueError(f"max_new_tokens must be 1 or more; got {args.max_new_tokens}.")
    if isinstance(args, SFTArguments) and args.max_new_tokens and args.generation_max_length:
        raise ValueError("Set either max_new_tokens or generation_max_length, not both.")
