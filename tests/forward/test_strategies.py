"""Each strategy is exact and saves what it says; and a model that would be silently wrong under one does not get it."""

import inspect
from dataclasses import replace

import pytest
import torch
import transformers
from torch import nn

from hf_rlhf_trainers import AutoModelForCausalLMWithValueHead, RewardScorer, TokenBatch
from hf_rlhf_trainers.forward.paths import ComputePath, Strategy
from hf_rlhf_trainers.forward.probe import Findings
from hf_rlhf_trainers.forward.readouts.language import LogProbs
from hf_rlhf_trainers.kernels.devices import Sizes

from .. import online, published, tiny
from .exactness import LABELS, ROWS, batched, build, errors, make

DISTINCT = len({tuple(row[: end + 1]) for row in ROWS for end in range(len(row))})
LONG_ROWS = [row[:1] * 90 + row for row in ROWS]  # They go on past all that the model's test has tried.
FURTHER = {"gemma2": "packed", "llama4_text": "packed", "lfm2": "shared_states", "mamba": "unpacked_mixers"}
FURTHER |= {"nemotron_h": "shared_states", "qwen4_text": "shared_projections"}


def skip_unless_installed(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"This transformers has no {kind}.")


def shapes_given_to(module):
    shapes = []
    module.register_forward_pre_hook(lambda _module, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes


def tokens_projected_by(linear, monkeypatch):
    """The numbers of tokens that the layer's own `forward` gets, which is inside any wrapper of ours."""
    counts, stock = [], nn.Linear.forward

    def forward(self, states):
        counts.extend([states.shape[:-1].numel()] if self is linear else [])
        return stock(self, states)

    monkeypatch.setattr(nn.Linear, "forward", forward)
    return counts


@pytest.mark.parametrize("task", ["sft", "reward"])
@pytest.mark.parametrize(("kind", "strategy"), tiny.STRATEGIES.items())
@pytest.mark.parametrize("variant", ["bare", "checkpointing", "reentrant", "lora", "autocast"])
def test_each_strategy_equals_one_row_at_a_time(task, kind, strategy, variant, notices):
    model = make(task, kind, **{"num_experts_per_tok": 4} if (kind, variant) == ("gpt_oss", "autocast") else {})
    if variant in ("checkpointing", "reentrant", "lora"):
        model.gradient_checkpointing_enable({"use_reentrant": variant == "reentrant"})
    targets = {"q_proj", "up_proj", "in_proj", "in_proj_qkv", "query_key_value", *["out_proj"] * (kind != "jamba")}
    targets &= {name.rpartition(".")[2] for name, _ in model.named_modules()}
    trainer = build(task, model, peft_config=tiny.lora(target_modules=targets) if variant == "lora" else None)
    trainer.model.train()

    assert max(errors(trainer, "left", variant == "autocast")) < (0.05 if variant == "autocast" else 2e-5)
    batched(trainer)
    path = trainer.compute_path
    assert (path.strategy, path.fast) == (strategy, True)
    assert [path.reason in each for each in notices()] == [True] * (strategy not in ("packed", "shared_states"))


@pytest.mark.parametrize(("kind", "strategy"), FURTHER.items())
def test_so_it_does_for_other_kinds_of_layers(kind, strategy):
    skip_unless_installed(kind)
    capped = {"attn_implementation": "eager", "attn_logit_softcapping": 0.1} if kind == "gemma2" else {}
    trainer = build("sft", make("sft", kind, **capped))
    assert max(errors(trainer)) < 2e-5
    assert trainer.compute_path.strategy == strategy


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma4"])
def test_so_it_does_inside_a_multimodal_wrapper(kind):
    trainer = build("sft", published.model(kind).double())  # This Gemma 4 amplifies fp32's rounding on some CPUs.
    assert max(errors(trainer)) < 2e-6
    assert trainer.compute_path.strategy == {"qwen3_5": "shared_states", "gemma4": "packed"}[kind]


@pytest.mark.parametrize(("kind", "strategy"), tiny.STRATEGIES.items())
def test_bf16_weights_get_the_same_strategy(kind, strategy):
    assert build("sft", make("sft", kind).bfloat16()).compute_path.strategy == strategy


@pytest.mark.parametrize("kind", tiny.STRATEGIES)
def test_the_scorer_takes_the_strategy_too(kind):
    scorer = RewardScorer(model := tiny.reward_model(kind).eval(), tokenizer := tiny.tokenizer())
    texts = [" the cat sat on the mat today" * 3 + end for end in (" good", " very bad", "")]
    expected = tiny.scores_alone(model, [[*tokenizer.encode(text), tiny.EOS] for text in texts])
    assert (scorer(texts), scorer.compute_path.strategy) == (
        pytest.approx(expected.tolist(), abs=1e-5),
        tiny.STRATEGIES[kind],
    )


@pytest.mark.parametrize("kind", tiny.STRATEGIES)
@pytest.mark.parametrize("reference", ["hydra", "adapter"])
def test_a_reference_inside_the_policy_gets_the_padded_paths_numbers(kind, reference):
    def gradients(fast_path):
        model, options = tiny.language_model(kind), {"processing_class": tiny.tokenizer()}
        if reference == "hydra":
            model = AutoModelForCausalLMWithValueHead.from_pretrained(model, num_layers_unfrozen=2)
        else:
            options["peft_config"] = tiny.lora(target_modules=["q_proj", "in_proj_qkv", "query_key_value"])
        settings = {"optim": "sgd", "learning_rate": 0.1, "gradient_checkpointing": True}
        return online.gradients(online.dpo(model, options, max_steps=2, fast_path=fast_path, **settings))[1]

    assert tiny.relative_error(gradients(True), gradients(False)) < 1e-3


@pytest.mark.parametrize("kind", tiny.STRATEGIES)
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_scripts_own_checkpointed_passes_can_come_before_and_after_ours(kind, use_reentrant):
    trainer = build("sft", model := tiny.language_model(kind).train())

    def own_pass():
        return model(**tiny.padded(ROWS), use_cache=False).logits.square().mean()

    def gradients():
        return tiny.gradients(model, own_pass() + batched(trainer) + own_pass() + batched(trainer, rows=ROWS[:3]))

    expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert tiny.relative_error(gradients(), expected) < 1e-5


@pytest.mark.parametrize("kind", tiny.STRATEGIES)
def test_two_checkpointed_passes_can_share_one_backward_pass(kind):
    model = tiny.language_model(kind).train()
    expected = tiny.gradients(model, sum(tiny.nll_alone(model, row, row) for row in ROWS))
    model.gradient_checkpointing_enable()
    trainer, total = build("sft", model), 0
    assert trainer.compute_path.fast
    for rows in (ROWS[:3], ROWS[3:]):
        batch = TokenBatch({**tiny.padded(rows), "labels": tiny.padded(rows, value=-100)["input_ids"]})
        total -= trainer.runner.forward(batch, LogProbs()).logprobs.sum()
    assert tiny.relative_error(tiny.gradients(model, total), expected) < 2e-5


# What is saved.


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("qwen3_5_text", "model.layers.0.linear_attn.in_proj_qkv"),
        ("qwen3_5_text", "model.layers.0.linear_attn.out_proj"),
        ("jamba", "model.layers.0.mamba.in_proj"),
        ("bloom", "transformer.h.0.self_attention.query_key_value"),
        ("bloom", "transformer.h.1.mlp.dense_4h_to_h"),
    ],
)
def test_a_projection_gets_each_distinct_token_once(kind, name, monkeypatch):
    counts = tokens_projected_by((model := make("sft", kind)).get_submodule(name), monkeypatch)
    trainer = build("sft", model)
    assert trainer.compute_path.fast
    counts.clear()
    batched(trainer)
    assert counts == [DISTINCT]


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen4_text"])
def test_a_shared_prefix_goes_through_the_recurrence_once(kind):
    skip_unless_installed(kind)
    trainer = build("sft", model := make("sft", kind))
    assert trainer.compute_path.fast
    shapes = shapes_given_to(model.model.layers[0].linear_attn.norm)  # It gets each head of the recurrence's output.
    batched(trainer, rows=[[7] * 50 + [8] * 10, [7] * 50 + [9] * 10])
    assert [shape[0] // 4 for shape in shapes] == [50, 2 * 10]


@pytest.mark.parametrize("kind", ["llama", "bloom", "t5"])
@pytest.mark.parametrize("fast_path", [True, False])
def test_logits_are_formed_at_labels_alone_and_in_tiles(kind, fast_path, monkeypatch):
    monkeypatch.setattr("hf_rlhf_trainers.kernels.devices.CPU_SIZES", Sizes(1, 13, block_tokens=8, chunk_tokens=8))
    model, batch = tiny.language_model(kind), tiny.padded(ROWS)
    batch["labels"] = tiny.padded([[-100] * (len(row) - 3) + row[-3:] for row in ROWS], value=-100)["input_ids"]
    batch["labels"] = batch["input_ids"][:, :3].clone() if kind == "t5" else batch["labels"]
    expected, trainer = model(**batch).loss, build("sft", model, fast_path=fast_path)
    assert trainer.compute_path
    with torch.profiler.profile(record_shapes=True) as profile:
        found = trainer.compute_loss(model, batch)
    maxima = (each.input_shapes[0] for each in profile.events() if each.name in ("aten::amax", "aten::max"))
    tiles = [shape for shape in maxima if len(shape) == 2]
    assert max(rows for rows, _ in tiles) <= 8 and max(columns for _, columns in tiles) == 13
    assert sum(rows * columns for rows, columns in tiles) <= 3 * len(ROWS) * tiny.VOCABULARY
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("kind", "name"), [("t5", "encoder.block.0.layer.0.SelfAttention.q"), ("bart", "model.encoder.layers.0.fc1")]
)
def test_an_encoder_decoder_skips_padding_and_encodes_a_shared_input_once(kind, name, monkeypatch):
    model, inputs, answers = tiny.language_model(kind), [ROWS[0], ROWS[1], ROWS[0]], [[5, 6], [7], [8, 9, 10, 11]]
    batch = {**tiny.padded(inputs), "labels": tiny.padded(answers, value=-100)["input_ids"]}
    expected = tiny.gradients(model, model(**batch).loss)
    encoded, decoded = (
        tokens_projected_by(model.get_submodule(each), monkeypatch) for each in (name, name.replace("enc", "dec"))
    )
    trainer = build("sft", model)
    assert trainer.compute_path.strategy == "unpadded_projections"
    del encoded[:], decoded[:]
    assert tiny.relative_error(tiny.gradients(model, trainer.compute_loss(model, batch)), expected) < 1e-5
    assert (encoded, decoded) == ([len(ROWS[0]) + len(ROWS[1])], [7])


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_an_encoder_skips_padding_and_encodes_equal_rows_once(kind, monkeypatch):
    model = tiny.reward_model(kind)
    counts = tokens_projected_by(model.base_model.encoder.layer[0].intermediate.dense, monkeypatch)
    trainer = build("reward", model)
    assert max(errors(trainer)) < 2e-5
    counts.clear()
    batched(trainer)
    assert (trainer.compute_path.strategy, counts) == ("unpadded_projections", [sum(map(len, {*map(tuple, ROWS)}))])


