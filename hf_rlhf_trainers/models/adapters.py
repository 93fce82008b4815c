"""peft adapters whose checkpoints hold everything that training changed."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from transformers.utils import find_adapter_config_file

from ..dependencies import require
from .anatomy import embedding_rows, head_names, is_peft_model, without_peft
from .precision import upcast_adapter


def add_adapter(model: Any, peft_config: Any, task_type: str, new_token_ids: Sequence[int] = ()) -> Any:
    """Wrap `model` in a new adapter, from a `PeftConfig` or its dict.

    A classifier's head trains with it, and so do the embeddings of `new_token_ids`.
    """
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
    if new_token_ids:
        _train_tokens(config, model, new_token_ids)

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


def _train_tokens(config: Any, model: Any, token_ids: Sequence[int]) -> None:
    """Make `config` train these rows of the input and output embeddings, unless it trains all their rows."""
    if not hasattr(config, "trainable_token_indices"):
        raise ValueError(f"The chat template brings new tokens, which {type(config).__name__} cannot learn. Use LoRA.")
    names = {module: name for name, module in model.named_modules()}
    embedding, projection = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = projection is not None and projection.weight is embedding.weight
    asked = config.trainable_token_indices or {}
    indices = dict(asked) if isinstance(asked, Mapping) else {names[embedding]: asked}

    def named_in(suffixes: Any, layer: nn.Module) -> str | None:
        return next((suffix for suffix in suffixes or () if f".{names[layer]}".endswith(f".{suffix}")), None)

    layers = [layer for layer in (embedding, projection) if layer is not None]
    whole = [layer for layer in layers if named_in(config.modules_to_save, layer)]
    if is_tied and whole:  # peft unties them, and its copy of one does not teach the others.
        modules = model.named_modules(remove_duplicate=False)
        tied = [name for name, module in modules if getattr(module, "weight", None) is embedding.weight]
        config.modules_to_save = list(dict.fromkeys([*config.modules_to_save, *tied]))
        return
    for layer in layers[:1] if is_tied else layers:  # peft follows a tie by itself.
        if layer not in whole:
            name = named_in(indices, layer) or names[layer]
            indices[name] = sorted({*indices.get(name, ()), *token_ids})
    config.trainable_token_indices = indices or None


def _match_vocabulary(base: Any, weights: Mapping[str, Any]) -> None:
    """peft saves embeddings that were resized for new tokens, but loads them only into a base of that size."""
    embedding = base.get_input_embeddings()
    name = next(name for name, module in base.named_modules() if module is embedding)
    endings = tuple(f".{name}.{inner}weight" for inner in ("", "base_layer.", "token_adapter.base_layer."))
    for key, weight in weights.items():
        if key.endswith(endings) and len(weight) != embedding_rows(base):
            base.resize_token_embeddings(len(weight), mean_resizing=False)
