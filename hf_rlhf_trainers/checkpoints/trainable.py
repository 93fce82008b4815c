"""A partly frozen model as its trainable parameters and the name of its base."""

import hashlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from ..distributed.sharding import load_state, meta_state_dict
from .folder import SavedFolder
from .lineage import changed_since_loading, find_revision, hub_options
from .names import TRAINABLE_NAME
from .tensor_files import check_shapes, write_tensors
from .weights import absent_parameters

_SAMPLES = 64


class Origin(NamedTuple):
    """The full model under a partly frozen one, and the `names` of the tensors that an earlier run changed in it."""

    base: str
    hub_options: dict[str, Any]
    names: frozenset[str] = frozenset()


def origin(model: PreTrainedModel) -> Origin:
    """What a save of the model's trainable parameters builds on. That is never such a save, which may be deleted."""
    return getattr(model, "trainable_origin", None) or Origin(model.name_or_path or "", hub_options(model))


def saved_names(model: PreTrainedModel) -> list[str]:
    """What such a save holds. That includes the state's buffers, which may have changed too."""
    names: dict[int, str] = {}
    earlier = origin(model).names
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.requires_grad or name in earlier or not isinstance(tensor, nn.Parameter):
            names.setdefault(id(tensor), name)
    return list(names.values())


def check_base(model: PreTrainedModel, folder: str | os.PathLike[str]) -> None:
    """Raise unless a save of the model's trainable parameters into `folder` could be opened again."""
    if not (base := origin(model).base):
        raise ValueError(
            "Saving only the trainable parameters needs a base model to refer to, but this model was not loaded from "
            "a folder or the Hub. Turn off save_only_trainable, or load the model from its folder."
        )
    if Path(folder).resolve() == Path(base).resolve():
        raise ValueError(
            f"{folder} is the base of this model, which its trainable parameters would replace. Save to another folder."
        )
    find_revision(model, frozen := absent_parameters(model, saved_names(model)))
    source = SavedFolder(base, **origin(model).hub_options)
    if not model.can_generate() and source.json(CONFIG_NAME).get("model_type") not in (None, model.config.model_type):
        raise ValueError(
            f"This backbone is only a part of {base}, and cannot be loaded from there. Turn off save_only_trainable."
        )
    if changed := changed_since_loading(model, source, frozen, or_resized=True):
        raise ValueError(
            f"{changed[:3]} are frozen, but no longer what {base} has, so they must be saved too. Turn off "
            "save_only_trainable."
        )


def write_trainable(model: PreTrainedModel, state: Mapping[str, Tensor], folder: Path) -> str:
    """Write the trainable part of `state`, and the config. Return a fingerprint of what was left out."""
    names = saved_names(model)
    write_tensors(folder / TRAINABLE_NAME, {name: state[name] for name in names})
    model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
    model.config.save_pretrained(folder)
    return frozen_digest(model, state, names)


def load_trainable(model: PreTrainedModel, tensors: Mapping[str, Tensor], file: Path) -> None:
    """Put the `tensors` of `file` into `model`, which must have a place for each."""
    state = meta_state_dict(model)
    if strangers := sorted(tensors.keys() - state.keys()):
        raise ValueError(f"{file} holds {strangers[:5]}, which {type(model).__name__} does not have.")
    check_shapes(file, {name: tensor.shape for name, tensor in tensors.items()}, state)
    load_state(model, tensors)


def frozen_digest(model: PreTrainedModel, state: Mapping[str, Tensor], written: Collection[str]) -> str:
    """A hash of a few numbers from each parameter that was not saved, to tell another base from the right one."""
    samples = []
    for name in absent_parameters(model, written):
        numbers = state[name].detach().flatten()
        samples.append(numbers[:: max(len(numbers) // _SAMPLES, 1)].float().cpu().numpy().tobytes())
    return hashlib.sha256(b"".join(sorted(samples))).hexdigest()  # Sorted, since transformers may rename them.
