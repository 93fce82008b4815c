"""`PPOTrainer`."""

import copy
import gc
import json
import math
import random
import statistics
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from datasets import Dataset
from transformers import AutoModelForCausalLM

from hf_rlhf_trainers import (
    AutoModelForCausalLMWithValueHead,
    CriticModel,
    DataError,
    PPOTrainer,
    RewardModel,
    RewardScorer,
)
from hf_rlhf_trainers.cli import main
from hf_rlhf_trainers.rollouts.buffer import episode_tokens

from .. import online, tiny
from ..online import PROMPTS, base, gradients, letters, ppo, recording

Causal = AutoModelForCausalLMWithValueHead
IDS = torch.tensor([[5, 6, 7]])
DROPOUT = {
    "llama": {"attention_dropout": 0.3},
    "gpt2": {"resid_pdrop": 0.3, "attn_pdrop": 0.3, "embd_pdrop": 0.3},
    "opt": {"dropout": 0.3, "layerdrop": 0.5},
    "mixtral": {"router_jitter_noise": 0.5},
    "bloom": {"hidden_dropout": 0.3},
    "t5": {"dropout_rate": 0.3},
    "bart": {"dropout": 0.3, "activation_dropout": 0.3},
}
SETUPS = {
    "frozen_copy": lambda: ("base", {}),
    "given_reference": lambda: ("base", {"ref_model": "base"}),
    "hydra": lambda: (Causal.from_pretrained("base", num_layers_unfrozen=1), {}),
    "lora": lambda: ("base", {"peft_config": tiny.lora(modules_to_save=["norm"])}),
    "critic": lambda: ("base", {"value_model": "base"}),
    "lora_and_critic": lambda: (
        "base",
        {"peft_config": tiny.lora(), "value_model": CriticModel.from_backbone("base", lora_rank=2)},
    ),
}


def set_up(name, **settings):
    torch.manual_seed(0)
    return ppo(*SETUPS[name](), **settings)


def naive_pass(model, critic, prompt, ids, temperature):
    """One episode's log-probabilities, entropies and values, from all its logits."""
    if model.config.is_encoder_decoder:
        inputs, first = {"input_ids": torch.tensor([prompt]), "decoder_input_ids": torch.tensor([[tiny.PAD, *ids]])}, 0
    else:
        inputs, first = {"input_ids": torch.tensor([prompt + ids])}, len(prompt) - 1
    output = model(**inputs)
    values = output.value if critic is None else critic.head(critic.pretrained_model(**inputs)[0])[..., 0]
    policy = torch.distributions.Categorical(logits=output.logits[0, first:-1] / temperature)
    return policy.log_prob(torch.tensor(ids)), policy.entropy(), values[0, first:-1]


