"""An adapter's folder: written whole, and read completely or not at all.

peft names tensors after the model that it wraps. A `RewardModel` wraps a bare backbone, but its adapter is stored as
the stock classifier's would be, so that the two open each other's.
"""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from ...checkpoints.folder import SavedFolder
from ...checkpoints.formats import ADAPTER_PREFIX, STOCK_HEAD, no_head_error
from ...checkpoints.lineage import vocabulary_as_loaded
from ...checkpoints.names import PROMPT_ENCODER_NAME
from ...checkpoints.tensor_files import check_complete, check_shapes, read_tensors, under, write_tensors
from ...distributed.sharding import accepting_whole_tensors, full_state_dict, meta_state_dict
from ...introspection import embedding_rows, head_names, token_tables, unwrap_peft
from ..towers import renaming_for, tower_names
from .setup import add_adapter, wrap_in_adapter
from .targets import fit_saved_targets

_ENCODER = "prompt_encoder."
_SCORE = f"{ADAPTER_PREFIX}{STOCK_HEAD}."


def load_adapter(
    base: PreTrainedModel, saved: SavedFolder, task_type: str, trainable: bool, new_head: str | None = None
) -> PeftModel:
    """Put the adapter in `saved` on `base`.

    Args:
        base: The model that the adapter was trained on.
        saved: The adapter.
        task_type: peft's name for what `base` does.
        trainable: Whether it is to be trained further.
        new_head: The name of a classifier's score layer that `base` has no weights for. If the adapter has none
            either, it is a language model's, which can only go on training, together with a new head.
    """
    config: Any = PeftConfig.from_pretrained(saved.name, **saved.hub_options)
    stored, was_classifier = read_tensors(saved.adapter_file), config.task_type == "SEQ_CLS"
    weights = renamed_for(base, stored)
    config.task_type, config.inference_mode, config.base_model_name_or_path = task_type, False, None
    fit_saved_targets(config, base, under(ADAPTER_PREFIX, weights), is_renamed=weights.keys() != stored.keys())
    if was_classifier and task_type != "SEQ_CLS":
        config.modules_to_save = [name for name in config.modules_to_save or () if name != STOCK_HEAD] or None
        weights = {name: each for name, each in weights.items() if not name.startswith(_SCORE)}
    _match_vocabulary(base, weights)

    heads = {*head_names(base), "pooler"}
    if task_type == "SEQ_CLS" and not any(f".{head}." in name for head in head_names(base) for name in weights):
        if new_head is not None and (not trainable or was_classifier):
            raise no_head_error(saved)
        model = add_adapter(base, config, task_type, adapts_towers=True)
        new = full_state_dict(model, lambda name, each: each.requires_grad or not heads.isdisjoint(name.split(".")))
        weights = get_peft_model_state_dict(model, new, save_embedding_layers=False) | weights
    else:
        model = wrap_in_adapter(base, config)

    if _prompt_encoder(model, model.active_adapter) and not saved.file(PROMPT_ENCODER_NAME):
        config.inference_mode = not trainable  # It then reads the saved prompt itself.
    restore_adapter(model, weights, saved)
    return model if trainable else model.requires_grad_(False)


def write_adapter(model: PeftModel, state: Mapping[str, Tensor], folder: Path, score: Tensor | None = None) -> None:
    """Write a `PeftModel`'s active adapter; given the weight [1, H] of a `score`, as the stock classifier's."""
    name, base = model.active_adapter, unwrap_peft(model)
    tables = resized_tables(model)
    weights = get_peft_model_state_dict(model, dict(state), name, save_embedding_layers=bool(tables) or "auto")
    weights |= {key: state[key] for table in tables for key in [f"{table}.weight"] if key in state}
    config: Any = copy.deepcopy(model.peft_config[name])
    config.inference_mode, config.base_model_name_or_path = True, base.name_or_path or None
    if score is not None and not config.is_prompt_learning:
        prefix = f"{ADAPTER_PREFIX}{base.base_model_prefix}."
        weights = {f"{prefix}{key}": each for key, each in under(ADAPTER_PREFIX, weights).items()}
        weights[f"{_SCORE}weight"] = score
        config.task_type, config.modules_to_save = "SEQ_CLS", [*(config.modules_to_save or ()), STOCK_HEAD]
        if isinstance(getattr(config, "target_modules", None), str):  # A pattern is matched against the whole name.
            config.target_modules = list(model.targeted_module_names)
    write_tensors(folder / ADAPTER_SAFE_WEIGHTS_NAME, weights)
    config.save_pretrained(str(folder))


def resized_tables(model: PeftModel) -> list[str]:
    """The names of a `PeftModel`'s token tables if they were resized, which peft misses in a model with towers."""
    base = unwrap_peft(model)
    if not tower_names(base) or vocabulary_as_loaded(base) in (None, embedding_rows(base)):
        return []
    tables = token_tables(base)
    return [name for name, module in model.named_modules() if module in tables]


