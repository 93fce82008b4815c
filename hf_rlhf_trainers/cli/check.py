"""`hf-rlhf check`."""

import argparse
from collections.abc import Sequence

from .usage import SOURCES, Parser, read_sources, setting_up


def run(command: str, description: str, flags: Sequence[str]) -> int:
    """Print the report. The exit status is 1 if it has an error."""
    # An option that is left out takes `check_data`'s default.
    parser = Parser(f"hf-rlhf {command}", description=description, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add("--task", required=True, help="The command that will get the data: a training command, predict or score.")
    add("--model", required=True, help="The model's name or folder. Only its tokenizer and config are read.")
    add("--data", required=True, help="Files, folders, glob patterns or Hub datasets, as for --train_data.", **SOURCES)
    add("--eval_data", help="Evaluation data. It is checked too, and searched for the prompts of --data.", **SOURCES)
    add("--eval_split", type=float, help="Hold out this share or number of rows, and check them as evaluation data.")
    add("--seed", type=int, help="The seed that picks held-out and sampled rows. The default is 42.")
    add("--columns", help="Your names for the columns, as in prompt=question,completion=answer.")
    add("--max_length", type=int, help="The maximum number of tokens in a row. The default is the model's context.")
    add("--max_length_strategy", help="What happens to a longer row: truncate (the default), drop or raise.")
    add(
        "--max_completion_length",
        type=int,
        help="For grpo, ppo and distill, the tokens of max_length that are kept for the answer. The default is 64.",
    )
    add(
        "--lmbda",
        type=float,
        help="For distill, the share of rows whose answer the student samples. By default, those without an answer.",
    )
    add("--attributes", nargs="+", help="For reward, the ratings to learn. By default the model's, or else the data's.")
    add("--weight_column", help="For reward, the column that holds each row's weight.")
    add("--train_on", help="The tokens that fine-tuning learns: answers (the default), last_answer or all.")
    add("--chat_template_path", help="Use the chat template in this .jinja file, or that of this tokenizer.")
    add("--data_encoding", help="The encoding of files that are not Unicode, such as cp1251.")
    add("--batch_size", type=int, help="The batch size for the estimate of saved tokens. The default is 8.")
    add("--show", type=int, help="How many rows to print, with their trained tokens marked. The default is 3.")
    add("--no_strategy", action="store_true", help="Check only the data, and skip the test of the model's strategy.")
    options = vars(parser.parse_args(flags))
    tests_model = not options.pop("no_strategy", False)

    from ..checking.check import check_data
    from ..checking.strategy import strategy_report
    from ..checkpoints.folder import SavedFolder
    from .preflight import check_model

    with setting_up():
        check_model(SavedFolder(options["model"]))
        options |= {name: read_sources(values) for name, values in options.items() if name.endswith("data")}
        report = check_data(**options)
    print(report, flush=True)
    if tests_model:
        print(f"\n{strategy_report(options['task'], options['model'])}", flush=True)
    return 0 if report.ok else 1
