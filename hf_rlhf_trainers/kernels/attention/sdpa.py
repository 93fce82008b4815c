"""Causal attention over a `PackedBatch`."""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from ...packing.packed_batch import PackedBatch
from .varlen import flash_attention, flash_takes

BACKEND_VARIABLE = "HF_RLHF_ATTENTION"


class AttentionSettings(NamedTuple):
    """How many tokens a token sees if not all, the logits' factor if not 1 / sqrt(width), and the weights' dropout."""

    window: int | None = None
    scale: float | None = None
    dropout: float = 0.0


def attend(query: Tensor, key: Tensor, value: Tensor, packed: PackedBatch, settings: AttentionSettings) -> Tensor:
    """Let each of the N packed tokens attend to the tokens up to itself in its own row.

    `query` is [N, heads, width], `key` and `value` are [N, key heads, width], and the result is [N, heads, width].
    """
    # A CPU pays for padded work, and an accelerator for kernel launches.
    if (backend := selected_backend()) is None:
        is_ragged = query.device.type == "cpu" or flash_takes(query, key, value, settings.dropout)
        backend = variable_length if is_ragged else padded
    return backend(query, key, value, packed, settings)


def selected_backend() -> Callable[..., Tensor] | None:
    """The back end that the environment asks for, or None."""
    backends, name = {"variable_length": variable_length, "padded": padded}, os.environ.get(BACKEND_VARIABLE)
    if name and name not in backends:
        raise ValueError(f"{BACKEND_VARIABLE} must be {' or '.join(backends)}, or unset; got {name!r}.")
    return backends[name] if name else None


def variable_length(
    query: Tensor, key: Tensor, value: Tensor, packed: PackedBatch, settings: AttentionSettings
) -> Tensor:
    """Rows end to end, with no padding: one call of FlashAttention, or where that cannot run one call for each row."""
    if packed.ragged_rows is not None:
        rows = packed.ragged_rows.to(key.device)
        key, value = key.index_select(0, rows), value.index_select(0, rows)
    if flash_takes(query, key, value, settings.dropout):
        return flash_attention(query, key, value, packed, settings.window, settings.scale)
    lengths = [segment.length for segment in packed.segments]
    added = [segment.length - segment.shared for segment in packed.segments]
    # `split`, because the backward pass of every slice would allocate all N tokens.
    pieces = zip(query.split(added), key.split(lengths), value.split(lengths), strict=True)
    return torch.cat([_causal_attention(q[None], k[None], v[None], settings).squeeze(0) for q, k, v in pieces])


def padded(query: Tensor, key: Tensor, value: Tensor, packed: PackedBatch, settings: AttentionSettings) -> Tensor:
    """One call on right-padded rows, where causality alone hides the padding."""
    rows, slots = (index.to(query.device) for index in packed.padded_rows)
    query, key, value = (each.index_select(0, rows.flatten()).unflatten(0, rows.shape) for each in (query, key, value))
    return _causal_attention(query, key, value, settings).flatten(0, 1).index_select(0, slots)


def _causal_attention(query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> Tensor:
    """Attention on [rows, tokens, heads, width], where the queries belong to the last tokens of each row."""
    (window, scale, dropout), queries, length = settings, query.shape[1], key.shape[1]
    windowed = window is not None and window < length
    mask = None
    if windowed or 2 * queries < length:
        positions = torch.arange(length, device=query.device)
        distance = positions[-queries:, None] - positions
        mask = (distance >= 0) & (distance < (window or length))
    elif queries < length:
        # The causal kernel skips half of its square, so a few idle queries cost less than a mask.
        query = pad(query, (0, 0, 0, 0, length - queries, 0))

    groups = query.shape[2] // key.shape[2]
    if groups > 1 and query.device.type != "cpu" and (mask is not None or query.dtype == torch.float32):
        # The fused kernel that takes masks and fp32 does not take grouped heads.
        key, value = key.repeat_interleave(groups, dim=2), value.repeat_interleave(groups, dim=2)

    output = scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=mask is None,
        scale=scale,
        enable_gqa=query.shape[2] != key.shape[2],
    ).transpose(1, 2)
    return output if output.shape[1] == queries else output[:, -queries:]
