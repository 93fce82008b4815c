"""The flags and the help of a command whose options are the fields of dataclasses."""

import argparse
import re
import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING, fields
from functools import partial
from typing import Any

from transformers import Seq2SeqTrainingArguments

from ..trainers.arguments import BaseArguments
from .options import Option
from .usage import Parser

_ADAPTER = re.compile(r"lora_.*|target_.*|modules_to_save|use_.*ora|peft_config")
_RESUMING = re.compile(r"resume_from_checkpoint|overwrite_output_dir|early_stopping_.*")
_COMMON = (
    *("learning_rate", "num_train_epochs", "max_steps", "per_device_train_batch_size", "gradient_accumulation_steps"),
    *("per_device_eval_batch_size", "lr_scheduler_type", "warmup_steps", "bf16"),
    *("eval_strategy", "eval_steps", "save_strategy", "save_steps", "save_total_limit", "logging_steps", "report_to"),
    *("activation_checkpointing", "seed", "use_cpu"),
)


def flags_parser(command: str, description: str, options: Mapping[str, Option], own: Sequence[str]) -> Parser:
    """A parser whose result has only the flags that were given. `own` names the options that are no trainer's."""
    groups = _groups(command, options, own)
    stock = {each.name for each in fields(Seq2SeqTrainingArguments)}
    rare = sorted(stock & options.keys() - {name for names in groups.values() for name in names})
    required = " ".join(f"--{name} {name.upper()}" for name in own if options[name].default is MISSING)
    parser = Parser(
        f"hf-rlhf {command}",
        usage=f"%(prog)s [CONFIG.yaml] {required} [options]",
        description=f"{description} The YAML file takes the same options as the flags, which override it.",
        argument_default=argparse.SUPPRESS,
        formatter_class=partial(_Formatter, left_out=rare),
    )
    parser.add_argument("file", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("--config", help="The YAML file, if it is not the first argument.")
    for title, names in groups.items():
        _add_flags(parser.add_argument_group(title), [options[name] for name in names])
    if rare:
        group = parser.add_argument_group("other options of transformers", ", ".join(rare))
        group.add_argument("--help_all", action=_FullHelp, nargs=0, dest="help", help="Describe these options too.")
        _add_flags(group, [options[name] for name in rare])
    return parser


def _groups(command: str, options: Collection[str], own: Sequence[str]) -> dict[str, list[str]]:
    """The options that `--help` describes, under their headings."""
    stock, shared = ({each.name for each in fields(owner)} for owner in (Seq2SeqTrainingArguments, BaseArguments))
    ours = [name for name in options if name in own or name not in stock]
    adapter, resuming = (list(filter(pattern.fullmatch, own)) for pattern in (_ADAPTER, _RESUMING))
    vllm = [name for name in ours if "vllm" in name]
    ours = [name for name in ours if name not in {*adapter, *resuming, *vllm}]
    return {
        "model, data and output": [name for name in ours if name in own],
        "adapter": adapter,
        "resuming and stopping": resuming,
        f"options of {command}": [name for name in ours if name not in {*own, *shared}],
        "sampling with vLLM": vllm,
        "options of every trainer": [name for name in ours if name in shared and name not in own],
        "common options of transformers": [name for name in _COMMON if name in options and name not in own],
    }


def _add_flags(group: argparse._ArgumentGroup, options: Sequence[Option]) -> None:
    for option in options:
        name, text = option.field.name, option.field.metadata.get("help", "").replace("%%", "%")
        text += f" One of {', '.join(option.choices)}." if option.choices else ""
        if name == "logging_steps":
            text += " (default: 10, or 500 if evaluation takes its interval from it)"
        elif option.default is not False and option.default not in (MISSING, None, "", []):
            text += f" (default: {option.default})"
        nargs, const = ("?", "true") if option.is_switch else ("+" if option.takes(list) else None, None)
        action = "extend" if nargs == "+" and name.endswith(("data", "reward_funcs")) else "store"
        flags = (f"--{each}" for each in option.names)
        group.add_argument(*flags, action=action, help=text.replace("%", "%%"), nargs=nargs, const=const)
        if option.default is True:
            group.add_argument(f"--no_{name}", dest=name, action="store_const", const="false", help=argparse.SUPPRESS)


class _FullHelp(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        parser.formatter_class = _Formatter
        parser.print_help()
        parser.exit()


class _Formatter(argparse.HelpFormatter):
    """Shows a flag without repeating its name for its value, and no description for those that are `left_out`."""

    def __init__(self, prog: str, left_out: Collection[str] = ()) -> None:
        super().__init__(prog, max_help_position=30)
        self._left_out = left_out

    def add_argument(self, action: argparse.Action) -> None:
        if action.dest not in self._left_out:
            super().add_argument(action)

    def _format_action_invocation(self, action: argparse.Action) -> str:
        return action.option_strings[-1 if action.dest == "help" else 0] if action.option_strings else action.dest

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(" ".join(text.split()), width, break_on_hyphens=False)
