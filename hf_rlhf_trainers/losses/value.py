"""PPO's loss for a critic, with an entry for each token."""

import torch
from torch import Tensor


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Half the larger squared error of a value and of that value kept within `clip` of the old one; and which."""
    values = values.float()
    plain, clipped = (
        (each - returns).square() / 2 for each in (values, values.clamp(old_values - clip, old_values + clip))
    )
    return torch.where(clipped > plain, clipped, plain), clipped > plain
