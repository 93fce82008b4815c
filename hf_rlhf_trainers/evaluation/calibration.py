"""Whether a gap between two scores means what the Bradley-Terry model says: a win with chance `sigmoid(gap)`."""

from typing import TypedDict

import numpy as np

_BINS = 10


class Bin(TypedDict):
    """The comparisons within one range of confidence."""

    comparisons: int
    confidence: float
    accuracy: float


class Fit(TypedDict):
    """How well gaps predict wins at one temperature. `ece` is the expected calibration error."""

    log_loss: float
    ece: float
    bins: list[Bin]


class Calibration(Fit):
    """The fit of the scores as they are, and `at_temperature` that of the scores divided by `temperature`."""

    temperature: float | None
    at_temperature: Fit | None


def calibration(gaps: np.ndarray) -> Calibration:
    """From `gaps` [comparisons], each the better response's score less the worse one's."""
    temperature = best_temperature(gaps)
    scaled = None if temperature is None else _fit(gaps / temperature)
    return {**_fit(gaps), "temperature": temperature, "at_temperature": scaled}


def best_temperature(gaps: np.ndarray) -> float | None:
    """What to divide `gaps` by for the least log loss.

    Return None if there is no minimum: when no gap is negative, or when the mean gap is not positive.
    """
    if gaps.min() >= 0 or gaps.sum() <= 0:
        return None
    low, high = np.log(np.abs(gaps).mean()) + np.array([-40, 40])
    for _ in range(60):  # The loss has one minimum, so the sign of its slope says on which side that is.
        middle = (low + high) / 2
        is_too_high = (gaps * sigmoid(-gaps / np.exp(middle))).sum() > 0
        low, high = (low, middle) if is_too_high else (middle, high)
    return float(np.exp(low))


def sigmoid(gaps: np.ndarray) -> np.ndarray:
    """The chance of a win. No gap overflows."""
    return np.exp(-np.logaddexp(0, -gaps))


def _fit(gaps: np.ndarray) -> Fit:
    # The better response is always first, so confidence is that in the model's own pick. A tie is a coin toss.
    confidence, is_right = sigmoid(np.abs(gaps)), (np.sign(gaps) + 1) / 2
    place = ((2 * confidence - 1) * _BINS).astype(int).clip(0, _BINS - 1)
    bins = [
        Bin(comparisons=int(own.sum()), confidence=float(confidence[own].mean()), accuracy=float(is_right[own].mean()))
        for own in (place == each for each in np.unique(place))
    ]
    error = sum(each["comparisons"] * abs(each["accuracy"] - each["confidence"]) for each in bins) / len(gaps)
    return {"log_loss": float(np.logaddexp(0, -gaps).mean()), "ece": error, "bins": bins}
