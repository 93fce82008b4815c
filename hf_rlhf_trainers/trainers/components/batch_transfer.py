"""From a loader to the device, such that the host keeps its copy of each batch."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from itertools import islice
from typing import TypeVar

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import recursively_apply, send_to_device

from ...forward.hooks import overriding
from ...host import fetch, to_device

Batch = TypeVar("Batch")


def on_device(batch: Batch, device: torch.device) -> Batch:
    """The batch on the device. What was there already costs one wait."""
    batch = send_to_device(recursively_apply(to_device, batch, device), device)
    fetch(batch.values() if isinstance(batch, Mapping) else ())
    return batch


def take_batches(batches: Iterator[Batch], count: int, accelerator: Accelerator, device: torch.device) -> list[Batch]:
    """Up to that many `batches`, on the device. accelerate's loader would move them itself, and drop the originals."""
    loader = accelerator.gradient_state.active_dataloader
    with overriding(loader, device=None) if isinstance(loader, DataLoaderShard) else nullcontext():
        return [on_device(batch, device) for batch in islice(batches, count)]
