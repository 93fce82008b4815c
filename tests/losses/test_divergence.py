"""The divergences against values that were worked out by hand."""

from math import inf, log

import pytest
import torch

from hf_rlhf_trainers.losses.divergence import entropy, generalized_jsd

# With beta = 1/4 the mixture of these is (9/16, 7/16).
STUDENT, TEACHER = [1 / 2, 1 / 2], [3 / 4, 1 / 4]


def value_and_gradient(student, teacher, beta):
    logits = torch.tensor(student).log().requires_grad_()
    value = generalized_jsd(logits.log_softmax(-1), torch.tensor(teacher).log(), beta)
    return value.item(), torch.autograd.grad(value, logits)[0].tolist()


@pytest.mark.parametrize(
    ("beta", "value", "slope"),
    [
        (0, 3 / 4 * log(3 / 2) + 1 / 4 * log(1 / 2), 1 / 2 - 3 / 4),
        (1, 1 / 2 * log(2 / 3) + 1 / 2 * log(2), -log(3) / 4),
        (
            1 / 4,
            1 / 4 * (3 / 4 * log(4 / 3) + 1 / 4 * log(4 / 7)) + 3 / 4 * (log(8 / 9) + log(8 / 7)) / 2,
            3 / 4 * log(7 / 9) / 4,
        ),
    ],
)
def test_two_words(beta, value, slope):
    expected = pytest.approx(value, rel=1e-5), pytest.approx([slope, -slope], rel=1e-5)
    assert value_and_gradient(STUDENT, TEACHER, beta) == expected


@pytest.mark.parametrize("beta", [0, 1 / 4, 1])
def test_a_word_that_both_rule_out_changes_nothing(beta):
    value, gradient = value_and_gradient(STUDENT, TEACHER, beta)
    expected = pytest.approx(value), pytest.approx([*gradient, 0])
    assert value_and_gradient([*STUDENT, 0], [*TEACHER, 0], beta) == expected


def test_distributions_with_no_word_in_common():
    assert [value_and_gradient([1.0, 0], [0, 1.0], beta)[0] for beta in (0, 1 / 2, 1)] == pytest.approx(
        [inf, log(2), inf]
    )


@pytest.mark.parametrize("beta", [0, 1 / 4, 1])
def test_a_broken_teacher_is_not_hidden(beta):
    assert generalized_jsd(torch.tensor(STUDENT).log(), torch.full([2], torch.nan), beta).isnan()


def test_entropy():
    assert entropy(torch.tensor([1 / 2, 1 / 4, 1 / 4, 0]).log()).item() == pytest.approx(3 / 2 * log(2))
