"""What DPO's variants make of log-probabilities and log-ratios before any loss compares them."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

F_DIVERGENCES = ("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence")
_LARGEST_EXPONENT = 80.0  # fp32 overflows at 88.


def f_divergence_scores(log_ratios: Tensor, kind: str, alpha: float) -> Tensor:
    """The divergence's derivative f'(u) at the probability ratios u, less f'(1) (Wang et al. 2023, arXiv 2309.16240).

    Args:
        log_ratios: log u, of any shape.
        kind: One of `F_DIVERGENCES`.
        alpha: For `alpha_divergence`, which is the forward KL divergence at 0 and the reverse one at 1.
    """
    if kind == "js_divergence":
        return math.log(2) + logsigmoid(log_ratios)
    power = {"reverse_kl": 1.0, "forward_kl": 0.0, "alpha_divergence": alpha}[kind] - 1
    return (power * log_ratios).clamp(max=_LARGEST_EXPONENT).expm1() / power if power else log_ratios


def length_discounts(lengths: Tensor, alpha: float) -> Tensor:
    """LD-DPO's weights: 1 as far as a pair's shorter response goes, then `alpha` (Liu et al. 2024, arXiv 2409.06411).

    Args:
        lengths: [2 x pairs] the tokens of every pair's first response, and then of every second one.
        alpha: The weight of the tokens after that.

    Returns:
        [2 x pairs, the most tokens] in fp32.
    """
    shared = lengths.view(2, -1).amin(0).repeat(2)
    return torch.where(torch.arange(int(lengths.max()), device=lengths.device) < shared[:, None], 1.0, alpha)


def on_policy_weights(log_probs: Tensor, log_sum_sq_probs: Tensor, lengths: Tensor) -> Tensor:
    """WPO's weights: how typical of the policy each response is (Zhou et al. 2024, arXiv 2406.11827).

    That is the geometric mean of its tokens' probabilities, each over what a sampled token would have on average.

    Args:
        log_probs: [responses, tokens], and 0 at padding.
        log_sum_sq_probs: Like `log_probs`, the log of the sum of each distribution's squared probabilities.
        lengths: [responses] their tokens.

    Returns:
        [responses] without gradient.
    """
    return ((log_probs.detach() - log_sum_sq_probs).sum(1) / lengths.clamp(min=1)).exp()
