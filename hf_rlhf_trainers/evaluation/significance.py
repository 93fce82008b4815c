"""Intervals and tests in which the prompt is the unit, since the comparisons of one prompt are not independent."""

import math

import numpy as np

SIGNIFICANCE = 0.05
_Z = 1.959963984540054  # The normal quantile for that level, on both sides.


def share_interval(wins: np.ndarray, counts: np.ndarray) -> list[float]:
    """Wilson's 95% interval for `wins.sum() / counts.sum()`, from each prompt's totals, [prompts] each.

    Its sample size is that of independent trials with the same variance. That is the number of prompts if each has
    one comparison, or if those of a prompt always agree.
    """
    total, prompts = counts.sum(), len(counts)
    share, size = wins.sum() / total, total**2 / np.square(counts).sum()
    if 0 < share < 1:
        # Add one prompt whose comparisons all agree. Otherwise a few similar prompts would give zero variance.
        observed, agreeing = np.square(wins - share * counts).sum() / total**2, share * (1 - share) / size
        size = share * (1 - share) * prompts / ((prompts - 1) * observed + agreeing)
    centre = (share + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
    radius = _Z * math.sqrt(share * (1 - share) / size + (_Z / (2 * size)) ** 2) / (1 + _Z**2 / size)
    return [float(centre - radius) if share > 0 else 0.0, float(centre + radius) if share < 1 else 1.0]


def difference_interval(leads: np.ndarray, counts: np.ndarray) -> list[float]:
    """A 95% interval for `leads.sum() / counts.sum()`, where a prompt's lead is one model's wins less the other's.

    As in Bonett and Price's interval for paired shares, one prompt is added in favour of each model.
    """
    usual = counts.mean()
    leads, counts = np.append(leads, [usual, -usual]), np.append(counts, [usual, usual])
    centre = leads.sum() / counts.sum()
    radius = _Z * math.sqrt(np.square(leads - centre * counts).sum()) / counts.sum()
    return np.clip([centre - radius, centre + radius], -1, 1).tolist()


def sign_flip_p_value(leads: np.ndarray) -> float:
    """The exact chance of so large a total lead, either way, if each prompt's were as likely to go to the other model.

    `leads` [prompts] are whole numbers. With one comparison a prompt, this is McNemar's exact test.
    """
    sizes, repeats = np.unique(np.abs(leads).astype(int), return_counts=True)
    total = int(sizes @ repeats)
    # One model's part of the total is a sum of independent terms, whose Fourier transforms multiply.
    turns = -2j * np.pi * np.fft.rfftfreq(total + 1)
    transform = np.ones_like(turns)
    for size, repeat in zip(sizes, repeats, strict=True):
        transform *= ((1 + np.exp(turns * size)) / 2) ** repeat
    chances = np.fft.irfft(transform, total + 1)
    return float(np.clip(2 * chances[: (total - abs(int(leads.sum()))) // 2 + 1].sum(), 0, 1))
