"""Runs whose losses, gradients or weights stop being finite."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from hf_rlhf_trainers import AutoModelForCausalLMWithValueHead, DataError, RewardScorer, SFTDataCollator, SFTTrainer
from hf_rlhf_trainers.cli import main

from .. import commands, online, tiny
from ..spoiling import Spoiling, spoil_loss

STEPS = {"max_steps": 5, "weight_decay": 0.1}


@pytest.mark.parametrize("method", online.METHODS)
@pytest.mark.parametrize("part", ["loss", "gradient"])
def test_a_step_that_is_not_finite_is_logged_and_changes_nothing(method, part, notices):
    trainer = online.METHODS[method](online.base(), gradient_accumulation_steps=2, **STEPS)
    trainer.add_callback(steps := Spoiling({2, 3} if part == "gradient" else ()))
    if part == "loss":
        spoil_loss(trainer, {2, 3})
    output = trainer.train()
    assert steps.changed == [True, False, False, True, True]
    assert {int(each["step"]) for each in trainer.optimizer.state.values()} == {3}
    losses = tiny.logged(trainer)
    assert list(map(math.isnan, losses)) == [False, True, True, False, False]
    assert output.training_loss == pytest.approx((losses[0] + losses[3] + losses[4]) / 3)
    assert tiny.logged(trainer, "skipped_steps") == [1, 1, 2]  # The last is for the whole run.
    assert [each[:17] for each in notices() if "not finite" in each] == [f"Step {n} is skipped" for n in (2, 3)]


def test_a_logged_loss_is_the_mean_of_the_steps_that_were_applied():
    def losses(logging_steps):
        spoil_loss(trainer := online.sft(online.base(), logging_steps=logging_steps), {1})
        trainer.train()
        return tiny.logged(trainer)

    assert losses(4) == pytest.approx([sum(losses(1)[1:]) / 3])


@pytest.mark.parametrize("method", online.METHODS)
def test_three_such_steps_in_a_row_stop_the_run_and_push_out_no_checkpoint(method):
    saving = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1, "max_steps": 9}
    (trainer := online.METHODS[method](online.base(), **saving)).add_callback(Spoiling(range(3, 9)))
    with pytest.raises(RuntimeError, match="from step 3 to step 5"):
        trainer.train()
    good, latest = (load_file(f"out/checkpoint-{step}/model.safetensors") for step in (2, 4))
    torch.testing.assert_close(latest, good, rtol=0, atol=0)


@pytest.mark.parametrize("command", commands.ROWS)
def test_a_command_that_diverges_fails_and_leaves_finite_weights(command, capsys):
    flags = ["--learning_rate", "1e30", "--max_steps", "30", "--save_steps", "2", "--save_total_limit", "1"]
    assert commands.train(command, *flags) == 1
    assert "step" in capsys.readouterr().err.splitlines()[-1]
    assert not Path("out/model.safetensors").exists()
    for folder in Path("out").glob("checkpoint-*"):
        assert all(each.isfinite().all() for each in commands.saved_weights(folder).values())


def test_a_command_whose_last_step_is_skipped_saves_and_fails(capsys):
    assert commands.train("reward", "--learning_rate", "1e30") == 1
    assert "step 2, was not finite" in capsys.readouterr().err
    assert Path("out/model.safetensors").exists()


@pytest.mark.parametrize("method", online.METHODS)
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_weights_that_are_not_finite_are_never_saved(method, value):
    class Overflowing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 2:
                model.get_input_embeddings().weight.data[-1, -1] = value

    trainer = online.METHODS[method](online.base(), save_strategy="steps", save_steps=1, save_total_limit=1)
    trainer.add_callback(Overflowing)
    for save in (trainer.train, trainer.save_model):
        with pytest.raises(RuntimeError, match=r"at step 2, .* not finite: .*embed_tokens"):
            save()
    assert {each.name for each in Path("out").iterdir()} - {"completions.jsonl"} == {"checkpoint-1"}


def test_a_model_with_a_head_does_not_save_such_weights_by_itself():
    model = AutoModelForCausalLMWithValueHead.from_pretrained(online.base())
    model.v_head.summary.bias.data.fill_(math.nan)
    with pytest.raises(RuntimeError, match=r"not finite: v_head\.summary\.bias"):
        model.save_pretrained("out")
    assert not Path("out").exists()


def test_loss_scaling_skips_its_own_steps_and_they_do_not_stop_the_run(notices):
    def run(trainer_class):
        args, rows = tiny.arguments(max_steps=8, learning_rate=1e-2, adam_epsilon=1e-3), tiny.tokenized()
        trainer = trainer_class(tiny.language_model(), args, SFTDataCollator(), rows, callbacks=[Spoiling(range(1, 6))])
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")  # On a CPU, accelerate makes none for `fp16`.
        trainer.accelerator.unscale_gradients = lambda: trainer.accelerator.scaler.unscale_(trainer.optimizer.optimizer)
        trainer.train()
        return tiny.logged(trainer), trainer.accelerator.scaler.get_scale(), tiny.weights(trainer.model)

    found = run(SFTTrainer)
    torch.testing.assert_close(found, run(transformers.Trainer), rtol=1e-4, atol=1e-4)
    assert (found[1], notices()) == (2.0**11, [])


@pytest.mark.parametrize("method", ["grpo", "ppo"])
@pytest.mark.parametrize(("reward", "weight"), [(1e39, 1.0), (-1e39, 1e-9), (1e30, 1e30)])
def test_a_reward_that_fp32_cannot_hold_is_refused(method, reward, weight):
    options = {"reward_funcs": lambda completions: [reward] * len(completions)}
    with pytest.raises(ValueError, match="finite in fp32"):
        online.METHODS[method](online.base(), options, reward_weights=[weight]).train()


@pytest.mark.parametrize(("method", "column"), [("ilql", "reward"), ("reward", "margin"), ("dpo", "margin")])
def test_such_a_number_in_a_row_is_refused(method, column):
    with pytest.raises(DataError, match=f"row 0: `{column}`.*finite in fp32"):
        online.METHODS[method](online.base(), {"train_dataset": [{**commands.ROWS[method][0], column: 1e39}]})


def test_scores_that_are_not_finite_are_an_error_that_names_the_row(capsys):
    model = tiny.reward_model()
    model.get_input_embeddings().weight.data[tiny.tokenizer().encode(" bird")] = math.inf
    texts = [" cat", " dog", " bird", " mat"]
    with pytest.raises(ValueError, match="row 2: the model's score is not finite"):
        RewardScorer(model, tiny.tokenizer())(texts)
    assert (
        main(["score", "--model", tiny.saved(model), "--data", commands.jsonl([{"text": each} for each in texts])]) == 2
    )
    printed = capsys.readouterr()
    assert [math.isfinite(json.loads(line)["score"]) for line in printed.out.splitlines()] == [True, True]
    assert "row 3: the model's score is not finite" in printed.err
