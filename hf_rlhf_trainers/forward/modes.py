"""Training and evaluation mode for a while, without a walk over the model."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
from torch import nn
from transformers import GradientCheckpointingLayer

from ..module_tree import namespaces, once_per_tree, own_attributes, submodules_where
from .hooks import overriding, patch_method


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Switch dropout off, and afterwards leave every module's mode as it was."""
    attributes = namespaces(model)  # A module's own `__setattr__` is ten times as slow.
    modes = [each["training"] for each in attributes]
    try:
        for each in attributes:
            each["training"] = False
        yield
    finally:
        for each, mode in zip(attributes, modes, strict=True):
            each["training"] = mode


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run without dropout or gradients, and leave every module's mode and the random state as they were."""
    with in_eval_mode(model), torch.no_grad(), torch.random.fork_rng(devices=[]):
        yield


def sparing_train(model: nn.Module) -> AbstractContextManager[None]:
    """Have `model.train()`, which `Trainer` calls for every batch, do nothing if the modes are as it last left them."""
    return patch_method(model, "train", partial(_train, model))


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Have `model` compute as it does in evaluation, even if its `train` is called, and still checkpoint its layers.

    Setting every `nn.Dropout` to 0 would miss functional dropout, router jitter and int8's other kernel.
    """
    _train(model)
    layers = [each for each in submodules_where(model, is_layer) if each.training]
    with in_eval_mode(model), patch_method(model, "train", lambda _mode=True: model), ExitStack() as stack:
        model.training = True
        for layer in layers:
            layer.training = True  # Its children's mode stays, but OPT's and BART's layers drop by themselves.
            if rates := [name for name, rate in vars(layer).items() if "drop" in name and isinstance(rate, float)]:
                stack.enter_context(overriding(layer, **dict.fromkeys(rates, 0.0)))
        yield


def is_layer(module: nn.Module) -> bool:
    """Whether it is one of a transformer's repeated layers."""
    return isinstance(module, GradientCheckpointingLayer)


def _train(model: nn.Module, mode: bool = True) -> nn.Module:
    left = _modes_in_training(model)
    if not mode or left != list(own_attributes(model, "training")):
        type(model).train(model, mode)
        left[:] = own_attributes(model, "training") if mode else left
    return model


@once_per_tree
def _modes_in_training(_model: nn.Module) -> list[bool]:
    return []
