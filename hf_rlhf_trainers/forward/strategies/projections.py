"""The padded batch as it is, with its feed-forward blocks and projections run on distinct tokens.

Those hold nearly all of a model's weights. Nothing else about the model has to be known, so this serves any
architecture.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ...data.batches import TokenBatch, decoder_mask, token_mask
from ...host import on_host, to_device
from ...introspection import is_encoder_decoder, unwrap_peft
from ...module_tree import once_per_tree
from ...packing.packed_batch import PackedBatch
from ...packing.token_index import TokenIndex
from ..patching import Forward, LayerPatches, Wrapper
from ..readouts.base import ModelCall, Readout, Result
from ..router_loss import has_experts
from .mixers import Mixer, mixer_wrappers
from .tokenwise import Signature, tokenwise_wrappers


@dataclass(frozen=True)
class SharedProjections:
    """The strategy.

    Attributes:
        modules: The token-wise ones, by their names in the transformers model.
        is_causal: Whether rows that start alike compute the same there. If not, only equal rows do.
        mixers: The layers that can go on from a state, by the names of their classes.
        least_saving: As for `plan_branches`.
    """

    modules: Mapping[str, Signature]
    is_causal: bool
    mixers: Mapping[str, Mixer] = field(default_factory=dict)
    least_saving: int | None = None

    def __call__(self, call: ModelCall, batch: TokenBatch, readout: Readout[Result]) -> Result:
        # Equal rows share all of an encoder's work, and so its dropout too. Elsewhere they have their own.
        are_alike = self.is_causal or batch.encoder_decoder or not drops_apart(call.model, self.modules)
        shares = batch.share_prefixes and are_alike
        forward, prefixes = partial(self._forward, call, shares), shares and self.is_causal
        return readout.from_padded(replace(call, forward=forward, pads_right=True, shares_prefixes=prefixes), batch)

    def _forward(self, call: ModelCall, shares: bool, /, **inputs: Any) -> Any:
        model, masks = unwrap_peft(call.model), (token_mask(inputs), decoder_mask(inputs))
        # Padding in front of a token might reach it.
        has_gaps = any(
            (mask[:, 1:] & ~mask[:, :-1]).any() for mask in map(on_host, masks[: 1 + is_encoder_decoder(model)])
        )
        if call.for_any_process(has_gaps, masks[0].device):
            return call.forward(**inputs)
        wrappers: dict[nn.Module, Wrapper]
        if shares and self.is_causal:
            packed = PackedBatch(inputs["input_ids"], masks[0])
            indexes = [packed.index_in(masks[0])]
            mixers = mixer_wrappers(call, packed, self.mixers, self.least_saving)
            wrappers = {layer: partial(_on_packed_states, indexes[0], each) for layer, each in mixers.items()}
        else:
            indexes, wrappers = unpadded_streams(model, inputs, shares)
        wrappers |= tokenwise_wrappers(model, self.modules, indexes)
        if has_experts(model) and not is_encoder_decoder(model) and indexes[0].saves:
            wrappers[model.base_model] = partial(_with_padded_routing, indexes[0])
        return LayerPatches(call.model, wrappers, compiled=call.compiled).call(call.forward, **inputs)


class Streams(NamedTuple):
    """The `indexes` of the sequences of tokens in a pass, and the `wrappers` that make them so."""

    indexes: list[TokenIndex]
    wrappers: dict[nn.Module, Wrapper]


def unpadded_streams(model: nn.Module, inputs: Mapping[str, Any], shares_rows: bool) -> Streams:
    """A model's real tokens. An encoder-decoder has its encoder's distinct rows, all its rows, and its decoder's."""
    mask = token_mask(inputs)
    ids, attended = on_host(inputs["input_ids"]), on_host(mask)
    rows = ids.masked_fill(~attended, -1).tolist() if shares_rows else [[row] for row in range(len(mask))]
    firsts, copies = distinct_rows(rows)
    distinct = _unpadded(to_device(attended[firsts], mask.device))
    every_row = TokenIndex.of(on_host(distinct.tokens)[copies][attended], mask, len(distinct.places))
    if not is_encoder_decoder(model):
        return Streams([every_row], {})
    indexes, encoder = [distinct, every_row, _unpadded(decoder_mask(inputs))], unwrap_peft(model).get_encoder()
    return Streams(indexes, {encoder: partial(_on_distinct_rows, firsts, copies)} if len(firsts) < len(rows) else {})


def distinct_rows(rows: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """The first of each set of equal `rows`, in order; and [rows] which of those each row equals."""
    numbers: dict[tuple[int, ...], int] = {}
    copies = [numbers.setdefault(tuple(row), len(numbers)) for row in rows]
    return torch.tensor([copies.index(number) for number in range(len(numbers))]), torch.tensor(copies)


def pick_rows(rows: Tensor, among: int, value: Tensor, dim: int = 0) -> Tensor:
    """Those `rows` of `value`, if its dimension `dim` has that many to pick `among`."""
    return value.index_select(dim, to_device(rows, value.device)) if value.shape[dim : dim + 1] == (among,) else value


def drops_apart(model: nn.Module, tokenwise: Mapping[str, Signature]) -> bool:
    """Whether dropout outside the token-wise modules makes the copies of a token differ."""
    inner = unwrap_peft(model)
    rates = (
        (inner if module is None else module, name) for module, name in _dropout_rates(inner, frozenset(tokenwise))
    )
    return any(module.training and getattr(module, name) for module, name in rates)


@once_per_tree
def _dropout_rates(model: nn.Module, outside: frozenset[str]) -> list[tuple[nn.Module | None, str]]:
    """The attributes that hold a rate, in all modules but those named and below them. None stands for the model."""
    rates: list[tuple[nn.Module | None, str]] = []
    pending = [("", model)]
    while pending:
        prefix, module = pending.pop()
        names = ["p"] if "Dropout" in type(module).__name__ and hasattr(module, "p") else []
        names += [name for name, rate in vars(module).items() if "drop" in name and isinstance(rate, float)]
        rates += [(module if prefix else None, name) for name in names]
        children = ((prefix + name, child) for name, child in module.named_children())
        pending += [(f"{name}.", child) for name, child in children if name not in outside]
    return rates


def _on_distinct_rows(firsts: Tensor, copies: Tensor, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Tensor, partial(pick_rows, firsts, len(copies)), (args, kwargs))
    return tree_map_only(Tensor, partial(pick_rows, copies, len(firsts)), forward(*args, **kwargs))


def _on_packed_states(index: TokenIndex, wrapper: Wrapper, forward: Forward, /, *args: Tensor, **kwargs: Any) -> Tensor:
    states = args[0] if args else kwargs.pop("hidden_states")
    return index.expand(wrapper(forward, index.gather(states), **kwargs))


def _with_padded_routing(index: TokenIndex, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """A router inside a token-wise block saw distinct tokens, and the balancing loss weighs the padded ones."""
    output = forward(*args, **kwargs)
    if layers := getattr(output, "router_logits", None):
        pick = partial(pick_rows, index.tokens.flatten(), len(index.places))
        output["router_logits"] = tuple(pick(logits.flatten(0, -2)) for logits in layers)
    return output


def _unpadded(mask: Tensor) -> TokenIndex:
    count = int(on_host(mask).sum())
    return TokenIndex.of(torch.arange(count), mask, count)
