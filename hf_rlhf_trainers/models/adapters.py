"""peft adapters whose checkpoints hold everything that training changed."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from transformers.utils import find_adapter_config_file

from ..dependencies import require
from .anatomy import head_names, is_peft_model, without_peft
from .precision import upcast_adapter


def add_adapter(model: Any, peft_config: Any, task_type: str) -> Any:
    """Wrap `model` in a new adapter, from a `PeftConfig` or its dict. A classifier's head trains with it."""
    peft = require("peft", "peft_config")
    if is_peft_model(model):
        raise ValueError("The model already has an adapter. Leave out peft_config to go on training that one.")
    if isinstance(peft_config, Mapping):
        config = peft.get_peft_config({"peft_type": "LORA", **peft_config})
    else:
        config = copy.deepcopy(peft_config)
    if config.task_type not in (None, task_type):
        raise ValueError(f"peft_config has task_type={config.task_type}; this model needs {task_type!r}.")
    config.task_type = task_type
    if task_type == "SEQ_CLS" and hasattr(config, "modules_to_save"):
        # peft knows heads by two names only; a pooler may be as new as the layer above it.
        pooler = ["pooler"] if getattr(model.base_model, "pooler", None) is not None else []
        config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), *head_names(model), *pooler]))

    model = peft.get_peft_model(model, config)
    upcast_adapter(model)
    return model


def check_head_is_saved(model: Any) -> None:
    """Raise unless the adapter's checkpoint will hold the layer that gives the score."""
    base, name = without_peft(model), score_layer_name(model)
    parts = name.split(".")
    owners = (base.get_submodule(".".join(parts[:depth])) for depth in range(1, len(parts) + 1))
    if not any("modules_to_save" in owner._modules for owner in owners):
        raise ValueError(
            f"The adapter would neither train nor save the reward head. Build it with task_type='SEQ_CLS' and "
            f"modules_to_save=[{parts[0]!r}], or give the trainer the plain model and a peft_config."
        )


def score_layer_name(model: Any) -> str:
    """The name of the last linear layer outside a classifier's backbone."""
    base = without_peft(model)
    layers = (layer for head in head_names(base) for layer in getattr(base, head).named_modules(prefix=head))
    names = [name for name, layer in layers if isinstance(layer, nn.Linear)]
    if not names:
        raise ValueError(f"{type(base).__name__} has no linear head to give a score.")
    return names[-1]


def adapter_base(name: str | Path) -> str | None:
    """The base model that a saved adapter names ('' if it names none), or None if `name` is no adapter."""
    if find_adapter_config_file(str(name)) is None:
        return None
    return require("peft", "Loading an adapter").PeftConfig.from_pretrained(str(name)).base_model_name_or_path or ""


def load_adapter(base: Any, name: str | Path, trainable: bool, must_hold: str | None = None) -> Any:
    """Put the adapter saved at `name` on `base`; raise if no stored tensor belongs to the module `must_hold`."""
    peft = require("peft", "Loading an adapter")
    weights = peft.load_peft_weights(str(name), device="cpu")
    if must_hold is not None and not any(f".{must_hold}.weight" in key for key in weights):
        raise ValueError(f"The adapter at {name} holds no trained reward head (`{must_hold}`).")
    model = peft.PeftModel.from_pretrained(base, str(name), is_trainable=trainable)
    upcast_adapter(model)
    peft.set_peft_model_state_dict(model, weights)  # Again, since a half-precision base rounded the head.
    return model
