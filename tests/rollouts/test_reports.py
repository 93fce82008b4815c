"""What people see of a run's episodes."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi
from huggingface_hub.utils import filter_repo_objects

from hf_rlhf_trainers.cli.plots import curves

from .. import agents, online


def test_a_table_shows_each_rollout_once_and_gives_a_terminal_no_command(capsys):
    engine = agents.Scripted([agents.call("add", a=1, b=2), "\x1b[2J[bold]three"], ["none"])
    settings = {"log_completions": True, "num_completions_to_print": 1, "num_iterations": 2, "max_steps": 4}
    agents.trainer(options={"rollout_engine": engine}, **settings).train()
    output = capsys.readouterr().out
    assert [line for line in output.splitlines() if line.startswith("Completions")] == [
        "Completions at step 0",
        "Completions at step 2",
    ]
    assert all(
        each in output
        for each in (
            "user: the cat",
            "add({'a': 1, 'b': 2})",
            "tool: 3",
            "\\x1b[2J[bold]three",
            "lengths: ",
            "advantage: 0.707",
        )
    )
    assert "\x1b" not in output and "assistant: none" not in output


def test_the_summary_and_the_curves_lead_with_the_rewards():
    trainer = online.grpo(None, {"reward_funcs": [online.letters, agents.lengths]})
    metrics = trainer.train().metrics
    names = ["reward", "rewards/letters", "rewards/lengths"]
    assert list(metrics.items())[:3] == [
        (f"final_{name}", pytest.approx(trainer.state.log_history[-2][name])) for name in names
    ]
    assert [axes.get_title() for axes in curves(trainer.state.log_history).axes[:4]] == [*sorted(names), "loss"]


@pytest.mark.parametrize("settings", [{}, {"push_to_hub": True, "save_strategy": "steps", "save_steps": 1}], ids=str)
def test_the_completions_are_not_uploaded(settings, monkeypatch):
    uploads = []

    def upload_folder(_api, folder_path, ignore_patterns, **_):
        names = [file.name for file in Path(folder_path).iterdir()]
        uploads.append(list(filter_repo_objects(names, ignore_patterns=ignore_patterns)))
        return SimpleNamespace(done=lambda: True, result=lambda: None)

    monkeypatch.setattr(HfApi, "create_repo", lambda _api, name, **_: SimpleNamespace(repo_id=name))
    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    (trainer := online.grpo(max_steps=2, **settings)).train()
    trainer.push_to_hub()
    assert len(uploads) == (3 if settings else 1)
    assert all("model.safetensors" in names and not any("completions" in name for name in names) for names in uploads)
    assert [json.loads(line)["step"] for line in Path("out/completions.jsonl").read_text().splitlines()] == [0, 0, 1, 1]
