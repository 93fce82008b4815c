"""The tiled vocabulary loss, against torch's own functions on all the logits at once."""

import math
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.functional import cross_entropy, linear
from torch.utils._python_dispatch import TorchDispatchMode

from hf_rlhf_trainers.kernels import devices
from hf_rlhf_trainers.kernels.vocabulary import LinearHead, LogitRule, summed_cross_entropy, token_scores

WIDTH, VOCABULARY = 6, 19
CAPPED = LogitRule(scale=1.5, cap=3.0)
TASKS = {
    "sum": {},
    "smoothed sum": {"rule": CAPPED, "label_smoothing": 0.2},
    "scores": {"rule": LogitRule(scale=0.5), "temperature": 0.7},
    "scores and entropy": {"entropy_gradient": True},
    "capped scores and entropy": {"rule": CAPPED, "temperature": 0.7, "entropy_gradient": True},
}
HEADS = ["trained", "frozen", "called"]


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    """Three tokens keep all their tiles. Eleven make three blocks or chunks, or keep two tiles of five."""
    monkeypatch.setattr(devices, "CPU_SIZES", devices.Sizes(1, 4, block_tokens=4, chunk_tokens=4, kept_bytes=400))


class Problem:
    def __init__(self, task, head, tokens=11, dtype=torch.float32, width=WIDTH, vocabulary=VOCABULARY):
        self.options, self.is_sum, self.is_called = TASKS[task], task.endswith("sum"), head == "called"
        self.hidden = torch.randn(tokens, width, dtype=dtype, requires_grad=True)
        self.weight = (torch.randn(vocabulary, width, dtype=dtype) / width**0.5).requires_grad_(head != "frozen")
        self.bias = torch.randn(vocabulary, dtype=dtype, requires_grad=head != "frozen")
        self.targets, self.counts = torch.randint(vocabulary, (tokens,)), torch.randint(1, 4, (tokens,))
        self.upstream = torch.randn(() if self.is_sum else (2, tokens))

    def ours(self):
        head = LinearHead(self.weight, self.bias)
        head = head.__call__ if self.is_called else head
        if self.is_sum:
            return summed_cross_entropy(self.hidden, head, self.targets, self.counts, **self.options)
        return (token_scores(self.hidden, head, self.targets, **self.options),)

    def naive(self, dtype=torch.float64):
        logits = linear(*(each.to(dtype) for each in (self.hidden, self.weight, self.bias))).double()
        logits = self.options.get("rule", LogitRule())(logits) / self.options.get("temperature", 1)
        losses = partial(cross_entropy, logits, self.targets, reduction="none")
        if self.is_sum:
            total = (losses(label_smoothing=self.options.get("label_smoothing", 0.0)) * self.counts).sum()
            return total.float(), losses().detach().float()
        entropy = -(logits.softmax(-1) * logits.log_softmax(-1).clamp(min=-1e30)).sum(-1)
        return (torch.stack([-losses(), entropy if "entropy_gradient" in self.options else entropy.detach()]).float(),)

    def results(self, outputs):
        """The outputs, and the gradients of the hidden states, the weight and the bias."""
        trained = [each for each in (self.hidden, self.weight, self.bias) if each.requires_grad]
        return [*outputs, *torch.autograd.grad(outputs[0], trained, self.upstream, retain_graph=True)]


