"""Calling users' functions, plain or async: side by side, and under a time limit.

All threads here are daemons, so a function that hangs cannot keep the process from ending.
"""

import asyncio
import inspect
import weakref
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, wait
from functools import cached_property, partial
from queue import Empty, SimpleQueue
from threading import Lock, Thread
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")


class HungError(TimeoutError):
    """A function has not returned in time."""


class Caller:
    """Waits for what a function gives. Coroutines all run on one event loop, to which a client in them may be tied."""

    def __init__(self) -> None:
        self._lock = Lock()

    def __call__(self, function: Callable[[], object], timeout: float | None = None) -> Any:
        """Without a `timeout`, a plain function runs in the caller's thread."""
        if timeout is None:
            return self._awaited(function(), None)
        # The loop cancels a coroutine only once it has been given up here.
        future = in_background(lambda: self._awaited(function(), timeout + 1))
        if not wait([future], timeout).done:
            raise HungError(f"no result after {timeout:g} seconds")
        return future.result()

    def _awaited(self, result: object, timeout: float | None) -> object:
        if not inspect.isawaitable(result):
            return result
        with self._lock:
            loop = self._loop
        return asyncio.run_coroutine_threadsafe(_within(result, timeout), loop).result()

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        in_background(loop.run_forever)
        weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)
        return loop


def is_async(function: object) -> bool:
    """Whether calling it is known to give a coroutine."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def in_background(function: Callable[[], Item]) -> "Future[Item]":
    """Start `function` in a thread of its own, which has this thread's GPU."""
    future: Future[Item] = Future()
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def run() -> None:
        try:
            if device is not None:
                torch.cuda.set_device(device)
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def map_concurrently(function: Callable[[Item], None], items: Sequence[Item], workers: int) -> None:
    """Call `function` for each item, that many at a time. One worker is the caller's own thread."""
    waiting: SimpleQueue[Item] = SimpleQueue()
    for item in items:
        waiting.put(item)
    work = partial(_work_off, waiting, function)
    for future in [in_background(work) for _ in range(min(workers, len(items)))] if workers > 1 else ():
        future.result()
    work()


def _work_off(waiting: SimpleQueue[Item], function: Callable[[Item], None]) -> None:
    while True:
        try:
            item = waiting.get_nowait()
        except Empty:
            return
        function(item)


async def _within(result: Awaitable[object], timeout: float | None) -> object:
    try:
        async with asyncio.timeout(timeout):
            return await result
    except SystemExit as error:  # It would end the loop, and every later call would wait for ever.
        raise RuntimeError(f"it called exit({error.code!r})") from None
