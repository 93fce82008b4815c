"""The divergence in chunks equals that of all the logits, and never has them."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_rlhf_trainers.kernels.divergence import CPU_CHUNK_TOKENS, token_divergences
from hf_rlhf_trainers.kernels.vocabulary import LogitRule

from .. import distilling, tiny


class PeakOfLogits(TorchDispatchMode):
    """Counts the rows that are alive at once in tensors with a column for each word."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.rows, self.peak = vocabulary, weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and each.shape[-1:] == (self.vocabulary,):
                storage = each.untyped_storage()
                self.rows[storage] = storage.nbytes() / each.itemsize / self.vocabulary
        self.peak = max(self.peak, sum(self.rows.values()))
        return result


def problem(tokens, vocabulary=50):
    head, teacher = nn.Linear(8, vocabulary), nn.Linear(12, vocabulary)
    hidden, states = (3 * torch.randn(tokens, width) for width in (8, 12))
    return hidden.requires_grad_(), head, torch.randint(vocabulary, [tokens]), lambda numbers: teacher(states[numbers])


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize(
    ("tokens", "vocabulary", "rule", "temperature"),
    [(300, 50, LogitRule(), 1.0), (300, 2000, LogitRule(0.5, 2.0), 0.7), (5, 50, LogitRule(3.0), 2.0)],
)
def test_values_and_gradients_under_any_weights(beta, tokens, vocabulary, rule, temperature):
    hidden, head, targets, teacher = problem(tokens, vocabulary)
    options = {"beta": beta, "rule": rule, "temperature": temperature, "entropy_gradient": True}
    found = token_divergences(hidden, head, targets, teacher, **options)

    logits = rule(head(hidden))
    student = torch.distributions.Categorical(logits=logits / temperature)
    divergence = distilling.divergence(logits, teacher(torch.arange(tokens)), beta, temperature).float()
    expected, weights = torch.stack([student.log_prob(targets), student.entropy(), divergence]), torch.randn(3, tokens)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    gradients = (torch.autograd.grad(each, [hidden, *head.parameters()], weights) for each in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_under_autocast_the_divergence_and_the_sum_of_gradients_are_in_fp32():
    hidden, head, targets, teacher = problem(600)
    exact = tiny.gradients(head, token_divergences(hidden, head, targets, teacher, beta=1)[2].sum())
    with torch.autocast("cpu", torch.bfloat16):
        found = token_divergences(hidden, head, targets, teacher, beta=1)
    gradients = tiny.gradients(head, found[2].sum())
    assert found.dtype == torch.float32 and tiny.relative_error(gradients, exact) < 2e-2
    assert not torch.equal(gradients["weight"], gradients["weight"].bfloat16().float())


def test_without_tokens_both_heads_are_still_called_as_often_as_another_process_calls_them():
    (hidden, head, targets, teacher), calls = problem(0), []
    head.register_forward_hook(lambda *_: calls.append("student"))
    counted = lambda numbers: calls.append("teacher") or teacher(numbers)  # noqa: E731
    found = token_divergences(hidden, head, targets, counted, beta=0.5, sized_for=CPU_CHUNK_TOKENS + 1)
    assert calls == ["teacher", "student"] * 2
    found.sum().backward()
    assert found.shape == (3, 0) and not head.weight.grad.any()


@pytest.mark.parametrize("beta", [0.5, 1])
def test_the_logits_that_a_training_step_holds_do_not_grow_with_its_tokens(beta):
    def peak(count, compute):
        ids = torch.randint(5, tiny.VOCABULARY, [count, 65]).tolist()
        with PeakOfLogits(tiny.VOCABULARY) as mode:
            compute([{"input_ids": row, "labels": row} for row in ids])
        return mode.peak

    def train(rows):
        distilling.trainer(rows=rows, lmbda=0, beta=beta, per_device_train_batch_size=len(rows)).train()

    def naive(rows):
        distilling.divergences(tiny.language_model(), distilling.teacher(), rows, beta).sum().backward()

    assert peak(40, train) < min(1.05 * peak(4, train), 40 * 64)
    assert peak(4, naive) > 4 * 4 * 64
