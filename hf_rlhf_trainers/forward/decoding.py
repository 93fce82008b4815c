"""Linear layers for the few tokens of a decoding step on a CPU.

MKL takes two to four times as long for `states @ weight.T` as for `weight @ states.T` when there are few states.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from ..module_tree import submodules_where
from .hooks import has_compiled_modules, patch_forward

_MOST_TOKENS = 64
_BLOCK_FEATURES = 4096  # A block of the result is transposed while it is still in the cache.


@contextmanager
def weights_first(model: nn.Module) -> Iterator[None]:
    """Have the model's plain fp32 linear layers multiply in the faster order, if MKL runs them."""
    applies = torch.backends.mkl.is_available() and not has_compiled_modules(model)
    with ExitStack() as stack:
        for layer in cast(list[nn.Linear], submodules_where(model, _is_linear) if applies else []):
            is_plain = type(layer.weight) is nn.Parameter and layer.weight.dtype == torch.float32
            if is_plain and layer.weight.is_cpu and "forward" not in vars(layer):
                stack.enter_context(patch_forward(layer, partial(_linear, layer)))
        yield


def _is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear


def _linear(layer: nn.Linear, input: Tensor) -> Tensor:
    if not 1 < input.shape[:-1].numel() <= _MOST_TOKENS or torch.is_autocast_enabled("cpu"):
        return nn.Linear.forward(layer, input)
    columns = input.reshape(-1, input.shape[-1]).T
    output = torch.cat([(block @ columns).T for block in layer.weight.split(_BLOCK_FEATURES)], dim=1)
    return (output if layer.bias is None else output.add_(layer.bias)).view(*input.shape[:-1], -1)
