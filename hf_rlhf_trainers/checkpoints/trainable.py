"""A partly frozen model as its trainable parameters and the name of its base."""

import hashlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from .names import TRAINABLE_NAME
from .tensor_files import check_complete, check_shapes, write_tensors
from .weights import absent_parameters

_SAMPLES = 64


def check_base(model: Any, folder: str | os.PathLike[str]) -> None:
    """Raise unless a save of the model's trainable parameters into `folder` could be opened again."""
    if not model.name_or_path:
        raise ValueError(
            "Saving only the trainable parameters needs a base to name, and this model was not loaded from a folder or "
            "the Hub. Save all of it, or load it from its folder."
        )
    if Path(folder).resolve() == Path(model.name_or_path).resolve():
        raise ValueError(f"{folder} is the base of this model, which its trainable parameters would replace.")


def write_trainable(model: Any, state: Mapping[str, Tensor], folder: Path) -> str:
    """Write the trainable part of `state`, and the config. Return a fingerprint of what was left out."""
    trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    # Buffers that are part of the state may have changed too.
    buffers = state.keys() & dict(model.named_buffers()).keys()
    write_tensors(folder / TRAINABLE_NAME, {name: state[name] for name in (*trainable, *buffers)})
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    return frozen_digest(model, state, trainable)


def load_trainable(model: Any, tensors: Mapping[str, Tensor], file: Path) -> None:
    """Put the `tensors` of `file` into `model`, which must have a place for each."""
    state = model.state_dict()
    if strangers := sorted(tensors.keys() - state.keys()):
        raise ValueError(f"{file} holds {strangers[:5]}, which {type(model).__name__} does not have.")
    check_shapes(file, {name: tensor.shape for name, tensor in tensors.items()}, state)
    model.load_state_dict(tensors, strict=False)


def restore_trainable(model: Any, tensors: Mapping[str, Tensor], file: Path) -> None:
    """As `load_trainable`, for a run that goes on: everything that trains must be there."""
    check_complete(file, tensors, {name: each for name, each in model.named_parameters() if each.requires_grad})
    load_trainable(model, tensors, file)


def frozen_digest(model: Any, state: Mapping[str, Tensor], saved_names: Collection[str]) -> str:
    """A hash of a few numbers from each parameter that was not saved, to tell another base from the right one."""
    samples = []
    for name in absent_parameters(model, saved_names):
        numbers = state[name].detach().flatten()
        samples.append(numbers[:: max(len(numbers) // _SAMPLES, 1)].float().cpu().numpy().tobytes())
    return hashlib.sha256(b"".join(sorted(samples))).hexdigest()  # Sorted, since transformers may rename them.
