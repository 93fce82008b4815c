"""The end of a packed pass, computed only at the tokens whose results are read.

A token reaches others through its keys and values, or through a mixer. After the last of those, a prompt's token or
any but the last of a scored row has no effect. That is most of one layer, or half of a model like Gemma 4 E2B, whose
upper layers reuse the keys of lower ones.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..introspection import has_matrices, text_config
from ..module_tree import named_submodules, submodules_where
from ..packing.packed_batch import PackedBatch
from ..packing.token_index import TokenIndex
from .attention import AttentionBackend
from .hooks import patch_forward, running_as
from .isolation import is_states
from .modes import is_layer
from .patching import Forward, Wrapper


@dataclass
class Prunable:
    """The names of the modules that run only after the last keys and values are made.

    Attributes:
        attention: Those that call attention. They still need the keys of all tokens.
        tokenwise: The outermost that map [1, N, ...] states to others, such as a feed-forward block.
        depth: How many layers the model and its config had. With others on top, these would not be the last.
    """

    attention: set[str] = field(default_factory=set)
    tokenwise: set[str] = field(default_factory=set)
    depth: tuple[int, int] | None = None

    def wrappers(self, model: nn.Module, packed: PackedBatch, read: Tensor) -> dict[nn.Module, Wrapper]:
        """What computes each row only from its first token among the packed indices `read`, which are on the host."""
        if self.depth != _depth(model) or (pruned := packed.pruned(read)).queries is None:
            return {}
        by_name = dict.fromkeys(self.attention, partial(_with_fewer_queries, pruned, pruned.queries))
        by_name |= dict.fromkeys(self.tokenwise, partial(_on_fewer_tokens, pruned.queries))
        return {
            module: wrapper
            for name, wrapper in by_name.items()
            if (module := _module_in_effect(model, name)) is not None
        }


@contextmanager
def finding_prunable(
    model: nn.Module, tokens: int, mixers: Collection[str], attention: AttentionBackend
) -> Iterator[tuple[Prunable, AttentionBackend]]:
    """Watch one packed pass over that many `tokens`, which are known to meet only in attention and in `mixers`.

    Yields:
        What will be the result, and the attention to run the pass with.
    """
    found, needs_all, running, seen = Prunable(depth=_depth(model)), set[str](), list[str](), list[Tensor]()

    def discard_found() -> None:
        needs_all.update(found.attention, found.tokenwise)
        found.attention.clear()
        found.tokenwise.clear()

    def watch(name: str, module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        running.append(name)
        output = forward(*args, **kwargs)
        running.pop()
        maps_states = len(args) == 1 and not kwargs and all(is_states(each, tokens) for each in (*args, output))
        if type(module).__name__ in mixers:
            discard_found()
            needs_all.update(running)
        elif maps_states and has_matrices(module):
            found.tokenwise.add(name)
        return output

    def attend(query: Tensor, key: Tensor, value: Tensor, *layout: object) -> Tensor:
        # By identity, since the keys of two new layers can be equal without being the same.
        sources = [each if each._base is None else each._base for each in (key, value)]
        if not {*map(id, sources)} <= {*map(id, seen)}:
            seen.extend(sources)
            discard_found()
        found.attention.update(running[-1:])
        return attention(query, key, value, *layout)

    in_layers = {part for layer in submodules_where(model, is_layer) for part in layer.modules()}
    with ExitStack() as stack:
        for name, module in named_submodules(model).items():
            if module in in_layers or type(module).__name__ in mixers:
                stack.enter_context(patch_forward(module, partial(watch, name, module, module.forward)))
        yield found, attend
    found.attention -= needs_all  # A layer may run more than once.
    found.tokenwise -= needs_all
    found.tokenwise -= {name for name in found.tokenwise for outer in found.tokenwise if name.startswith(f"{outer}.")}


def _module_in_effect(parent: nn.Module, name: str) -> nn.Module | None:
    first, _, rest = name.partition(".")
    child = running_as(parent)._modules.get(first)
    return _module_in_effect(child, rest) if rest and child is not None else child


def _depth(model: nn.Module) -> tuple[int, int]:
    return len(submodules_where(model, is_layer)), getattr(text_config(model), "num_hidden_layers", 0)


def _on_fewer_tokens(index: TokenIndex, forward: Forward, states: Tensor, /) -> Tensor:
    output = forward(index.gather(states))
    return output.index_select(1, index.tokens[0].to(output.device))  # `expand` gives a view, of which FSDP warns.


def _with_fewer_queries(pruned: PackedBatch, index: TokenIndex, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    def attend(query: Tensor, key: Tensor, value: Tensor, _packed: PackedBatch, settings: object) -> Tensor:
        return index.expand(attention(query, key, value, pruned, settings), dims=1)

    attention = kwargs["packed_attention"]
    return forward(*args, **kwargs | {"packed_attention": attend})
