"""`hf-rlhf check`."""

import argparse
from collections.abc import Sequence

from .usage import SOURCES, Parser, read_sources, setting_up


def run(command: str, description: str, flags: Sequence[str]) -> int:
    """Print the report. The exit status is 1 if it has an error."""
    # An option that is left out takes `check_data`'s default.
    parser = Parser(f"hf-rlhf {command}", description=description, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add("--task", required=True, help="the command that will get the data: any that trains, predict or score")
    add("--model", required=True, help="a model's name or folder, for its tokenizer and config")
    add("--data", required=True, help="files, folders, patterns or Hub names, as for --train_data", **SOURCES)
    add("--eval_data", help="evaluation data, which is checked too and searched for the same prompts", **SOURCES)
    add("--eval_split", type=float, help="instead, the share or number of rows to hold out")
    add("--seed", type=int, help="the seed that picks held-out and sampled rows (default: 42)")
    add("--columns", help="other names for columns, as in prompt=question,completion=answer")
    add("--max_length", type=int, help="the most tokens in a row (default: the model's context)")
    add("--max_length_strategy", help="truncate (default), drop or raise")
    add("--max_completion_length", type=int, help="for sampling, the room that a prompt must leave (default: 64)")
    add("--lmbda", type=float, help="for distill, the share of rows that are sampled for (default: the bare prompts)")
    add("--attributes", nargs="+", help="for reward, the ratings to learn (default: the model's, or else the data's)")
    add("--weight_column", help="for reward, the column with each row's weight")
    add("--train_on", help="answers (default), last_answer or all")
    add("--chat_template_path", help="a .jinja file, or a tokenizer whose chat template to use")
    add("--data_encoding", help="the encoding of files that are not Unicode, such as cp1251")
    add("--batch_size", type=int, help="the batch size for the estimate of saved tokens (default: 8)")
    add("--show", type=int, help="how many rows to print with their trained tokens marked (default: 3)")
    options = parser.parse_args(flags)

    from ..checking.check import check_data
    from ..checkpoints.folder import SavedFolder
    from .preflight import check_model

    with setting_up():
        check_model(SavedFolder(options.model))
        report = check_data(
            **vars(options)
            | {name: read_sources(each) for name, each in vars(options).items() if name.endswith("data")}
        )
    print(report, flush=True)
    return 0 if report.ok else 1
