"""Losses of a language model on preferences, besides Bradley-Terry's. Every tensor has an entry for each comparison."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def hinge_loss(chosen: Tensor, rejected: Tensor, margin: Tensor | float = 0.0) -> Tensor:
    """How far the chosen reward is from leading by 1 + `margin` (Liu et al. 2023, arXiv 2309.06657)."""
    return (1 + margin - chosen.float() + rejected.float()).relu()


def ipo_loss(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """The squared distance of two log-ratios' gap from 1 / (2 `beta`) (Azar et al. 2023, arXiv 2310.12036)."""
    return (chosen.float() - rejected.float() - 1 / (2 * beta)).square()


def odds_ratio_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """Minus the log-sigmoid of the log odds ratio, from log-probabilities (Hong et al. 2024, arXiv 2403.07691)."""
    return -logsigmoid(_log_odds(chosen) - _log_odds(rejected))


def _log_odds(log_probs: Tensor) -> Tensor:
    log_probs = log_probs.float().clamp(max=-torch.finfo(torch.float32).eps)  # Certainty has infinite odds.
    return log_probs - (-log_probs.expm1()).log()
