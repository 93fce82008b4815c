"""What becomes of each field of a config."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from transformers import Trainer, TrainingArguments

from .configs import trl_settings

_HONOURED_EVERYWHERE = {"model_init_kwargs", "trust_remote_code", "disable_dropout", "router_aux_loss_coef"}
_HONOURED_EVERYWHERE |= {"activation_offloading", "dataset_num_proc", "eos_token", "pad_token", "chat_template_path"}
_HARMLESS_EVERYWHERE = {"pad_to_multiple_of"}


@dataclass(frozen=True)
class Options:
    """The fields that a config adds to `TrainingArguments`, other than those that every trainer treats alike.

    Attributes:
        honoured: They mean what they mean in TRL.
        harmless: They concern only speed or memory, and are not read.
        refused: For each field that must stay at its default, a sentence that names the nearest thing that there is.
    """

    honoured: Collection[str] = ()
    harmless: Collection[str] = ()
    refused: Mapping[str, str] = field(default_factory=dict)

    @property
    def known(self) -> set[str]:
        """Every field that has been decided on."""
        return {*self.honoured, *self.harmless, *self.refused, *_HONOURED_EVERYWHERE, *_HARMLESS_EVERYWHERE}

    def check(self, args: TrainingArguments) -> None:
        """Raise if a field is set that is refused, or that a later TRL has added."""
        unknown = "It is not one of TRL 1.20's options, so leave it out or use TRL's own trainer."
        for name, value in trl_settings(args).items():
            if name in self.refused or name not in self.known:
                raise ValueError(f"{name}={value!r} is not supported. {self.refused.get(name, unknown)}")


class Setting:
    """A trainer's attribute that is its config's field, by default of the same name, so a callback may change it.

    It may lie in another of the trainer's parts. As in TRL, the constructor replaces any earlier value.
    """

    def __init__(self, field_name: str = "", part: str = "args") -> None:
        self._name, self._part = field_name, part

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = self._name or name

    def __get__(self, trainer: Trainer | None, _owner: type | None = None) -> Any:
        return self if trainer is None else getattr(self._holder(trainer), self._name)

    def __set__(self, trainer: Trainer, value: object) -> None:
        setattr(self._holder(trainer), self._name, value)

    def _holder(self, trainer: Trainer) -> object:
        try:
            return attrgetter(self._part)(trainer)
        except AttributeError:  # A subclass's constructor has not yet called ours.
            return vars(trainer).setdefault("_early_settings", SimpleNamespace())
