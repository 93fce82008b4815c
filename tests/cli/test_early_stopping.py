"""`--early_stopping_patience`."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from .. import commands, launching, tiny
from ..commands import saved_weights, train

pytestmark = pytest.mark.usefixtures("_no_plots")

EACH_STEP = ["--eval_strategy", "steps", "--eval_steps", 1, "--max_steps", 30]


def overfit(*flags, output_dir="out"):
    """A run whose evaluation loss falls for a few steps, and then rises."""
    held_out = commands.jsonl(tiny.completions(20)[12:], "held_out.jsonl")
    flags = ["--eval_data", held_out, *EACH_STEP, "--learning_rate", 5e-2, "--early_stopping_patience", 3, *flags]
    assert train("sft", *flags, output_dir=output_dir) == 0
    return state_of(output_dir)


def state_of(folder):
    return json.loads(Path(folder, "trainer_state.json").read_text())


def evaluated(state, metric):
    return {entry["step"]: entry[metric] for entry in state["log_history"] if metric in entry}


def test_a_run_stops_when_its_patience_is_used_up_and_keeps_the_best_model(notices):
    state = overfit()
    losses = evaluated(state, "eval_loss")
    best = min(losses, key=losses.get)
    assert 1 < best == state["global_step"] - 3 < 27
    assert notices() == [f"Stopping early at step {best + 3}: eval_loss has not improved for 3 evaluations."]
    torch.testing.assert_close(saved_weights("out"), saved_weights(f"out/checkpoint-{best}"), rtol=0, atol=0)
    assert json.loads(Path("out/eval_results.json").read_text())["eval_loss"] == pytest.approx(losses[best])


@pytest.mark.parametrize("steps_left", [1, pytest.param(0, marks=pytest.mark.exhaustive)])
def test_a_resumed_run_stops_where_an_uninterrupted_one_does(steps_left):
    last = overfit("--eval_on_start", output_dir="whole")["global_step"]
    for step in range(1, last - steps_left + 1):
        shutil.copytree(f"whole/checkpoint-{step}", f"out/checkpoint-{step}")
    assert overfit("--eval_on_start", "--resume_from_checkpoint")["global_step"] == last
    torch.testing.assert_close(saved_weights("out"), saved_weights("whole"), rtol=0, atol=0)


@pytest.mark.exhaustive
def test_a_run_that_stopped_early_has_finished_unless_it_gets_more_patience(capsys):
    last = overfit("--resume_from_checkpoint", "auto")["global_step"]
    written = {file: file.stat().st_mtime_ns for file in Path("out").rglob("*")}
    overfit("--resume_from_checkpoint", "auto")
    assert "has already finished" in capsys.readouterr().out
    assert {file: file.stat().st_mtime_ns for file in Path("out").rglob("*")} == written
    assert overfit("--resume_from_checkpoint", "auto", "--early_stopping_patience", 4)["global_step"] > last


@pytest.mark.launch
@pytest.mark.exhaustive
def test_two_processes_stop_at_the_same_step():
    flags = ["--eval_split", 4, *EACH_STEP, "--early_stopping_patience", 2, "--early_stopping_threshold", 1e6]
    launching.run(*launching.ranks(), "-m", "hf_rlhf_trainers", *commands.training_flags("sft"), *map(str, flags))
    assert state_of("out")["global_step"] == 3


@pytest.mark.exhaustive
def test_early_stopping_can_be_added_to_a_resumed_run():
    flags = ["--eval_data", "sft.jsonl", *EACH_STEP, "--max_steps", 5, "--save_steps", 1]
    assert train("sft", *flags, output_dir="first") == 0
    flags += ["--early_stopping_patience", 1, "--early_stopping_threshold", 100]
    assert train("sft", *flags, "--resume_from_checkpoint", "first/checkpoint-1") == 0
    assert state_of("out")["global_step"] == 3


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("command", "flags", "metric", "best_of"),
    [
        ("grpo", ["--eval_data", "grpo.jsonl"], "eval_reward", max),
        ("reward", ["--eval_split", 4, "--metric_for_best_model", "margin"], "eval_margin", max),
        ("sft", ["--eval_split", 4, "--metric_for_best_model", "perplexity"], "eval_perplexity", min),
        ("sft", ["--eval_data", '{"a": "sft.jsonl", "b": "sft.jsonl"}', "--save_steps", 7], "eval_a_loss", min),
    ],
)
def test_the_metric_and_its_direction_suit_the_run(command, flags, metric, best_of):
    assert train(command, *flags, *EACH_STEP, "--early_stopping_patience", 2, "--early_stopping_threshold", 1e6) == 0
    state = state_of("out/checkpoint-3")
    values = evaluated(state, metric).values()
    assert state["best_metric"] == best_of(values)
    assert len({*values}) > 1
    assert state_of("out")["global_step"] == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--early_stopping_patience", 1], "Add --eval_data or --eval_split"),
        (["--early_stopping_patience", 1, "--eval_split", 2], "Add --eval_strategy"),
        (["--early_stopping_patience", 0], "must be 1 or more"),
        (["--early_stopping_threshold", 1], "needs --early_stopping_patience"),
    ],
)
def test_early_stopping_that_cannot_work_is_refused_before_the_model_is_looked_for(flags, message, capsys):
    assert train("sft", *flags, model="nowhere") == 2
    assert message in capsys.readouterr().err
