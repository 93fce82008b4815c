"""Collators that carry a row's other columns past the collator of its tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .errors import DataError
from .fields import Row
from .processors.sft import SOURCE_COLUMN


@dataclass
class ColumnCarrier:
    """Puts the rows' numbers in the columns `names` into the batch, unless `collator` does."""

    collator: Callable[..., Mapping[str, object]]
    names: Sequence[str]

    def __call__(self, features: Sequence[Row]) -> dict[str, object]:
        names = [name for name in self.names if any(row.get(name) is not None for row in features)]
        if lacking := [name for name in names for row in features if row.get(name) is None]:
            raise DataError(
                f"A row has no `{lacking[0]}`, which the loss reads. Every row needs a number in each of loss_columns."
            )
        columns = {name: torch.tensor([float(row[name]) for row in features]) for name in names}
        return {**columns, **self.collator(features)}


def split_columns(batch: Mapping[str, Tensor], names: Sequence[str]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A batch without the columns `names`, and those."""
    if absent := [name for name in names if name not in batch]:
        raise DataError(
            f"The loss reads the column `{absent[0]}`, but the batch has only {list(batch)}. Have the data_collator "
            "return it."
        )
    return {name: batch[name] for name in batch if name not in names}, {name: batch[name].float() for name in names}


@dataclass
class SourceCarrier:
    """Keeps each row's `Source` away from `collator`, and with `carry` puts it into the batch as a list."""

    collator: Callable[..., Mapping[str, object]]
    carry: bool

    def __call__(self, features: Sequence[Row]) -> Mapping[str, object]:
        if not all(isinstance(feature, Mapping) and SOURCE_COLUMN in feature for feature in features):
            return self.collator(features)
        batch = self.collator([{key: row[key] for key in row if key != SOURCE_COLUMN} for row in features])
        return {**batch, SOURCE_COLUMN: [row[SOURCE_COLUMN] for row in features]} if self.carry else batch
