"""`DPOTrainer`."""

import copy
import gc
import json
import math
import weakref
from collections import Counter
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import PeftModel, PrefixTuningConfig, PromptTuningConfig
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM

from hf_rlhf_trainers import (
    AutoModelForCausalLMWithValueHead,
    DataError,
    DPOTrainer,
    PairwiseDataCollator,
    RewardModel,
    RewardTrainer,
    SFTTrainer,
)
from hf_rlhf_trainers.cli import main

from .. import online, tiny
from ..online import base, dpo, gradients, preferences

Causal = AutoModelForCausalLMWithValueHead
LN2, IDS = math.log(2), torch.tensor([[5, 6, 7]])
PRECOMPUTED = {"precompute_ref_log_probs": True}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.25}
SIMPO = {"label_smoothing_factor": 0.1, "simpo_gamma": 0.7}
NEW_LORA = {"r": 2, "target_modules": "all-linear", "lora_dropout": 0.3}
SETUPS = {
    "frozen_copy": lambda: ("base", {}),
    "given_reference": lambda: ("base", {"ref_model": "base"}),
    "hydra": lambda: (Causal.from_pretrained("base", num_layers_unfrozen=1), {}),
    "lora": lambda: ("base", {"peft_config": {**NEW_LORA, "modules_to_save": ["norm"]}}),
    "lora_with_head": lambda: (Causal.from_pretrained("base"), {"peft_config": NEW_LORA}),
    "lora_with_biases": lambda: ("base", {"peft_config": {**NEW_LORA, "bias": "all"}}),
    "fine_tuned_adapter": lambda: (online.fine_tuned("saved_adapter"), {}),
}


def set_up(name, model=None, **settings):
    torch.manual_seed(0)
    start, options = SETUPS[name]()
    return dpo(start, options, **settings) if model is None else dpo(model, **settings)


def token_log_probs(model, prompt, response):
    """One response's, from all its logits."""
    prompt, ids = tiny.tokenizer().encode(prompt), [*tiny.tokenizer().encode(response), tiny.EOS]
    if model.config.is_encoder_decoder:
        logits = model(input_ids=torch.tensor([prompt]), labels=torch.tensor([ids])).logits[0]
    else:
        logits = model(input_ids=torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    return torch.distributions.Categorical(logits=logits).log_prob(torch.tensor(ids))


def odds(log_probs):
    return log_probs.mean().exp() / (1 - log_probs.mean().exp())


# Of the better and the worse response's tokens: their log-probabilities (a, b), and their log-ratios (x, y).
FORMULAS = {
    "sigmoid": lambda a, b, x, y: -0.9 * logsigmoid(z := 0.4 * (x.sum() - y.sum())) - 0.1 * logsigmoid(-z),
    "hinge": lambda a, b, x, y: (1 - 0.4 * (x.sum() - y.sum())).clamp(min=0),
    "ipo": lambda a, b, x, y: (x.mean() - y.mean() - 1.25) ** 2,
    "simpo": lambda a, b, x, y: -0.9 * logsigmoid(z := 0.4 * (a.mean() - b.mean()) - 0.7) - 0.1 * logsigmoid(-z),
    "orpo": lambda a, b, x, y: -0.4 * logsigmoid((odds(a) / odds(b)).log()),
}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("llama", name) for name in FORMULAS),
        *((kind, "sigmoid") for kind in tiny.STRATEGIES),
        ("t5", "ipo"),
        ("bart", "orpo"),
    ],
)
def test_loss_gradients_and_metrics_equal_those_written_out_one_comparison_at_a_time(kind, name):
    rows, model = preferences(6), tiny.language_model(kind)
    reference = tiny.language_model(kind, initializer_range=0.2, initializer_factor=0.5).eval()
    ranked = []
    for row in rows:
        own = [token_log_probs(model, row["prompt"], each) for each in row["responses"]]
        ratios = [a - token_log_probs(reference, row["prompt"], b) for a, b in zip(own, row["responses"], strict=True)]
        ranked.append(list(zip(row["scores"], own, ratios, strict=True)))
    pairs = [(a, b, x, y) for each in ranked for s, a, x in each for t, b, y in each if s > t]
    sft_loss = -torch.cat([each[0][1] for each in ranked]).mean()
    loss = 2 * torch.stack([FORMULAS[name](*pair) for pair in pairs]).mean() + (0.3 + 2 * (name == "orpo")) * sft_loss
    expected = tiny.gradients(model, loss)
    is_free = name in ("simpo", "orpo")
    margins = torch.stack([0.4 * (a.mean() - b.mean() if is_free else x.sum() - y.sum()) for a, b, x, y in pairs])
    metrics = {"loss": loss, "sft_loss": sft_loss, "margin": margins.mean(), "accuracy": (margins > 0).float().mean()}
    metrics["rejected_log_prob"] = torch.stack([b.sum() for _, b, _, _ in pairs]).mean()
    metrics = pytest.approx({key: value.item() for key, value in metrics.items()}, abs=2e-4)

    model.zero_grad()
    options = {"train_dataset": rows, "processing_class": tiny.tokenizer(), "ref_model": None if is_free else reference}
    settings = {"loss_type": [name, "sft"], "loss_weights": [2, 0.3], "beta": 0.4, "max_grad_norm": 0.0}
    settings |= {"sigmoid": {"label_smoothing": 0.1}, "simpo": SIMPO}.get(name, {})
    trainer = dpo(model, options, max_steps=1, per_device_train_batch_size=6, **settings)
    evaluated = trainer.evaluate(rows)
    (found,) = gradients(trainer)
    assert tiny.relative_error({key: found[f"pretrained_model.{key}"] for key in expected}, expected) < 1e-4
    assert {key: evaluated[f"eval_{key}"] for key in metrics.expected} == metrics
    assert {key: tiny.logged(trainer, key)[0] for key in metrics.expected} == metrics
    assert (trainer.compute_path.fast, bool(trainer.model.companions)) == (kind not in ("t5", "bart"), not is_free)


