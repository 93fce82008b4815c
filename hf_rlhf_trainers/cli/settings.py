"""A command's settings: its dataclasses' defaults, then a YAML file, then flags."""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import yaml

from .. import __version__
from ..errors import naming_failed_write, require
from ..trainers.arguments import BaseArguments
from .config_file import read_config
from .drafts import replacing
from .flags import flags_parser
from .inputs import ModelInputs
from .options import Option, options_of
from .usage import UsageError

_SHOWN_FIRST = ("data", "reward_funcs", "teacher_model")
_Built = TypeVar("_Built", bound=ModelInputs | BaseArguments)
# A secret, and the options that apply to a single launch.
_NOT_WRITTEN = ("hub_token", "local_rank", "resume_from_checkpoint", "overwrite_output_dir")


@dataclass(frozen=True)
class Settings:
    """The options with which a command was called.

    Attributes:
        command: The command's name.
        options: Every option that the command has.
        given: The values that the file and the flags set, as plain data.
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
        parsed = vars(flags_parser(command, description, options, own).parse_args(flags))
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
                raise UsageError("The config file was read as the value of the flag before it. Put the file first.")
            raise UsageError(f"Pass {' and '.join(missing)}. See hf-rlhf {command} --help.")
        if given.get("deepspeed"):  # transformers would speak of missing metadata.
            require("deepspeed", "--deepspeed")
        return cls(command, options, given)

    def build(self, dataclass_type: type[_Built]) -> _Built:
        """Build the inputs or the arguments from the values that were given."""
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
            with replacing(path) as draft:  # A restart may read its options from this very file.
                draft.write_text(text, encoding="utf-8")
