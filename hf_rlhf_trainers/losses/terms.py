"""What a method's `loss` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Loss:
    """A batch's loss before any mean is taken. The trainer takes that over the whole step, on all processes.

    Attributes:
        values: One for each token, [rows, tokens] like the `loss_mask`, or one for each row. For preferences, one for
            each comparison. Their sum is divided by the first of the step's `denominators`.
        metrics: The mean of each is logged under its name. One that is like the `loss_mask` is masked by it.
        terms: Further parts of the loss, each [examples], under the name of the denominator that divides its sum.
    """

    values: Tensor
    metrics: Mapping[str, Tensor] = field(default_factory=dict)
    terms: Mapping[str, Tensor] = field(default_factory=dict)

    def summed_by_row(self, loss_mask: Tensor) -> "Loss":
        """The same with `values` [rows], and without all that lies outside `loss_mask` [rows, tokens]."""
        if self.values.shape not in (loss_mask.shape, loss_mask.shape[:1]):
            raise ValueError(
                f"A Loss needs a value for each token, {list(loss_mask.shape)}, or for each row; got "
                f"{list(self.values.shape)}. Leave the mean to the trainer."
            )
        is_by_row = self.values.dim() == 1
        values = torch.where(loss_mask.any(1) if is_by_row else loss_mask, self.values, 0)
        metrics = {
            name: each.detach()[loss_mask] if each.shape == loss_mask.shape else each.detach()
            for name, each in self.metrics.items()
        }
        return Loss(values if is_by_row else values.sum(1), metrics, self.terms)
