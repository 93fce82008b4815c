"""Watching and changing one pass through a model's own `forward`."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..introspection import text_config, unwrap_peft
from ..module_tree import own_attributes, submodules_where

_LOCKS: WeakKeyDictionary[nn.Module, AbstractContextManager[bool]] = WeakKeyDictionary()
_KNOWN_HOOKS = {__name__.partition(".")[0], "accelerate", "deepspeed", "peft", "torch", "transformers"}


def has_foreign_hooks(model: nn.Module) -> bool:
    """Whether a script watches some module's passes, for all we know at every token."""
    tables = _held(model, "_forward_pre_hooks", "_forward_hooks")
    functions = (getattr(hook, "func", hook) for table in tables for hook in table.values())
    return any(str(getattr(each, "__module__", "")).partition(".")[0] not in _KNOWN_HOOKS for each in functions)


def has_compiled_modules(model: nn.Module) -> bool:
    """Whether a script has compiled some module, which every new patch would compile again."""
    return any(hasattr(call, "_torchdynamo_orig_callable") for call in _held(model, "_compiled_call_impl", "forward"))


def running_as(module: nn.Module) -> nn.Module:
    """The module itself, or the reference's frozen layer that now runs in its place."""
    return stand_in if isinstance(stand_in := vars(module).get("forward"), nn.Module) else module


def exclusively(model: nn.Module) -> AbstractContextManager[bool]:
    """A lock for the model's backbone. A pass puts hooks and settings into it, which another thread would meet."""
    return _LOCKS.setdefault(unwrap_peft(model).base_model, threading.RLock())


@contextmanager
def overriding(target: object, **values: object) -> Iterator[None]:
    """Give attributes of `target` these `values` for a while."""
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, target, name, getattr(target, name))
            setattr(target, name, value)
        yield


def patch_forward(module: nn.Module, forward: Callable[..., object]) -> AbstractContextManager[None]:
    """Call `forward` in place of the module's own. Its hooks still run."""
    return patch_method(module, "forward", forward)


@contextmanager
def patch_method(module: object, name: str, method: Callable[..., object]) -> Iterator[None]:
    """Give this one module another method of that `name` for a while."""
    replaced = vars(module).get(name)  # accelerate puts a `forward` there for a device map.
    vars(module)[name] = method
    try:
        yield
    finally:
        del vars(module)[name]
        if replaced is not None:
            vars(module)[name] = replaced


@contextmanager
def restoring_layers(model: nn.Module) -> Iterator[Callable[[], bool]]:
    """Put back each module's children and its copies of the config's settings. Yields whether any child was swapped.

    Some models adapt to an input for good: BigBird its attention to a short one, NLLB-MoE its experts' capacity.
    """
    names = vars(config) if (config := text_config(model)) is not None else {}
    saved = [
        (module, dict(module._modules), {name: each for name, each in vars(module).items() if name in names})
        for module in model.modules()
    ]
    try:
        yield lambda: any(module._modules != children for module, children, _ in saved)
    finally:
        for module, children, settings in saved:
            module._modules.update(children)
            vars(module).update(settings)


@contextmanager
def recording(modules: list[nn.Module]) -> Iterator[dict[nn.Module, Any]]:
    """Collect the latest output of each of `modules`, in the order in which they finish."""
    outputs: dict[nn.Module, Any] = {}

    def record(module: nn.Module, _inputs: object, output: object) -> None:
        if module in modules:  # `DataParallel`'s replicas share their hooks.
            outputs[module] = output

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(record))
        yield outputs


@contextmanager
def last_hidden_state(model: nn.Module) -> Iterator[Callable[[], Tensor]]:
    """Yield a function that gives the decoder's final states [rows, length, width] in the model's latest pass."""
    latest: dict[int, Tensor] = {}  # By thread, since `DataParallel`'s replicas share their hooks.

    def record(_module: nn.Module, _inputs: object, output: Sequence[Tensor]) -> None:
        latest[threading.get_ident()] = output[0]  # The decoder, or what wraps it, is the last to finish.

    def read() -> Tensor:
        if threading.get_ident() not in latest:
            raise ValueError(
                f"{type(model).__name__} does not call a transformers model in its forward, so its hidden states "
                "cannot be read."
            )
        return latest[threading.get_ident()]

    with ExitStack() as stack:
        for module in submodules_where(model, _is_backbone):
            stack.enter_context(module.register_forward_hook(record))
        yield read


def _held(model: nn.Module, *names: str) -> list[Any]:
    return [each for name in names for each in filter(None, own_attributes(model, name))]


def _is_backbone(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and not module.can_generate()  # Llama 4 holds a whole language model.
