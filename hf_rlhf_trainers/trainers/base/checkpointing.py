"""A checkpoint's folder appears whole or not at all."""

import shutil
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints

from ...checkpoints.atomic import discard, publish
from ...checkpoints.failures import naming_failed_write
from ...checkpoints.names import (
    ARGUMENTS_NAME,
    BASE_FOLDER,
    CRITIC_FOLDER,
    EXTRA_WEIGHTS,
    METADATA_NAME,
    PROCESSOR_NAMES,
)
from ...checkpoints.resuming import STOCK_SENTINEL, check_engine, check_whole, last_whole_checkpoint

_STAGING_NAME = "_unfinished"


class CheckpointingMixin(Trainer):
    """Writes a checkpoint elsewhere, gives it its name once every process is done, and only then deletes older ones."""

    _staging: Path | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train as the stock class does. `resume_from_checkpoint=True` passes over incomplete checkpoints."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_whole_checkpoint(
                self.args.output_dir, not self.is_world_process_zero(), self._checkpoint_needs()
            )
        elif resume_from_checkpoint:
            check_whole(resume_from_checkpoint, need_optimizer=False)
        if resume_from_checkpoint:
            check_engine(
                resume_from_checkpoint,
                "DeepSpeed" if self.is_deepspeed_enabled else "FSDP" if self.is_fsdp_enabled else None,
            )
        self._before_training(resume_from_checkpoint or None)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _before_training(self, checkpoint: str | None) -> None:
        """Called once it is known which checkpoint is resumed, and before anything is read from it."""

    def _checkpoint_needs(self) -> list[tuple[str, ...]]:
        """The files that `_save_checkpoint_extras` writes, each with those that may stand in for it."""
        return []

    def _get_output_dir(self, trial: Any) -> str:
        return super()._get_output_dir(trial) if self._staging is None else str(self._staging)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        run_dir, name = Path(self._get_output_dir(trial)), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        if self.args.enable_jit_checkpoint and (run_dir / name / STOCK_SENTINEL).is_file():
            # Each process answers its own SIGTERM, so none may wait for another. The sentinel guards this folder.
            super()._save_checkpoint(model, trial)
            return
        staging, best = run_dir / _STAGING_NAME, self.state.best_model_checkpoint
        self._on_each_machine(lambda: discard(staging, self.args.process_index))  # What a killed run left.
        try:
            self._staging = staging
            with naming_failed_write(staging):
                super()._save_checkpoint(model, trial)
                self._name_best_checkpoint(run_dir, staging / name)
            self.accelerator.wait_for_everyone()
            self._on_each_machine(lambda: publish(staging / name, run_dir / name, self.args.process_index))
        except BaseException:
            self.state.best_model_checkpoint = best
            if self.args.world_size == 1:
                shutil.rmtree(staging, ignore_errors=True)
            raise
        finally:
            self._staging = None

        if self.args.push_to_hub:
            self._push_from_checkpoint(str(run_dir / name))
        if self.args.should_save and self._may_replace_checkpoints:
            best = self.state.best_model_checkpoint
            rotate_checkpoints(str(run_dir), self.args.save_total_limit, best_model_checkpoint=best, use_mtime=True)

    @property
    def _may_replace_checkpoints(self) -> bool:
        """Whether the checkpoint that was just saved is good enough for older ones to be deleted."""
        return True

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self._save_checkpoint_extras(Path(output_dir))

    def _save_checkpoint_extras(self, folder: Path) -> None:
        """Write what this trainer needs in order to resume, and a saved model does not. Every process calls it."""

    def _name_best_checkpoint(self, run_dir: Path, written: Path) -> None:
        """`Trainer` looked for the best checkpoint in the staging folder."""
        step, before = self.state.best_global_step, self.state.best_model_checkpoint
        best = Path(run_dir, f"{PREFIX_CHECKPOINT_DIR}-{step}")
        if step and self.args.save_strategy != "no" and (step == self.state.global_step or best.exists()):
            self.state.best_model_checkpoint = str(best)
        if self.args.should_save and self.state.best_model_checkpoint != before:
            self.state.save_to_json(str(written / TRAINER_STATE_NAME))

    def _on_each_machine(self, work: Any) -> None:
        """Do `work` once on each file system: first on the main machine, whose result the others may already see."""
        for is_turn in (
            self.is_world_process_zero(),
            self.is_local_process_zero() and not self.is_world_process_zero(),
        ):
            if is_turn:
                work()
            self.accelerator.wait_for_everyone()

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._staging is not None:
            return
        is_busy = not self.args.hub_always_push and self.push_in_progress and not self.push_in_progress.is_done()
        if self.is_world_process_zero() and self.args.hub_strategy != "end" and not is_busy:
            # `Trainer` uploads `output_dir`, after copying into it the files that it knows.
            for name in (*EXTRA_WEIGHTS, *PROCESSOR_NAMES, METADATA_NAME, ARGUMENTS_NAME):
                if (file := Path(checkpoint_folder, name)).is_file():
                    shutil.copy(file, self.args.output_dir)
            for name in (BASE_FOLDER, CRITIC_FOLDER):
                if (inner := Path(checkpoint_folder, name)).is_dir():
                    shutil.copytree(inner, Path(self.args.output_dir, name), dirs_exist_ok=True)
            super()._push_from_checkpoint(checkpoint_folder)
