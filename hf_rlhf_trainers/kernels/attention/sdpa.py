"""Causal attention over a `PackedBatch`."""

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import current_flash_attention_impl
from torch.nn.functional import dropout, pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from ...packing.packed_batch import PackedBatch
from ..devices import computing_dtype
from . import varlen

BACKEND_VARIABLE = "HF_RLHF_ATTENTION"
_CAPPED_TILE = 1024


class AttentionSettings(NamedTuple):
    """What a layer asks of causal attention.

    Attributes:
        window: A token sees only this many tokens, itself included.
        scale: The factor on the logits; by default 1 / sqrt(width).
        dropout: The dropout probability of the weights.
        chunk: A token sees only those in its own chunk of this many positions.
        softcap: Logits are kept within this size by a tanh.
        sinks: [heads] one more logit in each softmax, which has no value.
        implementation: One of transformers' FlashAttention implementations, whose kernel is to come before torch's.
    """

    window: int | None = None
    scale: float | None = None
    dropout: float = 0.0
    chunk: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    implementation: str | None = None

    def is_plain(self, packed: PackedBatch) -> bool:
        """Whether a causal mask and a window are all that these rows need, apart from sinks."""
        is_chunked = self.chunk is not None and self.chunk < max(segment.length for segment in packed.segments)
        return not is_chunked and self.softcap is None


def attend(query: Tensor, key: Tensor, value: Tensor, packed: PackedBatch, settings: AttentionSettings) -> Tensor:
    """Let each of the N packed tokens attend to the tokens up to itself in its own row.

    `query` is [N, heads, width], `key` and `value` are [N, key heads, width], and the result is [N, heads, width].
    If the batch is pruned, the result has only its `queries`.
    """
    # A CPU pays for padded work, and an accelerator for kernel launches.
    backend = selected_backend() or partial(variable_length, may_pad=query.device.type != "cpu")
    return backend(query, key, value, packed, settings)


def selected_backend() -> Callable[..., Tensor] | None:
    """The back end that the environment asks for, or None."""
    backends, name = {"variable_length": variable_length, "padded": padded}, os.environ.get(BACKEND_VARIABLE)
    if name and name not in backends:
        raise ValueError(f"{BACKEND_VARIABLE} must be {' or '.join(backends)}, or unset; got {name!r}.")
    return backends[name] if name else None


def variable_length(
    query: Tensor, key: Tensor, value: Tensor, packed: PackedBatch, settings: AttentionSettings, may_pad: bool = False
) -> Tensor:
    """One call of FlashAttention on rows that lie end to end. Failing that, one for each row unless it `may_pad`."""
    if (kernel := _varlen_kernel(query, key, value, packed, settings)) is None and may_pad:
        return padded(query, key, value, packed, settings)
    query = query if packed.queries is None else packed.queries.gather(query, dims=1)
    lengths = [segment.length for segment in packed.segments]
    added = [segment.length - segment.shared for segment in packed.segments]
    if packed.ragged_rows is not None:
        rows = packed.ragged_rows.to(key.device)
        if kernel is None and not torch.is_grad_enabled():  # Nothing is kept, so one copy of a prompt at a time does.
            outputs = [
                _causal_attention(q[None], key.index_select(0, row)[None], value.index_select(0, row)[None], settings)
                for q, row in zip(query.split(added), rows.split(lengths), strict=True)
            ]
            return torch.cat(outputs, dim=1)[0]
        key, value = key.index_select(0, rows), value.index_select(0, rows)
    if kernel is not None:
        return varlen.attention(kernel, query, key, value, packed, settings.window, settings.scale, settings.sinks)
    if set(lengths) == set(added) == {lengths[0]}:  # Equal rows lie as in a padded batch already.
        query, key, value = (each.unflatten(0, (len(lengths), -1)) for each in (query, key, value))
        return _causal_attention(query, key, value, settings).flatten(0, 1)
    # `split`, because the backward pass of every slice would allocate all N tokens.
    pieces = zip(query.split(added), key.split(lengths), value.split(lengths), strict=True)
    return torch.cat([_causal_attention(q[None], k[None], v[None], settings).squeeze(0) for q, k, v in pieces])


def padded(query: Tensor, key: Tensor, value: Tensor, packed: PackedBatch, settings: AttentionSettings) -> Tensor:
    """One call on right-padded rows, where causality alone hides the padding."""
    index = packed.row_index
    query, key, value = (index.expand(each[None]) for each in (query, key, value))
    return index.gather(_causal_attention(query, key, value, settings))[0]


