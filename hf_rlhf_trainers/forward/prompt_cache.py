"""The keys and values of a packed pass, as the cache that `generate` starts from."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..introspection import forward_parameters, unwrap_peft
from ..packing.packed_batch import PackedBatch
from .patching import model_inputs, packed_attention

_SPARE_TOKENS = 64


class PromptCache:
    """Spares `generate` its pass over padded prompts. It is for a decoder that is known to take the fast path.

    A packed pass that is needed anyway, such as the one for a loss, can fill it. Otherwise it makes its own.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._accepted = unwrap_peft(model), forward_parameters(model)
        self._keyword = "cache" if "cache" in self._accepted else "past_key_values"  # As transformers once named it.
        self._passes: list[tuple[PackedBatch, DynamicCache]] = []

    @staticmethod
    def suits(model: Any) -> bool:
        """Whether keys and values are all that the model's generation remembers."""
        layers = {type(layer) for layer in DynamicCache(config=model.config).layers}
        # Given a cache, models like Qwen-VL take the offsets of their positions from the previous call.
        remembers_offsets = any("rope_deltas" in vars(module) for module in model.modules())
        return layers <= {DynamicLayer, DynamicSlidingWindowLayer} and not remembers_offsets

    def filling_inputs(self, packed: PackedBatch) -> dict[str, Any]:
        """`model_inputs` for a pass that leaves its keys and values here."""
        self._passes.append((packed, DynamicCache()))  # Without a config no layer drops what lies outside a window.
        return model_inputs(packed) | {self._keyword: self._passes[-1][1], "use_cache": True}

    def option(self, prompts: Sequence[list[int]], device: torch.device) -> dict[str, Any]:
        """For `generate`, a cache of all but the last token of each of `prompts`, padded on the left."""
        starts, cache = [prompt[:-1] for prompt in prompts], DynamicCache(config=self._model.config)
        if not any(starts):
            return {}
        # Of several passes, some may have had other weights, as with an adapter switched off.
        places = _places(self._passes[0][0], starts) if len(self._passes) == 1 else None
        if places is None:
            places = self._compute(prompts, device)[:, :-1]  # Whole prompts, since their length may rescale positions.

        cache.layers[:] = [_GrowingLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
        layers = self._passes.pop()[1].layers
        for number, layer in enumerate(layers):
            if layer.is_initialized:  # Some layers read another's cache.
                index = places.to(layer.keys.device)
                cache.update(*(each[0][:, index].transpose(0, 1) for each in (layer.keys, layer.values)), number)
                layer.keys = layer.values = None  # So that the two caches never both exist whole.
        return {self._keyword: cache}

    def _compute(self, prompts: Sequence[list[int]], device: torch.device) -> Tensor:
        self._passes.clear()
        width = max(map(len, prompts))
        input_ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        lengths = torch.tensor([[len(prompt)] for prompt in prompts], device=device)
        packed = PackedBatch(input_ids, torch.arange(width, device=device) >= width - lengths)
        few_logits = {"logits_to_keep": 1} if "logits_to_keep" in self._accepted else {}
        with torch.no_grad(), packed_attention(self._model):
            self._model(**self.filling_inputs(packed), **few_logits)  # The very module that `generate` calls.
        return packed.token_index


class _GrowingLayer(DynamicLayer):
    """Writes each new token into spare room, where the stock layer copies all the earlier ones for it.

    Its rows cannot be reordered, so it does not serve a beam search.
    """

    keys: Tensor
    values: Tensor

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        held = self.get_seq_length()
        end = held + key_states.shape[-2]
        if held and end <= self._room[0].shape[-2]:
            self._room[0][..., held:end, :], self._room[1][..., held:end, :] = key_states, value_states
        else:
            joined = super().update(key_states, value_states, *args, **kwargs)
            self._room: list[Tensor] = [pad(each, (0, 0, 0, _SPARE_TOKENS)) for each in joined]
        self.keys, self.values = (room[..., :end, :] for room in self._room)
        return self.keys, self.values


def _places(packed: PackedBatch, starts: list[list[int]]) -> Tensor | None:
    """[starts, the longest] packed indices, padded on the left; or None unless each is the start of some row."""
    ids, width = packed.input_ids[0].cpu().numpy(), max(map(len, starts))
    rows = sorted((ids[path].tolist(), number) for number, path in enumerate(packed.paths))
    places = np.zeros((len(starts), width), dtype=np.int64)
    for place, start in zip(places, starts, strict=True):
        row, number = rows[min(bisect_left(rows, (start,)), len(rows) - 1)]
        if row[: len(start)] != start:
            return None
        place[width - len(start) :] = packed.paths[number][: len(start)]
    return torch.from_numpy(places).to(packed.input_ids.device)
