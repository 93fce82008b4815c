"""Supervised fine-tuning."""

from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainerCallback, TrainingArguments
from transformers.data.data_collator import DataCollator
from transformers.trainer_utils import EvalLoopOutput

from ..data.batches import TokenBatch, join_labels, labels_stand_apart
from ..data.branches import BRANCH_COUNTS, cut
from ..data.options import check_choice
from ..data.processors.sft import SOURCE_COLUMN, Source
from ..forward.hooks import overriding
from ..forward.readouts.base import Readout
from ..forward.readouts.language import LogProbs, TokenOutputs
from ..forward.readouts.model_loss import CrossEntropy, SummedLoss, top1_of
from ..host import fetch
from ..introspection import is_encoder_decoder, is_language_model, with_valid_ids
from ..kernels.cross_entropy import IGNORE_INDEX, row_nll
from ..losses.terms import Loss
from ..metrics.predictions import generation_metrics, tool_call_fields, turn_numbers
from ..metrics.records import EvalRecord, Predictions, perplexity
from ..models.heads.policy import PolicyWithValueHead
from ..models.options import AdapterConfig
from ..trl.configs import sft_loss_type
from ..wrapper import ModelWrapper
from .arguments import SFTArguments, own_value
from .base import BaseTrainer, Inputs, StepResult
from .components.generation import PredictionGenerator
from .components.model_setup import ModelSource
from .validation import OPTIONS


