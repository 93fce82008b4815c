"""Ctrl-C and SIGTERM while a command runs."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from transformers import TrainingArguments

from ..checkpoints.resuming import AUTO, last_whole_checkpoint
from ..errors import Terminated
from ..trainers.components.stop_signals import stop_now


@contextmanager
def interruptible(args: TrainingArguments) -> Iterator[None]:
    """Have SIGTERM raise as Ctrl-C does, and have both exceptions say how to go on.

    During training and the final save, the trainer puts both signals off until its work is safe.
    """
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop_now))
        try:
            yield
        except (KeyboardInterrupt, Terminated) as stop:
            if str(stop):
                raise
            raise type(stop)(_how_to_go_on(args)) from None


def _how_to_go_on(args: TrainingArguments) -> str:
    try:
        checkpoint = last_whole_checkpoint(str(args.output_dir), quiet=True)
    except ValueError:
        return "No checkpoint had been saved."
    how = (
        "run the same command again" if args.resume_from_checkpoint in (AUTO, True) else "add --resume_from_checkpoint"
    )
    return f"To go on from {checkpoint}, {how}."