@pytest.mark.parametrize(
    ("settings", "their_settings"),
    [
        ({}, {}),
        ({"loss_type": ["ipo"]}, {}),
        ({"loss_type": ["hinge", "sft"], "loss_weights": [1.0, 0.2]}, {}),
        ({"loss_type": ["discopop", "sft"], "ld_alpha": 0.3, "use_weighting": True, "discopop_tau": 0.5}, {}),
        # TRL's sigmoid ignores smoothing. With one pair a batch, its aot is the smoothed sigmoid.
        ({"label_smoothing": 0.2, "per_device_train_batch_size": 1}, {"loss_type": ["aot"]}),
    ],
)
@pytest.mark.parametrize("explicit", [True, False])
def test_losses_and_gradients_equal_trls(settings, their_settings, explicit):
    trl = pytest.importorskip("trl")
    whole = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in tiny.pairs(8)]
    rows = Dataset.from_list(tiny.pairs(8) if explicit else [row for row in whole if _parts_at_a_word(row)])
    settings = {"beta": 0.3, "max_steps": 2, "optim": "sgd", "learning_rate": 0.01, **settings}
    config = tiny.arguments(trl.DPOConfig, bf16=False, gradient_checkpointing=False, **settings | their_settings)

    def models():
        return tiny.language_model(), tiny.language_model(initializer_range=0.12)

    theirs = trl.DPOTrainer(*models(), config, train_dataset=rows, processing_class=tiny.tokenizer())
    model, reference = models()
    ours = dpo(model, {"train_dataset": rows, "processing_class": tiny.tokenizer(), "ref_model": reference}, **settings)
    for found, expected in zip(gradients(ours), gradients(theirs), strict=True):
        assert tiny.relative_error({name: found[f"pretrained_model.{name}"] for name in expected}, expected) < 1e-4
    whole = [("chosen_log_prob", "logps/chosen")] * ("ld_alpha" not in settings)  # TRL's are discounted.
    for own, peer in (("loss", "loss"), ("chosen_reward", "rewards/chosen"), *whole):
        assert tiny.logged(ours, own) == pytest.approx(tiny.logged(theirs, peer), abs=1e-4)


def _parts_at_a_word(row):
    """Elsewhere TRL ends the prompt inside a word, and scores a token that the two sides share."""
    return next(a[0] != b[0] for a, b in zip(*map(str.split, row.values()), strict=False) if a != b)


