"""The rows in which a model and the labels disagree."""

from typing import NamedTuple

import numpy as np

from .calibration import sigmoid
from .examples import Example, Examples


class Mistake(NamedTuple):
    """A row's worst comparison under one model. `chosen` and `rejected` are indices into its responses."""

    model: str
    example: Example
    chosen: int
    rejected: int
    chosen_score: float
    rejected_score: float

    @property
    def confidence(self) -> float:
        """The chance that the model gives the rejected response of being the better."""
        return float(sigmoid(np.array(self.rejected_score - self.chosen_score)))

    def as_row(self) -> dict[str, object]:
        """The row's own columns, and beside them `mistake`. No column of the user's is overwritten."""
        example, key = self.example, "mistake"
        while key in example.row:
            key += "_"
        found = {"model": self.model, "row": example.place, "confidence": self.confidence}
        found |= {"chosen_score": self.chosen_score, "rejected_score": self.rejected_score, "prompt": example.prompt}
        found |= {"chosen": example.responses[self.chosen], "rejected": example.responses[self.rejected]}
        return {**example.row, key: found}


def find_mistakes(examples: Examples, scores: np.ndarray, model: str) -> list[Mistake]:
    """Each row in which a better response does not score higher, the most confident first."""
    gaps, mistakes = examples.gaps(scores), dict[int, Mistake]()
    for index in np.argsort(gaps, kind="stable")[: (gaps <= 0).sum()]:
        if (row := examples.owners[index]) not in mistakes:
            sides = np.array([examples.better[index], examples.worse[index]])
            within = (sides - examples.starts[row]).tolist()
            mistakes[row] = Mistake(model, examples.items[row], *within, *scores[sides].tolist())
    return list(mistakes.values())
