"""A module around a transformers model that `Trainer` and scripts can treat as that model."""

import inspect
from typing import Any, TypeAlias, cast

from peft import PeftModel
from torch import nn
from transformers import GenerationConfig, PreTrainedModel

InnerModel: TypeAlias = PreTrainedModel | PeftModel
"""A transformers model, with or without an adapter."""

_PRIVATE_AND_WANTED = ("_no_split_modules", "_keys_to_ignore_on_save")


class ModelWrapper(nn.Module):
    """Holds `pretrained_model`, with or without an adapter, and answers for it where it has no answer of its own."""

    def __init__(self, pretrained_model: InnerModel) -> None:
        super().__init__()
        self.pretrained_model = pretrained_model

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # Other private names are marks that accelerate and torch leave on one module, and must not leak.
            if name == "pretrained_model" or (name.startswith("_") and name not in _PRIVATE_AND_WANTED):
                raise
            if isinstance(failed := getattr(type(self), name, None), property):
                return failed.__get__(self)  # Python dropped the error that it raised.
            return getattr(self.pretrained_model, name)

    @property
    def transformers_model(self) -> PreTrainedModel:
        """`pretrained_model` without its `PeftModel`."""
        model = self.pretrained_model
        return cast(PreTrainedModel, model.get_base_model()) if isinstance(model, PeftModel) else model

    @property
    def generation_config(self) -> GenerationConfig:
        """That of `pretrained_model`, also when it is set."""
        return self.pretrained_model.generation_config

    @generation_config.setter
    def generation_config(self, config: GenerationConfig) -> None:
        self.pretrained_model.generation_config = self.transformers_model.generation_config = config

    @property
    def accepts_loss_kwargs(self) -> bool:
        """What `Trainer` would conclude from `pretrained_model`, whose loss this is."""
        parameters = inspect.signature(self.transformers_model.forward).parameters.values()
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        return getattr(self.transformers_model, "accepts_loss_kwargs", takes_any)

    @property
    def _hf_peft_config_loaded(self) -> bool:
        """Without this `Trainer` would refuse a quantised model, for want of an adapter."""
        return isinstance(self.pretrained_model, PeftModel)

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """As in transformers, with the wrapper's own parameters."""
        return PreTrainedModel.num_parameters(self, only_trainable, exclude_embeddings)  # type: ignore[arg-type]
