import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from hf_rlhf_trainers.metrics.output_files import PREDICTIONS_NAME

from . import launching, tiny
from .commands import lines

EXAMPLES = launching.ROOT / "examples"
SCRIPTS = {  # The rows that each predicts, and a metric that it reports.
    "train_reward": (60, "accuracy"),
    "train_sft": (40, "rouge-l"),
    "train_ppo": (60, "reward"),
    "train_grpo": (60, "reward"),
    "train_dpo": (60, "accuracy"),
    "train_ilql": (60, "rouge-l"),
}


@pytest.fixture
def model():
    return tiny.saved(tiny.language_model(max_position_embeddings=512))


def flags(model):
    return ["--model", model, "--output_dir", "out", "--max_steps", "2", "--use_cpu"]


def assert_predicted_and_evaluated(script):
    rows, metric = SCRIPTS[script]
    assert len(Path("out/generated_predictions.jsonl").read_text(encoding="utf-8").splitlines()) == rows
    assert f"eval_{metric}" in json.loads(Path("out/eval_results.json").read_text())


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_training_script_runs(model, script, monkeypatch):
    monkeypatch.setattr(sys, "argv", [script, *flags(model)])
    runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name="__main__")
    assert_predicted_and_evaluated(script)
    assert Path("out/model.safetensors").is_file()


def test_the_tool_example_prints_a_curve(monkeypatch, capsys):
    model = tiny.saved(
        tiny.language_model(max_position_embeddings=512), text_tokenizer=tiny.tokenizer(chat_template=None)
    )
    sizes = ["--sft_steps", "1", "--held_out", "2", "--eval_steps", "2", "--per_device_train_batch_size", "8"]
    monkeypatch.setattr(sys, "argv", ["train_tool", *flags(model), *sizes, "--max_completion_length", "4"])
    runpy.run_path(str(EXAMPLES / "train_tool.py"), run_name="__main__")
    assert re.findall(r"Step +(\d): +0% solved", capsys.readouterr().out) == ["0", "2"]


@pytest.mark.launch
@pytest.mark.parametrize("script", ["train_reward", pytest.param("train_sft", marks=pytest.mark.exhaustive)])
def test_a_training_script_trains_an_adapter_under_accelerate(model, script):
    launching.run(*launching.ranks(), EXAMPLES / f"{script}.py", *flags(model), "--lora_rank", 2)
    assert_predicted_and_evaluated(script)
    assert Path("out/adapter_model.safetensors").is_file()


@pytest.mark.launch
def test_the_demo_prints_figures_before_and_after(model):
    output = launching.run(EXAMPLES / "demo.py", "--model", model)
    before, after = map(float, re.search(r"perplexity +([\d.]+) +([\d.]+)", output).groups())
    assert after < before
    assert [pair[0] == pair[1] for pair in re.findall(r"([+-][\d.]+) \(([+-][\d.]+)\)", output)] == [True, True]
    assert Path("out/demo/sft/generated_predictions.jsonl").is_file()


def run_commands(script, model):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [EXAMPLES / script, Path(model).absolute(), Path("out").absolute(), "--max_steps", "2"]
    environment = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, cwd=launching.ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    assert len(re.findall(r"Scored 60 rows\. The mean score is -?\d", run.stderr)) == 2


def assert_moved_a_little(*stages):
    before, after = (AutoModelForCausalLM.from_pretrained(f"out/{stage}") for stage in stages)
    assert 0 < tiny.relative_error(tiny.weights(after), tiny.weights(before)) < 0.1


@pytest.mark.launch
@pytest.mark.exhaustive
def test_the_pipeline_goes_from_fine_tuning_to_an_export_that_is_judged(model):
    run_commands("pipeline/run.sh", model)
    assert_moved_a_little("sft", "final")


@pytest.mark.launch
@pytest.mark.exhaustive
def test_the_loop_fine_tunes_on_the_best_samples_and_judges_both_models(model):
    run_commands("best_of_n.sh", model)
    assert_moved_a_little("before", "after")
    samples, best = (lines(Path("out", name).read_bytes()) for name in (f"samples/{PREDICTIONS_NAME}", "best.jsonl"))
    assert [len(row["responses"]) for row in samples] == [8] * 160
    assert all(kept["completion"] in row["responses"] for row, kept in zip(samples, best, strict=True))
