"""Writing checkpoints that appear whole or not at all, and finding where a run goes on."""

import math
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from transformers import TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, sort_checkpoints

from ...checkpoints import names
from ...checkpoints.atomic import discard, publish
from ...checkpoints.folder import SavedFolder
from ...checkpoints.resuming import (
    AUTO,
    check_backend,
    check_whole,
    checkpoints_in,
    has_optimizer,
    last_whole_checkpoint,
)
from ...distributed.collectives import on_main_process
from ...distributed.context import ParallelContext
from ...errors import naming_failed_write
from ...introspection import Model
from ..arguments import BaseArguments

_STAGING_NAME, _TRASH_NAME = "_unfinished", "_deleting"


class CheckpointPart:
    """State that a resumed run needs and a saved model does not. Every process calls each method."""

    def required_files(self, model: Model) -> list[tuple[str, ...]]:
        """The files without which a checkpoint is incomplete, each with those that may take its place."""
        return []

    def reason_not_to_save(self) -> str | None:
        """Why this step must get no checkpoint, or None."""
        return None

    def save(self, folder: Path, model: Model) -> None:
        """Write into a checkpoint that is not yet published."""

    def load(self, saved: SavedFolder | None, model: Model) -> None:
        """Begin a run from this checkpoint, or with None afresh. The model is not yet wrapped or sharded."""

    def discard_earlier_start(self) -> None:
        """Remove what a start of this run wrote into `output_dir` before it was killed without a checkpoint."""


