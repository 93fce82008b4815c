"""Telling a checkpoint that can be resumed from one whose writing was cut short."""

import logging
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from . import names
from .folder import SavedFolder
from .metadata import NewerFormatError
from .tensor_files import tensor_shapes

logger = logging.getLogger(__name__)

AUTO = "auto"
"""The value of `resume_from_checkpoint` that resumes if there is a checkpoint, and otherwise starts."""

_STOCK_SENTINEL = "checkpoint-is-incomplete.txt"  # What `Trainer`'s `enable_jit_checkpoint` leaves if it is cut short.
_JSON_NAMES: tuple[str, ...] = (TRAINER_STATE_NAME, names.ARGUMENTS_NAME, names.ROLLOUT_STATE_NAME)
_JSON_NAMES += (names.GIVEN_REFERENCE_NAME, names.RUN_RECORD_NAME)


def checkpoints_in(output_dir: str | Path) -> dict[int, Path]:
    """The checkpoints in `output_dir`, whole or not, by their steps."""
    pattern = re.compile(rf"{PREFIX_CHECKPOINT_DIR}-(\d+)")
    folders = (folder for folder in Path(output_dir).glob("*") if folder.is_dir())
    return {int(match[1]): folder for folder in folders if (match := pattern.fullmatch(folder.name))}


def last_whole_checkpoint(output_dir: str | Path, quiet: bool = False, needs: Sequence[Sequence[str]] = ()) -> str:
    """The latest checkpoint in `output_dir` that `check_whole` passes, and that has one file of each of `needs`."""
    steps, errors = checkpoints_in(output_dir), []
    for step in sorted(steps, reverse=True):
        try:
            check_whole(steps[step])
            saved = SavedFolder(steps[step])
            for files in needs if saved.has_parts else ():
                saved.required(*files)
        except NewerFormatError:
            raise
        except ValueError as error:
            errors.append(str(error))
        else:
            if errors and not quiet:
                logger.warning(f"Resuming from {steps[step]}, since what came later is incomplete: {' '.join(errors)}")
            return str(steps[step])
    raise ValueError(" ".join([f"No valid checkpoint found in output directory ({output_dir}).", *errors]))


def check_whole(folder: str | Path, need_optimizer: bool = True) -> None:
    """Raise a `ValueError` that names the first file of a checkpoint that is missing or truncated.

    People delete an optimizer's state on purpose, and then name the checkpoint themselves: see `need_optimizer`.
    """
    if not Path(folder).is_dir():
        raise ValueError(f"Can't find a valid checkpoint at {folder}: it is not a folder.")
    saved = SavedFolder(folder)
    if sentinel := saved.file(_STOCK_SENTINEL):
        raise ValueError(f"{sentinel} says that the checkpoint was not finished.")
    saved.required(TRAINER_STATE_NAME)
    for file in sorted([*Path(folder).iterdir(), *Path(folder).glob(f"{names.CRITIC_FOLDER}/*")]):
        is_training_state = file.name in (OPTIMIZER_NAME, SCHEDULER_NAME) or file.match("rng_state*.pth")
        if file.suffix == ".safetensors":
            tensor_shapes(file)
        elif file.name in _JSON_NAMES:
            saved.json(file.name)
        elif is_training_state and not zipfile.is_zipfile(file):
            raise ValueError(f"{file} is truncated or damaged.")
    if _backend_of(folder) is None:
        _check_weights_exist(saved)
        if Path(folder, names.CRITIC_FOLDER).is_dir():
            _check_weights_exist(saved.subfolder(names.CRITIC_FOLDER))
        if need_optimizer and saved.json(names.ARGUMENTS_NAME).get("save_only_model") is False:
            saved.required(OPTIMIZER_NAME)
            saved.required(SCHEDULER_NAME)


def check_backend(folder: str | Path, running: str | None) -> None:
    """Raise if the `running` distributed backend (`DeepSpeed`, `FSDP` or None) cannot read the saved optimizer."""
    wrote = _backend_of(folder)
    if wrote != running and has_optimizer(folder):
        raise ValueError(
            f"{folder} was saved {f'under {wrote}' if wrote else 'without DeepSpeed or FSDP'}, and its optimizer "
            "state can be resumed only in the same way. To change that, start a new run with the checkpoint as its "
            "model, if it has standard weights."
        )


def has_optimizer(folder: str | Path) -> bool:
    """Whether the checkpoint holds an optimizer's state, in any form."""
    return _backend_of(folder) is not None or Path(folder, OPTIMIZER_NAME).is_file()


def _backend_of(folder: str | Path) -> str | None:
    """`DeepSpeed` or `FSDP` if the checkpoint's optimizer is in that backend's own files."""
    patterns = {"DeepSpeed": ["global_step*"], "FSDP": ["pytorch_model_fsdp*", "optimizer.bin", "optimizer_0"]}
    return next((backend for backend in patterns for each in patterns[backend] if any(Path(folder).glob(each))), None)


def _check_weights_exist(saved: SavedFolder) -> None:
    head = saved.metadata.head
    if saved.metadata.base_model:
        saved.required(names.TRAINABLE_NAME)
    elif saved.adapter_config:
        _ = saved.adapter_file
    elif not saved.stored_files and not any(Path(saved.name).glob("*/adapter_config.json")):
        raise ValueError(f"{saved.place('')} is missing.")
    if head is not None:
        saved.required(names.HEAD_NAME)
    if head is not None and head.reference_is_saved:
        saved.required(names.REFERENCE_NAME)
