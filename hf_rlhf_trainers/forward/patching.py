"""All that is changed in a model for one packed pass. Each change is undone when the pass ends."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu
from transformers import PreTrainedConfig
from transformers.activations import NewGELUActivation
from transformers.utils import ModelOutput

from ..packing.packed_batch import PackedBatch
from .attention import IMPLEMENTATION, register_attention
from .hooks import patch_forward


class HeadPatch(NamedTuple):
    """What takes the place of a model's head.

    Attributes:
        module: The head.
        forward: Gets the head's input [1, N, width]. It runs inside the head's call, where a sharded weight is whole.
        read: Makes the pass's result from what `forward` returned and from the model's output.
    """

    module: nn.Module
    forward: Callable[[Tensor], Tensor]
    read: Callable[[Tensor, ModelOutput], dict[str, Tensor]]


@contextmanager
def patch_pass(model: nn.Module, tokens: PackedBatch, head: HeadPatch | None = None) -> Iterator[None]:
    """Patch the layers, a ring's random state and, with a `head`, the head and the model's output."""
    with ExitStack() as stack:
        stack.enter_context(_patch_layers(model))
        stack.enter_context(tokens.drawing())
        if head is not None:
            results: list[Tensor] = []

            def keep_result(_head: nn.Module, _inputs: object, result: Tensor) -> Tensor:
                results.append(result)
                return result.new_zeros(1, tokens.input_ids.shape[1], 1)  # For the rest of the model's forward.

            def replace_output(_model: nn.Module, _inputs: object, output: ModelOutput) -> dict[str, Tensor]:
                return head.read(results.pop(), output)

            stack.enter_context(patch_forward(head.module, head.forward))
            stack.enter_context(head.module.register_forward_hook(keep_result))
            # The result leaves as the model's own output, because that is where DDP, ZeRO and FSDP hook backward.
            stack.enter_context(model.register_forward_hook(replace_output, prepend=True))
        yield


def patch_backward(model: nn.Module, outputs: Iterable[Tensor]) -> None:
    """Patch the layers again during any backward pass through `outputs`, which may replay checkpointed ones."""

    def patch(_gradient: Tensor) -> None:
        stack = ExitStack()
        stack.enter_context(_patch_layers(model))
        # If backward fails, autograd drops this callback, and finalising the generator undoes the patches.
        torch.autograd.Variable._execution_engine.queue_callback(stack.close)

    if differentiable := [output for output in outputs if output.requires_grad]:
        torch.autograd.graph.register_multi_grad_hook(differentiable, patch, mode="any")


@contextmanager
def _patch_layers(model: nn.Module) -> Iterator[None]:
    register_attention()
    with ExitStack() as stack:
        for module in model.modules():
            # `set_attn_implementation` would validate, log and perhaps fetch kernels on every step.
            config = vars(module).get("config")
            if isinstance(config, PreTrainedConfig) and config._attn_implementation_internal != IMPLEMENTATION:
                stack.callback(setattr, config, "_attn_implementation_internal", config._attn_implementation_internal)
                config._attn_implementation_internal = IMPLEMENTATION
            # GPT-2's GELU in one step instead of eight, which keeps one tensor for backward instead of four.
            if type(module) is NewGELUActivation and "forward" not in vars(module):
                stack.enter_context(patch_forward(module, partial(gelu, approximate="tanh")))
        yield
