"""What a class of mixers can do, as a trial of its first layer shows."""

import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...introspection import has_matrices
from ...packing.branches import Call
from ...packing.packed_batch import PackedBatch
from ..attention import NotPackableError
from ..patching import Forward, patch_children
from ..tracing import TokenTracer
from .mixers import Branching, Mixer, mix, on_rows, without_tensors
from .tokenwise import Agree, finding_tokenwise

_CACHE_KEYWORDS = ("cache", "cache_params", "past_key_values")  # transformers has renamed it twice.
_LENGTH = 71  # A prime just past the recurrent kernels' chunk.


class MixerTrials:
    """Wrappers that try each class of layers once, in a pass of the model.

    Attributes:
        found: What the trials showed, by the classes' names.
    """

    def __init__(self, agree: Agree) -> None:
        self._agree = agree
        self.found: dict[str, Mixer] = {}

    def in_packed(self, layer: nn.Module, packed: PackedBatch, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """For a packed pass, in which the layer gets rows."""
        if type(layer).__name__ in self.found:
            return on_rows(packed, forward, args, kwargs)
        with finding_tokenwise(layer, [packed.row_index], self._agree) as tokenwise:
            output = on_rows(packed, forward, args, kwargs)
        self.found[type(layer).__name__] = self._try(layer, forward, args, kwargs)._replace(tokenwise=tokenwise)
        return output

    def in_padded(self, layer: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """For a padded pass."""
        if type(layer).__name__ not in self.found:
            self.found[type(layer).__name__] = self._try(layer, forward, args, kwargs)
        return forward(*args, **kwargs)

    def _try(self, layer: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Mixer:
        try:
            (states,), keywords = args or [kwargs["hidden_states"]], without_tensors(kwargs)
            branching, projected = _find_branching(layer, forward, states[:1], keywords)
            self._check(layer, branching, forward, states[:1], projected, keywords)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A layer that nobody has seen can fail in any way; its rows still work.
            return Mixer({}, reason=str(error) if isinstance(error, NotPackableError) else "it needs whole rows")
        return Mixer({}, branching)

    def _check(
        self,
        layer: nn.Module,
        branching: Branching,
        forward: Forward,
        states: Tensor,
        projected: dict[str, Tensor],
        keywords: dict[str, Any],
    ) -> None:
        """A row in two calls must give the values and the gradients that the layer itself gives it in one."""
        generator, findings = torch.Generator().manual_seed(0), []
        tracer = TokenTracer(_LENGTH, lambda _owner, finding: findings.append(finding), allows_mixing=True)
        with torch.inference_mode(False), torch.enable_grad():
            row = torch.randint(states.shape[1], (2 * _LENGTH,), generator=generator).to(states.device)
            inputs = {name: each.clone().requires_grad_() for name, each in projected.items()}
            calls = [Call(row[None, :_LENGTH]), Call(row[None, _LENGTH:], [(0, 0)])]
            with tracer, tracer.owned_by(layer):
                found, (_, second) = mix(layer, branching, calls, forward, states, inputs, keywords)
            stand_ins = {name: lambda _states, result=result: result[:, row] for name, result in inputs.items()}
            with patch_children(layer, {**stand_ins, branching.output_projection: lambda mixed: mixed}):
                expected = forward(states.clone()[:, row], **keywords)[0]

            # A state that decays quickly counts for little, so the graph itself has to show that each one is used.
            direction, leaves = torch.randn(expected.shape, generator=generator).to(expected), [*inputs.values()]
            carried = [state for state in second.initial if state.requires_grad]
            gradients = torch.autograd.grad(found, [*leaves, *carried], direction, allow_unused=True)
            wanted = torch.autograd.grad(expected, leaves, direction)
        if findings:
            raise NotPackableError(f"it {findings[0]}")
        if not carried or len(carried) < len(second.initial) or any(each is None for each in gradients):
            raise NotPackableError("its state carries no gradient")
        if not all(self._agree(*pair) for pair in [(found, expected), *zip(gradients, wanted, strict=False)]):
            raise NotPackableError("it gives different results when it continues from a saved state")


def cache_keyword(layer: nn.Module) -> str | None:
    """The name under which the layer takes a cache, or None."""
    parameters = inspect.signature(type(layer).forward).parameters
    return next((name for name in _CACHE_KEYWORDS if name in parameters), None)


def _find_branching(
    layer: nn.Module, forward: Forward, states: Tensor, keywords: dict[str, Any]
) -> tuple[Branching, dict[str, Tensor]]:
    """The layer must be a recurrence between projections of its input and one of its output. Also gives the former."""
    if (keyword := cache_keyword(layer)) is None:
        raise NotPackableError("it cannot continue from a saved state")
    seen: dict[str, tuple[Tensor, Tensor]] = {}

    def record(name: str, _child: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        seen[name] = (inputs[0], output)

    with ExitStack() as stack:
        for name, child in layer.named_children():
            if has_matrices(child) and not isinstance(child, nn.Conv1d):
                stack.enter_context(child.register_forward_hook(partial(record, name)))
        output = forward(states, **keywords)
    projected = {name: result for name, (given, result) in seen.items() if given is states}
    last = [name for name, (_, result) in seen.items() if result is output]
    if not projected or len(last) != 1 or len(projected) + 1 != len(seen):
        raise NotPackableError("it is not a plain recurrence between linear layers")
    return Branching(keyword, tuple(projected), last[0]), projected
