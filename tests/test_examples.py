import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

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


@pytest.mark.launch
def test_the_pipeline_goes_from_fine_tuning_to_an_export_that_is_judged(model):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [EXAMPLES / "pipeline/run.sh", Path(model).absolute(), Path("out").absolute(), "--max_steps", "2"]
    environment = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, cwd=launching.ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    assert len(re.findall(r"Scored 60 rows\. The mean score is -?\d", run.stderr)) == 2
    before, after = (AutoModelForCausalLM.from_pretrained(f"out/{stage}") for stage in ("sft", "final"))
    assert 0 < tiny.relative_error(tiny.weights(after), tiny.weights(before)) < 0.1