@pytest.mark.parametrize("settings", [{}, PRECOMPUTED, {"bf16": True, "gradient_checkpointing": True}], ids=str)
@pytest.mark.parametrize("name", SETUPS)
def test_the_first_loss_is_ln_2_and_the_reference_never_moves(name, settings):
    base(tie_word_embeddings=True, attention_dropout=0.3, attention_bias=True)
    trainer, row = set_up(name, learning_rate=1e-2, **settings), preferences(1)[0]

    def chosen_log_prob():
        return token_log_probs(trainer.model.eval(), row["prompt"], row["responses"][0]).sum().item()

    first = chosen_log_prob()
    trainer.train()
    assert tiny.logged(trainer)[0] == pytest.approx(LN2, abs=1e-6)
    reward = trainer.predict([row]).rows[0]["chosen"]
    assert abs(reward) > 0.02
    assert reward == pytest.approx(0.1 * (chosen_log_prob() - first), abs=0.01 if "bf16" in settings else 1e-5)
    has_copy = name in ("frozen_copy", "given_reference", "lora_with_biases") and settings != PRECOMPUTED
    assert ("reference" in trainer.model.companions) == has_copy


@pytest.mark.parametrize("name", online.FINE_TUNED)
def test_the_first_loss_is_ln_2_when_a_fine_tuned_model_goes_on_training_and_again_in_a_second_round(name):
    model = online.fine_tuned(name)
    for _ in range(2):
        (trainer := dpo(model, max_steps=1, learning_rate=1e-2)).train()
        assert (tiny.logged(trainer), len(trainer.model.companions)) == ([pytest.approx(LN2, abs=1e-6)], 0)
        model = trainer.model


def test_a_copy_of_an_adapter_does_not_outlive_its_trainer():
    model = dpo(online.fine_tuned("saved_adapter")).model.pretrained_model
    first, second = dpo(model), dpo(model)
    assert (list(model.peft_config), second.evaluate()["eval_loss"]) == (["default", "reference"], pytest.approx(LN2))
    with pytest.raises(ValueError, match="The reference is gone"):
        first.evaluate()
    SFTTrainer(second.model, tiny.arguments()).save_model("later")
    assert [str(file) for file in Path("later").rglob("*.safetensors")] == ["later/adapter_model.safetensors"]


@pytest.mark.parametrize("build", [dpo, online.ppo], ids=["dpo", "ppo"])
def test_a_run_with_a_given_reference_is_not_resumed_without_it(build):
    options = {"peft_config": NEW_LORA}
    build(base(), options | {"ref_model": "base"}, max_steps=1, save_strategy="steps").train()
    with pytest.raises(ValueError, match=r"run with a ref_model \(base\).*Pass it again"):
        build("base", options).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("name", ["frozen_copy", "given_reference", "lora"])
def test_a_precomputed_run_that_resumes_with_new_rows_scores_them_or_stops_before_its_first_step(name):
    base()
    settings, rows = {"save_strategy": "steps", "save_steps": 2, "learning_rate": 1e-2}, tiny.pairs(3, seed=5)
    (whole := set_up(name, **settings)).train()
    set_up(name, **settings, **PRECOMPUTED).train()
    resumed = set_up(name, **settings, **PRECOMPUTED)
    resumed.eval_dataset = rows
    if name == "frozen_copy":
        with pytest.raises(ValueError, match="has freed the reference"):
            resumed.train(resume_from_checkpoint="out/checkpoint-2")
        assert resumed.state.global_step == 2
    else:
        resumed.train(resume_from_checkpoint="out/checkpoint-2")
        assert resumed.evaluate(rows)["eval_loss"] == pytest.approx(whole.evaluate(rows)["eval_loss"], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "settings", "from_checkpoint"),
    [
        *((name, {}, False) for name in SETUPS),
        *((name, {}, True) for name in ("frozen_copy", "lora", "lora_with_head", "hydra", "fine_tuned_adapter")),
        ("frozen_copy", PRECOMPUTED, True),
        ("given_reference", PRECOMPUTED, False),
        ("lora", PRECOMPUTED, True),
        *((name, SYNCED, False) for name in ("frozen_copy", "given_reference", "hydra")),
    ],
    ids=str,
)
def test_a_resumed_run_equals_an_uninterrupted_one(name, settings, from_checkpoint):
    base(attention_bias=True)
    settings = settings | {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 4}
    (whole := set_up(name, learning_rate=1e-2, **settings)).train()
    # A reference that was made from the checkpoint's policy has to be replaced.
    model = "out/checkpoint-2" if from_checkpoint else None
    resumed = set_up(name, model, learning_rate=1e-2, output_dir="resumed", **settings)
    resumed.train(resume_from_checkpoint="out/checkpoint-2")
    expected, found = tiny.weights(whole.model), tiny.weights(resumed.model)
    torch.testing.assert_close({key: found[key] for key in expected}, expected, rtol=0, atol=0)
    for key in ("loss", "eval_loss", "eval_margin"):
        assert tiny.logged(resumed, key) == tiny.logged(whole, key)


