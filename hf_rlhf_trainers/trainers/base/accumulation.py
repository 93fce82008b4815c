"""One optimizer step is one mean, however it is divided among batches and processes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer


class AccumulationMixin(Trainer, ABC):
    """Counts what a step's loss is averaged over, and gives each batch its share."""

    _ring_size = 1

    @abstractmethod
    def _count_items(self, batch: Mapping[str, Any]) -> Tensor | None:
        """How many terms the batch adds to the mean, or None to leave the counting to `Trainer`."""

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        counts = [count for batch in batch_samples if (count := self._count_items(batch)) is not None]
        if not counts:
            return super()._get_num_items_in_batch(batch_samples, device)
        return self._step_total(counts, device)

    def _step_total(self, counts: list[Tensor], device: torch.device) -> Tensor:
        """The sum of a count over a step's batches, and over the processes that share its mean."""
        count = torch.stack(counts).sum().to(device)
        return self.accelerator.gather(count).sum() // self._ring_size if self._averaged_processes > 1 else count

    def normalize_loss(self, total: Tensor, count: Tensor, num_items_in_batch: Tensor | int | None) -> Tensor:
        """What `compute_loss` returns for a batch whose `count` terms sum to `total`."""
        if num_items_in_batch is None:
            return total / count.clamp(min=1).to(total.device)
        # Gradients are averaged over processes, and here they need to be summed.
        loss = total * self._averaged_processes / torch.as_tensor(num_items_in_batch, device=total.device).clamp(min=1)
        if self.model.training and not self.model_accepts_loss_kwargs and self.compute_loss_func is None:
            # In this case `training_step` takes the loss for a mean, and divides it by the step's batches.
            loss = loss * getattr(self, "current_gradient_accumulation_steps", 1)
        return loss

    @property
    def _averaged_processes(self) -> int:
        return self.accelerator.num_processes // self._ring_size if self.args.average_tokens_across_devices else 1
