"""The options that every trainer has, and how options are read."""

import inspect
import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from transformers import TrainingArguments

from ...data.options import MAX_LENGTH_STRATEGIES
from ...trl.configs import as_our_options, trl_settings


def option(default: object, description: str, **metadata: object) -> Any:
    """A dataclass field with its line of help."""
    return field(default=default, metadata={"help": description, **metadata})


@dataclass
class BaseArguments(TrainingArguments):
    """`TrainingArguments` with the options that every trainer has. Subclass it for a method of your own."""

    max_length: int | None = option(
        None, "The maximum number of tokens in a row. By default, the model's context length."
    )
    max_length_strategy: str = option(
        "truncate",
        "What to do with a row that is longer than max_length: truncate it, drop it, or raise an error.",
        choices=MAX_LENGTH_STRATEGIES,
    )
    fast_path: bool = option(
        True,
        "Skip padding and compute a shared prompt only once, if a short test shows that the model's results stay the "
        "same. Set it to False to run ordinary padded batches.",
    )
    max_tokens_per_forward: int | None = option(
        None,
        "Split batches into forward passes of at most this many tokens. This limits memory without changing the "
        "batch size that you train with. By default there is no limit.",
    )
    activation_offloading: bool = option(
        False, "Save GPU memory by keeping large activations in CPU memory until the backward pass."
    )
    dataset_num_proc: int | None = option(None, "The number of processes that tokenise a dataset.")
    eval_split: float | None = option(
        None,
        "Hold out training rows as the evaluation set: a fraction such as 0.05, or a number of rows such as 500. "
        "Rows with the same prompt stay on the same side.",
    )
    columns: dict | str | None = option(
        None,
        "Where to find each field if your columns have other names, as a dict or as text. With "
        "prompt=question,completion=answer the prompt is read from your column named question.",
    )
    skip_bad_rows: bool = option(
        False, "Skip and count the rows that cannot be read. By default, the first such row raises an error."
    )
    data_encoding: str | None = option(None, "The encoding of data files that are not Unicode, such as cp1251.")
    chat_template_path: str | None = option(
        None,
        "Use another chat template than the tokenizer's: the path of a .jinja file, or the name or folder of a "
        "tokenizer to copy it from.",
    )
    save_only_trainable: bool = option(
        False,
        "Make checkpoints smaller by leaving out frozen weights. A checkpoint then records the name of the base "
        "model, from which they are loaded again.",
    )
    ring_attention_size: int = option(
        1,
        "The number of processes that share each batch by ring attention, each computing a slice of its tokens. Use "
        "it for sequences that are too long for one device.",
    )
    model_init_kwargs: dict | str | None = option(
        None,
        "Keyword arguments for loading the model when you pass its name, such as dtype. On the command line, give "
        "them as JSON.",
    )

    if TYPE_CHECKING:
        output_dir: str = ""  # `__post_init__` leaves no None.


def own_options(args: TrainingArguments) -> dict[str, object]:
    """The defaults of the fields that `args` has from the classes here, by name."""
    classes = [each for each in reversed(type(args).__mro__) if each.__module__.startswith(f"{__package__}.")]
    return {name: getattr(each, name) for each in classes for name in inspect.get_annotations(each)}


def own_value(args: TrainingArguments, name: str) -> Any:
    """One of our options, or None: a field of that name in a script's own class is that script's business."""
    return getattr(args, name) if name in own_options(args) else as_our_options(args).get(name)


def keywords(args: TrainingArguments, name: str) -> dict[str, Any]:
    """An option that is a dict, or on a command line its JSON."""
    value = getattr(args, name) or {}
    return dict(json.loads(value) if isinstance(value, str) else value)


def loading_options(args: BaseArguments) -> dict[str, Any]:
    """The keywords for loading a model that is given by its name."""
    options = keywords(args, "model_init_kwargs")
    if isinstance(options.get("token"), str):
        raise ValueError("model_init_kwargs is saved and logged, so it must not hold a token. Log in, or set HF_TOKEN.")
    return {"trust_remote_code": True, **options} if trl_settings(args).get("trust_remote_code") else options


def placing_options(args: BaseArguments) -> dict[str, object]:
    """Those of the `loading_options` that also apply to a reference or a teacher: where the weights go."""
    return {name: each for name, each in loading_options(args).items() if name in ("device_map", "max_memory")}
