"""Steps whose loss or gradient is not finite."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from ...models.errors import DivergenceError
from ...models.precision import check_finite

logger = logging.getLogger(__name__)

MAX_SKIPPED_IN_A_ROW = 3


class SkippedSteps:
    """Counts the steps of a run that were not applied, and keeps them out of its logged losses.

    Attributes:
        in_a_row: How many of the latest steps were skipped.
    """

    def __init__(self) -> None:
        self.in_a_row = 0
        self._losses: dict[str, list[float | None]] = {"loss": [], "train_loss": []}

    def add(self, step: int, loss: float | None) -> None:
        """Count a step with its loss, or with None if it was skipped. Raises after too many of those in a row."""
        for losses in self._losses.values():
            losses.append(loss)
        self.in_a_row = self.in_a_row + 1 if loss is None else 0
        if self.in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise DivergenceError(
                f"Training has diverged: the loss or the gradient was not finite in every step from step "
                f"{step - self.in_a_row + 1} to step {step}. None of those was applied. Lower the learning rate, or "
                "look for bad rows or rewards."
            )

    def correct(self, logs: dict[str, float]) -> None:
        """`Trainer` puts a made-up loss in the place of one that is not finite, and 0 if it has no other."""
        for name in self._losses.keys() & logs.keys():
            losses, self._losses[name] = self._losses[name], []
            applied = [loss for loss in losses if loss is not None]
            if skipped := len(losses) - len(applied):
                logs.update({name: sum(applied) / len(applied) if applied else math.nan, "skipped_steps": skipped})


class DivergenceMixin(Trainer):
    """Applies no such step in any process, stops after a few in a row, and saves no weight that is not finite."""

    def __init__(self, **arguments: Any) -> None:
        self._skipped = SkippedSteps()
        self._step_losses: list[Tensor] = []
        super().__init__(**arguments)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train as the stock class does."""
        output = super().train(*args, **kwargs)
        return output._replace(training_loss=output.metrics["train_loss"])

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """Take a stock step, and keep its loss for the check."""
        with _loss_reaching_gradients(self.accelerator) if self.is_deepspeed_enabled else nullcontext():
            loss = super().training_step(model, inputs, num_items_in_batch)
        self._step_losses.append(loss.detach().float().to(self.args.device))
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log as `Trainer` does. Skipped steps are left out of the loss, and counted in `skipped_steps`."""
        self._skipped.correct(logs)
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save as the stock class does, unless a weight is not finite."""
        check_finite(self.model, f"at step {self.state.global_step}")
        super().save_model(output_dir, _internal_call)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self._skipped, self._step_losses = SkippedSteps(), []
        prepared = super()._prepare_for_training(*args, **kwargs)
        if self.deepspeed is not None:
            _check_overflow(self.deepspeed.optimizer)
        return prepared

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        """The last hook before the optimizer's step, which DeepSpeed has by then taken or skipped itself."""
        grad_norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        if self.deepspeed is not None and not self.deepspeed.was_step_applied():
            grad_norm = math.inf
        losses, self._step_losses = self._step_losses, []
        is_lost = not math.isfinite(grad_norm or 0) and not self._scales_loss_down
        own = sum(losses, torch.full((), math.nan if is_lost else 0.0, device=self.args.device))
        loss, step = self.accelerator.reduce(own, "mean").item(), self.state.global_step + 1
        if not math.isfinite(loss):
            if self.deepspeed is None:
                model.zero_grad()  # An optimizer leaves a weight without a gradient alone.
            if self.is_world_process_zero():
                logger.warning(f"Step {step} is not applied, because its loss or its gradient is not finite.")
        self._skipped.add(step, loss if math.isfinite(loss) else None)
        return grad_norm

    @property
    def _scales_loss_down(self) -> bool:
        """Whether fp16's loss scaling, which skips such a step itself, may be why a gradient has overflowed."""
        if self.deepspeed is not None:
            return getattr(self.deepspeed.optimizer, "cur_scale", 1) > 1
        return self.accelerator.scaler is not None and self.accelerator.scaler.get_scale() > 1

    @property
    def _may_replace_checkpoints(self) -> bool:
        return not self._skipped.in_a_row


def check_ended_well(trainer: DivergenceMixin) -> None:
    """Raise if the latest run ended in a skipped step, so that nothing shows that its weights are usable."""
    if trainer._skipped.in_a_row:
        raise DivergenceError(
            f"The loss or the gradient of the last step, step {trainer.state.global_step}, was not finite. The model "
            f"is in {trainer.args.output_dir}, but it may have diverged."
        )


@contextmanager
def _loss_reaching_gradients(accelerator: Any) -> Iterator[None]:
    """DeepSpeed steps inside `backward` and looks at gradients alone, so a loss that is not finite must spoil them."""
    backward, own = accelerator.backward, vars(accelerator).get("backward")
    accelerator.backward = lambda loss, **options: backward(loss * (1 + 0 * loss.detach()), **options)
    try:
        yield
    finally:
        del accelerator.backward
        if own is not None:
            accelerator.backward = own


def _check_overflow(optimizer: Any) -> None:
    """Have DeepSpeed skip a step whose gradient is not finite. In fp32 without ZeRO it would not look."""

    def drop_if_lost(*_: Any) -> None:
        gradients = [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        optimizer.overflow = not torch.nn.utils.get_total_norm(gradients).isfinite()
        if optimizer.overflow:
            optimizer.zero_grad()

    if isinstance(optimizer, torch.optim.Optimizer):
        optimizer.register_step_pre_hook(drop_if_lost)
    else:
        optimizer.check_grad_overflow = True
