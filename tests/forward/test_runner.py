"""`ModelRunner` and what plugs into it, without a trainer."""

from dataclasses import replace

import pytest
import torch

from hf_rlhf_trainers import TokenBatch
from hf_rlhf_trainers.forward.readouts.language import LogProbs
from hf_rlhf_trainers.forward.readouts.model_loss import CrossEntropy
from hf_rlhf_trainers.forward.readouts.scalar import ClassifierScores
from hf_rlhf_trainers.forward.runner import ModelRunner
from hf_rlhf_trainers.kernels.attention import sdpa
from hf_rlhf_trainers.packing.packed_batch import PackedBatch

from .. import tiny

CPU, ROWS = torch.device("cpu"), tiny.branching_rows()


def batch(**more):
    inputs = tiny.padded(ROWS)
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    return TokenBatch({**inputs, "labels": labels, **more})


def nll_alone(model):
    return torch.stack([tiny.nll_alone(model, row, row) for row in ROWS])


@pytest.mark.parametrize("reason", [None, "it was asked for"])
@pytest.mark.parametrize(
    ("build", "readout", "read", "naive"),
    [
        (tiny.language_model, LogProbs(), lambda result: -result.logprobs.sum(1), nll_alone),
        (tiny.language_model, CrossEntropy(), lambda result: result.total, lambda model: nll_alone(model).sum()),
        (tiny.reward_model, ClassifierScores(), lambda result: result, lambda model: tiny.scores_alone(model, ROWS)),
    ],
    ids=["log_probs", "cross_entropy", "scores"],
)
def test_each_readout_on_each_path_equals_one_row_at_a_time(build, readout, read, naive, reason):
    runner = ModelRunner(model := build(), readout)
    assert runner.test_model(CPU, reason).fast == (reason is None)
    found, expected = read(runner.forward(batch(), readout)), naive(model)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert tiny.relative_error(tiny.gradients(model, found.sum()), tiny.gradients(model, expected.sum())) < 1e-4


@pytest.mark.parametrize(("reason", "max_tokens"), [(None, None), (None, 20), ("asked", None), ("asked", 20)])
def test_statistics_on_each_path_equal_those_of_one_row_at_a_time(reason, max_tokens):
    model, rows = tiny.language_model().eval(), [list(row) for row in ROWS]
    for row in rows:  # One label that the model would choose, at least.
        row.append(int(model(torch.tensor([row])).logits[0, -1].argmax()))
    inputs, expected = tiny.padded(rows), []
    for row in rows:
        probs = (logits := model(torch.tensor([row])).logits[0, :-1].detach()).softmax(1)
        is_top1, entropy = logits.argmax(1) == torch.tensor(row[1:]), -(probs * probs.log()).sum(1)
        expected.append(torch.stack([entropy, is_top1, logits.mean(1), probs.square().sum(1).log()], 1))
    expected = torch.nn.utils.rnn.pad_sequence(expected, batch_first=True).unbind(-1)
    tokens = TokenBatch({**inputs, "labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)})
    runner = ModelRunner(model, LogProbs())
    runner.test_model(CPU, reason)
    runner.max_tokens = max_tokens
    with torch.set_grad_enabled(max_tokens is None):
        policy, loss = (runner.forward(tokens, readout(statistics=True)) for readout in (LogProbs, CrossEntropy))
        assert runner.forward(tokens, LogProbs()).is_top1 is runner.forward(tokens, CrossEntropy()).row_entropy is None
        assert runner.forward(tokens, CrossEntropy()).row_top1.tolist() == loss.row_top1.tolist()
    found = (policy.is_top1, policy.mean_logits, policy.log_sum_sq_probs, loss.row_entropy, loss.row_top1)
    torch.testing.assert_close(found, (*expected[1:], expected[0].sum(1), expected[1].sum(1)), rtol=1e-4, atol=1e-4)
    assert not any(each.requires_grad for each in found)


def test_packing_and_attention_plug_in_separately():
    sizes = []

    def attention(query, key, value, packed, *settings):
        sizes.append(len(query))
        return sdpa.padded(query, key, value, packed, *settings)

    runner = ModelRunner(model := tiny.language_model(), LogProbs())
    runner.test_model(CPU)
    runner.packing = replace(runner.packing, attention=attention)
    shared = runner.forward(batch(), LogProbs())
    runner.packing = replace(runner.packing, pack=lambda ids, mask, _: PackedBatch(ids, mask, share_prefixes=False))
    apart = runner.forward(batch(), LogProbs())
    distinct = {tuple(row[: end + 1]) for row in ROWS for end in range(len(row))}
    assert sizes == [len(distinct)] * 2 + [sum(map(len, ROWS))] * 2
    for result in (shared, apart):
        torch.testing.assert_close(-result.logprobs.sum(1), nll_alone(model), rtol=1e-4, atol=1e-4)


def test_the_model_is_tested_with_the_attention_and_the_readout_that_it_will_run_with():
    class Failing(LogProbs):
        def from_tokens(self, packed, batch):
            raise KeyError("this readout")

    runner = ModelRunner(tiny.language_model(), LogProbs())
    runner.packing = replace(runner.packing, attention=lambda query, *rest: sdpa.attend(query.flip(1), *rest))
    assert "its hidden states differ" in runner.test_model(CPU).reason
    assert "this readout" in ModelRunner(runner.model, Failing()).test_model(CPU).reason


def test_one_batch_can_fall_back_and_says_why():
    notices = []
    runner = ModelRunner(tiny.language_model(), LogProbs(), notices.append)
    runner.test_model(CPU)
    assert runner.plan(batch(token_type_ids=torch.zeros(1)), LogProbs()).reason == "the batch holds token_type_ids"
    assert runner.plan(batch(), LogProbs()).fast
    assert ["token_type_ids" in each for each in notices] == [True]


@pytest.mark.parametrize("fails", [False, True])
def test_a_pass_leaves_the_model_as_it_was(fails):
    def state():
        parts = [(set(vars(each)), [*each._forward_hooks], [*each._forward_pre_hooks]) for each in model.modules()]
        return parts, model.config._attn_implementation

    runner = ModelRunner(model := tiny.language_model("gpt2"), LogProbs())
    runner.test_model(CPU)
    before = state()
    if fails:
        runner.packing = replace(runner.packing, attention=lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            runner.forward(batch(), LogProbs())
    else:
        runner.forward(batch(), LogProbs()).logprobs.sum().backward()
    assert state() == before