@pytest.mark.parametrize("has_critic", [False, True])
@pytest.mark.parametrize("kind", ["llama", "granite", "qwen3_5_text", "bloom", "t5"])
def test_two_steps_equal_ppo_written_out_one_episode_at_a_time(kind, has_critic):
    calls, other = [], base(kind, "other", initializer_range=0.2, initializer_factor=0.5)
    options = {"reward_funcs": recording(calls), "ref_model": other, "value_model": base(kind) if has_critic else None}
    settings = {"temperature": 0.7, "gamma": 0.9, "lam": 0.8, "kl_coef": 0.3, "entropy_coef": 0.05, "vf_coef": 0.4}
    settings |= {"missing_eos_penalty": 0.5, "scale_rewards": True, "cliprange_reward": 2.0, "cliprange_value": 0.05}
    settings |= {"optim": "sgd", "learning_rate": 0.03, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
    trainer = ppo(base(kind), options, max_steps=2, per_device_train_batch_size=12, cliprange=0.02, **settings)
    head = trainer.model.companions._modules.get("critic", trainer.model).head_layers
    assert not head.weight.any()  # A new head starts at zero, which would hide the values from this test.
    head.weight.data.normal_(std=0.2)
    model = copy.deepcopy(trainer.model).eval()
    critic, reference = model.companions._modules.get("critic"), type(model).from_pretrained(other)
    found = gradients(trainer)
    assert trainer.compute_path.fast == (kind != "t5")

    (call,) = calls
    episodes = [
        (tiny.tokenizer().encode(prompt), ids) for prompt, ids in zip(call["prompts"], call["ids"], strict=True)
    ]
    stops = [ids[-1] in model.generation_config.eos_token_id for _, ids in episodes]
    scores = torch.tensor(letters(call["prompts"], call["completions"])) - 0.5 * ~torch.tensor(stops)
    assert len(set(stops)) == 2
    old = []
    with torch.no_grad():
        for episode, score in zip(episodes, (scores / scores.std(correction=0)).clamp(-2, 2), strict=True):
            log_probs, _, values = naive_pass(model, critic, *episode, 0.7)
            rewards = -0.3 * (log_probs - naive_pass(reference, None, *episode, 0.7)[0])
            rewards[-1] += score
            errors = rewards + 0.9 * torch.cat([values[1:], torch.zeros(1)]) - values
            advantages = torch.stack(
                [(errors[t:] * 0.72 ** torch.arange(len(errors) - t)).sum() for t in range(len(errors))]
            )
            old.append((log_probs, values, advantages))
    old_log_probs, old_values, advantages = map(torch.cat, zip(*old, strict=True))
    returns, advantages = advantages + old_values, (advantages - advantages.mean()) / advantages.std(correction=0)

    for step, logged in zip(found, tiny.logged(trainer), strict=True):
        log_probs, entropy, values = map(
            torch.cat, zip(*(naive_pass(model, critic, *each, 0.7) for each in episodes), strict=True)
        )
        ratio, kept = (log_probs - old_log_probs).exp(), old_values + (values - old_values).clamp(-0.05, 0.05)
        loss = -torch.minimum(ratio * advantages, ratio.clamp(0.98, 1.02) * advantages) - 0.05 * entropy
        loss = (loss + 0.4 * 0.5 * torch.maximum((values - returns) ** 2, (kept - returns) ** 2)).mean()
        expected = tiny.gradients(model, loss)
        assert logged == pytest.approx(loss.item(), abs=1e-4)
        assert tiny.relative_error(step, {name: expected[name] for name in step}) < 1e-3
        torch.optim.SGD(model.parameters(), lr=0.03).step()
    assert tiny.logged(trainer, "clip_fraction")[1] > 0


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", DROPOUT)
def test_before_the_first_update_the_ratio_is_one_and_the_kl_zero(kind, checkpointing):
    tokenizer = tiny.tokenizer(padding_side="left")
    options = {"processing_class": tokenizer, "value_model": base(kind, **DROPOUT[kind])}
    trainer = ppo(
        "base",
        options,
        temperature=0.6,
        max_steps=1,
        per_device_rollout_batch_size=3,
        gradient_checkpointing=checkpointing,
        cliprange=1e-4,
        cliprange_value=1e-4,
    )
    config = copy.deepcopy(trainer.model.config)
    trainer.train()
    first = trainer.state.log_history[0]
    assert [first[name] for name in ("kl", "update_kl", "clip_fraction", "value_clip_fraction")] == pytest.approx(
        [0] * 4, abs=1e-5
    )
    assert first["ratio"] == pytest.approx(1, abs=1e-6)
    assert all(getattr(trainer.model.config, name) == getattr(config, name) for name in DROPOUT[kind])
    model = trainer.model.train()
    inputs = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if kind in ("t5", "bart") else {})
    assert not torch.equal(model(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("name", ["frozen_copy", "hydra"])
def test_in_bf16_too_the_first_ratio_is_one(name):
    base()
    (trainer := set_up(name, bf16=True, max_steps=1)).train()
    assert (tiny.logged(trainer, "update_kl"), tiny.logged(trainer, "kl")) == ([0], [0])


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_samples_follow_the_tempered_policy_whatever_its_generation_config_says(kind):
    model, calls = tiny.language_model(kind, initializer_range=0.5, initializer_factor=1.5), []
    model.generation_config.update(
        do_sample=True, top_k=1, repetition_penalty=50.0, no_repeat_ngram_size=1, num_beams=2
    )
    rows = [{"input_ids": [5, 6, 7]}, {"input_ids": [9] * 20}] * 1000  # The first is padded.
    options = {"train_dataset": rows, "reward_funcs": recording(calls), "processing_class": tiny.tokenizer()}
    logits = model.eval()(IDS, **({"decoder_input_ids": IDS[:, :1] * 0} if kind == "t5" else {})).logits[0, -1]
    settings = {"per_device_train_batch_size": 2000, "per_device_rollout_batch_size": 2000, "max_completion_length": 1}
    ppo(model, options, temperature=1.5, max_steps=1, **settings).train()

    counts = Counter(ids[0] for ids in calls[0]["ids"][:1000])
    likeliest = (logits / 1.5).softmax(-1).topk(3)
    assert 0.03 < likeliest.values[0] < 0.9
    for share, token in zip(likeliest.values.tolist(), likeliest.indices.tolist(), strict=True):
        assert counts[token] / 1000 == pytest.approx(share, abs=4 * math.sqrt(share * (1 - share) / 1000))
    assert model.generation_config.top_k == 1


@pytest.mark.parametrize("name", ["frozen_copy", "lora_and_critic"])
@pytest.mark.parametrize("num_mini_batches", [1, 2])
def test_a_batch_of_eight_equals_four_of_two_with_a_short_last_rollout(name, num_mini_batches):
    base()
    settings = {"num_ppo_epochs": 2, "num_mini_batches": num_mini_batches, "max_steps": -1, "optim": "sgd"}
    runs = []
    for size, steps in ((8, 1), (2, 4)):
        trainer = set_up(
            name,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=steps,
            per_device_rollout_batch_size=size + 1,
            **settings,
        )
        trainer.train_dataset = PROMPTS[:11]
        runs.append(gradients(trainer))
    assert [len(run) for run in runs] == [4, 4]
    assert max(map(tiny.relative_error, *runs)) < 1e-4


def test_a_rollout_is_one_step_of_completions_used_four_times_and_an_epoch_takes_each_prompt_once():
    calls = []
    trainer = ppo(
        options={"reward_funcs": recording(calls)}, max_steps=-1, num_train_epochs=2, gradient_accumulation_steps=2
    )
    trainer.train()
    assert (trainer.state.global_step, [len(call["prompts"]) for call in calls]) == (16, [8, 4, 8, 4])
    for first, second in (calls[:2], calls[2:]):
        assert sorted(first["prompts"] + second["prompts"]) == sorted(row["prompt"] for row in PROMPTS)
    assert set(calls[0]["prompts"]) != set(calls[2]["prompts"])


@pytest.mark.parametrize("name", SETUPS)
def test_the_reference_never_moves(name):
    expected = AutoModelForCausalLM.from_pretrained(base(tie_word_embeddings=True))(IDS).logits
    trainer = set_up(name, learning_rate=1e-2, max_steps=5)
    trainer.train()
    model = trainer.model.eval()
    found = model.companions["reference"](IDS) if "reference" in model.companions else model.forward_hydra(IDS)
    torch.testing.assert_close(found.logits, expected)
    assert ("reference" in model.companions) == (name in ("frozen_copy", "given_reference", "critic"))
    assert abs(tiny.logged(trainer, "kl")[-1]) > 1e-3


@pytest.mark.parametrize("name", online.FINE_TUNED)
def test_when_a_fine_tuned_model_goes_on_training_the_reference_is_that_model(name):
    (trainer := ppo(online.fine_tuned(name), max_steps=1, learning_rate=1e-2)).train()
    assert tiny.logged(trainer, "kl") == pytest.approx([0], abs=1e-5)
    assert not trainer.model.companions
    assert abs(ppo(trainer.model).evaluate()["eval_kl"]) > 1e-3  # More PPO keeps the reference.


@pytest.mark.parametrize("step", [3, 4, 6])  # Within a rollout, at its end, and at an epoch's end.
@pytest.mark.parametrize("name", SETUPS)
def test_a_resumed_run_equals_an_uninterrupted_one(name, step):
    def noisy(prompts, completions):
        return [reward + random.random() + torch.rand(()).item() for reward in letters(prompts, completions)]

    def build(model=None, **settings):
        torch.manual_seed(0)
        start, options = SETUPS[name]()
        settings |= {
            "kl_target": 0.1,
            "kl_horizon": 20,
            "scale_rewards": True,
            "num_mini_batches": 2,
            "num_ppo_epochs": 2,
        }
        settings |= {"max_steps": 9, "save_strategy": "steps", "save_steps": step, "learning_rate": 1e-2}
        return ppo(model or start, options | {"reward_funcs": noisy}, **settings)

    base()
    (whole := build()).train()
    # A frozen copy that was made from the checkpoint's policy has to be replaced.
    resumed = build(f"out/checkpoint-{step}" if name in ("frozen_copy", "critic") else None, output_dir="resumed")
    resumed.train(resume_from_checkpoint=f"out/checkpoint-{step}")
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), rtol=0, atol=0)
    assert tiny.history(resumed) == tiny.history(whole)
    assert (resumed.kl_coef, resumed.reward_moments) == (whole.kl_coef, whole.reward_moments)
    assert whole.kl_coef != 0.05