def test_dropout_outside_the_projections_ends_the_sharing_of_prefixes():
    trainer = build("sft", make("sft", "bloom", attention_dropout=0.5))
    for is_training, strategy in [(True, "unpadded_projections"), (False, "shared_projections")]:
        trainer.model.train(is_training)
        batched(trainer)
        assert trainer.compute_path.strategy == strategy


def test_the_balancing_loss_is_the_padded_batchs_when_projections_are_shared():
    model = ignoring_positions("sft", "mixtral", output_router_logits=True, router_aux_loss_coef=5.0)
    trainer, labels = build("sft", model), tiny.padded(LABELS, value=-100)["input_ids"]
    found, stock = batched(trainer), model(**tiny.padded(ROWS), labels=labels).loss
    assert tiny.relative_error(tiny.gradients(model, found), tiny.gradients(model, stock)) < 1e-5
    assert (found.item(), trainer.compute_path.strategy) == (pytest.approx(stock.item()), "shared_projections")


# Models that would be silently wrong.


class Before(nn.Module):
    """Changes the states that a block gets."""

    def __init__(self, inner, change):
        super().__init__()
        self.inner, self.change = inner, change

    def forward(self, states):
        return self.inner(self.change(states))


def leak(states, back=1, strength=0.5):
    return states + strength * nn.functional.pad(states, (0, 0, back, 0))[:, : states.shape[1]]