def _varlen_kernel(
    query: Tensor, key: Tensor, value: Tensor, packed: PackedBatch, settings: AttentionSettings
) -> str | None:
    """The first variable-length kernel that serves, starting with the model's own."""
    if settings.dropout or not settings.is_plain(packed):
        return None
    kernels, has_sinks = filter(None, (settings.implementation, varlen.FLASH)), settings.sinks is not None
    return next((each for each in kernels if varlen.takes(each, query, key, value, has_sinks)), None)


def _causal_attention(query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> Tensor:
    """Attention on [rows, tokens, heads, width], where the queries belong to the last tokens of each row."""
    queries, length, value_width = query.shape[1], key.shape[1], value.shape[-1]
    scale = query.shape[-1] ** -0.5 if settings.scale is None else settings.scale
    is_local = any(size is not None and size < length for size in (settings.window, settings.chunk))
    needs_mask = is_local or 2 * queries < length or settings.softcap is not None
    mask = _visible(queries, length, settings, query.device) if needs_mask else None
    if settings.softcap is not None:
        assert mask is not None
        return _capped_attention(query, key, value, mask, scale, settings)
    if settings.sinks is not None:
        query, key, value = _with_sink(query, key, value, settings.sinks / scale)
        mask = None if mask is None else pad(mask, (1, 0), value=True)
    is_replaced = mask is None and current_flash_attention_impl()
    if is_replaced and (settings.dropout or not varlen.takes(varlen.FLASH, query, key, value)):
        # torch would choose the active version, which raises where it cannot serve. A mask rules it out.
        mask = _visible(queries, key.shape[1], AttentionSettings(), query.device)
    if mask is None and queries < key.shape[1]:
        # The causal kernel skips half of its square, so a few idle queries cost less than a mask.
        query = pad(query, (0, 0, 0, 0, key.shape[1] - queries, 0))
    output = _fused_attention(query, key, value, mask, settings.dropout, scale)
    return output[:, output.shape[1] - queries :, :, :value_width]


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, scale: float
) -> Tensor:
    """On [rows, tokens, heads, width], and causal if there is no `mask`."""
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    if (groups := query.shape[1] // key.shape[1]) > 1 and query.device.type != "cpu":
        # Of CUDA's fused kernels only FlashAttention takes grouped heads. The unfused one would hold every weight.
        query, key, value = (each.to(computing_dtype(query)) for each in (query, key, value))
        if not can_use_flash_attention(SDPAParams(query, key, value, mask, dropout, mask is None, True)):
            key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    is_grouped = query.shape[1] != key.shape[1]
    return scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=is_grouped
    ).transpose(1, 2)


def _visible(queries: int, length: int, settings: AttentionSettings, device: torch.device) -> Tensor:
    """[queries, length] which keys each of a row's last tokens sees."""
    keys = torch.arange(length, device=device)
    own = keys[-queries:, None]
    visible = (keys <= own) & (keys > own - (settings.window or length))
    return visible if settings.chunk is None else visible & (keys >= own - own % settings.chunk)


def _with_sink(query: Tensor, key: Tensor, value: Tensor, products: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Put a key in front whose `products` [heads] with all queries are given, so that fused kernels serve for sinks.

    It lies in a new dimension, in which the other keys are 0. The kernels want widths in steps of 8.
    """
    extra = pad(products.to(query)[:, None], (0, 7)).expand(*query.shape[:2], -1, -1)
    key, value = (pad(each, (0, 8, 0, 0, 1, 0)) for each in (key, value))
    key[:, 0, :, -8] = 1
    return torch.cat([query, extra], dim=-1), key, value


def _capped_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, settings: AttentionSettings
) -> Tensor:
    """No fused kernel of torch's has a soft cap. Long rows go in tiles, whose weights backward computes again."""
    groups, cap = query.shape[2] // key.shape[2], settings.softcap or 1.0
    key, value = (each.repeat_interleave(groups, dim=2).transpose(1, 2) for each in (key, value))

    def tile(query: Tensor, mask: Tensor) -> Tensor:
        logits = (torch.tanh(query @ key.mT * (scale / cap)) * cap).masked_fill(~mask, -torch.inf)
        if settings.sinks is not None:
            logits = torch.cat([logits, settings.sinks.to(logits)[:, None, None].expand(*logits.shape[:-1], 1)], dim=-1)
        weights = logits.softmax(-1, dtype=torch.float32)[..., : key.shape[2]].to(value.dtype)
        return dropout(weights, settings.dropout) @ value

    tiles = list(zip(query.transpose(1, 2).split(_CAPPED_TILE, dim=2), mask.split(_CAPPED_TILE), strict=True))
    outputs = [checkpoint(tile, *each, use_reentrant=False) for each in tiles] if len(tiles) > 1 else [tile(*tiles[0])]
    return torch.cat(outputs, dim=2).transpose(1, 2)
