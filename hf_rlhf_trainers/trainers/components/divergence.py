"""Steps whose loss or gradient is not finite."""

import logging
import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ...errors import DivergenceError
from ...forward.hooks import overriding

logger = logging.getLogger(__name__)

MAX_SKIPPED_IN_A_ROW = 3


class DivergenceGuard:
    """Has no process apply such a step, keeps it out of the logged losses, and stops a run after a few in a row.

    Attributes:
        skipped_in_a_row: How many of the latest steps were skipped.
    """

    def __init__(self, accelerator: Accelerator, deepspeed: Any = None) -> None:
        self._accelerator, self._deepspeed = accelerator, deepspeed
        self.skipped_in_a_row = 0
        self._batch_losses: list[Tensor] = []
        self._step_losses: dict[str, list[float | None]] = {"loss": [], "train_loss": []}
        if deepspeed is not None:
            _check_overflow(deepspeed.optimizer)

    def guarding_backward(self) -> AbstractContextManager[None]:
        """DeepSpeed steps inside `backward` and looks at gradients alone, so a loss that is lost must spoil them."""
        backward = self._accelerator.backward

        def spoiling(loss: Tensor, **options: object) -> None:
            backward(loss * (1 + 0 * loss.detach()), **options)

        return nullcontext() if self._deepspeed is None else overriding(self._accelerator, backward=spoiling)

    def add_batch(self, loss: Tensor) -> None:
        """Keep a batch's loss for `check_step`."""
        self._batch_losses.append(loss.detach().float().to(self._accelerator.device))

    def check_step(self, step: int, model: nn.Module, grad_norm: Tensor | float | None) -> Tensor | float | None:
        """Call it just before the optimizer's step, which DeepSpeed has taken or skipped by then. Returns the norm."""
        if self._deepspeed is not None and not self._deepspeed.was_step_applied():
            grad_norm = math.inf
        losses, self._batch_losses = self._batch_losses, []
        is_lost = not math.isfinite(grad_norm or 0) and not self._scales_loss_down
        own = sum(losses, torch.full((), math.nan if is_lost else 0.0, device=self._accelerator.device))
        is_applied = math.isfinite(loss := self._accelerator.reduce(own, "mean").item())
        for step_losses in self._step_losses.values():
            step_losses.append(loss if is_applied else None)
        self.skipped_in_a_row = 0 if is_applied else self.skipped_in_a_row + 1
        if not is_applied and self._deepspeed is None:
            model.zero_grad()  # An optimizer leaves a weight without a gradient alone.
        if not is_applied and self._accelerator.is_main_process:
            logger.warning(f"Step {step} is skipped, because its loss or its gradient is not finite.")
        if self.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise DivergenceError(
                "Training has diverged: the loss or the gradient was not finite in every step from step "
                f"{step - self.skipped_in_a_row + 1} to step {step}. Those steps were skipped. Lower the learning "
                "rate, or look for bad rows or rewards."
            )
        return grad_norm

    def correct(self, logs: dict[str, float]) -> None:
        """`Trainer` puts a made-up loss in the place of one that is not finite, and 0 if it has no other."""
        for name in self._step_losses.keys() & logs.keys():
            losses, self._step_losses[name] = self._step_losses[name], []
            applied = [loss for loss in losses if loss is not None]
            if skipped := len(losses) - len(applied):
                logs.update({name: sum(applied) / len(applied) if applied else math.nan, "skipped_steps": skipped})

    def check_ended_well(self, step: int, output_dir: str) -> None:
        """Raise if the run ended in a skipped step, so that nothing shows that its weights are usable."""
        if self.skipped_in_a_row:
            raise DivergenceError(
                f"The loss or the gradient of the last step, step {step}, was not finite. The model is in "
                f"{output_dir}, but it may have diverged."
            )

    @property
    def _scales_loss_down(self) -> bool:
        """Whether fp16's loss scaling, which skips such a step itself, may be why a gradient has overflowed."""
        if self._deepspeed is not None:
            return getattr(self._deepspeed.optimizer, "cur_scale", 1) > 1
        return self._accelerator.scaler is not None and self._accelerator.scaler.get_scale() > 1


def _check_overflow(optimizer: Any) -> None:
    """Have DeepSpeed skip a step whose gradient is not finite. In fp32 without ZeRO it would not look."""

    def drop_if_lost(*_: object) -> None:
        gradients = [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        optimizer.overflow = not torch.nn.utils.get_total_norm(gradients).isfinite()
        if optimizer.overflow:
            optimizer.zero_grad()

    if isinstance(optimizer, torch.optim.Optimizer):
        optimizer.register_step_pre_hook(drop_if_lost)
    else:
        optimizer.check_grad_overflow = True
