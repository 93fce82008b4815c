"""Layers that mix tokens outside attention, such as recurrences and convolutions, run on packed tokens.

Such a *mixer* needs its tokens in rows. Its own projections still run on the distinct tokens. If it can go on from a
state, as it does in generation, a shared prefix goes through its recurrence once too.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import Cache, LinearAttentionLayer

from ...distributed.collectives import all_reduce_max
from ...module_tree import all_modules
from ...packing.branches import Branches, Call, plan_branches
from ...packing.packed_batch import PackedBatch
from ..hooks import running_as
from ..patching import Forward, LayerPatches, Wrapper, patch_children
from ..readouts.base import ModelCall
from .tokenwise import Signature, tokenwise_wrappers

_MOST_STATES = 8


class Branching(NamedTuple):
    """How a mixer goes on from a state: its `keyword` for a cache, and the projections of its input and its output."""

    keyword: str
    input_projections: tuple[str, ...]
    output_projection: str


class Mixer(NamedTuple):
    """What a trial showed of one class of layers.

    Attributes:
        tokenwise: Its token-wise modules, by their names inside it.
        branching: How it shares a prefix, or None.
        reason: Why it cannot.
    """

    tokenwise: Mapping[str, Signature]
    branching: Branching | None = None
    reason: str = ""


def mixer_wrappers(
    call: ModelCall, packed: PackedBatch, mixers: Mapping[str, Mixer], least_saving: int | None
) -> dict[nn.Module, Wrapper]:
    """What runs each layer of these classes on the `packed` tokens. `least_saving` is as for `plan_branches`."""
    if not mixers:
        return {}
    branches = plan_branches(packed, least_saving)
    if call.is_sharded:
        branches = branches.with_calls(all_reduce_max(len(branches.calls), packed.input_ids.device))
    wrappers: dict[nn.Module, Wrapper] = {}
    for module in all_modules(call.model):
        for layer in [module] if (running := running_as(module)) is module else all_modules(running):
            if (mixer := mixers.get(type(layer).__name__)) is not None and mixer.branching is not None:
                wrappers[layer] = partial(_in_branches, layer, mixer.branching, branches)
            elif mixer is not None:
                wrappers[layer] = partial(_in_rows, layer, mixer, packed)
    return wrappers


def _in_rows(
    layer: nn.Module, mixer: Mixer, packed: PackedBatch, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    """Call the layer once, on right-padded rows."""
    wrappers = tokenwise_wrappers(layer, mixer.tokenwise, [packed.row_index])
    with LayerPatches(layer, wrappers).applied():
        return on_rows(packed, forward, args, kwargs)


def _in_branches(
    layer: nn.Module,
    branching: Branching,
    branches: Branches,
    forward: Forward,
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Project the distinct tokens, call the layer on each part of their tree, and project what comes out."""
    states = args[0] if args else kwargs["hidden_states"]
    projected = {name: layer.get_submodule(name)(states) for name in branching.input_projections}
    mixed, _ = mix(layer, branching, branches.calls, forward, states, projected, kwargs)
    distinct = mixed.index_select(0, branches.places.to(mixed.device))[None]
    return layer.get_submodule(branching.output_projection)(distinct)


class State(LinearAttentionLayer):
    """A layer's cache that keeps the very tensors that it is given, so that gradients flow back through them."""

    def __init__(self, parents: Sequence[tuple["State", int]] = ()) -> None:
        super().__init__(_MOST_STATES)
        for kind in ("conv_states", "recurrent_states"):
            for index in range(_MOST_STATES) if parents else ():
                if getattr(parents[0][0], kind)[index] is not None:
                    rows = [getattr(state, kind)[index][row] for state, row in parents]
                    getattr(self, kind)[index] = torch.stack(rows)
        self.has_previous_state = dict.fromkeys(range(_MOST_STATES), bool(parents))
        held = (*self.conv_states.values(), *self.recurrent_states.values())
        self.initial = [each for each in held if each is not None]

    def update_conv_state(
        self, conv_states: Tensor, state_idx: int = 0, conv_kernel_size: int | None = None, **_: object
    ) -> Tensor:
        """Return the new inputs [rows, channels, length] behind the earlier ones that the convolution reads."""
        if (earlier := self.conv_states[state_idx]) is not None:
            conv_states = torch.cat([earlier, conv_states], dim=-1)
        # Rows whose parents differ in length are stacked, and a convolution reads zeros before the first token.
        size = conv_kernel_size or conv_states.shape[-1]
        self.conv_states[state_idx] = nn.functional.pad(conv_states[..., -size:], (size, 0))[..., -size:]
        return conv_states

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **_: object) -> Tensor:
        """Keep the state after the last token."""
        self.recurrent_states[state_idx] = recurrent_states
        return recurrent_states


def on_rows(packed: PackedBatch, forward: Forward, args: object, kwargs: dict[str, Any]) -> Any:
    """Call a layer on right-padded rows, given the arguments for packed tokens, and return its result for those."""
    index = packed.row_index

    def expand(value: Tensor) -> Tensor:
        return index.expand(value) if value.shape[:2] == index.distinct_shape(2) else value

    def gather(value: Tensor) -> Tensor:
        return index.gather(value) if value.shape[:2] == index.padded_shape(2) else value

    rows, keywords = tree_map_only(Tensor, expand, (args, without_masks(kwargs)))
    return tree_map_only(Tensor, gather, forward(*rows, **keywords))


def without_masks(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The packed mask counts each token's rows, and padding on the right needs none."""
    return {name: None if name.endswith("mask") and isinstance(each, Tensor) else each for name, each in kwargs.items()}


def without_tensors(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for a call on other tokens."""
    return {name: each for name, each in without_masks(kwargs).items() if not isinstance(each, Tensor)}


def mix(
    layer: nn.Module,
    branching: Branching,
    calls: Sequence[Call],
    forward: Forward,
    states: Tensor,
    projected: Mapping[str, Tensor],
    kwargs: Mapping[str, Any],
) -> tuple[Tensor, list[State]]:
    """The inputs of the output projection [all the calls' places, width], and each call's cache."""
    tokens, sizes = torch.cat([call.tokens.flatten() for call in calls]), [call.tokens.numel() for call in calls]
    # One gather for all calls, since the backward pass of each would allocate all N tokens.
    pieces = {name: each[0].index_select(0, tokens.to(each.device)).split(sizes) for name, each in projected.items()}
    keywords, outputs = without_tensors(kwargs), []
    caches: list[State] = []
    for number, call in enumerate(calls):
        caches.append(State([(caches[parent], row) for parent, row in call.parents]))
        own = {name: each[number].unflatten(0, call.tokens.shape) for name, each in pieces.items()}
        stand_ins = {name: lambda _states, result=result: result for name, result in own.items()}
        cache = Cache(layers=[caches[-1]] * (getattr(layer, "layer_idx", 0) + 1))
        with patch_children(layer, {**stand_ins, branching.output_projection: lambda mixed: mixed}):
            shape_only = states.new_zeros(()).expand(*call.tokens.shape, states.shape[-1])
            outputs.append(forward(shape_only, **keywords | {branching.keyword: cache}).flatten(0, 1))
    return torch.cat(outputs), caches
