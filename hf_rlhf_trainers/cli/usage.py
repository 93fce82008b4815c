"""Errors in how a command was called. They are printed as one line, while a bug of ours keeps its traceback."""

import argparse
import difflib
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from ..data.errors import DataError

# What TRL, LLaMA-Factory and OpenRLHF call an option, where spelling would not lead to ours.
_OUR_NAMES = {
    "model": ("model_name_or_path", "pretrain", "adapter_name_or_path"),
    "train_data": ("dataset_name", "dataset", "data", "prompt_data", "train_file"),
    "eval_data": ("eval_dataset", "validation_file"),
    "eval_split": ("val_size", "validation_split_percentage"),
    "revision": ("model_revision",),
    "attn_implementation": ("flash_attn",),
    "dtype": ("torch_dtype",),
    "columns": ("dataset_text_field", "input_key", "output_key"),
    "train_on": ("assistant_only_loss", "completion_only_loss", "train_on_prompt", "mask_history"),
    "dataset_num_proc": ("preprocessing_num_workers",),
    "max_completion_length": ("response_length", "max_new_tokens"),
    "loss_type": ("pref_loss",),
    "data": ("dataset_name", "dataset", "train_data", "test_data"),
    "lora_rank": ("use_peft", "lora_r", "finetuning_type"),
    "target_modules": ("lora_target", "lora_target_modules"),
    "load_in_4bit": ("quantization_bit",),
    "max_length": ("cutoff_len", "max_len", "max_seq_length"),
    "reward_funcs": ("reward_model", "reward_model_name_or_path", "reward_model_path", "reward_pretrain"),
    "teacher_model": ("teacher_model_name_or_path", "teacher"),
    "learning_rate": ("lr",),
    "num_train_epochs": ("epochs", "max_epochs"),
    "per_device_train_batch_size": ("batch_size", "micro_train_batch_size"),
    "per_device_eval_batch_size": ("batch_size",),
    "output_dir": ("save_path", "export_dir"),
    "warmup_steps": ("warmup_ratio",),
    "chat_template_path": ("template",),
}
_NOT_NEEDED = {
    "packing": "You do not need it, because padding is skipped by default.",
    "padding_free": "You do not need it, because padding is skipped by default.",
    "plot_loss": "Curves are drawn whenever matplotlib is installed.",
    "stage": "The command's name chooses the method, as in hf-rlhf sft.",
}
SOURCES: dict[str, Any] = {"nargs": "+", "action": "extend"}
"""How a flag that takes several sources of data is added to a parser."""


class UsageError(Exception):
    """An option or a model cannot be used."""


def read_sources(values: list[str]) -> object:
    """The source, or the list of sources, in a flag's values. A JSON object is a source with its options."""
    try:
        sources = [json.loads(value) if value.startswith("{") else value for value in values]
    except ValueError as error:
        raise UsageError(f"A source that starts with a brace must be valid JSON: {error}.") from None
    return sources[0] if len(sources) == 1 else sources


@contextmanager
def setting_up() -> Iterator[None]:
    """Turn a bad value or an unreadable file into a `UsageError`, while options are read and models are opened."""
    try:
        yield
    except DataError:
        raise
    except (ValueError, OSError, ImportError, TypeError) as error:
        if isinstance(error, TypeError) and "unexpected keyword argument" not in str(error):  # As in `*_kwargs`.
            raise
        raise UsageError(" ".join(str(error).split())) from error


def nearest(name: str, known: Collection[str], prefix: str = "") -> str:
    """A sentence that suggests one of `known` for the mistyped `name`, after a space; or nothing."""
    ours = [each for each, theirs in _OUR_NAMES.items() if name in theirs and each in known]
    if name in _NOT_NEEDED:
        return f" {_NOT_NEEDED[name]}"
    spelled = {each.lower(): each for each in known}
    matches = ours or [spelled[each] for each in difflib.get_close_matches(name.lower(), spelled, n=1)]
    return f" Did you mean {' or '.join(prefix + each for each in matches)}?" if matches else ""


class Parser(argparse.ArgumentParser):
    """Raises a `UsageError` instead of printing its usage, and suggests the nearest name."""

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Parse, naming a mistyped option before the required one that it was meant to be."""
        if any(action.nargs == argparse.REMAINDER for action in self._actions):
            return super().parse_args(args, namespace)
        names = [flag[2:] for action in self._actions for flag in action.option_strings if flag.startswith("--")]
        return super().parse_args([self._respelled(each, names) for each in args], namespace)

    def _respelled(self, argument: str, names: list[str]) -> str:
        """A flag may have hyphens for underscores, and may be cut short while it stays unique."""
        if not argument.startswith("--") or argument == "--":
            return argument
        flag, equals, value = argument.partition("=")
        name = flag[2:].replace("-", "_")
        if name not in names and sum(each.startswith(name) for each in names) != 1:
            self.error(f"There is no option {flag}.{nearest(name, names, '--')}")
        return f"--{name}{equals}{value}"

    def error(self, message: str) -> NoReturn:
        """Raise a `UsageError`."""
        raise UsageError(message if message[0].isupper() else f"{message}. See {self.prog} --help.")

    def _check_value(self, action: argparse.Action, value: str) -> None:
        if action.choices is not None and value not in action.choices and value != argparse.SUPPRESS:
            name = action.option_strings[0] if action.option_strings else f"The {action.dest}"
            raise UsageError(not_a_choice(name, value, list(action.choices)))


def not_a_choice(name: str, value: str, choices: Collection[str]) -> str:
    """What to say if the option `name` has a `value` that is none of its `choices`."""
    return f"{name} must be one of {', '.join(choices)}; got {value!r}.{nearest(value, choices)}"
