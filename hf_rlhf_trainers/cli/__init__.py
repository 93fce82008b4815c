"""The `hf-rlhf` command. Nothing heavy is imported until a command runs."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from .. import __version__
from ..data.errors import DataError, printable
from ..errors import DivergenceError, EngineError, FolderInUseError, RewardError, ScoreError, Terminated, WriteError
from .usage import Parser, UsageError

_COMMANDS = {
    "sft": ("train", "Fine-tune a language model."),
    "reward": ("train", "Train a reward model on preferences or ratings."),
    "dpo": ("train", "Train a language model on preferences, with DPO or a related loss."),
    "kto": ("train", "Train a language model with KTO, on responses with a thumbs-up or thumbs-down."),
    "grpo": ("train", "Train a language model with GRPO, by comparing the rewards of its own samples."),
    "ppo": ("train", "Train a language model with PPO, from rewards for its own samples."),
    "ilql": ("train", "Train a language model with ILQL, on completions that already have rewards."),
    "distill": ("train", "Train a small language model to imitate a larger one."),
    "predict": ("predict", "Write a saved model's answers to a file, with their ROUGE, BLEU and perplexity."),
    "chat": ("chat", "Talk to a saved model or adapter, and see a reward model's score for each answer."),
    "score": ("score", "Print a reward model's scores for texts, pairs or predictions, as JSON Lines."),
    "evaluate": ("evaluate", "Judge reward models: accuracy, calibration, length bias and their worst mistakes."),
    "check": ("check", "Check a dataset and a model before training, without loading the weights."),
    "export": ("export", "Merge an adapter, and write or upload a plain model that transformers opens on its own."),
    "env": ("env", "Print the versions, devices and accelerate config that a bug report needs."),
}
_MISTAKES = (FolderInUseError, RewardError, ScoreError, UsageError)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status.

    That is 0, 1 for bad data or a failed run, 2 for a bad option or model, 130 for Ctrl-C, or 143 for SIGTERM.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' text may not fit the terminal's encoding.
    name = "hf-rlhf"
    try:
        parsed = _parser().parse_args(arguments)
        name, (module, description) = f"{name} {parsed.command}", _COMMANDS[parsed.command]
        return import_module(f".{module}", __name__).run(parsed.command, description, parsed.flags)
    except (DataError, DivergenceError, EngineError, WriteError, *_MISTAKES) as error:
        print(printable(f"{name}: error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, _MISTAKES) else 1
    except (KeyboardInterrupt, Terminated) as stop:
        word, status = ("terminated", 143) if isinstance(stop, Terminated) else ("interrupted", 130)
        with suppress(BrokenPipeError):  # The reader of the logs may have had the same signal.
            print(printable(f"\n{name}: {word}. {stop}".rstrip()), file=sys.stderr)
        return status
    except BrokenPipeError:  # Such as `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _parser() -> Parser:
    listing = "\n".join(f"  {name:10}{description}" for name, (_, description) in _COMMANDS.items())
    parser = Parser(
        "hf-rlhf",
        usage="%(prog)s COMMAND [options]",
        description=f"commands:\n{listing}",
        epilog="hf-rlhf COMMAND --help lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=_COMMANDS, help=argparse.SUPPRESS)
    parser.add_argument("flags", nargs=argparse.REMAINDER, help=argparse.SUPPRESS).required = False
    return parser
