"""A full model's saved weights back into a live model, completely or not at all."""

import copy
from collections.abc import Collection
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..distributed.sharding import load_state, loading_whole, meta_state_dict
from .folder import SavedFolder
from .tensor_files import check_shapes, read_tensors, tensor_shapes


def absent_parameters(model: nn.Module, names: Collection[str]) -> list[str]:
    """The parameters of `model` that are not among `names`, under any name that they have in memory."""
    state = model.state_dict(keep_vars=True)
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    found = {id(state[name]) for name in state.keys() & {*names, *ignored}}
    first_names = {id(tensor): name for name, tensor in reversed(state.items())}
    return [first_names[id(parameter)] for parameter in model.parameters() if id(parameter) not in found]


def restore_weights(model: PreTrainedModel, saved: SavedFolder) -> None:
    """Load a full model's folder into `model`."""
    if not saved.stored:
        raise ValueError(f"{saved.place('')} is missing.")
    state = meta_state_dict(model)
    for file in saved.stored_files:  # Before anything is loaded, so that a damaged file leaves the model as it was.
        check_shapes(file, tensor_shapes(file), state)
    if absent_parameters(model, saved.stored):
        _restore_converted(model, saved)
    else:
        for file in saved.stored_files:
            load_state(model, read_tensors(file))


def _restore_converted(model: PreTrainedModel, saved: SavedFolder) -> None:
    """Load a folder whose tensors `save_pretrained` renamed or split, as it does for GPT-NeoX and Mixtral.

    Only `from_pretrained` undoes that, so the folder is read as a second model, on the CPU.
    """
    options = {"dtype": model.dtype, "ignore_mismatched_sizes": True, "output_loading_info": True}
    model_class: Any = type(model)  # transformers' annotations leave out the report.
    with loading_whole():
        second, report = model_class.from_pretrained(saved.name, config=copy.deepcopy(model.config), **options)
    state = second.state_dict()
    attached = model.state_dict().keys() - state.keys()  # Modules that a script added, which the class lacks.
    if missing := {*report["missing_keys"], *(attached - saved.stored.keys())}:
        raise ValueError(f"{saved.place('')} lacks {sorted(missing)}.")
    if misshapen := sorted(name for name, *_ in report["mismatched_keys"]):
        raise ValueError(f"{saved.place('')} holds {misshapen} in another shape than the model's.")
    load_state(model, state | saved.read(attached.__contains__))
