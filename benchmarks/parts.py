"""Run functions in other processes, so that one that fails, crashes or hangs costs no more than its own time."""

import faulthandler
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar
from unittest import SkipTest

Part = Callable[[], Any]
Name = TypeVar("Name", bound=Hashable)


class Outcome(NamedTuple):
    """What became of a part: its `value` if it passed, and otherwise the `reason` in one line."""

    status: str
    reason: str = ""
    value: Any = None

    @property
    def is_failure(self) -> bool:
        """Whether the part should have passed, and did not."""
        return self.status not in ("passed", "skipped")


def run_parts(parts: Mapping[Name, Part], processes: int, seconds_each: float, deadline: float) -> dict[Name, Outcome]:
    """Run the parts in order, `processes` at a time, and stop at `deadline` by `time.time`. No process is left."""
    workers, idle = [_Worker() for _ in range(processes)], SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(name: Name) -> Outcome:
        if (start := time.time()) >= deadline:
            return Outcome("not run", "no time was left")
        worker = idle.get()
        outcome = worker.run(parts[name], min(seconds_each, deadline - start))
        idle.put(worker)
        if outcome.is_failure:
            print(f"{name}: {outcome.status}: {outcome.reason}", file=sys.stderr, flush=True)
        return outcome

    with ThreadPoolExecutor(processes) as threads:
        outcomes = dict(zip(parts, threads.map(run, parts), strict=True))
        list(threads.map(_Worker.stop, workers))
    return outcomes


class _Worker:
    """A process that serves many parts, since importing torch and starting CUDA take longer than most of them."""

    def __init__(self) -> None:
        self._process: multiprocessing.Process | None = None

    def run(self, part: Part, seconds: float) -> Outcome:
        if self._process is None:
            self._connection, theirs = multiprocessing.Pipe()
            # Not a fork, which cannot use CUDA once any import has started it.
            self._process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()  # Or its death would not close the pipe.
        try:
            self._connection.send(part)
            is_ready = self._connection.poll(seconds)
            outcome = self._connection.recv() if is_ready else Outcome("out of time", f"stopped after {seconds:.0f} s")
        except (EOFError, OSError):
            return Outcome("crashed", f"exit code {self.stop()}")
        if outcome.status not in ("passed", "skipped", "failed"):  # CUDA does not recover from some errors.
            self.stop()
        return outcome

    def stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        process.kill()
        process.join(5)  # Time to free its memory, but a process can be stuck in the driver for good.
        return process.exitcode


def _serve(connection: Connection) -> None:
    faulthandler.enable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Standard output is for the caller's report.
    while True:
        connection.send(_attempt(connection.recv()))


def _attempt(part: Part) -> Outcome:
    try:
        return Outcome("passed", value=part())
    except SkipTest as skip:
        return Outcome("skipped", str(skip))
    except Exception as error:
        traceback.print_exc()
        is_memory = isinstance(error, MemoryError) or "out of memory" in str(error) or "OutOfMemory" in repr(error)
        status = "failed" if isinstance(error, AssertionError) else "out of memory" if is_memory else "error"
        message = str(error) or traceback.extract_tb(error.__traceback__)[-1].line
        return Outcome(status, " ".join(f"{type(error).__name__}: {message}".split())[:300])
