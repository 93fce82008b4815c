"""Ctrl-C in training."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from transformers import Trainer, TrainerCallback

from ..checkpoints.resuming import last_whole_checkpoint


@contextmanager
def interruptible(trainer: Trainer) -> Iterator[None]:
    """Have a first Ctrl-C finish the step and save a checkpoint, and the `KeyboardInterrupt` say how to go on.

    A launcher kills its processes soon after a Ctrl-C, so several of them stop at once, at their last checkpoint.
    """
    args, stopper, previous = trainer.args, _SaveAndStop(), signal.getsignal(signal.SIGINT)
    can_wait = previous is signal.default_int_handler and threading.current_thread() is threading.main_thread()
    waits = can_wait and args.world_size == 1 and args.save_strategy in ("steps", "epoch")
    if waits:
        trainer.add_callback(stopper)
        signal.signal(signal.SIGINT, stopper.ask)
    try:
        yield
    except BaseException as error:
        # The loader's workers get the signal too, and their end can arrive as another error.
        if not stopper.is_asked and not isinstance(error, KeyboardInterrupt):
            raise
        with suppress(ValueError):
            checkpoint = last_whole_checkpoint(args.output_dir, quiet=True)
            raise KeyboardInterrupt(f"To go on from {checkpoint}, add --resume_from_checkpoint.") from None
        raise KeyboardInterrupt("No checkpoint had been saved.") from None
    finally:
        if waits:
            signal.signal(signal.SIGINT, previous)


class _SaveAndStop(TrainerCallback):
    is_asked = False

    def ask(self, *_: Any) -> None:
        if self.is_asked:
            raise KeyboardInterrupt
        self.is_asked = True
        print("\nSaving a checkpoint after this step. Press Ctrl-C again to stop at once.", file=sys.stderr)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save |= self.is_asked

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.is_asked:
            raise KeyboardInterrupt
