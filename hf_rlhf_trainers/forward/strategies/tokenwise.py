"""Modules that treat each token alone: finding them, and running them on distinct tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...introspection import has_matrices
from ...module_tree import named_submodules
from ...packing.token_index import TokenIndex
from ..hooks import patch_forward
from ..patching import Forward, Wrapper
from ..tracing import TokenTracer

Arguments = dict[int | str, Any]
"""A call's arguments, by position or by keyword."""
Agree = Callable[[Tensor, Tensor], bool]
"""Whether a result equals the expected one but for rounding."""


class Signature(NamedTuple):
    """How a token-wise module takes and gives its tokens.

    Attributes:
        stream: Which of a pass's `TokenIndex`es they are. An encoder-decoder has several.
        inputs: For each tensor among its arguments, how many leading dimensions hold the tokens.
        outputs: The same for each part of its result, with 0 for None.
    """

    stream: int
    inputs: Mapping[int | str, int]
    outputs: tuple[int, ...]


def tokenwise_wrappers(
    root: nn.Module, signatures: Mapping[str, Signature], indexes: Sequence[TokenIndex]
) -> dict[nn.Module, Wrapper]:
    """Wrappers that run the modules of these names under `root` on distinct tokens."""
    modules = named_submodules(root)
    found = ((modules[name], signature) for name, signature in signatures.items() if name in modules)
    saving = ((module, signature) for module, signature in found if indexes[signature.stream].saves)
    return {module: partial(_on_distinct_tokens, indexes[each.stream], each) for module, each in saving}


@contextmanager
def finding_tokenwise(root: nn.Module, indexes: Sequence[TokenIndex], agree: Agree) -> Iterator[dict[str, Any]]:
    """Try the modules under `root` in the passes inside, and yield the outermost that are token-wise, by name.

    No token of the `indexes` may be shared, but for those of equal rows. A module that fails has None.
    """
    found: dict[str, Signature | None] = {}

    def attempt(name: str, module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        signature, output = _try(indexes, agree, forward, _arguments(args, kwargs))
        found[name] = signature if found.get(name, signature) == signature else None
        if found[name] is not None:
            return output
        with attempting(f"{name}.", module):
            return forward(*args, **kwargs)

    @contextmanager
    def attempting(prefix: str, parent: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for name, child in parent.named_children():
                if isinstance(child, nn.ModuleList | nn.ModuleDict) or hasattr(child, "base_model_prefix"):
                    stack.enter_context(attempting(f"{prefix}{name}.", child))  # It may never be called itself.
                elif has_matrices(child):
                    stack.enter_context(patch_forward(child, partial(attempt, prefix + name, child, child.forward)))
            yield

    with attempting("", root):
        yield found
    for name in [name for name, signature in found.items() if signature is None]:
        del found[name]


def _try(
    indexes: Sequence[TokenIndex], agree: Agree, forward: Forward, given: Arguments
) -> tuple[Signature | None, object]:
    """If the module is token-wise, how it takes its tokens, and its own output."""
    tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
    others = tree_leaves([value for key, value in given.items() if key not in tensors])
    states = next((key for key, value in tensors.items() if value.is_floating_point()), None)
    fitting = ((stream, _leading_dims(index.padded_shape, tensors)) for stream, index in enumerate(indexes))
    stream, dims = next(((stream, dims) for stream, dims in fitting if all(dims.values())), (0, {}))
    if states is None or not dims or not all(isinstance(each, str | int | float | None) for each in others):
        return None, None

    index, findings = indexes[stream], []
    distinct = given | {key: index.gather(value, dims[key]) for key, value in tensors.items()}
    # However weak a leak between tokens is, and in any precision, it carries a NaN along.
    poisoned = torch.arange(len(index.places), device=distinct[states].device) == len(index.places) // 2
    distinct[states].flatten(0, dims[states] - 1)[poisoned] = torch.nan
    tracer = TokenTracer(len(index.places), lambda _owner, finding: findings.append(finding))
    try:
        with tracer, tracer.owned_by(forward):
            parts = dict(enumerate(_parts(_call(forward, distinct))))
    except torch.OutOfMemoryError:
        raise
    except Exception:  # A module that needs whole rows can fail in any way.
        return None, None
    output_dims = _leading_dims(index.distinct_shape, parts)
    if findings or not all(output_dims[at] or part is None for at, part in parts.items()):
        return None, None

    output = _call(forward, given)
    for part, expected, count in zip(parts.values(), _parts(output), output_dims.values(), strict=True):
        if count and expected.shape[:count] != index.padded_shape(count):
            return None, None
        pair = [each.flatten(0, count - 1) for each in (part, index.gather(expected, count))] if count else []
        if pair and not agree(*(each[~poisoned.to(each.device)] for each in pair)):
            return None, None
    return Signature(stream, dims, tuple(output_dims.values())), output


def _on_distinct_tokens(index: TokenIndex, signature: Signature, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    given = _arguments(args, kwargs)
    shapes = {key: value.shape for key, value in given.items() if isinstance(value, Tensor)}
    if shapes.keys() != signature.inputs.keys() or any(
        shapes[key][:dims] != index.padded_shape(dims) for key, dims in signature.inputs.items()
    ):
        return forward(*args, **kwargs)  # These are other tokens, such as an image's.
    output = _call(forward, given | {key: index.gather(given[key], dims) for key, dims in signature.inputs.items()})
    pairs = zip(_parts(output), signature.outputs, strict=True)
    parts = [index.expand(part, dims) if dims else part for part, dims in pairs]
    return tuple(parts) if type(output) is tuple else parts[0]


def _leading_dims(shape: Callable[[int], tuple[int, ...]], values: Mapping[Any, object]) -> dict[Any, int]:
    """For each of `values`, how many of its dimensions are `shape`'s tokens, or 0."""
    shapes = {key: getattr(value, "shape", ()) for key, value in values.items()}
    return {key: next((dims for dims in (3, 2, 1) if each[:dims] == shape(dims)), 0) for key, each in shapes.items()}


def _arguments(args: Sequence[object], kwargs: Mapping[str, object]) -> Arguments:
    return dict([*enumerate(args), *kwargs.items()])


def _call(forward: Forward, given: Arguments) -> Any:
    positional = [value for key, value in given.items() if isinstance(key, int)]
    return forward(*positional, **{key: value for key, value in given.items() if isinstance(key, str)})


def _parts(output: Any) -> tuple[Any, ...]:
    return output if type(output) is tuple else (output,)
