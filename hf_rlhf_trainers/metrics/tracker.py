"""What is logged in training besides the loss."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from .ranking import RankingTally


class MetricTracker:
    """Running sums since the last log, on their device until they are read. Every process must add the same names.

    Attributes:
        ranking: The same for how well responses are ranked.
    """

    def __init__(self) -> None:
        self._totals: dict[str, Tensor] = {}
        self.ranking = RankingTally()

    def add(self, values: Mapping[str, Tensor]) -> None:
        """Count every entry of each tensor."""
        for name, entries in values.items():
            total = entries.detach().float().sum()
            self.add_sum(name, total, torch.full_like(total, entries.numel()))

    def add_sum(self, name: str, total: Tensor, count: Tensor) -> None:
        """Count `count` entries that sum to `total`. Both are scalars."""
        self._totals[name] = self._totals.get(name, 0) + torch.stack([total.float(), count.float()])

    @property
    def has_entries(self) -> bool:
        """Whether anything was added since the last read."""
        return bool(self._totals)

    def read(self, gather: Callable[[Tensor], Tensor], device: torch.device) -> dict[str, float]:
        """Return the means over all processes since the last read."""
        totals, self._totals = self._totals, {}
        own = [each.to(device) for each in totals.values()]
        sums = gather(torch.stack(own)[None]).sum(0).tolist() if own else []
        means = {name: total / count for name, (total, count) in zip(totals, sums, strict=True) if count}
        return means | self.ranking.read(gather)
