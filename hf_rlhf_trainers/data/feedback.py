"""Batches of responses that are each desirable or undesirable."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..host import on_host, spread, to_device, via_host
from ..losses.preference import ABSENT
from .batches import TOKEN_INPUTS, TokenBatch
from .branches import BRANCH_COUNTS, BranchCarrier, cut
from .collators import SFTDataCollator
from .fields import Row
from .mismatching import MISMATCHED, Mismatcher
from .processors.feedback import LABEL_COLUMN, responses_of
from .ranking import Ranking


@dataclass(frozen=True)
class FeedbackCollator:
    """Collates the rows of a `FeedbackProcessor`, for `FeedbackBatch`.

    Attributes:
        pad: Makes a batch of ids and labels.
        mismatcher: Finds partners within the batch for rows that a script's own loader has given none.
    """

    pad: SFTDataCollator
    mismatcher: Mismatcher | None = None

    def __call__(self, features: Sequence[Row]) -> dict[str, Tensor]:
        if self.mismatcher is not None and MISMATCHED not in features[0]:
            features = [self.mismatcher.row(features, index) for index in range(len(features))]
        rows = [response for feature in features for response in responses_of(feature)]
        rows += [response for feature in features for response in feature.get(MISMATCHED, ())]
        labels = pad_sequence(list(map(_labels_of, features)), batch_first=True, padding_value=ABSENT)
        # First, because `Trainer` counts examples by a batch's first tensor.
        return {LABEL_COLUMN: labels, **BranchCarrier(self.pad, carry=True)(rows)}


@dataclass(frozen=True)
class FeedbackBatch:
    """The responses of one example after another, and then any mismatched ones in the same order.

    Attributes:
        inputs: `input_ids`, `attention_mask` and `labels` [rows, width], and `label` [examples, K], which is 1 for a
            desirable response, 0 for an undesirable one, NaN if it is not known, and -100 for an absent one.
        encoder_decoder: As in `TokenBatch`.
        example_columns: The trainer's `loss_columns`, [examples] each.
    """

    inputs: Mapping[str, Tensor]
    encoder_decoder: bool = False
    example_columns: Mapping[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.inputs.keys() - {BRANCH_COUNTS} != {LABEL_COLUMN, *TOKEN_INPUTS}:
            raise ValueError(f"A batch needs label, {', '.join(TOKEN_INPUTS)}; this one has {list(self.inputs)}.")

    @cached_property
    def example_labels(self) -> Tensor:
        """[examples, K] the `label`."""
        return via_host(lambda labels: labels.float().view(len(labels), -1), self.inputs[LABEL_COLUMN])

    @cached_property
    def labels(self) -> Tensor:
        """[responses] 1 if desirable, and 0 if not."""
        return via_host(lambda labels: labels[labels != ABSENT], self.example_labels)

    @cached_property
    def is_present(self) -> Tensor:
        """[examples, K] true where an example has a response."""
        return via_host(lambda labels: labels != ABSENT, self.example_labels)

    @cached_property
    def response_counts(self) -> Tensor:
        """[examples] how many each has."""
        return via_host(lambda is_present: is_present.sum(1), self.is_present)

    @cached_property
    def tokens(self) -> TokenBatch:
        """The rows for a language model, the mismatched ones included."""
        inputs, counts = {name: self.inputs[name] for name in TOKEN_INPUTS}, self.inputs.get(BRANCH_COUNTS)
        owners = on_host(self.is_present).nonzero()[:, 0]
        groups = owners.repeat(len(inputs["input_ids"] if counts is None else counts) // len(owners))
        return TokenBatch(inputs, self.encoder_decoder, branch_counts=counts, groups=groups)

    @property
    def columns(self) -> dict[str, Tensor]:
        """The trainer's `loss_columns`, [responses] each."""
        owners = to_device(on_host(self.is_present).nonzero()[:, 0], self.labels.device)
        return {name: values[owners] for name, values in self.example_columns.items()}

    def as_lists(self, values: Tensor) -> list[list[float]]:
        """`values` [responses] as a list for each example."""
        return cut(values.tolist(), on_host(self.response_counts).tolist())

    def by_example(self, values: Tensor, fill: float = ABSENT) -> Tensor:
        """`values` [responses] as [examples, K]."""
        return spread(values, self.is_present, fill)


def _labels_of(row: Row) -> Tensor:
    if len(ranks := Ranking.from_row(row).ranks) > 1:
        return (torch.tensor(ranks) == 0).float()
    return torch.tensor([math.nan if row.get(LABEL_COLUMN) is None else float(row[LABEL_COLUMN])])
