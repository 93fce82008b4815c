"""The keys and values of a packed pass, as the cache that `generate` starts from."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..data.batches import TokenBatch
from ..host import on_host
from ..introspection import Model, forward_parameters, unwrap_peft
from ..packing.packed_batch import PackedBatch
from ..packing.padding import left_padded
from .hooks import overriding
from .paths import ComputePath, Strategy
from .probe import Findings
from .pruning import Prunable
from .readouts.base import PackedPass, Readout
from .runner import ModelRunner

_SPARE_TOKENS = 64


class PromptCache:
    """Spares `generate` its pass over padded prompts. It is for a decoder that is known to take the fast path.

    A packed pass that is needed anyway, such as the one for a loss, can fill it. Otherwise it makes its own.
    """

    def __init__(self, model: Model, prunable: Prunable | None = None) -> None:
        self._model, self._prunable = unwrap_peft(model), prunable or Prunable()
        self._keyword = "cache" if "cache" in forward_parameters(model) else "past_key_values"  # Its older name.
        self._passes: list[tuple[PackedBatch, DynamicCache]] = []

    @staticmethod
    def suits(model: Model) -> bool:
        """Whether keys and values are all that the model's generation remembers."""
        layers = {type(layer) for layer in DynamicCache(config=model.config).layers}
        # Given a cache, models like Qwen-VL take the offsets of their positions from the previous call.
        remembers_offsets = any("rope_deltas" in vars(module) for module in model.modules())
        return layers <= {DynamicLayer, DynamicSlidingWindowLayer} and not remembers_offsets

    def filling(self, runner: ModelRunner) -> AbstractContextManager[None]:
        """Have the runner's packed passes leave their keys and values here."""
        return overriding(runner, packing=replace(runner.packing, more_inputs=self._new_cache))

    def _new_cache(self, packed: PackedBatch) -> dict[str, object]:
        self._passes.append((packed, DynamicCache()))  # Without a config no layer drops what lies outside a window.
        return {self._keyword: self._passes[-1][1], "use_cache": True}

    def option(self, prompts: Sequence[list[int]], device: torch.device) -> dict[str, DynamicCache]:
        """For `generate`, a cache of all but the last token of each of `prompts`, padded on the left."""
        starts, cache = [prompt[:-1] for prompt in prompts], DynamicCache(config=self._model.config)
        if not any(starts):
            return {}
        # Of several passes, some may have had other weights, as with an adapter switched off.
        places = _places(self._passes[0][0], starts) if len(self._passes) == 1 else None
        if places is None:
            places = self._compute(prompts, device)[:, :-1]  # Whole prompts, since their length may rescale positions.

        cache.layers[:] = [_GrowingLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
        layers: list[Any] = self._passes.pop()[1].layers
        for number, layer in enumerate(layers):
            if layer.is_initialized:  # Some layers read another's cache.
                index = places.to(layer.keys.device)
                keys, values = (each[0][:, index].transpose(0, 1) for each in (layer.keys, layer.values))
                cache.update(keys, values, number)
                layer.keys = layer.values = None  # So that the two caches never both exist whole.
        return {self._keyword: cache}

    def _compute(self, prompts: Sequence[list[int]], device: torch.device) -> Tensor:
        self._passes.clear()
        runner = ModelRunner(self._model, _Prefill())  # The very module that `generate` calls.
        runner.findings = Findings(ComputePath(Strategy.PACKED), prunable=self._prunable)
        with torch.no_grad(), self.filling(runner):
            return runner.forward(TokenBatch(left_padded(prompts, device)), _Prefill())


class _Prefill(Readout[Tensor]):
    """A pass for its keys and values alone. Its result is where each token of the batch lies among them."""

    def from_tokens(self, packed: PackedPass, batch: TokenBatch) -> Tensor:
        takes_count = "logits_to_keep" in forward_parameters(packed.call.model)
        packed.reading(torch.arange(0)).run(None, **({"logits_to_keep": 1} if takes_count else {}))
        return packed.tokens.token_index


class _GrowingLayer(DynamicLayer):
    """Writes each new token into spare room, where the stock layer copies all the earlier ones for it.

    Its rows cannot be reordered, so it does not serve a beam search.
    """

    keys: Tensor
    values: Tensor

    def update(self, key_states: Tensor, value_states: Tensor, *args: object, **kw: object) -> tuple[Tensor, Tensor]:
        held = self.get_seq_length()
        end = held + key_states.shape[-2]
        if not held:
            super().update(key_states[..., :0, :], value_states[..., :0, :], *args, **kw)
        if not held or end > self._room[0].shape[-2]:
            self._room: list[Tensor] = [_with_room(each, end + _SPARE_TOKENS) for each in (self.keys, self.values)]
        self._room[0][..., held:end, :], self._room[1][..., held:end, :] = key_states, value_states
        self.keys, self.values = (room[..., :end, :] for room in self._room)
        return self.keys, self.values


def _with_room(states: Tensor, tokens: int) -> Tensor:
    room = states.new_empty(*states.shape[:-2], tokens, states.shape[-1])
    room[..., : states.shape[-2], :] = states
    return room


def _places(packed: PackedBatch, starts: list[list[int]]) -> Tensor | None:
    """[starts, the longest] packed indices, padded on the left; or None unless each is the start of some row."""
    ids, width = on_host(packed.input_ids)[0].numpy(), max(map(len, starts))
    rows = sorted((ids[path].tolist(), number) for number, path in enumerate(packed.paths))
    places = np.zeros((len(starts), width), dtype=np.int64)
    for place, start in zip(places, starts, strict=True):
        row, number = rows[min(bisect_left(rows, (start,)), len(rows) - 1)]
        if row[: len(start)] != start:
            return None
        place[width - len(start) :] = packed.paths[number][: len(start)]
    return torch.from_numpy(places).to(packed.input_ids.device)
