"""Activations that transformers spells out step by step, and torch has one kernel for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import nn
from torch.nn.functional import gelu
from transformers.activations import NewGELUActivation


@contextmanager
def fused_activations(model: nn.Module) -> Iterator[None]:
    """Compute GPT-2's GELU in one pass instead of eight, and keep one tensor for backward instead of four."""
    with ExitStack() as stack:
        for module in model.modules():
            if type(module) is NewGELUActivation and "forward" not in vars(module):
                vars(module)["forward"] = partial(gelu, approximate="tanh")
                stack.callback(vars(module).pop, "forward")
        yield
