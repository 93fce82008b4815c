"""Kahneman-Tversky optimisation: learning from a thumbs-up or thumbs-down for each response."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..data.carriers import split_columns
from ..data.feedback import FeedbackBatch
from ..data.options import check_choice
from ..forward.readouts.language import LogProbs
from ..host import on_host, select, via_host
from ..introspection import is_encoder_decoder
from ..losses.kto import kto_loss
from ..losses.preference import ABSENT
from ..losses.terms import Loss
from ..metrics.output_files import scores_row
from ..metrics.records import EvalRecord, mean_loss
from .arguments import KTO_LOSSES, KTOArguments
from .base import BaseTrainer
from .components.feedback_pipeline import FeedbackPipeline
from .components.feedback_scores import FeedbackOutputs, score_feedback
from .components.pipeline import DataPipeline
from .components.reference import Reference, choose_reference
from .validation import check_ranges


class KTOTrainer(BaseTrainer[FeedbackBatch, FeedbackOutputs]):
    """Kahneman-Tversky optimisation: trains a language model from a thumbs-up or thumbs-down for each response.

    It takes the arguments of `Trainer` in the same order, and only those that differ are listed here.

    Args:
        model: A causal or encoder-decoder language model, with or without an adapter or a value head, or its name or
            config.
        args: `TrainingArguments` or `KTOArguments`.
        train_dataset: Rows with a response and a `label`, which is true if the response is desirable. Pairs of `chosen`
            + `rejected` work too.
        data_collator: Gets tokenised rows, and must return the same keys and shapes as the default collator.
        compute_metrics: Gets the implicit rewards as `predictions`, and 1 or 0 as `label_ids`, both [examples, K].
        ref_model: The reference model, or its name. By default, the model as it is before training.
        peft_config: A `PeftConfig`, or its fields as a dict, to train an adapter instead of the whole model.
    """

    arguments_class = KTOArguments
    pipeline_class: type[DataPipeline] = FeedbackPipeline
    supported_options = ()
    needs_reference = strict_arguments = True
    args: KTOArguments
    reference: Reference

    def loss(self, batch: FeedbackBatch, outputs: FeedbackOutputs, /) -> Loss:
        """A value for each response. The KL is estimated from this batch of every process."""
        mismatched = outputs.mismatched_log_ratios
        if self.args.loss_type == "kto" and not len(mismatched):
            raise ValueError(
                "The kto loss estimates the KL from mismatched responses (a prompt with another row's response), and "
                "the batch has none. Use the default data_collator, or loss_type='apo_zero_unpaired'."
            )
        sums = torch.stack([mismatched.sum(), mismatched.new_full((), len(mismatched))])
        total, count = self.summed_over_processes(sums) if len(mismatched) else sums
        return self._loss_at(total / count.clamp(min=1), batch.labels, outputs.log_probs, outputs.log_ratios)

    def summed_over_processes(self, values: Tensor) -> Tensor:
        """Outside the loops a script may compute a loss in one process, which then gets its own `values`."""
        return self.accelerator.reduce(values, "sum") if self.runner.in_lockstep else values

    def denominators(self, batch: FeedbackBatch, /) -> dict[str, Tensor]:
        return {"responses": batch.response_counts}

    def read_batch(self, inputs: Mapping[str, Any]) -> FeedbackBatch:
        inputs, columns = split_columns(inputs, self.loss_columns)
        return FeedbackBatch(inputs, is_encoder_decoder(self.model), columns)

    def readout(self) -> LogProbs:
        return LogProbs()

    def forward_batch(self, batch: FeedbackBatch) -> tuple[Loss, FeedbackOutputs]:
        # Experts are balanced on the real rows alone.
        outputs = score_feedback(batch, self.runner, self.reference, self.readout(), bool(self.router_loss_weight))
        loss = Loss.checked(self.loss(batch, outputs), via_host(lambda each: each[:, None] != ABSENT, batch.labels))
        return replace(loss, values=batch.by_example(loss.values, fill=0).sum(1)), outputs

    def predict_batch(
        self, batch: FeedbackBatch, outputs: FeedbackOutputs, loss_only: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """The batch's implicit rewards and labels [examples, K], which are -100 where a response is absent."""
        mismatched = outputs.mismatched_log_ratios
        fields = {"labels": batch.labels, "log_probs": outputs.log_probs, "log_ratios": outputs.log_ratios}
        fields["mismatched"] = mismatched if len(mismatched) else torch.zeros_like(outputs.log_ratios)
        self.eval_records.add(**{name: batch.as_lists(each) for name, each in fields.items()})
        rewards = batch.by_example(self.args.beta * outputs.log_ratios)
        return (None, None) if loss_only else (rewards, batch.example_labels)

    def summarize(self, records: list[EvalRecord]) -> dict[str, float | None]:
        """The KL is estimated from all the rows, so that the loss does not depend on the batches."""
        labels, log_probs, log_ratios, mismatched = (
            torch.tensor([value for record in records for value in record[name]])
            for name in ("labels", "log_probs", "log_ratios", "mismatched")
        )
        loss = self._loss_at(mismatched.mean(), labels, log_probs, log_ratios)
        means = {name: each.mean().item() for name, each in loss.metrics.items() if each.numel()}
        return {**means, "loss": mean_loss(records) if self.has_custom_loss else loss.values.mean().item()}

    def prediction_row(self, record: EvalRecord) -> Mapping[str, object]:
        rewards = [self.args.beta * each for each in record["log_ratios"]]
        return scores_row(rewards, [int(label == 0) for label in record["labels"]])

    def configure_method(self) -> None:
        args = self.args
        check_choice("loss_type", args.loss_type, KTO_LOSSES)
        check_ranges(args, positive=["beta"], not_negative=("desirable_weight", "undesirable_weight"))
        if "inputs" in args.include_for_metrics:
            raise ValueError("include_for_metrics cannot hold 'inputs': a batch has several rows for each example.")
        if args.max_tokens_per_forward and args.loss_type == "kto":
            raise ValueError(
                "max_tokens_per_forward cannot be used with the kto loss, whose KL estimate depends on which rows "
                "share a batch. Use smaller batches, or loss_type='apo_zero_unpaired'."
            )
        self.reference_class = choose_reference(args, self.peft_config is not None, self.reference_class)

    def finish_setup(self) -> None:
        super().finish_setup()
        if (args := self.args).sync_ref_model:
            self.add_callback(self.reference.synced(args.ref_model_sync_steps, args.ref_model_mixup_alpha))

    def start_training(self) -> None:
        self.precompute_reference(lambda batch: batch.tokens)

    def _loss_at(self, mean_mismatched: Tensor, labels: Tensor, log_probs: Tensor, log_ratios: Tensor) -> Loss:
        args, kl = self.args, mean_mismatched.clamp(min=0)
        metrics = {"kl": kl} if args.loss_type == "kto" else {}
        for name, label in (("desirable", 1), ("undesirable", 0)):
            is_so = on_host(labels) == label
            metrics[f"{name}_reward"] = args.beta * select(log_ratios, is_so)
            metrics[f"{name}_log_prob"] = select(log_probs, is_so)
        return Loss(
            kto_loss(log_ratios, labels, kl, args.beta, args.desirable_weight, args.undesirable_weight), metrics
        )