def test_resuming_with_another_batch_size_or_without_the_critic_is_an_error():
    ppo(options={"value_model": base()}, save_strategy="steps", save_steps=2).train()
    with pytest.raises(ValueError, match="per_device_train_batch_size was 4 and is now 3"):
        ppo(options={"value_model": "base"}, per_device_train_batch_size=3).train(
            resume_from_checkpoint="out/checkpoint-2"
        )
    with pytest.raises(ValueError, match="Pass a value_model"):
        ppo().train(resume_from_checkpoint="out/checkpoint-2")
    Path("out/checkpoint-2/training_args.json").unlink()  # Then the rollout itself shows it.
    with pytest.raises(ValueError, match="rollout in the checkpoint does not fit"):
        ppo(options={"value_model": "base"}, per_device_train_batch_size=3).train("out/checkpoint-2")


def test_memory_is_flat_over_fifty_rollouts_and_the_buffer_is_small():
    sizes = []

    class Census(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
            sizes.append((len(tensors), sum(each.numel() for each in tensors)))

    trainer = ppo(options={"callbacks": [Census]}, max_steps=50, num_ppo_epochs=1, logging_steps=1000)
    trainer.train()
    assert len({count for count, _ in sizes[2:]}) == 1
    assert max(size for _, size in sizes[2:]) - min(size for _, size in sizes[2:]) < 1000  # Rows differ in length.
    for tensor in trainer.rollout_manager.tensors.values():
        assert (tensor.dim(), tensor.grad_fn, tensor.shape[1] < 30) == (2, None, True)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["hydra", "critic", "lora_and_critic"])
