"""DPO's relatives, against values worked out by hand."""

import math

import pytest
import torch
from torch import tensor

from hf_rlhf_trainers.losses.log_ratios import f_divergence_scores, length_discounts, on_policy_weights
from hf_rlhf_trainers.losses.preference import PAIRWISE_LOSSES, PairwiseOptions, Responses

LN2, LN3, ln = math.log(2), math.log(3), math.log


def losses(name, chosen, rejected, reference=(0.0, 0.0), lengths=(1, 1), **options):
    """At `beta` 1/2, given each side's log-ratios."""
    sides = zip(map(torch.as_tensor, (chosen, rejected)), map(tensor, reference), map(tensor, lengths), strict=True)
    options = {"beta": 0.5, "margin": 0.0, "label_smoothing": 0.0, "simpo_gamma": 0.0} | options
    responses = (Responses(ratios + base, base.expand_as(ratios), length) for ratios, base, length in sides)
    return PAIRWISE_LOSSES[name].function(*responses, PairwiseOptions(**options))


# The rewards are ln 3 and -ln 2, whose sigmoids are 3/4 and 1/3. The gap is ln 6, with a sigmoid of 6/7.
@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("sigmoid", {}, ln(7 / 6)),
        ("sigmoid_norm", {"lengths": (1, 2)}, ln(1 + 1 / (3 * 2**0.5))),
        ("robust", {"label_smoothing": 0.25}, (0.75 * ln(7 / 6) - 0.25 * ln(7)) / 0.5),
        ("robust", {"margin": LN2}, ln(4 / 3)),
        ("udpo", {"label_smoothing": 0.2}, -3 * ln((6 + 1 / 4) / 7)),  # The odds of a flip are 1/4, with a root of 1/2.
        ("udpo", {}, ln(7 / 6)),
        ("exo_pair", {"label_smoothing": 0.25}, 6 / 7 * ln(8 / 7) + 1 / 7 * ln(4 / 7)),
        ("exo_pair", {"label_smoothing": 1 / 7}, 0),
        ("discopop", {"discopop_tau": 0.5}, 1 / 37 * ln(7 / 6) + 36 / 37 / 6),
        ("nca_pair", {}, ln(4 / 3) + ln(4) / 2 + ln(3 / 2) / 2),
        ("bco_pair", {}, ln(4 / 3) + ln(3 / 2)),
        ("sppo_hard", {}, (2 * LN3 - 1) ** 2 + (1 - 2 * LN2) ** 2),
        ("apo_zero", {}, 1 / 4 + 1 / 3),
        ("apo_down", {}, 3 / 4 + 1 / 7),
        ("hinge", {"f_divergence_type": "forward_kl", "beta": 0.1}, 1 - 0.1 * (8 / 9 + 3)),  # The ratios are 9 and 1/4.
    ],
)
def test_a_comparisons_loss(name, options, expected):
    assert losses(name, [2 * LN3], [-2 * LN2], (-5.0, -7.0), **options).item() == pytest.approx(expected, abs=1e-5)


def test_the_aot_losses_compare_quantiles_and_not_pairs():
    # The log-ratios' gaps are 4 and -2 by pair, and 0 and 2 by quantile.
    found = losses("aot_unpaired", [4.0, 0], [0.0, 2], label_smoothing=0.1)
    assert found.tolist() == pytest.approx([LN2, ln(1 + 1 / math.e) + 0.1])
    # The policy's gaps are 4 and 0, and the reference's 0 and 2.
    found = losses("aot", [4.0, -2], [0.0, 0], reference=([0.0, 2], [0.0, 0]))
    assert found.tolist() == pytest.approx([LN2, ln(1 + 1 / math.e)])


@pytest.mark.parametrize("name", PAIRWISE_LOSSES)
def test_a_loss_and_its_gradient_are_finite_at_a_gap_of_a_thousand(name):
    ratios = tensor([-1000.0, 1000], requires_grad=True)
    loss = losses(name, ratios, -ratios, (-2000.0, -2000.0), label_smoothing=0.1).sum()
    assert loss.isfinite()
    assert torch.autograd.grad(loss, ratios)[0].isfinite().all()


@pytest.mark.parametrize(
    ("kind", "alpha", "expected"),
    [
        ("reverse_kl", 0.5, [0, 2 * LN2]),
        ("forward_kl", 0.5, [0, 3 / 4]),
        ("js_divergence", 0.5, [0, ln(8 / 5)]),
        ("alpha_divergence", 0.5, [0, 1]),
        ("alpha_divergence", 2.0, [0, 3]),
        ("alpha_divergence", 1.0, [0, 2 * LN2]),
    ],
)
def test_the_divergences_at_ratios_of_1_and_4(kind, alpha, expected):
    assert f_divergence_scores(tensor([1.0, 4]).log(), kind, alpha).tolist() == pytest.approx(expected, abs=1e-6)
    assert f_divergence_scores(tensor([-500.0, 500]), kind, alpha).isfinite().all()


def test_tokens_beyond_the_shorter_response_are_discounted():
    assert length_discounts(tensor([3, 2, 1, 3]), 0.5).tolist() == [[1, 0.5, 0.5], [1, 1, 0.5]] * 2


def test_a_responses_weight_is_the_geometric_mean_of_its_probabilities_over_a_sampled_tokens():
    log_probs = tensor([[0.5, 0.125], [0.1, 1]]).log().requires_grad_()
    weights = on_policy_weights(log_probs, tensor([[0.5, 0.5], [0.4, 1]]).log(), tensor([2, 1]))
    assert (weights.tolist(), weights.requires_grad) == (pytest.approx([0.5, 0.25]), False)
