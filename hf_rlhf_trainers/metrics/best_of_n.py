"""What the best of N samples is expected to score."""

from collections import Counter
from collections.abc import Sequence

import numpy as np


def expected_best(scores: Sequence[float], values: Sequence[float] | None = None) -> np.ndarray:
    """[K] the mean of the highest score over all subsets of N = 1 ... K of one prompt's K responses.

    That is an unbiased estimate for N new samples, and does not depend on the responses' order. With `values`, such
    as human ratings, it is the value of the response that `scores` picks. Equal scores are picked equally often.
    """
    count = len(scores)
    _, level, ties = np.unique(scores, return_inverse=True, return_counts=True)
    ascending = np.repeat(np.bincount(level, scores if values is None else values) / ties, ties)
    # The chance that N draws all come from the i lowest is C(i, N) / C(K, N), here as a product that cannot overflow.
    drawn = np.arange(count)[:, None]
    all_among = np.cumprod((np.arange(count + 1) - drawn).clip(min=0) / (count - drawn), axis=0)
    return np.diff(all_among) @ ascending


def best_of_n(scores: Sequence[Sequence[float]], values: Sequence[Sequence[float]] | None = None) -> dict[int, float]:
    """The mean of `expected_best` over prompts, by N. It is empty if no prompt has several responses.

    N goes up to the `usual_count`. Prompts with fewer responses are left out, so that every N has the same prompts.
    """
    if not (count := usual_count(scores)):
        return {}
    rows = zip(scores, scores if values is None else values, strict=True)
    curves = [expected_best(own, worth)[:count] for own, worth in rows if len(own) >= count]
    return dict(enumerate(np.mean(curves, axis=0).tolist(), 1))


def usual_count(scores: Sequence[Sequence[float]]) -> int:
    """The commonest number of responses among prompts that have several, the lower of equally common ones; or 0."""
    counts = Counter(len(own) for own in scores if len(own) > 1)
    return max(sorted(counts), key=counts.__getitem__, default=0)
