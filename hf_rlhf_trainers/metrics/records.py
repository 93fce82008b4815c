"""What evaluation keeps of each example, for metrics and for the predictions file."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.trainer_utils import PredictionOutput

from ..data.branches import sum_branches

EvalRecord = dict[str, Any]


class Predictions(PredictionOutput):
    """The stock `(predictions, label_ids, metrics)`, and in `rows` one dict for each input row, in input order."""

    rows: list[EvalRecord]


class EvalRecords:
    """Collects a batch's fields from whoever computes them, and then makes a record of each example.

    Attributes:
        records: Those of the latest evaluation, from all processes, each example once and in order.
        pending: The current batch's fields.
    """

    def __init__(self) -> None:
        self.records: list[EvalRecord] = []
        self.pending: dict[str, Tensor | Sequence[object]] = {}

    def add(self, **fields: Tensor | Sequence[object]) -> None:
        """Set fields of the current batch. Each has an entry for each example."""
        self.pending |= {name: each.detach() if isinstance(each, Tensor) else each for name, each in fields.items()}

    def add_loss(self, sums: Mapping[str, Tensor], counts: Mapping[str, Tensor]) -> None:
        """Set the current batch's share in `mean_loss`: for each term, the examples' `sums` and their `counts`."""
        self.add(**{f"loss/{name}": torch.stack([each, counts[name].to(each)], dim=1) for name, each in sums.items()})

    def sum_branches(self, counts: Tensor) -> None:
        """Of fields with an entry for each branch, sum the tensors by conversation, and keep the last of a list."""
        for name, each in self.pending.items():
            if len(each) != len(counts):
                lasts = (counts.cumsum(0) - 1).tolist()
                self.pending[name] = (
                    sum_branches(each, counts) if isinstance(each, Tensor) else [each[i] for i in lasts]
                )

    def end_batch(self, gather_for_metrics: Callable[..., list[EvalRecord]]) -> None:
        """Keep the batch's records, without those that were repeated to fill the last batch. All processes call it."""
        fields, self.pending = self.pending, {}
        columns = [each.tolist() if isinstance(each, Tensor) else each for each in fields.values()]
        records = [dict(zip(fields, example, strict=True)) for example in zip(*columns, strict=True)]
        self.records += gather_for_metrics(records, use_gather_object=True)


def mean_loss(records: Sequence[EvalRecord]) -> float | None:
    """The loss as if all records were one batch, or None if its first denominator is 0."""
    names = dict.fromkeys(name for record in records for name in record if name.startswith("loss/"))
    columns = (zip(*(record[name] for record in records if name in record), strict=True) for name in names)
    terms = [(sum(totals), sum(counts)) for totals, counts in columns]
    return sum(total / count for total, count in terms if count) if terms and terms[0][1] else None


def perplexity(nll: float, tokens: int) -> float:
    """The perplexity of `tokens` labels whose negative log-likelihoods sum to `nll`; infinite if it overflows."""
    try:
        return math.exp(nll / tokens)
    except OverflowError:
        return math.inf
