"""`hf-rlhf distill`, and the check of its data."""

from pathlib import Path

import pytest
import torch

from hf_rlhf_trainers import DistillationArguments, DistillationTrainer, check_data

from .. import commands, distilling, online, tiny


def test_it_trains_as_the_trainer_does_and_predicts():
    teacher, rows = tiny.saved(distilling.teacher(), "teacher"), tiny.completions(12)
    flags = ["--teacher_model", teacher, "--lmbda", 0.5, "--max_completion_length", 6, "--do_predict"]
    assert commands.train("distill", *flags, "--eval_data", commands.jsonl(rows[:3]), rows=rows) == 0
    predicted = commands.lines(Path("out/generated_predictions.jsonl").read_text())
    assert [list(row) for row in predicted] == [["prompt", "predict", "loss"]] * 3

    settings = {"max_steps": 2, "learning_rate": 1e-2, "use_cpu": True, "lmbda": 0.5, "max_completion_length": 6}
    args = DistillationArguments("library", **settings)
    trainer = DistillationTrainer("base", args, train_dataset=rows, teacher_model=teacher)
    trainer.train()
    trainer.save_model()
    torch.testing.assert_close(commands.saved_weights("out"), commands.saved_weights("library"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "message"), [([], "Pass --teacher_model"), (["--teacher_model", "absent"], "There is no model absent")]
)
def test_it_needs_a_teacher(flags, message, capsys):
    assert commands.train("distill", *flags, rows=online.PROMPTS) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("lmbda", "example", "bad"),
    [
        (None, " a⟦ cat</s>⟧", []),
        (1, " a⟦⟧", ["row 2"]),
        (0, " a⟦ cat</s>⟧", ["row 1"]),
        (0.5, " a⟦ cat</s>⟧", ["row 1", "row 2"]),
    ],
)
def test_the_check_reads_what_lmbda_asks_for(lmbda, example, bad):
    rows = [{"prompt": " a", "completion": " cat"}, {"prompt": " the"}, {"text": " the dog"}]
    report = check_data("distill", online.base(), rows, lmbda=lmbda)
    assert (report.examples["row 0"], [error.partition(":")[0] for error in report.errors]) == (example, bad)
