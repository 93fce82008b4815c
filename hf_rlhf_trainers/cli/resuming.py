"""What an output folder already holds, and whether a run may start there, go on there, or has finished there."""

import hashlib
import logging
import re
from contextlib import ExitStack
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME

from ..checkpoints.atomic import holds_weights
from ..checkpoints.folder import SavedFolder
from ..checkpoints.locking import locked
from ..checkpoints.names import METADATA_NAME, RUN_RECORD_NAME
from ..checkpoints.resuming import AUTO, check_whole, checkpoints_in, last_whole_checkpoint
from ..data.errors import printable
from ..distributed.collectives import on_main_process
from ..errors import naming_failed_write
from ..metrics.output_files import PREDICTIONS_NAME
from ..trainers.arguments import BaseArguments
from ..trainers.base import BaseTrainer
from ..trainers.components.run_record import LENGTH
from .card import card_path
from .inputs import TrainingInputs
from .overwriting import delete, earlier_files
from .settings import Settings

logger = logging.getLogger(__name__)

CONFIG_NAME = "run_config.yaml"
RESULTS_NAME = "train_results.json"
_MARKER_NAME = "_in_progress"  # It is there from a run's first step until its last file is written.
_EARLIER_RUN = (METADATA_NAME, "*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "checkpoint-*")
_FIXED_MODELS = ("model", "ref_model", "value_model")
_CHANGEABLE = ("teacher_model", "reward_funcs", "tools", "environment_factory")
_FIXED_LOADING, _CHANGEABLE_LOADING = ("revision", "subfolder"), ("dtype", "load_in_4bit", "load_in_8bit")
_SAMPLES, _SAMPLE_BYTES = 256, 4096


class OutputFolder:
    """A command's `output_dir`. Nothing in it changes before `begin`. Every process makes the same calls.

    Args:
        until_exit: Takes the folder's lock, for as long as the command runs.
    """

    def __init__(self, settings: Settings, inputs: TrainingInputs, args: BaseArguments, until_exit: ExitStack) -> None:
        self.path, self._settings, self._inputs, self._args = Path(args.output_dir), settings, inputs, args
        self._until_exit, self._asked = until_exit, inputs.resume_from_checkpoint or None
        self._outdated: list[Path] = []
        if inputs.overwrite_output_dir and self._asked in (True, AUTO):
            raise ValueError(
                "--overwrite_output_dir deletes the checkpoints that --resume_from_checkpoint looks for, and would do "
                "so at every restart. Pass one of the two."
            )
        self._seems_finished = on_main_process(self._holds_finished_run, args.world_size)
        if not self._seems_finished:  # Or not even the lock is written, unless the run turns out to go on.
            self._claim()

    def has_finished(self, trainer: BaseTrainer) -> bool:
        """Whether the folder holds this trainer's run, finished. Raises if that was trained with other settings."""
        control, given = trainer.run_control, self._settings.given
        control.record.fixed |= {f"--{name}": _stamp(given.get(name)) for name in _FIXED_MODELS if self._is_new(name)}
        control.record.changeable |= {f"--{name}": given.get(name) for name in _CHANGEABLE}
        control.record.changeable["--early_stopping_threshold"] = self._inputs.early_stopping_threshold
        if self._is_new("model"):
            loading = self._inputs.loading_options(given.get("model_init_kwargs"))
            control.record.fixed |= {f"--{name}": loading.get(name) for name in _FIXED_LOADING}
            control.record.changeable |= {f"--{name}": loading.get(name) for name in _CHANGEABLE_LOADING}
        trainer.update_run_record()
        if not self._seems_finished:
            return False
        saved = SavedFolder(self.path)
        _check_command(self.path, self.path / CONFIG_NAME, self._settings.command)
        changes = on_main_process(lambda: control.record.compare(saved), self._args.world_size)
        if changes.keys() & LENGTH:
            self._claim()
            return False
        control.refuse_unused(saved, changes)
        return True

    def begin(self) -> None:
        """When nothing can refuse the run any more: delete what it replaces, and write its settings."""
        if self._args.should_save:
            with naming_failed_write(marker := self.path / _MARKER_NAME):
                marker.touch()
            delete(self._outdated)
            self._settings.save(self.path / CONFIG_NAME)

    def end(self, trainer: BaseTrainer) -> None:
        """After the run's last file: mark it as finished."""
        if self._args.should_save:
            trainer.run_control.record.save(self.path)
            (self.path / _MARKER_NAME).unlink(missing_ok=True)

    def _holds_finished_run(self) -> bool:
        # People replace the card, but it is the last file of a run that kept no record.
        last = RUN_RECORD_NAME if (self.path / RUN_RECORD_NAME).exists() else card_path(self.path).name
        names = (CONFIG_NAME, METADATA_NAME, TRAINER_STATE_NAME, RESULTS_NAME, last)
        if self._asked not in (True, AUTO) or (self.path / _MARKER_NAME).exists():
            return False
        if not all((self.path / name).is_file() for name in names):
            return False
        # A bare --resume_from_checkpoint saves and evaluates the last step's checkpoint again, if that is still there.
        last_step = SavedFolder(self.path).json(TRAINER_STATE_NAME).get("global_step")
        return self._asked == AUTO or last_step not in checkpoints_in(self.path)

    def _claim(self) -> None:
        self._until_exit.enter_context(locked(self.path, self._args.world_size))
        on_main_process(self._check, self._args.world_size)
        if self._inputs.overwrite_output_dir and self._args.should_save:
            self._outdated = self._earlier_files()

    def _earlier_files(self) -> list[Path]:
        return earlier_files(self.path, CONFIG_NAME, card_path(self.path), self._settings.given)

    def _check(self) -> None:
        folder, asked = self.path, self._asked
        patterns = (*_EARLIER_RUN, *[PREDICTIONS_NAME] * self._args.do_predict)
        is_used = any(any(folder.glob(pattern)) for pattern in patterns)
        if is_used and not self._settings.given.get("do_train", True):
            raise ValueError(
                f"{folder} holds an earlier run, whose results this evaluation would replace. Choose another "
                "--output_dir."
            )
        if self._inputs.overwrite_output_dir:
            is_used = False
            self._earlier_files()  # It raises if they cannot be deleted.
        if asked is None or (asked == AUTO and not checkpoints_in(folder)):
            if is_used:
                how = "--resume_from_checkpoint to go on with it, " * bool(checkpoints_in(folder))
                raise ValueError(
                    f"{folder} holds an earlier run{'' if how else ', which has no checkpoint to go on from'}. Pass "
                    f"{how}--overwrite_output_dir to start afresh, or another --output_dir."
                )
            return
        # Only the trainer knows which files of its own the latest checkpoint must have, so it may take an earlier one.
        checkpoint = Path(last_whole_checkpoint(folder, quiet=True) if asked is True or asked == AUTO else asked)
        check_whole(checkpoint, need_optimizer=False)
        config = checkpoint.resolve().with_name(CONFIG_NAME)
        _check_command(checkpoint, config, self._settings.command)
        if is_used and config.parent != folder.resolve():
            logger.warning(printable(f"{folder} holds an earlier run, which the one from {checkpoint} will overwrite."))

    def _is_new(self, option: str) -> bool:
        """Whether the option names anything but the resumed run's own weights, which say nothing of its start."""
        if not isinstance(name := self._settings.given.get(option), str) or self._asked is None:
            return True
        model = Path(name).resolve()
        run = self.path.resolve() if self._asked in (True, AUTO) else Path(str(self._asked)).resolve().parent
        return model not in (run, Path(str(self._asked)).resolve(), *checkpoints_in(run).values())


def _stamp(name: object) -> object:
    """A model as a run's record has it. A folder may have been moved, so it counts by a sample of its weights."""
    if not isinstance(name, str) or not Path(name).is_dir():
        return name
    digest = hashlib.sha256()
    for file in sorted(each for each in Path(name).iterdir() if holds_weights(each.name) and each.suffix != ".json"):
        with file.open("rb") as opened:
            size = file.stat().st_size
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                opened.seek(start)
                digest.update(opened.read(_SAMPLE_BYTES))
    return {"digest": digest.hexdigest()}


def _check_command(saved: Path, config: Path, command: str) -> None:
    title = re.match(rb"# hf-rlhf (\w+),", config.read_bytes()) if config.is_file() else None
    if title and (earlier := title[1].decode()) != command:
        raise ValueError(
            f"{saved} was trained by hf-rlhf {earlier}. To start {command} from it, pass it as --model, and choose "
            "another --output_dir."
        )
