"""`make gpu-check`, rehearsed on the CPU. Nothing here depends on how long anything takes."""

import importlib
import math
import multiprocessing
import os
import subprocess
import sys
import time
import venv
from dataclasses import replace
from functools import partial
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

from . import launching, naive_flash, tiny

NEEDED = ["torch", "transformers", "peft", "accelerate"]
NOT_NEEDED = "pytest datasets evaluate trl deepspeed bitsandbytes chardet openpyxl pyarrow pandas matplotlib"
NOT_NEEDED += " rouge_score sacrebleu liger_kernel"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(launching.ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """An environment with links to the `NEEDED` distributions and to those that they require, and with nothing else."""
    venv.create(folder := tmp_path_factory.mktemp("bare"), symlinks=True)
    (site,), names, links = folder.glob("lib/*/site-packages"), list(NEEDED), {}
    for name in names:
        distribution = metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            links.setdefault(top, distribution.locate_file(top))
        required = map(Requirement, distribution.requires or ())
        names += {each.name for each in required if not each.marker or each.marker.evaluate({"extra": ""})} - {*names}
    for top, target in links.items():
        (site / top).symlink_to(target)
    return folder / "bin/python"


def run(*command, **environment):
    environment = os.environ | {"PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def gpu_check(python, flags, **environment):
    return run("make", "-s", "-C", launching.ROOT, "gpu-check", f"PYTHON={python}", f"FLAGS={flags}", **environment)


def sides_in(report):
    """The cells of the benchmark's rows, by shape, work and side."""
    rows = (
        line[2:-2].split(" | ") for line in report.splitlines() if line.startswith(("| dense", "| hybrid", "| experts"))
    )
    return {tuple(row[:3]): row[3:] for row in rows}


@pytest.mark.launch
@pytest.mark.parametrize(("extent", "rows"), [("sample", 4), pytest.param("all", 12, marks=pytest.mark.exhaustive)])
def test_the_rehearsal_passes_with_no_further_library(bare_python, extent, rows):
    finding = "import sys, importlib.util; print(*filter(importlib.util.find_spec, sys.argv[1:]))"
    assert run(bare_python, "-c", finding, *NOT_NEEDED.split()).stdout == "\n"
    done = gpu_check(bare_python, f"--rehearse {extent}")
    assert done.returncode == 0, done.stdout + done.stderr[-10000:]
    assert "REHEARSAL" in done.stdout and "| a resumed run equals an uninterrupted one |" in done.stdout
    sides = sides_in(done.stdout)
    assert len(sides) == 3 * rows
    assert [{key[place] for key in sides} for place in (0, 1)] == [
        {"dense", "hybrid", "experts"},
        {"sft", "reward", "dpo", "grpo"},
    ]
    for (shape, _, side), (step, _, speed_up, *_) in sides.items():
        is_inexact = (shape, side) == ("hybrid", "padding-free")
        assert ("not exact" in step, speed_up.endswith("x")) == (is_inexact, side != "ours" and not is_inexact)


@pytest.mark.launch
@pytest.mark.exhaustive
def test_the_command_goes_on_after_a_failure_and_exits_with_an_error(bare_python):
    done = gpu_check(bare_python, "--rehearse all --only 'dense sft'", HF_RLHF_ATTENTION="nonsense")
    assert done.returncode != 0
    assert "- `dense sft ours`: error: ValueError: HF_RLHF_ATTENTION" in done.stdout
    assert [cells[0][0].isdigit() for cells in sides_in(done.stdout).values()] == [False, True, True]


def test_without_a_gpu_the_command_says_so(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu.py"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        script("gpu").main()
    assert "finds no GPU" in capsys.readouterr().err


@pytest.mark.launch
def test_a_failing_part_does_not_stop_the_rest(script):
    ends = {
        "assert 1 == 2": "failed",
        "1 / 0": "error",
        "raise RuntimeError('CUDA out of memory')": "out of memory",
        "import os; os._exit(3)": "crashed",
        "import unittest; raise unittest.SkipTest('needs more')": "skipped",
        "pass": "passed",
    }
    outcomes = script("parts").run_parts({code: partial(exec, code) for code in ends}, 2, 600, math.inf)
    assert {code: outcome.status for code, outcome in outcomes.items()} == ends
    assert [outcome.is_failure for outcome in outcomes.values()] == [True] * 4 + [False] * 2
    assert outcomes["import os; os._exit(3)"].reason == "exit code 3"


@pytest.mark.launch
def test_a_process_serves_on_until_a_part_raises(script):
    parts = dict(enumerate([os.getpid, os.getpid, partial(int, "x"), os.getpid]))
    first, second, _, third = (each.value for each in script("parts").run_parts(parts, 1, 600, math.inf).values())
    assert first == second != third


@pytest.mark.launch
@pytest.mark.parametrize(("each", "in_all", "second"), [(0.2, 600, "out of time"), (600, 0.2, "not run")])
def test_a_part_that_hangs_is_stopped(script, monkeypatch, each, in_all, second):
    clock, before = iter([0, min(each, in_all)]), set(multiprocessing.active_children())
    monkeypatch.setattr(script("parts"), "time", SimpleNamespace(time=clock.__next__))
    outcomes = script("parts").run_parts(dict.fromkeys("ab", partial(time.sleep, 6000)), 1, each, in_all)
    assert [(outcome.status, outcome.is_failure) for outcome in outcomes.values()] == [
        ("out of time", True),
        (second, True),
    ]
    assert set(multiprocessing.active_children()) == before


@pytest.mark.parametrize(
    ("seconds", "loss", "norm", "cells"),
    [
        (8, 1.0, 1.01, ["8000 (8000 to 8000)", "7.0", "4.00x", "4x, met", "0e+00, 1e-02"]),
        (6, 1.0, 1.0, ["6000 (6000 to 6000)", "7.0", "3.00x", "4x, missed", "0e+00, 0e+00"]),
        (8, 1.25, 1.0, ["disagrees: losses by 2e-01, gradient norms by 0e+00", "", "", "", ""]),
        (8, 1.0, math.nan, ["disagrees: losses by 0e+00, gradient norms by nan", "", "", "", ""]),
    ],
)
def test_a_speed_up_is_shown_beside_its_target_and_only_for_the_same_work(script, seconds, loss, norm, cells):
    def passed(seconds, loss, norm):  # One step of warm-up, and one that is timed.
        run = script("measuring").Run(seconds, 7, 1, [{"loss": loss, "grad_norm": norm}] * 2)
        return script("parts").Outcome("passed", value=[run])

    gpu, key = script("gpu"), ("dense", "grpo", "padded")
    outcomes = gpu.judged({("dense", "grpo", "ours"): passed(2, 1.0, 1.0), key: passed(seconds, loss, norm)})
    assert sides_in(gpu.benchmark_table(outcomes, is_rehearsal=False))[key] == cells
    assert outcomes[key].is_failure == cells[0].startswith("disagrees")


def largest_gap(script, shape, work, side):
    """In fp32, where the sides must agree far more closely than the command asks."""
    gpu, measure = script("gpu"), script("measuring").measure_epochs
    sides = (replace(gpu.training(shape, work, each, is_tiny=True), bf16=False) for each in ("ours", side))
    return torch.tensor(gpu.gaps(*map(measure, sides))).max()


@pytest.mark.parametrize("work", ["sft", "reward", "dpo", "grpo"])
@pytest.mark.parametrize("side", ["padded", "padding-free", pytest.param("TRL", marks=pytest.mark.exhaustive)])
def test_the_sides_do_the_same_work(script, work, side):
    assert largest_gap(script, "experts", work, side) < 1e-4


def test_a_hybrid_without_padding_would_do_other_work(script):
    assert largest_gap(script, "hybrid", "sft", "padded") < 1e-4
    try:
        gap = largest_gap(script, "hybrid", "sft", "padding-free")
    except ValueError as refusal:  # By later versions of transformers.
        gap = math.inf if "packed sequences" in str(refusal) else math.nan
    assert gap > 1e-3


def test_the_padding_free_sides_flash_attention_equals_a_mask(script, monkeypatch):
    stock, calls = script("stock"), naive_flash.pretend_flash(monkeypatch)
    batch = stock.Collator(tiny.tokenizer(), padding_free=True)([tiny.tokenized(3)])
    models = (tiny.language_model(attn_implementation=name) for name in (stock.FLASH_ATTENTION, "sdpa"))
    found, expected = ({"": model.bfloat16()(**batch, use_cache=False).logits} for model in models)
    assert len(calls) == 2 and tiny.relative_error(found, expected) < 0.02
