"""Saved weights back into a live model, completely or not at all."""

import copy
import json
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME


def stored_tensors(folder: str | Path) -> dict[str, Path] | None:
    """The file of each tensor in a full model's folder, or None if it holds no such model in safetensors."""
    single, index = Path(folder) / SAFE_WEIGHTS_NAME, Path(folder) / SAFE_WEIGHTS_INDEX_NAME
    if single.is_file():
        with safe_open(single, framework="pt") as file:
            return dict.fromkeys(file.keys(), single)
    if not index.is_file():
        return None
    shards = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
    return {name: Path(folder) / shard for name, shard in shards.items()}


def loads_by_name(model: Any, stored: dict[str, Path]) -> bool:
    """Whether `stored` has every parameter of `model` under one of the names it has in memory."""
    state = model.state_dict(keep_vars=True)
    found = {id(state[name]) for name in stored.keys() & state.keys()}
    found |= {id(state[name]) for name in state.keys() & (getattr(model, "_keys_to_ignore_on_save", None) or ())}
    return all(id(parameter) in found for parameter in model.parameters())


def restore_converted(model: Any, folder: str | Path, stored: dict[str, Path]) -> None:
    """Load a folder whose tensors `save_pretrained` renamed or split, as it does for GPT-NeoX and Mixtral.

    Only `from_pretrained` undoes that, so the folder is read as a second model, on the CPU.
    """
    saved, report = type(model).from_pretrained(
        folder, config=copy.deepcopy(model.config), dtype=model.dtype, output_loading_info=True
    )
    state = saved.state_dict()
    attached = model.state_dict().keys() - state.keys()  # Modules that a script added, which the class lacks.
    if missing := {*report["missing_keys"], *(attached - stored.keys())}:
        raise ValueError(f"The checkpoint {folder} lacks {sorted(missing)}.")
    for name in attached:
        with safe_open(stored[name], framework="pt") as file:
            state[name] = file.get_tensor(name)
    model.load_state_dict(state)
