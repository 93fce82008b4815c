"""The two steps of `softmax.py` as Triton kernels, which read each logit once and make no fp32 copy.

A program takes one token. Memory bounds both kernels, so they compute every term but the summary's whether or not it
is wanted. With that, and with no argument that counts tokens, there is next to nothing to compile a second time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .softmax import Softmax

BLOCK = 4096
WARPS = 8


def update_statistics_(softmax: Softmax, statistics: Tensor, logits: Tensor, targets: Tensor) -> None:
    """See `softmax.update_statistics_`."""
    _launch(statistics_kernel, softmax, statistics, logits, targets, int(softmax.finds_argmax))


def write_gradient_(softmax: Softmax, coefficients: Tensor, logits: Tensor, targets: Tensor, out: Tensor) -> None:
    """See `softmax.write_gradient_`."""
    _launch(gradient_kernel, softmax, coefficients, logits, targets, out, out.stride(0))


def _launch(
    kernel: triton.JITFunction, softmax: Softmax, by_token: Tensor, logits: Tensor, targets: Tensor, *rest: Tensor | int
) -> None:
    (tokens, columns), (inner, outer) = logits.shape, map(float, softmax.factors)
    tile = (by_token, logits, logits.stride(0), columns, targets, inner, outer)
    if tokens:
        with torch.cuda.device_of(logits):  # Triton launches on the current device, wherever its arguments are.
            kernel[(tokens,)](*tile, *rest, CAPPED=softmax.cap is not None, BLOCK=BLOCK, num_warps=WARPS)


@triton.jit
def _squashed(logits: tl.tensor, inner: float, CAPPED: tl.constexpr) -> tl.tensor:
    """z without its outer factor, in fp32."""
    values = logits.to(tl.float32)
    if CAPPED:
        values = 2 * tl.sigmoid(2 * inner * values) - 1  # tanh, which only vendors' libraries have.
    return values


@triton.jit(do_not_specialize=["summary"])
def statistics_kernel(
    statistics: tl.tensor,
    logits: tl.tensor,
    stride: int,
    columns: int,
    targets: tl.tensor,
    inner: float,
    outer: float,
    summary: int,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Update one token's (peak, mass, moment, picked, total), and with a `summary` its (squares, offset)."""
    token = tl.program_id(0).to(tl.int64)
    statistics += (5 + 2 * summary) * token
    logits += stride * token
    peak, mass, moment = tl.load(statistics), tl.load(statistics + 1), tl.load(statistics + 2)
    total, target = tl.load(statistics + 4), tl.load(targets + token)
    squares, offset = tl.load(statistics + 5, summary != 0, 0.0), tl.load(statistics + 6, summary != 0, 0.0)
    for start in range(0, columns, BLOCK):
        places = start + tl.arange(0, BLOCK)
        inside = places < columns
        z = outer * _squashed(tl.load(logits + places, mask=inside, other=0.0), inner, CAPPED)
        total += tl.sum(z)
        z = tl.where(inside, z, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(z))
        shifted, shift = z - new_peak, peak - new_peak
        weights, decay = tl.exp(shifted), tl.exp(shift)
        moment = decay * moment + decay * shift * mass + tl.sum(weights * tl.maximum(shifted, -1e3))
        mass = decay * mass + tl.sum(weights)
        if summary != 0:
            squares = decay * decay * squares + tl.sum(weights * weights)
            offset = tl.where(new_peak > peak, (start + tl.argmax(z, 0) - target).to(tl.float32), offset)
        peak = new_peak
    tl.store(statistics, peak)
    tl.store(statistics + 1, mass)
    tl.store(statistics + 2, moment)
    tl.store(statistics + 4, total)
    tl.store(statistics + 5, squares, summary != 0)
    tl.store(statistics + 6, offset, summary != 0)
    if (target >= 0) & (target < columns):
        tl.store(statistics + 3, outer * _squashed(tl.load(logits + target), inner, CAPPED))


@triton.jit
def gradient_kernel(
    coefficients: tl.tensor,
    logits: tl.tensor,
    stride: int,
    columns: int,
    targets: tl.tensor,
    inner: float,
    outer: float,
    out: tl.tensor,
    out_stride: int,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write one token's gradient from its (peak, base, slope, at_target, everywhere)."""
    token = tl.program_id(0).to(tl.int64)
    coefficients += 5 * token
    logits += stride * token
    out += out_stride * token
    peak, base, slope = tl.load(coefficients), tl.load(coefficients + 1), tl.load(coefficients + 2)
    at_target, everywhere, target = tl.load(coefficients + 3), tl.load(coefficients + 4), tl.load(targets + token)
    for start in range(0, columns, BLOCK):
        places = start + tl.arange(0, BLOCK)
        inside = places < columns
        squashed = _squashed(tl.load(logits + places, mask=inside, other=float("-inf")), inner, CAPPED)
        shifted = outer * squashed - peak
        gradient = tl.exp(shifted) * (base + slope * tl.maximum(shifted, -1e3))
        gradient += tl.where(places == target, at_target, 0.0) + everywhere
        if CAPPED:
            gradient *= 1 - squashed * squashed
        tl.store(out + places, gradient.to(out.dtype.element_ty), mask=inside)
