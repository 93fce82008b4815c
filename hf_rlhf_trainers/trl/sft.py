"""TRL's `SFTTrainer`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from peft import PeftConfig
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import TrainerCallback, TrainingArguments
from transformers.data.data_collator import DataCollator
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..data.batches import TokenBatch
from ..data.chat.rendering import template_stop_ids
from ..forward.readouts.base import Readout
from ..forward.readouts.language import TokenOutputs
from ..forward.readouts.model_loss import CrossEntropy, SummedLoss, statistics_of
from ..introspection import Model
from ..models.vocabulary import stop_at
from ..trainers import sft
from ..trainers.base import Inputs
from ..trainers.components.checkpointer import CheckpointPart
from ..trainers.components.model_setup import ModelSource
from .base import TrlTrainer
from .options import Options
from .packing import check_arrangement
from .sft_data import FormattingFunction, SFTPipeline


class SFTTrainer(TrlTrainer, sft.SFTTrainer):
    """Supervised fine-tuning with the arguments, the data and the logs of TRL's `SFTTrainer`."""

    method, tag = "SFT", "sft"
    options = Options(
        honoured=(
            *("dataset_text_field", "dataset_kwargs", "max_length", "truncation_mode", "shuffle_dataset", "packing"),
            *("packing_strategy", "eval_packing", "completion_only_loss", "assistant_only_loss", "loss_type"),
        ),
        harmless=["padding_free"],
    )
    logs_token_accuracy = False  # TRL's is a mean of batch means, which `_record_tokens` logs.
    pipeline_class = SFTPipeline
    data_pipeline: SFTPipeline

    def __init__(
        self,
        model: ModelSource,
        args: TrainingArguments | None = None,
        data_collator: DataCollator | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: object = None,
        compute_loss_func: Callable[..., Tensor] | None = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, object] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[Optimizer], dict[str, object]] | None = None,
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        quantization_config: QuantizationConfigMixin | None = None,
        peft_config: PeftConfig | None = None,
        formatting_func: FormattingFunction | None = None,
    ) -> None:
        self._formatting_func = formatting_func
        super().__init__(
            model,
            args,
            quantization_config,
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
            peft_config=peft_config,
        )

    @property
    def completion_only_loss(self) -> bool:
        """The option of that name, or what the training rows imply."""
        return self.data_pipeline.completion_only_loss

    @property
    def averages_each_batch(self) -> bool:  # type: ignore[override]
        """If the model takes no count, `Trainer` gives TRL none for the step."""
        return not (self.model_accepts_loss_kwargs if self.uses_model_loss else self._has_step_count)

    @property
    def router_loss_weight(self) -> float | None:
        is_replaced = self.compute_loss_func is not None or self.args.label_smoothing_factor
        return 0.0 if is_replaced and self.args.router_aux_loss_coef is None else super().router_loss_weight

    def configure_method(self) -> None:
        check_arrangement(self.args)
        super().configure_method()

    def create_parts(self) -> list[CheckpointPart]:
        self.data_pipeline.formatting_func = self._formatting_func
        return super().create_parts()

    def prepare_model(self, source: ModelSource) -> Model:
        model, data = super().prepare_model(source), self.data_pipeline
        if data.has_conversations:
            stop_at(model, template_stop_ids(data.row_tokenizer.tokenizer))
        return model

    def finish_setup(self) -> None:
        self._has_step_count = self.model_accepts_loss_kwargs  # The base class may change that for a loss of ours.
        super().finish_setup()

    def readout(self) -> Readout[Any]:
        return replace(super().readout(), statistics=True)  # type: ignore[type-var]

    def model_loss(self, batch: TokenBatch, readout: CrossEntropy) -> SummedLoss:
        loss = super().model_loss(batch, replace(readout, statistics=True))
        self._record_tokens(batch, loss.row_entropy, loss.row_top1)
        return loss

    def token_outputs(self, batch: TokenBatch) -> TokenOutputs:
        policy = super().token_outputs(batch)
        self._record_tokens(batch, policy.entropy, policy.is_top1)
        return policy

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        num_items_in_batch = num_items_in_batch if self.model.training else None
        if self.compute_loss_func is None or "labels" not in inputs:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        batch = self.read_batch(inputs)
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        self._record_tokens(batch, *statistics_of(outputs, batch))
        return (loss, outputs) if return_outputs else loss

    def _record_tokens(self, batch: TokenBatch, entropy: Tensor | None = None, is_top1: Tensor | None = None) -> None:
        """From values that sum to the batch's totals, as means over all the processes' labels."""
        if entropy is not None and is_top1 is not None:
            sums = torch.stack([entropy.detach().sum(), is_top1.sum(), batch.has_target.sum()])
            entropies, hits, labels = self.accelerator.reduce(sums)
            self.record({"entropy": entropies / labels.clamp(min=1), "mean_token_accuracy": hits / labels.clamp(min=1)})
