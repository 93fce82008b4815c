"""MetricTracker over the batches since the last log."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor


class MetricTracker:
    """Running sums, kept on their device until they are read. Every process must add the same names."""

    def __init__(self) -> None:
        self._totals: dict[str, Tensor] = {}

    def add(self, values: Mapping[str, Tensor]) -> None:
        """Count every entry of each tensor."""
        for name, entries in values.items():
            total = entries.detach().float().sum()
            self._totals[name] = self._totals.get(name, 0) + torch.stack(
                [total, torch.full_like(total, entries.numel())]
            )

    def read(self, gather: Callable[[Tensor], Tensor], device: torch.device) -> dict[str, float]:
        """Return the means over all processes since the last read."""
        totals, self._totals = self._totals, {}
        if not totals:
            return {}
        sums = gather(torch.stack([total.to(device) for total in totals.values()])[None]).sum(0).tolist()
        return {name: total / count for name, (total, count) in zip(totals, sums, strict=True) if count}
