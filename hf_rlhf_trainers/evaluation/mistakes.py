"""The rows in which a model and the labels disagree."""

from typing import NamedTuple

import numpy as np

from .calibration import sigmoid
from .examples import Example, Examples, Part


class Mistake(NamedTuple):
    """A row's worst comparison under one model. `rival` is the rejected response's row, which may be the same."""

    model: str
    example: Example
    rival: Example
    chosen: Part
    rejected: Part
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
        found |= {"chosen": self.chosen, "rejected": self.rejected}
        found |= {} if self.rival is example else {"rejected_row": self.rival.place}
        return {**example.row, key: found}


def find_mistakes(examples: Examples, scores: np.ndarray, model: str) -> list[Mistake]:
    """Each row in which a better response does not score higher, the most confident first."""
    gaps, mistakes = examples.gaps(scores), dict[int, Mistake]()
    responses = [response for each in examples.items for response in each.responses]
    for index in np.argsort(gaps, kind="stable")[: (gaps <= 0).sum()]:
        if (row := examples.owners[index]) not in mistakes:
            better, worse = examples.better[index], examples.worse[index]
            rows = examples.items[row], examples.items[examples.rows[worse]]
            mistakes[row] = Mistake(
                model, *rows, responses[better], responses[worse], *scores[[better, worse]].tolist()
            )
    return list(mistakes.values())
