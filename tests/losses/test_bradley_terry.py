import math

import pytest
import torch

from hf_rlhf_trainers.losses.preference import bradley_terry_loss, comparisons

LN3 = math.log(3)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, math.log(4 / 3)),  # A gap of ln 3 wins three times in four.
        ({"margin": LN3}, math.log(2)),
        ({"label_smoothing": 0.1}, 0.9 * math.log(4 / 3) + 0.1 * math.log(4)),
        ({"center_rewards_coefficient": 0.5}, math.log(4 / 3) + 0.5 * (2 + LN3) ** 2),
    ],
)
def test_bradley_terry_matches_hand_worked_values(options, expected):
    assert bradley_terry_loss(torch.tensor([1 + LN3]), torch.tensor([1.0]), **options).item() == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_wrong_way_gap_of_1000_costs_1000_with_a_finite_gradient(dtype):
    scores = torch.tensor([-500.0, 500.0], dtype=dtype, requires_grad=True)
    loss = bradley_terry_loss(scores[:1], scores[1:]).sum()
    loss.backward()
    assert (loss.item(), loss.dtype, scores.grad.tolist()) == (1000, torch.float32, [-1, 1])


def test_ties_and_absent_responses_give_no_comparison():
    found = comparisons(torch.tensor([[1, 0, 1], [0, 1, -100], [0, 0, 0]]))
    assert torch.stack(found, 1).tolist() == [[0, 1, 0], [0, 1, 2], [1, 0, 1]]
