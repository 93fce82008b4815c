"""The course of one call to `train`: where it begins, whether anything is left to do, and how a signal ends it."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import pairwise
from typing import Any, cast

from torch.optim import Optimizer
from transformers import EarlyStoppingCallback, TrainerControl, TrainerState
from transformers.trainer_callback import CallbackHandler

from ...checkpoints.folder import SavedFolder
from ...checkpoints.locking import locked
from ...checkpoints.names import ARGUMENTS_NAME, RUN_RECORD_NAME
from ...checkpoints.resuming import AUTO, has_optimizer
from ...data.errors import printable
from ...distributed.collectives import on_main_process
from ...errors import Terminated
from ...forward.hooks import overriding
from ...introspection import Model
from ..arguments import BaseArguments
from .checkpointer import Checkpointer, find_best_beside
from .run_record import LENGTH, RunRecord, listed
from .stop_signals import StopSignals, stop_now

logger = logging.getLogger(__name__)


class RunControl:
    """Makes a run that is stopped and started again end as one that was left alone.

    Attributes:
        record: The settings that checkpoints keep.
        signals: Those that end training with a checkpoint.
        resumed: The checkpoint that the run goes on from, or None.
        is_finished: Whether that was the run's end, so that nothing is trained.
    """

    def __init__(self, args: BaseArguments, checkpointer: Checkpointer) -> None:
        self.args, self._checkpointer = args, checkpointer
        self.record, self.signals = RunRecord(args), StopSignals(args)
        self.resumed: SavedFolder | None = None
        self.is_finished = self._is_auto = False
        self._changes: dict[str, str] = {}
        self._step, self._until_the_end = 0, ExitStack()

    @contextmanager
    def running(self, asked: str | bool | None, model: Model, is_trial: bool) -> Iterator[str | None]:
        """Around the stock `train`. Yields the checkpoint to resume from, once it is seen to fit these settings.

        A trial of a hyperparameter search has a folder of its own, and its search may change any setting.
        """
        args, self._is_auto, self.is_finished, self._changes = self.args, asked == AUTO, False, {}
        saves = self._is_auto or args.save_strategy != "no" or args.enable_jit_checkpoint
        if self._is_auto and args.save_only_model:
            raise ValueError(
                'resume_from_checkpoint="auto" needs checkpoints that hold the optimizer. Turn save_only_model off.'
            )
        with self._until_the_end as stack:
            stack.enter_context(locked(args.output_dir, args.world_size) if saves and not is_trial else nullcontext())
            checkpoint = self._checkpointer.find(asked, model)
            self.resumed = saved = None if checkpoint is None else SavedFolder(checkpoint)
            if saved is not None and not is_trial:
                self._changes = on_main_process(lambda: self.record.compare(saved), args.world_size)
            if saves and args.should_save:
                self.record.digest_data()
            for part in self._checkpointer.parts if self._is_auto and saved is None else ():
                part.discard_earlier_start()
            try:
                with self.signals.deferring() if saves else nullcontext():
                    yield checkpoint
            except Terminated:
                self._say(f"Training was stopped by SIGTERM at step {self._step}.")
                raise

    def begin(self, state: TrainerState, handler: CallbackHandler) -> None:
        """Once the `state` is loaded and knows this run's length: find out whether the run `is_finished`."""
        step = self._step = self._checkpointer.saved_step = state.global_step
        if self.resumed is None:
            return
        state.compute_steps(self.args, state.max_steps)  # `Trainer` would log, evaluate and save as the checkpoint did.
        find_best_beside(self.resumed, state)
        has_stopped = _restore_early_stopping(state, handler.callbacks) and step < state.max_steps
        self.is_finished = has_stopped or step >= state.max_steps
        if step > state.max_steps and self._changes.keys() & LENGTH:
            raise ValueError(
                f"{self.resumed} is at step {step}, but this run is to end at step {state.max_steps}. Raise max_steps "
                "or num_train_epochs, or resume from an earlier checkpoint."
            )
        if self.is_finished:
            self.refuse_unused(self.resumed, self._changes, has_stopped)
        # If the run goes on, older checkpoints are deleted after its next one.
        self._checkpointer.clear_leftovers(state, self._is_auto and self.is_finished and not self.skipped_in_a_row)
        if self.is_finished:
            self._say(f"The run finished at step {step}, so nothing is trained.")
            # TensorBoard and its like would open a new, empty log.
            quiet = [each for each in handler.callbacks if "transformers.integrations" not in type(each).__module__]
            self._until_the_end.enter_context(overriding(handler, callbacks=quiet))
            return
        if changes := listed(self._changes, self._changes.keys() - LENGTH):
            self._say(f"The run goes on from step {step} with other settings: {changes}.")
        if not has_optimizer(self.resumed.name):
            self._say(f"{self.resumed} holds no optimizer, so the optimizer and the learning rate schedule start anew.")

    @contextmanager
    def keeping_learning_rates(self, optimizer: Optimizer | None) -> Iterator[None]:
        """Around loading the optimizer: raise if that replaces a rate, such as one that a subclass has set."""
        asked = _first_rates(optimizer)
        yield
        if asked and len(saved := _first_rates(optimizer)) == len(asked) and saved != asked:
            raise ValueError(
                printable(
                    f"The run in {self.resumed} cannot resume with other settings: the optimizer's learning rates were "
                    f"{saved} and are now {asked}. Use the earlier rates, or start a new run from that folder."
                )
            )

    @staticmethod
    def refuse_unused(saved: SavedFolder, changes: dict[str, str], has_stopped_early: bool = False) -> None:
        """Raise if a finished run is given settings that its model would seem to have been trained with."""
        if unused := listed(changes, changes.keys() - (() if has_stopped_early else LENGTH)):
            longer = "the early stopping patience" if has_stopped_early else "max_steps or num_train_epochs"
            raise ValueError(
                printable(
                    f"The run in {saved} has finished, so new settings would have no effect: {unused}. Use the "
                    f"earlier settings, raise {longer} to train on, or start a new run in another output_dir."
                )
            )

    @property
    def saved_parts(self) -> SavedFolder | None:
        """Where the checkpoint's parts are loaded from. A finished run does without them if they were not saved."""
        saved = self.resumed
        return None if saved and self.is_finished and saved.json(ARGUMENTS_NAME).get("save_only_model") else saved

    @property
    def skipped_in_a_row(self) -> int:
        """How many of the steps before the checkpoint were not applied."""
        return 0 if self.resumed is None else self.resumed.json(RUN_RECORD_NAME).get("skipped_in_a_row", 0)

    @property
    def repeats_first_evaluation(self) -> bool:
        """Whether `eval_on_start` would add an evaluation that an uninterrupted run does not have."""
        return self.resumed is not None and (self._is_auto or self.is_finished)

    def after_step(self, state: TrainerState, control: TrainerControl, save: Callable[[], None]) -> None:
        """After each step's and each epoch's evaluation and checkpoint: if a signal has come, `save` and raise."""
        is_epoch_over, self._step = state.global_step == self._step, state.global_step
        ends_epoch = control.should_training_stop or control.should_epoch_stop or (state.epoch or 0) % 1 == 0
        if ends_epoch and not is_epoch_over:  # A run that resumed here would never make the epoch's evaluation.
            return
        if number := self.signals.agreed():
            self._save_once(state, save)
            self.signals.agreed()  # A launcher kills all processes when the first has left, so all wait for the save.
            stop_now(number)

    def ending(self, state: TrainerState, save: Callable[[], None]) -> AbstractContextManager[None]:
        """Around the stock loop's end. With `auto`, the last step's checkpoint is how the next start knows of it."""
        if self._is_auto:
            self._save_once(state, save)
        return overriding(self.args, save_total_limit=None) if self._is_auto or self.is_finished else nullcontext()

    def correct(self, logs: dict[str, float], state: TrainerState) -> None:
        """`Trainer` reports a loss of 0 if it trains nothing. Give the mean of the losses that the run logged."""
        if self.is_finished and "train_loss" in logs:
            losses = {0: 0.0} | {entry["step"]: entry["loss"] for entry in state.log_history if "loss" in entry}
            total = sum(losses[end] * (end - start) for start, end in pairwise(losses))
            logs["train_loss"] = total / max(losses) if max(losses) else math.nan

    def _save_once(self, state: TrainerState, save: Callable[[], None]) -> None:
        if self._checkpointer.saved_step != state.global_step:
            save()

    def _say(self, message: str) -> None:
        if self.args.process_index == 0:
            logger.warning(printable(message))


def _first_rates(optimizer: Optimizer | None) -> list[float]:
    return [float(each["initial_lr"]) for each in getattr(optimizer, "param_groups", ()) if "initial_lr" in each]


def _restore_early_stopping(state: TrainerState, callbacks: list[Any]) -> bool:
    """Give each `EarlyStoppingCallback` its count from the checkpoint, and return whether one has had enough."""
    stoppers = [each for each in callbacks if isinstance(each, EarlyStoppingCallback)]
    for each in stoppers:
        saved = cast(dict[str, Any], state.stateful_callbacks).setdefault(type(each).__name__, each.state())
        if isinstance(saved, dict):  # Of several callbacks of one class, it is not known which is which.
            each.early_stopping_patience_counter = saved["attributes"]["early_stopping_patience_counter"]
    return any(each.early_stopping_patience_counter >= each.early_stopping_patience for each in stoppers)
