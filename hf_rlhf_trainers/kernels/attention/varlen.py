"""torch's variable-length FlashAttention kernel: one launch for rows that lie end to end."""

import inspect
import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import varlen

from ...packing.packed_batch import PackedBatch

logger = logging.getLogger(__name__)

_NAMES_GROUPED_HEADS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
_TOLERANCE = 0.05  # Half precision rounds to about a tenth of this, and a wrong mask errs by ten times as much.


def flash_takes(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    """Whether `flash_attention` can run these [tokens, heads, width] tensors, and has shown that it is right."""
    dtype, width = computing_dtype(query), query.shape[-1]
    fits = dtype in (torch.float16, torch.bfloat16) and width == value.shape[-1] <= 256 and width % 8 == 0
    if dropout or not fits or not _has_kernel(query.device):
        return False
    return _passes_test(query.device, dtype, query.shape[1], key.shape[1], width)


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, packed: PackedBatch, window: int | None, scale: float | None
) -> Tensor:
    """[N, heads, width] for the N packed queries, given the keys and values of `packed.ragged_rows`."""
    dtype = computing_dtype(query)  # Autocast does not know this kernel, and rotary embeddings return fp32.
    query, key, value = (each.to(dtype).contiguous() for each in (query, key, value))
    options: dict[str, Any] = {"enable_gqa": True} if _NAMES_GROUPED_HEADS else {}
    if not options and (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k = packed.cu_seqlens
    sizes = (cu_seqlens_q.to(query.device), cu_seqlens_k.to(query.device), max_seqlen_q, max_seqlen_k)
    # The kernel aligns a row's last query with its last key, so a branch sees its prefix without any mask.
    window_size = (-1 if window is None or window >= max_seqlen_k else window - 1, 0)
    output = varlen.varlen_attn(query, key, value, *sizes, scale=scale, window_size=window_size, **options)
    assert isinstance(output, Tensor)
    return output


def computing_dtype(query: Tensor) -> torch.dtype:
    """What autocast would make of `query`, for the kernels that it does not know."""
    device = query.device.type
    is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else query.dtype


def _has_kernel(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.backends.cuda.is_flash_attention_available():
        return False
    return torch.backends.cuda.flash_sdp_enabled() and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def _passes_test(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int) -> bool:
    """Builds differ in the kernel behind this call and in how it aligns its mask, so it is tried before it is used."""
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            # A checkpointed layer around this would count these tensors as its own.
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        ):
            error = torch.stack([_error(device, dtype, heads, key_heads, width, window) for window in (None, 3)]).max()
        fault = None if error <= _TOLERANCE else f"it differs from plain attention by {error:.0%}"
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError) as failure:
        fault = f"it fails ({failure!r:.200})"
    if fault is not None:
        logger.warning(f"Attention does without the variable-length kernel, because {fault}.")
    return fault is None


def _error(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int, window: int | None
) -> Tensor:
    """The largest relative error of the output and the gradients, for a row of 7 tokens and a branch of 2."""
    rows = torch.tensor([[1, 1, 1, 1, 1, 2, 2], [1, 1, 1, 1, 1, 3, 3]])
    packed, generator = PackedBatch(rows, rows), torch.Generator().manual_seed(0)
    counts = (heads, key_heads, key_heads, heads)
    *inputs, gradient = (torch.randn(9, count, width, generator=generator).to(device, dtype) for count in counts)
    query, key, value = (each.requires_grad_() for each in inputs)
    ragged = packed.token_index.flatten().to(device)
    found = flash_attention(query, key[ragged], value[ragged], packed, window, scale=0.1)

    distance = packed.position_ids.T - packed.position_ids
    visible = (distance >= 0) & (distance < (window or 7))
    visible[5:7, 7:] = visible[7:, 5:7] = False
    q, k, v = (each.float().repeat_interleave(heads // each.shape[1], dim=1).transpose(0, 1) for each in inputs)
    expected = ((0.1 * q @ k.mT).masked_fill(~visible.to(device), -torch.inf).softmax(-1) @ v).transpose(0, 1).to(dtype)
    results = ((output, *torch.autograd.grad(output, inputs, gradient)) for output in (found, expected))
    return torch.stack([(a - b).float().norm() / b.float().norm() for a, b in zip(*results, strict=True)]).max()