def test_gradient_checkpointing_still_works_with_dropout_off(name, reentrant):
    base(**DROPOUT["llama"])
    settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    runs, passes = [], []
    for each in ({}, settings):
        trainer, calls = set_up(name, max_steps=1, **each), Counter()
        for module_name, module in trainer.model.named_modules():
            if module_name.endswith("layers.1.mlp") and "reference" not in module_name:
                module.register_forward_pre_hook(lambda module, _, calls=calls: calls.update([module]))
        runs.append(gradients(trainer)[0])
        passes.append(calls.total())
    assert tiny.relative_error(*runs) < 1e-5
    assert passes[1] - passes[0] == 1 + ("critic" in name)


@pytest.mark.parametrize("chat", [False, True])
def test_a_reward_model_with_another_tokenizer_gives_what_it_gives_on_its_own(chat):
    tokenizer = tiny.tokenizer(frame="<s> $A", chat_template=tiny.CHATML.replace("<|start|>", "## "))
    tokenizer.add_tokens([" the cat"])
    tiny.saved(RewardModel.from_backbone(tiny.config("bert", vocab_size=401)), "judge", tokenizer)
    scorer = RewardScorer.from_pretrained("judge")
    rows = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in PROMPTS] if chat else PROMPTS
    trainer = ppo(
        options={"reward_funcs": ["judge", scorer, lambda completions: [1.0] * len(completions)]},
        reward_weights=[2, -0.5, 3],
    )
    for row in trainer.predict(rows[:5]).rows:
        (alone,) = scorer(
            [row["prompt"] + ([{"role": "assistant", "content": row["predict"]}] if chat else row["predict"])]
        )
        assert row["rewards"] == pytest.approx({"judge": alone, "RewardScorer": alone, "<lambda>": 1}, abs=1e-5)
        assert row["reward"] == pytest.approx(1.5 * alone + 3, abs=1e-5)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1, math.nan, 1, 1], "nan for the completion"),
        ([1.0], r"shape \[1\] for 4"),
        (None, "None"),
        (2.0, "shape"),
    ],
)
def test_a_bad_reward_is_an_error_that_names_its_function(result, message):
    def my_judge(prompts, completions):
        return result

    with pytest.raises(ValueError, match=f"my_judge returned .*{message}"):
        ppo(options={"reward_funcs": [letters, my_judge]}).train()


