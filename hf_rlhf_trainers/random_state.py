"""Keeping the global random generators as they are around code that draws from them or seeds them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def keeping_random_state(with_accelerator: bool = True) -> Iterator[None]:
    """Restore the generators of Python, NumPy and torch, so that a run goes on as if nothing had been drawn."""
    python, numpy = random.getstate(), np.random.get_state()
    has_device = with_accelerator and torch.accelerator.is_available()
    try:
        with torch.random.fork_rng([torch.accelerator.current_device_index()] if has_device else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
