"""`GRPOTrainer`. What it shares with PPO, such as reward functions and evaluation, is tested there."""

import copy
import json
import random
from collections import Counter
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

from hf_rlhf_trainers import AutoModelForCausalLMWithValueHead, GRPOTrainer
from hf_rlhf_trainers.cli import main

from .. import online, tiny
from ..online import PROMPTS, base, gradients, grpo, letters, recording

SETUPS = {
    "frozen_copy": lambda: ("base", {}),
    "hydra": lambda: (AutoModelForCausalLMWithValueHead.from_pretrained("base", num_layers_unfrozen=1), {}),
    "lora": lambda: ("base", {"peft_config": {"r": 2, "target_modules": "all-linear", "lora_dropout": 0.3}}),
}
SGD = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}


def one_stop_model():
    """TRL knows one stop token, so this model is made to like it. Rotary, since TRL's padding shifts positions."""
    model = tiny.language_model("gpt_neox")
    model.gpt_neox.final_layer_norm.bias.data = 10 * model.get_output_embeddings().weight.data[tiny.EOS]
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {"num_iterations": 1},
        {"num_iterations": 1, "scale_rewards": True},
        {"beta": 0.2, "epsilon": 0.02, "epsilon_high": 0.05, "temperature": 0.8},
        {"beta": 0.2, "use_bias_correction_kl": False, "loss_type": "grpo", "mask_truncated_completions": True},
        {"mask_truncated_completions": True, "scale_rewards": "batch", "gradient_accumulation_steps": 2},
        {"loss_type": "dr_grpo", "scale_rewards": "none"},
        {"num_iterations": 1, "scale_rewards": False},
        {"importance_sampling_level": "sequence", "epsilon": 0.01, "loss_type": "grpo", "beta": 0.2},
        {"loss_type": "cispo"},
        {"loss_type": "cispo", "epsilon_high": 1.02, "importance_sampling_level": "sequence", "beta": 0.2},
        {"loss_type": "bnpo", "mask_truncated_completions": True},
        {"loss_type": "sapo", "sapo_temperature_neg": 3.0, "sapo_temperature_pos": 2.0},
        {"delta": 1.01},
        {"top_entropy_quantile": 0.3, "beta": 0.2, "mask_truncated_completions": True},
    ],
    ids=str,
)
def test_losses_and_gradients_equal_trls_on_the_same_rollout(settings):
    settings = {"num_iterations": 2, **settings}
    settings["max_steps"] = settings["num_iterations"]
    settings["per_device_train_batch_size"] = 12 // settings.get("gradient_accumulation_steps", 1)
    assert_steps_equal_trls(settings)


def test_rewards_of_none_count_as_in_trl():
    def patchy(prompts, completions):
        return [
            None if len(text) % 3 == 0 else each
            for text, each in zip(completions, letters(prompts, completions), strict=True)
        ]

    for scaling in ("group", "batch"):
        ours = assert_steps_equal_trls(
            {"max_steps": 1, "per_device_train_batch_size": 12, "scale_rewards": scaling}, patchy
        )
    assert None in [row["reward"] for row in ours.predict(PROMPTS).rows]


def test_a_reference_that_is_synced_equals_trls():
    settings = {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.7, "beta": 0.5}
    ours = assert_steps_equal_trls({"max_steps": 5, "per_device_train_batch_size": 12, **settings})
    start = tiny.weights(AutoModelForCausalLM.from_pretrained("base"))
    assert tiny.relative_error(tiny.weights(ours.model.companions["reference"]), start) > 1e-3


@pytest.mark.parametrize(
    "settings",
    [
        {"steps_per_generation": 3, "max_steps": 3},
        {"generation_batch_size": 12, "max_steps": 3, "loss_type": "grpo", "scale_rewards": "batch"},
        {"steps_per_generation": 1, "gradient_accumulation_steps": 3, "max_steps": 1, "scale_rewards": "batch"},
    ],
    ids=str,
)
def test_a_generation_of_another_size_than_a_step_equals_trls(settings):
    """The two deal a rollout's completions out in other orders, so the weights stand still and the steps are summed."""
    ours, found, _, expected = beside_trl({"per_device_train_batch_size": 4, "learning_rate": 0.0, **settings}, letters)
    sums = [
        {key: sum(step[prefix + key] for step in steps) for key in expected[0]}
        for prefix, steps in (("pretrained_model.", found), ("", expected))
    ]
    assert tiny.relative_error(*sums) < 1e-4
    assert ours.rollout_shape.mini_batches == settings["max_steps"]


