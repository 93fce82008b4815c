"""The loss of KTO (arXiv 2402.01306), for responses that are each desirable or undesirable by themselves."""

import torch
from torch import Tensor


def kto_loss(
    log_ratios: Tensor,
    labels: Tensor,
    kl: Tensor | float,
    beta: float,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
) -> Tensor:
    """Each response's loss, [responses] in fp32.

    Args:
        log_ratios: [responses] the policy's log-probability minus the reference's.
        labels: [responses] 1 if desirable, and 0 if not.
        kl: The point that a desirable response should lie above, and an undesirable one below. With 0 this is the
            unpaired APO-zero loss (arXiv 2408.06266).
    """
    labels = labels.float()
    gains = (2 * labels - 1) * beta * (log_ratios.float() - kl)
    return (labels * desirable_weight + (1 - labels) * undesirable_weight) * torch.sigmoid(-gains)