@pytest.mark.parametrize("loss_type", [["sigmoid", "sft"], "orpo"])
def test_a_batch_of_eight_equals_four_of_two_with_a_short_last_step(loss_type):
    settings = {"loss_type": loss_type, "max_steps": -1, "optim": "sgd", "train_sampling_strategy": "sequential"}
    options, sizes = {"train_dataset": preferences(11)}, ((8, 1), (2, 4))
    trainers = [
        dpo(None, options, per_device_train_batch_size=a, gradient_accumulation_steps=b, **settings) for a, b in sizes
    ]
    runs = list(map(gradients, trainers))
    assert [len(run) for run in runs] == [2, 2]
    assert max(map(tiny.relative_error, *runs)) < 1e-4
    assert tiny.logged(trainers[0]) == pytest.approx(tiny.logged(trainers[1]), abs=1e-4)


@pytest.mark.parametrize("settings", [{}, PRECOMPUTED, {"max_tokens_per_forward": 24}], ids=str)
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_ld_alpha_discounts_what_one_response_has_beyond_the_other(kind, settings):
    model, reference = tiny.language_model(kind).eval(), tiny.language_model(kind, initializer_factor=0.5).eval()
    for weight in reference.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    # One response is discounted in one row and whole in the other, which a precomputed reference must tell apart.
    rows = [{"prompt": "the cat", "chosen": " sat on the mat", "rejected": each} for each in (" ran", " dog" * 7)]
    rewards = []
    for row in rows:
        texts = [(row["prompt"], row[side]) for side in ("chosen", "rejected")]
        ratios = [token_log_probs(model, *each) - token_log_probs(reference, *each) for each in texts]
        shared = min(map(len, ratios))
        rewards.append(torch.stack([0.1 * (each[:shared].sum() + 0.25 * each[shared:].sum()) for each in ratios]))
    expected = tiny.gradients(model, loss := torch.stack([-logsigmoid(a - b) for a, b in rewards]).mean())

    model.zero_grad()
    options = {"train_dataset": rows, "eval_dataset": None, "processing_class": tiny.tokenizer()}
    trainer = dpo(model, options | {"ref_model": reference}, ld_alpha=0.25, max_steps=1, max_grad_norm=0.0, **settings)
    (found,) = gradients(trainer)
    assert tiny.logged(trainer) == [pytest.approx(loss.item(), abs=1e-4)]
    assert tiny.relative_error({key: found[f"pretrained_model.{key}"] for key in expected}, expected) < 1e-4
    with pytest.raises(ValueError, match="every row must have two responses"):
        trainer.evaluate(preferences(3))


def test_use_weighting_weighs_each_comparison_of_ranked_responses_whatever_the_batch():
    rows, model = preferences(4), AutoModelForCausalLM.from_pretrained(base())

    def typicality(prompt, response):
        ids = tiny.tokenizer().encode(prompt + response + "</s>")
        start = len(tiny.tokenizer().encode(prompt))
        probs = model(torch.tensor([ids])).logits[0, start - 1 : -1].softmax(-1)
        return (probs[range(len(probs)), ids[start:]] / probs.square().sum(1)).log().mean().exp().item()

    ranked = [
        [*zip(row["scores"], (typicality(row["prompt"], x) for x in row["responses"]), strict=True)] for row in rows
    ]
    weights = [a * b for each in ranked for s, a in each for t, b in each if s > t]
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    (trainer := dpo("base", {"train_dataset": rows}, use_weighting=True, max_steps=1, **sizes)).train()
    assert tiny.logged(trainer) == [pytest.approx(LN2 * sum(weights) / len(weights), abs=1e-4)]
    assert trainer.compute_path.fast


