"""Attention over a packed batch, as one of transformers' attention implementations."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from ..introspection import text_config
from ..kernels.attention.sdpa import AttentionSettings
from ..packing.packed_batch import PackedBatch

IMPLEMENTATION = "hf_rlhf_packed"

AttentionBackend = Callable[..., Tensor]
"""A function with the arguments and the result of `kernels.attention.sdpa.attend`."""

# Keywords that reach an attention function without changing its result. Any other may, so it is declined.
_INERT_KEYWORDS = {"cache_position", "logits_to_keep", "output_hidden_states", "output_router_logits", "position_ids"}
_INERT_KEYWORDS |= {"return_dict", "use_cache", "sliding_window"}  # The mask carries the window, for every model.

_NEWER_FLASH = re.compile("flash.(attention_|attn)[34]")  # As a package, or from the Hub. torch's own is version 2.


class NotPackableError(RuntimeError):
    """The model asks for something that packed attention does not do."""


def packed_inputs(model: nn.Module, packed: PackedBatch, attention: AttentionBackend) -> dict[str, object]:
    """The keywords that run `model` on `packed`, once it is patched."""
    implementation = getattr(text_config(model), "_attn_implementation", None) or ""
    if implementation == "sdpa":
        attention = partial(_with_settings, attention, softcap=None)  # Older releases leave it out, and so must we.
    elif _NEWER_FLASH.search(implementation):
        attention = partial(_with_settings, attention, implementation=implementation)
    return {
        "input_ids": packed.input_ids,
        "position_ids": packed.position_ids,
        # Attention ignores this mask, and an expert-balancing loss weighs tokens by it: once for each row.
        "attention_mask": packed.multiplicity,
        "use_cache": False,
        "return_dict": True,
        # Gradient checkpointing replays forward keywords, so these travel as such.
        "packed_batch": packed,
        "packed_attention": attention,
    }


@cache  # Another function under the same name would make compiled layers compile again.
def register_attention() -> None:
    """Make `IMPLEMENTATION` known to transformers."""
    # It follows the batch's layout in Python, so a compiled graph that held it would serve that one batch.
    AttentionInterface.register(IMPLEMENTATION, torch.compiler.disable(_attention))
    AttentionMaskInterface.register(IMPLEMENTATION, _describe_mask)


@dataclass
class CausalMask:
    """Stands in for the mask tensor: causal, within a `window` or a `chunk` of that many tokens if one is set."""

    window: int | None = None
    chunk: int | None = None

    def __getitem__(self, index: tuple[slice, ...]) -> "CausalMask":
        if any(each not in (slice(None), slice(0, None)) for each in index):
            raise NotPackableError("it slices the attention mask")
        return self  # Gemma 4 takes all of it.


def _describe_mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, use_vmap: bool = False, **keywords: Any
) -> CausalMask:
    if mask_function is causal_mask_function:
        return CausalMask()
    if local_size is not None and not use_vmap:
        # A window is usually far longer than any test input, so ask the rule itself about its edges.
        edges = [0, 1, local_size - 1, local_size, local_size + 1, 2 * local_size - 1, 2 * local_size]
        positions = torch.tensor(edges, device="cpu")
        try:
            visible = _visible(mask_function, positions)
        except RuntimeError:  # The rule holds a tensor on the device, as that of chunks does.
            visible = _visible(mask_function, positions.to(keywords["device"], non_blocking=True)).cpu()
        queries, keys = positions[:, None], positions
        if torch.equal(visible, (keys <= queries) & (queries - keys < local_size)):
            return CausalMask(window=local_size)
        if torch.equal(visible, (keys <= queries) & (queries // local_size == keys // local_size)):
            return CausalMask(chunk=local_size)
    raise NotPackableError("its attention mask is neither causal, nor causal within a window or a chunk")


def _visible(mask_function: Callable[..., Tensor], positions: Tensor) -> Tensor:
    return mask_function(0, 0, positions[:, None], positions[None, :])  # In the first row and head.


def _with_settings(attention: AttentionBackend, *arguments: Any, **settings: object) -> Tensor:
    return attention(*arguments[:-1], arguments[-1]._replace(**settings))


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    packed_batch: PackedBatch | None = None,
    packed_attention: AttentionBackend | None = None,
    **keywords: object,
) -> tuple[Tensor, None]:
    """Take [1, heads, N, width] tensors and return [1, N, heads, width]; or the same for a mixer's rows."""
    if packed_batch is None or packed_attention is None:
        raise NotPackableError("its layers do not pass keyword arguments on to their attention")
    if not isinstance(attention_mask, CausalMask) or is_causal is False:
        raise NotPackableError("it builds its own attention mask")
    for name, setting in keywords.items():
        if name not in _INERT_KEYWORDS and setting is not None and setting is not False:
            raise NotPackableError(f"its attention uses `{name}`")
    settings = AttentionSettings(attention_mask.window, scaling, dropout, attention_mask.chunk, softcap, s_aux)
    inputs = [each.transpose(1, 2) for each in (query, key, value)]
    if query.shape[0] == 1:
        return packed_attention(*(each.squeeze(0) for each in inputs), packed_batch, settings)[None], None
    index = packed_batch.row_index
    output = packed_attention(*(index.gather(each)[0] for each in inputs), packed_batch, settings)
    return index.expand(output[None]), None
