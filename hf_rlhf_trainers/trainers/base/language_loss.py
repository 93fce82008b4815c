"""A language model's loss, on either path, equal to the stock one."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ...data.batches import real_tokens
from ...forward.language import LanguageRunner, batch_objection
from ...introspection import (
    check_token_ids,
    embedding_rows,
    first_position,
    forward_parameters,
    is_encoder_decoder,
    is_language_model,
)
from ...kernels.cross_entropy import IGNORE_INDEX, row_negative_log_likelihood
from ...wrapper import ModelWrapper
from .accumulation import AccumulationMixin
from .fast_path import FastPathMixin
from .neftune import NeftuneMixin


class LanguageLossMixin(NeftuneMixin, AccumulationMixin, FastPathMixin):
    """Token-level cross-entropy. In evaluation it also leaves each row's sum in `_row_nll`."""

    _row_nll: Tensor | None = None

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The loss of a padded batch. With `return_outputs`, also the model's output, with all its logits."""
        inputs = self._with_valid_ids(inputs)
        count, labels = self._count_items(inputs), inputs.get("labels")
        if count is not None and num_items_in_batch is None:  # The model's own mean, as `Trainer` would return.
            count = (self._targets(inputs["labels"]) != IGNORE_INDEX).sum()
        # With `compute_loss_func` the model gets no labels, so it cannot make its decoder's input from them.
        shift = getattr(self.model, "prepare_decoder_input_ids_from_labels", None)
        if shift and labels is not None and self.compute_loss_func is not None and "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = shift(labels=labels)

        if count is None:
            if self._smoother_would_not_shift(labels):
                raise ValueError(
                    "With a value head, label smoothing works neither under DataParallel nor with shift_labels."
                )
            self._path(model, "the batch has no `labels`, or has `shift_labels`")
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        elif not return_outputs and self._packs(model, inputs):
            return self.normalize_loss(self._packed_total(model, inputs, count), count, num_items_in_batch)
        else:
            if self._ring_group is not None:
                self.warning_once("All the logits were asked for, so each rank of a ring computes such a batch whole.")
            total, outputs = self._padded_total(model, inputs, count)
            loss = self.normalize_loss(total, count, num_items_in_batch)

        logits = outputs.get("logits") if isinstance(outputs, Mapping) else None
        if not self.model.training and labels is not None and logits is not None and self._has_row_logits:
            self._row_nll = row_negative_log_likelihood(logits[:, -labels.shape[1] :].detach(), self._targets(labels))
        return (loss, outputs) if return_outputs else loss

    def _check_sequence_parallelism(self) -> None:
        """A `parallelism_config` that splits rows gets the stock loss, and nothing that needs a whole row."""
        config = self.accelerator.parallelism_config
        if config is None or not (config.sp_enabled or config.cp_enabled):
            return
        conflicts = {
            "NEFTune": self.neftune_noise_alpha,
            "label smoothing": self.label_smoother,
            "predict_with_generate": self.args.predict_with_generate,
            "a value head": isinstance(self.model, ModelWrapper),
        }
        if used := [name for name, is_used in conflicts.items() if is_used]:
            raise ValueError(
                f"A parallelism_config that splits rows does not work with {used[0]}. Use ring_attention_size."
            )
        if config.sp_enabled:
            self.warning_once("Under Ulysses, as in Trainer, a step's loss is the mean of its batches' means.")

    def _smoother_would_not_shift(self, labels: Tensor | None) -> bool:
        """`Trainer` tells a decoder by the name of its class, which a wrapper does not share."""
        smooths = self.label_smoother is not None and self.compute_loss_func is None and labels is not None
        return smooths and isinstance(self.model, ModelWrapper) and not is_encoder_decoder(self.model)

    def _make_runner(self) -> LanguageRunner:
        return LanguageRunner(self.model)

    def _objection(self) -> str | None:
        own = "compute_loss_func reads all the logits" if self.compute_loss_func is not None else None
        return super()._objection() or own

    def _count_items(self, batch: Mapping[str, Any]) -> Tensor | None:
        stock_counts = self.compute_loss_func is not None or self.args.n_gpu > 1 or "shift_labels" in batch
        if stock_counts or batch.get("labels") is None or not self._has_row_logits:
            return None
        # For some decoders, GPT-2 among them, `Trainer` also counts the first label, which nothing predicts.
        shifted = self._loss_shifts_labels if self.model_accepts_loss_kwargs else not is_encoder_decoder(self.model)
        return (batch["labels"][..., int(shifted) :] != IGNORE_INDEX).sum()

    @property
    def _has_row_logits(self) -> bool:
        return is_language_model(self.model) and not self._splits_model_or_rows

    def _targets(self, labels: Tensor) -> Tensor:
        """[rows, width] what the logits at each position should predict."""
        return labels if is_encoder_decoder(self.model) else pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)

    def _packs(self, model: nn.Module, inputs: Mapping[str, Any]) -> bool:
        return self._path(model, batch_objection(inputs)).fast

    def _with_valid_ids(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """A copy of the batch that the model can run, or an error that says why it cannot."""
        inputs, rows = dict(inputs), embedding_rows(self.model)
        if rows is None or not is_language_model(self.model):
            return inputs
        # An encoder-decoder's halves may have different vocabularies.
        if (labels := inputs.get("labels")) is not None and not is_encoder_decoder(self.model):
            check_token_ids(self.model, labels[labels != IGNORE_INDEX])
        if (input_ids := inputs.get("input_ids")) is not None:
            real = real_tokens(inputs)
            check_token_ids(self.model, input_ids[real])
            # A pad token that was added without resizing the embeddings is never attended to.
            inputs["input_ids"] = input_ids.masked_fill(~real & (input_ids >= rows), 0)
        return inputs

    def _packed_total(self, model: nn.Module, inputs: dict[str, Any], count: Tensor) -> Tensor:
        smoothing = 0.0 if self.label_smoother is None else self.label_smoother.epsilon
        noisy = bool(self._noise_alpha) and self.model.training  # Rows with their own noise have nothing in common.
        result = self._runner.loss(
            model, inputs["input_ids"], real_tokens(inputs), inputs["labels"], smoothing, share_prefixes=not noisy
        )
        self._row_nll = result.row_nll
        # The stock label smoother takes the place of the model's whole loss, the balancing term included.
        return result.total if smoothing else result.total + count * result.balancing

    def _padded_total(self, model: nn.Module, inputs: dict[str, Any], count: Tensor) -> tuple[Tensor, Any]:
        inputs, items = {**inputs, **self._left_padded_positions(inputs)}, count.clamp(min=1)
        if self.label_smoother is not None:
            labels = inputs["labels"] if is_encoder_decoder(self.model) else inputs.pop("labels")
            outputs = model(**inputs)
            logits = {"logits": outputs["logits"][:, -labels.shape[1] :]}  # Prompt tuning puts logits in front.
            mean = self.label_smoother(logits, labels, not is_encoder_decoder(self.model), num_items_in_batch=items)
        else:
            # Given this batch's own count, a model returns its mean whether or not it reads the keyword.
            outputs = model(**inputs, **({"num_items_in_batch": items} if self.model_accepts_loss_kwargs else {}))
            mean = outputs["loss"] if isinstance(outputs, Mapping) else outputs[0]
        count = count.to(mean.device)
        return torch.where(count > 0, mean, 0) * count, outputs

    def _left_padded_positions(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Count positions from each row's first token, as `generate` and the fast path do."""
        mask = inputs.get("attention_mask")
        counts_from_zero = "position_ids" in forward_parameters(self.model) and first_position(self.model) == 0
        if mask is None or is_encoder_decoder(self.model) or not counts_from_zero or batch_objection(inputs):
            return {}
        return {} if mask[:, 0].all() else {"position_ids": (mask.long().cumsum(1) - 1).clamp(min=0)}
