"""Completing and checking the arguments that a trainer was given."""

import copy
import logging
from collections.abc import Collection, Sequence
from dataclasses import fields
from typing import cast

from transformers import TrainingArguments

from ..data.options import check_max_length
from ..trl.configs import default_of, implied_options, import_advice, unread_options
from .arguments import BaseArguments, own_options

logger = logging.getLogger(__name__)

OPTIONS = ("compute_loss_func", "NEFTune", "label smoothing", "ring attention", "parallelism_config")


def check_ranges(
    args: object, positive: Sequence[str] = (), not_negative: Sequence[str] = (), shares: Sequence[str] = ()
) -> None:
    """Raise if one of these arguments is set, and lies outside its range."""
    for names, is_valid, expected in (
        (positive, lambda value: value > 0, "above 0"),
        (not_negative, lambda value: value >= 0, "0 or more"),
        (shares, lambda value: 0 <= value <= 1, "between 0 and 1"),
    ):
        for name in names:
            if (value := getattr(args, name)) is not None and not is_valid(value):
                raise ValueError(f"{name} must be {expected}; got {value}.")


def refuse_options(args: BaseArguments, trainer: str, compute_loss_func: object, supported: Collection[str]) -> None:
    """Raise if one of the `OPTIONS` is set that is not `supported`."""
    splits = args.parallelism_config and args.parallelism_config.non_data_parallel_size > 1
    ring_size = args.ring_attention_size or 1
    used = (compute_loss_func, args.neftune_noise_alpha, args.label_smoothing_factor, ring_size > 1, splits)
    endings = {
        "compute_loss_func": "; override the method `loss` instead",
        "parallelism_config": " that splits the model or rows",
    }
    endings |= dict.fromkeys(("NEFTune", "label smoothing"), "; leave it out, or use it in SFTTrainer")
    for name, is_used in zip(OPTIONS, used, strict=True):
        if is_used and name not in supported:
            raise ValueError(f"{trainer} does not support {name}{endings.get(name, '')}.")


def complete_arguments(args: object, arguments_class: type[BaseArguments], strict: bool = False) -> BaseArguments:
    """Give `args` the defaults of the fields it lacks, in place, since scripts go on using their own object.

    A TRL config's options that would have no effect are an error if `strict`, and otherwise a warning.
    """
    if args is None:
        return arguments_class(output_dir="tmp_trainer")
    if not isinstance(args, TrainingArguments):
        raise TypeError(f"args must be TrainingArguments or {arguments_class.__name__}, not {type(args).__name__}.")
    read = {each.name for each in fields(arguments_class)}
    others = [name for name, usual in own_options(args).items() if name not in read and getattr(args, name) != usual]
    if others and args.process_index == 0:  # No error, since a script may pass one object to several trainers.
        logger.warning(
            f"{', '.join(others)} is set in {type(args).__name__}, and has no effect in this trainer, which reads the "
            f"options of {arguments_class.__name__}."
        )
    args = with_defaults(args, arguments_class)
    advice = import_advice(args)
    if unread := unread_options(args, arguments_class):
        message = (
            f"TRL's {unread} would have no effect. This trainer's options are those of {arguments_class.__name__}."
        )
        advice = f"{message} {advice or ''}".strip()
        if strict:
            raise ValueError(advice)
    if advice and args.process_index == 0:
        logger.warning(advice)
    if isinstance(args, BaseArguments):
        check_max_length(args.max_length)
    return cast(BaseArguments, args)


def with_defaults(args: TrainingArguments, arguments_class: type[BaseArguments]) -> TrainingArguments:
    """`args` with the defaults of the fields that it lacks.

    A copy is made only if an earlier trainer filled in other defaults under the same names, and still needs them.
    """
    defaults = {each.name: default_of(each) for each in fields(arguments_class)} | implied_options(args)
    filled = getattr(args, "_filled_defaults", {})
    stale = {name for name in filled.keys() & defaults.keys() if getattr(args, name) == filled[name] != defaults[name]}
    args = copy.copy(args) if stale else args
    if new := {name: value for name, value in defaults.items() if name in stale or not hasattr(args, name)}:
        vars(args).update(new, _filled_defaults=filled | new)
    return args
