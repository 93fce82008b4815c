"""Variable-length FlashAttention: one launch for rows that lie end to end.

The `kernel` is torch's (`FLASH`), in whichever version is active there, or that of one of transformers' attention
implementations. Only torch's takes sinks.
"""

import inspect
import logging
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.attention import current_flash_attention_impl, varlen
from transformers.modeling_flash_attention_utils import lazy_import_flash_attention

from ...packing.packed_batch import PackedBatch
from ..devices import computing_dtype
from .sinks import FlashWithSinks

logger = logging.getLogger(__name__)

FLASH = "torch"

# Older versions take grouped heads without being told.
_GROUPED_HEADS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters else {}
_TOLERANCE = 0.05  # Half precision rounds to about a tenth of this, and a wrong mask errs by ten times as much.


class _Bounds(NamedTuple):
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


def takes(kernel: str, query: Tensor, key: Tensor, value: Tensor, has_sinks: bool = False) -> bool:
    """Whether the `kernel` can run these [..., heads, width] tensors, and has shown that it is right."""
    dtype, width = computing_dtype(query), query.shape[-1]
    fits = dtype in (torch.float16, torch.bfloat16) and width == value.shape[-1] <= 256 and width % 8 == 0
    if not fits or (not _has_kernel(query.device) if kernel == FLASH else has_sinks):
        return False
    heads = (query.shape[-2], key.shape[-2])
    return _passes_test(kernel, has_sinks, current_flash_attention_impl(), query.device, dtype, heads, width)


def attention(
    kernel: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packed: PackedBatch,
    window: int | None,
    scale: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """[N, heads, width] for the N packed queries, given the keys and values of `packed.ragged_rows`."""
    dtype = computing_dtype(query)  # Autocast does not know these kernels, and rotary embeddings return fp32.
    query, key, value = (each.to(dtype).contiguous() for each in (query, key, value))
    cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k = packed.cu_seqlens
    bounds = _Bounds(cu_seqlens_q.to(query.device), cu_seqlens_k.to(query.device), max_seqlen_q, max_seqlen_k)
    reach = -1 if window is None or window >= max_seqlen_k else window - 1
    # The kernels align a row's last query with its last key, so a branch sees its prefix without any mask.
    if sinks is not None:
        return FlashWithSinks.apply(query, key, value, sinks, bounds, reach, scale)
    if kernel == FLASH:
        options: dict[str, Any] = {"scale": scale, "window_size": (reach, 0), **_GROUPED_HEADS}
        return cast(Tensor, varlen.varlen_attn(query, key, value, *bounds, **options))
    return _transformers_kernel(kernel, query, key, value, bounds, window, scale)


def _transformers_kernel(
    implementation: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: _Bounds,
    window: int | None,
    scale: float | None,
) -> Tensor:
    kernel, keywords_for = _load(implementation)
    sizes = {"max_seqlen_q": bounds.max_seqlen_q, "max_seqlen_k": bounds.max_seqlen_k}
    keywords = keywords_for(*sizes.values(), is_causal=True, softmax_scale=scale, sliding_window=window, **sizes)
    output = kernel(query, key, value, cu_seqlens_q=bounds.cu_seqlens_q, cu_seqlens_k=bounds.cu_seqlens_k, **keywords)
    return output[0] if isinstance(output, tuple) else output


@cache
def _load(implementation: str) -> tuple[Callable[..., Tensor | tuple[Tensor, ...]], Callable[..., dict[str, object]]]:
    """The kernel, and transformers' function that words settings as this version of the kernel does."""
    (_, kernel, *_), wording = lazy_import_flash_attention(implementation)
    return kernel, wording[0] if isinstance(wording, tuple) else wording


def _has_kernel(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.backends.cuda.is_flash_attention_available():
        return False
    return torch.backends.cuda.flash_sdp_enabled() and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def _passes_test(
    kernel: str,
    has_sinks: bool,
    active: str | None,
    device: torch.device,
    dtype: torch.dtype,
    heads: tuple[int, int],
    width: int,
) -> bool:
    """Builds differ in the kernel behind this call and in how it aligns its mask, so it is tried before it is used.

    `active` names the version that torch's call runs. What was found of one version says nothing of another.
    """
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            # A checkpointed layer around this would count these tensors as its own.
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        ):
            errors = [_error(kernel, has_sinks, device, dtype, *heads, width, window) for window in (None, 3)]
            error = torch.stack(errors).max().item()
        reason = None if error <= _TOLERANCE else f"it differs from plain attention by {error:.0%}"
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Version 4 refuses with assertions, and with its compiler's own errors.
        reason = f"it fails ({failure!r:.200})"
    if reason is not None:
        name = f"{kernel} with sinks" if has_sinks else active if active and kernel == FLASH else kernel
        logger.warning(f"Attention runs without the variable-length kernel of {name}, because {reason}.")
    return reason is None


def _error(
    kernel: str,
    has_sinks: bool,
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    key_heads: int,
    width: int,
    window: int | None,
) -> Tensor:
    """The largest relative error of the output and the gradients, for a row of 7 tokens and a branch of 2."""
    rows = torch.tensor([[1, 1, 1, 1, 1, 2, 2], [1, 1, 1, 1, 1, 3, 3]])
    packed, generator = PackedBatch(rows, rows), torch.Generator().manual_seed(0)
    shapes = [(9, heads, width), (9, key_heads, width), (9, key_heads, width), (heads,), (9, heads, width)]
    query, key, value, sinks, gradient = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    ragged = packed.token_index.flatten().to(device)
    inputs = [each.requires_grad_() for each in [query, key, value] + [sinks] * has_sinks]
    found = attention(kernel, query, key[ragged], value[ragged], packed, window, 0.1, sinks if has_sinks else None)

    distance = packed.position_ids.T - packed.position_ids
    visible = (distance >= 0) & (distance < (window or 7))
    visible[5:7, 7:] = visible[7:, 5:7] = False
    q, k, v = (each.float().repeat_interleave(heads // each.shape[1], dim=1).transpose(0, 1) for each in inputs[:3])
    logits = (0.1 * q @ k.mT).masked_fill(~visible.to(device), -torch.inf)
    logits = torch.cat([logits, sinks.float()[:, None, None].expand(-1, 9, int(has_sinks))], dim=-1)
    expected = (logits.softmax(-1)[..., :9] @ v).transpose(0, 1).to(dtype)
    results = ((output, *torch.autograd.grad(output, inputs, gradient)) for output in (found, expected))
    return torch.stack([(a - b).float().norm() / b.float().norm() for a, b in zip(*results, strict=True)]).max()
