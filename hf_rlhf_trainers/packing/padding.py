"""Reading and moving the real tokens of padded rows."""

import torch
from torch import Tensor


def at_last_token(values: Tensor, real: Tensor) -> Tensor:
    """Pick from `values` [rows, width] at the last position where `real` [rows, width] is true."""
    last = (real * torch.arange(real.shape[1], device=real.device)).argmax(1, keepdim=True)
    return values.gather(1, last).squeeze(1)


def padding_last(values: Tensor, real: Tensor) -> Tensor:
    """Move each row's real entries of `values` [rows, width] to its start; [rows, the longest row's length]."""
    return values.gather(1, (~real).byte().argsort(dim=1, stable=True)[:, : int(real.sum(1).max())])


def in_place_of(real: Tensor, values: Tensor) -> Tensor:
    """Undo `padding_last` for `values` [rows, length, ...], giving [rows, width, ...] with 0 at padding."""
    rows = torch.arange(len(real), device=values.device)[:, None]
    moved = values[rows, (real.cumsum(1) - 1).clamp(min=0).to(values.device)]
    return moved.masked_fill(~real.to(values.device).view(*real.shape, *[1] * (values.dim() - 2)), 0)