class SFTTrainer(BaseTrainer[TokenBatch, TokenOutputs], Seq2SeqTrainer):
    """Supervised fine-tuning of a language model. It replaces `Trainer` or `Seq2SeqTrainer` in an existing script.

    It takes the arguments of `Seq2SeqTrainer` in the same order, and only those that differ are listed here. It trains
    with the model's own loss, unless a subclass defines `loss(batch, policy)`.

    Args:
        model: A model, with or without a value head. It may also be a Hub name, a config, or the folder of a full model
            or an adapter.
        args: `TrainingArguments`, `Seq2SeqTrainingArguments` or `SFTArguments`.
        train_dataset: Rows may be tokenised, or have `text`, `prompt` + `completion`, or `messages`. A dataset may also
            be a file's path, a Hub name or a list of sources. The same holds for `eval_dataset`.
        peft_config: A `PeftConfig`, or its fields as a dict, to train an adapter instead of the whole model.
        neftune_noise_alpha: The same as the training argument of that name.

    Attributes:
        logs_token_accuracy: Whether training and evaluation log `mean_token_accuracy`.
    """

    arguments_class: type[SFTArguments] = SFTArguments
    logs_token_accuracy = True
    args: SFTArguments

    def __init__(
        self,
        model: ModelSource | None = None,
        args: TrainingArguments | None = None,
        data_collator: DataCollator | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: object = None,
        model_init: Callable[..., nn.Module] | None = None,
        compute_loss_func: Callable[..., Tensor] | None = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, object] = (None, None),
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        optimizer_cls_and_kwargs: tuple[type[Optimizer], dict[str, object]] | None = None,
        peft_config: AdapterConfig | None = None,
        neftune_noise_alpha: float | None = None,
    ) -> None:
        if optimizer_cls_and_kwargs is not None and optimizers[0] is not None:
            raise ValueError("Pass either optimizers or optimizer_cls_and_kwargs, not both.")
        self._given_noise_alpha = neftune_noise_alpha
        self._gen_kwargs: dict[str, Any] = {}
        self._outer_options: dict[str, Any] = {}
        self._generates_for_own_metrics = False  # Where the stock class would not generate at all.
        data = (data_collator, train_dataset, eval_dataset, processing_class)
        hooks = (model_init, compute_loss_func, compute_metrics, callbacks)
        rest = (optimizers, None, preprocess_logits_for_metrics)
        super().__init__(model, args, *data, *hooks, *rest, peft_config=peft_config)
        self.optimizer_cls_and_kwargs = optimizer_cls_and_kwargs  # `Seq2SeqTrainer` does not take it.

    def loss(self, batch: TokenBatch, policy: TokenOutputs, /) -> Loss:
        """Each label's cross-entropy. Unless this is overridden, the model's own loss is computed in its place."""
        weights = policy.logprobs.detach().exp() if self._is_dft else 1  # arXiv 2508.05629.
        return Loss(-weights * policy.logprobs)

    def model_loss(self, batch: TokenBatch, readout: CrossEntropy) -> SummedLoss:
        """The pass that gives the model's own loss."""
        return self.runner.forward(batch, readout)

    @property
    def uses_model_loss(self) -> bool:
        is_helper = self.bypasses_loss and "loss" in type(self).compute_loss.__code__.co_names  # Of that override.
        return (type(self).loss is SFTTrainer.loss and not self._is_dft) or is_helper

    def readout(self) -> Readout[Any]:
        if self.uses_model_loss:
            return CrossEntropy()
        return LogProbs(entropy_gradient=self.has_custom_loss, statistics=self.logs_token_accuracy)

    def token_outputs(self, batch: TokenBatch) -> TokenOutputs:
        policy = super().token_outputs(batch)
        self._record_top1(batch, None if policy.is_top1 is None else policy.is_top1.sum(1))
        return policy

    def fallback_reason(self) -> str | None:
        own = "compute_loss_func reads all the logits" if self.compute_loss_func is not None else None
        return super().fallback_reason() or own

    def denominators(self, batch: TokenBatch, /) -> dict[str, Tensor]:
        """For the model's own loss, what `Trainer` would count; or nothing, to leave such a batch to `Trainer`."""
        if not self.uses_model_loss:
            return super().denominators(batch)
        stock_counts = self.compute_loss_func is not None or self.args.n_gpu > 1 or "shift_labels" in batch.inputs
        if stock_counts or batch.inputs.get("labels") is None or not self._has_row_logits:
            return {}
        return {"tokens": (batch.labels[..., int(not self.counts_first_label) :] != IGNORE_INDEX).sum(-1)}

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The loss of a padded batch. With `return_outputs`, also the model's output, with all its logits."""
        if not self.uses_model_loss:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        fetch(inputs.values())
        runner, batch = self.runner_for(model), self.read_batch(with_valid_ids(self.model, inputs))
        with self.balancing(num_items_in_batch) as add_router_loss:
            if counts := self.denominators(batch):
                # Outside a step it is the model's own mean, as `Trainer` would return.
                count = (batch.has_target if num_items_in_batch is None else next(iter(counts.values()))).sum()
                readout = CrossEntropy(count, self.label_smoother, self.model_accepts_loss_kwargs, return_outputs)
                summed = self.model_loss(batch, readout)
                loss = self.normalize_loss(summed.total + count * summed.router_loss, count, num_items_in_batch)
                nll, top1, outputs = summed.row_nll, summed.row_top1, summed.output
            else:
                runner.plan(batch, CrossEntropy())
                (loss, outputs), nll = self._stock_loss(model, dict(batch.inputs), num_items_in_batch), None
                top1 = top1_of(outputs, batch) if self._has_row_logits else None
        loss = add_router_loss(loss)
        self._record_top1(batch, top1)

        if not self.model.training and batch.inputs.get("labels") is not None and self._has_row_logits:
            if isinstance(outputs, Mapping) and (logits := outputs.get("logits")) is not None:
                nll = row_nll(logits[:, -batch.labels.shape[1] :].detach(), batch.targets)
            if nll is not None:
                self.eval_records.add(nll=nll, tokens=batch.has_target.sum(1))
        return (loss, outputs) if return_outputs else loss

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **gen_kwargs: Any,
    ) -> dict[str, float]:
        """Evaluate as `Seq2SeqTrainer` does. `gen_kwargs` are passed to `generate`, also with a dict of datasets."""
        options = self._with_length_limit(self._outer_options | gen_kwargs)
        with overriding(self, _outer_options=options):
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix, **options)

    def predict(
        self,
        test_dataset: object,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        **gen_kwargs: Any,
    ) -> Predictions:
        """Predict as `Seq2SeqTrainer` does, passing `gen_kwargs` to `generate`.

        The result also has `rows`, one dict for each example, which `save_predictions` writes to a file.
        """
        output = super().predict(test_dataset, ignore_keys, metric_key_prefix, **self._with_length_limit(gen_kwargs))
        if self.data_pipeline.options.predict_turns == "all":
            numbers = turn_numbers(self.eval_records.records)
            output.rows = [place | row for place, row in zip(numbers, output.rows, strict=True)]
        return output

    def prediction_row(self, record: EvalRecord) -> Mapping[str, object]:
        return {**super().prediction_row(record), **tool_call_fields(record)}

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> EvalLoopOutput:
        """Run the stock loop, generating even without `compute_metrics`, since there are built-in metrics."""
        # `Seq2SeqTrainer` keeps the rows that fill up the last batch. In one process that only makes a short last
        # batch count as a whole one in the loss, which a script written for that class goes on getting.
        is_stock = isinstance(self.args, Seq2SeqTrainingArguments) and not isinstance(self.args, self.arguments_class)
        if not is_stock or self.accelerator.num_processes > 1:
            self.gather_function = self.accelerator.gather_for_metrics
        self._generates_for_own_metrics = bool(prediction_loss_only)
        prediction_loss_only = None if self.args.predict_with_generate else prediction_loss_only
        return super().evaluation_loop(dataloader, description, prediction_loss_only, *args, **kwargs)

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Inputs,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
        **gen_kwargs: Any,
    ) -> Any:
        """Return a batch's teacher-forced loss, its logits or generated tokens, and its labels."""
        if not is_language_model(self.model):
            return Seq2SeqTrainer.prediction_step(self, model, inputs, prediction_loss_only, ignore_keys, **gen_kwargs)
        generates = self.args.predict_with_generate and not prediction_loss_only
        given, sources, counts = inputs, inputs.get(SOURCE_COLUMN), inputs.get(BRANCH_COUNTS)
        if sources is not None and counts is not None:
            sources = [branches[-1] for branches in cut(sources, counts)]
        unread = (SOURCE_COLUMN, BRANCH_COUNTS) if self.uses_model_loss else (SOURCE_COLUMN,)
        inputs = self.prepare_inputs(
            {key: each for key, each in given.items() if each is not None and key not in unread}
        )
        is_labelled_decoder = not is_encoder_decoder(self.model) and {"input_ids", "labels"} <= inputs.keys()
        if is_labelled_decoder and labels_stand_apart(inputs, compare_ids=generates):
            inputs = join_labels(inputs) | {name: inputs[name] for name in self.loss_columns if name in inputs}

        if generates:
            result = self._generate(model, inputs, sources, gen_kwargs or self._gen_kwargs)
        else:
            result = self.evaluate_batch(model, inputs, prediction_loss_only, ignore_keys)
        return self.end_eval_batch(given, result, is_by_row=not generates)

    def evaluate_batch(
        self, model: nn.Module, inputs: Inputs, loss_only: bool, ignore_keys: list[str] | None = None
    ) -> StepResult:
        """A prepared batch's teacher-forced loss, its logits and its labels."""
        if inputs.get("labels") is None and loss_only:
            return None, None, None
        if inputs.get("labels") is not None and not self.uses_model_loss:
            return super().evaluate_batch(model, inputs, loss_only, ignore_keys)
        if isinstance(self.model, PolicyWithValueHead) and ignore_keys is None:  # As without the head.
            stock_keys = getattr(self.model.config, "keys_to_ignore_at_inference", ["past_key_values", "cache"])
            ignore_keys = [*stock_keys, "value"]
        result: StepResult
        has_ligers_loss = self.args.use_liger_kernel and self.bypasses_loss
        if loss_only and not has_ligers_loss and self.denominators(self.read_batch(inputs)):
            with torch.no_grad(), self.compute_loss_context_manager():  # The stock step would ask for all the logits.
                _, items = self.get_batch_samples(iter([inputs]), 1, self.args.device)
                result = self.compute_loss(model, dict(inputs), num_items_in_batch=items).detach(), None, None
        else:
            own = {name: each for name, each in inputs.items() if self.uses_model_loss or name not in self.loss_columns}
            result = Trainer.prediction_step(self, model, own, loss_only, ignore_keys)
        if result[0] is not None and isinstance(tokens := self.eval_records.pending.get("tokens"), Tensor):
            batch_loss = result[0].item() if self.accelerator.gather(tokens.sum()).any() else None
            self.eval_records.add(batch_loss=[batch_loss] * len(tokens))
        return result

    def summarize(self, records: list[EvalRecord]) -> dict[str, float | None]:
        metrics = {} if self.uses_model_loss else super().summarize(records)
        if tokens := sum(record.get("tokens", 0) for record in records):
            metrics["perplexity"] = perplexity(sum(record.get("nll", 0.0) for record in records), tokens)
        elif "tokens" in records[0] and "predict" not in records[0]:
            self.warning_once("No row has a completion, an assistant turn or a label, so there is no loss to report.")
        if counted := sum(record.get("tokens", 0) for record in records if "top1" in record):
            metrics["mean_token_accuracy"] = sum(record.get("top1", 0) for record in records) / counted
        losses = [record["batch_loss"] for record in records if "batch_loss" in record]
        if None in losses:  # A batch without labels has no loss, which is not a loss of 0.
            metrics["loss"] = fmean(loss for loss in losses if loss is not None) if tokens else None
        return {**metrics, **generation_metrics(records, self.compute_metrics is None, self.warning_once)}

    def save_predictions(self, predictions: Predictions, path: str | PathLike[str] | None = None) -> Path:
        """Write each row's `prompt`, `predict`, `label` and `perplexity`. That needs `predict_with_generate`."""
        if isinstance(predictions, Predictions) and not (predictions.rows and "predict" in predictions.rows[0]):
            raise ValueError(
                "These predictions hold no text. That needs predict_with_generate=True, in SFTArguments or "
                "Seq2SeqTrainingArguments, and a tokenizer as processing_class."
            )
        return super().save_predictions(predictions, path)

    def configure_method(self) -> None:
        args = self.args
        check_choice("loss_type", sft_loss_type(args), ("nll", "dft"))
        self.supported_options = OPTIONS if self.uses_model_loss else self.supported_options
        alphas = {alpha for alpha in (self._given_noise_alpha, args.neftune_noise_alpha) if alpha is not None}
        if len(alphas) > 1 or any(alpha < 0 for alpha in alphas):
            raise ValueError(
                "neftune_noise_alpha must not be negative, and must be the same if it is given both to the trainer "
                f"and in args; got {sorted(alphas)}."
            )
        if any(alphas) and "NEFTune" not in self.supported_options:
            raise ValueError(f"{type(self).__name__} does not support NEFTune. Leave out neftune_noise_alpha.")
        if args.max_new_tokens is not None and args.max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be 1 or more; got {args.max_new_tokens}.")
        if isinstance(args, SFTArguments) and args.max_new_tokens and args.generation_max_length:
            raise ValueError("Set either max_new_tokens or generation_max_length, not both.")
        if own_value(args, "predict_turns") == "all" and not args.predict_with_generate:
            raise ValueError("predict_turns='all' chooses the turns to generate, so set predict_with_generate too.")

    def finish_setup(self) -> None:
        """A `parallelism_config` that splits rows gets the stock loss, and nothing that needs a whole row."""
        super().finish_setup()
        if self._given_noise_alpha is not None:
            self.neftune_noise_alpha = self._given_noise_alpha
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
                f"Context or sequence parallelism in parallelism_config does not work with {used[0]}. Use "
                "ring_attention_size instead."
            )
        if config.sp_enabled:
            self.warning_once(
                "With Ulysses sequence parallelism, a step's loss is the mean of its batches' means, as in Trainer, "
                "and not one mean over all its tokens."
            )

    @property
    def _is_dft(self) -> bool:
        return sft_loss_type(self.args) == "dft"

    @property
    def _has_row_logits(self) -> bool:
        return is_language_model(self.model) and not self.parallel.splits_model_or_rows

    def _record_top1(self, batch: TokenBatch, top1: Tensor | None) -> None:
        """Keep for the logs how many of each row's labels are the likeliest token, if that is known."""
        if top1 is not None and self.logs_token_accuracy and not self.model.training:
            self.eval_records.add(top1=top1)
        elif self.logs_token_accuracy and self.model.training and torch.is_grad_enabled():  # Not a reference's pass.
            none = torch.zeros((), device=self.args.device)  # Every process has to add the name.
            sums = (none, none) if top1 is None else (top1.sum(), batch.has_target.sum())
            self.metric_tracker.add_sum("mean_token_accuracy", *(each.to(none.device) for each in sums))

    def _stock_loss(self, model: nn.Module, inputs: Inputs, num_items_in_batch: Tensor | int | None) -> Any:
        """`Trainer`'s own loss and outputs."""
        has_labels, has_function = inputs.get("labels") is not None, self.compute_loss_func is not None
        # With `compute_loss_func` the model gets no labels, so it cannot make its decoder's input from them.
        shift = getattr(self.model, "prepare_decoder_input_ids_from_labels", None)
        if shift and has_labels and has_function and "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = shift(labels=inputs["labels"])
        # `Trainer`'s smoother tells a decoder by the name of its class, which a wrapper does not share.
        smooths = self.label_smoother is not None and has_labels and not has_function
        if smooths and isinstance(self.model, ModelWrapper) and not is_encoder_decoder(self.model):
            raise ValueError(
                "For a model with a value head, label smoothing does not work under DataParallel or with shift_labels."
            )
        return super(BaseTrainer, self).compute_loss(model, inputs, True, num_items_in_batch)

    def _generate(self, model: nn.Module, inputs: Inputs, sources: list[Source] | None, options: Inputs) -> StepResult:
        def stock_step(prompts: Inputs, **options: object) -> Any:
            return Seq2SeqTrainer.prediction_step(self, model, prompts, False, None, **options)[1]

        def refuse(reason: str) -> None:
            if not self._generates_for_own_metrics:
                raise ValueError(reason)
            self.warning_once(f"Some batches are left out of the generation metrics: {reason}")

        data, warn = self.data_pipeline, self.warning_once
        is_tokenized = not sources or any(each.get("turn") is None for each in sources)
        if is_tokenized and data.options.predict_turns == "all":
            warn("predict_turns='all' needs rows of messages. A tokenised row gets one prediction, of its last answer.")
        generator = PredictionGenerator(self.runner_for(model), data.tokenizer, options, self.args.device, warn)
        with generator.keeping_prompts(has_backend=self.parallel.backend is not None):
            loss, _, _ = self.evaluate_batch(model, inputs, True)
        unread = (*self.loss_columns, BRANCH_COUNTS)
        prompts = with_valid_ids(self.model, {key: inputs[key] for key in inputs if key not in unread})
        tokens, answers, fields = generator.generate(prompts, sources, stock_step, refuse)
        self.eval_records.add(**fields)
        return (loss, None, None) if self._generates_for_own_metrics else (loss, tokens, answers)

    def _with_length_limit(self, options: Inputs) -> Inputs:
        if self.args.max_new_tokens is None or options.get("max_length") or options.get("max_new_tokens"):
            return options
        return {**options, "max_new_tokens": self.args.max_new_tokens}