@pytest.mark.parametrize("is_given", [False, True])
def test_a_synced_reference_moves_its_share_of_the_way_to_the_policy(is_given):
    options = {"ref_model": tiny.language_model(initializer_range=0.2)} if is_given else {}
    trainer = dpo(None, options, max_steps=2, learning_rate=1e-2, **SYNCED)
    before = tiny.weights(reference := trainer.model.companions["reference"])
    trainer.train()
    policy = tiny.weights(trainer.model.pretrained_model)
    torch.testing.assert_close(tiny.weights(reference), {k: 0.75 * before[k] + 0.25 * policy[k] for k in before})
    with pytest.raises(ValueError, match="must have the model's architecture"):
        dpo("base", {"ref_model": tiny.language_model(num_hidden_layers=1)}, **SYNCED)


def test_a_precomputed_reference_runs_once_is_freed_and_changes_no_number():
    def build(**settings):
        reference = tiny.language_model(initializer_range=0.2)
        reference.model.register_forward_hook(lambda *_: passes.update([bool(settings)]))
        return dpo(None, {"ref_model": reference}, max_steps=9, eval_strategy="epoch", **settings), weakref.ref(
            reference
        )

    passes = Counter()
    (plain, _), (precomputed, reference) = build(), build(**PRECOMPUTED)
    assert max(map(tiny.relative_error, gradients(plain), gradients(precomputed))) < 1e-3
    assert tiny.logged(precomputed, "eval_loss") == pytest.approx(tiny.logged(plain, "eval_loss"), abs=1e-4)
    gc.collect()
    assert (passes[False] - passes[True], reference()) == (
        9 + 3 * 2 - 3,
        None,
    )  # The evaluation rows are training rows.
    with pytest.raises(ValueError, match="has freed the reference"):
        precomputed.predict(tiny.pairs(2, seed=5))
    with pytest.raises(ValueError, match="cannot take a stream"):
        dpo(None, {"train_dataset": Dataset.from_list(tiny.pairs()).to_iterable_dataset()}, **PRECOMPUTED).train()


@pytest.mark.parametrize("name", ["frozen_copy", "hydra"])
def test_each_distinct_token_is_computed_once_by_each_model_and_a_shared_trunk_once_by_both(name):
    base()
    trainer, seen = set_up(name), Counter()
    rows = [{"prompt_ids": [5] * 30, "responses_ids": [[6, 7], [8], [9, 10, 11]]}]
    trainer.evaluate(rows)
    for key, module in trainer.model.named_modules():
        if key.endswith("layers.0.mlp"):
            module.register_forward_hook(lambda _, inputs, __: seen.update(tokens=inputs[0].shape[:2].numel()))
    trainer.evaluate(rows)
    assert seen["tokens"] == 36 * (1 if name == "hydra" else 2)


def scored(trainer, row):
    """Each response's text, with brackets around what is scored."""
    batch = trainer.data_collator(list(trainer.get_test_dataloader([row]).dataset))
    decode = tiny.tokenizer().decode
    return [
        "".join(
            decode(i) if label == -100 else f"[{decode(label)}]"
            for i, label in zip(ids[real == 1], labels, strict=False)
        ).replace("][", "")
        for ids, real, labels in zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True)
    ]


def test_a_prompt_may_be_a_column_or_the_shared_start_in_text_or_in_tokens():
    trainer, encode = dpo(), tiny.tokenizer().encode
    sides = {"chosen": " sat", "rejected": " ran over"}
    rows = [{"prompt": "the cat", **sides}, {side: "the cat" + text for side, text in sides.items()}]
    rows += [{f"{key}_ids": encode(text + "</s>" * (key != "prompt")) for key, text in row.items()} for row in rows]
    rows += list(dpo(None, {"train_dataset": rows[:1]}).train_dataset)
    assert [scored(trainer, row) for row in rows] == [["the cat[ sat</s>]", "the cat[ ran over</s>]"]] * 5


