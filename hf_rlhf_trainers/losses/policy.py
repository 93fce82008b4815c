"""A policy's losses. Tensors have an entry for each action, and a `log_ratio` is to the policy that sampled."""

import math

import torch
from torch import Tensor

IMPORTANCE_SAMPLING_MODES = ("sequence_mask", "sequence_truncate", "token_mask", "token_truncate")
_SMALLEST_LOG_RATIO, _LARGEST_LOG_RATIO = math.log(1e-8), 20.0


def clipped_policy_loss(
    log_ratio: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None, cap: float | None = None
) -> tuple[Tensor, Tensor]:
    """PPO's loss (Schulman et al. 2017, arXiv 1707.06347) in fp32, and whether the clip took its gradient away.

    `clip_high` is for a rising ratio. `cap` bounds the ratio of a bad action too (arXiv 2505.07291).
    """
    ratio = log_ratio.float().exp()
    kept = ratio.clamp(1 - clip, 1 + (clip if clip_high is None else clip_high))
    plain, clipped = -advantages * (ratio if cap is None else ratio.clamp(max=cap)), -advantages * kept
    return torch.where(clipped > plain, clipped, plain), clipped > plain


def cispo_loss(log_probs: Tensor, log_ratio: Tensor, advantages: Tensor, cap: float) -> tuple[Tensor, Tensor]:
    """REINFORCE weighed by the ratio up to `cap` (arXiv 2506.13585), and whether a good action's weight was capped."""
    ratio = log_ratio.detach().float().exp()
    return -ratio.clamp(max=cap) * advantages * log_probs.float(), (ratio > cap) & (advantages > 0)


def sapo_loss(log_ratio: Tensor, advantages: Tensor, positive: float, negative: float) -> Tensor:
    """A sigmoid in place of the clip (arXiv 2511.20347), as steep as the temperature for the advantage's sign."""
    temperature = torch.where(advantages > 0, positive, negative)
    return -advantages * 4 / temperature * torch.sigmoid(temperature * log_ratio.float().expm1())


def vespo_weights(log_ratio: Tensor, power: Tensor, decay: Tensor) -> Tensor:
    """VESPO's constant weight for REINFORCE (arXiv 2602.10693): `w ** power * exp(decay * (1 - w))`.

    `w` is a row's whole ratio. `log_ratio` is [rows, actions] with 0 at padding, and the rest [rows, 1 or actions].
    """
    each = log_ratio.detach().float().clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
    whole = each.sum(1, keepdim=True).clamp(_SMALLEST_LOG_RATIO, _LARGEST_LOG_RATIO)
    return (power * whole - decay.clamp(min=1e-4) * whole.expm1()).exp()


def is_near_sampler(log_ratio: Tensor, advantages: Tensor, mask: Tensor, threshold: float) -> Tensor:
    """False for a bad action in a row whose mean log-ratio has fallen below `-threshold` (arXiv 2512.02556)."""
    return (advantages >= 0) | (-sequence_log_ratio(log_ratio.detach(), mask) <= threshold)


def sequence_log_ratio(log_ratio: Tensor, mask: Tensor) -> Tensor:
    """Each row's mean under `mask` [rows, actions], at all its actions: GSPO's ratio (arXiv 2507.18071)."""
    mean = log_ratio.float().where(mask, 0).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
    return mean.expand_as(log_ratio)


def importance_weights(log_ratio: Tensor, mode: str, low: float | None, high: float | None) -> Tensor:
    """The ratio of each token or whole sequence, clamped to its bounds (`truncate`) or 0 beyond them (`mask`).

    `log_ratio` [rows, actions] is that of the trainer's policy to the sampler's, and is 0 at padding.
    """
    level, _, beyond = mode.partition("_")
    ratio = (log_ratio.sum(1, keepdim=True).expand_as(log_ratio) if level == "sequence" else log_ratio).float().exp()
    kept = ratio.clamp(low or 0.0, high)
    return kept if beyond == "truncate" else ratio.where(kept == ratio, 0)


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
