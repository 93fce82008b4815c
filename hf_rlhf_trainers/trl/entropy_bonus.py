"""GRPO's bonus for entropy."""

from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor


class EntropyBonus:
    """At a constant weight, or one that rises while entropy is below a target (He et al. 2025, arXiv 2505.22312).

    Attributes:
        is_on: Whether the config, `args`, asks for a bonus at all.
        coefficient: Its weight. An adaptive one counts only after a step whose entropy `was_low`.
    """

    def __init__(self, args: Any) -> None:
        self._args, self.is_on = args, bool(args.entropy_coef or args.use_adaptive_entropy)
        self.coefficient: float = args.entropy_coef
        self.was_low = False
        self._sums: list[Tensor] = []

    def __call__(self, entropy: Tensor, mask: Tensor, is_training: bool) -> Tensor:
        """The weighted mean of a batch's `entropy` under `mask`, both [rows, tokens]."""
        total, count = entropy.where(mask, 0).sum(), mask.sum()
        if not self._args.use_adaptive_entropy:
            return self.coefficient * total / count.clamp(min=1)
        if is_training:
            self._sums.append(torch.stack([total.detach(), count]))
        return self.was_low * self.coefficient * total / count.clamp(min=1)

    def end_step(self, accelerator: Accelerator) -> None:
        """Adapt to the mean entropy of the step's batches, in all processes."""
        if not (args := self._args).use_adaptive_entropy:
            return
        (total, count), self._sums = accelerator.reduce(torch.stack(self._sums).sum(0), "sum").tolist(), []
        self.was_low = total / max(count, 1) <= args.entropy_target
        if self.was_low:
            self.coefficient = min(self.coefficient + args.entropy_coef_delta, args.entropy_coef_max)
        else:
            self.coefficient = max(self.coefficient - args.entropy_coef_delta, args.entropy_coef_min)
