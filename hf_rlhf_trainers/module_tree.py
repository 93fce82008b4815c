"""Facts about a model's modules, found once and not for every batch.

A walk over the thousands of modules of a large model with an adapter takes milliseconds, in which the GPU is idle.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import wraps
from itertools import repeat
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import nn

_ATTRIBUTE = "_hf_rlhf_module_tree"

Key = ParamSpec("Key")
Fact = TypeVar("Fact")


class _Tree:
    """It lives in its model, and so goes when that does."""

    def __init__(self, model: nn.Module) -> None:
        self.facts: dict[Hashable, Any] = {}
        self._children = [module._modules for module in model.modules()]
        self._children_then = [dict(each) for each in self._children]

    def describes(self, model: nn.Module) -> bool:
        return self._children[0] is model._modules and self._children == self._children_then

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # A copy or a pickle of the model gets nothing of ours.


def once_per_tree(find: Callable[Concatenate[nn.Module, Key], Fact]) -> Callable[Concatenate[nn.Module, Key], Fact]:
    """Keep what `find(model, *key)` returns until a module is added, removed or replaced anywhere in the model.

    The result must not hold the model itself, which would then wait for the garbage collector, nor its parameters,
    which FSDP replaces.
    """

    @wraps(find)
    def known(model: nn.Module, /, *key: Key.args, **_: Key.kwargs) -> Fact:
        tree = vars(model).get(_ATTRIBUTE)
        if tree is None or not tree.describes(model):
            tree = vars(model)[_ATTRIBUTE] = _Tree(model)
        if (find, key) not in tree.facts:
            tree.facts[find, key] = find(model, *key, **_)
        return tree.facts[find, key]

    return known


def forget_tree(model: nn.Module) -> None:
    """Drop all that is known of the model, and with it any module that it no longer has."""
    for module in model.modules():
        vars(module).pop(_ATTRIBUTE, None)


@once_per_tree
def named_submodules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules below `model`, by name. Do not change the result."""
    return {name: module for name, module in model.named_modules() if name}


def all_modules(model: nn.Module) -> list[nn.Module]:
    """`model.modules()`."""
    return [model, *named_submodules(model).values()]


def own_attributes(model: nn.Module, name: str) -> Iterator[Any]:
    """What each of `all_modules` itself now holds under `name`, or None. It runs no Python for each module."""
    return map(dict.get, namespaces(model), repeat(name))


def namespaces(model: nn.Module) -> list[dict[str, Any]]:
    """The `vars` of `all_modules`."""
    return [vars(model), *_namespaces_below(model)]


@once_per_tree
def _namespaces_below(model: nn.Module) -> list[dict[str, Any]]:
    return list(map(vars, named_submodules(model).values()))


@once_per_tree
def submodules_where(model: nn.Module, holds: Callable[[nn.Module], bool]) -> list[nn.Module]:
    """The modules below `model` of which something `holds`. That must be a plain function, of what never changes."""
    return list(filter(holds, named_submodules(model).values()))