def assert_steps_equal_trls(settings, reward=letters):
    ours, found, theirs, expected = beside_trl(settings, reward)
    for own, step in zip(found, expected, strict=True):
        assert tiny.relative_error({key: own[f"pretrained_model.{key}"] for key in step}, step) < 1e-4
    assert tiny.logged(ours) == pytest.approx(tiny.logged(theirs), abs=1e-4)
    assert (tiny.logged(ours, "clip_fraction")[-1] > 0.1) >= ("epsilon" in settings)
    return ours


def beside_trl(settings, reward):
    """Both trainers and their steps' gradients. TRL gets the completions that ours sampled."""
    trl = pytest.importorskip("trl")
    settings = {"num_generations": 4, "max_completion_length": 8, **SGD, **settings}
    calls, rows, name = [], Dataset.from_list(PROMPTS[:3]), tiny.saved(one_stop_model())
    found = gradients(ours := grpo(name, {"train_dataset": rows, "reward_funcs": recording(calls, reward)}, **settings))
    sampled = [each for call in calls for each in zip(call["prompts"], call["ids"], call["completions"], strict=True)]
    left = [(tiny.tokenizer().encode(prompt), ids) for prompt, ids, _ in sampled]
    assert {ids[-1] == tiny.EOS for _, ids in left} == {True, False}

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            return [left.pop([each for each, _ in left].index(ids))[1] for ids in prompt_ids], None, None

    def same_rewards(prompts, completion_ids, **_):
        texts = {tuple(ids): text for ids, text in ((ids, text) for _, ids, text in sampled)}
        return reward(prompts, [texts[tuple(ids)] for ids in completion_ids])

    config = tiny.arguments(trl.GRPOConfig, bf16=False, gradient_checkpointing=False, **settings)
    theirs = Replaying(name, same_rewards, config, rows, processing_class=tiny.tokenizer(padding_side="left"))
    return ours, found, theirs, gradients(theirs)


@pytest.mark.parametrize("kind", ["llama", "bloom", "t5"])
def test_a_leave_one_out_step_equals_reinforce_written_out_one_episode_at_a_time(kind):
    calls = []
    options = {"reward_funcs": recording(calls)}
    trainer = grpo(base(kind), options, advantage_estimator="rloo", max_steps=1, temperature=0.7, **SGD)
    model = copy.deepcopy(trainer.model)
    (found,), (call,), terms = gradients(trainer), calls, []
    episodes = list(zip(call["prompts"], call["ids"], letters(call["prompts"], call["completions"]), strict=True))
    for prompt, ids, reward in episodes:
        baseline = (sum(each for other, _, each in episodes if other == prompt) - reward) / 3
        start = tiny.tokenizer().encode(prompt)
        if kind == "t5":
            logits = model(input_ids=torch.tensor([start]), labels=torch.tensor([ids])).logits[0]
        else:
            logits = model(input_ids=torch.tensor([start + ids])).logits[0, len(start) - 1 : -1]
        terms.append(
            (baseline - reward) * torch.distributions.Categorical(logits=logits / 0.7).log_prob(torch.tensor(ids))
        )
    assert tiny.relative_error(found, tiny.gradients(model, torch.cat(terms).mean())) < 1e-4
    assert (list(trainer.model.companions), tiny.logged(trainer, "kl")) == ([], [])


@pytest.mark.parametrize("settings", [{}, {"scale_rewards": "batch"}, {"advantage_estimator": "rloo"}], ids=str)
def test_equal_rewards_give_no_gradient(settings):
    options = {"reward_funcs": lambda completions: [1e6 / 3] * len(completions)}
    trainer = grpo(None, options, max_steps=1, num_generations=3, per_device_train_batch_size=6, **settings)
    assert not any(each.any() for each in gradients(trainer)[0].values())
    assert (tiny.logged(trainer), tiny.logged(trainer, "frac_reward_zero_std")) == ([0], [1])


