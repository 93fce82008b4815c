"""The tile sizes and the kernels with which the vocabulary loss runs on each kind of device."""

import logging
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from .softmax import Softmax, initial_statistics, update_statistics_, write_gradient_

logger = logging.getLogger(__name__)


class Sizes(NamedTuple):
    """How the logits are divided.

    Attributes:
        tile_elements: The logits in a tile of the vocabulary.
        tile_step: A tile has a multiple of this many columns, because narrow or odd products are slow.
        block_tokens: The most tokens in a block whose gradient is formed in forward.
        chunk_tokens: The most tokens that a head other than a linear one is given at once.
        kept_bytes: The most logits that are kept for their gradient. The others are formed a second time.
    """

    tile_elements: int
    tile_step: int
    block_tokens: int
    chunk_tokens: int
    kept_bytes: int = 3 << 29

    def tiles(self, vocabulary: int, rows: int) -> list[slice]:
        """The columns of each tile of a matrix [rows, vocabulary]."""
        columns = max(self.tile_elements // max(rows, 1) // self.tile_step, 1) * self.tile_step
        return [slice(start, min(start + columns, vocabulary)) for start in range(0, vocabulary, columns)]


CPU_SIZES = Sizes(1 << 22, 1024, block_tokens=1024, chunk_tokens=1024)
"""A tile is small enough for malloc to reuse its memory, where a larger one would cost a page fault every 4 KB."""

ACCELERATOR_SIZES = Sizes(1 << 27, 4096, block_tokens=4096, chunk_tokens=2048)
"""A product takes much longer than its launch, and than rewriting the fp32 sum that it adds to."""


def add_product_(total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
    """Set `total`, in fp32 or the factors' dtype, to `beta * total + left @ right`. `beta` is 0 or 1."""
    if left.dtype == torch.bfloat16 != total.dtype:
        (total.add_ if beta else total.copy_)(left @ right)
    else:  # A sum over many tokens could overflow in fp16.
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=beta)


def fused_add_product_(total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
    """`add_product_` in one step, which only CUDA has."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=beta)
    else:
        torch.addmm(total, left, right, beta=beta, out_dtype=total.dtype, out=total)


class Backend(NamedTuple):
    """What the loss runs with. The default kernels are plain torch, and run anywhere."""

    sizes: Sizes
    update_statistics_: Callable[[Softmax, Tensor, Tensor, Tensor], None] = update_statistics_
    write_gradient_: Callable[[Softmax, Tensor, Tensor, Tensor, Tensor], None] = write_gradient_
    add_product_: Callable[[Tensor, Tensor, Tensor, int], None] = add_product_


def computing_dtype(tensor: Tensor) -> torch.dtype:
    """What autocast would make of `tensor`, for the kernels that it does not know."""
    device = tensor.device.type
    is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else tensor.dtype


def sizes_for(tensor: Tensor) -> Sizes:
    """The sizes that suit the device of `tensor`."""
    return CPU_SIZES if tensor.is_cpu else ACCELERATOR_SIZES


def backend_for(tensor: Tensor) -> Backend:
    """The fastest kernels that have shown that they are right for the device and dtype of `tensor`."""
    if tensor.is_cuda and not isinstance(tensor, FakeTensor):
        return tested_backend(tensor.device, tensor.dtype)
    return Backend(sizes_for(tensor))


@cache
def tested_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    """CUDA's kernels, less those that fail here. Triton needs a compiler and a driver that suit it."""
    backend = plain = Backend(ACCELERATOR_SIZES)
    for name, add_kernels in (("Triton", _with_triton), ("fused matrix products", _with_fused_products)):
        try:
            candidate = add_kernels(backend)
            pairs = zip(_trial(candidate, device, dtype), _trial(plain, device, dtype), strict=True)
            error = torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()
            reason = None if error <= max(2 * torch.finfo(dtype).eps, 1e-4) else f"its result is off by {error:.2%}"
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # Triton's errors have no common base.
            reason = f"it fails ({failure!r:.200})"
        if reason is None:
            backend = candidate
        else:
            logger.warning(f"The vocabulary loss runs without {name}, which is slower, because {reason}.")
    return backend


def _with_triton(backend: Backend) -> Backend:
    from . import softmax_triton as kernels

    return backend._replace(update_statistics_=kernels.update_statistics_, write_gradient_=kernels.write_gradient_)


def _with_fused_products(backend: Backend) -> Backend:
    return backend._replace(add_product_=fused_add_product_)


def _trial(backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Every kernel's results in fp32 on a small problem. It uses neither autograd nor a random generator."""
    tokens, widths = 4, (4112, 37)  # Triton compiles aligned rows apart. The first tile takes it two blocks.
    columns, rows = torch.arange(sum(widths), device=device), torch.arange(tokens, device=device)
    logits, targets = ((columns + rows[:, None]).sin() * (2 + columns / 1000) + 1).to(dtype), 1380 * rows
    results = []
    for cap in (None, 5.0):
        softmax = Softmax(
            1.5, cap, temperature=0.7, smoothing=0.3, entropy=True, entropy_gradient=True, summary=cap is None
        )
        tiles = list(zip(map(torch.clone, logits.split(widths, 1)), (targets, targets - widths[0]), strict=True))
        statistics = initial_statistics(targets, softmax.summary)
        for tile, places in tiles:
            backend.update_statistics_(softmax, statistics, tile, places)
        coefficients = softmax.coefficients(statistics, len(columns), rows + 1.0, 9.0 - rows)
        product = statistics.new_full((tokens, tokens), torch.nan)
        for number, (tile, places) in enumerate(tiles):
            backend.add_product_(product, tile[:, :32], tile[:, :32].T, number)
            backend.write_gradient_(softmax, coefficients, tile, places, tile)
            results.append(tile.float())
        results += [*statistics.unbind(1), product]
    return results