class Checkpointer:
    """Has a checkpoint written elsewhere, and gives it its name once every process is done.

    Attributes:
        parts: What it holds besides the stock files, in the order in which that is loaded.
        staging: The folder that takes the place of the run's own while a checkpoint is written, or None.
        saved_step: The step whose present state a checkpoint holds, or None.
    """

    def __init__(self, args: BaseArguments, parallel: ParallelContext, parts: Sequence[CheckpointPart]) -> None:
        self.args, self._parallel, self.parts = args, parallel, parts
        self.staging: Path | None = None
        self.saved_step: int | None = None

    def find(self, asked: str | bool | None, model: Model) -> str | None:
        """The checkpoint to resume from, or None. For True and `auto`, it is the latest that is complete."""
        if not asked:
            return None
        found = on_main_process(lambda: self._choose(asked, model), self.args.world_size)  # So that all agree.
        if found is not None:
            if self.args.process_index != 0:  # It may have a file system of its own.
                check_whole(found, need_optimizer=False)
            check_backend(found, self._parallel.backend)
        return found

    def save(self, run_dir: Path, state: TrainerState, write: Callable[[], None], add: Callable[[Path], None]) -> Path:
        """Have `Trainer` `write` a checkpoint, `add` to its folder, and publish it. Returns that folder."""
        name, rank = f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}", self.args.process_index
        staging, best = run_dir / _STAGING_NAME, state.best_model_checkpoint
        self._parallel.on_each_machine(lambda: discard(staging, rank))  # What a killed run left.
        try:
            self.staging = staging
            with naming_failed_write(staging):
                write()
                self._name_best(run_dir, staging / name, state)
                if self.args.should_save:
                    add(staging / name)
            self._parallel.accelerator.wait_for_everyone()
            self._parallel.on_each_machine(lambda: publish(staging / name, run_dir / name, rank))
        except BaseException:
            state.best_model_checkpoint = best
            if self.args.world_size == 1:
                shutil.rmtree(staging, ignore_errors=True)
            raise
        finally:
            self.staging = None
        self.saved_step = state.global_step
        return run_dir / name

    def delete_older(self, run_dir: Path, state: TrainerState) -> None:
        """Keep to `save_total_limit`, sparing this step's checkpoint and the best.

        Each is renamed first. One that a kill left half deleted would count as the newest, and push a whole one out.
        """
        if not self.args.should_save or (limit := self.args.save_total_limit or 0) <= 0:
            return
        shutil.rmtree(trash := run_dir / _TRASH_NAME, ignore_errors=True)
        found = list(map(Path, sort_checkpoints(str(run_dir), use_mtime=True)))
        latest, best = run_dir / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}", Path(state.best_model_checkpoint or "")
        kept = (latest.resolve(), best.resolve())
        spare = [each for each in found if each.resolve() not in kept and each.is_dir() and not each.is_symlink()]
        for folder in spare[: max(len(found) - limit, 0)]:
            with suppress(OSError):  # Another machine may have been first.
                folder.rename(trash)
            shutil.rmtree(trash, ignore_errors=True)

    def clear_leftovers(self, state: TrainerState, deletes_older: bool) -> None:
        """Remove what a killed run left half done in `output_dir`, and what it had yet to delete."""
        if not self.args.should_save:
            return
        folder = Path(self.args.output_dir)
        for name in ("train_results.json", "all_results.json"):  # `save_metrics` writes in place, and reads back.
            if (folder / name).is_file() and not (folder / name).stat().st_size:
                (folder / name).unlink(missing_ok=True)
        if deletes_older:
            discard(folder / _STAGING_NAME, self.args.process_index)
            self.delete_older(folder, state)

    def copy_for_upload(self, checkpoint: Path) -> None:
        """`Trainer` uploads `output_dir`, after copying into it only the files that it knows."""
        for name in (*names.EXTRA_WEIGHTS, *names.PROCESSOR_NAMES, names.METADATA_NAME, names.ARGUMENTS_NAME):
            if (checkpoint / name).is_file():
                shutil.copy(checkpoint / name, self.args.output_dir)
        for name in (names.BASE_FOLDER, names.CRITIC_FOLDER):
            if (checkpoint / name).is_dir():
                shutil.copytree(checkpoint / name, Path(self.args.output_dir, name), dirs_exist_ok=True)

    def _choose(self, asked: str | bool, model: Model) -> str | None:
        if not isinstance(asked, bool) and asked != AUTO:
            check_whole(asked, need_optimizer=False)
            return asked
        if asked == AUTO and has_optimizer(AUTO):
            raise ValueError(
                'resume_from_checkpoint="auto" is ambiguous here, because a checkpoint has that name. Write "./auto" '
                "to resume from that folder, or rename it."
            )
        if asked == AUTO and not checkpoints_in(folder := self.args.output_dir):
            if Path(folder, names.METADATA_NAME).is_file():
                raise ValueError(
                    f'{folder} holds a saved model but no checkpoint, so resume_from_checkpoint="auto" would train it '
                    "again from the start. Load that model, or move it away, or choose another output_dir."
                )
            return None
        needed = [files for part in self.parts for files in part.required_files(model)]
        return last_whole_checkpoint(self.args.output_dir, needs=needed)

    def _name_best(self, run_dir: Path, written: Path, state: TrainerState) -> None:
        """`Trainer` looked for the best checkpoint in the staging folder."""
        step, before = state.best_global_step, state.best_model_checkpoint
        best = run_dir / f"{PREFIX_CHECKPOINT_DIR}-{step}"
        if step and self.args.save_strategy != "no" and (step == state.global_step or best.exists()):
            state.best_model_checkpoint = str(best)
        if self.args.should_save and state.best_model_checkpoint != before:
            state.save_to_json(str(written / TRAINER_STATE_NAME))


def find_best_beside(checkpoint: SavedFolder, state: TrainerState) -> None:
    """A state names its best checkpoint by the path of that time, but the run's folder may have been moved since."""
    named = checkpoint.json(TRAINER_STATE_NAME).get("best_model_checkpoint")  # `Trainer` forgets one that is gone.
    if named and (best := Path(checkpoint.name).parent / Path(named).name).is_dir():
        state.best_model_checkpoint = str(best)


def stream_position(
    checkpoint: str, state: TrainerState, args: TrainingArguments, epochs: int, batches_in_epoch: int
) -> tuple[int, int]:
    """The pass to go on in, and the batches to skip in it.

    `Trainer` works those out from the step, which needs a pass's true length. The saved `epoch` says it.
    """
    position = state.epoch or 0.0
    epoch, length = int(position), batches_in_epoch
    if epochs == sys.maxsize:  # Without a length, a pass counts as long as the whole run that was saved.
        saved_steps = SavedFolder(checkpoint).json(TRAINER_STATE_NAME)["max_steps"]
        epoch, length = max(math.ceil(position) - 1, 0), saved_steps * args.gradient_accumulation_steps
    return epoch, 0 if args.ignore_data_skip else round((position - epoch) * length)
