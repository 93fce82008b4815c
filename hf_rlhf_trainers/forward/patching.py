"""All that is changed in a model to run it on a strategy. Each change is undone when the pass ends.

| What | Becomes | For |
| --- | --- | --- |
| The configs' attention implementation | Ours | Packed tokens |
| GPT-2's GELU | One fused kernel | Packed tokens |
| The `forward` of some modules | A strategy's wrapper around it | Mixers, token-wise modules, an encoder |
| The `forward` of the last layers' blocks | The same, on the tokens that are read | Packed tokens |
| The `forward` of each layer's blocks | The same, compiled | `torch_compile` |
| The `forward` of each layer's blocks | The same, but an earlier pass's replay ends all patches | Backward |
| The `forward` of linear layers | The same product, weights first | Decoding on a CPU |
| A mixer's projections | Stand-ins, while it runs | Shared states |
| The head's `forward`, and the model's output | A readout's | Logits only at labels |
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu
from transformers import PreTrainedConfig
from transformers.activations import NewGELUActivation
from transformers.utils import ModelOutput

from ..introspection import unwrap_peft
from ..module_tree import submodules_where
from .attention import IMPLEMENTATION, register_attention
from .hooks import has_compiled_modules, patch_forward
from .modes import is_layer

Forward = Callable[..., Any]
"""A module's own `forward`, which may take and return anything."""
Wrapper = Callable[..., Any]
"""Is called in a module's place, with the module's own `forward` and then its arguments."""

_IN_BACKWARD: WeakKeyDictionary[nn.Module, ref[ExitStack]] = WeakKeyDictionary()
_FUSED_GELU = partial(gelu, approximate="tanh")  # One object, or `torch.compile` would start again for each pass.


@dataclass(frozen=True)
class LayerPatches:
    """What a pass changes below the head of a `model`. It `packs` if attention is to be ours.

    The wrappers of `compiled` lie inside those of the strategy.
    """

    model: nn.Module
    wrappers: Mapping[nn.Module, Wrapper] = field(default_factory=dict)
    packs: bool = False
    compiled: Mapping[nn.Module, Wrapper] = field(default_factory=dict)

    def call(self, forward: Forward, /, **inputs: object) -> Any:
        """Make a pass under these patches, and have them again in its backward pass, which may replay layers."""
        first_node = torch.autograd._get_sequence_nr()
        with self.applied():
            output = forward(**inputs)
        self._apply_in_backward(output.values() if isinstance(output, Mapping) else output, first_node)
        return output

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Patch the layers."""
        with ExitStack() as stack:
            for module in (self.model, *submodules_where(self.model, _changes_for_packing)) if self.packs else ():
                _patch_for_packing(module, stack)
            for module, wrapper in (*self.compiled.items(), *self.wrappers.items()):
                stack.enter_context(patch_forward(module, partial(wrapper, module.forward)))
            yield

    def _apply_in_backward(self, outputs: Iterable[object], first_node: int) -> None:
        def apply(_gradient: Tensor) -> None:
            # Backward finishes a later pass before it starts an earlier one, whose tokens may be others.
            backbone = getattr(inner := unwrap_peft(self.model), "base_model", inner)  # Two models may share it.
            if backbone in _IN_BACKWARD and (later := _IN_BACKWARD[backbone]()) is not None:
                later.close()
            _IN_BACKWARD[backbone] = ref(stack := ExitStack())
            stack.enter_context(self._applied_until(first_node, ref(stack)))
            # If backward fails, autograd drops this callback, and finalising the generator undoes the patches.
            torch.autograd.Variable._execution_engine.queue_callback(stack.close)

        if differentiable := [output for output in outputs if isinstance(output, Tensor) and output.requires_grad]:
            torch.autograd.graph.register_multi_grad_hook(differentiable, apply, mode="any")

    @contextmanager
    def _applied_until(self, first_node: int, patches: ref[ExitStack]) -> Iterator[None]:
        """One generator for all of backward's patches, so that finalising it undoes them in order."""
        with self.applied(), ExitStack() as stack:
            # An earlier pass may also be a script's own call of the model, which has no hook to end these patches.
            for each in self._replayed():
                stack.enter_context(patch_forward(each, partial(_replay, patches, first_node, each, each.forward)))
            yield

    def _replayed(self) -> set[nn.Module]:
        """The modules of which a checkpointed layer calls one before it meets any patch."""
        if has_compiled_modules(self.model):
            return set()
        blocks = (block for layer in submodules_where(self.model, is_layer) for block in layer._modules.values())
        return {*filter(None, blocks), *self.compiled, *self.wrappers}


def _replay(
    patches: Callable[[], Any], first_node: int, module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    """Run a module again, without the `patches` if backward has gone on to a pass from before `first_node`."""
    node = torch._C._current_autograd_node()
    if node is None or node._sequence_nr() >= first_node:
        return forward(*args, **kwargs)
    patches().close()
    return module.forward(*args, **kwargs)


def _changes_for_packing(module: nn.Module) -> bool:
    return "config" in vars(module) or type(module) is NewGELUActivation


def _patch_for_packing(module: nn.Module, stack: ExitStack) -> None:
    # `set_attn_implementation` would validate, log and perhaps fetch kernels on every step.
    config = vars(module).get("config")
    if isinstance(config, PreTrainedConfig) and config._attn_implementation_internal != IMPLEMENTATION:
        register_attention()
        stack.callback(setattr, config, "_attn_implementation_internal", config._attn_implementation_internal)
        config._attn_implementation_internal = IMPLEMENTATION
    # GPT-2's GELU in one step instead of eight, which keeps one tensor for backward instead of four.
    if type(module) is NewGELUActivation and "forward" not in vars(module):
        stack.enter_context(patch_forward(module, _FUSED_GELU))


class HeadPatch(NamedTuple):
    """What takes the place of a model's head.

    Attributes:
        module: The head.
        forward: Gets the head's input. It runs inside the head's call, where a sharded weight is whole.
        read: Makes the pass's result from what `forward` returned and from the model's output.
    """

    module: nn.Module
    forward: Callable[[Tensor], Tensor]
    read: Callable[[Tensor, ModelOutput], dict[str, Tensor]]

    @contextmanager
    def applied(self, model: nn.Module, length: int) -> Iterator[None]:
        """Patch the head and the model's output. The rest of its `forward` gets zeros [1, `length`, 1] for logits."""
        results: list[Tensor] = []

        def keep_result(_head: nn.Module, _inputs: object, result: Tensor) -> Tensor:
            results.append(result)
            return result.new_zeros(1, length, 1)

        def replace_output(_model: nn.Module, _inputs: object, output: ModelOutput) -> dict[str, Tensor]:
            return self.read(results.pop(), output)

        with (
            patch_forward(self.module, self.forward),
            self.module.register_forward_hook(keep_result),
            # The result leaves as the model's own output, because that is where DDP, ZeRO and FSDP hook backward.
            model.register_forward_hook(replace_output, prepend=True),
        ):
            yield


@contextmanager
def patch_children(parent: nn.Module, forwards: Mapping[str, Callable[[Tensor], Tensor]]) -> Iterator[None]:
    """Have `parent` call these in place of its children of those names, whose hooks then do not run."""
    children = {name: parent.get_submodule(name) for name in forwards}
    try:
        parent._modules.update({name: _StandIn(children[name], forward) for name, forward in forwards.items()})
        yield
    finally:
        parent._modules.update(children)


class _StandIn(nn.Module):
    def __init__(self, child: nn.Module, forward: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        vars(self).update(child=child, forward=forward)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.child, name)  # Layers read their projections' dtype and device.
