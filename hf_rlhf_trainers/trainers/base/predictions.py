"""Evaluation that keeps a small record of each row, for metrics and for the predictions file."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import PredictionOutput

from ...checkpoints.failures import naming_failed_write
from ...metrics.output_files import PREDICTIONS_NAME, write_predictions

Rows = list[dict[str, Any]]


class Predictions(PredictionOutput):
    """The stock `(predictions, label_ids, metrics)`, and in `rows` one dict for each input row, in input order."""

    rows: Rows


class PredictionsMixin(Trainer, ABC):
    """Collects what `prediction_step` records, each row once, and derives metrics from it."""

    compute_metrics: Any

    def __init__(self, **arguments: Any) -> None:
        self._rows: Rows = []
        super().__init__(**arguments)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Run the stock loop and add this trainer's metrics. Those of `compute_metrics` keep their names."""
        self._rows = []
        output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        for name, value in (self._summarize(self._rows) if self._rows else {}).items():
            key = f"{metric_key_prefix}_{name}"
            if value is None:
                output.metrics.pop(key, None)
            elif name == "loss" or key not in output.metrics:
                output.metrics[key] = value
        return output

    def predict(self, test_dataset: Any, *args: Any, **kwargs: Any) -> Predictions:
        """Predict as the stock class does. The result also has the `rows` that `save_predictions` writes."""
        output = Predictions(*super().predict(test_dataset, *args, **kwargs))
        output.rows = [self._public_row(row) for row in self._rows]
        return output

    def save_predictions(self, predictions: Predictions, path: str | os.PathLike[str] | None = None) -> Path:
        """Write one JSON line for each row of `predict`'s result, from the main process, and return the file's path.

        Args:
            predictions: What `predict` returned.
            path: By default `generated_predictions.jsonl` in `args.output_dir`.
        """
        if not isinstance(predictions, Predictions):
            raise TypeError(f"save_predictions takes the result of predict(), not {type(predictions).__name__}.")
        file = Path(self.args.output_dir, PREDICTIONS_NAME) if path is None else Path(path)
        if self.is_world_process_zero():
            with naming_failed_write(file):
                write_predictions(predictions.rows, file)
        return file

    def _rows_of(self, dataloader: Any, description: str) -> Rows:
        """What `prediction_step` records for these batches, without metrics or logs."""
        compute_metrics, self.compute_metrics = self.compute_metrics, None
        try:
            self.evaluation_loop(dataloader, description, prediction_loss_only=True)
        finally:
            self.compute_metrics = compute_metrics
        return self._rows

    def _record(self, rows: Rows) -> None:
        """Keep one batch's rows from all processes, without those that were repeated to fill the last batch."""
        self._rows += self.accelerator.gather_for_metrics(rows, use_gather_object=True)

    @abstractmethod
    def _summarize(self, rows: Rows) -> dict[str, float | None]:
        """Metrics over all recorded rows. None removes one that the stock loop reports."""

    @abstractmethod
    def _public_row(self, row: dict[str, Any]) -> dict[str, Any]:
        """A recorded row as the predictions file has it."""
