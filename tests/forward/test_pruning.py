"""After the last keys and values, a packed pass computes only the tokens that are read."""

import copy
import random
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import torch

from hf_rlhf_trainers import AutoModelForCausalLMWithValueHead, CriticModel, DPOTrainer
from hf_rlhf_trainers.forward import probe
from hf_rlhf_trainers.forward.pruning import Prunable
from hf_rlhf_trainers.kernels.attention.sdpa import AttentionSettings, attend
from hf_rlhf_trainers.packing.packed_batch import PackedBatch
from hf_rlhf_trainers.rollouts.generation import complete, prefill_for

from .. import published, tiny
from ..naive_flash import pretend_flash
from .exactness import ROWS, batched, build, errors, make

TOKENS = PackedBatch(**tiny.padded(ROWS)).input_ids.shape[1]
ROW = list(range(5, 35))


def tokens_seen(modules, work):
    """How many tokens each call of these projections gets. A hook would keep the pass from being pruned."""
    counts = []

    def counting(forward, states):
        counts.append(states.shape[1])
        return forward(states)

    for module in set(modules):
        module.forward = partial(counting, module.forward)
    work()
    return counts


def feed_forward_tokens(trainer, model, rows=ROWS):
    assert trainer.compute_path.fast
    projections = [layer.mlp.down_proj for layer in model.get_decoder().layers]
    return tokens_seen(projections, lambda: batched(trainer, rows=rows))


@pytest.mark.parametrize("backend", ["variable_length", "padded", "flash"])
@pytest.mark.parametrize("window", [None, 3])
def test_pruned_attention_equals_the_whole_at_the_tokens_that_are_read(backend, window, monkeypatch):
    dtype = torch.bfloat16 if backend == "flash" else torch.float32
    calls = pretend_flash(monkeypatch) if backend == "flash" else monkeypatch.setenv("HF_RLHF_ATTENTION", backend)
    for seed in range(30):
        packed = PackedBatch(**tiny.padded(tiny.random_rows(seed)), share_prefixes=seed % 2)
        count = packed.input_ids.shape[1]
        read = torch.tensor(random.Random(seed).choices(range(count), k=seed % 4), dtype=torch.long)
        inputs = [torch.randn(count, heads, 8, dtype=dtype) for heads in (4, 2, 2)]
        expected = attend(*inputs, packed, AttentionSettings(window))
        found = attend(*inputs, pruned := packed.pruned(read), AttentionSettings(window))
        found = found if pruned.queries is None else pruned.queries.expand(found, dims=1)
        torch.testing.assert_close(found[read], expected[read])
    assert backend != "flash" or calls


def test_the_last_layer_starts_at_the_token_that_predicts_the_first_label():
    trainer = build("sft", model := make("sft", "llama"))
    assert feed_forward_tokens(trainer, model, [ROW]) == [30, 27]


def test_the_last_layer_of_a_reward_model_computes_one_token_for_each_row():
    trainer = build("reward", model := make("reward", "llama"))
    assert feed_forward_tokens(trainer, model, [ROW, ROW[:20] + ROW, ROW[1:]]) == [30 + 30 + 29, 3]


@pytest.mark.parametrize("options", [{}, {"peft_config": tiny.lora()}, {"gradient_checkpointing": True}])
def test_layers_that_reuse_keys_are_pruned_too(options):
    trainer = build("sft", model := published.model("gemma4"), **options)
    if trainer.args.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model.train()
    assert max(errors(trainer)) < 1e-4
    assert feed_forward_tokens(trainer, model, [ROW]) == [30, 27, 27, 27]


def test_layers_whose_keys_are_equal_only_for_now_are_not_taken_to_share_them():
    model = make("sft", "llama")
    for layer in model.model.layers:
        torch.nn.init.zeros_(layer.self_attn.k_proj.weight)
        torch.nn.init.zeros_(layer.self_attn.v_proj.weight)
    assert feed_forward_tokens(build("sft", model), model, [ROW]) == [30, 27]


def test_a_layer_that_runs_twice_computes_every_token():
    model = make("reward", "llama")
    model.model.layers[1] = model.model.layers[0]
    trainer = build("reward", model)
    assert max(errors(trainer)) < 1e-4
    assert set(feed_forward_tokens(trainer, model)) == {TOKENS}


@pytest.mark.parametrize("layer_types", [["conv", "full_attention"], ["full_attention", "conv"]])
def test_only_what_follows_the_last_mixer_is_pruned(layer_types):
    trainer = build("sft", model := make("sft", "lfm2", layer_types=layer_types))
    assert max(errors(trainer)) < 1e-4
    projections = [layer.feed_forward.w2 for layer in model.model.layers]
    assert tokens_seen(projections, lambda: batched(trainer, rows=[ROW])) == [30, 27]


