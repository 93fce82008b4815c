"""The trainers' arguments. Each class only adds fields, and a trainer works without it."""

from dataclasses import dataclass, field, fields
from typing import Any

from transformers import Seq2SeqTrainingArguments, TrainingArguments

from ..data.options import MAX_LENGTH_STRATEGIES, TRAIN_ON, check_max_length


def _option(default: Any, description: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": description, **metadata})


@dataclass
class SharedOptions:
    """The fields that every trainer's arguments add.

    Args:
        max_length: The most tokens in a row. By default the model's context.
        max_length_strategy: Whether to `truncate` or `drop` a longer row, or to `raise`.
        fast_path: Compute each distinct token once, where that is exact.
        dataset_num_proc: The number of processes that tokenise a dataset.
        columns: Other names for a layout's columns, as `"prompt=question,completion=answer"` or as a dict.
        skip_bad_rows: Skip and count the rows that cannot be read, instead of stopping at the first.
        data_encoding: The encoding of files that are not Unicode. By default it is guessed, or is an error.
        chat_template_path: A `.jinja` file or a tokenizer whose chat template and special tokens to use.
        save_only_trainable: Leave a partly frozen model's frozen weights out of its checkpoints, and name their base.
        ring_attention_size: How many processes share each batch, each computing a slice of its tokens.
    """

    max_length: int | None = _option(None, "The most tokens in a row. By default the model's context.")
    max_length_strategy: str = _option("truncate", "What to do with a longer row.", choices=MAX_LENGTH_STRATEGIES)
    fast_path: bool = _option(True, "Compute each distinct token once, where that is exact.")
    dataset_num_proc: int | None = _option(None, "The number of processes that tokenise a dataset.")
    columns: dict | str | None = _option(None, "Other names for columns, as in prompt=question,completion=answer.")
    skip_bad_rows: bool = _option(False, "Skip and count the rows that cannot be read.")
    data_encoding: str | None = _option(None, "The encoding of files that are not Unicode, such as cp1251.")
    chat_template_path: str | None = _option(None, "A .jinja file, or a tokenizer whose chat template to use.")
    save_only_trainable: bool = _option(False, "Leave frozen weights out of checkpoints, and name their base.")
    ring_attention_size: int = _option(1, "How many processes share each batch, each computing a slice of its tokens.")


@dataclass
class RewardArguments(SharedOptions, TrainingArguments):
    """`TrainingArguments` for `RewardTrainer`, with the `SharedOptions`.

    The inherited `label_smoothing_factor` is the probability that a preference is the wrong way round.

    Args:
        margin: How far ahead the better response should score. A row's own `margin` is added to it.
        center_rewards_coefficient: The weight of a penalty that pulls the mean score to zero.
        router_aux_loss_coef: The weight of a mixture of experts' load-balancing loss. By default the config's, if
            that sets `output_router_logits`.
        normalize_reward: After training, `measure_rewards` and have scores normalised from then on.
    """

    margin: float = _option(0.0, "How far ahead the better response should score.")
    center_rewards_coefficient: float | None = _option(None, "Weight of a penalty that pulls the mean score to zero.")
    router_aux_loss_coef: float | None = _option(None, "Weight of a mixture of experts' load-balancing loss.")
    normalize_reward: bool = _option(False, "After training, measure the rewards' mean and deviation and apply them.")


@dataclass
class SFTArguments(SharedOptions, Seq2SeqTrainingArguments):
    """`Seq2SeqTrainingArguments` for `SFTTrainer`, with the `SharedOptions`.

    Args:
        train_on: Which tokens are learnt: those of the `answers`, of the `last_answer` only, or `all`.
        max_new_tokens: The longest prediction under `predict_with_generate`, whatever the prompt's length.
    """

    train_on: str = _option("answers", "Which tokens are learnt.", choices=TRAIN_ON)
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
    if isinstance(args, SharedOptions):
        check_max_length(args.max_length)
    return args
