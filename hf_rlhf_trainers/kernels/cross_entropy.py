"""Labels, and the cross-entropy of logits that a model has already formed."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

IGNORE_INDEX = -100
"""The label of a position that carries no loss."""


def row_nll(logits: Tensor, targets: Tensor) -> Tensor:
    """Sum the loss of each row of `logits` [rows, length, vocabulary] at `targets` [rows, length], giving [rows]."""
    rows = zip(logits, targets.to(logits.device), strict=True)  # One row at a time bounds the fp32 copy.
    return torch.stack([cross_entropy(row.float(), ids, reduction="sum") for row, ids in rows])