def test_of_a_conversation_only_the_assistants_turns_after_the_prompt_are_scored():
    def turns(*texts):
        return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]

    whole = {"chosen": turns("a", "b", "c", "d", "e", "f"), "rejected": turns("a", "b", "c", "g")}
    split = {"prompt": turns("a", "b", "c"), **{side: each[3:] for side, each in whole.items()}}
    for row in (whole, split):
        parts = [[part.partition("]")[0] for part in text.split("[")[1:]] for text in scored(dpo(), row)]
        assert parts == [["d<|end|>", "f<|end|>"], ["g<|end|>"]]


def test_a_long_row_loses_the_same_start_of_its_prompt_on_both_sides(notices):
    row = {"prompt": " cat" * 20 + " dog", "chosen": " sat", "rejected": " ran ran ran"}
    assert scored(dpo(max_length=8), row) == [" cat cat cat dog[ sat</s>]", " cat cat cat dog[ ran ran ran</s>]"]
    alike = {"prompt": " cat", "chosen": " dog" * 20 + " good", "rejected": " dog" * 20 + " bad"}
    assert (
        len(
            dpo(
                None, {"train_dataset": [row, alike, {"chosen": "", "rejected": " cat dog"}]}, max_length=8
            ).train_dataset
        )
        == 1
    )
    assert "identical once they are cut to max_length" in " ".join(notices())
    assert "a response has no token to score" in " ".join(notices())


def test_an_encoder_decoder_takes_the_shared_words_for_its_prompt():
    trainer = dpo(base("t5"), loss_type="simpo")
    rows = [
        {"prompt": "the cat", "chosen": " dog sat", "rejected": " dogs"},
        {"chosen": "the cat dog sat", "rejected": "the cat dogs"},
    ]
    assert trainer.predict(rows[:1]).rows == trainer.predict(rows[1:]).rows
    with pytest.raises(DataError, match="needs `prompt_ids`"):
        trainer.predict([{"chosen_ids": [5, 6], "rejected_ids": [5, 7]}])


@pytest.mark.parametrize("marks", [None, "labels", "completion_mask"])
def test_another_collators_left_padded_batches_give_the_same_rewards(marks):
    def collate(features):
        rows = [row[side] for side in ("chosen_ids", "rejected_ids") for row in features]
        batch = tiny.padded(rows, "left")
        is_response = batch["input_ids"] >= 20
        extra = {"labels": batch["input_ids"].masked_fill(~is_response, -100), "completion_mask": is_response.long()}
        return batch | ({marks: extra[marks]} if marks else {})

    rows = [{"chosen_ids": [5] * size + [20, 21], "rejected_ids": [5] * size + [22]} for size in (2, 6)]
    expected = dpo(loss_type="simpo").predict(rows).rows
    found = dpo(None, {"data_collator": collate}, loss_type="simpo").predict(rows).rows
    assert found == [tiny.approximately(row) for row in expected]


def test_simpo_by_default_has_a_margin_of_a_half_and_no_smoothing():
    (row,), model = tiny.pairs(1), AutoModelForCausalLM.from_pretrained(base())
    a, b = (token_log_probs(model, row["prompt"], row[side]).mean() for side in ("chosen", "rejected"))
    loss = dpo("base", loss_type="simpo", beta=0.4).evaluate([row])["eval_loss"]
    assert loss == pytest.approx(-logsigmoid(0.4 * (a - b) - 0.5).item(), abs=1e-5)


def test_a_rows_margin_and_a_loss_function_of_ones_own_are_used():
    rows = [{**row, "margin": 2.0} for row in tiny.pairs(4)]
    assert dpo().evaluate(rows)["eval_loss"] == pytest.approx(math.log(1 + math.e**2))
    assert dpo(loss_type="hinge").evaluate(rows)["eval_loss"] == pytest.approx(3)
    simpo = [dpo(loss_type="simpo", simpo_gamma=2.0).evaluate(tiny.pairs(4))["eval_loss"]]
    assert simpo == [pytest.approx(dpo(loss_type="simpo", simpo_gamma=0.0).evaluate(rows)["eval_loss"])]
    with pytest.raises(ValueError, match=r"have a `margin`, but .* cannot use one"):
        dpo(loss_type="ipo").evaluate(rows)

    def own(outputs, labels, num_items_in_batch):
        chosen, rejected = outputs.logits.chunk(2)
        return -logsigmoid(chosen - rejected).sum() / num_items_in_batch

    options = ({"train_dataset": tiny.pairs(8), "compute_loss_func": each} for each in (None, own))
    runs = [gradients(dpo(None, each, max_steps=1, gradient_accumulation_steps=2)) for each in options]
    assert tiny.relative_error(runs[0][0], runs[1][0]) < 1e-5


