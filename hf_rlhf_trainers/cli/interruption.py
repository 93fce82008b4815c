"""Ctrl-C in training."""

import os
import signal
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..checkpoints.resuming import last_whole_checkpoint
from ..trainers.base import BaseTrainer


@contextmanager
def interruptible(trainer: BaseTrainer) -> Iterator[None]:
    """Have a first Ctrl-C finish the step and save a checkpoint, and the `KeyboardInterrupt` say how to go on.

    A launcher kills its processes soon after a Ctrl-C, so several of them stop at once, at their last checkpoint.
    """
    args, previous = trainer.args, signal.getsignal(signal.SIGINT)
    can_wait = previous is signal.default_int_handler and threading.current_thread() is threading.main_thread()
    try:
        with ExitStack() as stack:
            if can_wait and args.world_size == 1 and args.save_strategy in ("steps", "epoch"):
                trainer.add_callback(stopper := _SaveAndStop(stack))
                signal.signal(signal.SIGINT, stopper.ask)
                stack.callback(signal.signal, signal.SIGINT, previous)
            yield
    except KeyboardInterrupt:
        with suppress(ValueError):
            checkpoint = last_whole_checkpoint(args.output_dir, quiet=True)
            raise KeyboardInterrupt(f"To go on from {checkpoint}, add --resume_from_checkpoint.") from None
        raise KeyboardInterrupt("No checkpoint had been saved.") from None


class _SaveAndStop(TrainerCallback):
    def __init__(self, until_stopped: ExitStack) -> None:
        self._until_stopped, self._process, self._is_asked = until_stopped, os.getpid(), False

    def ask(self, *_: object) -> None:
        if os.getpid() != self._process:  # A loader's worker, which has to finish the step too.
            return
        if self._is_asked:
            raise KeyboardInterrupt
        self._is_asked = True
        with suppress(OSError):  # Unbuffered, since the signal may have come in the middle of a print.
            os.write(2, b"\nSaving a checkpoint after this step. Press Ctrl-C again to stop at once.\n")
        for descriptor in (1, 2):
            self._until_stopped.enter_context(_silenced_if_a_pipe(descriptor))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_save |= self._is_asked

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self._is_asked:
            raise KeyboardInterrupt


@contextmanager
def _silenced_if_a_pipe(descriptor: int) -> Iterator[None]:
    """The same Ctrl-C ends a reader such as `tee`, and the next log line would then end the run before it saves."""
    if not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        yield
        return
    pipe = os.dup(descriptor)
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(pipe, descriptor)
        os.close(pipe)
