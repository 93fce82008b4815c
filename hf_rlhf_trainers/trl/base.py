"""What all of TRL's trainers do alike."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, cast

from datasets import IterableDataset
from peft import PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, ProcessorMixin, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..checkpoints.folder import is_name
from ..distributed.collectives import all_gather_objects
from ..forward.hooks import overriding
from ..forward.router_loss import has_experts, router_loss_coefficient
from ..host import on_host
from ..introspection import Model, text_config, unwrap_peft
from ..metrics.ranking import RankingTally
from ..metrics.records import EvalRecord
from ..metrics.tracker import MetricTracker
from ..trainers.arguments import BaseArguments, loading_options
from ..trainers.base import BaseTrainer, Inputs
from ..trainers.components.model_setup import ModelSource, load_model
from ..trainers.components.reference import PrecomputedReference
from ..trainers.validation import with_defaults
from .card import model_card
from .configs import config_class
from .loading import as_trl_loads, learning_tokens, round_quantized_adapter
from .options import Options
from .special_tokens import check_names, set_named_tokens, set_pad_token, take_template


class TrlTrainer(BaseTrainer[Any, Any]):
    """Goes before one of our trainers among a class's bases, and gives it TRL's ways.

    A subclass has TRL's signature, and passes everything on by keyword. Its `loss` hands what TRL logs to `record`.

    Attributes:
        method: As in the name of TRL's config, such as `DPO`.
        tag: TRL's tag for a model that was trained so.
        options: What becomes of each field of that config.
        averages_each_batch: Whether a step's loss is the mean of its batches' means, and not one mean over them all.
        private_hooks: Methods of TRL's that are never called here, so that a subclass must not override them.
    """

    method: ClassVar[str]
    tag: ClassVar[str]
    options: ClassVar[Options]
    averages_each_batch = shows_wrapper = False
    tries_compute_metrics = True
    private_hooks: tuple[str, ...] = (
        *("_prepare_dataset", "_set_signature_columns_if_needed", "_reject_skip_prepare_without_labels"),
        *("_compute_loss", "_compute_kl_logps", "compute_ref_log_probs", "_precompute_ref_logps"),
    )
    args: Any  # TRL's config, with the fields of the `arguments_class` added.

    def __init__(
        self,
        model: ModelSource,
        args: TrainingArguments | None,
        quantization_config: QuantizationConfigMixin | None = None,
        **rest: Any,
    ) -> None:
        kinds = (type(self), BaseTrainer)
        if written := [name for name in self.private_hooks if len({getattr(each, name, None) for each in kinds}) > 1]:
            raise TypeError(
                f"{type(self).__name__} has {written[0]}, an internal method of TRL's that has no effect here. "
                "Override `loss` or `advantages` instead, prepare the dataset beforehand, or keep its columns with "
                "remove_unused_columns=False."
            )
        if isinstance(ref_model := rest.get("ref_model"), TrainingArguments):
            raise TypeError("The second argument is ref_model, as in TRL. Pass args by keyword.")
        if isinstance(ref_model, nn.Module) and ref_model is model:
            raise ValueError("ref_model is the same object as model, so it would change during training. Leave it out.")
        if isinstance(ref_model, PeftModel):
            raise ValueError("`ref_model` cannot be a `PeftModel`. Merge its adapter, or use the top-level trainer.")
        if rest.get("train_dataset") is None and rest.get("environment_factory") is None:
            raise ValueError(f"`train_dataset` is required by TRL's {self.method}Trainer, and so by this one.")
        if not isinstance(rest.get("peft_config"), PeftConfig | None):
            raise TypeError(f"`peft_config` must be a `peft.PeftConfig`, not {type(rest['peft_config']).__name__}.")
        if not isinstance(rest.get("processing_class"), PreTrainedTokenizerBase | ProcessorMixin | None):
            raise TypeError("`processing_class` must be a tokenizer or a processor.")
        self._quantization_config, self._evaluated = quantization_config, MetricTracker()
        self._tokens = self._tokens_since_log = 0
        # Subclasses that were written for TRL append what they want logged.
        self._metrics: dict[str, dict[str, list[float]]] = {"train": defaultdict(list), "eval": defaultdict(list)}
        args = self._as_config(args, model)
        if isinstance(rest.get("train_dataset"), IterableDataset):
            cast(Any, args.accelerator_config).dispatch_batches = False  # Its batches differ in width.
        super().__init__(model=model, args=args, **rest)

    @property
    def ref_model(self) -> Model | None:
        """The reference; or None if none is needed, if it is the model without its adapter, or if it is precomputed."""
        reference = getattr(self, "reference", None)
        return vars(self).get("ref_model") if reference is None else reference.whole_model

    @ref_model.setter
    def ref_model(self, model: Model | None) -> None:
        if getattr(self, "reference", None) is None:  # It is for a subclass's own loss.
            vars(self)["ref_model"] = model
        elif model is not self.ref_model:  # A script may write `trainer.ref_model = trainer.ref_model.to(device)`.
            raise AttributeError(
                "ref_model cannot be replaced once the trainer exists. Change its weights with "
                "trainer.ref_model.load_state_dict, or in DPO and KTO pass it to the constructor."
            )

    def record(self, metrics: Mapping[str, Tensor]) -> None:
        """Have the next log, or this evaluation, show the mean of all these entries.

        For TRL's mean of batch means, give one number for each batch. Every process must give the same names.
        """
        (self.metric_tracker if self.model.training else self._evaluated).add(metrics)

    def count_tokens(self, inputs: Inputs) -> int:
        """What a training batch adds to `num_tokens`."""
        mask = inputs.get("attention_mask")
        return inputs["input_ids"].numel() if mask is None else int(on_host(mask).sum())

    def read_arguments(self, args: TrainingArguments | None) -> BaseArguments:
        assert args is not None
        self.options.check(args)
        for name in ("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs"):
            (getattr(args, name, None) or {}).pop("selective", None)  # TRL's own key, which concerns only speed.
        return cast(BaseArguments, with_defaults(args, self.arguments_class))

    @property
    def disables_dropout(self) -> bool:
        return getattr(self.args, "disable_dropout", False)

    @property
    def router_loss_weight(self) -> float | None:
        if not hasattr(config_class(self.args), "router_aux_loss_coef"):
            return 0.0
        if self.args.router_aux_loss_coef is None and has_experts(self.model):
            return getattr(text_config(self.model), "router_aux_loss_coef", 0.0)
        return router_loss_coefficient(self.model, self.args.router_aux_loss_coef)

    def record_router_loss(self, loss: Tensor) -> None:
        self.record({"aux_loss": loss})

    def prepare_model(self, source: ModelSource) -> Model:
        args, options = self.args, None
        check_names(args, self.data_pipeline.tokenizer)
        if is_name(source):
            options = as_trl_loads(source, loading_options(args), self._quantization_config)
        elif args.model_init_kwargs or self._quantization_config:
            self.warning_once("model_init_kwargs and quantization_config are not applied to a model that is loaded.")
        with overriding(args, model_init_kwargs=options):
            model = cast(Model, load_model(source, self.model_kind, args, self.peft_config is not None))
        self._set_tokens(model)
        ready = super().prepare_model(model)

        if isinstance(unwrap_peft(ready).get_output_embeddings(), BaseTunerLayer):
            raise ValueError(
                "As in TRL, an adapter on `lm_head` is not supported. Take it out of target_modules, or import the "
                "trainer from hf_rlhf_trainers."
            )
        if args.bf16:
            round_quantized_adapter(ready)
        ready.add_model_tags(["trl", self.tag])
        return ready

    def finish_setup(self) -> None:
        if self.args.n_gpu > 1:
            raise ValueError(
                f"{type(self).__name__} does not support DataParallel. Use `accelerate launch`, or set "
                "CUDA_VISIBLE_DEVICES to one GPU."
            )
        router_loss_coefficient(self.model, self.router_loss_weight)  # It raises for a model without experts.
        if isinstance(self.reference, PrecomputedReference):
            self.reference.stays = True
        super().finish_setup()

    def normalize_loss(self, total: Tensor, count: Tensor, step_count: Tensor | int | None) -> Tensor:
        return super().normalize_loss(total, count, None if self.averages_each_batch else step_count)

    def training_step(self, model: nn.Module, inputs: Inputs, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        self._tokens_since_log += self.count_tokens(inputs)
        return super().training_step(model, inputs, num_items_in_batch)

    def training_metrics(self) -> dict[str, float]:
        self.metric_tracker.ranking = RankingTally()  # Its `accuracy` and `margin` are not TRL's.
        return super().training_metrics() | self._appended("train") | {"num_tokens": self._num_tokens()}

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log as `BaseTrainer` does. The summary of a run also gets the metrics of the steps since the last log."""
        if "train_loss" in logs and self.metric_tracker.has_entries:
            logs.update(self.training_metrics())
        super().log(logs, start_time)

    def summarize(self, records: list[EvalRecord]) -> dict[str, float | None]:
        """Nothing, which leaves the stock loop's loss, and what was given to `record`."""
        return {}

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Add what was recorded. As in TRL, that also has the plain prefix `eval` if the dataset has a name."""
        self._evaluated = MetricTracker()
        output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        means = self._evaluated.read(self.accelerator.gather, self.args.device) | self._appended("eval")
        means["num_tokens"] = self._num_tokens()
        for prefix in {metric_key_prefix, "eval" if description == "Evaluation" else metric_key_prefix}:
            cast(dict[str, float], output.metrics).update({f"{prefix}_{name}": each for name, each in means.items()})
        return output

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save as `BaseTrainer` does. With each checkpoint, the run's folder also gets a model card."""
        if _internal_call:
            self.create_model_card(Path(self.args.hub_model_id or self.args.output_dir).name)
        super().save_model(output_dir, _internal_call)

    def create_model_card(  # type: ignore[override]
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | list[str] | None = None
    ) -> None:
        """Write `README.md` into `output_dir`."""
        if self.is_world_process_zero():
            tags = ["trl", self.tag, *([tags] if isinstance(tags, str) else tags or ())]
            card = model_card(
                self.model, self.method, model_name or Path(self.args.output_dir).name, dataset_name, tags
            )
            card.save(Path(self.args.output_dir, "README.md"))

    def _as_config(self, args: TrainingArguments | None, model: ModelSource) -> TrainingArguments:
        config = getattr(import_module("trl"), f"{self.method}Config")
        if args is None:
            return config(f"{Path(str(getattr(model, 'name_or_path', model))).name}-{self.method}")
        if isinstance(args, config):
            return args
        known = {each.name for each in fields(config)}
        if not isinstance(args, TrainingArguments) or not {each.name for each in fields(args)} <= known:
            raise TypeError(f"args must be a {config.__name__} or TrainingArguments, not {type(args).__name__}.")
        return config(**args.to_dict() | {"hub_token": args.hub_token})

    def _set_tokens(self, model: Model) -> None:
        data = self.data_pipeline
        if (tokenizer := data.tokenizer_for(model)) is None:
            raise ValueError("No tokenizer was saved with the model, so pass one as processing_class.")
        data.processing_class = data.processing_class or tokenizer
        set_named_tokens(model, self.args, data.tokenizer_for)
        if (path := getattr(self.args, "chat_template_path", None)) is not None:
            new_ids = take_template(model, tokenizer, path)
            data.processing_class.chat_template = tokenizer.chat_template
            if new_ids and self.peft_config is not None:
                self.peft_config = learning_tokens(copy.deepcopy(self.peft_config), model, new_ids)
        set_pad_token(model, tokenizer, tokenizer.pad_token or tokenizer.eos_token)

    def _appended(self, mode: str) -> dict[str, float]:
        lists = self._metrics[mode]
        return {name: fmean(values) for name in list(lists) if (values := lists.pop(name))}

    def _num_tokens(self) -> float:
        counts = all_gather_objects(self._tokens_since_log) if self.args.world_size > 1 else [self._tokens_since_log]
        self._tokens, self._tokens_since_log = self._tokens + sum(counts) // self.parallel.ring_size, 0
        return float(self._tokens)
