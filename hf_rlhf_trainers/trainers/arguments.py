"""The trainers' arguments. Each class only adds fields, and a trainer works without it."""

from dataclasses import dataclass, field, fields
from typing import Any

from transformers import Seq2SeqTrainingArguments, TrainingArguments


def _option(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass
class _SharedOptions:
    max_length: int | None = _option(None, "The most tokens in a row. By default the model's context.")
    fast_path: bool = _option(True, "Compute each distinct token once, where that is exact.")
    dataset_num_proc: int | None = _option(None, "The number of processes that tokenise a `datasets.Dataset`.")


@dataclass
class RewardArguments(_SharedOptions, TrainingArguments):
    """`TrainingArguments` for `RewardTrainer`.

    The inherited `label_smoothing_factor` is the probability that a preference is the wrong way round.

    Args:
        max_length: The most tokens in a row; longer ones lose their start. By default the model's context.
        fast_path: Compute each distinct token once, where that is exact.
        dataset_num_proc: The number of processes that tokenise a `datasets.Dataset`.
        margin: How far ahead the better response should score. A row's own `margin` is added to it.
        center_rewards_coefficient: The weight of a penalty that pulls the mean score to zero.
    """

    margin: float = _option(0.0, "How far ahead the better response should score.")
    center_rewards_coefficient: float | None = _option(None, "Weight of a penalty that pulls the mean score to zero.")


@dataclass
class SFTArguments(_SharedOptions, Seq2SeqTrainingArguments):
    """`Seq2SeqTrainingArguments` for `SFTTrainer`.

    Args:
        max_length: The most tokens in a row. By default the model's context, and tokenised rows are left alone.
        fast_path: Compute each distinct token once, where that is exact.
        dataset_num_proc: The number of processes that tokenise a `datasets.Dataset`.
        max_new_tokens: The longest prediction under `predict_with_generate`, whatever the prompt's length.
    """

    max_new_tokens: int | None = _option(None, "The longest prediction under predict_with_generate.")


def complete_arguments(args: Any, arguments_class: type) -> Any:
    """Give `args` the defaults of the fields it lacks, in place, since scripts go on using their own object."""
    if args is None:
        return arguments_class(output_dir="tmp_trainer")
    if not isinstance(args, TrainingArguments):
        raise TypeError(f"args must be TrainingArguments or {arguments_class.__name__}, not {type(args).__name__}.")
    for option in fields(arguments_class):
        if not hasattr(args, option.name):
            setattr(args, option.name, option.default)
    if isinstance(args, _SharedOptions) and args.max_length is not None and args.max_length < 2:
        raise ValueError(f"max_length must be 2 or more; got {args.max_length}.")
    return args
