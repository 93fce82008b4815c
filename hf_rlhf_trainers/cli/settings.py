"""A command's settings: its dataclasses' defaults, then a YAML file, then flags."""

import argparse
import re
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
from .inputs import ModelInputs
from .options import Option, options_of
from .usage import Parser, UsageError, nearest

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
        options = {name: options[name] for name in (*own, *options)}
        parsed = vars(_parser(command, description, options, own).parse_args(flags))
        files = [parsed.pop(name) for name in ("file", "config") if name in parsed]
        for values in (parsed[name] for name in parsed if name.endswith("data")):
            files += [values.pop()] if values[1:] and values[-1].endswith((".yaml", ".yml")) else []
        if len(files) > 1:
            raise UsageError(f"Pass one config file, not {' and '.join(files)}.")

        given = {}
        for name, (value, place) in read_config(files[0]).items() if files else ():
            if name not in options:
                raise UsageError(f"{place}: there is no option {name}.{nearest(name, options)}")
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


class _Loader(yaml.SafeLoader):
    """Also reads `1e-4` as a number, which YAML 1.1 does not."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


def read_config(path: str) -> dict[str, tuple[object, str]]:
    """Each option's value and place. It stays text, as a flag's is, or `save_strategy: no` would be a boolean."""
    if not Path(path).expanduser().is_file():
        raise UsageError(f"There is no config file {path}.")
    try:
        loader = _Loader(Path(path).expanduser().read_bytes())
        root = loader.get_single_node()
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise UsageError(f"{path} must hold lines of `option: value`.")
        entries: dict[str, tuple[object, str]] = {}
        for key, value in [] if root is None else root.value:
            name, place = str(key.value).replace("-", "_"), f"{path}, line {key.start_mark.line + 1}"
            if name in entries:
                raise UsageError(f"{place}: {name} is set a second time.")
            entries[name] = (_as_given(loader, value), place)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line}: this is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not text in UTF-8 or UTF-16.") from None
    return entries


def _as_given(loader: _Loader, node: yaml.Node) -> object:
    if isinstance(node, yaml.SequenceNode):
        return [_as_given(loader, item) for item in node.value]
    is_text = isinstance(node, yaml.ScalarNode) and node.tag.startswith("tag:yaml.org,2002:")
    is_text = is_text and not node.tag.endswith(":null") and "python" not in node.tag
    return node.value if is_text else loader.construct_object(node, deep=True)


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
    group.add_argument(f"--{option.field.name}", action=action, help=text.replace("%", "%%"), nargs=nargs, const=const)
    if option.default is True:
        name = option.field.name
        group.add_argument(f"--no_{name}", dest=name, action="store_const", const="false", help=argparse.SUPPRESS)


class _Formatter(argparse.HelpFormatter):
    """Shows a flag without repeating its name for its value."""

    def _format_action_invocation(self, action: argparse.Action) -> str:
        return action.option_strings[-1 if action.dest == "help" else 0] if action.option_strings else action.dest

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(" ".join(text.split()), width, break_on_hyphens=False)
