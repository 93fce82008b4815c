"""The load-balancing loss of a mixture of experts (Fedus et al. 2021, arXiv 2101.03961)."""

from collections.abc import Sequence

import torch
from torch import Tensor


def router_aux_loss(router_logits: Sequence[Tensor], experts_per_token: int, weights: Tensor) -> Tensor:
    """The number of experts times the sum, over experts, of the share of tokens and the share of probability.

    Both shares are taken over all layers together, as transformers does, so an even load costs `experts_per_token`.

    Args:
        router_logits: For each layer, [tokens, experts].
        experts_per_token: How many experts a token is sent to.
        weights: [tokens] how often each token counts; 0 for padding.
    """
    probabilities = torch.stack([logits.to(weights.device) for logits in router_logits]).softmax(-1, torch.float32)
    chosen = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(experts_per_token).indices, 1.0)
    shares = (weights.float() / weights.sum())[:, None]
    load, importance = ((values.mean(0) * shares).sum(0) for values in (chosen, probabilities))
    return probabilities.shape[-1] * (load * importance).sum()
