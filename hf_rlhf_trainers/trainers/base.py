"""The class under every trainer. It alone overrides `Trainer`'s private hooks, and hands their work to components."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import torch
from accelerate.utils import recursively_apply, tqdm
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset, Sampler
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.data.data_collator import DataCollator
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from ..checkpoints.tensor_files import under
from ..data.batches import TokenBatch, token_mask
from ..data.branches import BRANCH_COUNTS, join_branches
from ..data.carriers import split_columns
from ..data.preprocess import EncodedStream
from ..data.rows import Rows
from ..distributed.context import ParallelContext
from ..errors import naming_failed_write
from ..forward.hooks import overriding, patch_method
from ..forward.memory import advising_on_memory, offloading_activations
from ..forward.modes import sparing_train, without_dropout
from ..forward.paths import ComputePath, Strategy
from ..forward.readouts.base import Readout
from ..forward.readouts.language import LogProbs, TokenOutputs
from ..forward.router_loss import router_loss_coefficient, router_losses, trained_router_loss
from ..forward.runner import DIRECT_CALL, ModelRunner
from ..host import fetch, to_device
from ..introspection import Model, check_reentrant_checkpointing, forward_parameters, is_encoder_decoder, with_valid_ids
from ..losses.terms import Loss
from ..metrics.output_files import PREDICTIONS_NAME, write_predictions
from ..metrics.records import EvalRecord, EvalRecords, Predictions, mean_loss, perplexity
from ..metrics.tracker import MetricTracker
from ..models.heads.policy import PolicyWithValueHead
from ..models.migration import match_checkpoint
from ..models.neftune import neftune
from ..models.options import AdapterConfig
from ..models.policy_wrapper import PolicyWrapper
from ..models.precision import check_finite
from ..models.processor_files import share_template
from ..models.towers import tower_names
from ..module_tree import forget_tree
from ..trl.configs import dropout_is_disabled, trl_settings
from ..wrapper import ModelWrapper
from .arguments import BaseArguments, own_value
from .components.batch_transfer import on_device, take_batches
from .components.best_metric import check_best_metric
from .components.checkpointer import Checkpointer, CheckpointPart, stream_position
from .components.critic import Critic, GivenModel
from .components.data_kinds import SFTPipeline
from .components.divergence import DivergenceGuard
from .components.frozen_weights import FrozenWeights, check_optimizer, optimized_weights
from .components.model_saver import ModelSaver
from .components.model_setup import ModelKind, ModelSource, Policy, PolicyKind, prepare_model, tokenizer_of
from .components.pipeline import DataPipeline, Sources, Split, are_same_sets, rows_of
from .components.reference import PrecomputedReference, Reference
from .components.run_control import RunControl
from .components.speed_options import Compilation, apply_liger, check_precision, memory_remedies
from .components.throughput import Throughput, flops_per_token
from .components.token_budget import EXAMPLES, PASSES, ExampleCarrier, TokenBudget, with_passes
from .validation import check_ranges, complete_arguments, refuse_options

logger = logging.getLogger(__name__)

Batch = TypeVar("Batch")
Outputs = TypeVar("Outputs")
Inputs = dict[str, Any]
"""A batch as the collator made it."""
StepResult = tuple[Tensor | None, Tensor | None, Tensor | None]
"""An evaluated batch's loss, predictions and labels."""

_STEP_TOTAL = "step_total/"


