import math

import pytest
import torch
from torch.nn.functional import cross_entropy, linear
from torch.utils._python_dispatch import TorchDispatchMode

from hf_rlhf_trainers.kernels import cross_entropy as chunking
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


def run_chunked(route, hidden, weight, bias, *rest):
    if route == "linear":
        return chunking.linear_cross_entropy(hidden, weight, bias, *rest)
    return chunking.chunked_cross_entropy(hidden, lambda chunk: linear(chunk, weight, bias), *rest)


@pytest.mark.parametrize("route", ["linear", "any"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("tokens", [0, 1, 3, 11])
def test_chunked_cross_entropy_equals_torchs(route, smoothing, tokens, monkeypatch):
    monkeypatch.setattr(chunking, "CHUNK_TOKENS", 4)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((tokens, 6), (9, 6), (9,))]
    targets, counts = torch.randint(9, (tokens,)), torch.randint(1, 4, (tokens,))

    loss, nll = run_chunked(route, *inputs, targets, counts, smoothing)
    expected = (cross_entropy(linear(*inputs), targets, reduction="none", label_smoothing=smoothing) * counts).sum()

    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(nll, cross_entropy(linear(*inputs), targets, reduction="none"))
    torch.testing.assert_close(torch.autograd.grad(3 * loss, inputs), torch.autograd.grad(3 * expected, inputs))


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("route", ["linear", "any"])
def test_no_more_than_a_chunk_of_logits_is_made_or_kept(route):
    tokens, vocabulary, kept = 4 * chunking.CHUNK_TOKENS, 1000, []
    hidden, weight = torch.randn(tokens, 8, requires_grad=True), torch.randn(vocabulary, 8, requires_grad=True)

    def keep(tensor):
        kept.append(tensor.numel())
        return tensor

    with LargestTensor() as largest:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            loss, _ = run_chunked(route, hidden, weight, None, torch.randint(vocabulary, (tokens,)), torch.ones(tokens))
        loss.backward()
    assert largest.elements == chunking.CHUNK_TOKENS * vocabulary
    assert sum(kept) < vocabulary * chunking.CHUNK_TOKENS / 10
