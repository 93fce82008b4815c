"""What is measured, in the shape of `results.json`."""

from collections.abc import Mapping
from itertools import combinations
from typing import NamedTuple, TypedDict

import numpy as np

from ..metrics.best_of_n import best_of_n
from .calibration import Calibration, calibration
from .examples import Examples
from .rewardbench import RewardBench2, rewardbench2, top1_credit
from .significance import SIGNIFICANCE, difference_interval, share_interval, sign_flip_p_value


class Scored(NamedTuple):
    """One model's `scores` [responses], with the other fields of its `Inputs`."""

    scores: np.ndarray
    lengths: np.ndarray
    unit: str
    notes: list[str]


class Share(TypedDict):
    """The share of comparisons in which the better response scores strictly higher, with its 95% interval."""

    accuracy: float
    interval: list[float]
    comparisons: int
    prompts: int


class Accuracy(Share):
    """A `Share` with top-1 accuracy, and the accuracy of always choosing the longer response."""

    top1_accuracy: float
    top1_interval: list[float]
    longer_accuracy: float


class LengthBias(TypedDict):
    """Accuracy by the better response's length, and Pearson's correlation of score and length."""

    unit: str
    better_is_longer: Share | None
    better_is_shorter: Share | None
    same_length: Share | None
    correlation: float | None
    correlation_within_prompts: float | None


class BestOfN(TypedDict):
    """The expected score of the best of `n` responses, and the expected `label` of that pick if rows have labels."""

    n: int
    score: float
    label: float | None


class ModelResults(TypedDict):
    """One model's results. Fields that need preference labels are None or empty if the data has none."""

    overall: Accuracy | None
    groups: dict[str, Accuracy]
    rewardbench2: RewardBench2 | None
    calibration: Calibration | None
    length: LengthBias
    best_of_n: list[BestOfN]
    notes: list[str]


class Lead(TypedDict):
    """One model's accuracy minus another's, on the same comparisons."""

    difference: float
    interval: list[float]
    p_value: float


class Difference(Lead):
    """How far `model` leads `baseline`. `significant` allows for the number of pairs of models."""

    model: str
    baseline: str
    significant: bool
    groups: dict[str, Lead]


class Results(TypedDict):
    """The whole of `results.json`. `has_rankings` says whether any prompt has more than two ranked responses."""

    data: str
    group_by: str | None
    rows: int
    has_rankings: bool
    notes: list[str]
    models: dict[str, ModelResults]
    differences: list[Difference]


def measure(examples: Examples, models: Mapping[str, Scored]) -> Results:
    """Judge each model, and compare each with those before it."""
    wins = {name: (examples.gaps(each.scores) > 0).astype(int) for name, each in models.items()}
    pairs = list(combinations(models, 2)) if len(examples.owners) else []
    differences: list[Difference] = []
    for baseline, model in pairs:
        leads = wins[model] - wins[baseline]
        lead = _lead(examples, leads, np.arange(len(leads)))
        by_group = {name: _lead(examples, leads, among) for name, among in examples.groups.items()}
        is_real = lead["p_value"] < SIGNIFICANCE / len(pairs)
        differences.append({"model": model, "baseline": baseline, **lead, "significant": is_real, "groups": by_group})
    return {
        "data": examples.name,
        "group_by": examples.group_by,
        "rows": len(examples.items),
        "has_rankings": bool((np.bincount(examples.contests) > 1).any()),
        "notes": examples.notes,
        "models": {name: _model_results(examples, each) for name, each in models.items()},
        "differences": differences,
    }


def within_prompts(examples: Examples, values: np.ndarray) -> np.ndarray:
    """Each candidate's value less the mean for its prompt. Preferences say nothing about a prompt's own level."""
    return np.concatenate([values[own] - values[own].mean() for own in examples.candidates])


def _model_results(examples: Examples, scored: Scored) -> ModelResults:
    gaps, longer_by = examples.gaps(scored.scores), examples.gaps(scored.lengths)

    def share(among: np.ndarray) -> Share:
        wins, counts = examples.by_prompt(gaps[among] > 0, examples.owners[among])
        accuracy, interval = float(wins.sum() / len(among)), share_interval(wins, counts)
        return {"accuracy": accuracy, "interval": interval, "comparisons": len(among), "prompts": len(counts)}

    def accuracy(among: np.ndarray) -> Accuracy:
        credits, rows = _top1_credits(examples, scored.scores, among)
        return {
            **share(among),
            "top1_accuracy": float(credits.mean()),
            "top1_interval": share_interval(*examples.by_prompt(credits, rows)),
            "longer_accuracy": float((longer_by[among] > 0).mean()),
        }

    longer, shorter, same = (np.flatnonzero(np.sign(longer_by) == sign) for sign in (1, -1, 0))
    centred = (within_prompts(examples, each) for each in (scored.lengths, scored.scores))
    return {
        "overall": accuracy(np.arange(len(gaps))) if len(gaps) else None,
        "groups": {name: accuracy(among) for name, among in examples.groups.items()},
        "rewardbench2": rewardbench2(examples.items, examples.by_row(scored.scores)),
        "calibration": calibration(gaps) if len(gaps) else None,
        "length": {
            "unit": scored.unit,
            "better_is_longer": share(longer) if len(longer) else None,
            "better_is_shorter": share(shorter) if len(shorter) else None,
            "same_length": share(same) if len(same) else None,
            "correlation": _correlation(scored.lengths, scored.scores),
            "correlation_within_prompts": _correlation(*centred),
        },
        "best_of_n": _best_of_n(examples, scored.scores),
        "notes": scored.notes,
    }


def _top1_credits(examples: Examples, scores: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The credit for each pick from the responses in these comparisons, and a row that has its prompt."""
    _, starts = np.unique(examples.contests[among], return_index=True)
    credits = []
    for own in np.split(among, starts[1:]):
        responses = np.union1d(examples.better[own], examples.worse[own])
        credits.append(top1_credit(scores[responses], examples.merits[responses].max() - examples.merits[responses]))
    return np.array(credits), examples.owners[among[starts]]


def _lead(examples: Examples, leads: np.ndarray, among: np.ndarray) -> Lead:
    sums, counts = examples.by_prompt(leads[among], examples.owners[among])
    interval, p_value = difference_interval(sums, counts), sign_flip_p_value(sums)
    return {"difference": float(leads[among].mean()), "interval": interval, "p_value": p_value}


def _best_of_n(examples: Examples, scores: np.ndarray) -> list[BestOfN]:
    candidates = [scores[own].tolist() for own in examples.candidates]
    picked = best_of_n(candidates, [examples.labels[own].tolist() for own in examples.candidates])
    return [
        {"n": n, "score": best, "label": None if np.isnan(picked[n]) else picked[n]}
        for n, best in best_of_n(candidates).items()
    ]


def _correlation(first: np.ndarray, second: np.ndarray) -> float | None:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else None
