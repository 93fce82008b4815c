"""From what the user passed as `model` to a model that is ready to train."""

import json
import logging
import os
from abc import ABC, abstractmethod
from typing import Any

import torch
from transformers import PreTrainedConfig, Trainer, set_seed

from ...checkpoints.folder import is_name
from ...introspection import check_reentrant_checkpointing, is_encoder_decoder, is_peft_model
from ...models.base import SavableWrapper
from ...models.loading import build_language_model, load_language_model, load_tokenizer, with_heads
from ...models.options import Loading
from ...models.peft.setup import add_adapter, check_checkpointing
from ...models.peft.targets import frozen_experts
from ...models.policy_wrapper import unwrapped
from ...models.precision import leave_fp16, loading_dtype, share_rounded_away
from ...models.processor_files import share_template
from ...models.quantization import keep_4bit_layout
from ..arguments import BaseArguments

logger = logging.getLogger(__name__)

_NOTABLE_SHARE = 0.1  # Norms, whose weights are near 1, are lost at any rate.


class ModelSetupMixin(Trainer, ABC):
    """Accepts a model's name or config and a `peft_config`, also together with `model_init`."""

    _head_classes: tuple[Any, Any] | None = None  # The causal and the encoder-decoder class with the method's heads.

    def __init__(self, *, model: Any, args: Any, processing_class: Any, peft_config: Any, **arguments: Any) -> None:
        self.args, self._peft_config = args, peft_config
        is_unbuilt = isinstance(model, str | os.PathLike | PreTrainedConfig)
        if arguments["optimizers"][0] is not None and (is_unbuilt or peft_config is not None):
            raise ValueError(
                "The optimizer cannot hold the weights that the trainer is about to create from a name, a config or a "
                "peft_config. Pass the finished model, or optimizer_cls_and_kwargs instead of optimizers."
            )
        if processing_class is None and is_name(model):
            processing_class = load_tokenizer(model, **self._loading_options)
        elif processing_class is None and isinstance(model, PreTrainedConfig):
            processing_class = load_tokenizer(model.name_or_path)
        share_template(processing_class)
        self.processing_class = processing_class
        if model is not None:
            set_seed(args.seed)  # A new head or adapter is drawn here, before `Trainer` seeds.
            model = self._ready(model)
        super().__init__(model=model, args=args, processing_class=processing_class, **arguments)

    def call_model_init(self, trial: Any = None) -> Any:
        """Call `model_init`, and treat its result like a model that was passed in."""
        return self._ready(super().call_model_init(trial))

    def _load_model(self, name: str, **options: Any) -> Any:
        """Load the kind of model that this trainer trains."""
        if self._head_classes is None:
            return load_language_model(name, **options)
        return with_heads(self._head_classes, name, **options)

    def _build_model(self, config: Any, dtype: torch.dtype) -> Any:
        """Build that kind of model, with random weights."""
        if self._head_classes is None:
            return build_language_model(config, dtype=dtype)
        return with_heads(self._head_classes, config, dtype=dtype)

    def _peft_task(self, model: Any) -> str:
        """peft's `task_type` for a `model` without a wrapper of ours."""
        return "SEQ_2_SEQ_LM" if is_encoder_decoder(model) else "CAUSAL_LM"

    def _wrapped(self, model: Any) -> Any:
        """The model with the heads or the wrapper that this trainer adds to one that lacks them."""
        return model if self._head_classes is None else with_heads(self._head_classes, model)

    def _check_model(self, model: Any) -> None:
        """Raise if this trainer cannot train `model`."""

    def _trains_on_text_alone(self, model: Any) -> bool:
        """Whether no batch can hold an image or a sound for `model`."""
        return True

    @abstractmethod
    def _fit_vocabulary(self, model: Any) -> list[int]:
        """Make room in `model` for new tokens, and return the ids that a new adapter has to learn."""

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            advice = " Load its adapter with is_trainable=True, or pass its folder." * is_peft_model(self.model)
            raise ValueError(f"The model has no trainable parameter.{advice}")
        prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        check_reentrant_checkpointing(self.model)
        if not self.is_deepspeed_enabled and (share := share_rounded_away(self.optimizer)) > _NOTABLE_SHARE:
            self.warning_once(
                f"The weights are bf16, and at this learning rate the updates of about {share:.0%} of them will round "
                "away. Load the model with dtype=torch.float32 and set bf16=True, or train an adapter."
            )
        return prepared

    def _ready(self, model: Any) -> Any:
        if is_name(model):
            model = self._loaded(os.fspath(model))
        elif isinstance(self.args, BaseArguments) and self.args.model_init_kwargs:
            raise ValueError("model_init_kwargs can be applied only to a model that is given by its name.")
        elif isinstance(model, PreTrainedConfig):
            model = self._build_model(model, loading_dtype(self._peft_config is not None, self.args.device))
        model = self._wrapped(unwrapped(model))
        self._check_model(model)
        keep_4bit_layout(model)
        new_token_ids, adapts_towers = self._fit_vocabulary(model), not self._trains_on_text_alone(model)
        if self._peft_config is not None and isinstance(model, SavableWrapper):
            model.add_peft_adapter(self._peft_config, new_token_ids, adapts_towers)
        elif self._peft_config is not None:
            model = add_adapter(model, self._peft_config, self._peft_task(model), new_token_ids, adapts_towers)
        if self.args.process_index == 0 and (experts := frozen_experts(model)):
            logger.warning(
                "The adapter leaves the model's experts frozen, because they are fused weights and no linear layers. "
                f"To adapt them too, set target_parameters to {experts}."
            )
        if getattr(self.args, "activation_checkpointing", None) or self.args.gradient_checkpointing:
            check_checkpointing(model)
        if self.args.deepspeed_plugin is None:  # DeepSpeed keeps fp32 copies of its own.
            leave_fp16(model)
        return model

    def _loaded(self, name: str) -> Any:
        options = self._loading_options
        loading = Loading.parse(options)
        frozen_base = self._peft_config is not None or bool(loading.folder(name).adapter_config)
        return self._load_model(
            name, **options | {"dtype": loading.dtype or loading_dtype(frozen_base, self.args.device)}
        )

    @property
    def _loading_options(self) -> dict[str, Any]:
        options = self.args.model_init_kwargs or {}
        options = json.loads(options) if isinstance(options, str) else options
        if isinstance(options.get("token"), str):
            raise ValueError("model_init_kwargs is saved and logged, so it takes no token. Log in, or set HF_TOKEN.")
        return dict(options)
