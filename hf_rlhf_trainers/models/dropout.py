"""Training without dropout."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from transformers import GradientCheckpointingLayer

from ..forward.hooks import in_eval_mode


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
