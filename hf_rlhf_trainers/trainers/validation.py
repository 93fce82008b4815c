"""Completing and checking the arguments that a trainer was given."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from transformers import TrainingArguments

from ..data.options import check_max_length
from .arguments import BaseArguments, own_options
from .trl_configs import implied_by_trl_config, unread_trl_options

logger = logging.getLogger(__name__)


def check_ranges(
    args: Any, positive: Sequence[str] = (), not_negative: Sequence[str] = (), shares: Sequence[str] = ()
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


def refuse_options(
    args: Any,
    trainer: str,
    compute_loss_func: Any = None,
    neftune_noise_alpha: float | None = None,
    allowed: Sequence[str] = (),
) -> None:
    """Raise if an option is set that a trainer of actions cannot honour."""
    parallelism = args.parallelism_config
    options = {
        "compute_loss_func; override compute_loss instead": compute_loss_func,
        "NEFTune": neftune_noise_alpha or args.neftune_noise_alpha,
        "label smoothing": args.label_smoothing_factor,
        "ring attention": args.ring_attention_size > 1,
        "parallelism_config that splits the model or its rows": parallelism and parallelism.non_data_parallel_size > 1,
    }
    if used := [name for name, is_used in options.items() if is_used and name not in allowed]:
        raise ValueError(f"{trainer} takes no {used[0]}.")


def refuse_data_parallel(trainer: Any) -> None:
    """Call it after `Trainer.__init__`, which counts the GPUs under a device map as one."""
    if trainer.args.n_gpu > 1:
        raise ValueError(
            f"{type(trainer).__name__} takes no DataParallel; use `accelerate launch`, or show it one GPU."
        )


def complete_arguments(args: Any, arguments_class: type, strict: bool = False) -> Any:
    """Give `args` the defaults of the fields it lacks, in place, since scripts go on using their own object.

    A TRL config's options that would have no effect are an error if `strict`, and otherwise a warning.
    """
    if args is None:
        return arguments_class(output_dir="tmp_trainer")
    if not isinstance(args, TrainingArguments):
        raise TypeError(f"args must be TrainingArguments or {arguments_class.__name__}, not {type(args).__name__}.")
    read = {each.name for each in fields(arguments_class)}
    others = [
        name for name, default in own_options(args).items() if name not in read and getattr(args, name) != default
    ]
    if others and args.process_index == 0:  # No error, since a script may pass one object to several trainers.
        logger.warning(
            f"{', '.join(others)} is set in {type(args).__name__}, and has no effect in this trainer. "
            f"{arguments_class.__name__} has the options that do."
        )
    args = _with_defaults(args, arguments_class)
    if unread := unread_trl_options(args, arguments_class):
        message = f"TRL's {unread} would have no effect. Use {arguments_class.__name__}, which has the options that do."
        if strict:
            raise ValueError(message)
        if args.process_index == 0:
            logger.warning(message)
    if isinstance(args, BaseArguments):
        check_max_length(args.max_length)
    return args


def _with_defaults(args: Any, arguments_class: type) -> Any:
    """A copy is made only if an earlier trainer filled in other defaults under the same names, and still needs them."""
    defaults = {each.name: each.default for each in fields(arguments_class)} | implied_by_trl_config(args)
    filled = getattr(args, "_filled_defaults", {})
    stale = {name for name in filled.keys() & defaults.keys() if getattr(args, name) == filled[name] != defaults[name]}
    args = copy.copy(args) if stale else args
    if new := {name: value for name, value in defaults.items() if name in stale or not hasattr(args, name)}:
        vars(args).update(new, _filled_defaults=filled | new)
    return args
