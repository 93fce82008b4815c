"""`torch.compile` for passes whose number of tokens changes with every batch.

The blocks inside each layer are compiled one by one, with dynamic sizes. All layers then share a few graphs, and no
graph holds a batch's layout, a checkpoint or a distributed backend's hooks on a layer.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn

from ..module_tree import all_modules, named_submodules, once_per_tree, submodules_where
from .modes import is_layer
from .patching import Wrapper


class BlockCompiler:
    """Compiles with these `options` for `torch.compile`, on first use."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._compiled: dict[Callable[..., object], Callable[..., object]] = {}

    def wrappers(
        self, model: nn.Module, mixers: Collection[str], tokenwise: Collection[str]
    ) -> dict[nn.Module, Wrapper]:
        """For the blocks inside which the strategy changes nothing, given the names of what it does change."""
        return dict.fromkeys(_blocks(model, frozenset(mixers), frozenset(tokenwise)), self._run)

    def _run(self, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if not inspect.ismethod(forward):  # Something else stands in for the block.
            return forward(*args, **kwargs)
        if forward not in self._compiled:
            self._compiled[forward] = torch.compile(forward, dynamic=True, **self._options)
        return self._compiled[forward](*args, **kwargs)


def has_layers(model: nn.Module) -> bool:
    """Whether transformers marks the model's layers, so that there are blocks to compile."""
    return bool(submodules_where(model, is_layer))


@once_per_tree
def _blocks(model: nn.Module, mixers: frozenset[str], tokenwise: frozenset[str]) -> list[nn.Module]:
    wrapped = {module for name, module in named_submodules(model).items() if name in tokenwise}

    def is_changed(block: nn.Module) -> bool:
        parts = all_modules(block)
        return any(type(part).__name__ in mixers for part in parts) or not wrapped.isdisjoint(parts[1:])

    def blocks_of(parent: nn.Module) -> list[nn.Module]:
        nested = (blocks_of(each) if isinstance(each, nn.ModuleList) else [each] for each in parent.children())
        return [block for blocks in nested for block in blocks]

    blocks = (block for layer in submodules_where(model, is_layer) for block in blocks_of(layer))
    return [block for block in blocks if next(block.parameters(), None) is not None and not is_changed(block)]
