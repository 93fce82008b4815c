"""The calls in which a recurrent layer computes a tree of rows."""

import pytest
import torch

from hf_rlhf_trainers.packing.branches import plan_branches
from hf_rlhf_trainers.packing.packed_batch import PackedBatch

from .. import tiny


def histories(branches):
    """For each place in the calls' outputs, the tokens that the recurrence has seen there."""
    rows = []
    for call in branches.calls:
        starts = [rows[number][row][-1] for number, row in call.parents] or [[]] * len(call.tokens)
        pairs = zip(starts, call.tokens.tolist(), strict=True)
        rows.append([[start + tokens[: end + 1] for end in range(len(tokens))] for start, tokens in pairs])
    return [history for call in rows for row in call for history in row]


@pytest.mark.parametrize("least_saving", [1, 4, 100])
def test_each_token_comes_after_exactly_its_own_row(least_saving):
    for seed in range(200):
        packed = PackedBatch(**tiny.padded(rows := tiny.random_rows(seed)))
        branches = plan_branches(packed, least_saving)
        seen = histories(branches.with_calls(len(branches.calls) + 1))
        for row, index in zip(rows, packed.token_index.tolist(), strict=True):
            assert [seen[branches.places[token]] for token in index[: len(row)]] == [
                index[: end + 1] for end in range(len(row))
            ]


@pytest.mark.parametrize(("least_saving", "shapes"), [(3, [(1, 3), (2, 2)]), (4, [(2, 5)])])
def test_a_prefix_gets_a_call_of_its_own_if_that_saves_enough(least_saving, shapes):
    packed = PackedBatch(torch.tensor([[1, 2, 3, 4, 5], [1, 2, 3, 6, 7]]), torch.ones(2, 5, dtype=torch.bool))
    assert [call.tokens.shape for call in plan_branches(packed, least_saving).calls] == shapes
