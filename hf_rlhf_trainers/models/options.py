"""The keywords with which a model is loaded and made ready to train."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias

import torch
from peft import PeftConfig
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..checkpoints.folder import HUB_OPTIONS, SavedFolder

AdapterConfig: TypeAlias = PeftConfig | Mapping[str, object]


@dataclass(frozen=True)
class Loading:
    """How saved weights are opened.

    Attributes:
        dtype: By default what the model was trained in, or else saved in.
        base_model: Where the base of an adapter or of trainable parameters is, if not where they say.
        load_in_4bit: NF4 with double quantisation. By default an adapter's base is quantised as it was in training.
        load_in_8bit: LLM.int8(), likewise.
        quantization_config: Any other quantisation.
        deepspeed: A DeepSpeed config, or its file. Under ZeRO-3 the weights are sharded as they load.
        trust_remote_code: Run the code in the model's repository.
        hub_options: Where the files are fetched from.
        model_options: The rest, for the transformers model's `from_pretrained`.
    """

    dtype: torch.dtype | str | None = None
    base_model: str | os.PathLike[str] | None = None
    load_in_4bit: bool | None = None
    load_in_8bit: bool | None = None
    quantization_config: QuantizationConfigMixin | dict[str, object] | None = None
    deepspeed: Mapping[str, object] | str | os.PathLike[str] | None = None
    trust_remote_code: bool = False
    hub_options: dict[str, Any] = field(default_factory=dict)
    model_options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if sum(map(bool, (self.load_in_4bit, self.load_in_8bit, self.quantization_config is not None))) > 1:
            raise ValueError("Pass only one of load_in_4bit, load_in_8bit and quantization_config.")
        if not self.model_options.get("weights_only", True):
            raise ValueError(
                "weights_only=False would run whatever code a pickle holds, so it is refused. Leave it out."
            )

    @classmethod
    def parse(cls, options: dict[str, Any]) -> "Loading":
        """Sort a caller's keywords."""
        rest = dict(options)
        if "torch_dtype" in rest:
            rest.setdefault("dtype", rest.pop("torch_dtype"))
        own, hub = ({name: rest.pop(name) for name in names if name in rest} for names in (_names(cls), HUB_OPTIONS))
        return cls(**own, hub_options=hub, model_options=rest)

    @property
    def quantizes(self) -> bool:
        """Whether quantisation is asked for."""
        return bool(self.load_in_4bit or self.load_in_8bit or self.quantization_config is not None)

    def folder(self, name: str | os.PathLike[str]) -> SavedFolder:
        """The model called `name`."""
        return SavedFolder(name, **self.hub_options)


@dataclass(frozen=True)
class Tuning:
    """How a model is made ready to train.

    Attributes:
        peft_config: A `PeftConfig`, or a dict of one.
        lora_rank: Short for a `LoraConfig` of that rank.
        lora_alpha: Its alpha; by default 16.
        lora_dropout: Its dropout; by default 0.
        target_modules: Its targets; by default every linear layer of the backbone.
        gradient_checkpointing: Recompute activations in the backward pass instead of keeping them.
    """

    peft_config: AdapterConfig | None = None
    lora_rank: int | None = None
    lora_alpha: float | None = None
    lora_dropout: float | None = None
    target_modules: str | list[str] | None = None
    gradient_checkpointing: bool = False

    def __post_init__(self) -> None:
        if self.lora_rank and self.peft_config is not None:
            raise ValueError("Pass either lora_rank or peft_config, not both.")
        if self.lora_rank is None and (self.lora_alpha or self.lora_dropout or self.target_modules):
            raise ValueError("lora_alpha, lora_dropout and target_modules need a lora_rank.")

    @classmethod
    def take(cls, options: dict[str, Any]) -> "Tuning":
        """Remove these keywords from `options`."""
        return cls(**{name: options.pop(name) for name in _names(cls) if name in options})

    @property
    def adapter(self) -> AdapterConfig | None:
        """The config of the adapter to add, or None."""
        if not self.lora_rank:
            return self.peft_config
        return {
            "r": self.lora_rank,
            "lora_alpha": 16 if self.lora_alpha is None else self.lora_alpha,
            "lora_dropout": self.lora_dropout or 0.0,
            "target_modules": self.target_modules or "all-linear",
        }


def _names(options_class: type) -> list[str]:
    return [option.name for option in fields(options_class) if not option.name.endswith("_options")]
