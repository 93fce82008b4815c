"""Keeping processes in step whose batches ask for different amounts of work.

A pass through a sharded model is a collective call. A process that makes one fewer than the others hangs them all.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from ..host import to_device
from .sharding import has_shards

_Value = TypeVar("_Value")


def all_reduce_max(count: int, device: torch.device) -> int:
    """The largest `count` of any process."""
    largest = to_device(torch.tensor(int(count)), device)
    torch.distributed.all_reduce(largest, torch.distributed.ReduceOp.MAX)
    return int(largest)


def everywhere(holds: bool | Tensor, model: nn.Module, device: torch.device) -> bool:
    """Whether a finding about `model` `holds`; for a sharded model, whether it does in every process."""
    return not all_reduce_max(not holds, device) if has_shards(model) else bool(holds)


def all_gather_objects(value: _Value) -> list[_Value]:
    """Each process's `value`, in the order of their ranks."""
    values = [value] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def on_main_process(action: Callable[[], _Value], processes: int) -> _Value:
    """Do `action` in the main process alone. All `processes` return its result, or raise its error."""
    if processes == 1:
        return action()
    value, error = None, None
    if torch.distributed.get_rank() == 0:
        try:
            value = action()
        except Exception as caught:
            error = caught
    value, sent = all_gather_objects((value, error))[0]
    if sent is not None:
        raise error or sent
    return cast(_Value, value)


@contextmanager
def equal_passes(module: nn.Module, idle_pass: Callable[[], object], device: torch.device) -> Iterator[None]:
    """Let each process call `module` as often as it likes. Those that finish early make an `idle_pass` each time."""

    def announce(*_: object) -> None:
        all_reduce_max(1, device)

    with module.register_forward_pre_hook(announce, prepend=True):
        yield
    while all_reduce_max(0, device):
        idle_pass()
