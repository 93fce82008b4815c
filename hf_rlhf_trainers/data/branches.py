"""A conversation's branches. A dataset's row holds them end to end, and a batch has a row for each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..kernels.cross_entropy import IGNORE_INDEX
from .fields import Row
from .ranking import common_start

BRANCH_LENGTHS = "branch_lengths"
"""The column of a row with several branches: how many of its `input_ids` and `labels` each one has."""

RESPONSES_BRANCH_LENGTHS = "responses_branch_lengths"
"""The same for each response of a ranked row."""

BRANCH_COUNTS = "branch_counts"
"""The key of a batch with branches: how many adjacent rows each conversation has."""


def cut(values: Sequence[Any], lengths: Sequence[int] | None) -> list[Any]:
    """`values` in consecutive parts of these `lengths`, or in one."""
    if lengths is None:
        return [values]
    return [values[start:end] for start, end in pairwise(accumulate(map(int, lengths), initial=0))]


def split_branches(row: Row) -> list[Row]:
    """An encoded row as one for each branch."""
    if not isinstance(row, Mapping) or BRANCH_LENGTHS not in row:
        return [row]
    others = {name: value for name, value in row.items() if name != BRANCH_LENGTHS}
    if row[BRANCH_LENGTHS] is None:
        return [others]
    columns = {name: cut(row[name], row[BRANCH_LENGTHS]) for name in ("input_ids", "labels")}
    return [others | dict(zip(columns, parts, strict=True)) for parts in zip(*columns.values(), strict=True)]


@dataclass
class BranchCarrier:
    """Gives `collator` a row for each branch, and with `carry` tells the batch which belong together."""

    collator: Callable[..., dict[str, Any]]
    carry: bool

    def __call__(self, features: Sequence[Row]) -> dict[str, Any]:
        if not any(isinstance(feature, Mapping) and BRANCH_LENGTHS in feature for feature in features):
            return self.collator(features)
        groups = [split_branches(feature) for feature in features]
        batch = self.collator([row for group in groups for row in group])
        if not self.carry or all(len(group) == 1 for group in groups):
            return batch
        # First, because `Trainer` counts examples by a batch's first tensor.
        return {BRANCH_COUNTS: torch.tensor([len(group) for group in groups]), **batch}


def sum_branches(values: Tensor, counts: Tensor | None) -> Tensor:
    """`values` [rows] as [conversations]."""
    if counts is None:
        return values
    owners = torch.repeat_interleave(counts.to(values.device), output_size=len(values))
    return values.new_zeros(len(counts)).index_add(0, owners, values)


def join_branches(values: Tensor, mask: Tensor, counts: Tensor) -> Tensor:
    """`values` [rows, width, ...] as [conversations, width, ...]: each one's branches end to end, filled with -100."""
    if values.shape[:2] != mask.shape:  # Such as a model's auxiliary loss.
        return values
    groups = zip(values.split(counts.tolist()), mask.to(values.device).split(counts.tolist()), strict=True)
    return pad_sequence([rows[kept] for rows, kept in groups], batch_first=True, padding_value=IGNORE_INDEX)


def branch_cost(branches: Sequence[tuple[list[int], list[int]]]) -> tuple[int, int]:
    """The distinct tokens of branches with their labels, and the tokens that one row for each answer would have."""
    sequences = sorted(ids for ids, _ in branches)
    distinct = sum(len(ids) - common_start(ids, previous) for previous, ids in pairwise([[], *sequences]))
    separate = 0
    for _, labels in branches:
        runs = [(is_ignored, len(list(run))) for is_ignored, run in groupby(labels, IGNORE_INDEX.__eq__)]
        ends = accumulate(length for _, length in runs)
        separate += sum(end for (is_ignored, _), end in zip(runs, ends, strict=True) if not is_ignored)
    return distinct, separate
