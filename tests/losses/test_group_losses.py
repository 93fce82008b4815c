"""The maths of GRPO's variants, against values worked out by hand."""

import math

import torch
from torch import tensor

from hf_rlhf_trainers.losses.advantages import decoupled_rewards, standardized
from hf_rlhf_trainers.losses.policy import is_near_sampler, vespo_weights

NAN = math.nan


def test_vespo_weighs_a_row_by_its_whole_ratio_and_one_that_has_not_moved_by_one():
    log_ratio = tensor([[0.0, 0.0], [math.log(4), -math.log(2)], [1e3, 1e3]], requires_grad=True)
    weights = vespo_weights(log_ratio, power=tensor([[2.0], [3.0], [2.0]]), decay=tensor([[3.0], [2.0], [3.0]]))
    torch.testing.assert_close(weights, tensor([[1.0], [2**3 * math.exp(-2)], [0.0]]))
    assert not weights.requires_grad


def test_only_a_bad_row_that_has_become_unlikely_is_off_policy():
    log_ratio = tensor([[-1.0, -0.2], [-1.0, -0.2], [-0.4, -9.0]])
    mask = tensor([[True, True], [True, True], [True, False]])
    found = is_near_sampler(log_ratio, tensor([[-1.0], [1.0], [-1.0]]), mask, threshold=0.5)
    assert found[:, 0].tolist() == [False, True, True]


def test_standardising_leaves_out_what_is_missing():
    torch.testing.assert_close(standardized(tensor([1.0, NAN, 3.0, 5.0])), tensor([-2.0, 0, 0, 2]) / 2.0001)
    assert standardized(tensor([NAN, 7.0])).tolist() == [0, 0]


def test_each_source_counts_by_its_weight_and_not_by_its_scale():
    rewards = tensor([[[0.0, 100, 200, NAN]], [[3.0, 2, 1, NAN]]])
    expected = tensor([[-1 + 3, 0, 1 - 3, NAN]])
    found = decoupled_rewards(rewards, weights=tensor([1.0, 3.0]))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0, equal_nan=True)
