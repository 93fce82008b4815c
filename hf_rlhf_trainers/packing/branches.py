"""A packed batch as a tree, for layers that carry a state from token to token.

A prefix that rows share runs once, and each branch after it starts from its final state.

    rows                 calls of the layer
    a b c d e            a b c           from no state
    a b c x y     --->   d e | x y       both from the state after c
    p q                  p q             from no state
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..host import to_device
from .packed_batch import PackedBatch

_SHORTEST_CALL = 2  # A layer takes a single token for decoding, whose kernels have no backward pass.
_CPU_BUCKET = 64  # The recurrent kernels' chunk.


class Call(NamedTuple):
    """One call of a layer, on `tokens` [rows, length] among the packed ones.

    Attributes:
        tokens: Only rows whose state nothing reads are padded, on the right.
        parents: For each row, the number of an earlier call and the row of it whose state it starts from; or empty.
    """

    tokens: Tensor
    parents: Sequence[tuple[int, int]] = ()


class Branches(NamedTuple):
    """The `calls` in order, and `places` [N] where each token lies in their outputs, end to end."""

    calls: list[Call]
    places: Tensor

    def with_calls(self, count: int) -> "Branches":
        """The same with idle calls up to that `count`, for a sharded layer that another process calls more often."""
        idle = Call(self.places.new_zeros(1, _SHORTEST_CALL))
        return Branches([*self.calls, *[idle] * (count - len(self.calls))], self.places)


class _Run(NamedTuple):
    tokens: np.ndarray
    parent: int | None
    depth: int
    is_leaf: bool


def plan_branches(packed: PackedBatch, least_saving: int | None = None) -> Branches:
    """The calls for a batch. A prefix gets a call of its own if that spares the recurrence `least_saving` tokens."""
    device = packed.input_ids.device
    # A CPU pays for padded work. An accelerator pays for launches, so it shares less and has all leaves in one call.
    is_cpu = device.type == "cpu"
    runs = _runs(packed, least_saving or (16 if is_cpu else 1024))
    groups = defaultdict(list)
    for number, run in enumerate(runs):
        size = (len(run.tokens) - 1) // _CPU_BUCKET * is_cpu if run.is_leaf else len(run.tokens)
        groups[run.depth, run.is_leaf, size].append(number)

    calls: list[Call] = []
    locations, start = {}, 0
    places = np.zeros(packed.input_ids.shape[1], dtype=np.int64)
    for _, numbers in sorted(groups.items()):
        members = [runs[number] for number in numbers]
        width = max(_SHORTEST_CALL, *(len(run.tokens) for run in members))
        for row, (number, run) in enumerate(zip(numbers, members, strict=True)):
            locations[number] = (len(calls), row)
            places[run.tokens] = start + row * width + np.arange(len(run.tokens))
        tokens = np.stack([np.pad(run.tokens, (0, width - len(run.tokens)), mode="edge") for run in members])
        parents = [locations[run.parent] for run in members if run.parent is not None]
        calls.append(Call(to_device(torch.from_numpy(tokens), device), parents))
        start += tokens.size
    return Branches(calls, to_device(torch.from_numpy(places), device))


def _runs(packed: PackedBatch, least_saving: int) -> list[_Run]:
    """The tree's edges, parents first. A prefix that is not worth sharing is repeated in each of its branches."""
    runs: list[_Run] = []
    shared = [segment.shared for segment in packed.segments]
    pending: list[tuple[int, int, int, int | None, int]] = [(0, len(shared), 0, None, 0)]
    while pending:
        first, last, start, parent, depth = pending.pop()
        if last - first == 1:
            runs += [_Run(tokens, parent, depth, True)] if len(tokens := packed.paths[first][start:]) else []
            continue
        end = min(shared[first + 1 : last])  # Rows are sorted, so that is what they all share.
        bounds = [first, *(row for row in range(first + 1, last) if shared[row] == end), last]
        if end - start >= _SHORTEST_CALL and (end - start) * (len(bounds) - 2) >= least_saving:
            runs.append(_Run(packed.paths[first][start:end], parent, depth, False))
            start, parent, depth = end, len(runs) - 1, depth + 1
        pending += [(low, high, start, parent, depth) for low, high in pairwise(bounds)]
    return runs
