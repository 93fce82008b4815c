"""The equalities that only a GPU can show."""

import os
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from hf_rlhf_trainers import RewardTrainer, SFTArguments, SFTTrainer
from hf_rlhf_trainers.kernels.attention import fused, sdpa, varlen
from hf_rlhf_trainers.kernels.attention.sdpa import AttentionSettings
from hf_rlhf_trainers.kernels.vocabulary import LinearHead, LogitRule, summed_cross_entropy, token_scores
from hf_rlhf_trainers.packing.packed_batch import PackedBatch

from .. import published, tiny
from ..gpu_checks import DEVICE, ON_DEVICE, assert_quiet, assert_relative_error, gpu_test

ROWS = [row * 9 for row in tiny.branching_rows()]  # Longer than one of a kernel's blocks.
ROWS += [ROWS[0][:150] + row for row in tiny.branching_rows(1)]
FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.02, torch.float16: 0.02}
# Neither is a multiple of a tile or a block, and on a GPU there are several of those.
TOKENS, VOCABULARY = (4_501, 70_001) if DEVICE == "cuda" else (45, 701)


def on_device(batch):
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


@gpu_test(has_sinks=[False, True], dtype=[torch.bfloat16, torch.float16])
def test_the_variable_length_kernels_are_used_from_ampere_on(has_sinks, dtype, notices):
    query, key = (torch.zeros(1, heads, 64, device=DEVICE, dtype=dtype) for heads in (8, 2))
    is_used = varlen.takes(varlen.FLASH, query, key, key, has_sinks)
    assert_quiet(notices)
    assert is_used == (DEVICE == "cuda" and torch.cuda.get_device_capability() >= (8, 0))


HEADS = {"plain": (64, 0), "wide": (512, 0), "sinks": (64, 8)}  # Their width, and the number of sinks.


@gpu_test(backend=["variable_length", "padded"], dtype=TOLERANCES, window=[None, 40], heads=HEADS)
def test_fused_attention_with_grouped_heads_equals_the_cpus(backend, dtype, window, heads, notices):
    def results(device, dtype):
        gradient, *inputs = (each.to(device, dtype, copy=True).requires_grad_() for each in tensors)
        packed = PackedBatch(**{name: each.to(device) for name, each in batch.items()})
        output = sdpa.attend(*inputs[:3], packed, AttentionSettings(window, sinks=inputs[3] if sinks else None))
        return [each.cpu() for each in (output, *torch.autograd.grad(output, inputs, gradient))]

    batch = tiny.padded(ROWS)
    tokens, (width, sinks) = PackedBatch(**batch).input_ids.shape[1], HEADS[heads]
    tensors = [torch.randn(tokens, count, width).to(dtype) for count in (8, 8, 2, 2)]
    tensors += [(3 + torch.randn(sinks)).to(dtype)] if sinks else []
    expected = results("cpu", torch.float32)
    # Without the math kernel, which would otherwise step in silently.
    with mock.patch.dict(os.environ, HF_RLHF_ATTENTION=backend), sdpa_kernel(FUSED):
        found = results(DEVICE, dtype)
    for a, b in zip(found, expected, strict=True):
        assert_relative_error(a, b, below=TOLERANCES[dtype])
    assert_quiet(notices)  # A kernel that failed its test would have said so.


@gpu_test(dtype=[torch.float32, torch.bfloat16], sees=["causal", "all", "masked"])
def test_a_rings_block_of_attention_equals_the_cpus(dtype, sees):
    def results(device, dtype):
        *inputs, gradient = (each.to(device, dtype) for each in tensors)
        mask = torch.ones(37, 37, dtype=torch.bool, device=device).tril(-3) if sees == "masked" else sees == "causal"
        output, lse = fused.fused_forward(*inputs, mask, 0.2)
        lse = lse.nan_to_num(neginf=0)  # In a ring some other block has a key that the query sees.
        return [each.cpu() for each in (output, lse, *fused.fused_backward(*inputs, mask, 0.2, gradient, output, lse))]

    tensors = [torch.randn(37, heads, 16).to(dtype) for heads in (4, 2, 2, 4)]
    for a, b in zip(results(DEVICE, dtype), results("cpu", torch.float32), strict=True):
        assert_relative_error(a, b, below=TOLERANCES[dtype])