def late(states):
    """Acts from position 100 on, as Llama 4's attention does from 8,192 on."""
    return states * (1 + torch.arange(states.shape[1]) // 100)[:, None]


def with_block(change, kind="llama"):
    def make_model(task):
        model = make(task, kind)
        block = model.model.layers[0]
        block.mlp = Before(block.mlp, change)
        return model

    return make_model


def ignoring_positions(task, kind="llama", **config):
    model = make(task, kind, **config)
    model.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {**kwargs, "position_ids": None}), with_kwargs=True
    )
    return model


def with_convolution(fault):
    """LFM2, with a short convolution that has this fault."""

    def make_model(task):
        model = make(task, "lfm2")
        stock = type(layer := model.model.layers[0].conv)

        def forward(self, hidden_states, cache=None, past_key_values=None, **keywords):
            name = "cache" if "cache" in stock.forward.__code__.co_varnames else "past_key_values"
            cache = cache if name == "cache" else past_key_values
            states = cache.layers[0].conv_states if cache is not None and fault == "detached state" else {}
            states.update({index: state.detach() for index, state in states.items() if state is not None})
            project, change = self.out_proj, {"late": late, "looks ahead": lambda each: each + each.mean(1, True)}
            with project.register_forward_pre_hook(lambda _, inputs: change.get(fault, torch.clone)(inputs[0])):
                return stock.forward(self, hidden_states, **{name: cache}, **keywords)

        forward.__signature__ = inspect.signature(stock.forward)
        layer.__class__ = type(stock.__name__, (stock,), {"forward": forward})
        return model

    return make_model


