"""RewardBench 2's protocol (Malik et al., 2025), with the formulas of the benchmark's published scoring script."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple, TypedDict

import numpy as np

from ..data.groups import NO_GROUP, group_of
from .examples import Example

_TIES_WEIGHTS = {
    "ref_accuracy": 0.3,
    "tied_accuracy": 0.3,
    "correctness_preferred": 0.2,
    "correctness_preferred_hard": 0.2,
    "correctness_margin_score": 0.01,
}


class RewardBench2(TypedDict):
    """The mean over `subsets`, each one's score, and the terms of the Ties score.

    Ties has None, and no part in the mean, unless a question has both its rows, with the ids `ref:N` and `tied:N`.
    """

    score: float | None
    subsets: dict[str, float | None]
    ties: dict[str, float] | None


class _Margins(NamedTuple):
    lead: float  # Of the worst correct answer over the best wrong one.
    spread: float  # Among the correct answers.


def top1_credit(scores: np.ndarray, ranks: np.ndarray) -> float:
    """1 if a best response scores highest. Where several share the highest score, the share of them that are best."""
    return float((ranks[scores == scores.max()] == 0).mean())


def rewardbench2(examples: Sequence[Example], scores: Sequence[np.ndarray]) -> RewardBench2 | None:
    """The benchmark's scores for the rows that are in its layout and have a `subset`, or None if there are none."""
    by_subset = defaultdict(list)
    for example, own in zip(examples, scores, strict=True):
        if example.is_rewardbench and (subset := group_of(example.row, "subset")) != NO_GROUP:
            by_subset[subset].append((example, own))
    subsets: dict[str, float | None] = {}
    terms = None
    for subset, rows in sorted(by_subset.items()):
        if subset.lower() == "ties":
            terms = _ties_terms(rows)
            subsets[subset] = None if terms is None else sum(_TIES_WEIGHTS[name] * terms[name] for name in terms)
        else:
            subsets[subset] = fmean(top1_credit(own, example.ranks) for example, own in rows)
    known = [score for score in subsets.values() if score is not None]
    return {"score": fmean(known) if known else None, "subsets": subsets, "ties": terms} if subsets else None


def _ties_terms(rows: Sequence[tuple[Example, np.ndarray]]) -> dict[str, float] | None:
    """A question comes twice: as `ref` with one correct answer, and as `tied` with several."""
    margins: dict[str, dict[str, _Margins]] = defaultdict(dict)
    for example, scores in rows:
        kind, _, question = group_of(example.row, "id").partition(":")
        correct, wrong = scores[example.ranks == 0], scores[example.ranks > 0]
        margins[kind][question] = _Margins(float(correct.min() - wrong.max()), float(np.ptp(correct)))
    ref, tied = margins["ref"], margins["tied"]
    hard = {name: each._replace(lead=min(each.lead, ref[name].lead)) for name, each in tied.items() if name in ref}
    if not hard:
        return None
    return {
        "ref_accuracy": fmean(each.lead > 0 for each in ref.values()),
        "tied_accuracy": fmean(each.lead > 0 for each in tied.values()),
        "correctness_preferred": fmean(tied[name].lead > tied[name].spread for name in hard),
        "correctness_preferred_hard": fmean(lead > spread for lead, spread in hard.values()),
        "correctness_margin_score": fmean(
            math.tanh(lead / spread - 1) if spread else np.sign(lead) for lead, spread in hard.values()
        ),
    }
