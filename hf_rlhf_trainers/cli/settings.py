"""A command's settings: its dataclasses' defaults, then a YAML file, then flags."""

import argparse
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import yaml
from transformers import Seq2SeqTrainingArguments

from .. import __version__
from ..errors import naming_failed_write, require
from ..trainers.arguments import BaseArguments
from .config_file import read_config
from .inputs import ModelInputs
from .options import Option, options_of
from .usage import Parser, UsageError

_SHOWN_FIRST = ("data", "reward_funcs", "teacher_model")
_Built = TypeVar("_Built", bound=ModelInputs | BaseArguments)
# A secret, and what holds for one start only.
_NOT_WRITTEN = ("hub_token", "local_rank", "resume_from_checkpoint", "overwrite_output_dir")


@dataclass(frozen=True)
class Settings:
    """What was asked of a command.

    Attributes:
        command: Its name.
        options: All that it takes.
        given: The plain values from the file and the flags.
    """

    command: str
    options: Mapping[str, Option]
    given: Mapping[str, Any]

    @classmethod
    def parse(cls, command: str, description: str, flags: Sequence[str], inputs: type, arguments: type) -> "Settings":
        """Read the options of `inputs`, the command's own dataclass, and of `arguments`, its trainer's."""
        inputs_options = options_of(inputs)
        options = options_of(arguments) | inputs_options
        own = ["model", *(name for name in inputs_options if name.endswith(_SHOWN_FIRST)), "output_dir"]
        own += [name for name in inputs_options if name not in own]
        own = [name for name in own if name in options]  # `chat` has no output_dir.
        options = {name: options[name] for name in (*own, *options)}
        parsed = vars(_parser(command, description, options, own).parse_args(flags))
        files = [parsed.pop(name) for name in ("file", "config") if name in parsed]
        for values in (parsed[name] for name in parsed if name.endswith("data")):
            files += [values.pop()] if values[1:] and values[-1].endswith((".yaml", ".yml")) else []
        if len(files) > 1:
            raise UsageError(f"Pass one config file, not {' and '.join(files)}.")

        given, own_names = {}, {other: name for name, each in options.items() for other in each.names}
        for name, (value, place) in read_config(files[0], own_names).items() if files else ():
            given[name] = options[name].read(value, f"{place}: {name}")
        for name, value in parsed.items():
            is_one_text = isinstance(value, list) and len(value) == 1
            given[name] = options[name].read(value[0] if is_one_text else value, f"--{name}")
        if missing := [f"--{name}" for name, each in options.items() if each.default is MISSING and name not in given]:
            if not files and any(flag.endswith((".yaml", ".yml")) for flag in flags):
                raise UsageError("A flag took the config file for one of its values. Put the file first.")
            raise UsageError(f"Pass {' and '.join(missing)}. See hf-rlhf {command} --help.")
        if given.get("deepspeed"):  # transformers would speak of missing metadata.
            require("deepspeed", "--deepspeed")
        return cls(command, options, given)

    def build(self, dataclass_type: type[_Built]) -> _Built:
        """An instance of one of the two dataclasses."""
        names = {each.name for each in fields(dataclass_type)} & self.given.keys()
        try:
            return dataclass_type(**{name: self.options[name].built(self.given[name]) for name in names})
        except TypeError as error:  # A mapping with a key that its class lacks.
            raise UsageError(str(error)) from error

    @property
    def shareable(self) -> dict[str, Any]:
        """The given values that belong in a record of the run."""
        return {name: value for name, value in self.given.items() if name not in _NOT_WRITTEN}

    def save(self, path: Path) -> None:
        """Write every option's value, as a file that the command takes."""
        left_out = {*self.given, *_NOT_WRITTEN, "do_train"}  # Its default is false, which would mean not to train.
        rest = {name: each.default for name, each in self.options.items() if name not in left_out}
        sections = {f"hf-rlhf {self.command}, version {__version__}": self.shareable, "Defaults": rest}
        dump = partial(yaml.safe_dump, sort_keys=False, allow_unicode=True)
        text = "\n".join(f"# {title}\n{dump(values)}" for title, values in sections.items() if values)
        with naming_failed_write(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")


def _parser(command: str, description: str, options: Mapping[str, Option], own: Sequence[str]) -> Parser:
    required = " ".join(f"--{name} {name.upper()}" for name in own if options[name].default is MISSING)
    parser = Parser(
        f"hf-rlhf {command}",
        usage=f"%(prog)s [CONFIG.yaml] {required} [options]",
        description=f"{description} The YAML file takes the same options as the flags, which override it.",
        argument_default=argparse.SUPPRESS,
        formatter_class=_Formatter,
    )
    parser.add_argument("file", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("--config", help="The YAML file, if it is not the first argument.")
    stock, shared = ({each.name for each in fields(owner)} for owner in (Seq2SeqTrainingArguments, BaseArguments))
    groups = {
        "model, data and output": own,
        f"options of {command}": [name for name in options if name not in {*own, *stock, *shared}],
        "options of every trainer": [name for name in options if name in shared and name not in {*own, *stock}],
        "options of transformers": [name for name in options if name in stock and name not in own],
    }
    for title, names in groups.items():
        group = parser.add_argument_group(title)
        for name in names:
            _add_flags(group, options[name])
    return parser


def _add_flags(group: argparse._ArgumentGroup, option: Option) -> None:
    text = option.field.metadata.get("help", "").replace("%%", "%")
    text += f" One of {', '.join(option.choices)}." if option.choices else ""
    if option.default is not False and option.default not in (MISSING, None, "", []):
        text += f" (default: {option.default})"
    nargs, const = ("?", "true") if option.is_switch else ("+" if option.takes(list) else None, None)
    action = "extend" if nargs == "+" and option.field.name.endswith(("data", "reward_funcs")) else "store"
    flags = (f"--{name}" for name in option.names)
    group.add_argument(*flags, action=action, help=text.replace("%", "%%"), nargs=nargs, const=const)
    if option.default is True:
        name = option.field.name
        group.add_argument(f"--no_{name}", dest=name, action="store_const", const="false", help=argparse.SUPPRESS)


class _Formatter(argparse.HelpFormatter):
    """Shows a flag without repeating its name for its value."""

    def _format_action_invocation(self, action: argparse.Action) -> str:
        return action.option_strings[-1 if action.dest == "help" else 0] if action.option_strings else action.dest

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(" ".join(text.split()), width, break_on_hyphens=False)