def with_bloom_block(change):
    def make_model(task):
        model = make(task, "bloom")
        block = model.transformer.h[0].mlp
        block.gelu_impl = Before(block.gelu_impl, change)
        return model

    return make_model


# A model with a fault, its healthy twin, and the strategy that is left to it.
FAULTY = {
    "a leak between tokens": (with_block(leak), "llama", "unpacked_mixers"),
    "a leak from 100 tokens back": (with_block(lambda each: leak(each, back=100)), "llama", "unpacked_mixers"),
    "a change past position 100": (with_block(late), "llama", "unpacked_mixers"),
    "positions of its own": (ignoring_positions, "llama", "shared_projections"),
    "a state without gradient": (with_convolution("detached state"), "lfm2", "unpacked_mixers"),
    "a mixer that changes past position 100": (with_convolution("late"), "lfm2", "unpacked_mixers"),
    "a block that changes past position 100": (with_bloom_block(late), "bloom", "shared_projections"),
    "a block with a leak": (with_bloom_block(leak), "bloom", "shared_projections"),
}


@pytest.mark.parametrize(("make_model", "twin", "strategy"), FAULTY.values(), ids=FAULTY)
def test_a_fault_is_found_that_would_have_changed_the_results(make_model, twin, strategy, notices):
    trainer, healthy = build("sft", make_model("sft")), build("sft", make("sft", twin))
    rounding = max(errors(trainer, rows=LONG_ROWS))
    assert rounding < 5e-5
    assert trainer.compute_path.strategy == strategy
    assert [trainer.compute_path.reason in each for each in notices()] == [True]

    assert healthy.compute_path.fast
    trainer.runner.findings = healthy.runner.findings
    assert max(errors(trainer, rows=LONG_ROWS)) > 10 * rounding


@pytest.mark.parametrize("task", ["sft", "reward"])
def test_a_leak_far_too_faint_for_any_tolerance_is_found_in_bf16(task):
    model = with_block(lambda each: leak(each, strength=1e-3))(task).bfloat16()
    assert "mixes tokens outside attention" in build(task, model).compute_path.reason


def test_a_mixer_that_looks_ahead_shares_nothing():
    trainer, healthy = build("sft", with_convolution("looks ahead")("sft")), build("sft", make("sft", "lfm2"))
    expected = trainer.model(**tiny.padded(ROWS), labels=tiny.padded(LABELS, value=-100)["input_ids"]).loss
    torch.testing.assert_close(batched(trainer), expected)
    assert not trainer.compute_path.fast

    assert healthy.compute_path.fast
    mixers = {name: each._replace(branching=None) for name, each in healthy.runner.findings.mixers.items()}
    trainer.runner.findings = replace(healthy.runner.findings, mixers=mixers)
    assert abs(batched(trainer) - expected) > 1e-4