class Unskipping(GRPOTrainer):
    skips_equal_groups = False


@pytest.mark.parametrize(
    "settings", [{}, {"num_iterations": 2, "loss_type": "cispo"}, {"max_tokens_per_forward": 70}], ids=str
)
def test_a_group_with_equal_rewards_costs_no_pass_and_changes_no_number(settings, monkeypatch):
    def run():
        seen = set()

        def reward(completions, level, trainer_state):  # Only the first prompt has any signal, and none in step 2.
            has_signal = trainer_state.global_step != 2
            return [
                len(text) * has_signal if each == 0 else each for text, each in zip(completions, level, strict=True)
            ]

        rows = [{"input_ids": [300 + level] * 30, "level": level} for level in range(4)]
        sizes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2, "max_steps": 4}
        trainer = grpo(None, {"reward_funcs": reward, "train_dataset": rows}, weight_decay=0.1, **sizes, **settings)
        trainer.model.get_input_embeddings().register_forward_hook(
            lambda _, ids, __: seen.update(
                token
                for token, count in Counter(ids[0].flatten().tolist()).items()
                if count >= 30 and torch.is_grad_enabled()
            )
        )
        trainer.train()
        return tiny.weights(trainer.model), tiny.logged(trainer) + tiny.logged(trainer, "policy_loss"), seen

    weights, logs, seen = run()
    monkeypatch.setattr(online, "GRPOTrainer", Unskipping)
    expected_weights, expected_logs, all_seen = run()
    assert (seen, all_seen) == ({300}, {300, 301, 302, 303})
    assert logs == pytest.approx(expected_logs, abs=1e-4)
    assert tiny.relative_error(weights, expected_weights) < 1e-5


@pytest.mark.parametrize(("steps", "count"), [(9, 0), (12, 1)])
def test_a_run_without_any_signal_says_so_once(steps, count, notices):
    grpo(
        None, {"reward_funcs": lambda prompts: list(map(len, prompts))}, max_steps=steps, max_completion_length=1
    ).train()
    assert sum("all completions of each prompt got the same reward" in each for each in notices()) == count


@pytest.mark.parametrize("name", ["frozen_copy", "hydra"])
def test_a_synced_reference_is_resumed(name):
    def run(checkpoint=None):
        settings = {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 1.0, "beta": 0.1}
        trainer = grpo(*SETUPS[name](), save_strategy="steps", save_steps=2, learning_rate=1e-2, **settings)
        trainer.train(checkpoint)
        return tiny.history(trainer), tiny.logged(trainer, "kl")

    base()
    history, kl = run()
    assert run("out/checkpoint-2")[0] == history
    assert [abs(each) < 1e-4 for each in kl] == [True, False, True, False]


@pytest.mark.parametrize("loss_type", ["dapo", "grpo"])
def test_a_step_whose_completions_are_all_masked_changes_nothing(loss_type):
    settings = {"max_steps": 1, "max_completion_length": 1, "mask_truncated_completions": True, "loss_type": loss_type}
    trainer = grpo(tiny.saved(tiny.language_model()), **settings)
    assert not any(each.any() for each in gradients(trainer)[0].values())
    assert tiny.logged(trainer, "stopped") == tiny.logged(trainer) == [0]


@pytest.mark.parametrize(
    "settings", [{}, {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}], ids=str
)
def test_a_groups_prompt_is_computed_once_in_sampling_and_once_in_the_update(settings):
    rows, tokens = [{"input_ids": [token] * 50} for token in (5, 6)], Counter()
    trainer = grpo(None, {"train_dataset": rows}, max_completion_length=1, max_steps=1, **settings)
    assert trainer.compute_path.fast
    trainer.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: tokens.update({torch.is_grad_enabled(): inputs[0].numel()})
    )
    trainer.train()
    assert tokens[False] == 2 * 50 + 8  # Each completion starts from its prompt's last token.
    assert 2 * 50 < tokens[True] <= 2 * 50 + 8


