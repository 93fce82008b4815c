"""Watching a run: its curves and TensorBoard."""

import json
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hf_rlhf_trainers.cli import plots

from ..commands import saved_weights, train


def test_curves_are_drawn_again_at_each_checkpoint(monkeypatch):
    drawn, curves = [], plots.curves

    def recording(logs):
        figure, file = (
            curves([{"step": each["step"], "loss": each["loss"]} for each in logs[:2]]),
            Path("out/curves.png"),
        )
        drawn.append((logs[-1]["step"], file.read_bytes() if file.exists() else None))
        return figure

    monkeypatch.setattr(plots, "curves", recording)
    assert train("sft", "--save_steps", 1, "--logging_steps", 1) == 0
    steps, (before, after_one, after_two) = zip(*drawn, strict=True)
    assert steps == (1, 2, 2)
    assert before is None
    assert after_one != after_two
    assert all(picture.startswith(b"\x89PNG") for picture in (after_one, after_two))


def test_a_picture_that_fails_half_way_spoils_neither_the_earlier_one_nor_the_run(monkeypatch, notices):
    def failing(figure, file, **_):
        Path(file).write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(Figure, "savefig", failing)
    Path("out").mkdir()
    Path("out/curves.png").write_text("earlier")
    assert train("sft", "--max_steps", 3, "--save_steps", 1, "--logging_steps", 1) == 0
    assert {file.name: file.read_text() for file in Path("out").glob("*.png")} == {"curves.png": "earlier"}
    assert ["No space left" in notice for notice in notices()] == [True, True]  # In training, and at its end.
    assert saved_weights("out")
    assert "curves.png" not in Path("out/README.md").read_text()


@pytest.mark.usefixtures("_no_plots")
@pytest.mark.parametrize(
    "command",
    ["sft", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("dpo", "kto", "grpo", "ppo", "ilql"))],
)
def test_tensorboard_has_every_logged_value_at_its_step(command):
    assert train(command, "--report_to", "tensorboard", "--logging_steps", 1, "--eval_data", f"{command}.jsonl") == 0
    events = EventAccumulator(str(next(Path("out/runs").iterdir()))).Reload()
    found = {(tag, each.step): each.value for tag in events.Tags()["scalars"] for each in events.Scalars(tag)}
    logs = json.loads(Path("out/trainer_state.json").read_text())["log_history"]
    logged = {(f"train/{name}", row["step"]): row[name] for row in logs for name in row.keys() - {"step"}}
    assert {("train/loss", 1), ("train/loss", 2)} < logged.keys()
    assert {key: found[key] for key in logged} == pytest.approx(logged)
    assert found["eval/loss", 2] == pytest.approx(json.loads(Path("out/eval_results.json").read_text())["eval_loss"])
