"""Implicit language Q-learning (Snell et al. 2022, arXiv 2206.11871).

Tensors are [episodes, actions], or [heads, episodes, actions] where they come from the Q heads. `mask` is true from a
row's start to its last action. Each loss has an entry for each action, in fp32.
"""

import torch
from torch import Tensor

from .advantages import following

_LARGEST_WEIGHT = 100.0  # As in implicit Q-learning, whose weights would otherwise overflow.


def q_learning_loss(qs: Tensor, values: Tensor, rewards: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """The squared distance, summed over heads, from the reward plus the value of the state before the next action."""
    targets = rewards + gamma * following(torch.where(mask, values.detach().float(), 0.0))
    return (qs.float() - targets).square().sum(0)


def expectile_loss(values: Tensor, target_q: Tensor, tau: float) -> Tensor:
    """The squared error, weighted by `tau` where the value is below `target_q` and by 1 - `tau` where it is above."""
    gap = target_q.detach().float() - values.float()
    return torch.where(gap > 0, tau, 1 - tau) * gap.square()


def conservative_loss(q_log_probs: Tensor) -> Tensor:
    """CQL: the cross-entropy of the action under a softmax of Q, summed over heads. It keeps unseen actions' Q low."""
    return -q_log_probs.float().sum(0)


def advantage_weighted_loss(log_probs: Tensor, target_q: Tensor, values: Tensor, beta: float) -> Tensor:
    """AWAC: the policy's cross-entropy times exp(`beta` x advantage). With a `beta` of 0 it is plain imitation."""
    weights = (beta * (target_q - values).detach().float()).exp().clamp(max=_LARGEST_WEIGHT)
    return -weights * log_probs.float()