@pytest.mark.parametrize(
    "adapter", [None, NEW_LORA, PromptTuningConfig(num_virtual_tokens=3), PrefixTuningConfig(num_virtual_tokens=3)]
)
def test_a_save_is_the_best_model_as_a_standard_one_without_a_head_or_a_reference(adapter):
    settings = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    options = {"peft_config": adapter, "callbacks": [snapshots := tiny.EarliestIsBest()]}
    trainer = dpo(None, options, load_best_model_at_end=True, metric_for_best_model="earliness", **settings)
    trainer.train()
    trainer.save_model("saved")
    torch.testing.assert_close(tiny.weights(trainer.model), snapshots.weights[0], rtol=0, atol=0)
    assert tiny.relative_error(*snapshots.weights) > 0
    stock = AutoModelForCausalLM.from_pretrained("base" if adapter else "saved")
    stock = PeftModel.from_pretrained(stock, "saved") if adapter else stock
    torch.testing.assert_close(stock(IDS).logits, trainer.model.eval()(IDS).logits)
    assert [file.name for file in Path("saved").rglob("*.safetensors")] == [
        f"{'adapter_' * bool(adapter)}model.safetensors"
    ]


def test_the_trained_model_goes_wherever_a_language_model_does():
    model = AutoModelForCausalLM.from_pretrained(base())
    (trainer := dpo(model, max_steps=1)).train()
    assert torch.equal(trainer.model.generate(IDS, max_new_tokens=3), model.generate(IDS, max_new_tokens=3))
    assert trainer.model.num_parameters() == model.num_parameters()
    assert SFTTrainer(trainer.model).model is model
    assert Causal.from_pretrained(trainer.model).pretrained_model is model
    assert RewardModel.from_backbone(copy.deepcopy(trainer.model))(IDS).shape == (1,)
    trainer.model.save_pretrained("saved")
    torch.testing.assert_close(tiny.weights(AutoModelForCausalLM.from_pretrained("saved")), tiny.weights(model))


@pytest.mark.parametrize("settings", [{}, PRECOMPUTED])
def test_plain_training_arguments_and_model_init_work(settings):
    args = tiny.arguments()
    vars(args).update(settings)
    options = {"train_dataset": tiny.pairs(), "processing_class": tiny.tokenizer()}
    trainer = DPOTrainer(args=args, model_init=lambda: tiny.language_model(), **options)
    assert trainer.train().training_loss == trainer.train().training_loss != pytest.approx(LN2)


