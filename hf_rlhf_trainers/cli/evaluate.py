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
    """Print the short tables, and write the report if there is a folder for it."""
    parser = Parser(f"hf-rlhf {command}", description=description, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add("--model", required=True, help="a reward model's folder or name, or several to compare", **SOURCES)
    add("--data", required=True, help="pairs, rankings, best-of-four rows or what predict wrote", **SOURCES)
    add("--group_by", default=None, help="a column, for each of whose values accuracy is also given")
    add("--output_dir", default=None, help="where to write results.json, mistakes.jsonl and report.md")
    add_scorer_options(parser)
    options = vars(parser.parse_args(flags))
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UsageError("Every process would write the same report. Start it without a launcher.")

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
    finally:  # A closed pipe must not cost the files.
        if output_dir is not None:
            report.save(output_dir)
            print(printable(f"The report is in {Path(output_dir, 'report.md')}."), file=sys.stderr)
    return 0