class BaseTrainer(Trainer, Generic[Batch, Outputs]):
    """The base class of all trainers. To train a language model with a loss of your own, subclass it and define `loss`.

    It reads the same data as `SFTTrainer`. It takes the arguments of `Trainer` in the same order, and only those that
    differ are listed here.

    Args:
        model: A model, a Hub name, a folder or a config.
        args: `TrainingArguments`, or an instance of the trainer's `arguments_class`.
        train_dataset: Rows may be tokenised, or hold text or messages. A dataset may also be a file's path, a Hub name
            or a list of those.
        ref_model: The reference model, or its name, if the trainer sets `needs_reference`. By default, the model as it
            is before training.
        peft_config: A `PeftConfig`, or its fields as a dict, to train an adapter instead of the whole model.

    Attributes:
        arguments_class: The dataclass of the trainer's options. Set it to your own subclass to add options.
        loss_columns: The names of dataset columns, with one number per row, that `loss` reads from `batch.columns`.
        needs_reference: Set it to True if the loss reads a reference model's log-probabilities.
        supported_options: Which of `compute_loss_func`, `NEFTune`, `label smoothing`, `ring attention` and
            `parallelism_config` the trainer supports. Using any other raises an error.
        shows_wrapper: If True, `trainer.model` is the wrapper that holds the language model and its reference. If
            False, it is the language model itself, and the wrapper is `trainer.full_model`.
        tries_compute_metrics: Whether `compute_metrics` may be called one extra time before training, to check that it
            returns `metric_for_best_model`.
        counts_input_tokens: Set it to False if the trainer itself keeps `state.num_input_tokens_seen`.
        strict_arguments: If True, an option of a TRL config that has no effect raises an error instead of a warning.
    """

    arguments_class: type[BaseArguments] = BaseArguments
    loss_columns: tuple[str, ...] = ()
    supported_options: tuple[str, ...] = ("NEFTune",)
    needs_reference = strict_arguments = tries_compute_metrics = False
    shows_wrapper = counts_input_tokens = True
    loss_is_scaled_for_ga: bool | None = None
    pipeline_class: type[DataPipeline] = SFTPipeline
    reference_class = Reference

    args: BaseArguments
    model: Model
    model_wrapped: nn.Module
    train_dataset: Any
    eval_dataset: Any
    data_pipeline: DataPipeline
    _saver: ModelSaver

    def __init__(
        self,
        model: ModelSource | None = None,
        args: TrainingArguments | None = None,
        data_collator: DataCollator | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: Any = None,
        model_init: Callable[..., nn.Module] | None = None,
        compute_loss_func: Callable[..., Tensor] | None = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[Optimizer], dict[str, object]] | None = None,
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        ref_model: GivenModel | None = None,
        peft_config: AdapterConfig | None = None,
    ) -> None:
        if isinstance(data_collator, TrainingArguments):
            raise TypeError(
                "The second argument is args, as in Trainer, and not TRL's ref_model. Pass them by keyword."
            )
        self.args = args = self.read_arguments(args)
        self.compute_loss_func, self.peft_config = compute_loss_func, peft_config
        self._create_components(data_collator, ref_model)
        data = self.data_pipeline

        # Before the model loads, so that a missing file costs no time and the model can be fitted to the rows.
        train, evaluation = data.open_splits(train_dataset, eval_dataset)
        given = [] if optimizers[0] is None else optimized_weights(model, peft_config is not None)
        processing_class = tokenizer_of(model, args) if processing_class is None else processing_class
        data.processing_class = processing_class
        share_template(processing_class)
        stock: Inputs = {"optimizer_cls_and_kwargs": optimizer_cls_and_kwargs} if optimizer_cls_and_kwargs else {}
        stock |= {"model_init": model_init, "compute_loss_func": compute_loss_func, "compute_metrics": compute_metrics}
        stock |= {"callbacks": callbacks, "optimizers": optimizers}
        stock |= {"preprocess_logits_for_metrics": preprocess_logits_for_metrics}
        set_seed(args.seed)  # A new head or adapter is drawn here, before `Trainer` seeds.
        ready = None if model is None else self.prepare_model(model)
        processing_class = data.processing_class  # Preparing the model may have loaded one.
        with overriding(args, enable_jit_checkpoint=False):  # `RunControl` answers SIGTERM instead.
            super().__init__(ready, args, data_collator, rows_of(train), rows_of(evaluation), processing_class, **stock)
        self.divergence_guard = DivergenceGuard(self.accelerator)
        self._hide_wrapper()

        # Now rather than in `train`, so that a bad row stops the script before any long work.
        self.train_dataset, self.eval_dataset = self._encode(train, "train"), self._encode(evaluation, "eval")
        if are_same_sets(self.eval_dataset, eval_dataset):
            self.eval_dataset = eval_dataset  # It may be a `DatasetDict`, or be changed later.
        if data_collator is None:
            data.collator = self.data_collator = data.default_collator(self.model)
        self._saver.check(self.full_model, model)
        if optimizers[0] is not None and given:
            check_optimizer(optimizers[0], self.full_model, [*given, *self._unused_weights()])
            self.run_control.record.take_optimizer(optimizers[0])
        self.finish_setup()
        self.run_control.record.take_data(train, self.train_dataset)

    def _create_components(self, collator: DataCollator | None, ref_model: GivenModel | None) -> None:
        args, name = self.args, type(self).__name__
        self.warning_once = partial(_warn_once, set(), args.process_index)  # A method would tie us into a cycle.
        self._runner: ModelRunner | None = None
        self._hidden_wrapper: PolicyWrapper | None = None
        self._noise_alpha: float | None = None
        self._unloaded_random_state: str | None = None
        self._is_evaluating = False
        self.metric_tracker, self.eval_records = MetricTracker(), EvalRecords()
        ring_size = own_value(args, "ring_attention_size")
        self.parallel = ParallelContext(args, 1 if ring_size is None else ring_size)
        self.critic: Critic | None = None
        self.throughput, self._until_prepared = Throughput(self.parallel), ExitStack()
        budget = args.max_tokens_per_forward
        check_ranges(args, positive=["max_tokens_per_forward"])
        self.token_budget = None if budget is None else TokenBudget(budget, self.parallel)

        self.configure_method()
        refuse_options(args, name, self.compute_loss_func, self.supported_options)
        if ref_model is not None and not self.needs_reference:
            raise ValueError(f"With these arguments {name} uses no reference, so leave out ref_model.")
        given = (ref_model, args, self.parallel, self.warning_once)
        self.reference = self.reference_class(*given) if self.needs_reference else None
        own_loader = type(self).get_train_dataloader is not Trainer.get_train_dataloader
        self.data_pipeline = self.pipeline_class(args, self.arguments_class, collator, self.loss_columns, own_loader)
        self._frozen_weights = FrozenWeights(args.should_save, self.warning_once)
        parts = [*self.create_parts(), *filter(None, [self.reference]), self._frozen_weights]
        self._saver = ModelSaver(args, self.parallel, self.data_pipeline, self.critic)
        self._checkpointer = Checkpointer(args, self.parallel, parts)
        self.run_control = RunControl(args, self._checkpointer)

    # What a method writes.

    def loss(self, batch: Batch, outputs: Outputs, /) -> Loss:
        """Return the `Loss` of a batch, before any mean is taken. Subclasses define this.

        In a `BaseTrainer` or an `SFTTrainer`, `batch` is a `TokenBatch` and `outputs` are `TokenOutputs`.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a loss(batch, outputs) that returns a Loss.")

    def denominators(self, batch: Batch, /) -> dict[str, Tensor]:
        """Return the counts that the loss is divided by, as a dict of tensors [examples].

        The trainer calls this before any forward pass, and sums each count over the whole step and all processes. The
        first divides `Loss.values`, and by default counts the tokens that have a loss. The others divide `Loss.terms`.
        """
        return {"tokens": cast(TokenBatch, batch).target_counts}

    def configure_method(self) -> None:
        """Override this to check `self.args` and set up your method's state. It runs before anything is loaded."""

    def finish_setup(self) -> None:
        """The constructor's last step. Extend it for setup that needs the model, the accelerator or the datasets."""
        self._place_auxiliary_models()
        self.data_pipeline.groups_branches = not self.uses_model_loss  # A batch may go to the model as it is.
        if self.token_budget is not None:
            methods = ("compute_loss", "training_step", "get_batch_samples", "get_train_dataloader")
            self.token_budget.check(list(filter(self._overrides, methods)))
        if not self.uses_model_loss:  # Before 5.19, only this tells `Trainer` whether to average a step's batches.
            self.model_accepts_loss_kwargs = bool(self.loss_is_scaled_for_ga)
        if isinstance(self.runner.readout, LogProbs):
            name = type(self).__name__
            if self.args.n_gpu > 1:  # Only now does `Trainer` count the GPUs under a device map as one.
                raise ValueError(
                    f"{name} does not support DataParallel. Use `accelerate launch`, or set CUDA_VISIBLE_DEVICES to "
                    "one GPU."
                )
            if router_loss_coefficient(self.model, None) and self.router_loss_weight is None:
                self.warning_once(f"{name} adds no load-balancing loss, although the config asks for one.")

    def start_training(self) -> None:
        """Called in `train` once the model is wrapped and any checkpoint is loaded."""

    def summarize(self, records: list[EvalRecord]) -> dict[str, float | None]:
        """Return an evaluation's metrics, given one record for each example. A value of None removes that metric."""
        return {"loss": mean_loss(records)}

    def training_metrics(self) -> dict[str, float]:
        """Return what is logged with the loss: the means of `Loss.metrics` since the last log, and the throughput."""
        return self.metric_tracker.read(self.accelerator.gather, self.args.device) | self.throughput.read()

    def prediction_row(self, record: EvalRecord) -> Mapping[str, object]:
        """Turn an evaluated example's record into its line of the predictions file."""
        texts: dict[str, object] = {key: record[key] for key in ("prompt", "predict", "label") if key in record}
        texts |= {"reasoning": record["reasoning"]} if record.get("reasoning") else {}
        return texts | {"perplexity": perplexity(record["nll"], record["tokens"]) if record.get("tokens") else None}

    # What a family of methods writes: its model, its batches and their pass.

    @property
    def model_kind(self) -> ModelKind:
        """The kind of model that is trained."""
        return PolicyKind() if self.needs_reference else ModelKind()

    @property
    def disables_dropout(self) -> bool:
        """Whether the model trains without dropout, which would make a policy differ from itself."""
        return dropout_is_disabled(self.args, by_default=isinstance(self.model_kind, PolicyKind))

    @property
    def router_loss_weight(self) -> float | None:
        """The weight with which `balancing` adds a mixture of experts' router loss, or None to leave that alone."""
        asked = trl_settings(self.args).get("router_aux_loss_coef")
        return None if asked is None else router_loss_coefficient(self.model, asked)

    @property
    def uses_model_loss(self) -> bool:
        """Whether the whole batch goes to the model, which computes the loss, as in `Trainer`."""
        return False

    def read_arguments(self, args: TrainingArguments | None) -> BaseArguments:
        """What was given as `args`, with every field of the `arguments_class`."""
        return complete_arguments(args, self.arguments_class, self.strict_arguments)

    def create_parts(self) -> list[CheckpointPart]:
        """Create the family's own components, and return those whose state checkpoints hold."""
        return []

    def prepare_model(self, source: ModelSource) -> Model:
        """From what was given as `model`, or by `model_init`, to the model to train, with its reference and critic."""
        model = prepare_model(source, self.model_kind, self.args, self.peft_config, self.data_pipeline)
        earlier_critic = None if self.critic is None else self.critic.trained_with(model, source)
        if self.reference is not None:
            # Without trained values the model is new to the method, and may have been fine-tuned since.
            is_new = self.critic is None or (earlier_critic is None and cast(PolicyWithValueHead, model).head_is_new)
            self.reference.attach(cast(Policy, model), renew=is_new and self.peft_config is None)
        if self.critic is not None:
            tokens = len(self.data_pipeline.tokenizer or ())
            self.critic.attach(cast(PolicyWithValueHead, model), earlier_critic, tokens)
        return model

    def readout(self) -> Readout[Any]:
        """What a pass reads out of the model."""
        return LogProbs(entropy_gradient=self.has_custom_loss)

    def fallback_reason(self) -> str | None:
        """Why this run's settings rule out any change to the model's passes, or None."""
        reasons = {
            "DataParallel divides batches by row (use `accelerate launch` instead)": self.args.n_gpu > 1,
            "compute_loss reads Liger's own loss": self.args.use_liger_kernel and self.bypasses_loss,
            "parallelism_config divides the model or its rows": self.parallel.splits_model_or_rows,
        }
        compiling = self._compilation.fallback_reason(self.model, self.args.fast_path and not self.bypasses_loss)
        return next((reason for reason, applies in reasons.items() if applies), compiling)

    def collate_examples(self, examples: list[Any]) -> Inputs:
        """A training batch of these examples, for `max_tokens_per_forward`."""
        return self.data_pipeline.collator_for("train")(examples)

    def read_batch(self, inputs: Mapping[str, Any]) -> Batch:
        """The collator's batch as the record that `loss` and `denominators` get."""
        inputs, columns = split_columns(inputs, self.loss_columns)
        if (counts := inputs.pop(BRANCH_COUNTS, None)) is not None:
            columns = {name: values[counts.cumsum(0) - 1] for name, values in columns.items()}
        is_noisy = bool(self._noise_alpha) and self.model.training  # Rows with their own noise have nothing in common.
        return cast(Batch, TokenBatch(inputs, is_encoder_decoder(self.model), columns, not is_noisy, counts))

    def forward_batch(self, batch: Batch) -> tuple[Loss, object]:
        """Run the model and `loss`. Returns that with `values` [examples], and what `return_outputs` gives."""
        tokens, losses = cast(TokenBatch, batch), []
        if self.data_pipeline.rows_are_model_inputs:
            tokens = replace(tokens, inputs=with_valid_ids(self.model, tokens.inputs))

        def compute() -> dict[str, Tensor]:
            policy = self.token_outputs(tokens)
            if not self.model.training:
                self.eval_records.add(nll=-policy.logprobs.sum(1), tokens=policy.loss_mask.sum(1))
            losses.append(loss := Loss.checked(self.loss(batch, cast(Outputs, policy)), policy.loss_mask))
            return {"": loss.values, **loss.terms}

        terms = dict(self.runner.redirect(compute))
        return Loss(terms.pop(""), losses[0].metrics, terms), losses[0].metrics

    def token_outputs(self, batch: TokenBatch) -> TokenOutputs:
        """The pass of `forward_batch`."""
        return self.runner.forward(batch, self.readout())

    def predict_batch(self, batch: Batch, outputs: Outputs, loss_only: bool) -> tuple[Tensor | None, Tensor | None]:
        """An evaluated batch's predictions and labels, which here are those of `Trainer`."""
        if loss_only:
            return None, None
        tokens = cast(TokenBatch, batch)
        return self.runner.wrapped(**with_valid_ids(self.model, tokens.inputs))["logits"], tokens.labels

    # What a method can use.

    @property
    def full_model(self) -> Model:
        """`model` with the wrapper that holds its auxiliary models. It is what a distributed backend gets."""
        wrapper = self._hidden_wrapper
        return wrapper if wrapper is not None and wrapper.pretrained_model is self.model else self.model

    @property
    def runner(self) -> ModelRunner:
        """Runs batches through the `full_model`."""
        if self._runner is None or self._runner.model is not self.full_model:
            self._runner = ModelRunner(self.full_model, self.readout(), self.warning_once)
        return self._runner

    def runner_for(self, model: nn.Module, alone: bool = False) -> ModelRunner:
        """The `runner`, ready to call the `model` that the loop passes. The first call tests the model.

        Unless this process asks `alone`, the first call in a loop also makes all processes agree on the path.
        """
        runner, backend, ring = self.runner, self.parallel.backend, self.parallel.ring_group
        if runner.findings is None:
            # Only a sharded model needs its wrapper; without it the test involves no other process.
            runner.wrapped, device = model if backend else runner.model, next(self.model.parameters()).device
            device = self.args.device if backend or device.type == "meta" else device
            runner.test_model(device, reason := self.fallback_reason(), self.args.fast_path)
            runner.compiler = self._compilation.compiler(is_whole=reason is not None)
            runner.max_tokens = None if self.token_budget is None else self.token_budget.max_tokens
            if ring is not None:
                runner.enter_ring(ring)
        # Outside the loops a script may compute a loss in one process.
        is_shared = self.is_in_train or self._is_evaluating or backend or ring is not None
        if self.args.world_size > 1 and is_shared and not (alone or runner.in_lockstep):
            runner.enter_lockstep()
        runner.wrapped = model
        return runner

    @property
    def compute_path(self) -> ComputePath:
        """The `strategy` that the latest batch ran on, and the `reason` if a faster one could not be used.

        Before the first batch, it is the strategy that the model will use.
        """
        if self.runner.findings is None and self.parallel.backend and not self.is_in_train:
            raise RuntimeError("Under DeepSpeed or FSDP, compute_path is unknown until training or evaluation starts.")
        if self.runner.latest_path is not None:
            return self.runner.latest_path
        path = self.runner_for(self.model_wrapped, alone=not self.parallel.backend).announce()
        is_bypassed = self.bypasses_loss and path.strategy.caution < Strategy.PADDED.caution
        return ComputePath(Strategy.PADDED, DIRECT_CALL) if is_bypassed else path

    @property
    def bypasses_loss(self) -> bool:
        """Whether a script's own `compute_loss` never names ours, and so cannot reach it."""
        names = inspect.unwrap(type(self).compute_loss).__code__.co_names
        return self._overrides("compute_loss") and {"compute_loss", "runner_for"}.isdisjoint(names)

    @property
    def replaces_loss(self) -> bool:
        """Whether `compute_loss_func` or a script's own `compute_loss` has taken the place of `loss`."""
        return self.compute_loss_func is not None or self._overrides("compute_loss")

    @property
    def has_custom_loss(self) -> bool:
        """Whether the loss is in any way the script's own, so that nothing is known of what it reads."""
        return self.replaces_loss or self._overrides("loss")

    @property
    def counts_first_label(self) -> bool:
        """Whether `Trainer` counts a row's first label among a step's items, as it does for GPT-2."""
        return not self._loss_shifts_labels if self.model_accepts_loss_kwargs else is_encoder_decoder(self.model)

    def reference_logprobs(self, batch: TokenBatch) -> Tensor:
        """Return the reference model's log-probabilities, [rows, tokens] like `policy.logprobs`, without a gradient.

        Call it inside `loss`, in a trainer that sets `needs_reference`.
        """
        assert self.reference is not None, "Set needs_reference = True."
        return self.reference.logprobs(self.runner, batch)

    def precompute_reference(self, tokens_of: Callable[[Batch], TokenBatch]) -> None:
        """In `start_training`, run a `PrecomputedReference` over the datasets. On resuming, that finds any new rows."""
        if not isinstance(self.reference, PrecomputedReference):
            return
        evaluation = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        datasets = [dataset for dataset in (self.train_dataset, *evaluation) if dataset is not None]
        if not all(isinstance(dataset, Sized) for dataset in datasets):
            raise ValueError(
                "precompute_ref_log_probs cannot take a streaming dataset, since it reads all the data before training."
            )

        def batches(dataset: object) -> Iterator[TokenBatch]:
            loader = self.get_test_dataloader(self.prepare_dataset(dataset, "eval"))
            for inputs in tqdm(loader, desc="Reference", disable=self.args.disable_tqdm):
                yield tokens_of(self.read_batch(self.prepare_inputs(inputs)))

        with self.compute_loss_context_manager():
            runner = self.runner_for(self.model_wrapped)
            self.reference.precompute(runner, map(batches, datasets), keep_given=self.model_init is not None)

    def normalize_loss(self, total: Tensor, count: Tensor, step_count: Tensor | int | None) -> Tensor:
        """What `compute_loss` returns for `count` terms that sum to `total`, in a step with `step_count` of them."""
        divisor = to_device(torch.as_tensor(count if step_count is None else step_count), total.device)
        divisor = torch.where(divisor != 0, divisor, 1)
        if step_count is None:
            return total / divisor
        loss = total * self.parallel.averaged_processes / divisor  # Gradients are averaged, and here must be summed.
        is_scaled = self.loss_is_scaled_for_ga or self.model_accepts_loss_kwargs or self.compute_loss_func is not None
        if self.model.training and not is_scaled:
            # In this case `training_step` takes the loss for a mean, and divides it by the step's batches.
            loss = loss * getattr(self, "current_gradient_accumulation_steps", 1)
        return loss

    @contextmanager
    def balancing(self, num_items_in_batch: object) -> Iterator[Callable[[Tensor], Tensor]]:
        """Around a batch's passes. Yields what adds the router's loss to the batch's, if it has a weight."""
        weight = self.router_loss_weight

        def add(loss: Tensor) -> Tensor:
            if not (weight and passes):
                return loss
            mean = trained_router_loss(passes).to(loss.device)
            self.record_router_loss(mean)
            batches = getattr(self, "current_gradient_accumulation_steps", 1) if self.model.training else 1
            in_step = None if num_items_in_batch is None else batches * self.parallel.averaged_processes
            return loss + weight * self.normalize_loss(mean, mean.new_ones(()), in_step)

        with router_losses(self.model, wanted=bool(weight), replaces_own=weight is not None) as passes:
            yield add

    def record_router_loss(self, loss: Tensor) -> None:
        """Log a batch's router loss, before its weight."""
        if self.model.training:
            self.metric_tracker.add({"aux_loss": loss})

    def prepare_dataset(self, dataset: object, split: Split) -> Any:
        """A dataset, a file or a Hub name as the rows that the collator takes."""
        return self._encode(self.data_pipeline.open(dataset, f"{split}_dataset"), split)

    def prepare_inputs(self, inputs: Mapping[str, Any]) -> Inputs:
        """A batch on its device."""
        return self._prepare_inputs(dict(inputs))

    def collect_records(self, dataset: object, description: str) -> list[EvalRecord]:
        """Evaluate all the usable rows of a dataset, without metrics or logs, and return their records."""
        dataloader = self.get_test_dataloader(self.prepare_dataset(dataset, "eval"))
        with overriding(self, compute_metrics=None):
            self.evaluation_loop(dataloader, description, prediction_loss_only=True)
        return self.eval_records.records

    def restore_random_state(self) -> None:
        """In a resumed run, load the checkpoint's random state now. `Trainer` would once it has a step's batches."""
        self._load_rng_state(self._unloaded_random_state)

    def update_run_record(self) -> None:
        """Have the run's record describe the arguments, data and callbacks that the trainer has now."""
        self._update_components()
        if not (record := self.run_control.record).has_data(self.train_dataset):
            record.take_data(self.data_pipeline.open(self.train_dataset, "train_dataset"), self.train_dataset)
        if self.optimizer_cls_and_kwargs is not None:
            record.take_optimizer_class(*self.optimizer_cls_and_kwargs)
        record.take_setup(self.model, self.callback_handler.callbacks)

    # `Trainer`'s public methods.

    def train(
        self, resume_from_checkpoint: str | bool | None = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        """Train as `Trainer` does. On SIGTERM, finish the step, save a checkpoint and raise `SystemExit(143)`.

        `resume_from_checkpoint` is a checkpoint's folder, or True for the latest complete one in `output_dir`. "auto"
        is like True, but starts from the beginning if there is no checkpoint. If the run has already finished, its
        weights are loaded and nothing is trained.
        """
        if self.deepspeed is not None and self.model_init is None:
            raise RuntimeError(
                "Under DeepSpeed a trainer cannot train once it has trained or evaluated. Use eval_on_start=True, or "
                "load the model again for a new trainer."
            )
        self.update_run_record()
        with self.run_control.running(resume_from_checkpoint, self.full_model, trial is not None) as checkpoint:
            if self.model_init is None:
                self._match_checkpoint(self.full_model)
            # `Trainer.train` would install its own noise, and Liger's loss, if it saw them asked for.
            noise = overriding(self, _noise_alpha=self.neftune_noise_alpha, neftune_noise_alpha=None)
            self._until_prepared.enter_context(overriding(self.args, use_liger_kernel=False))
            try:
                with self._until_prepared, noise, self._advising_on_memory(is_training=True):
                    output = super().train(checkpoint, trial, *args, **kwargs)
            finally:
                self._frozen_weights.release(self.full_model)
        return output._replace(training_loss=output.metrics["train_loss"])

    def call_model_init(self, trial: Any = None) -> nn.Module:
        """Let go of the previous model, call `model_init`, and treat its result like a model that was passed in."""
        self._runner = None
        if self.reference is not None:
            self.reference.release()
        return self._match_checkpoint(self.prepare_model(super().call_model_init(trial)))

    def create_accelerator_and_postprocess(self) -> None:
        """Create the accelerator, and have it treat a ring as it would one process."""
        super().create_accelerator_and_postprocess()
        self.parallel.attach(self.accelerator)
        self._compilation = Compilation(self.accelerator)
        gather = self.accelerator.gather_for_metrics
        self.gather_function = partial(gather, use_gather_object=self.args.eval_use_gather_object)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        """As in `Trainer`, except that a string that names no evaluation set is a file or a Hub dataset."""
        named_sets = self.eval_dataset if isinstance(self.eval_dataset, dict) else {}
        if isinstance(eval_dataset, str) and eval_dataset not in named_sets:
            eval_dataset = self.prepare_dataset(eval_dataset, "eval")
        return super().get_eval_dataloader(eval_dataset)

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        """The number of examples in one optimizer step."""
        return super().get_total_train_batch_size(args) // self.parallel.ring_size

    def floating_point_ops(self, inputs: Inputs) -> int:
        """This process's share of a batch's operations."""
        tokens = inputs.get(getattr(self.model, "main_input_name", "input_ids"))
        return 0 if tokens is None else tokens.numel() * flops_per_token(self.model) // self.parallel.ring_size

    def compute_loss_context_manager(self) -> ExitStack:
        """As in `Trainer`, with `activation_offloading`."""
        stack = super().compute_loss_context_manager()
        if self.args.activation_offloading:
            stack.enter_context(offloading_activations())
        return stack

    def set_initial_training_values(self, args: TrainingArguments, dataloader: DataLoader) -> Any:
        """As in `Trainer`."""
        values = super().set_initial_training_values(args, dataloader)
        self._batches_in_epoch = values[5] or 0
        return values

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Inputs], Tensor | int | None]:
        """The batches of one optimizer step, and the first of its `denominators`. Any others go into each batch."""
        if not self._is_evaluating:
            self.throughput.start()
        taken = take_batches(epoch_iterator, num_batches, self.accelerator, device)
        carried = [batch.pop(EXAMPLES) for batch in taken if self.token_budget is not None and EXAMPLES in batch]
        batches, count = super().get_batch_samples(iter(taken), num_batches, device)
        names = list(self.denominators(self.read_batch(batches[0]))) if batches else []
        counts = [self.denominators(self.read_batch(batch)) for batch in batches if names[1:]]
        totals = {
            _STEP_TOTAL + name: self.parallel.step_total([each[name] for each in counts], device) for name in names[1:]
        }
        if self.token_budget is None or not carried:
            return [{**batch, **totals} for batch in batches] if totals else batches, count
        if count is None or not (names or self.compute_loss_func):
            raise ValueError(
                "max_tokens_per_forward needs a loss that is a mean over a step's tokens, and this model's own loss "
                "is not. Leave the option out."
            )
        runner = self.runner_for(self.model_wrapped)
        passes = self.token_budget.passes(carried, self.collate_examples, runner, share_prefixes=not self._noise_alpha)
        return with_passes(batches, [each | totals for each in passes]), count

    def training_step(self, model: nn.Module, inputs: Inputs, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        """Take a stock step. Noise is added and dropout removed only within it, so none is left after a failure."""
        if self.token_budget is None or PASSES not in inputs:
            return self._train_on(model, inputs, num_items_in_batch)
        step = partial(self._train_on, model, num_items_in_batch=num_items_in_batch)
        with overriding(self.runner, max_tokens=None):  # These passes are divided already, for the reference too.
            return self.token_budget.accumulate(model, inputs[PASSES].items, step)

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The batch's share of the step's `loss`. With `return_outputs`, also what `forward_batch` gives."""
        self.runner_for(model)
        fetch(inputs.values())
        batch = self.read_batch({name: value for name, value in inputs.items() if not name.startswith(_STEP_TOTAL)})
        with self.balancing(num_items_in_batch) as add_router_loss:
            (loss, outputs), counts = self.forward_batch(batch), self.denominators(batch)
        sums = loss.by_denominator(counts)
        if self.model.training:
            self.metric_tracker.add(loss.metrics)
        elif not self.replaces_loss:
            self.eval_records.add_loss(sums, counts)
        in_step = {next(iter(counts)): num_items_in_batch, **under(_STEP_TOTAL, inputs)}
        total = sum(self.normalize_loss(sums[name].sum(), counts[name].sum(), in_step.get(name)) for name in sums)
        total = add_router_loss(cast(Tensor, total))
        return (total, outputs) if return_outputs else total

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log as `Trainer` does, adding the metrics since the last log, and leaving skipped steps out of the loss."""
        if "loss" in logs:
            logs.update(self.training_metrics())
        self.divergence_guard.correct(logs)
        self.run_control.correct(logs, self.state)
        super().log(logs, start_time)

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Run the stock loop and add what `summarize` gives. The metrics of `compute_metrics` keep their names."""
        self.eval_records = EvalRecords()
        self.throughput.stop()
        compiling = self._compilation.preparing(is_whole=self.fallback_reason() is not None)
        with overriding(self, _is_evaluating=True), compiling, self._advising_on_memory(is_training=False):
            settings = (prediction_loss_only, ignore_keys, metric_key_prefix)
            with self._showing_wrapper():
                output = super().evaluation_loop(dataloader, description, *settings)
        records, metrics = self.eval_records.records, cast(dict[str, float], output.metrics)
        for name, value in (self.summarize(records) if records else {}).items():
            if value is None:
                metrics.pop(f"{metric_key_prefix}_{name}", None)
            elif name == "loss" or f"{metric_key_prefix}_{name}" not in metrics:
                metrics[f"{metric_key_prefix}_{name}"] = value
        return output

    def prediction_step(
        self, model: nn.Module, inputs: Inputs, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> StepResult:
        """Return what `evaluate_batch` gives, and keep a record of each example."""
        self._hide_wrapper()  # The loop has prepared its model by now.
        result = self.evaluate_batch(model, self.prepare_inputs(inputs), prediction_loss_only, ignore_keys)
        return self.end_eval_batch(inputs, result)

    def end_eval_batch(self, inputs: Inputs, result: StepResult, is_by_row: bool = True) -> StepResult:
        """Keep a batch's records. The loop takes a row for an example, so a conversation's branches are joined."""
        if self.data_pipeline.rows_are_model_inputs and (counts := inputs.get(BRANCH_COUNTS)) is not None:
            self.eval_records.sum_branches(counts)
            join = partial(join_branches, mask=token_mask(inputs), counts=counts)
            if is_by_row:
                result = (result[0], recursively_apply(join, result[1]), recursively_apply(join, result[2]))
            inputs["input_ids"] = join(inputs["input_ids"])  # For `include_for_metrics`.
        self.eval_records.end_batch(self.accelerator.gather_for_metrics)
        return result

    def evaluate_batch(
        self, model: nn.Module, inputs: Inputs, loss_only: bool, ignore_keys: list[str] | None = None
    ) -> StepResult:
        """A prepared batch's loss, and what `predict_batch` gives."""
        with torch.no_grad(), self.compute_loss_context_manager():
            loss, outputs = self.compute_loss(model, inputs, return_outputs=True)
            batch = self.read_batch(inputs)  # Only now, since an override may have taken out inputs of its own.
            if self.replaces_loss:  # All that is known is the batch's mean.
                name, count = next(iter(self.denominators(batch).items()))
                self.eval_records.add_loss({name: (loss.to(count.device) * count).where(count > 0, 0)}, {name: count})
            return (loss, *self.predict_batch(batch, outputs, loss_only))

    def predict(self, test_dataset: Any, *args: Any, **kwargs: Any) -> Predictions:
        """Predict as `Trainer` does. The result also has `rows`, one dict for each example, for `save_predictions`."""
        output = Predictions(*super().predict(test_dataset, *args, **kwargs))
        output.rows = [dict(self.prediction_row(record)) for record in self.eval_records.records]
        return output

    def save_predictions(self, predictions: Predictions, path: str | PathLike[str] | None = None) -> Path:
        """Write one JSON line for each row of `predict`'s result, and return the file's path.

        The default path is `generated_predictions.jsonl` in `args.output_dir`. Only the main process writes.
        """
        if not isinstance(predictions, Predictions):
            raise TypeError(f"save_predictions takes the result of predict(), not {type(predictions).__name__}.")
        file = Path(self.args.output_dir, PREDICTIONS_NAME) if path is None else Path(path)
        if self.is_world_process_zero():
            with naming_failed_write(file):
                write_predictions(predictions.rows, file)
        return file

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the whole model, gathering its weights under DeepSpeed or FSDP. Every process must call this.

        If a weight is not finite, it raises an error and saves nothing.
        """
        check_finite(model := self.full_model, f"at step {self.state.global_step}")
        if isinstance(self.train_dataset, EncodedStream):
            self.train_dataset.take_workers_template()
        if not self.parallel.can_gather_weights:
            return super().save_model(output_dir, _internal_call)
        self._empty_partition_cache()
        self._save(output_dir, self._saver.gather(model, is_checkpoint=self._checkpointer.staging is not None))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
        return None

    # `Trainer`'s private hooks.

    def _get_dataloader(
        self,
        dataset: Rows,
        description: str,
        batch_size: int,
        sampler_fn: Callable[..., Sampler[int]] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> DataLoader:
        split: Split = "train" if is_training else "test" if description == "test" else "eval"
        data, dataset = self.data_pipeline, self.prepare_dataset(dataset, split)
        sampler_fn = None if data.needs_every_row(split) else sampler_fn
        collator, is_regrouped = data.collator_for(split), is_training and self.is_in_train and self.token_budget
        collating = overriding(self, data_collator=ExampleCarrier(collator) if is_regrouped else collator)
        with data.loader_settings(dataset, split, self.accelerator) as dataset, collating:
            loader = super()._get_dataloader(dataset, description, batch_size, sampler_fn, is_training, dataloader_key)
        return self.run_control.signals.shield_workers(loader)

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        passed_on = sorted(forward_parameters(self.model)) if isinstance(self.model, ModelWrapper) else ()
        columns = [*(self._signature_columns or ()), *passed_on, *self.data_pipeline.kept_columns()]
        self._signature_columns: Any = list(dict.fromkeys(columns))

    def _remove_unused_columns(self, dataset: Rows, description: str | None = None) -> Rows:
        prunes = self.data_pipeline.rows_are_model_inputs
        return super()._remove_unused_columns(dataset, description) if prunes else dataset

    def _get_collator_with_removed_columns(self, data_collator: DataCollator, description: str | None = None) -> Any:
        prunes = self.data_pipeline.rows_are_model_inputs
        return super()._get_collator_with_removed_columns(data_collator, description) if prunes else data_collator

    def _get_train_sampler(self, train_dataset: Rows | None = None) -> Sampler[int] | None:
        dataset = self.train_dataset if train_dataset is None else train_dataset
        return super()._get_train_sampler(self.data_pipeline.as_samplers_see(dataset))

    def _prepare_inputs(self, inputs: Inputs) -> Inputs:
        prepared = super()._prepare_inputs(inputs := on_device(inputs, self.args.device))
        # `Trainer` casts every float to DeepSpeed's dtype, also those that only the loss reads, such as advantages.
        if self.is_deepspeed_enabled and not self.uses_model_loss:
            for name in inputs.keys() - forward_parameters(self.model):
                prepared[name] = inputs[name]
        return prepared

    def _get_num_items_in_batch(self, batch_samples: list[Inputs], device: torch.device) -> Tensor | int | None:
        counts = [self.denominators(self.read_batch(batch)) for batch in batch_samples]
        if not (first_counts := [next(iter(each.values())) for each in counts if each]):
            return super()._get_num_items_in_batch(batch_samples, device)
        return self.parallel.step_total(first_counts, device)

    def _track_num_input_tokens(self, inputs: Inputs) -> None:
        state, before = self.state, self.state.num_input_tokens_seen
        if self.counts_input_tokens:
            super()._track_num_input_tokens(inputs)
        state.num_input_tokens_seen = before + (state.num_input_tokens_seen - before) // self.parallel.ring_size

    def _init_training_state(
        self, max_steps: int, steps_in_epoch: int, epochs: int, resume_from_checkpoint: str | None, trial: object
    ) -> tuple[int, int]:
        start = super()._init_training_state(max_steps, steps_in_epoch, epochs, resume_from_checkpoint, trial)
        self.run_control.begin(self.state, self.callback_handler)
        if self.run_control.is_finished:
            return epochs, 0
        if resume_from_checkpoint is None or not isinstance(self.train_dataset, IterableDataset):
            return start
        return stream_position(resume_from_checkpoint, self.state, self.args, epochs, self._batches_in_epoch)

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: DataLoader, resume_from_checkpoint: str | None
    ) -> tuple[nn.Module, DataLoader]:
        model, data, frozen = self.full_model, self.data_pipeline, self._frozen_weights
        self.metric_tracker, self._unloaded_random_state = MetricTracker(), resume_from_checkpoint
        self.throughput = Throughput(self.parallel)
        self._until_prepared.close()
        if self.reference is not None and not hasattr(model, "reference"):
            raise ValueError(
                "trainer.model was replaced, and the reference belongs to the earlier model. Pass the new model, or "
                "a peft_config, to the constructor."
            )
        self._place_auxiliary_models()  # `model_init` makes new ones.
        is_left_alone = self.fallback_reason() is not None
        if self.args.use_liger_kernel:
            apply_liger(model, self.args, keeps_our_loss=not is_left_alone)
            self._runner = None  # It may have tested the model without those layers.
        if isinstance(self.model_kind, PolicyKind):
            frozen.check_policy(model)
        for part in self._checkpointer.parts:
            part.load(self.run_control.saved_parts, model)
        frozen.freeze(model, self._unused_weights(), data.holds_text_alone(model), self.run_control.resumed)
        if resume_from_checkpoint is not None and self.is_deepspeed_enabled:
            self._restore(resume_from_checkpoint)  # `Trainer` asks only DeepSpeed, which has no frozen reference.

        with self._saver.allowing_absent_base(model), self._compilation.preparing(is_left_alone):
            creating = patch_method(self, "create_optimizer", self._hiding_wrapper()(self.create_optimizer))
            with self._showing_wrapper(), creating if self._hidden_wrapper else nullcontext():
                prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)

        forget_tree(self.full_model)  # A backend may have sharded it, and `train` may now have more to do.
        check_precision(self.full_model, self.accelerator, self.warning_once)
        check_reentrant_checkpointing(self.model)
        if not self.is_deepspeed_enabled:
            frozen.check_updates(cast(Optimizer, self.optimizer))
        self.divergence_guard = DivergenceGuard(self.accelerator, self.deepspeed)
        self.divergence_guard.skipped_in_a_row = self.run_control.skipped_in_a_row
        self.start_training()
        if resume_from_checkpoint is None and self.args.metric_for_best_model and self.args.eval_strategy != "no":
            self._check_best_metric()
        if data.learns_labels:
            frozen.watch_labels(self.model, data.tokenizer)
        return prepared

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | float | None = None) -> Tensor | float | None:
        grad_norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        return self.divergence_guard.check_step(self.state.global_step + 1, model, grad_norm)

    def _evaluate(self, trial: Any, ignore_keys_for_eval: list[str] | None, skip_scheduler: bool = False) -> Any:
        if skip_scheduler and self.run_control.repeats_first_evaluation:  # Only `eval_on_start` skips the scheduler.
            return {}
        self._checkpointer.saved_step = None  # The best metric and the callbacks' states are about to change.
        return super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)

    def _maybe_log_save_evaluate(
        self, tr_loss: Tensor, grad_norm: Any, model: nn.Module, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
        self.run_control.after_step(self.state, self.control, partial(self._save_unscheduled, trial))

    def _finalize_training(self, trial: Any, *args: Any, **kwargs: Any) -> TrainOutput:
        with self.run_control.ending(self.state, partial(self._save_unscheduled, trial)):
            return super()._finalize_training(trial, *args, **kwargs)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._checkpointer.staging or super()._get_output_dir(trial))

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self.throughput.stop()
        if reason := next(filter(None, (part.reason_not_to_save() for part in self._checkpointer.parts)), None):
            self.warning_once(f"Step {self.state.global_step} gets no checkpoint, because {reason}.")
            return
        run_dir = Path(self._get_output_dir(trial))
        record = partial(self.run_control.record.save, skipped_in_a_row=self.divergence_guard.skipped_in_a_row)
        folder = self._checkpointer.save(run_dir, self.state, partial(super()._save_checkpoint, model, trial), record)
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(folder))
        if not self.divergence_guard.skipped_in_a_row:  # Or these weights may be ruined.
            self._checkpointer.delete_older(run_dir, self.state)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        if not self.args.should_save:
            # It only helps to gather a model that transformers split. In 5.17 it would overwrite the writer's files.
            helps = getattr(self, "is_distributed_loading_by_transformers", False)
            return super()._save(output_dir, state_dict) if helps else None
        folder, arguments, model = Path(output_dir or self.args.output_dir), self.args.to_dict(), self.full_model
        arguments["neftune_noise_alpha"] = self._noise_alpha or self.neftune_noise_alpha
        self._update_components()
        with self._frozen_weights.released(model), self._saver.replacing(folder, model, arguments) as staging:
            return self._saver.write(staging, model, state_dict, super()._save)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._saver.hides_adapter(self.full_model):
            with self._showing_wrapper():
                return super()._save_optimizer_and_scheduler(output_dir)
        return self._saver.write_optimizer(output_dir, self.model_wrapped, self.optimizer, self.lr_scheduler)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)  # The last hook that every process reaches, unless `save_only_model`.
        for part in self._checkpointer.parts:
            part.save(Path(output_dir), self.full_model)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        is_busy = not self.args.hub_always_push and self.push_in_progress and not self.push_in_progress.is_done()
        is_due = self._checkpointer.staging is None and self.args.hub_strategy != "end" and not is_busy
        if is_due and self.is_world_process_zero():
            self._checkpointer.copy_for_upload(Path(checkpoint_folder))
            super()._push_from_checkpoint(checkpoint_folder)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not self._restore(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with self.run_control.keeping_learning_rates(None if self.is_deepspeed_enabled else self.optimizer):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        self._empty_partition_cache()
        with self._saver.allowing_absent_base(self.full_model), self._showing_wrapper():
            if not self._restore(str(self.state.best_model_checkpoint)):
                super()._load_best_model()

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._unloaded_random_state is not None:  # Once, since `restore_random_state` may have come first.
            self._unloaded_random_state = None
            super()._load_rng_state(checkpoint)

    # This class's own.

    def _overrides(self, method: str) -> bool:
        """Whether a class from outside this package and transformers has written the method."""
        owner = next(each for each in type(self).__mro__ if method in vars(each))
        return not owner.__module__.startswith((f"{__name__.partition('.')[0]}.", "transformers."))

    def _save_unscheduled(self, trial: Any) -> None:
        self._save_checkpoint(self.model_wrapped, trial)
        self.control = self.callback_handler.on_save(self.args, self.state, self.control)

    def _check_best_metric(self) -> None:
        has_function = self.compute_metrics is not None
        if any(map(self._overrides, ("evaluate", "log"))) or (has_function and not self.tries_compute_metrics):
            return
        with patch_method(self, "log", lambda *_: None):
            rows = self.prepare_dataset(self.eval_dataset, "eval")
            check_best_metric(self.data_pipeline, rows, self.evaluate, has_function, self.callback_handler, self.state)

    def _hide_wrapper(self) -> None:
        if not self.shows_wrapper and isinstance(self.model, PolicyWrapper):
            self._hidden_wrapper = self.model
            self.model = self.callback_handler.model = self.model.pretrained_model

    @contextmanager
    def _showing_wrapper(self) -> Iterator[None]:
        """For stock code that hands `self.model` to a distributed backend."""
        if self.model_wrapped is self.model:
            self.model_wrapped = self.full_model
        self.model = self.full_model
        try:
            yield
        finally:
            self._hide_wrapper()

    @contextmanager
    def _hiding_wrapper(self) -> Iterator[None]:
        """Within that, for a script's own code."""
        self._hide_wrapper()
        try:
            yield
        finally:
            self.model = self.full_model

    def _train_on(self, model: nn.Module, inputs: Inputs, num_items_in_batch: Tensor | int | None) -> Tensor:
        self._frozen_weights.check_batch(self.model, inputs)
        counted, saved = dict(inputs), self.runner.saved_tokens  # An override may take inputs out.
        with ExitStack() as stack:
            if self._overrides("compute_loss"):
                stack.enter_context(self.runner_for(model).watching())
            if self._noise_alpha:
                stack.enter_context(neftune(self.model, self._noise_alpha))
            stack.enter_context((without_dropout if self.disables_dropout else sparing_train)(self.model))
            stack.enter_context(self.divergence_guard.guarding_backward())
            loss = super().training_step(model, inputs, num_items_in_batch)
        self.divergence_guard.add_batch(loss)
        self.throughput.add(counted, self.runner.saved_tokens - saved)
        return loss

    def _advising_on_memory(self, is_training: bool) -> AbstractContextManager[None]:
        return advising_on_memory(lambda: memory_remedies(self.model, self.args, is_training))

    def _update_components(self) -> None:
        """A script may have replaced these since."""
        data = self.data_pipeline
        data.processing_class, data.collator = self.processing_class, self.data_collator
        saving = (self._saver, self._checkpointer, *self._checkpointer.parts)
        for component in (
            data,
            self.parallel,
            *saving,
            self.run_control,
            self.run_control.record,
            self.run_control.signals,
        ):
            vars(component)["args"] = self.args

    def _encode(self, source: Sources, split: Split) -> Rows:
        self._update_components()
        rows = self.data_pipeline.encode(source, split, self.model)
        if self.processing_class is None:
            self.processing_class = self.callback_handler.processing_class = self.data_pipeline.processing_class
        return rows

    def _unused_weights(self) -> list[nn.Parameter]:
        return self.model_kind.unused_weights(self.full_model, self.has_custom_loss)

    def _place_auxiliary_models(self) -> None:
        """`Trainer` moves no part of a model that has a device map."""
        for auxiliary in getattr(self.full_model, "companions", {}).values() if self.is_model_parallel else ():
            if getattr(auxiliary, "hf_device_map", None) is None:
                auxiliary.to(self.args.device)

    def _match_checkpoint(self, model: Model) -> Model:
        if self.run_control.resumed is not None and tower_names(model):
            match_checkpoint(model, self.run_control.resumed, by_name=self.parallel.backend is not None)
        return model

    def _restore(self, folder: str) -> bool:
        return self._saver.restore(folder, self.full_model, deepspeed_is_running=self.deepspeed is not None)

    def _empty_partition_cache(self) -> None:
        if self.deepspeed is not None:
            self.deepspeed.empty_partition_cache()


def _warn_once(said: set[str], process_index: int, message: str, in_any_process: bool = False) -> None:
    if message not in said and (in_any_process or process_index == 0):
        said.add(message)
        logger.warning(message)
