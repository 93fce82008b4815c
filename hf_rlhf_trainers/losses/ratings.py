"""Regression on ratings. A rating that is missing is NaN."""

import torch
from torch import Tensor


def rating_loss(predictions: Tensor, ratings: Tensor) -> Tensor:
    """The squared errors in fp32, like both arguments [..., attributes]. A missing rating gives 0, and no gradient."""
    # The error is masked before it is squared, or the gradient would be 0 times NaN.
    return torch.where(ratings.isnan(), 0, predictions.float() - ratings.float()).square()