def test_a_layer_that_is_added_after_the_models_test_gets_right_states():
    trainer = build("reward", model := make("reward", "llama"))
    assert trainer.compute_path.fast
    model.model.layers.append(copy.deepcopy(model.model.layers[0]))
    model.config.num_hidden_layers, model.config.use_cache = 3, False
    assert max(errors(trainer)) < 1e-4


def test_a_layer_that_the_config_switches_on_after_the_models_test_gets_right_states():
    model = make("reward", "llama", num_hidden_layers=3)
    model.config.num_hidden_layers, model.config.use_cache = 2, False
    assert (trainer := build("reward", model)).compute_path.fast
    model.config.num_hidden_layers = 3
    assert max(errors(trainer)) < 1e-4


@pytest.mark.parametrize("name", ["model.layers.1.mlp.down_proj", "model.layers.1", "model.norm"])
@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_scripts_hook_sees_every_token(name, register):
    trainer, seen = build("reward", model := make("reward", "llama")), []
    assert trainer.compute_path.fast
    getattr(model.get_submodule(name), register)(lambda _module, inputs, *output: seen.append((*inputs, *output)))
    batched(trainer, rows=[ROW])
    model(torch.tensor([ROW]))
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_two_models_on_one_checkpointed_backbone_can_share_a_backward_pass(use_reentrant):
    trainer = build("sft", model := make("sft", "llama").train())
    critic = CriticModel.from_backbone(model).train()

    def gradients():
        model.zero_grad()
        (critic(**tiny.padded(ROWS[:3])).square().sum() + batched(trainer)).backward()
        return {name: weight.grad for name, weight in model.named_parameters()}

    expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert tiny.relative_error(gradients(), expected) < 1e-5


def test_a_row_on_its_own_gets_the_dropout_that_the_stock_model_draws():
    trainer = build("sft", model := make("sft", "gpt2", resid_pdrop=0.3))
    assert trainer.compute_path.fast
    model.train()
    torch.manual_seed(0)
    found = batched(trainer, rows=[ROW])
    torch.manual_seed(0)
    torch.testing.assert_close(found, model(torch.tensor([ROW]), labels=torch.tensor([[-100] * 4 + ROW[4:]])).loss)


def test_a_hydra_reference_is_pruned_as_its_policy_is():
    model = AutoModelForCausalLMWithValueHead.from_pretrained(make("sft", "llama"), num_layers_unfrozen=1)
    trainer = DPOTrainer(model, tiny.arguments(), train_dataset=tiny.pairs(4), processing_class=tiny.tokenizer())
    trainer.evaluate(tiny.pairs(4))
    projections = [each for name, each in trainer.model.named_modules() if name.endswith("mlp.down_proj")]
    first, *last = sorted(tokens_seen(projections, trainer.train), reverse=True)
    assert len(last) == 2 and first > last[0] == last[1]


def test_prompts_for_generation_need_only_their_keys_from_the_last_layer():
    trainer = build("sft", model := make("sft", "llama").eval())
    assert trainer.compute_path.fast
    options, prompts, found = {"max_new_tokens": 4, "do_sample": False}, [ROW, ROW[3:]], []
    expected = [model.generate(torch.tensor([each]), **options)[0, len(each) :].tolist() for each in prompts]

    def generate():
        found.extend(complete(model, prompts, model.device, prefill=prefill_for(trainer.runner, options), **options))

    assert tokens_seen([layer.mlp.down_proj for layer in model.model.layers], generate)[:2] == [57, 2]
    assert found == expected


def test_a_wrong_finding_is_caught_by_the_models_test(monkeypatch, notices):
    original, too_much = probe.finding_prunable, Prunable(tokenwise={"model.layers.0.mlp"}, depth=(2, 2))

    @contextmanager
    def finding_too_much(*arguments):
        with original(*arguments) as (_, attention):
            yield too_much, attention

    monkeypatch.setattr(probe, "finding_prunable", finding_too_much)
    trainer = build("reward", make("reward", "llama"))
    assert max(errors(trainer)) < 1e-4 and trainer.compute_path.strategy == "packed"
    (notice,) = notices()
    assert notice.startswith("Computing the last layer at every token") and "on fewer tokens differ" in notice
    trainer.runner.findings = replace(trainer.runner.findings, prunable=too_much)
    assert min(errors(trainer)) > 0.01