def assert_equals_fp32_logits(tiled, naive, dtype, cap, head, temperature=1.0):
    """`tiled(hidden, head, targets, rule)` has the values and the gradients of `naive(log_probs, entropies)`."""

    def results(compute, dtype):
        hidden, weight = (each.to(dtype, copy=True) for each in tensors)
        trained = [each.requires_grad_() for each in ([hidden, weight] if head == "trained" else [hidden])]
        values = compute(hidden, weight)
        generator = torch.Generator(DEVICE).manual_seed(0)
        total = sum((each * torch.rand(each.shape, generator=generator, device=DEVICE)).sum() for each in values)
        return [each.detach() for each in (*values, *torch.autograd.grad(total, trained))]

    def from_logits(hidden, weight, targets):
        logits = hidden @ weight.T
        log_probs = ((logits if cap is None else cap * torch.tanh(logits / cap)) / temperature).log_softmax(-1)
        return torch.stack([log_probs.gather(1, targets[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(-1)])

    def in_parts(hidden, weight):  # Other processes' tests share the GPU, and all tokens at once would take 12 GB.
        parts = zip(hidden.split(512), targets.split(512), strict=True)
        return torch.cat([checkpoint(from_logits, part, weight, ids, use_reentrant=False) for part, ids in parts], 1)

    # Logits with a deviation of 2, so that the softmax is far from flat and the cap bites.
    tensors = [(torch.randn(rows, 64, device=DEVICE) / 2).to(dtype) for rows in (TOKENS, VOCABULARY)]
    targets = torch.randint(VOCABULARY, (TOKENS,), device=DEVICE)
    found = results(lambda hidden, weight: tiled(hidden, LinearHead(weight), targets, LogitRule(cap=cap)), dtype)
    expected = results(lambda hidden, weight: naive(*in_parts(hidden, weight)), torch.float32)
    torch.cuda.empty_cache()
    for a, b in zip(found, expected, strict=True):
        assert_relative_error(a, b, below=TOLERANCES[dtype])


@gpu_test(dtype=TOLERANCES, cap=[None, 5.0], temperature=[1.0, 0.7], head=["trained", "frozen"])
def test_token_scores_equal_those_of_fp32_logits(dtype, cap, temperature, head, notices):
    def tiled(hidden, head, targets, rule):
        return token_scores(hidden, head, targets, rule=rule, temperature=temperature, entropy_gradient=True).unbind()

    assert_equals_fp32_logits(tiled, lambda *scores: scores, dtype, cap, head, temperature)
    assert_quiet(notices)


@gpu_test(dtype=TOLERANCES, cap=[None, 5.0], head=["trained", "frozen"])
def test_summed_cross_entropy_equals_that_of_fp32_logits(dtype, cap, head, notices):
    def tiled(hidden, head, targets, rule):
        return summed_cross_entropy(hidden, head, targets, counts, rule=rule)

    def naive(log_probs, _entropies):
        return -(log_probs * counts).sum(), -log_probs.detach()

    counts = torch.randint(1, 4, (TOKENS,), device=DEVICE)
    assert_equals_fp32_logits(tiled, naive, dtype, cap, head)
    assert_quiet(notices)


@gpu_test(
    task=["sft", "reward"],
    kind=["llama", "gpt2", "gpt_neox", "qwen3", "mistral"],
    variant=["fp32", "autocast", "weights", "checkpointing", "lora"],
)
def test_the_fast_path_equals_the_stock_forward(task, kind, variant, notices):
    model = (tiny.language_model if task == "sft" else tiny.reward_model)(kind)
    model = model.to(DEVICE, torch.bfloat16 if variant in ("weights", "lora") else torch.float32)
    if variant == "checkpointing":
        model.gradient_checkpointing_enable()
    args, adapter = tiny.arguments(**ON_DEVICE), tiny.lora() if variant == "lora" else None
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
        results.append((values.detach(), tiny.gradients(model, values.sum())))
    for found, expected in zip(*results, strict=True):
        assert_relative_error(found, expected, below=1e-4 if variant == "fp32" else 0.08)
    assert trainer.compute_path.fast, trainer.compute_path
    assert_quiet(notices)


@gpu_test(family=["gemma4", "qwen3_5", "gpt_oss"], dtype=[torch.float32, torch.bfloat16])
def test_recent_families_keep_their_strategy_and_their_gradients(family, dtype, notices):
    """Against the stock pass in fp32. In bf16 the error may be twice that of the stock pass."""

    def stock_gradients():
        return tiny.gradients(model, model(**batch, use_cache=False).loss)

    # With every expert active, rounding cannot change the routing.
    model = tiny.language_model(family, num_experts_per_tok=4) if family == "gpt_oss" else published.model(family)
    batch = on_device(tiny.padded(tiny.branching_rows()))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    model.to(dtype).to(DEVICE, torch.float32).train()
    expected = stock_gradients()
    trainer = SFTTrainer(model.to(dtype), tiny.arguments(**ON_DEVICE))
    found = tiny.gradients(model, trainer.compute_loss(model, dict(batch)))
    assert_relative_error(found, expected, below=max(2 * tiny.relative_error(stock_gradients(), expected), 1e-3))
    assert trainer.compute_path.strategy == ("shared_states" if family == "qwen3_5" else "packed"), trainer.compute_path
    assert_quiet(notices)


@gpu_test(kind=["llama", "gpt2", "mistral"])
def test_predictions_equal_one_prompt_at_a_time(kind):
    args = tiny.arguments(SFTArguments, **ON_DEVICE, predict_with_generate=True, max_new_tokens=70)
    model, rows = tiny.language_model(kind), tiny.tokenized()
    model.generation_config.eos_token_id = None
    found = SFTTrainer(model, args).predict(rows).predictions.tolist()
    for row, ids in zip(rows, found, strict=True):
        prompt = row["input_ids"][: row["labels"].count(-100)]
        assert prompt + ids == model.generate(torch.tensor([prompt], device=DEVICE), max_new_tokens=70)[0].tolist()