@pytest.mark.parametrize(
    "source", [list, Dataset.from_list, lambda rows: Dataset.from_list(rows).to_iterable_dataset()]
)
def test_other_columns_reach_the_reward_functions_beside_their_prompts(source):
    rows, calls = [{**row, "answer": [row["prompt"]], "completion": "gold"} for row in PROMPTS], []
    ppo(options={"train_dataset": source(rows), "reward_funcs": [letters, recording(calls)]}, max_steps=14).train()
    assert len(calls) == 4
    for call in calls:
        assert (call["answer"], call["completion"]) == ([[prompt] for prompt in call["prompts"]], ["gold"] * 4)


def test_any_layouts_prompt_is_taken_and_a_long_one_keeps_its_end():
    question, answer = {"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog"}
    rows = [
        {"messages": [question, answer]},
        {"instruction": "cat", "output": "dog"},
        {"chosen": [question, answer], "rejected": [question, answer]},
    ]
    trainer = ppo(max_length=30)
    first, *others = (trainer.predict([row]).rows for row in [{"prompt": [question]}, *rows])
    assert others == [first] * 3
    long, end = (trainer.predict([{"prompt": prompt + " dog" * 22}]).rows[0] for prompt in (" cat" * 200, ""))
    assert (long["predict"], len(long["prompt"])) == (end["predict"], 888)
    with pytest.raises(DataError, match="has no prompt"):
        trainer.predict([{"text": "cat"}])


def test_evaluation_reports_held_out_reward_and_finds_the_best_model():
    settings = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2, "max_steps": 8}

    def best_at_step_four(prompts, completions):
        return [reward - 10 * abs(trainer.state.global_step - 4) for reward in letters(prompts, completions)]

    options = {"value_model": base(), "reward_funcs": best_at_step_four}
    trainer = ppo(options=options, load_best_model_at_end=True, learning_rate=3e-2, **settings)
    trainer.add_callback(snapshots := tiny.EarliestIsBest())
    trainer.train()
    torch.testing.assert_close(tiny.weights(trainer.model), snapshots.weights[1], rtol=0, atol=0)

    trainer.args.per_device_eval_batch_size, trainer.state.global_step = 3, 4
    lines = trainer.save_predictions(trainer.predict(PROMPTS[:5])).read_text(encoding="utf-8").splitlines()
    rows = list(map(json.loads, lines))
    assert [row["prompt"] for row in rows] == [row["prompt"] for row in PROMPTS[:5]]
    assert [row["reward"] for row in rows] == letters(*([row[key] for row in rows] for key in ("prompt", "predict")))
    assert statistics.fmean(row["reward"] for row in rows) == pytest.approx(tiny.logged(trainer, "eval_reward")[1])


