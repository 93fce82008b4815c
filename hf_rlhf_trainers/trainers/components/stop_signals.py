"""SIGTERM and Ctrl-C in training: they are noted when they come, and acted on when a checkpoint can be saved."""

import multiprocessing
import os
import signal
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from torch.utils.data import DataLoader
from transformers import TrainingArguments

from ...distributed.collectives import all_reduce_max
from ...errors import Terminated

_NOTICES = {
    signal.SIGINT: b"\nSaving a checkpoint after this step. Press Ctrl-C again to stop at once.\n",
    signal.SIGTERM: b"\nReceived SIGTERM. Saving a checkpoint after this step.\n",
}


def stop_now(number: int, *_: object) -> NoReturn:
    """Raise the exception for this signal. As a handler, it is one that `StopSignals` may replace."""
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated


class StopSignals:
    """Puts off the signals that would end a process, until all processes can stop at the same step.

    Attributes:
        numbers: The signals that are put off. Ctrl-C is not among them by default, so that a notebook stops at once.
    """

    def __init__(self, args: TrainingArguments) -> None:
        self.args, self.numbers = args, [signal.SIGTERM]
        self._is_deferring, self._received = False, 0

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Note signals instead of ending. One that is left at the end of the block is raised there, in all processes.

        A handler of the script's own stays in place, unless `enable_jit_checkpoint` asks for ours.
        """
        self._is_deferring, self._received = True, 0
        with ExitStack() as stack:
            stack.callback(setattr, self, "_is_deferring", False)
            for number in self.numbers if threading.current_thread() is threading.main_thread() else ():
                previous = signal.getsignal(number)
                is_asked_for = number == signal.SIGTERM and self.args.enable_jit_checkpoint and previous is not None
                if is_asked_for or previous in (signal.SIG_DFL, signal.default_int_handler, stop_now):
                    stack.callback(signal.signal, number, previous)
                    signal.signal(number, partial(self._note, os.getpid(), stack))
            yield
            self.agreed()
        if self._received:
            stop_now(self._received)

    def agreed(self) -> int:
        """The signal that any process has received, or 0. Every process must call it."""
        if self._is_deferring and self.args.world_size > 1:
            number = all_reduce_max(self._received, self.args.device)
            self._received = self._received or number
            return number
        return self._received if self._is_deferring else 0

    def shield_workers(self, loader: DataLoader) -> DataLoader:
        """Schedulers and launchers signal a loader's workers too, and the death of one would fail the step."""
        inner: Any = getattr(loader, "base_dataloader", loader)
        is_shielded = getattr(getattr(inner, "worker_init_fn", None), "func", None) is _start_worker
        if self._is_deferring and getattr(inner, "num_workers", 0) > 0 and not is_shielded:
            inner.worker_init_fn = partial(_start_worker, inner.worker_init_fn)
        return loader

    def _note(self, process: int, until_stopped: ExitStack, number: int, _: object) -> None:
        if os.getpid() != process:  # A forked child, such as a reward function's pool, must still obey `terminate`.
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
        elif not self._received:
            self._received = number
            with suppress(OSError):  # Unbuffered, since the signal may have come in the middle of a print.
                os.write(2, _NOTICES[signal.Signals(number)])
            for descriptor in (1, 2):
                with suppress(OSError):
                    until_stopped.enter_context(_silenced_if_a_pipe(descriptor))
        elif number == signal.SIGINT:  # SIGTERM often comes twice: from the scheduler, and from the launcher.
            raise KeyboardInterrupt


def _start_worker(initialize: Callable[[int], None] | None, worker_id: int) -> None:
    """Have a loader's worker obey SIGTERM from its parent alone, which ends it that way when it exits."""

    def wait_for_parent(parent: int | None) -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo") and (parent := multiprocessing.parent_process()) is not None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=wait_for_parent, args=[parent.pid], daemon=True).start()
    if initialize is not None:
        initialize(worker_id)


@contextmanager
def _silenced_if_a_pipe(descriptor: int) -> Iterator[None]:
    """The same signal ends a reader such as `tee`, and the next log line would then end the run before it saves."""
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