def write_prompt_encoder(model: PeftModel, state: Mapping[str, Tensor], folder: Path) -> None:
    """Write the network that makes a learnt prompt, if there is one. peft saves only what it makes."""
    if _prompt_encoder(model, model.active_adapter):
        write_tensors(folder / PROMPT_ENCODER_NAME, under(f"{_ENCODER}{model.active_adapter}.", state))


def adapter_weights(model: PeftModel, name: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """All that makes up the adapter called `name`, in the form that `set_adapter_weights` takes."""
    weights = get_peft_model_state_dict(model, dict(state), name, save_embedding_layers=False)
    return weights | {f"{_ENCODER}{key}": each for key, each in under(f"{_ENCODER}{name}.", state).items()}


def set_adapter_weights(model: PeftModel, name: str, weights: Mapping[str, Tensor], file: Path) -> None:
    """Load all of the adapter called `name`, or raise an error that names `file`."""
    encoder, weights = under(_ENCODER, weights), renamed_for(unwrap_peft(model), weights)
    weights = {key: each for key, each in weights.items() if not key.startswith(_ENCODER)}
    expected = get_peft_model_state_dict(model, meta_state_dict(model), name, save_embedding_layers=False)
    if not hasattr(model.peft_config[name], "target_r"):  # AdaLoRA resizes itself to what was saved.
        check_shapes(file, {key: each.shape for key, each in weights.items()}, expected)
    try:
        with accepting_whole_tensors(model):
            report: Any = set_peft_model_state_dict(model, weights, name)
    except KeyError as error:
        raise ValueError(f"{file} lacks {error}.") from error
    except RuntimeError as error:
        raise ValueError(f"{file} does not fit the model: {error}") from error

    unloaded = set(report.missing_keys)
    loaded = {id(each) for key, each in model.named_parameters(remove_duplicate=False) if key not in unloaded}
    own = (key for key, each in model.named_parameters() if name in key.split(".") and id(each) not in loaded)
    if missing := [key for key in own if not key.startswith(_ENCODER)]:
        raise ValueError(f"{file} lacks {missing[:5]}.")
    if encoder:
        check_complete(file, encoder, model.prompt_encoder[name].state_dict())
        model.prompt_encoder[name].load_state_dict(encoder)


def base_weights(model: PeftModel, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The base's part of a `PeftModel`'s state, under the names that it had before it was wrapped."""
    prefix = "base_model." if model.active_peft_config.is_prompt_learning else ADAPTER_PREFIX
    wrappers, weights = {"base_layer", "original_module", "token_adapter"}, {}
    for name, tensor in under(prefix, state).items():
        if model.peft_config.keys().isdisjoint(name.split(".")):
            weights[".".join(part for part in name.split(".") if part not in wrappers)] = tensor
    return weights


def restore_adapter(model: PeftModel, weights: Mapping[str, Tensor], saved: SavedFolder) -> None:
    """Load `weights`, which come from `saved`, and any prompt encoder into the active adapter of a `PeftModel`."""
    name = model.active_adapter
    set_adapter_weights(model, name, weights, saved.adapter_file)
    if (expected := _prompt_encoder(model, name)) and not model.active_peft_config.inference_mode:
        if (file := saved.file(PROMPT_ENCODER_NAME)) is None:
            raise ValueError(
                f"{Path(saved.name, PROMPT_ENCODER_NAME)} is missing. peft saves only the prompt of such an adapter, "
                "and not the encoder that produces it, so the adapter can be used but not trained further."
            )
        check_complete(file, tensors := read_tensors(file), expected)
        model.prompt_encoder[name].load_state_dict(tensors)


def _prompt_encoder(model: PeftModel, name: str) -> dict[str, Tensor]:
    """The state of a prompt encoder that is more than a table of embeddings."""
    state = model.prompt_encoder[name].state_dict() if model.peft_config[name].is_prompt_learning else {}
    return state if any(key.startswith(("mlp_head.", "lstm_head.", "transform.")) for key in state) else {}


def renamed_for(base: PreTrainedModel, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An adapter's weights under the names that they have on `base`, whichever class it was made on."""
    rename, inner = renaming_for(base), under(ADAPTER_PREFIX, weights)
    others = {name: tensor for name, tensor in weights.items() if not name.startswith(ADAPTER_PREFIX)}
    return others | {f"{ADAPTER_PREFIX}{rename(name)}": tensor for name, tensor in inner.items()}


def _match_vocabulary(base: PreTrainedModel, weights: Mapping[str, Tensor]) -> None:
    """peft saves embeddings that were resized for new tokens, but loads them only into a base of that size."""
    embedding = base.get_input_embeddings()
    name = next(name for name, module in base.named_modules() if module is embedding)
    endings = tuple(f".{name}.{inner}weight" for inner in ("", "base_layer.", "token_adapter.base_layer."))
    for key, weight in weights.items():
        if key.endswith(endings) and len(weight) != embedding_rows(base):
            base.resize_token_embeddings(len(weight), mean_resizing=False)
