"""TRL's `KTOTrainer`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from peft import PeftConfig
from torch import nn
from torch.optim import Optimizer
from transformers import TrainerCallback, TrainingArguments
from transformers.data.data_collator import DataCollator
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..data.carriers import split_columns
from ..data.feedback import FeedbackBatch
from ..forward.readouts.language import LogProbs
from ..host import on_host, via_host
from ..losses.terms import Loss
from ..trainers import kto
from ..trainers.base import Inputs
from ..trainers.components.critic import GivenModel
from ..trainers.components.feedback_scores import FeedbackOutputs
from ..trainers.components.model_setup import ModelSource
from .feedback import TrlFeedbackTrainer
from .kto_data import UnpairedPipeline, as_one_batch, check_keys
from .options import Options, Setting


class KTOTrainer(TrlFeedbackTrainer, kto.KTOTrainer):
    """Kahneman-Tversky optimisation with the arguments, the data and the logs of TRL's `KTOTrainer`."""

    method, tag = "KTO", "kto"
    options = Options(
        honoured=(
            *("max_length", "loss_type", "beta", "desirable_weight", "undesirable_weight"),
            *("precompute_ref_log_probs", "sync_ref_model", "ref_model_sync_steps", "ref_model_mixup_alpha"),
        ),
        harmless=("precompute_ref_batch_size",),
    )
    desirable_weight, undesirable_weight = Setting(), Setting()
    pipeline_class = UnpairedPipeline

    def __init__(
        self,
        model: ModelSource,
        ref_model: GivenModel | None = None,
        args: TrainingArguments | None = None,
        data_collator: DataCollator | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: object = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, object] = (None, None),
        quantization_config: QuantizationConfigMixin | None = None,
        peft_config: PeftConfig | None = None,
    ) -> None:
        super().__init__(
            model,
            args,
            quantization_config,
            ref_model=ref_model,
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            peft_config=peft_config,
        )

    def configure_method(self) -> None:
        super().configure_method()
        if (args := self.args).loss_type != "kto":
            return
        advice = "The top-level KTOTrainer has no such limit."
        if args.train_sampling_strategy != "sequential":
            raise ValueError(
                "The kto loss takes each row's mismatched completion from its batch, so it needs "
                f"`train_sampling_strategy='sequential'`; got {args.train_sampling_strategy!r}. {advice}"
            )
        if args.per_device_train_batch_size < 2:
            raise ValueError(
                "The batch size must be > 1, since the kto loss pairs each prompt with another row's completion to "
                f"estimate the KL. {advice}"
            )

    def readout(self) -> LogProbs:
        return LogProbs(statistics=True)

    def read_batch(self, inputs: Mapping[str, Any]) -> FeedbackBatch:
        inputs, columns = split_columns(inputs, self.loss_columns)
        return super().read_batch(as_one_batch(inputs, self.args.loss_type == "kto") | columns)

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        check_keys(split_columns(inputs, self.loss_columns)[0])  # Only now has an override taken out its own.
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def loss(self, batch: FeedbackBatch, outputs: FeedbackOutputs, /) -> Loss:
        loss = super().loss(batch, outputs)
        self.record({"kl": loss.metrics.get("kl", loss.values.new_zeros(()))} | self._means(batch, outputs))
        return Loss(loss.values)

    def _means(self, batch: FeedbackBatch, outputs: FeedbackOutputs) -> dict[str, torch.Tensor]:
        """Over this batch of every process. A side that none of them has gets an empty tensor."""
        assert outputs.mean_logits is not None
        sides = via_host(lambda labels: torch.stack([labels, 1 - labels]), batch.labels)  # [2, responses]
        lengths = batch.tokens.target_counts[: len(batch.labels)].float()
        values = (outputs.log_ratios, outputs.log_probs, outputs.mean_logits, outputs.entropy, lengths)
        sums = (sides * torch.stack(values).detach()[:, None]).sum(-1)
        log_ratios, log_probs, logits, entropy, tokens = self.summed_over_processes(sums)
        counts = on_host(self.summed_over_processes(via_host(lambda each: each.sum(1), sides))).tolist()

        means = {"entropy": entropy.sum() / tokens.sum().clamp(min=1)}
        for side, name in enumerate(("chosen", "rejected")):
            own = slice(side, side + bool(counts[side]))
            means[f"rewards/{name}"] = self.args.beta * log_ratios[own] / counts[side]
            means[f"logps/{name}"] = log_probs[own] / counts[side]
            means[f"logits/{name}"] = logits[own] / tokens[own].clamp(min=1)
        return means | {"rewards/margins": means["rewards/chosen"] - means["rewards/rejected"]}
