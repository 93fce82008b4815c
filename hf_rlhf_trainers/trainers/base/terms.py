"""The terms of a loss, in the training logs."""

from typing import Any

from transformers import Trainer

from ...metrics.tracker import MetricTracker


class TermsMixin(Trainer):
    """Logs the mean of all that was added to `_means` since the previous log."""

    def __init__(self, **arguments: Any) -> None:
        self._means = MetricTracker()
        super().__init__(**arguments)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log as `Trainer` does, adding means over the batches since the last training log."""
        if "loss" in logs:
            logs.update(self._means.read(self.accelerator.gather, self.args.device))
        super().log(logs, start_time)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self._means = MetricTracker()  # An earlier run's last batches do not belong to this one.
        return super()._prepare_for_training(*args, **kwargs)