def test_the_collator_and_the_metrics_are_the_reward_trainers():
    reward_trainer, trainer = RewardTrainer(base(), tiny.arguments()), dpo()
    assert type(trainer.data_collator) is PairwiseDataCollator
    assert reward_trainer.evaluate(preferences(3)).keys() < trainer.evaluate().keys()


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({}, {"loss_type": "kto"}, "loss_type takes one or several of"),
        ({}, {"loss_type": ["sft"]}, "a loss other than sft"),
        ({}, {"loss_weights": [1, 2]}, "loss_weights must be 1"),
        ({}, {"beta": 0.0}, "beta must be above 0"),
        ({}, {"label_smoothing": 0.5}, "below 0.5"),
        ({}, {"label_smoothing_factor": 0.1, "loss_type": "ipo"}, "only to the losses sigmoid, simpo"),
        ({}, {"simpo_gamma": 1.0}, "only to the simpo loss"),
        ({}, {"loss_type": "orpo", **PRECOMPUTED}, "leave out precompute"),
        ({"ref_model": "base"}, {"loss_type": "simpo"}, "leave out ref_model"),
        ({"compute_loss_func": sum}, {"loss_type": "ipo"}, "would have no effect"),
        ({"train_dataset": tiny.completions()}, {}, "it has one response"),
        ({}, {"neftune_noise_alpha": 5.0}, "does not support NEFTune"),
        ({}, {"loss_type": "exo_pair"}, "greater than 0.0 for exo_pair"),
        ({}, {"discopop_tau": 0.1}, "only to the discopop loss"),
        ({}, {"f_divergence_type": "kl"}, "f_divergence_type must be one of"),
        ({}, {"f_divergence_type": "forward_kl", "loss_type": ["sigmoid", "apo_zero"]}, "only supported for"),
        ({}, {"f_alpha_divergence_coef": 0.3}, "only with f_divergence_type='alpha_divergence'"),
        ({}, {"ld_alpha": 1.5}, "ld_alpha must be between"),
        ({}, {"ld_alpha": 0.5, "loss_type": "simpo"}, "cannot be used with simpo or orpo"),
        ({}, {"use_weighting": True, "loss_type": "aot"}, "breaks up the pairs"),
        ({}, {"max_tokens_per_forward": 64, "loss_type": "aot_unpaired"}, "which rows share a batch"),
        ({}, {"max_tokens_per_forward": 64, "loss_type": "orpo", "use_weighting": True}, "which rows share a batch"),
        ({"compute_loss_func": sum}, {"use_weighting": True}, "would have no effect"),
        ({}, {**SYNCED, **PRECOMPUTED}, "adapter or with precompute"),
        ({}, {**SYNCED, "loss_type": "simpo"}, "leave out sync_ref_model"),
        ({"peft_config": NEW_LORA}, SYNCED, "does not work with an adapter"),
    ],
)
def test_what_cannot_be_honoured_raises(options, settings, message):
    with pytest.raises(ValueError, match=message):
        dpo(options=options, **settings)


def test_a_model_that_gives_no_logits_is_refused():
    for model in (tiny.reward_model(), RewardModel.from_backbone(tiny.config("llama"))):
        with pytest.raises(ValueError, match="Expected a language model"):
            dpo(model)


def test_an_adapter_that_cannot_be_trained_as_it_is_gets_advice(notices):
    folder = online.fine_tuned("saved_adapter")
    with pytest.raises(ValueError, match="adapter was loaded by transformers"):
        dpo(AutoModelForCausalLM.from_pretrained(folder))
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), folder)
    for trainer in (SFTTrainer(model, tiny.arguments(), train_dataset=tiny.completions()), dpo(model)):
        with pytest.raises(ValueError, match=r"no trainable parameter.*is_trainable=True"):
            trainer.train()
    online.ppo(copy.deepcopy(model), max_steps=1).train()  # Its value head trains.
    assert "The adapter is frozen" in " ".join(notices())
    model.get_input_embeddings().requires_grad_()
    with pytest.raises(ValueError, match="Freeze them, or give the trainer a ref_model"):
        dpo(model).train()


def test_trls_config_works_unless_it_asks_for_what_would_be_ignored(notices):
    trl = pytest.importorskip("trl")
    config = tiny.arguments(trl.DPOConfig, bf16=False, loss_type="ipo", beta=0.25, dataset_num_proc=1)
    assert DPOTrainer(base(), config).evaluate(tiny.pairs())["eval_loss"] == pytest.approx(4)
    with pytest.raises(ValueError, match=r"TRL's truncation_mode='keep_end' would have no effect"):
        DPOTrainer("base", tiny.arguments(trl.DPOConfig, bf16=False, ld_alpha=0.5, truncation_mode="keep_end"))
    with pytest.raises(ValueError, match="Leave out data_collator"):
        dpo(None, {"data_collator": trl.trainer.dpo_trainer.DataCollatorForPreference(0)})

    (advice,) = {each for each in notices() if "TRL" in each}
    assert "from hf_rlhf_trainers.trl import DPOTrainer" in advice


def test_the_command_trains_and_evaluates():
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny.pairs()))
    flags = ["--model", base(), "--train_data", "pairs.jsonl", "--eval_data", "pairs.jsonl", "--output_dir", "out"]
    flags += ["--ref_model", "base", "--loss_type", "sigmoid", "sft", "--loss_weights", "1", "0.1", "--use_cpu"]
    assert main(["dpo", *flags, "--learning_rate", "1e-3"]) == 0
    assert json.loads(Path("out/eval_results.json").read_text())["eval_accuracy"] == 1
