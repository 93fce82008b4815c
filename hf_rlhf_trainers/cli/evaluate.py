"""`hf-rlhf evaluate`."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from ..data.errors import printable
from .score import add_scorer_options, check_scorer, open_rows
from .usage import SOURCES, Parser, UsageError, setting_up


def run(command: str, description: str, flags: Sequence[str]) -> int:
    """Print the summary tables, and write the full report if `--output_dir` is given."""
    parser = Parser(f"hf-rlhf {command}", description=description, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add("--model", required=True, help="The reward model's name or folder. Give several to compare them.", **SOURCES)
    add(
        "--data",
        required=True,
        help="The rows to evaluate on: preference pairs, ranked responses, RewardBench 2 rows, or the output folder "
        "of predict.",
        **SOURCES,
    )
    add("--group_by", default=None, help="Also report the accuracy for each value of this column, such as a topic.")
    add(
        "--output_dir",
        default=None,
        help="A folder for the full report: report.md, results.json and mistakes.jsonl. Without it, only the summary "
        "tables are printed.",
    )
    add_scorer_options(parser)
    options = vars(parser.parse_args(flags))
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UsageError("hf-rlhf evaluate runs in one process. Start it without accelerate launch or torchrun.")

    from ..evaluation.evaluate import check_writable, evaluate_rewards

    models, data, group_by, output_dir = map(options.pop, ("model", "data", "group_by", "output_dir"))
    reading = {name: options.pop(name, None) for name in ("columns", "data_encoding")}
    with redirect_stdout(sys.stderr), setting_up():
        check_writable(output_dir)
        for model in models:
            check_scorer(model, **options)
        report = evaluate_rewards(models, open_rows(data, **reading)[0], group_by=group_by, **reading, **options)
    try:
        print(report, flush=True)
    finally:  # Save the report even if standard output is a closed pipe.
        if output_dir is not None:
            report.save(output_dir)
            print(printable(f"The report is in {Path(output_dir, 'report.md')}."), file=sys.stderr)
    return 0
