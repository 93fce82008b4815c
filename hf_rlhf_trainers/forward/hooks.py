"""Watching and changing one pass through a model's own `forward`."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from ..introspection import text_config, unwrap_peft

_LOCKS: WeakKeyDictionary[nn.Module, AbstractContextManager[bool]] = WeakKeyDictionary()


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


@contextmanager
def patch_forward(module: nn.Module, forward: Callable[..., object]) -> Iterator[None]:
    """Call `forward` in place of the module's own. Its hooks still run."""
    replaced = vars(module).get("forward")  # accelerate puts one there for a device map.
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if replaced is not None:
            vars(module)["forward"] = replaced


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
                f"{type(model).__name__} calls no transformers model inside it, so its states cannot be read."
            )
        return latest[threading.get_ident()]

    with ExitStack() as stack:
        for module in model.modules():
            # Llama 4 holds a whole language model, whose output is logits.
            if isinstance(module, PreTrainedModel) and module is not model and not module.can_generate():
                stack.enter_context(module.register_forward_hook(record))
        yield read


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Switch dropout off, and afterwards leave every module's mode as it was."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run without dropout or gradients, and leave every module's mode and the random state as they were."""
    with in_eval_mode(model), torch.no_grad(), torch.random.fork_rng(devices=[]):
        yield


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Have `model` compute as it does in evaluation, even if its `train` is called, and still checkpoint its layers.

    Setting every `nn.Dropout` to 0 would miss functional dropout, router jitter and int8's other kernel.
    """
    model.train()
    layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer) and each.training]
    with in_eval_mode(model), ExitStack() as stack:
        model.training = True
        for layer in layers:
            layer.training = True  # Its children's mode stays, but OPT's and BART's layers drop by themselves.
            for name, rate in vars(layer).items():
                if "drop" in name and isinstance(rate, float):
                    stack.callback(setattr, layer, name, rate)
                    setattr(layer, name, 0.0)
        vars(model)["train"] = lambda _mode=True: model
        stack.callback(vars(model).pop, "train")
        yield
