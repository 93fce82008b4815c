"""What runs on a GPU, as far as a CPU can show it. `test_gpu.py` has the rest."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.utils._python_dispatch import TorchDispatchMode

from hf_rlhf_trainers import DPOTrainer, PairwiseDataCollator, RewardTrainer, SFTDataCollator, SFTTrainer
from hf_rlhf_trainers.forward.paths import ComputePath, Strategy
from hf_rlhf_trainers.forward.probe import Findings, Probe
from hf_rlhf_trainers.kernels import devices, softmax
from hf_rlhf_trainers.kernels.attention import sdpa, varlen
from hf_rlhf_trainers.kernels.attention.sdpa import AttentionSettings
from hf_rlhf_trainers.kernels.vocabulary import LogitRule
from hf_rlhf_trainers.packing.packed_batch import PackedBatch

from .. import tiny
from ..forward.exactness import ROWS, batched, build, errors, make
from ..naive_flash import naive_varlen, pretend_flash, pretend_flash_operators


def projections(layout, dtype=torch.bfloat16):
    return [torch.randn(layout.input_ids.shape[1], heads, 8).to(dtype).requires_grad_() for heads in (4, 2, 2)]


def test_the_bounds_of_a_hand_worked_layout():
    queries, keys, *most = PackedBatch(**tiny.padded([[5, 6, 7, 8], [9, 4], [5, 6, 9]])).cu_seqlens
    assert (queries.tolist(), keys.tolist(), most) == ([0, 4, 5, 7], [0, 4, 7, 9], [4, 4])


@pytest.mark.parametrize("window", [None, 1, 3])
def test_one_variable_length_call_equals_a_call_for_each_row(window, monkeypatch):
    layouts = [PackedBatch(**tiny.padded(tiny.random_rows(seed))) for seed in range(10)]
    inputs = list(map(projections, layouts))
    expected = [
        sdpa.attend(*(x.float() for x in xs), each, AttentionSettings(window))
        for xs, each in zip(inputs, layouts, strict=True)
    ]
    calls = pretend_flash(monkeypatch)
    for tensors, layout, wanted in zip(inputs, layouts, expected, strict=True):
        torch.testing.assert_close(sdpa.attend(*tensors, layout, AttentionSettings(window)), wanted.bfloat16())
    assert len(calls) == 2 + len(layouts)  # The kernel is tested once, with a window and without.


@pytest.mark.parametrize("task", ["sft", "reward"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral"])
def test_a_checkpointed_model_trains_through_it_under_autocast(task, kind, monkeypatch, notices):
    model, calls = make(task, kind), pretend_flash(monkeypatch)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    trainer = build(task, model)
    assert (trainer.compute_path.fast, calls) == (True, [])  # So the kernel's own test comes inside a checkpoint.
    trainer.model.train()
    assert max(errors(trainer, autocast=True)) < 0.05
    assert (len(calls), notices()) == (2 + 2 * 2, [])


@pytest.mark.parametrize("window", [None, 3])
def test_sinks_in_one_variable_length_call_equal_a_call_for_each_row(window, monkeypatch, notices):
    def results(dtype):
        *inputs, sinks = leaves = [each.detach().to(dtype).requires_grad_() for each in tensors]
        output = sdpa.attend(*inputs, layout, AttentionSettings(window, sinks=sinks))
        return [{"": each} for each in (output, *torch.autograd.grad(output, leaves, gradient.to(dtype)))]

    layout = PackedBatch(**tiny.padded(ROWS))
    tensors, gradient = [*projections(layout), (1 + torch.randn(4)).bfloat16()], projections(layout)[0].detach()
    expected, calls = results(torch.float32), pretend_flash_operators(monkeypatch)
    assert max(map(tiny.relative_error, results(torch.bfloat16), expected)) < 0.02
    assert (len(calls), notices()) == (2 + 1, [])


def test_a_checkpointed_model_with_sinks_trains_through_it_under_autocast(monkeypatch, notices):
    model, calls = tiny.language_model("gpt_oss", num_experts_per_tok=4), pretend_flash_operators(monkeypatch)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    trainer = build("sft", model)
    assert (trainer.compute_path.fast, calls) == (True, [])
    trainer.model.train()
    assert max(errors(trainer, autocast=True)) < 0.05
    assert (len(calls), notices()) == (2 + 2 * 2, [])


def wrong_gradient(query, *arguments, **options):
    return naive_varlen(2 * query - query.detach(), *arguments, **options)


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [(partial(naive_varlen, aligns_first=True), "differs"), (wrong_gradient, "differs"), (varlen_attn, "fails")],
)
def test_a_kernel_that_is_wrong_or_missing_is_not_used(kernel, fault, monkeypatch, notices):
    layout = PackedBatch(**tiny.padded(ROWS))
    inputs, state = projections(layout), torch.get_rng_state()
    expected = sdpa.attend(*inputs, layout, AttentionSettings())
    pretend_flash(monkeypatch, kernel)
    with torch.inference_mode():
        assert all(torch.equal(sdpa.attend(*inputs, layout, AttentionSettings()), expected) for _ in range(2))
    assert [f"because it {fault}" in notice for notice in notices()] == [True]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("dtype", "dropout"), [(torch.float32, 0.0), (torch.bfloat16, 0.1)])
def test_it_is_not_given_fp32_or_dropout(dtype, dropout, monkeypatch):
    layout, calls = PackedBatch(**tiny.padded(ROWS)), pretend_flash(monkeypatch)
    sdpa.attend(*projections(layout, dtype), layout, AttentionSettings(dropout=dropout))
    assert calls == []


def test_the_padded_back_end_never_calls_it(monkeypatch):
    monkeypatch.setenv("HF_RLHF_ATTENTION", "padded")
    layout, calls = PackedBatch(**tiny.padded(ROWS)), pretend_flash(monkeypatch)
    sdpa.attend(*projections(layout), layout, AttentionSettings())
    assert calls == []


def test_it_passes_its_test_while_unfused_attention_is_off(monkeypatch):
    pretend_flash(monkeypatch)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert varlen.takes(varlen.FLASH, *projections(PackedBatch(**tiny.padded(ROWS))))


@pytest.mark.parametrize("sinks", [None, torch.zeros(4)], ids=["plain", "sinks"])
def test_the_real_functions_take_these_arguments(sinks):
    """Without a GPU, their shape functions are all that can run."""
    layout = PackedBatch(**tiny.padded(ROWS))
    rows, _ = layout.ragged_rows, layout.cu_seqlens
    with FakeTensorMode(allow_non_fake_inputs=True):
        query, key, value = inputs = projections(layout)
        key, value = key.index_select(0, rows), value.index_select(0, rows)
        output = varlen.attention(varlen.FLASH, query, key, value, layout, 5, 0.3, sinks)
        gradients = torch.autograd.grad(output.sum(), inputs)
    assert [each.shape for each in (output, *gradients)] == [each.shape for each in (query, *inputs)]


class Operations(TorchDispatchMode):
    """Counts operations, each of which a GPU would launch or wait for, and notes the largest result."""

    def __init__(self):
        super().__init__()
        self.counts, self.largest = Counter(), 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        self.counts[str(operation)] += 1
        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def operations_of_a_step(task, examples, length=6):
    """Examples of two rows with a common prompt and short answers."""
    prompts = [[5 + number, *[9] * (length + number % 2)] for number in range(examples)]
    if task == "sft":
        trainer = SFTTrainer(tiny.language_model().bfloat16(), tiny.arguments())
        rows = [{"input_ids": [*ids, end], "labels": [-100] * len(ids) + [end]} for ids in prompts for end in (7, 8)]
        batch = SFTDataCollator()(rows)
    else:
        trainer_class, model = (
            (RewardTrainer, tiny.reward_model) if task == "reward" else (DPOTrainer, tiny.language_model)
        )
        trainer = trainer_class(model().bfloat16(), tiny.arguments(), processing_class=tiny.tokenizer())
        rows = [{"chosen_input_ids": [*ids, 7], "rejected_input_ids": [*ids, 8]} for ids in prompts]
        batch = PairwiseDataCollator(tiny.tokenizer())(rows)
    trainer.compute_loss(trainer.model.train(), batch)  # The model is tested once.
    with Operations() as operations:
        trainer.compute_loss(trainer.model, batch).backward()
    assert trainer.compute_path.fast
    return operations


@pytest.mark.parametrize("task", ["sft", "reward", "dpo"])
@pytest.mark.parametrize("backend", ["padded", "flash", "loop"])
def test_a_steps_operations_do_not_grow_with_the_batch(task, backend, monkeypatch):
    monkeypatch.setattr(devices, "CPU_SIZES", devices.ACCELERATOR_SIZES)
    monkeypatch.setattr(softmax, "_LOGITS_PER_CORE", 1 << 30)  # Only a CPU works in blocks that fit its cache.
    if backend == "padded":
        monkeypatch.setenv("HF_RLHF_ATTENTION", backend)
    elif backend == "flash":  # Counted as one operation, and not compared.
        pretend_flash(monkeypatch, lambda query, key, value, *_, **__: query * key.mean() * value.mean())
        monkeypatch.setattr(varlen, "_passes_test", lambda *_: True)
        monkeypatch.setattr(Probe, "find", lambda *_: Findings(ComputePath(Strategy.PACKED), LogitRule()))
    few, many = (operations_of_a_step(task, examples).counts for examples in (20, 200))
    assert (few == many) == (backend != "loop"), many - few  # The CPU's loop over rows is the negative control.


@pytest.mark.parametrize("task", ["sft", "reward", "dpo"])
@pytest.mark.parametrize("backend", ["padded", "variable_length"])
def test_ten_times_the_batch_makes_no_tensor_more_than_ten_times_as_large(task, backend, monkeypatch):
    monkeypatch.setenv("HF_RLHF_ATTENTION", backend)
    few, many = (operations_of_a_step(task, examples, length=100).largest for examples in (4, 40))
    assert few < many <= 10 * few


def test_a_mistyped_back_end_raises(monkeypatch):
    monkeypatch.setenv("HF_RLHF_ATTENTION", "flash")
    with pytest.raises(ValueError, match="variable_length or padded"):
        batched(build("sft", tiny.language_model()))
