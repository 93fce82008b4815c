"""A dataclass's field as an option, whose value comes as text from a flag or from a file."""

import json
from contextlib import suppress
from dataclasses import MISSING, Field, dataclass, fields
from enum import Enum
from typing import Any, get_args, get_origin, get_type_hints

from transformers import TrainingArguments

from ..data.errors import short
from ..trl.configs import default_of
from .usage import UsageError, not_a_choice

_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "f", "no", "n", "off", "0"), False)
EXPECTED = {bool: "true or false", int: "a whole number", float: "a number"}
EXPECTED |= {list: "a list", dict: "a mapping", str: "one value"}


@dataclass(frozen=True)
class Option:
    """One field.

    Attributes:
        field: Its name, default and help.
        types: The members of its annotation, such as `str` and `list[str]` for `str | list[str]`.
    """

    field: Field[object]
    types: tuple[object, ...]

    @property
    def default(self) -> object:
        """The default as plain data, or `MISSING` if the option is required."""
        default = default_of(self.field)
        return default.value if isinstance(default, Enum) else default

    @property
    def choices(self) -> list[str]:
        """The only values that it takes. Empty if there is no such limit."""
        enums = (each for each in self.types if isinstance(each, type) and issubclass(each, Enum))
        return list(self.field.metadata.get("choices", ())) or [member.value for each in enums for member in each]

    @property
    def names(self) -> list[str]:
        """Its own name, and any others that it answers to."""
        return [self.field.name, *self.field.metadata.get("other_names", ())]

    @property
    def is_switch(self) -> bool:
        """Whether its flag alone means true."""
        return self.takes(bool) or self.field.metadata.get("const") is True

    def takes(self, kind: type) -> bool:
        """Whether `kind`, or a generic one of that kind, is among its types."""
        return any((get_origin(each) or each) is kind for each in self.types)

    def read(self, given: object, label: str) -> object:
        """The plain value of `given`: a text, a list of texts, a dict or None. `label` is what errors call it."""
        if given is None and type(None) in self.types:
            return "none" if self.field.name == "report_to" else None  # Some releases of transformers refuse None.
        if isinstance(given, dict) and self._takes_mapping:
            return given
        if self.takes(list) and (isinstance(given, list) or (isinstance(given, str) and not self.takes(str))):
            (item,) = next(get_args(each) for each in self.types if get_origin(each) is list)
            entry = Option(self.field, get_args(item) or (item,))
            return [entry.read(each, label) for each in (given if isinstance(given, list) else [given])]
        if isinstance(given, str):
            if self.choices and given not in self.choices:
                raise UsageError(not_a_choice(label, given, self.choices))
            if (value := self._parsed(given)) is not MISSING:
                return value
        expected = next((text for kind, text in EXPECTED.items() if self.takes(kind)), "a mapping")
        raise UsageError(f"{label} must be {expected}; got {'nothing' if given is None else short(given)}.")

    def built(self, value: object) -> Any:
        """What the dataclass takes for a plain `value`: a mapping may stand for a config object."""
        return self._config_classes[0](**value) if isinstance(value, dict) and self._config_classes else value

    def _parsed(self, text: str) -> object:
        if self.is_switch and text.lower() in _BOOLEANS:
            return _BOOLEANS[text.lower()]
        for number in filter(self.takes, (int, float)):
            with suppress(ValueError):
                return number(text)
        if self._takes_mapping and text.startswith("{"):
            try:
                mapping = json.loads(text)
            except ValueError as error:
                raise UsageError(f"{self.field.name} is not valid JSON: {error}.") from None
            # `TrainingArguments` reads such a text itself, and then converts the quoted numbers in it.
            return text if self.takes(str) and self.field.name in TrainingArguments.__dataclass_fields__ else mapping
        return text if (self.takes(str) or self.choices) and not self.field.name.endswith("_kwargs") else MISSING

    @property
    def _takes_mapping(self) -> bool:
        return self.takes(dict) or bool(self._config_classes)

    @property
    def _config_classes(self) -> list[type]:
        return [each for each in self.types if isinstance(each, type) and each.__name__.endswith("Config")]


def options_of(dataclass_type: type) -> dict[str, Option]:
    """The options for a dataclass's constructor, by name."""
    hints = get_type_hints(dataclass_type)
    return {each.name: Option(each, members_of(hints[each.name])) for each in fields(dataclass_type) if each.init}


def members_of(hint: object) -> tuple[object, ...]:
    """The types in a union, or else the one type."""
    return (hint,) if get_origin(hint) in (None, list, dict) else get_args(hint)
