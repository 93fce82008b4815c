"""What a method's `loss` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..host import select


@dataclass(frozen=True)
class Loss:
    """What a method's `loss` returns. Do not take a mean: the trainer averages over the whole step and all processes.

    Attributes:
        values: The loss of each token, [rows, tokens] like `loss_mask`, or of each row, [rows]. In a
            `PreferenceTrainer`, it is [comparisons]. The sum is divided by the first of the trainer's `denominators`.
        metrics: Tensors whose means are logged under their names. One that has the shape of `loss_mask` is averaged
            only where that is true.
        terms: More parts of the loss, each [examples]. The sum of each is divided by the entry of the same name in
            `denominators`.
    """

    values: Tensor
    metrics: Mapping[str, Tensor] = field(default_factory=dict)
    terms: Mapping[str, Tensor] = field(default_factory=dict)

    @staticmethod
    def checked(loss: object, mask: Tensor) -> "Loss":
        """What a method returned, with `values` [rows], and without all that lies outside `mask` [rows, tokens]."""
        if not isinstance(loss, Loss) or loss.values.shape not in (mask.shape, mask.shape[:1]):
            found = list(loss.values.shape) if isinstance(loss, Loss) else type(loss).__name__
            raise ValueError(
                "loss() must return a Loss with a value for each token, comparison or row, of shape "
                f"{list(mask.shape)} or its first dimension; got {found}. Leave the mean to the trainer."
            )
        if "loss" in loss.metrics:
            raise ValueError("A metric cannot be called 'loss', which the trainer logs itself.")
        values = loss.values.where(mask, 0).sum(1) if loss.values.dim() > 1 else loss.values.where(mask.any(1), 0)
        metrics = {name: torch.as_tensor(each).detach() for name, each in loss.metrics.items()}
        metrics = {name: select(each, mask) if each.shape == mask.shape else each for name, each in metrics.items()}
        return Loss(values, metrics, loss.terms)

    def by_denominator(self, counts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """[examples] what each of `counts` divides, in their order, given `values` of that shape."""
        for name, each in (*counts.items(), *self.terms.items()):
            if name not in counts or torch.as_tensor(each).shape != self.values.shape:
                raise ValueError(
                    f"{name!r} must be in `denominators` with one entry for each of the batch's {len(self.values)} "
                    "examples, and `Loss.terms` of that name needs the same shape. Leave the sum and the mean to the "
                    "trainer."
                )
        first, *others = counts
        sums = {name: self.terms[name] for name in others if name in self.terms}
        return {first: self.values + self.terms.get(first, 0), **sums}