def error(found, expected):
    return float((found.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm())


class Operations(TorchDispatchMode):
    """Notes each operation's name and results."""

    def __init__(self):
        super().__init__()
        self.names, self.results, self.multiplications = set(), [], 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result, name = operation(*arguments, **options or {}), operation.overloadpacket.__name__
        self.names.add(name)
        self.results += [result.shape] if isinstance(result, torch.Tensor) else []
        self.multiplications += result.numel() * len(arguments[-1]) if name in ("mm", "addmm", "addmm_") else 0
        return result


def test_log_probabilities_and_entropy_take_the_temperature():
    logits = torch.tensor([[2 * math.log(3), 0, -math.inf]])
    found = token_scores(logits, torch.clone, torch.tensor([1]), temperature=2.0)
    assert found.flatten().tolist() == pytest.approx([math.log(0.25), -0.75 * math.log(0.75) - 0.25 * math.log(0.25)])


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("head", HEADS)
def test_values_and_gradients_equal_torchs_also_in_a_second_backward(task, head):
    for tokens in (0, 1, 3, 11):
        problem = Problem(task, head, tokens)
        outputs, expected = problem.ours(), problem.results(problem.naive())
        torch.testing.assert_close([problem.results(outputs), problem.results(outputs)], [expected, expected])
        assert [each.requires_grad for each in outputs[1:]] == [False] * problem.is_sum
        with torch.inference_mode():
            torch.testing.assert_close(problem.ours(), outputs)


def assert_statistics_are_right(head):
    for task in ("sum", "smoothed sum", "scores", "capped scores and entropy"):
        problem = Problem(task, head)
        for each in (problem.hidden, problem.weight, problem.bias):
            each.data = each.data.mul(4).round() / 4  # So that equal logits stay equal.
        for each in (problem.weight, problem.bias):  # The likeliest token always has a twin, in its tile or another.
            each.data = each.data[[0, 0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 2, 3, 4, 5, 6, 7, 8, 8]]
        logits = linear(problem.hidden, problem.weight, problem.bias).detach().double()
        logits = problem.options.get("rule", LogitRule())(logits) / problem.options.get("temperature", 1)
        problem.targets[:4] = logits[:4].argmax(1)
        problem.targets[4:8] = VOCABULARY - 1 - logits[4:8].flip(1).argmax(1)
        plain = problem.results(problem.naive())
        problem.options = problem.options | dict.fromkeys(
            ["top1", "entropy"] if problem.is_sum else ["statistics"], True
        )
        outputs, is_top1, probs = problem.ours(), logits.argmax(1) == problem.targets, logits.softmax(1)
        assert is_top1[:8].tolist() == [True] * 4 + [False] * 4
        if problem.is_sum:
            outputs, found, expected = outputs[:2], outputs[2:], [is_top1, -(probs * probs.log()).sum(1)]
            assert not any(each.requires_grad for each in found)
        else:
            outputs, found = [outputs[0][:2]], outputs[0][2:]
            expected = [is_top1, logits.mean(1), probs.square().sum(1).log()]
        torch.testing.assert_close(list(found), [each.float() for each in expected])
        torch.testing.assert_close(problem.results(outputs), plain)


@pytest.mark.parametrize("head", HEADS)
def test_statistics_equal_torchs_and_change_no_gradient(head):
    assert_statistics_are_right(head)


@pytest.mark.parametrize("head", HEADS)
def test_the_top1_alone_is_the_first_of_equal_logits_in_wide_tiles_too(head, monkeypatch):
    monkeypatch.setattr(devices, "CPU_SIZES", devices.Sizes(1, 256, block_tokens=64, chunk_tokens=64))
    problem = Problem("sum", head, tokens=200, vocabulary=600)
    for each in (problem.hidden, problem.weight, problem.bias):
        each.data = each.data.round()  # So that there are many equal logits.
    logits = linear(problem.hidden, problem.weight, problem.bias)
    problem.targets[:100], problem.targets[100:] = logits[:100].argmax(1), 599 - logits[100:].flip(1).argmax(1)
    expected, problem.options = logits.argmax(1) == problem.targets, {"top1": True}
    assert 100 < expected.sum() < 180
    assert problem.ours()[2].tolist() == expected.tolist()


def test_statistics_cost_nothing_unless_asked_for_and_never_hold_all_logits():
    problem = Problem("scores", "trained", tokens=40)
    for statistics in (False, True):
        problem.options = {"statistics": statistics}
        with Operations() as operations:
            problem.ours()
        assert ("max" in operations.names, "pow" in operations.names) == (statistics, statistics)
        assert max(shape.numel() for shape in operations.results) <= 40 * 7


@pytest.mark.parametrize("task", ["sum", "scores and entropy"])
@pytest.mark.parametrize("head", HEADS)
def test_whole_tiles_may_be_ruled_out_and_the_other_logits_be_near_1000(task, head):
    problem = Problem(task, head)
    problem.targets = torch.randint(5, 12, (11,))
    for each in (problem.hidden, problem.weight):
        each.data = each.data.mul(4).round() / 4  # So that the logits are exact.
    problem.bias.data = torch.tensor([-math.inf] * 5 + [1000.0] * 7 + [-math.inf] * 4 + [-3e38] * 3)
    torch.testing.assert_close(problem.results(problem.ours()), problem.results(problem.naive()))


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_close_and_gives_fp32_values(head, dtype, autocast):
    for task in TASKS:
        problem = Problem(task, head, dtype=torch.float32 if autocast else dtype)
        with torch.autocast("cpu", dtype, enabled=autocast):
            outputs = problem.ours()
        for found, expected in zip(problem.results(outputs), problem.results(problem.naive()), strict=True):
            assert found.dtype == expected.dtype and error(found, expected) < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize(("task", "head"), [("sum", "trained"), ("scores", "trained"), ("scores", "called")])
def test_the_bf16_weight_gradient_of_many_tokens_is_as_accurate_as_the_stock_one(task, head, monkeypatch):
    monkeypatch.setattr(devices, "CPU_SIZES", devices.Sizes(1, 32, block_tokens=512, chunk_tokens=512))
    stored = torch.float32 if head == "called" else torch.bfloat16  # Autograd sums a called head's in its own dtype.
    problem = Problem(task, head, 32_768, stored, width=16, vocabulary=64)
    with torch.autocast("cpu", torch.bfloat16, enabled=head == "called"):
        ours = problem.ours()
    ours, stock = (problem.results(each)[-2] for each in (ours, problem.naive(torch.bfloat16)))
    problem.weight = problem.weight.detach().double().requires_grad_()  # Or the exact gradient would be rounded too.
    exact = problem.results(problem.naive())[-2]
    assert error(ours, exact) < 1.2 * error(stock, exact)


@pytest.mark.parametrize(
    ("task", "head", "tokens", "products"),
    [
        ("sum", "trained", 11, 3),
        ("sum", "frozen", 11, 2),
        ("scores", "frozen", 11, 2),
        ("scores", "trained", 3, 3),
        ("scores", "trained", 11, 3 + 11 / 19),  # Eight columns were kept.
        ("scores", "called", 3, 3),
        ("scores", "called", 11, 3 + 8 / 11),  # The last chunk was kept.
    ],
)
def test_only_logits_beyond_the_budget_are_formed_twice(task, head, tokens, products):
    problem = Problem(task, head, tokens)
    with Operations() as operations:
        problem.results(problem.ours())
    assert operations.multiplications == round(products * tokens * WIDTH * VOCABULARY)


@pytest.mark.parametrize("task", ["sum", "scores"])
@pytest.mark.parametrize("head", HEADS)
def test_no_tensor_holds_all_logits_and_nothing_waits_for_the_device(task, head):
    problem = Problem(task, head, tokens=40)
    with Operations() as operations:
        problem.results(problem.ours())
    assert max(shape.numel() for shape in operations.results) <= 40 * WIDTH
    assert operations.names.isdisjoint({"_local_scalar_dense", "nonzero", "index", "index_put_", "lift_fresh"})


@pytest.mark.parametrize("task", ["sum", "scores"])
def test_the_weights_gradient_is_stored_without_a_copy(task):
    problem, addresses = Problem(task, "trained"), []
    problem.weight.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    problem.ours()[0].sum().backward()
    assert addresses == [problem.weight.grad.data_ptr()]


@pytest.mark.parametrize("task", ["sum", "scores"])
def test_the_weight_may_be_freed_and_gathered_again_before_backward(task):
    problem = Problem(task, "trained", tokens=3)
    expected, outputs = problem.results(problem.naive()), problem.ours()
    freed, problem.weight.data = problem.weight.data, problem.weight.data.clone()
    freed.fill_(math.nan)
    torch.testing.assert_close(problem.results(outputs), expected)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("place", [partial(torch.device, "meta"), FakeTensorMode], ids=["meta", "fake"])
def test_it_runs_without_data(task, head, place):
    with place():
        problem = Problem(task, head, tokens=5, dtype=torch.bfloat16, vocabulary=7)
        results = problem.results(problem.ours())
    assert results[1 + problem.is_sum].shape == problem.hidden.shape


@pytest.mark.parametrize("head", HEADS)
def test_targets_may_be_on_another_device(head):
    with torch.device("meta"):
        problem = Problem("sum", head)
    problem.targets = problem.counts = torch.ones(11, dtype=torch.long)
    assert all(each.is_meta for each in problem.results(problem.ours()))


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("target", [-100, VOCABULARY])
def test_a_target_outside_the_vocabulary_raises(head, target):
    problem = Problem("sum", head)
    problem.targets[5] = target
    with pytest.raises(RuntimeError, match="out of bounds"):
        problem.ours()


@pytest.mark.parametrize(("sized_for", "calls"), [(4, 1), (9, 3 + 2)])
def test_every_process_calls_a_sharded_head_equally_often(sized_for, calls):
    def count_calls(tokens):
        head, seen = torch.nn.Linear(WIDTH, VOCABULARY), []
        head.register_forward_hook(lambda *_: seen.append(None))
        hidden, targets = torch.randn(tokens, WIDTH), torch.zeros(tokens, dtype=torch.long)
        token_scores(hidden, head, targets, sized_for=sized_for).sum().backward()
        return len(seen)

    assert [count_calls(tokens) for tokens in (0, 1, sized_for)] == [calls] * 3


def test_a_head_may_need_its_own_output_in_backward():
    hidden, targets = torch.randn(11, VOCABULARY, requires_grad=True), torch.randint(VOCABULARY, (11,))
    losses = (-token_scores(hidden, torch.tanh, targets)[0].mean(), cross_entropy(hidden.tanh(), targets))
    torch.testing.assert_close(*(torch.autograd.grad(loss, hidden) for loss in losses))


def test_a_weight_that_wraps_other_tensors_is_not_sliced():
    class Quantised(torch.Tensor):
        __tensor_flatten__ = __tensor_unflatten__ = __getitem__ = None
        __torch_function__ = torch._C._disabled_torch_function_impl

    problem = Problem("scores", "frozen")
    problem.weight = problem.weight.as_subclass(Quantised)
    torch.testing.assert_close(problem.results(problem.ours()), problem.results(problem.naive()))
