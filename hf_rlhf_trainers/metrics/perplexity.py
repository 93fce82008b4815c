"""Perplexity."""

import math


def perplexity(nll: float, tokens: int) -> float:
    """The perplexity of `tokens` labels whose negative log-likelihoods sum to `nll`; infinite if it overflows."""
    try:
        return math.exp(nll / tokens)
    except OverflowError:
        return math.inf