def test_logs_describe_the_rollout_and_show_completions():
    calls = []
    (trainer := ppo(options={"reward_funcs": recording(calls)}, max_steps=5)).train()
    rewards = [statistics.fmean(letters(call["prompts"], call["completions"])) for call in calls]
    assert tiny.logged(trainer, "reward") == pytest.approx([rewards[0]] * 4 + [rewards[1]])
    assert tiny.logged(trainer, "completion_length")[0] == statistics.fmean(map(len, calls[0]["ids"]))
    assert tiny.logged(trainer, "entropy")[0] == pytest.approx(math.log(tiny.VOCABULARY), rel=0.1)
    assert {"explained_variance", "policy_loss", "value_loss", "kl_coef", "stopped"} <= trainer.state.log_history[
        0
    ].keys()
    shown = list(map(json.loads, Path("out/completions.jsonl").read_text(encoding="utf-8").splitlines()))
    assert [row["step"] for row in shown] == [0, 0, 4, 4]
    assert all(row["predict"] in calls[row["step"] // 4]["completions"] for row in shown)


def test_a_saved_model_is_a_standard_policy_with_its_critic_beside_it():
    reward_model = RewardModel.from_backbone(base())
    (trainer := ppo(options={"value_model": reward_model})).train()
    trainer.save_model()
    model = trainer.model.eval()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("out")(IDS).logits, model(IDS).logits)
    torch.testing.assert_close(CriticModel.from_pretrained("out/critic")(IDS), model.companions["critic"](IDS))
    assert not torch.equal(reward_model.head.weight, model.companions["critic"].head.weight)
    assert not Path("out/frozen_copy.safetensors").exists()


def test_plain_training_arguments_and_model_init_work():
    options = {"train_dataset": PROMPTS[:4], "processing_class": tiny.tokenizer(), "reward_funcs": letters}
    trainer = PPOTrainer(args=tiny.arguments(), model_init=lambda: online.stopping(tiny.language_model()), **options)
    assert trainer.train().training_loss == trainer.train().training_loss
    assert trainer.state.global_step == 4


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"reward_funcs": None}, {}, "Pass reward_funcs"),
        ({"reward_funcs": torch.nn.Linear(1, 1)}, {}, "which is not a classifier"),
        ({"data_collator": list}, {}, "leave out data_collator"),
        ({"compute_loss_func": sum}, {}, "does not support compute_loss_func"),
        ({"train_dataset": [{"prompt": "a", "completions": "b"}]}, {}, "rename it"),
        ({"ref_model": tiny.language_model(vocab_size=500)}, {}, "same vocabulary"),
        ({"value_model": CriticModel.from_backbone(tiny.config("t5"))}, {}, "only if the policy is one"),
        ({"value_model": CriticModel.from_backbone(tiny.config("bert"))}, {}, "an encoder"),
        ({}, {"reward_weights": [1, 2]}, "reward_weights must be 1"),
        ({}, {"temperature": 0.0}, "temperature must be above 0"),
        ({}, {"lam": 1.5}, "between 0 and 1"),
        ({}, {"max_completion_length": 128}, "no room for a prompt"),
        ({}, {"neftune_noise_alpha": 5.0}, "does not support NEFTune"),
    ],
)
def test_what_cannot_be_honoured_raises(options, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ppo(options=options, **settings)


def test_a_reference_or_a_critic_that_is_the_policy_itself_is_refused():
    model = AutoModelForCausalLM.from_pretrained(base())
    for options in ({"ref_model": model}, {"value_model": CriticModel.from_backbone(model)}):
        with pytest.raises(ValueError, match="shares weights"):
            ppo(model, options)


@pytest.mark.parametrize("rewards", [["my_rewards:length"], ["my_rewards.py:length", "judge"]])
def test_the_command_takes_functions_and_reward_models(rewards, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_rewards.py").write_text("def length(completions):\n    return [len(each) for each in completions]\n")
    Path("prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PROMPTS))
    tiny.saved(tiny.reward_model(), "judge")
    flags = ["--model", base(), "--train_data", "prompts.jsonl", "--eval_data", "prompts.jsonl", "--output_dir", "out"]
    flags += ["--max_steps", "2", "--max_completion_length", "4", "--use_cpu"]
    assert main(["ppo", *flags, "--reward_funcs", "my_rewards.py:nothing"]) == 2
    assert main(["ppo", *flags, "--reward_funcs", *rewards]) == 0
    metrics = json.loads(Path("out/eval_results.json").read_text())
    assert metrics["eval_rewards/length" if len(rewards) > 1 else "eval_reward"] > 1


def test_an_optimizer_that_lacks_the_head_or_the_critic_is_refused():
    def build(model, **options):
        return ppo(model, {"optimizers": (torch.optim.SGD(model.parameters(), lr=0.1), None), **options})

    with pytest.raises(ValueError, match=r"optimizer that you passed lacks \['v_head"):
        build(AutoModelForCausalLM.from_pretrained(base()))
    with pytest.raises(ValueError, match=r"optimizer that you passed lacks \['companions.critic"):
        build(Causal.from_pretrained("base"), value_model=CriticModel.from_backbone("base"))
    (trainer := build(Causal.from_pretrained("base"))).train()
    assert trainer.model.v_head.summary.bias != 0


def test_a_stream_resumes_exactly_in_a_later_pass():
    def build(**settings):
        options = {"train_dataset": Dataset.from_list(PROMPTS[:8]).to_iterable_dataset().shuffle(seed=0)}
        return ppo(options=options, max_steps=9, num_ppo_epochs=2, save_strategy="steps", save_steps=5, **settings)

    (whole := build()).train()
    (resumed := build(output_dir="resumed")).train(resume_from_checkpoint="out/checkpoint-5")
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), rtol=0, atol=0)


def test_a_new_trainer_goes_on_with_the_policys_critic():
    (first := ppo(options={"value_model": base()})).train()
    first.save_model()
    expected = tiny.weights(first.model.companions["critic"])
    for model in (first.model, "out"):
        torch.testing.assert_close(tiny.weights(ppo(model).model.companions["critic"]), expected)


def test_a_trained_head_keeps_its_values():
    model = Causal.from_pretrained(base())
    model.v_head.summary.weight.data += 0.1
    before = tiny.weights(model.v_head)
    torch.testing.assert_close(tiny.weights(ppo(model).model.v_head), before)


def test_a_repeated_prompt_gets_different_completions():
    assert len({row["predict"] for row in ppo().predict(PROMPTS[:1] * 6).rows}) > 4


def test_a_reward_model_reads_an_encoder_decoders_two_texts_apart():
    scorer = RewardScorer(tiny.reward_model(), tiny.tokenizer())
    (row,) = ppo(base("t5"), {"reward_funcs": scorer}).predict([{"prompt": "the cat"}]).rows
    assert [row["reward"]] == pytest.approx(scorer([f"the cat {row['predict']}"]))


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_critic_values_the_stand_in_of_a_process_without_episodes(kind):
    trainer = ppo(base(kind), {"value_model": base(kind)})
    batch = episode_tokens([], encoder_decoder=kind == "t5")
    assert trainer.critic.values(trainer.model, batch, None).shape == (1, 1)


def test_a_bound_keyword_wins_over_a_column_and_a_missing_column_is_named():
    def scaled(completions, scale):
        return [scale] * len(completions)

    assert (
        ppo(options={"reward_funcs": partial(scaled, scale=2)}).evaluate([{"prompt": "a", "scale": 9}])["eval_reward"]
        == 2
    )
    with pytest.raises(ValueError, match=r"scaled cannot be called.*'scale'.*\['weight'\]"):
        ppo(options={"reward_funcs": scaled}).evaluate([{"prompt": "a", "weight": 9}])


def test_a_policy_from_the_hub_brings_its_critic(tmp_path):
    (trainer := online.ppo(options={"value_model": "base"}, max_steps=1)).train()
    repository, commit = tmp_path / "hub/models--someone--policy", "0" * 40
    trainer.save_model(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    loaded = online.ppo("someone/policy", model_init_kwargs={"cache_dir": str(tmp_path / "hub")})
    torch.testing.assert_close(*(tiny.weights(each.model.companions["critic"]) for each in (loaded, trainer)))


def test_a_critic_that_an_earlier_save_left_is_pointed_out(notices):
    online.ppo(options={"value_model": "base"}).save_model()
    online.ppo().save_model()
    assert ["critic is left from another save" in notice for notice in notices()] == [True]


def test_nothing_of_a_prompt_is_lost_without_a_word(notices):
    with pytest.raises(ValueError, match="`attention_mask` must be as long as `input_ids`"):
        online.ppo(options={"train_dataset": [{"input_ids": [5, 6, 7], "attention_mask": [1]}]})
    online.ppo(options={"train_dataset": [{"prompt": "the cat", "answer": "a dog", "system": "be very good"}]})
    assert ["text in `system` that is left out" in notice for notice in notices()] == [True]
