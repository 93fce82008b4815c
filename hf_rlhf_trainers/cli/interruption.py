"""Ctrl-C and SIGTERM while a command runs."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from transformers import TrainingArguments

from ..checkpoints.resuming import AUTO, checkpoints_in, last_whole_checkpoint
from ..errors import Terminated
from ..trainers.components.stop_signals import stop_now


@contextmanager
def interruptible(args: TrainingArguments) -> Iterator[None]:
    """Have SIGTERM raise as Ctrl-C does, and have both exceptions say how to go on.

    During training and the final save, the trainer puts both signals off until its work is safe.
    """
    earlier = _saves(args)
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop_now))
        try:
            yield
        except (KeyboardInterrupt, Terminated) as stop:
            if str(stop):
                raise
            raise type(stop)(_how_to_go_on(args, earlier)) from None


@contextmanager
def remembering_signals() -> Iterator[None]:
    """Raise a signal's exception again when the block ends, in case it was swallowed.

    `datasets` fingerprints under a bare `except`, and Python ignores what is raised in `__del__`. The run would go on.
    """
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        stop_now(number)

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) in (signal.default_int_handler, stop_now):
                stack.callback(signal.signal, number, signal.signal(number, stop))
        yield
    if received:
        stop_now(received[0])


def _saves(args: TrainingArguments) -> set[tuple[int, Path]]:
    """Each checkpoint, after the time at which it was written."""
    found = set()
    for folder in checkpoints_in(str(args.output_dir)).values():
        with suppress(OSError):  # Another process may be deleting it.
            found.add((folder.stat().st_mtime_ns, folder))
    return found


def _how_to_go_on(args: TrainingArguments, earlier: set[tuple[int, Path]]) -> str:
    if (asked := args.resume_from_checkpoint) not in (None, True, AUTO):  # Later ones may be of an abandoned attempt.
        _, latest = max(_saves(args) - earlier, default=(0, asked))
        return f"To go on from {latest}, pass it as --resume_from_checkpoint."
    try:
        checkpoint = last_whole_checkpoint(str(args.output_dir), quiet=True)
    except ValueError:
        return "No checkpoint had been saved."
    how = (
        "run the same command again" if args.resume_from_checkpoint in (AUTO, True) else "add --resume_from_checkpoint"
    )
    return f"To go on from {checkpoint}, {how}."
