"""How well scores rank responses."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..data.errors import printable
from ..data.groups import NO_GROUP
from ..host import on_host, select
from ..losses.preference import ABSENT, comparisons


class RankingTally:
    """Running totals over batches, kept on the scores' device until they are read."""

    def __init__(self) -> None:
        self._totals: Tensor | None = None

    def add(self, scores: Tensor, ranks: Tensor, lengths: Tensor) -> None:
        """Count a batch, given each response's score, rank and number of tokens, all [examples, K]."""
        scores, pairs = scores.detach().float(), comparisons(ranks)
        (chosen, rejected), (chosen_length, rejected_length) = pairs.sides(scores), pairs.sides(lengths)
        rewards = select(scores, on_host(ranks) != ABSENT)
        summed = (chosen > rejected, chosen_length > rejected_length, chosen, rejected, torch.ones_like(chosen))
        spread = (torch.ones_like(rewards).sum(), rewards.mean(), rewards.var(correction=0))
        totals = torch.stack([*(values.float().sum() for values in summed), *spread, rewards.min(), rewards.max()])
        self._totals = totals if self._totals is None else _merge(self._totals, totals)

    def read(self, gather: Callable[[Tensor], Tensor] | None = None) -> dict[str, float]:
        """Return the metrics since the last read, over all processes if `gather` is given."""
        if self._totals is None:
            return {}
        totals, *others = (self._totals[None] if gather is None else gather(self._totals[None])).cpu()
        for other in others:
            totals = _merge(totals, other)
        self._totals = None

        wins, longer_wins, chosen, rejected, pairs, _, mean, variance, lowest, highest = totals.tolist()
        rewards = {"mean_reward": mean, "std_reward": math.sqrt(variance), "min_reward": lowest, "max_reward": highest}
        if not pairs:
            return rewards
        return {
            "accuracy": wins / pairs,
            "longer_accuracy": longer_wins / pairs,
            "margin": (chosen - rejected) / pairs,
            "chosen_reward": chosen / pairs,
            "rejected_reward": rejected / pairs,
            **rewards,
        }


def accuracy_by_group(scores: Tensor, ranks: Tensor, groups: Sequence[str]) -> dict[str, float]:
    """`accuracy/<group>` for each group that has a comparison, from [examples, K] each. Empty if no row has a group."""
    if set(groups) == {NO_GROUP}:
        return {}
    pairs, wins = comparisons(ranks), defaultdict(list)
    for example, is_win in zip(pairs.example.tolist(), torch.gt(*pairs.sides(scores)).tolist(), strict=True):
        wins[groups[example]].append(is_win)
    return {f"accuracy/{printable(name)}": sum(wins[name]) / len(wins[name]) for name in sorted(wins)}


def _merge(first: Tensor, second: Tensor) -> Tensor:
    """Combine two totals. Variances merge about their means, since a sum of squares cancels badly in fp32."""
    count, mean, variance, lowest, highest = torch.stack([first[5:], second[5:]], dim=1)
    share = count / count.sum()
    merged_mean = (share * mean).sum()
    merged_variance = (share * (variance + (mean - merged_mean).square())).sum()
    spread = torch.stack([count.sum(), merged_mean, merged_variance, lowest.min(), highest.max()])
    return torch.cat([first[:5] + second[:5], spread])
