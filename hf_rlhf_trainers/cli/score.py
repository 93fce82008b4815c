"""`hf-rlhf score`."""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from ..data.errors import DataError, printable
from .usage import SOURCES, Parser, UsageError, read_sources, setting_up

if TYPE_CHECKING:
    from ..data.options import DataOptions
    from ..data.rows import RowSource

_STANDARD_INPUT = ("-", "/dev/stdin")
_SPEED_OPTIONS = ("batch_size", "max_tokens_per_forward", "device", "trust_remote_code")  # These may change on resume.


def run(command: str, description: str, flags: Sequence[str]) -> int:
    """Write a line for each row as soon as it is scored, and a summary to standard error."""
    parser = Parser(f"hf-rlhf {command}", description=description, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add("--model", required=True, help="The reward model's name or folder, saved by us or by another library.")
    add(
        "--data",
        help="The rows to score: texts, conversations, preference pairs, ranked responses, or the output folder of "
        "predict. Without it, or with -, JSON Lines are read from standard input.",
        **SOURCES,
    )
    add(
        "--keep",
        choices=("best", "pair", "all"),
        help="Write training rows instead of scores. best keeps each prompt's best response, for sft. pair keeps the "
        "best and the worst, for dpo. all keeps every response with its score.",
    )
    add(
        "--keep_columns",
        nargs="*",
        metavar="NAME",
        help="Copy these columns from the input to the output. Give no names to copy all of them.",
    )
    add(
        "--output",
        "--output_file",
        type=Path,
        help="Write to this file instead of standard output. If the job is killed, the same command resumes it.",
    )
    add_scorer_options(parser)
    options = vars(parser.parse_args(flags))
    if "data" not in options and sys.stdin.isatty():
        raise UsageError("Give --data, or pipe JSON Lines into the command.")
    data, output = options.pop("data", ["-"]), options.pop("output", sys.stdout.buffer)
    if _is_launched() and (not isinstance(output, Path) or data[0] in _STANDARD_INPUT):
        raise UsageError("Several processes cannot share standard input or output. Give --data and --output as files.")
    with redirect_stdout(sys.stderr):  # Standard output must hold nothing but JSON Lines.
        _score(output, data, **options)
    return 0


def add_scorer_options(parser: Parser) -> None:
    """Add the flags that say how data is read, and those of `RewardScorer.from_pretrained`."""
    add = parser.add_argument
    add("--columns", help="Map the standard column names to those in your data, as in text=review.")
    add("--data_encoding", help="The encoding of data files that are not Unicode, such as cp1251.")
    add(
        "--max_length",
        type=int,
        help="Longer rows are truncated from the start. The default is the max_length that the model was trained with.",
    )
    add("--batch_size", type=int, help="How many texts are scored in one batch. The default is 16.")
    add(
        "--max_tokens_per_forward",
        type=int,
        help="Split a batch into forward passes of at most this many tokens, to save memory.",
    )
    add(
        "--attribute_weights",
        help="For a model that predicts several ratings, the weight of each in the score, as in "
        "helpfulness=1,verbosity=-0.2. The default is the weights that were saved with the model.",
    )
    add(
        "--no_normalize_reward",
        dest="normalize_reward",
        action="store_false",
        help="Give raw scores, even if the model was trained with normalize_reward.",
    )
    add("--device", help="Where the model runs, such as cpu or cuda:1. The default is the GPU, if there is one.")
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="The dtype in which the weights are loaded. The default is the dtype that the model was trained in.",
    )
    add(
        "--load_in_4bit",
        action="store_true",
        help="Quantise the weights to 4 bits (NF4). An adapter that was trained with QLoRA gets a 4-bit base anyway.",
    )
    add("--base_model", help="The base model to load the adapter on. The default is the one that the adapter names.")
    add("--revision", help="The model's branch, tag or commit on the Hub.")
    add("--trust_remote_code", action="store_true", help="Allow the code in the model's repository to run.")


def open_rows(
    data: list[str], columns: str | None = None, data_encoding: str | None = None
) -> "tuple[RowSource, DataOptions]":
    """The rows that `--data` names, and how to read them. `-` is standard input."""
    from ..data.columns import ColumnMapping
    from ..data.options import DataOptions
    from ..data.sources import open_source
    from ..metrics.output_files import PREDICTIONS_NAME
    from .jobs import check_finished

    options = DataOptions(ColumnMapping.parse(columns), data_encoding)
    if len(data) == 1 and data[0] in _STANDARD_INPUT:
        with tempfile.TemporaryDirectory() as folder:  # Rows are read more than once, from the cache.
            with (path := Path(folder, "stdin.jsonl")).open("wb") as file:
                shutil.copyfileobj(sys.stdin.buffer, file)
            try:
                source = replace(open_source(path, "data", options), name="Standard input")
            except DataError as error:
                raise DataError(str(error).replace(str(path), "Standard input")) from None
    else:
        # From the output folder of `predict`, read only the predictions and not the files of metrics.
        names = [name if os.path.isfile(name := f"{each}/{PREDICTIONS_NAME}") else each for each in data]  # noqa: PTH113
        for name in names:  # Before it is opened, since it may be empty.
            check_finished(name)
        source = open_source(read_sources(names), "data", options)
        for name in {part.name for part in source.members if part.is_file}.difference(names):  # Matched by a pattern.
            check_finished(name)
    for part in source.members:
        if part.weight != 1:
            raise ValueError("Each row is scored exactly once, so a source in --data cannot have a weight.")
        (part.columns or options.columns).check(part, part.name)
    return source, options


def check_scorer(model: str, **options: Any) -> None:
    """Check the device and the model's files without loading any weights."""
    import torch

    from ..models.options import Loading
    from .preflight import check_model

    try:
        torch.empty(0, device=options.get("device"))
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {options['device']} cannot be used: {error}") from error
    if "base_model" not in options:  # Trainable parameters come without a config.
        check_model(Loading.parse(options).folder(model))


def _score(
    output: Path | BinaryIO,
    data: list[str],
    model: str,
    keep: str | None = None,
    keep_columns: list[str] | None = None,
    columns: str | None = None,
    data_encoding: str | None = None,
    **options: Any,
) -> None:
    import torch
    from accelerate import PartialState

    from ..models.scorer import RewardScorer
    from .jobs import Job, model_stamp
    from .score_lines import ScoreLines, summary

    is_main = True
    with setting_up():
        check_scorer(model, **options)
        if _is_launched():
            state = PartialState(cpu=options.get("device") == "cpu" or not torch.accelerator.is_available())
            options["device"], is_main = state.device, state.is_main_process
        source, data_options = open_rows(data, columns, data_encoding)
        lines = ScoreLines(source, data_options, keep, keep_columns)
        settings = {name: value for name, value in options.items() if name not in _SPEED_OPTIONS}
        settings |= {"model": model_stamp(model), "keep": keep, "keep_columns": keep_columns}
        job = Job(output, source, settings | {"columns": [columns, *(part.columns for part in source.members)]})
        scorer = RewardScorer.from_pretrained(model, **options)
    if job.done and is_main:
        print(printable(f"{output} already has {job.done:,} of the {job.total:,} rows."))
    notes = lines.write(job, scorer, quiet=not is_main)
    if is_main:
        print(summary(notes, keep))
    if _is_launched():
        state.destroy_process_group()


def _is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1
