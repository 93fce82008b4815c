"""PPO's clipped losses (Schulman et al. 2017, arXiv 1707.06347). Every tensor has an entry for each action."""

import torch
from torch import Tensor


def clipped_policy_loss(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None
) -> tuple[Tensor, Tensor]:
    """Each action's loss in fp32, and whether the clip took its gradient away. `clip_high` is for a rising ratio."""
    ratio = (log_probs.float() - old_log_probs).exp()
    kept = ratio.clamp(1 - clip, 1 + (clip if clip_high is None else clip_high))
    plain, clipped = -advantages * ratio, -advantages * kept
    return torch.where(clipped > plain, clipped, plain), clipped > plain


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Half the larger squared error of a value and of that value kept within `clip` of the old one; and which."""
    kept = values.float().clamp(old_values - clip, old_values + clip)
    plain, clipped = ((each - returns).square() / 2 for each in (values.float(), kept))
    return torch.where(clipped > plain, clipped, plain), clipped > plain


def kl_estimate(log_probs: Tensor, other_log_probs: Tensor) -> Tensor:
    """Never negative, and on average the KL divergence from the other distribution of the one that drew the actions."""
    log_ratio = other_log_probs.float() - log_probs.float()
    return log_ratio.expm1() - log_ratio


def update_metrics(log_probs: Tensor, old_log_probs: Tensor) -> dict[str, Tensor]:
    """For the logs, how far the policy has moved since it sampled: the probability ratio and the approximate KL."""
    log_probs = log_probs.detach()
    return {"ratio": (log_probs - old_log_probs).exp(), "update_kl": kl_estimate(old_log_probs, log_probs)}
