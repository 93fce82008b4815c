"""PPO's clipped losses (Schulman et al. 2017, arXiv 1707.06347). Every tensor has an entry for each action."""

import torch
from torch import Tensor


def clipped_policy_loss(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip: float
) -> tuple[Tensor, Tensor]:
    """Each action's loss in fp32, and whether the clip took its gradient away."""
    ratio = (log_probs.float() - old_log_probs).exp()
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip)
    return torch.where(clipped > plain, clipped, plain), clipped > plain


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Half the larger squared error of a value and of that value kept within `clip` of the old one; and which."""
    values = values.float()
    plain, clipped = (
        (each - returns).square() / 2 for each in (values, values.clamp(old_values - clip, old_values + clip))
    )
    return torch.where(clipped > plain, clipped, plain), clipped > plain
