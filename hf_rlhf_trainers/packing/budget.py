"""Dividing a batch into forward passes that each hold at most a budget of tokens.

A *unit* is the rows that must stay together, such as a comparison. Passes are lists of the units' indices.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from .packed_batch import common_prefix

Unit = Sequence[np.ndarray]
"""The token ids of some rows, without padding."""
Passes = list[list[int]]

_WORTH_KEEPING = 0.1  # Units that save less than this share of their tokens by being together are placed one by one.
_EVEN_ENOUGH = 0.01


class PassPlanner(ABC):
    """Subclasses are the ways in which a pass's tokens count. A unit that is over the budget gets a pass of its own."""

    @abstractmethod
    def size(self, units: Sequence[int]) -> int:
        """The tokens in a pass of these units."""

    @abstractmethod
    def fewest(self, budget: int) -> Passes:
        """Few passes, found by placing the largest units first."""

    def evenly(self, count: int, budget: int) -> Passes:
        """That many passes of about one size. `count` must be no less than `fewest` gives. Spare ones are empty."""
        passes = self.fewest(budget)
        too_small, enough = 0, min(budget, sum(map(self.size, passes)))
        while enough - too_small > max(1, _EVEN_ENOUGH * enough):
            trial = self.fewest(middle := (too_small + enough) // 2)
            if len(trial) <= count:
                passes, enough = trial, middle
            else:
                too_small = middle
        while len(passes) < count and (divisible := [each for each in passes if len(each) > 1]):
            passes.remove(largest := max(divisible, key=self.size))
            passes += [largest[: len(largest) // 2], largest[len(largest) // 2 :]]
        return passes + [[] for _ in range(count - len(passes))]

    def for_ranks(self, ranks: int, budget: int) -> list[Passes]:
        """Each rank's passes. All have equally many, those that run at the same time are alike, and so are the sums."""
        passes = self.fewest(budget)
        if ranks == 1:
            return [passes]
        passes = sorted(self.evenly(-(-len(passes) // ranks) * ranks, budget), key=self.size, reverse=True)
        dealt: list[Passes] = [[] for _ in range(ranks)]
        totals = np.zeros(ranks)
        for start in range(0, len(passes), ranks):
            for rank, units in zip(totals.argsort(kind="stable"), passes[start : start + ranks], strict=True):
                dealt[rank].append(units)
                totals[rank] += self.size(units)
        return dealt


class PaddedPlanner(PassPlanner):
    """A pass holds its rows times the longest of them, so rows of one length go together."""

    def __init__(self, units: Sequence[Unit]) -> None:
        self._rows, self._widths = [len(unit) for unit in units], [max(map(len, unit)) for unit in units]

    def size(self, units: Sequence[int]) -> int:
        return sum(self._rows[unit] for unit in units) * max((self._widths[unit] for unit in units), default=0)

    def fewest(self, budget: int) -> Passes:
        passes: Passes = []
        for unit in sorted(range(len(self._rows)), key=self._widths.__getitem__, reverse=True):
            if passes and self.size([*passes[-1], unit]) <= budget:
                passes[-1].append(unit)
            else:
                passes.append([unit])
        return passes


class PackedPlanner(PassPlanner):
    """A pass holds its rows' tokens without padding, and with `share_prefixes` a common prefix once.

    Units are sorted by their first rows. What those have in common is then the least that any neighbours between them
    have, and a run of units with one prefix is a *cluster*.
    """

    def __init__(self, units: Sequence[Unit], share_prefixes: bool = True) -> None:
        def shared(rows: Unit) -> list[int]:
            return [0, *(common_prefix(*pair) * share_prefixes for pair in pairwise(rows))]

        units = [sorted(unit, key=np.ndarray.tobytes) for unit in units]
        self._order = np.array(sorted(range(len(units)), key=lambda unit: units[unit][0].tobytes()))
        self._places = self._order.argsort()
        self._sizes = np.array([sum(map(len, units[unit])) - sum(shared(units[unit])) for unit in self._order])
        self._shared = np.array(shared([units[unit][0] for unit in self._order]))

    def size(self, units: Sequence[int]) -> int:
        places = np.sort(self._places[list(units)])
        shared = (self._shared[first + 1 : second + 1].min() for first, second in pairwise(places))
        return int(self._sizes[places].sum() - sum(shared))

    def fewest(self, budget: int) -> Passes:
        passes: Passes = []
        count = len(self._order)
        totals = np.zeros(count, dtype=np.int64)
        held = np.zeros((count, count), dtype=np.int32)  # For each pass, how much of each unit's start it has already.
        for size, first, end in sorted(self._clusters(budget), reverse=True):
            added = size - held[: len(passes) + 1, first:end].max(1)  # The last is for a new pass.
            fitting = np.flatnonzero(totals[: len(passes)] + added[:-1] <= budget)
            number = fitting[added[fitting].argmin()] if len(fitting) else len(passes)
            passes += [] if len(fitting) else [[]]
            passes[number] += self._order[first:end].tolist()
            totals[number] += added[number]
            earlier, later = held[number, :first][::-1], held[number, end:]
            np.maximum(earlier, np.minimum.accumulate(self._shared[first:0:-1]), out=earlier)
            np.maximum(later, np.minimum.accumulate(self._shared[end:]), out=later)
        return passes

    def _clusters(self, budget: int) -> list[tuple[int, int, int]]:
        """The size, start and end of the largest clusters that fit and are worth keeping together."""
        clusters, pending = [], [(0, len(self._order), 0)]
        while pending:
            first, end, outer_prefix = pending.pop()
            shared = self._shared[first + 1 : end]
            size, prefix = int(self._sizes[first:end].sum() - shared.sum()), int(shared.min(initial=2**31))
            saves = (prefix - outer_prefix) * len(shared) >= _WORTH_KEEPING * (size - outer_prefix)
            if not len(shared) or (size <= budget and saves):
                clusters.append((size, first, end))
            else:
                bounds = [first, *(first + 1 + np.flatnonzero(shared == prefix)).tolist(), end]
                pending += [(low, high, prefix) for low, high in pairwise(bounds)]
        return clusters