def test_a_decoder_that_looks_ahead_shares_no_prefix():
    trainer = build("sft", tiny.language_model("bert"))  # Without `is_decoder`, it sees whole rows.
    assert max(errors(trainer)) < 2e-5
    assert trainer.compute_path.strategy == "unpadded_projections"

    trainer.runner.findings = replace(trainer.runner.findings, path=ComputePath(Strategy.SHARED_PROJECTIONS))
    assert errors(trainer)[1] > 1e-2


def test_an_encoder_that_padding_reaches_runs_row_by_row():
    trainer = build("reward", tiny.reward_model("fnet"))
    assert max(errors(trainer)) < 2e-5
    assert trainer.compute_path.strategy == "row_by_row"

    trainer.runner.findings = Findings(ComputePath(Strategy.PADDED))
    assert errors(trainer)[0] > 1e-2


@pytest.mark.parametrize("setting", [{"attention_chunk_size": 100}, {"floor_scale": 100, "attn_scale": 2.0}])
def test_what_llama4_does_past_a_boundary_is_kept(setting):
    model = make("sft", "llama4_text", no_rope_layers=[1, 0], **setting)
    assert max(errors(trainer := build("sft", model), rows=LONG_ROWS)) < 5e-5
    assert trainer.compute_path.fast


def assert_stock_loss(model, batch, **settings):
    expected = tiny.gradients(model, model(**batch).loss)
    found = tiny.gradients(model, build("sft", model, **settings).compute_loss(model, dict(batch)))
    assert tiny.relative_error(found, expected) < 1e-4


@pytest.mark.parametrize("kind", ["switch_transformers", "nllb-moe"])
def test_experts_with_a_capacity_drop_the_tokens_that_they_would_have(kind):
    rows = [row[::-1] for row in ROWS]  # Together they pass the capacity, which the model's test does not.
    batch = {**tiny.padded(rows), "labels": tiny.padded(rows, value=-100)["input_ids"]}
    assert_stock_loss(tiny.language_model(kind), batch)


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("case", ["left", "decoder_input_ids", "decoder_attention_mask", "decoder_inputs_embeds"])
def test_an_encoder_decoders_unusual_batch_has_the_stock_loss(case, fast_path):
    batch = {**tiny.padded(ROWS, "left" if case == "left" else "right"), "labels": torch.full((len(ROWS), 27), 9)}
    batch |= {} if case == "left" else {case: torch.randn(len(ROWS), 27, 32) if "embeds" in case else None}
    assert_stock_loss(tiny.language_model("bart"), batch, fast_path=fast_path)


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_model_that_a_short_input_would_change_stays_as_it_was(fast_path):
    model = tiny.reward_model("big_bird")
    modules = list(model.modules())
    assert build("reward", model, fast_path=fast_path).compute_path.strategy == "padded"
    assert (list(model.modules()), model.bert.attention_type) == (modules, "block_sparse")


# Generation.


@pytest.mark.parametrize("kind", ["qwen3_5_text", "nemotron_h", "lfm2", "jamba", "bloom", "t5"])
def test_a_groups_prompt_is_computed_once_and_gives_the_same_samples(kind, notices):
    def rollout(fast_path):
        options = {"reward_funcs": online.recording(calls := [])}
        trainer = online.grpo(online.base(kind), options, max_steps=2, fast_path=fast_path, learning_rate=0.0)
        model = trainer.model.pretrained_model
        shapes = shapes_given_to((model.encoder if kind == "t5" else model).get_input_embeddings())
        trainer.train()
        prompts = [len(tiny.tokenizer().encode(each)) for each in calls[1]["prompts"]]
        return [call["ids"] for call in calls], {rows for rows, length in shapes if length == max(prompts)}

    (shared, shared_rows), (apart, apart_rows) = rollout(True), rollout(False)
    assert shared == apart
    assert apart_rows & {4 * rows for rows in shared_rows - apart_rows}  # A group has four samples.
    assert not [each for each in notices() if "Generation" in each]
