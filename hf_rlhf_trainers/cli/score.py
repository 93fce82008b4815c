"""`hf-rlhf score`."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any, BinaryIO

from ..metrics.output_files import json_line
from .usage import SOURCES, Parser, UsageError, read_sources, setting_up


def run(command: str, description: str, flags: Sequence[str]) -> int:
    """Print a line for each row as soon as it is scored, and a summary to standard error."""
    parser = Parser(f"hf-rlhf {command}", description=description, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add("--model", required=True, help="a reward model's folder or name, in our format or another library's")
    add(
        "--data",
        required=True,
        help="texts, conversations, pairs, ranked responses or a generated_predictions.jsonl",
        **SOURCES,
    )
    add_scorer_options(parser)
    options, output = vars(parser.parse_args(flags)), sys.stdout.buffer
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UsageError("Every process would print every score. Start it without a launcher.")
    with redirect_stdout(sys.stderr):  # Whatever a library prints is no JSON.
        totals = _score(output, **options)
    print(_summary(totals), file=sys.stderr)
    return 0


def add_scorer_options(parser: Parser) -> None:
    """Add the flags that say how data is read, and those of `RewardScorer.from_pretrained`."""
    add = parser.add_argument
    add("--columns", help="other names for columns, as in text=review")
    add("--data_encoding", help="the encoding of files that are not Unicode, such as cp1251")
    add("--max_length", type=int, help="longer rows lose their start (default: as in training)")
    add("--batch_size", type=int, help="the texts in one forward pass (default: 16)")
    add("--max_tokens_per_forward", type=int, help="a batch with more tokens runs in several passes")
    add("--device", help="such as cpu or cuda:1 (default: the GPU, if there is one)")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="default: what the model was trained in")
    add("--load_in_4bit", action="store_true", help="quantise the weights to NF4 (default: as in training)")
    add("--base_model", help="where an adapter's base is, if not where the adapter says")
    add("--revision", help="the model's branch, tag or commit on the Hub")
    add("--trust_remote_code", action="store_true", help="run the code in the model's repository")


def _score(
    out: BinaryIO,
    model: str,
    data: list[str],
    columns: str | None = None,
    data_encoding: str | None = None,
    **options: Any,
) -> Counter[str]:
    import torch
    from tqdm.auto import tqdm

    from ..data.columns import ColumnMapping
    from ..data.options import DataOptions
    from ..data.sources import open_source
    from ..models.options import Loading
    from ..models.scorer import RewardScorer, score_rows
    from .preflight import check_model

    with setting_up():
        try:
            torch.empty(0, device=options.get("device"))
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"--device {options['device']} cannot be used: {error}") from error
        if "base_model" not in options:  # Trainable parameters come without a config.
            check_model(Loading.parse(options).folder(model))
        data_options = DataOptions(ColumnMapping.parse(columns), data_encoding)
        source = open_source(read_sources(data), "data", data_options)
        for part in source.members:
            if part.weight != 1:
                raise ValueError("Scores line up with their rows, so --data takes no weight.")
            (part.columns or data_options.columns).check(part, part.name)
        scorer = RewardScorer.from_pretrained(model, **options)
    totals: Counter[str] = Counter()
    with tqdm(desc="Scoring", total=len(source.rows), unit=" rows", leave=False, disable=None) as bar:
        for rows in score_rows(scorer, source, data_options):
            lines = "".join(json_line(row, default=str) for row in rows)
            with bar.external_write_mode():
                out.write(lines.encode(errors="backslashreplace"))  # UTF-8, whatever the terminal's encoding.
                out.flush()
            bar.update(len(rows))
            totals["rows"] += len(rows)
            for row in rows:
                if "score" in row:
                    totals.update(texts=1, score=row["score"])
                elif "chosen" in row:
                    totals.update(pairs=1, wins=row["chosen"] > row["rejected"])
    return totals


def _summary(totals: Counter[str]) -> str:
    mean = f" The mean score is {totals['score'] / totals['texts']:.4f}." if totals["texts"] else ""
    wins = f" The chosen response wins {totals['wins'] / totals['pairs']:.1%} of the pairs." if totals["pairs"] else ""
    return f"Scored {totals['rows']:,} rows.{mean}{wins}"
