"""What ratings and the rows' weights add to a reward model's pairwise loss and to its evaluation."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...data.batches import PreferenceBatch
from ...data.ratings import RATINGS_COLUMN, WEIGHT_COLUMN
from ...host import select, to_device, via_host
from ...losses.preference import ABSENT
from ...losses.ratings import rating_loss
from ...losses.terms import Loss
from ...metrics.ratings import rating_metrics
from ...metrics.records import EvalRecord
from ...models.attributes import Attributes


def denominators(batch: PreferenceBatch) -> dict[str, Tensor]:
    """[examples] each, times the rows' weights. So a weight of 2 is the same as a second copy of the row.

    A step may lack comparisons or ratings, so with ratings the first count, which must not be 0, is of both.
    """
    comparisons = _weighted(batch, batch.comparison_counts)
    if RATINGS_COLUMN not in batch.inputs:
        return {"comparisons": comparisons}
    ratings = _summed(batch, _is_rated(batch).float())
    return {"targets": comparisons + ratings, "comparisons": comparisons, "ratings": ratings}


def with_ratings(
    batch: PreferenceBatch, pairwise: Loss, predictions: Tensor | None, pairwise_weight: float | None
) -> Loss:
    """The whole loss, from the `pairwise` one [examples] and any `predictions` [rows, attributes]."""
    compared = _weighted(batch, pairwise.values)
    if predictions is None or RATINGS_COLUMN not in batch.inputs:
        return replace(pairwise, values=compared)
    errors = rating_loss(predictions, batch.inputs[RATINGS_COLUMN])
    compared = compared if pairwise_weight is None else compared * pairwise_weight
    terms = {"comparisons": compared + pairwise.terms.get("comparisons", 0), "ratings": _summed(batch, errors)}
    metrics = {**pairwise.metrics, "rating_loss": select(errors.detach(), _is_rated(batch))}
    return Loss(torch.zeros_like(compared), metrics, {**pairwise.terms, **terms})


def rating_records(attributes: Attributes, batch: PreferenceBatch, predictions: Tensor) -> dict[str, Tensor]:
    """What evaluation records of each attribute, [rows] each."""
    ratings = batch.inputs.get(RATINGS_COLUMN, torch.full_like(predictions, torch.nan))
    kinds = {"predicted": predictions, "rated": ratings}
    return {f"{kind}/{name}": kinds[kind][:, index] for kind in kinds for index, name in enumerate(attributes.names)}


def summarize_ratings(attributes: Attributes, records: Sequence[EvalRecord]) -> dict[str, float]:
    """Each attribute's errors and correlation, and as `rating_loss` the mean squared error over all ratings."""
    predictions, ratings = (
        torch.tensor([each for record in records for each in _by_response(attributes, record, kind)])
        for kind in ("predicted", "rated")
    )
    overall = rating_metrics(predictions.flatten(), ratings.flatten())
    metrics = {"rating_loss": overall["mse"]} if overall else {}
    for name, *columns in zip(attributes.names, predictions.T, ratings.T, strict=True):
        metrics |= {f"{name}_{metric}": value for metric, value in rating_metrics(*columns).items()}
    return metrics


def predicted_attributes(attributes: Attributes, record: EvalRecord) -> dict[str, float] | list[dict[str, float]]:
    """A record's predictions by name; for several responses, a list of those."""
    named = list(map(attributes.by_name, _by_response(attributes, record, "predicted")))
    return named if named[1:] else named[0]


def _by_response(attributes: Attributes, record: EvalRecord, kind: str) -> list[list[float]]:
    columns = (record[f"{kind}/{name}"] for name in attributes.names)
    return [values for rank, *values in zip(record["ranks"], *columns, strict=True) if rank != ABSENT]


def _is_rated(batch: PreferenceBatch) -> Tensor:
    return via_host(torch.isfinite, batch.inputs[RATINGS_COLUMN])


def _summed(batch: PreferenceBatch, values: Tensor) -> Tensor:
    """[examples] the weighted sums of `values` [rows, attributes]."""
    sums = values.new_zeros(len(batch.ranks)).index_add(0, to_device(batch.owners, values.device), values.sum(1))
    return _weighted(batch, sums)


def _weighted(batch: PreferenceBatch, values: Tensor) -> Tensor:
    return values * batch.inputs[WEIGHT_COLUMN] if WEIGHT_COLUMN in batch.inputs else values
