"""Run the GPU tests and then the benchmark, within ten minutes, and print their results as Markdown.

    make gpu-check
    make gpu-check FLAGS="--only 'hybrid dpo'"

It needs torch, transformers, peft, accelerate and Triton, and no download. It uses the first visible GPU, and the
benchmark's stock sides need one of 80 GB. The exit status is 1 if a part fails or if the sides' losses disagree; a
missed target is only reported.
"""

import argparse
import os
import random
import re
import sys
import time
from collections import Counter
from collections.abc import Iterable
from functools import partial
from importlib.util import find_spec
from itertools import product

import psutil
import torch
import transformers
import without_readers  # noqa: F401
from measuring import Run, device_name, largest_gap, measure_epochs, median_seconds
from parts import Outcome, run_parts
from synthetic import WORKS, Training

from tests import tiny
from tests.gpu_checks import Case
from tests.kernels import test_gpu
from tests.trainers import test_gpu_trainers

# Seconds since the command started. The benchmark also gets whatever the tests leave.
TESTS_END, BENCHMARK_END = 220, 570
SECONDS_FOR_A_TEST, SECONDS_FOR_A_SIDE = 180, 60

# Depths are those at which the padded sides fit without gradient checkpointing.
SHAPES = {
    # Llama 3.2 1B.
    "dense": {"model_type": "llama", "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192}
    | {"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True},
    # Qwen3.5's layers, of which three in four are recurrent, with the dense shape's width and vocabulary.
    "hybrid": {"model_type": "qwen3_5_text", "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 6144}
    | {"num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
    | {"tie_word_embeddings": True},
    # Qwen3-30B-A3B's widths, with 32 of its 128 experts.
    "experts": {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "moe_intermediate_size": 768}
    | {"num_hidden_layers": 8, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    | {"num_experts": 32, "num_experts_per_tok": 8, "norm_topk_prob": True},
}
TINY_SHAPES = {
    "dense": {"model_type": "llama", **tiny.CONFIGS["llama"]},
    "hybrid": {"model_type": "qwen3_5_text", **tiny.CONFIGS["qwen3_5_text"]},
    "experts": {"model_type": "qwen3_moe", **tiny.CONFIGS["qwen3"], "moe_intermediate_size": 16}
    | {"num_experts": 4, "num_experts_per_tok": 2},
}
BATCH_SIZES = {"sft": 8, "reward": 8, "dpo": 8, "grpo": 2}
STEPS, TIMED_EPOCHS = 5, 3
SAMPLE = [("dense", "sft"), ("experts", "reward"), ("hybrid", "dpo"), ("dense", "grpo")]

NOT_EXACT = {("hybrid", "padding-free"): "transformers' torch recurrence runs on into the next row"}
TARGETS = {("reward", "padded"): 2, ("dpo", "padded"): 2, ("grpo", "padded"): 4}
TARGETS |= {(work, "padding-free"): 1 for work in WORKS}
TOLERANCE = 0.05  # Relative, at every step. A score in bf16 has two or three digits.

Key = tuple[str, str, str]
"""A shape, a work and a side."""


def cases(one_of_each: bool) -> list[Case]:
    """The tests' cases. Whole runs come first, since they take longest."""
    tests = [
        each
        for module in (test_gpu_trainers, test_gpu)
        for name, each in vars(module).items()
        if name.startswith("test_")
    ]
    if one_of_each:
        return [random.Random(test.__name__).choice(test.cases) for test in tests]
    return [case for test in tests for case in test.cases]


def training(shape: str, work: str, side: str, is_tiny: bool) -> Training:
    """One side of the benchmark."""
    if not is_tiny:
        size = BATCH_SIZES[work]
        return Training(SHAPES[shape], WORKS[work], side, STEPS * size, size, 1 + TIMED_EPOCHS, bf16=True)
    config = TINY_SHAPES[shape] | {"vocab_size": tiny.VOCABULARY, "initializer_range": 0.1}
    short = WORKS[work]._replace(prompt_tokens=(20, 40), response_tokens=(6, 12))
    return Training(config, short, side, rows=4, batch_size=2, epochs=2, bf16=True)


def tests_table(outcomes: dict[str, Outcome]) -> str:
    """How each test's cases ended."""
    ends: dict[str, Counter[str]] = {}
    for name, outcome in outcomes.items():
        test = name.partition("[")[0].removeprefix("test_").replace("_", " ")
        end = f"skipped ({outcome.reason})" if outcome.status == "skipped" else outcome.status
        ends.setdefault(test, Counter())[end] += 1
    rows = ([test, ", ".join(f"{count} {end}" for end, count in each.items())] for test, each in ends.items())
    return _table(["Test", "Cases"], rows)


def gaps(ours: list[Run], peer: list[Run]) -> list[float]:
    """In the losses, and in the gradient norms, which alone depend on the model in GRPO."""
    return [largest_gap(ours[0], peer[0], name) for name in ("loss", "grad_norm")]


def judged(outcomes: dict[Key, Outcome]) -> dict[Key, Outcome]:
    """The same, except that a peer that did other work than we did is a failure."""
    outcomes = dict(outcomes)
    for (shape, work, side), peer in outcomes.items():
        ours = outcomes.get((shape, work, "ours"), Outcome("not run"))
        if side != "ours" and ours.value and peer.value:
            found = gaps(ours.value, peer.value)
            if not all(gap <= TOLERANCE for gap in found):
                reason = "losses by {:.0e}, gradient norms by {:.0e}".format(*found)
                outcomes[shape, work, side] = Outcome("disagrees", reason)
    return outcomes


def benchmark_table(outcomes: dict[Key, Outcome], is_rehearsal: bool) -> str:
    """A row for each of the `judged` sides."""

    def cells(shape: str, work: str, side: str) -> list[str]:
        if not (runs := (outcome := outcomes[shape, work, side]).value):
            return [
                f"{outcome.status}: {outcome.reason}" if outcome.status in ("skipped", "disagrees") else outcome.status
            ]
        steps = len(runs[0].logged("loss")) / (len(runs) + 1)
        median, *each = (1e3 * seconds / steps for seconds in (median_seconds(runs), *(run.seconds for run in runs)))
        own = [
            f"{median:.0f} ({min(each):.0f} to {max(each):.0f})",
            "" if is_rehearsal else f"{runs[0].peak_gigabytes:.1f}",
        ]
        if side == "ours" or not (ours := outcomes.get((shape, work, "ours"), Outcome("not run")).value):
            return own
        speed_up, target = median_seconds(runs) / median_seconds(ours), TARGETS.get((work, side))
        verdict = "" if is_rehearsal or not target else ", met" if speed_up >= target else ", missed"
        return [
            *own,
            f"{speed_up:.2f}x",
            f"{target}x{verdict}" if target else "",
            "{:.0e}, {:.0e}".format(*gaps(ours, runs)),
        ]

    columns = ["Shape", "Work", "Side", "Step, ms", "Peak GB", "Our speed-up", "Target", "Gaps in loss, gradient norm"]
    return _table(columns, ([*key, *cells(*key)] for key in outcomes))


def _table(columns: list[str], rows: Iterable[list[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *(row + [""] * (len(columns) - len(row)) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> int:
    """Run the parts and print the report."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", choices=["sample", "all"], help="try the command on the CPU, with tiny shapes")
    parser.add_argument("--only", type=re.compile, default="", help="a regular expression for the names of the parts")
    options, start = parser.parse_args(), psutil.Process().create_time()
    is_rehearsal, is_sample = options.rehearse is not None, options.rehearse == "sample"
    if not is_rehearsal and not torch.cuda.is_available():
        parser.error("torch finds no GPU. To try the command without one: make gpu-check FLAGS='--rehearse sample'")
    # With several GPUs `Trainer` would use DataParallel.
    os.environ["CUDA_VISIBLE_DEVICES"] = (
        "" if is_rehearsal else os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    )
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "TOKENIZERS_PARALLELISM": "false"}

    tests = {case.name: case for case in cases(is_sample) if options.only.search(case.name)}
    rows = SAMPLE if is_sample else list(product(SHAPES, WORKS))
    keys = [(*row, side) for row in rows for side in ("ours", "padded", "padding-free")]
    keys += [(*row, "TRL") for row in rows if find_spec("trl")]  # Last, so that it cannot use up the others' time.
    keys = [key for key in keys if options.only.search(" ".join(key))]
    if not tests and not keys:
        parser.error(
            "--only matches no part. Parts have names such as test_saving_memory_changes_no_loss, or 'dense sft ours'."
        )
    sides = {key: partial(measure_epochs, training(*key, is_rehearsal)) for key in keys if key[::2] not in NOT_EXACT}

    # A rehearsal takes one core, of a machine that may be slow and busy.
    processes, leeway = (1, 10) if is_rehearsal else (min(len(psutil.Process().cpu_affinity()), 12), 1)
    tested = run_parts(tests, processes, leeway * SECONDS_FOR_A_TEST, start + leeway * TESTS_END)
    timed = run_parts(sides, 1, leeway * SECONDS_FOR_A_SIDE, start + leeway * BENCHMARK_END)
    timed |= {key: Outcome("skipped", f"not exact, since {NOT_EXACT[key[::2]]}") for key in keys if key not in sides}
    timed = judged({key: timed[key] for key in sorted(keys, key=lambda key: rows.index(key[:2]))})

    machine = "REHEARSAL with tiny shapes on the CPU, whose times mean nothing" if is_rehearsal else device_name()
    outcomes = tested | {" ".join(key): outcome for key, outcome in timed.items()}
    failures = [f"- `{name}`: {each.status}: {each.reason}" for name, each in outcomes.items() if each.is_failure]
    sections = [
        "\n".join(failures),
        tested and tests_table(tested),
        f"{machine}; torch {torch.__version__}, transformers {transformers.__version__}, bf16.",
        timed and benchmark_table(timed, is_rehearsal),
        f"{len(failures)} of {len(outcomes)} parts failed, in {time.time() - start:.0f} s.",
    ]
    print(*filter(None, sections), sep="\n\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
