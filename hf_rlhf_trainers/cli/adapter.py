"""The adapter that a command's options ask for, checked before any weights load."""

import re
import warnings
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any, get_origin, get_type_hints

from peft import PEFT_TYPE_TO_CONFIG_MAPPING

from ..data.errors import short
from .options import EXPECTED, members_of
from .usage import nearest, not_a_choice

_LORA_DEFAULTS = {"r": 8, "lora_alpha": 16, "lora_dropout": 0.0, "target_modules": "all-linear"}
_CONFIG_CLASSES = {kind.value: config_class for kind, config_class in PEFT_TYPE_TO_CONFIG_MAPPING.items()}
# peft leaves a part of these methods to the training script, and most would run without it. None is for any value.
_NEEDS_A_SCRIPT: dict[str, dict[str, tuple[str, ...] | None]] = {
    "a pass over the data before training": {"init_lora_weights": ("eva", "corda", "astra", "lora_ga")},
    "a call of its own at each step": {"peft_type": ("adalora",), "use_asa": None},
    "a loss of its own": {"peft_type": ("cpt", "shadow"), "monteclora_config": None, "kasa_config": None},
    "a task id for each row": {"peft_type": ("poly", "multitask_prompt_tuning")},
    "trained adapters to choose between": {"peft_type": ("xlora",), "arrow_config": None},
}


def adapter_config(peft_config: Mapping[str, Any], shorthands: Mapping[str, object]) -> dict[str, object]:
    """The trainer's `peft_config`: the user's own, with the options that are short for one of its keys."""
    config = dict(peft_config)
    for name, value in shorthands.items():
        if config.setdefault(key := "r" if name == "lora_rank" else name, value) != value:
            raise ValueError(f"{name} is {value}, but peft_config has {key}: {short(config[key])}. Set only one.")
    kind = str(config.pop("peft_type", "LORA")).upper()
    if kind not in _CONFIG_CLASSES:
        raise ValueError(not_a_choice("peft_type", kind, sorted(_CONFIG_CLASSES)))
    config = _LORA_DEFAULTS | config if kind == "LORA" else {"peft_type": kind, **config}
    _check_needs_no_script(config)
    _check(config, _CONFIG_CLASSES[kind])
    return config


def layer_names(given: Sequence[str] | None) -> list[str] | None:
    """Names that may be separated by commas or spaces, or None if there are none."""
    return " ".join(given or ()).replace(",", " ").split() or None


def target_layers(given: Sequence[str] | None) -> list[str] | str | None:
    """The same for `target_modules`, which may also be `all` or one regular expression."""
    if given == ["all"]:
        return "all-linear"
    is_pattern = given and len(given) == 1 and not re.fullmatch(r"[\w., ]+", given[0])  # As `all-linear` is to peft.
    return given[0] if given and is_pattern else layer_names(given)


def _check_needs_no_script(config: Mapping[str, Any]) -> None:
    for need, options in _NEEDS_A_SCRIPT.items():
        for key, values in options.items():
            if config.get(key) not in (None, False) and (values is None or str(config[key]).lower() in values):
                name = key if values is None else f"{key}: {config[key]}"
                raise ValueError(f"The command cannot train with {name} in peft_config, because that needs {need}.")


def _check(config: Mapping[str, Any], config_class: Any) -> None:
    hints = get_type_hints(config_class)
    for key, value in config.items():
        if key not in hints:
            hint = " Did you mean r?" if key in ("rank", "lora_rank", "lora_r") and "r" in hints else ""
            raise ValueError(f"peft's {config_class.__name__} has no option {key}.{hint or nearest(str(key), hints)}")
        # peft would take "false" for true, and a name for the list of its letters.
        if isinstance(value, str) and (expected := _instead_of_text(hints[key])):
            raise ValueError(f"{key} in peft_config must be {expected}; got the text {short(value)}.")
    rank, dropout = config.get("r", 1), config.get("lora_dropout", 0)
    if type(rank) is not int or rank < 1:
        raise ValueError(f"The adapter's rank must be a whole number above 0; got {short(rank)}.")
    if not isinstance(dropout, int | float) or not 0 <= dropout < 1:
        raise ValueError(f"lora_dropout must be at least 0 and below 1; got {short(dropout)}.")
    try:
        with warnings.catch_warnings(action="ignore"):  # They come again when the adapter is added.
            config_class(**config)
    except (TypeError, ValueError) as error:
        raise ValueError(f"peft refuses this {config_class.__name__}: {error}") from error


def _instead_of_text(hint: object) -> str | None:
    """What a field of this type takes, if that is certainly no text."""
    kinds = [get_origin(each) or each for each in members_of(hint) if each is not NoneType]
    is_plain = all(kind in (bool, int, float, list, dict) for kind in kinds)
    return next(text for kind, text in EXPECTED.items() if kind in kinds) if is_plain else None
