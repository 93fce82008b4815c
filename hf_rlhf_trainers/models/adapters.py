"""peft adapters whose checkpoints hold everything that training changed."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from transformers.utils import find_adapter_config_file

from ..dependencies import require
from .anatomy import embedding_rows, head_names, is_peft_model, without_peft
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


def load_adapter(base: Any, name: str | Path, trainable: bool, untrained_head: str | None = None) -> Any:
    """Put the adapter saved at `name` on `base`.

    Args:
        base: The model that the adapter was trained on.
        name: The adapter's folder or Hub name.
        trainable: Whether it is to be trained further.
        untrained_head: The name of a score layer that `base` has no weights for. If the adapter has none either,
            it is a language model's, which can only go on training, together with a new head.
    """
    peft = require("peft", "Loading an adapter")
    weights = peft.load_peft_weights(str(name), device="cpu")
    _match_vocabulary(base, weights)
    if untrained_head is None or any(f".{untrained_head}.weight" in key for key in weights):
        model = peft.PeftModel.from_pretrained(base, str(name), is_trainable=trainable)
        upcast_adapter(model)
    elif trainable:
        config = peft.PeftConfig.from_pretrained(str(name))
        config.task_type, config.inference_mode = None, False
        model = add_adapter(base, config, "SEQ_CLS")
        weights = {**peft.get_peft_model_state_dict(model), **weights}
    else:
        raise ValueError(f"The adapter at {name} holds no trained reward head (`{untrained_head}`).")
    peft.set_peft_model_state_dict(model, weights)  # After upcasting, or a half-precision base would round them.
    return model


def _match_vocabulary(base: Any, weights: Mapping[str, Any]) -> None:
    """peft saves embeddings that were resized for new tokens, but loads them only into a base of that size."""
    embedding = base.get_input_embeddings()
    name = next(name for name, module in base.named_modules() if module is embedding)
    for key, weight in weights.items():
        if key.endswith((f".{name}.weight", f".{name}.base_layer.weight")) and len(weight) != embedding_rows(base):
            base.resize_token_embeddings(len(weight), mean_resizing=False)
