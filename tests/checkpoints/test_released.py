"""Checkpoints that released versions wrote still open, and resume.

Each folder in `released/` is the first checkpoint of a run below, beside what that run gave. They are never rewritten.
"""

import copy
import json
import pkgutil
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import hf_rlhf_trainers as ours

from .. import released_kinds, released_runs, tiny, walks
from ..released_runs import PAIRS as ROWS
from ..released_runs import RELEASED


def policy(**options):
    return ours.AutoModelForCausalLMWithValueHead.from_pretrained("base", **options)


MODELS = {
    "classifier": lambda: ("base", None),
    "classifier-lora": lambda: ("base", {"r": 1, "target_modules": ["q_proj"]}),
    "reward-model-lora": lambda: (ours.RewardModel.from_backbone("base", lora_rank=1, target_modules=["q_proj"]), None),
    "hydra": lambda: (policy(num_layers_unfrozen=1, value_head_type="mlp"), None),
}


def trainer(model, adapter=None):
    args = tiny.arguments(max_steps=2, save_strategy="steps", save_steps=1, learning_rate=0.1)
    return ours.RewardTrainer(model, args, train_dataset=ROWS, peft_config=adapter)


def outputs(trainer):
    numbers = trainer.predict(ROWS[:2]).predictions.flatten().tolist()
    if hasattr(trainer.model, "forward_hydra"):
        numbers += trainer.model.forward_hydra(torch.tensor([[3, 4]])).logits[0, -1, :2].tolist()
    return numbers


class StartingPoint(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, model, optimizer, **kwargs):
        self.weights, self.moments = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))


@pytest.mark.parametrize("name", MODELS)
def test_a_released_checkpoint_opens_and_resumes(name):
    for folder in ("base", name):
        shutil.copytree(RELEASED / folder, folder)
    expected = json.loads(Path(name, "expected.json").read_text())
    opened = trainer(name)
    assert outputs(opened) == pytest.approx(expected["opened"], abs=1e-5)
    resumed = trainer(*MODELS[name]())
    resumed.add_callback(start := StartingPoint())
    resumed.train(resume_from_checkpoint=name)
    moments = torch.load(Path(name, "optimizer.pt"), weights_only=True)["state"]
    torch.testing.assert_close((start.weights, start.moments), (opened.model.state_dict(), moments), rtol=0, atol=0)
    numbers = outputs(resumed)
    if name == "hydra":
        # This head has biases that move all scores alike. Their gradient under a pairwise loss is rounding error alone,
        # which Adam scales up to a step, so the scores' common offset depends on the processor.
        offset = numbers[0] - expected["resumed"][0]
        numbers[:4] = [score - offset for score in numbers[:4]]
    assert numbers == pytest.approx(expected["resumed"], abs=1e-4)


def lengths(completions):
    return [len(each) + each.count("a") for each in completions]


def letters(completions):
    return [sum(map(ord, each)) for each in completions]


LORA = {"r": 1, "target_modules": ["q_proj"]}
EPISODES = [{"prompt": "bcdefghi"[start:], "completion": "jk", "reward": start % 3} for start in range(8)]
PAIRS = [{"prompt": row["prompt"], "chosen": "jk", "rejected": "l"} for row in EPISODES]
SAMPLING = {"max_completion_length": 3}
METHODS = {
    "ppo": ("PPO", {"reward_funcs": lengths, "value_model": "base"}, SAMPLING),
    "ilql": ("ILQL", {"peft_config": LORA}, {}),
    "dpo-precomputed": ("DPO", {}, {"precompute_ref_log_probs": True}),
    "dpo-lora": ("DPO", {"peft_config": LORA}, {}),
    "grpo": ("GRPO", {"reward_funcs": letters}, {"num_generations": 2, "num_iterations": 2, "beta": 0.1, **SAMPLING}),
}


def method_trainer(name, model="base"):
    method, options, settings = METHODS[name]
    settings = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "learning_rate": 0.1, **settings}
    args = tiny.arguments(getattr(ours, f"{method}Arguments"), adam_epsilon=1e-2, **settings)
    options = {key: value for key, value in options.items() if model == "base" or key == "reward_funcs"}
    rows, tokenizer = PAIRS if method == "DPO" else EPISODES, walks.tokenizer(walks.NODES[:15])
    return getattr(ours, f"{method}Trainer")(model, args, None, rows, processing_class=tokenizer, **options)


def fingerprint(trainer):
    """The size of each weight that trains, and the losses so far."""
    return [weight.norm().item() for weight in trainer.model.parameters() if weight.requires_grad] + tiny.logged(
        trainer
    )


@pytest.mark.parametrize("name", METHODS)
def test_a_released_checkpoint_of_another_method_opens_and_resumes(name):
    for folder in ("base", name):
        shutil.copytree(RELEASED / folder, folder)
    expected = json.loads(Path(name, "expected.json").read_text())
    assert fingerprint(method_trainer(name, name)) == pytest.approx(expected["opened"], abs=1e-5)
    (resumed := method_trainer(name)).train(resume_from_checkpoint=name)
    assert fingerprint(resumed) == pytest.approx(expected["resumed"], abs=1e-3)


@pytest.mark.parametrize("name", released_runs.RUNS)
def test_a_released_language_model_opens_and_resumes(name):
    released_runs.copy()
    opened = released_runs.trainer(name, from_checkpoint=True)
    assert released_runs.outputs(opened) == released_runs.expected(name, "opened")
    if not name.startswith(("zero2", "fsdp2")):  # Those resume in `ranks/test_engines.py`.
        for resumed in (released_runs.trainer(name), opened):
            resumed.train(resume_from_checkpoint=f"released/{name}")
            assert released_runs.outputs(resumed) == released_runs.expected(name, "resumed")


@pytest.mark.parametrize("name", released_kinds.KINDS)
def test_a_released_checkpoint_of_each_further_kind_opens_and_resumes(name):
    released_runs.copy()
    folder = Path("released", name)
    assert all((folder / each).is_file() for each in released_kinds.KINDS[name].holds)
    expected = json.loads((folder / "expected.json").read_text())
    opened = released_kinds.trainer(name, from_checkpoint=True)
    assert released_kinds.fingerprint(opened) == pytest.approx(expected["opened"], abs=1e-5)
    # The first has only the checkpoint to take its weights from, and the second its reference.
    for resumed in (released_kinds.trainer(name), opened):
        resumed.add_callback(steps := tiny.GradientRecorder())
        resumed.train(resume_from_checkpoint=str(folder))
        assert len(steps.steps) == 1
        assert released_kinds.outcome(resumed) == pytest.approx(expected["resumed"], abs=1e-3)


def test_a_released_command_s_folder_goes_on_with_the_patience_that_it_had_left(monkeypatch):
    monkeypatch.setattr("hf_rlhf_trainers.cli.train.can_plot", lambda quiet: False)  # Each takes a second.
    shutil.copytree(RELEASED / "command", "out")
    expected = json.loads(Path("out/expected.json").read_text())["resumed"]
    assert released_kinds.run_command() == pytest.approx(expected, abs=1e-3)
    assert sorted(each.name for each in Path("out").glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]


def test_released_pickled_arguments_still_open():
    file = RELEASED / "sft/training_args.bin"
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    with torch.serialization.safe_globals([(pkgutil.resolve_name(name), name) for name in names]):
        args = torch.load(file, weights_only=True)
    assert (type(args), args.learning_rate, args.train_on) == (ours.SFTArguments, 0.1, "answers")
