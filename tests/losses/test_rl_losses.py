"""The maths of PPO, GRPO, ILQL and DPO, against values worked out by hand."""

import math
import statistics

import pytest
import torch
from torch import tensor

from hf_rlhf_trainers.losses import advantages, ilql, policy, preference
from hf_rlhf_trainers.losses.advantages import RunningMoments, adapted_kl_coefficient

NAN = math.nan
MASK = tensor([[True, True, True], [True, False, False], [False, False, False]])


def assert_equals(found, expected):
    torch.testing.assert_close(found, tensor(expected))


def test_advantages_match_a_hand_worked_example_and_ignore_padding():
    rewards, values = tensor([[0, 0, 1], [2, NAN, 7], [5, 5, 5]]), tensor([[0.5, 1, 2], [1, NAN, 9], [3, 3, 3]])
    # The errors are 0.4, 0.8 and -1; each advantage adds 0.45 times the next.
    expected = [[0.4 + 0.45 * 0.35, 0.35, -1], [1, 0, 0], [0, 0, 0]]
    assert_equals(advantages.generalized_advantages(rewards, values, MASK, gamma=0.9, lam=0.5), expected)


def test_a_reward_goes_to_the_last_action_and_an_empty_completion_gets_none():
    assert_equals(advantages.at_last_action(tensor([1, 2, 3]), MASK), [[0, 0, 1.0], [2, 0, 0], [0, 0, 0]])


def test_whitening_reads_only_what_is_under_the_mask():
    values = tensor([[1, 1, 5], [5, NAN, 100], [7, 7, 7]])
    assert_equals(advantages.whitened(values, MASK), [[-1, -1, 1.0], [1, 0, 0], [0, 0, 0]])
    assert not advantages.whitened(torch.ones(3, 3), MASK).any()


def test_a_group_is_measured_against_its_own_rewards():
    rewards = tensor([[1.0, 2, 6], [3, 3, 3]])  # The sample variances are 7 and 0, and 2.8 for all six.
    centred = tensor([[-2.0, -1, 3], [0, 0, 0]])
    assert_equals(advantages.group_advantages(rewards, True, "none"), [[1 - 4, 2 - 3.5, 6 - 1.5], [0, 0, 0]])
    for scaling, divisor in {"none": 1, "group": 7**0.5 + 1e-4, "batch": 2.8**0.5 + 1e-4}.items():
        assert_equals(advantages.group_advantages(rewards, False, scaling), (centred / divisor).tolist())


def test_explained_variance():
    returns = tensor([1.0, 3.0])
    found = [advantages.explained_variance(values, returns) for values in (returns + 5, returns / 2, torch.zeros(2))]
    assert found == [1, 0.75, 0]


def test_the_policy_loss_is_clipped_only_where_the_ratio_has_moved_the_way_of_the_advantage():
    log_probs = tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    loss, is_clipped = policy.clipped_policy_loss(log_probs, tensor([2.0, -2, 2, -2, 2]), 0.2)
    assert_equals(loss, [-2.4, 3, -1, 1.6, -2.2])
    assert_equals(torch.autograd.grad(loss.sum(), log_probs)[0], [0, 3, -1, 0, -2.2])
    assert is_clipped.tolist() == [True, False, False, True, False]


def test_a_rising_ratio_has_a_clip_of_its_own():
    log_probs = tensor([1.25, 1.5, 0.75]).log()
    loss, is_clipped = policy.clipped_policy_loss(log_probs, tensor([2.0, 2, -2]), 0.2, clip_high=0.3)
    assert_equals(loss, [-2.5, -2.6, 1.6])
    assert is_clipped.tolist() == [False, True, True]


def test_the_kl_estimate_is_never_negative_and_its_mean_is_the_divergence():
    own, other = tensor([0.75, 0.25]), tensor([0.5, 0.5])
    estimates = policy.kl_estimate(own.log(), other.log())
    assert_equals(estimates, [math.log(1.5) - 1 / 3, 1 - math.log(2)])
    assert_equals(own @ estimates, 0.75 * math.log(1.5) + 0.25 * math.log(0.5))


def test_the_preference_losses():
    def losses(name, chosen, rejected, beta=1.0, margin=0.0):
        sides = (
            preference.Responses(side, torch.zeros_like(side), torch.ones_like(side)) for side in (chosen, rejected)
        )
        return preference.PAIRWISE_LOSSES[name].function(*sides, preference.PairwiseOptions(beta, margin, 0.0, 0.0))

    chosen, rejected = tensor([3.0, 0.5, 0]), tensor([1.0, 0, 1])
    assert_equals(losses("hinge", chosen, rejected), [0, 0.5, 2])
    assert_equals(losses("hinge", chosen, rejected, margin=1.5), [0.5, 2, 3.5])
    assert_equals(losses("ipo", chosen, rejected, beta=0.25), [0, 1.5**2, 9])
    # Odds of 3 against 1, and a certainty on each side.
    log_probs = tensor([[0.75, 1], [0.5, 1]]).log().requires_grad_()
    assert_equals(loss := losses("orpo", *log_probs), [-math.log(0.75), math.log(2)])
    assert torch.autograd.grad(loss.sum(), log_probs)[0].isfinite().all()


def test_the_value_loss_is_the_larger_of_two():
    values = tensor([0.5, -0.5, 0.1], requires_grad=True)
    loss, is_clipped = policy.clipped_value_loss(values, torch.zeros(3), torch.ones(3), 0.2)
    assert_equals(loss, [0.32, 1.125, 0.405])
    assert_equals(torch.autograd.grad(loss.sum(), values)[0], [0, -1.5, -0.9])
    assert is_clipped.tolist() == [True, False, False]


def test_the_q_loss_aims_at_the_reward_and_the_next_value_and_at_nothing_after_the_end():
    values = tensor([[9, 2, 4.0], [9, NAN, 7], [1, 1, 1]], requires_grad=True)
    qs, rewards = torch.stack([torch.zeros(3, 3), torch.ones(3, 3)]), tensor([[0, 0, 3.0], [-1, 0, 0], [0, 0, 0]])
    loss = ilql.q_learning_loss(qs, values, rewards, MASK, gamma=0.5)
    assert_equals(loss[MASK], [1.0 + 0, 4 + 1, 9 + 4, 1 + 4])  # The targets are 1, 2, 3 and -1.
    assert not loss.requires_grad


def test_the_other_ilql_losses():
    assert_equals(ilql.expectile_loss(tensor([0.0, 3]), tensor([2.0, 2]), tau=0.7), [0.7 * 4, 0.3 * 1])
    assert_equals(ilql.conservative_loss(tensor([[0.5], [0.25]]).log()), [math.log(8)])
    loss = ilql.advantage_weighted_loss(tensor([-2.0, -2]), tensor([3.0, 900]), tensor([1.0, 1]), beta=0.5)
    assert_equals(loss, [2 * math.e, 200])


def test_running_moments_are_those_of_all_numbers():
    moments, numbers = RunningMoments(), [3.0, 3.0, 1e3, -2.0, 0.5]
    moments.add(tensor(numbers[:2]))
    assert moments.divisor == 1
    moments.add(tensor(numbers[2:]))
    assert (moments.mean, moments.divisor) == pytest.approx((statistics.fmean(numbers), statistics.pstdev(numbers)))


def test_the_kl_coefficient_follows_a_clipped_error():
    found = [adapted_kl_coefficient(0.1, kl, target=6, episodes=500, horizon=1000) for kl in (6.6, 60, 0)]
    assert found == pytest.approx([0.105, 0.11, 0.09])