@pytest.mark.parametrize("kind", [*tiny.PACKABLE, "gemma3_text"])
def test_sharing_a_prompt_changes_no_sample(kind):
    def rollout(**settings):
        calls = []
        options = {
            "reward_funcs": recording(calls),
            "train_dataset": [{"input_ids": ids} for ids in tiny.branching_rows()],
        }
        trainer = grpo("base", options, max_steps=1, per_device_train_batch_size=12, beta=0.1, **settings)
        trainer.train()
        assert (trainer.compute_path.fast, tiny.logged(trainer, "kl")) == (not settings, [pytest.approx(0, abs=1e-4)])
        return calls[0]["ids"]

    base(kind)
    assert (shared := rollout()) == rollout(fast_path=False, per_device_rollout_batch_size=5)
    assert len({tuple(ids) for ids in shared}) > 9


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("name", SETUPS)
def test_the_first_ratio_is_one_and_the_first_kl_zero_with_dropout_in_the_config(name, bf16):
    base(attention_dropout=0.3)
    settings = {"beta": 0.1, "num_iterations": 2, "temperature": 0.6, "gradient_checkpointing": True, "max_steps": 3}
    (trainer := grpo(*SETUPS[name](), bf16=bf16, learning_rate=1e-2, **settings)).train()
    for key in ("kl", "kl_loss", "update_kl"):
        assert tiny.logged(trainer, key)[0] == pytest.approx(0, abs=1e-5)
    assert tiny.logged(trainer, "kl_loss")[2] > 1e-4


@pytest.mark.parametrize(
    "settings", [{"loss_type": "grpo"}, {"mask_truncated_completions": True, "num_mini_batches": 2}], ids=str
)
def test_a_batch_of_eight_equals_four_of_two_with_a_short_last_rollout(settings):
    settings = settings | {"num_iterations": 2, "beta": 0.1, "max_steps": -1, "optim": "sgd"}
    runs = []
    for size, steps in ((8, 1), (2, 4)):
        sizes = {"per_device_train_batch_size": size, "per_device_rollout_batch_size": size + 1}
        runs.append(
            gradients(
                grpo(None, {"train_dataset": PROMPTS[:5]}, gradient_accumulation_steps=steps, **sizes, **settings)
            )
        )
    assert [len(run) for run in runs] == [6, 6]
    assert max(map(tiny.relative_error, *runs)) < 1e-4


@pytest.mark.parametrize("step", [3, 4, 6])  # Within a rollout, at its end, and at an epoch's end.
@pytest.mark.parametrize(("name", "beta"), [*((name, 0.1) for name in SETUPS), ("lora", 0.0)])
def test_a_resumed_run_equals_an_uninterrupted_one(name, beta, step):
    def noisy(prompts, completions):
        return [reward + random.random() for reward in letters(prompts, completions)]

    def build(model=None, **settings):
        torch.manual_seed(0)
        model, options = (model, {}) if model else SETUPS[name]()
        settings |= {"num_mini_batches": 2, "num_iterations": 2, "beta": beta, "learning_rate": 1e-2, "max_steps": 9}
        options |= {"reward_funcs": noisy, "train_dataset": PROMPTS[:6]}
        return grpo(model, options, save_strategy="steps", save_steps=step, **settings)

    base()
    (whole := build()).train()
    resumed = build(f"out/checkpoint-{step}" if step == 3 else None, output_dir="resumed")
    resumed.train(resume_from_checkpoint=f"out/checkpoint-{step}")
    expected, found = tiny.weights(whole.model), tiny.weights(resumed.model)
    torch.testing.assert_close({key: found[key] for key in expected}, expected, rtol=0, atol=0)
    assert tiny.history(resumed) == tiny.history(whole)


