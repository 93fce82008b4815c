"""What TRL's DPO and KTO do alike."""

from typing import Any

import torch
from torch import Tensor, nn

from ..trainers.base import Inputs, StepResult
from .base import TrlTrainer
from .options import Setting


class TrlFeedbackTrainer(TrlTrainer):
    """Gives a script all of a batch's logits where TRL does: from a second pass, without a gradient."""

    averages_each_batch = True
    beta, loss_type = Setting(), Setting()

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not (return_outputs and self.replaces_loss):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        return super().compute_loss(model, inputs, False, num_items_in_batch), _model_output(model, inputs)

    def evaluate_batch(
        self, model: nn.Module, inputs: Inputs, loss_only: bool, ignore_keys: list[str] | None = None
    ) -> StepResult:
        """The loss, the logits, and the `input_ids` as labels."""
        with torch.no_grad(), self.compute_loss_context_manager():
            if self.replaces_loss:  # A script's own need not heed `return_outputs`.
                loss = self.compute_loss(model, inputs)
            else:
                loss, _, _ = super().evaluate_batch(model, inputs, loss_only=True)
            if loss_only:
                return loss, None, None
            return loss, _model_output(model, inputs)["logits"], inputs["input_ids"]


@torch.no_grad()
def _model_output(model: nn.Module, inputs: Inputs) -> dict[str, Tensor]:
    return model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"], use_cache=False)
