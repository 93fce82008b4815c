import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from . import launching, tiny

EXAMPLES = launching.ROOT / "examples"


@pytest.fixture
def model():
    return tiny.saved(tiny.language_model(max_position_embeddings=512))


@pytest.mark.launch
@pytest.mark.parametrize(("script", "rows", "metric"), [("train_reward", 60, "accuracy"), ("train_sft", 40, "rouge-l")])
@pytest.mark.parametrize("launcher", ["python", "accelerate"])
def test_a_training_script_runs(model, script, rows, metric, launcher):
    start, adapter = (launching.ranks(), ["--lora_rank", 2]) if launcher == "accelerate" else ([], [])
    flags = ["--model", model, "--output_dir", "out", "--max_steps", 2, "--use_cpu", *adapter]
    launching.run(*start, EXAMPLES / f"{script}.py", *flags)

    assert len(Path("out/generated_predictions.jsonl").read_text(encoding="utf-8").splitlines()) == rows
    assert f"eval_{metric}" in json.loads(Path("out/eval_results.json").read_text())
    assert Path("out", "adapter_model.safetensors" if adapter else "model.safetensors").is_file()


@pytest.mark.parametrize(
    ("script", "metric"),
    [("train_ppo", "reward"), ("train_grpo", "reward"), ("train_dpo", "accuracy"), ("train_ilql", "rouge-l")],
)
def test_another_methods_script_runs(model, script, metric, monkeypatch):
    monkeypatch.setattr(sys, "argv", [script, "--model", model, "--output_dir", "out", "--max_steps", "2", "--use_cpu"])
    runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name="__main__")
    assert len(Path("out/generated_predictions.jsonl").read_text(encoding="utf-8").splitlines()) == 60
    assert f"eval_{metric}" in json.loads(Path("out/eval_results.json").read_text())


@pytest.mark.launch
def test_the_demo_prints_figures_before_and_after(model):
    output = launching.run(EXAMPLES / "demo.py", "--model", model)
    before, after = map(float, re.search(r"perplexity +([\d.]+) +([\d.]+)", output).groups())
    assert after < before
    assert [pair[0] == pair[1] for pair in re.findall(r"([+-][\d.]+) \(([+-][\d.]+)\)", output)] == [True, True]
    assert Path("out/demo/sft/generated_predictions.jsonl").is_file()