def test_a_pending_rollout_serves_whichever_loss_the_resumed_run_has():
    def step_after_resuming(first_loss):
        settings = {**SGD, "num_iterations": 2, "max_steps": 2, "learning_rate": 0.0, "save_strategy": "steps"}
        grpo(loss_type=first_loss, save_steps=1, **settings).train()
        (resumed := grpo(loss_type="dapo", **settings)).add_callback(recorder := tiny.GradientRecorder())
        resumed.train(resume_from_checkpoint="out/checkpoint-1")
        return recorder.steps[0]

    assert tiny.relative_error(step_after_resuming("grpo"), step_after_resuming("dapo")) == 0


@pytest.mark.filterwarnings("error::FutureWarning:hf_rlhf_trainers", "error:.*past_key_values")
def test_trls_config_works_unless_it_asks_for_what_would_be_ignored():
    trl = pytest.importorskip("trl")

    def build(**settings):
        settings |= {"max_steps": 1, "max_completion_length": 4, "gradient_accumulation_steps": 2, "bf16": False}
        args = tiny.arguments(trl.GRPOConfig, **settings)
        return GRPOTrainer(base(), args, train_dataset=PROMPTS, reward_funcs=letters)

    assert build().train().global_step == 1
    for name, value in {"use_adaptive_entropy": True, "vllm_tensor_parallel_size": 2}.items():
        with pytest.raises(ValueError, match=f"{name}={value!r}.* would have no effect"):
            build(**{name: value})


def test_an_epoch_gives_each_prompt_one_group_and_plain_training_arguments_work():
    calls = []
    options = {"train_dataset": PROMPTS[:3], "reward_funcs": recording(calls), "processing_class": tiny.tokenizer()}
    args = tiny.arguments(per_device_train_batch_size=16)
    (trainer := GRPOTrainer(online.stopping(tiny.language_model()), args, **options)).train()
    assert (trainer.state.global_step, [len(call["prompts"]) for call in calls]) == (2, [16, 8])
    assert Counter(calls[0]["prompts"] + calls[1]["prompts"]) == {row["prompt"]: 8 for row in PROMPTS[:3]}


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({}, {"num_generations": 1}, "is too few"),
        ({}, {"num_generations": 3}, "8 completions .* multiple of num_generations=3"),
        ({}, {"loss_type": "vespo"}, "loss_type must be"),
        ({}, {"loss_type": "sapo", "delta": 2.0}, "no effect with loss_type=sapo"),
        ({}, {"loss_type": "bnpo", "max_tokens_per_forward": 50}, "which completions share a batch"),
        ({}, {"steps_per_generation": 3, "gradient_accumulation_steps": 2}, "gives 24 completions"),
        ({}, {"steps_per_generation": 2, "generation_batch_size": 8}, "Set only one"),
        ({}, {"sync_ref_model": True}, "needs a KL term"),
        ({"peft_config": {"r": 2}}, {"sync_ref_model": True, "beta": 0.1}, "no adapter"),
        ({}, {"scale_rewards": "rank"}, "scale_rewards must be"),
        ({}, {"auto_find_batch_size": True}, "could split a prompt's group"),
        ({}, {"max_completion_length": None}, "must be a number"),
        ({}, {"beta": -1.0}, "beta must be 0 or more"),
        ({"ref_model": "base"}, {}, "leave out ref_model"),
    ],
)
def test_what_cannot_be_honoured_raises(options, settings, message):
    with pytest.raises(ValueError, match=message):
        grpo(options=options, **settings)


def test_the_command_saves_a_standard_model_and_evaluates_it():
    Path("my_rewards.py").write_text("def length(completions):\n    return [len(each) for each in completions]\n")
    Path("prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PROMPTS))
    flags = ["--model", base(), "--train_data", "prompts.jsonl", "--eval_data", "prompts.jsonl", "--output_dir", "out"]
    flags += ["--max_steps", "2", "--max_completion_length", "4", "--scale_rewards", "none", "--use_cpu"]
    assert main(["grpo", *flags, "--reward_funcs", "my_rewards.py:length"]) == 0
    assert json.loads(Path("out/eval_results.json").read_text())["eval_reward"] > 1
    assert (
        tiny.relative_error(*(tiny.weights(AutoModelForCausalLM.from_pretrained(name)) for name in ("out", "base"))) > 0
    )
    assert [file.name for file in Path("out").glob("*.safetensors")] == ["model.safetensors"]
