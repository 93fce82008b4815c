"""The `hf-rlhf` command. Nothing heavy is imported until a command runs."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ..data.errors import DataError, printable
from .usage import UsageError

_COMMANDS = {
    "check": ("check", "Report what a trainer would make of a dataset, without loading weights."),
    "sft": ("train", "Fine-tune a language model."),
    "reward": ("train", "Train a reward model on preferences."),
    "dpo": ("train", "Train a language model on preferences."),
    "grpo": ("train", "Train a language model on rewards for groups of its own samples."),
    "ppo": ("train", "Train a language model and its values on rewards for its own samples."),
    "ilql": ("train", "Train a language model and Q heads on rewarded examples."),
    "export": ("export", "Merge an adapter, and write a plain model that the stock class opens."),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0, 1 for bad data, or 2 for a bad option or model."""
    listing = "\n".join(f"  {name:8}{description}" for name, (_, description) in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        "hf-rlhf", epilog=f"commands:\n{listing}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=_COMMANDS)
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="see hf-rlhf COMMAND --help")
    parsed = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' text may not fit the terminal's encoding.

    module, description = _COMMANDS[parsed.command]
    try:
        return import_module(f".{module}", __name__).run(parsed.command, description, parsed.flags)
    except (DataError, UsageError) as error:
        print(printable(f"hf-rlhf {parsed.command}: error: {error}"), file=sys.stderr)
        return 1 if isinstance(error, DataError) else 2
    except BrokenPipeError:  # Such as `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
