"""Measure every row of docs/benchmarks.md in one run, and write the figures as JSON for `publish.py`.

    python benchmarks/suite.py data/

The folder holds the files that `CASES` names. The exit status is 1 if the two sides of any row disagree.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from compare import IN_ORDER, compare, sample
from measuring import device_name, median_seconds, peak_gigabytes
from publish import RESULTS, Result
from shapes import SHAPES, save_shape
from sides import Work


class Case(NamedTuple):
    """A row's name, and its `--work` for `compare.py`. The model is one to load, or one of the `SHAPES`."""

    name: str
    task: str
    file: str
    rows: int
    batch_size: int
    model: str = "EleutherAI/pythia-70m"


LONG_PROMPTS, SUMMARIES = "long-prompt/pairs.jsonl", "summaries/train.jsonl"
CASES = [
    Case("Reward model, dialogue", "reward", "dialogue/train.jsonl.gz", 32, 8),
    Case("Reward model, 4 ranked answers", "reward", "long-prompt/ranked.jsonl", 3, 3),
    Case("Reward model, Qwen3.5 shape", "reward", LONG_PROMPTS, 8, 4, "qwen3.5"),
    Case("Reward model, gpt-oss shape", "reward", LONG_PROMPTS, 8, 4, "gpt-oss"),
    Case("Reward model, Gemma 4 shape", "reward", LONG_PROMPTS, 8, 4, "gemma4"),
    Case("DPO", "dpo", LONG_PROMPTS, 8, 4),
    Case("KTO", "kto", LONG_PROMPTS, 8, 4),  # Two steps, since the first has a loss of 0.5 on any side.
    Case("GRPO", "grpo", LONG_PROMPTS, 2, 8),
    Case("Distillation", "distill", LONG_PROMPTS, 16, 8),
    Case("SFT", "sft", SUMMARIES, 32, 8),
    Case("SFT, SmolLM2-135M", "sft", SUMMARIES, 8, 4, "HuggingFaceTB/SmolLM2-135M"),
    Case("SFT, nothing to skip", "equal", SUMMARIES, 24, 8),
    Case("Scoring", "score", "dialogue/eval.jsonl.gz", 48, 16),
    Case("Predictions", "predict", "summaries/eval.jsonl", 64, 16),
]


def run(case: Case, work: Work, repeats: int) -> Result:
    """Both sides on the same batches, and the peer on single rows where that saves it time."""
    further = ["row-by-row"] if case.task != "predict" else []
    peers = ["TRL"] if case.task in ("dpo", "kto", "grpo", "distill") else None
    with tempfile.TemporaryDirectory() as folder:
        if case.model in SHAPES:
            save_shape(case.model, folder)
            work = replace(work, model=folder)
        found = compare(case.task, work, repeats, further, peers)
    single_rows = found.further.get("row-by-row")
    return Result(
        case.name,
        found.peer_name,
        *(round(median_seconds(side), 2) for side in (found.ours, found.peer)),
        round(median_seconds(single_rows), 2) if single_rows else None,
        *(round(peak_gigabytes(side), 2) for side in (found.ours, found.peer)),
        found.agrees,
        found.agreement,
    )


def main() -> int:
    """Write the file after each row, so that a failure loses only its own."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, default=RESULTS)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    works = [  # All of them first, so that a missing file costs no time.
        Work(case.model, sample(str(options.data / case.file), case.rows, case.task not in IN_ORDER), case.batch_size)
        for case in CASES
    ]
    versions = {name: version(name) for name in ("torch", "transformers", "trl")}
    setting, results = {"device": device_name(), "repeats": options.repeats, "versions": versions}, []
    for case, work in zip(CASES, works, strict=True):
        results.append(run(case, work, options.repeats))
        options.output.write_text(json.dumps({**setting, "results": list(map(asdict, results))}, indent=2) + "\n")
    return 0 if all(result.agrees for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
