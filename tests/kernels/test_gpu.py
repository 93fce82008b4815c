"""The equalities that only a GPU can show. These tests need neither a download nor `datasets`."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_rlhf_trainers import RewardTrainer, SFTArguments, SFTTrainer
from hf_rlhf_trainers.kernels.attention import fused, sdpa, varlen
from hf_rlhf_trainers.kernels.attention.sdpa import AttentionSettings
from hf_rlhf_trainers.packing.packed_batch import PackedBatch

from .. import tiny

DEVICE = "cuda"
pytestmark = pytest.mark.skipif(torch.cuda.device_count() != 1, reason="needs exactly one visible GPU")

ROWS = [row * 9 for row in tiny.branching_rows()]  # Longer than one of a kernel's blocks.
ROWS += [ROWS[0][:150] + row for row in tiny.branching_rows(1)]
FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


def on_device(batch):
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_variable_length_kernel_is_used_from_ampere_on(dtype, notices):
    query, key = (torch.zeros(1, heads, 64, device=DEVICE, dtype=dtype) for heads in (8, 2))
    assert varlen.flash_takes(query, key, key, dropout=0.0) == (torch.cuda.get_device_capability() >= (8, 0))
    assert notices() == []


@pytest.mark.parametrize("backend", ["variable_length", "padded"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("window", [None, 40])
def test_fused_attention_equals_the_cpus(backend, dtype, window, monkeypatch, notices):
    def results(device, dtype):
        *inputs, gradient = (each.to(device, dtype, copy=True).requires_grad_() for each in tensors)
        packed = PackedBatch(**{name: each.to(device) for name, each in batch.items()})
        output = sdpa.attend(*inputs, packed, AttentionSettings(window))
        return [each.cpu() for each in (output, *torch.autograd.grad(output, inputs, gradient))]

    batch = tiny.padded(ROWS)
    tensors = [torch.randn(PackedBatch(**batch).input_ids.shape[1], heads, 64).to(dtype) for heads in (8, 2, 2, 8)]
    expected = results("cpu", torch.float32)
    monkeypatch.setenv("HF_RLHF_ATTENTION", backend)
    with sdpa_kernel(FUSED):  # Without the unfused one, which would otherwise step in silently.
        found = results(DEVICE, dtype)
    for a, b in zip(found, expected, strict=True):
        assert tiny.relative_error({"": a}, {"": b}) < (1e-4 if dtype == torch.float32 else 0.02)
    assert notices() == []  # A kernel that failed its test would have said so.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("visible", [True, False, torch.ones(37, 37, dtype=torch.bool).tril(-3)], ids=list("CFM"))
def test_a_rings_block_of_attention_equals_the_cpus(dtype, visible):
    def results(device, dtype):
        *inputs, gradient = (each.to(device, dtype) for each in tensors)
        mask = visible if isinstance(visible, bool) else visible.to(device)
        output, lse = fused.fused_forward(*inputs, mask, 0.2)
        lse = lse.nan_to_num(neginf=0)  # In a ring some other block has a key that the query sees.
        return [each.cpu() for each in (output, lse, *fused.fused_backward(*inputs, mask, 0.2, gradient, output, lse))]

    tensors = [torch.randn(37, heads, 16).to(dtype) for heads in (4, 2, 2, 4)]
    for a, b in zip(results(DEVICE, dtype), results("cpu", torch.float32), strict=True):
        assert tiny.relative_error({"": a}, {"": b}) < (1e-4 if dtype == torch.float32 else 0.02)


@pytest.mark.parametrize("task", ["sft", "reward"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "qwen3", "mistral"])
@pytest.mark.parametrize("variant", ["fp32", "autocast", "weights", "checkpointing", "lora"])
def test_the_fast_path_equals_the_stock_forward(task, kind, variant, notices):
    model = (tiny.language_model if task == "sft" else tiny.reward_model)(kind)
    model = model.to(DEVICE, torch.bfloat16 if variant in ("weights", "lora") else torch.float32)
    if variant == "checkpointing":
        model.gradient_checkpointing_enable()
    args, adapter = tiny.arguments(use_cpu=DEVICE == "cpu"), tiny.lora() if variant == "lora" else None
    trainer = (SFTTrainer if task == "sft" else RewardTrainer)(model, args, peft_config=adapter)
    model, batch = trainer.model.train(), on_device(tiny.padded(tiny.branching_rows()))
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    ranks = labels.new_zeros(len(labels), 1)

    def ours():
        if task == "sft":
            return trainer.compute_loss(model, {**batch, "labels": labels})
        return trainer.compute_loss(model, {**batch, "ranks": ranks}, return_outputs=True)[1].logits

    results = []
    for compute in (ours, lambda: model(**batch, labels=labels).loss if task == "sft" else model(**batch).logits):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=variant in ("autocast", "checkpointing")):
            values = compute().float()
        results.append(({"values": values.detach()}, tiny.gradients(model, values.sum())))
    for found, expected in zip(*results, strict=True):
        assert tiny.relative_error(found, expected) < (1e-4 if variant == "fp32" else 0.08)
    assert (trainer.compute_path.fast, notices()) == (True, [])


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral"])
def test_predictions_equal_one_prompt_at_a_time(kind):
    args = tiny.arguments(SFTArguments, use_cpu=DEVICE == "cpu", predict_with_generate=True, max_new_tokens=70)
    model, rows = tiny.language_model(kind), tiny.tokenized()
    model.generation_config.eos_token_id = None
    found = SFTTrainer(model, args).predict(rows).predictions.tolist()
    for row, ids in zip(rows, found, strict=True):
        prompt = row["input_ids"][: row["labels"].count(-100)]
        assert prompt + ids == model.generate(torch.tensor([prompt], device=DEVICE), max_new_tokens=70)[0].tolist()
