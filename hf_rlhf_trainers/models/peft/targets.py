"""Which of a model's modules an adapter's config selects. Each of peft's config classes has its own options."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ...introspection import head_names, is_peft_model, unwrap_peft
from ..towers import decoder_name, in_towers, renaming_for, tower_names

_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")  # peft's own list, which is private.


def fit_new_targets(config: Any, model: PreTrainedModel, adapts_towers: bool) -> None:
    """Fit a new adapter's `config` to `model`, for whose text-only class it may have been written."""
    targets: Any = getattr(config, "target_modules", None)
    if tower_names(model):
        _rename_selections(config, model)
        if _is_pattern(targets) and not any(re.fullmatch(targets, name) for name, _ in model.named_modules()):
            decoder, rename = model.get_submodule(decoder_name(model)), renaming_for(model)
            names = [*(name for name, _ in decoder.named_modules(prefix="model")), "lm_head"]
            config.target_modules = {rename(name) for name in names if re.fullmatch(targets, name)} or targets
    if targets == "all-linear":
        _exclude(config, model, _unadaptable_layers(model))
    if not adapts_towers:
        _leave_out_towers(config, model, tower_names(model))


def fit_saved_targets(config: Any, model: PreTrainedModel, tensor_names: Collection[str], is_renamed: bool) -> None:
    """Have a saved adapter's `config` select in `model` just the modules that it has tensors for.

    Args:
        config: The adapter's config.
        model: The model that it goes on.
        tensor_names: The adapter's tensors, under the names that they have in `model`.
        is_renamed: Whether the adapter was made on another class, in which they had other names.
    """
    if is_renamed:
        selections = (getattr(config, option, None) for option in ("target_modules", "exclude_modules"))
        # A pattern for whole names cannot be rewritten, but the tensors show what it matched.
        if any(map(_is_pattern, selections)) and (adapted := adapted_modules(model, tensor_names)):
            config.target_modules = adapted
            if isinstance(getattr(config, "exclude_modules", None), str):
                config.exclude_modules = None
        _rename_selections(config, model)
    bare = [tower for tower in tower_names(model) if not any(name.startswith(f"{tower}.") for name in tensor_names)]
    _leave_out_towers(config, model, bare)


def unmatched_names(config: Any, model: PreTrainedModel) -> dict[str, list[str]]:
    """For each option of `config`, its names that match nothing in `model`. peft passes over those in silence."""
    modules = dict(model.named_modules(remove_duplicate=False))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    # Configs often name a head that is added later. And peft translates the old names of fused experts' layers.
    known = {"modules_to_save": [*modules, "score", "classifier"], "target_parameters": [*parameters]}
    known |= {} if any(map(_fused_weights, modules.values())) else {"target_modules": [*modules]}
    unmatched = {
        option: sorted(name for name in asked if not any(each.endswith(name) for each in names))
        for option, names in known.items()
        if isinstance(asked := getattr(config, option, None), list | set)
    }
    return {option: names for option, names in unmatched.items() if names}


def adapted_modules(model: nn.Module, tensor_names: Iterable[str]) -> set[str]:
    """The modules of `model` to which an adapter with these tensors adds layers. Fused experts are none."""
    modules, paths = dict(model.named_modules()), (name.split(".") for name in tensor_names)
    steps = ((".".join(path[:end]), path[end]) for path in paths for end in range(1, len(path)))
    adapted = {name for name, child in steps if name in modules and not hasattr(modules[name], child)}
    return {name for name in adapted if not _fused_weights(modules[name])}


def frozen_experts(model: nn.Module) -> list[str]:
    """The `target_parameters` of fused experts that an adapter leaves out, though it names them or every layer."""
    if not is_peft_model(model) or not (targets := getattr(model.active_peft_config, "target_modules", None)):
        return []
    base, is_in_tower = unwrap_peft(model), in_towers(model)
    left_out = {*_unadaptable_layers(base), *head_names(base)}
    modules = {
        name: module
        for name, module in base.named_modules()
        if not is_in_tower(name) and name not in left_out and module is not base.get_output_embeddings()
        if {"base_layer", "original_module", model.active_adapter}.isdisjoint(name.split("."))
    }
    adapts_all = not any(isinstance(module, nn.Linear) for module in modules.values())
    experts = {name: module for name, module in modules.items() if "Experts" in type(module).__name__}
    fused = ((name.rpartition(".")[2], weight) for name, module in experts.items() for weight in _fused_weights(module))
    return sorted({f"{name}.{weight}" for name, weight in fused if adapts_all or weight in targets})


def _fused_weights(module: nn.Module) -> list[str]:
    """The names of the module's own stacks of matrices, one for each expert."""
    weights = () if isinstance(module, nn.Conv1d) else module.named_parameters(recurse=False)
    return [name for name, weight in weights if len(getattr(weight, "ds_shape", weight.shape)) == 3]


def _unadaptable_layers(model: PreTrainedModel) -> list[str]:
    """Llama 4's and Phi-MoE's routers return tuples, and Mamba's kernels never call `out_proj`."""
    is_mamba = model.config.model_type in _MAMBA_TYPES
    linear = {name: type(layer).__name__ for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    return [name for name in linear if linear[name].endswith("Router") or (is_mamba and name.endswith(".out_proj"))]


def _leave_out_towers(config: Any, model: PreTrainedModel, towers: list[str]) -> None:
    _exclude(config, model, towers)
    prefixes, saved = tuple(f"{tower}." for tower in towers), []
    for suffix in getattr(config, "modules_to_save", None) or ():  # `exclude_modules` does not apply to these.
        matches = [name for name, _ in model.named_modules() if f".{name}".endswith(f".{suffix}")]
        outside = [name for name in matches if not f"{name}.".startswith(prefixes)]
        saved += [suffix] if outside == matches else outside
        config.modules_to_save = saved


def _is_pattern(selection: object) -> bool:
    return isinstance(selection, str) and selection != "all-linear"


def _rename_selections(config: Any, model: PreTrainedModel) -> None:
    rename = renaming_for(model)
    for option in ("target_modules", "target_parameters", "modules_to_save", "exclude_modules"):
        if isinstance(names := getattr(config, option, None), list | set):
            setattr(config, option, type(names)(map(rename, names)))
    for option in ("rank_pattern", "alpha_pattern", "trainable_token_indices"):
        if isinstance(values := getattr(config, option, None), dict):
            setattr(config, option, {rename(name): value for name, value in values.items()})
    if isinstance(indices := getattr(config, "trainable_token_indices", None), dict):
        modules = [f".{name}" for name, _ in model.named_modules()]
        present = (name for name in indices if any(module.endswith(f".{name}") for module in modules))
        config.trainable_token_indices = {name: indices[name] for name in present} or None


def _exclude(config: Any, model: PreTrainedModel, names: Collection[str]) -> None:
    """Leave these modules out with all that they hold, in the backbone and in any task model around it."""
    if not names or not hasattr(config, "exclude_modules"):
        return
    prefix, earlier = f"{model.base_model_prefix}.", config.exclude_modules or ()
    own = "|".join(re.escape(name.removeprefix(prefix)) for name in names)
    patterns = [earlier] if isinstance(earlier, str) else [rf"(.*\.)?{re.escape(name)}" for name in sorted(earlier)]
    if (pattern := rf"({re.escape(prefix)})?({own})(\..*)?") not in "".join(patterns):
        config.exclude_modules = "|".join([*patterns, pattern])
