"""What a script has set in one of TRL's configs, and what that means to the top-level trainers, which take them too."""

from collections.abc import Mapping
from dataclasses import MISSING, Field, fields, replace
from functools import cache
from typing import Any

from transformers import TrainingArguments

from ..data.columns import ColumnMapping
from ..data.options import DataOptions

# They change speed or logs, and no result.
_HARMLESS = {"dataset_num_proc", "pad_to_multiple_of", "padding_free", "precompute_ref_batch_size"}
_HARMLESS |= {"vllm_group_port", "log_unique_prompts"}
# The top-level trainers have no argument of these names, and read them from a config.
_READ = {"disable_dropout", "eos_token", "pad_token", "router_aux_loss_coef", "trust_remote_code"}
_READ |= {"teacher_model_name_or_path"}
_READ_FOR_SFT = {"dataset_text_field", "dataset_kwargs", "completion_only_loss", "assistant_only_loss", "loss_type"}
_READ_FOR_SFT |= {"packing", "packing_strategy", "eval_packing", "shuffle_dataset", "truncation_mode"}


def is_from_trl(value: object) -> bool:
    """Whether it is an instance of one of TRL's own classes, such as a collator."""
    return type(value).__module__.startswith("trl.")


def config_class(args: object) -> type | None:
    """The config of TRL's that `args` is, or derives from."""
    return next((each for each in type(args).__mro__ if each.__module__.startswith("trl.")), None)


@cache  # Trainers ask for every batch.
def added_fields(config: type) -> Mapping[str, Field[object]]:
    """The fields that a config has and `TrainingArguments` lacks."""
    stock = {each.name for each in fields(TrainingArguments)}
    return {each.name: each for each in fields(config) if each.name not in stock}


def default_of(option: Field[object]) -> object:
    """A dataclass field's default."""
    return option.default if option.default_factory is MISSING else option.default_factory()


def trl_settings(args: object) -> dict[str, Any]:
    """Those of TRL's options that are not at their defaults. Any other kind of `args` has none."""
    if (config := config_class(args)) is None:
        return {}
    values = ((each, getattr(args, name)) for name, each in added_fields(config).items())
    return {each.name: value for each, value in values if value != default_of(each)}


def as_our_options(args: TrainingArguments) -> dict[str, object]:
    """The values that a TRL config gives to those of our options that count only if someone has set them."""
    return {name: value for name, value in trl_settings(args).items() if name in ("max_length", "chat_template_path")}


def options_for_rows(args: TrainingArguments, options: DataOptions, first_row: object) -> DataOptions:
    """`options` with what an `SFTConfig` says of such rows. As in TRL, given labels stay, and messages come first."""
    given, columns = trl_settings(args), first_row.keys() if isinstance(first_row, Mapping) else set()
    if given.get("dataset_text_field") and columns.isdisjoint(("input_ids", "messages", "conversations", "prompt")):
        options = replace(options, columns=ColumnMapping.parse({"text": given["dataset_text_field"]}))
    learns_all = given.get("completion_only_loss") is False and not given.get("assistant_only_loss")
    return replace(options, train_on="all") if learns_all and "labels" not in columns else options


def bypassed_options(args: TrainingArguments, first_row: object) -> list[str]:
    """What a config asks in vain if such rows go to the collator as they are, and TRL would not have skipped them."""
    is_tokenized = isinstance(first_row, Mapping) and "input_ids" in first_row
    names = {"max_length", "truncation_mode", "packing", "eval_packing", "shuffle_dataset"}
    names |= set() if is_tokenized else {"dataset_text_field", "completion_only_loss"}
    asked = {name for name, value in trl_settings(args).items() if value is not None}
    return [] if skips_preparation(args) else sorted(asked & names)


def named_teacher(args: object) -> str | None:
    """The teacher that a `DistillationConfig` names."""
    return trl_settings(args).get("teacher_model_name_or_path")


def implied_options(args: TrainingArguments) -> dict[str, object]:
    """The options that TRL expresses by the config's class."""
    implied: dict[str | None, dict[str, object]] = {
        "RLOO": {"advantage_estimator": "rloo"},
        "Distillation": {"lmbda": 1.0},
    }
    return implied.get(_method_of(args), {})


def sft_loss_type(args: TrainingArguments) -> str:
    """The `loss_type` of an `SFTConfig`. With any other `args` it is `nll`."""
    return getattr(args, "loss_type", "nll") if _method_of(args) == "SFT" else "nll"


def skips_preparation(args: TrainingArguments) -> bool:
    """Whether a TRL config has the rows go to the collator as they are."""
    return bool((trl_settings(args).get("dataset_kwargs") or {}).get("skip_prepare_dataset"))


def dropout_is_disabled(args: TrainingArguments, by_default: bool) -> bool:
    """Whether a top-level trainer trains without dropout. A config that merely defaults to dropout does not add it."""
    is_disabled = config_class(args) is not None and getattr(args, "disable_dropout", False)
    return is_disabled or trl_settings(args).get("disable_dropout", by_default)


def unread_options(args: TrainingArguments, arguments_class: type) -> str:
    """The options that are set in a TRL config and that a top-level trainer ignores, as text; or an empty string."""
    read = {each.name for each in fields(arguments_class)} | _HARMLESS | _READ
    read |= _READ_FOR_SFT if _method_of(args) == "SFT" and arguments_class.__name__ == "SFTArguments" else set()
    # What is done there anyway.
    also_fine = {"assistant_only_loss": True, "num_generations_eval": 1}
    also_fine |= {"shuffle_dataset": False} if args.train_sampling_strategy == "sequential" else {}
    unread = ((name, value) for name, value in trl_settings(args).items() if name not in read)
    return ", ".join(f"{name}={value!r}" for name, value in unread if value not in (None, also_fine.get(name)))


def import_advice(args: TrainingArguments) -> str | None:
    """What to tell someone who passes a TRL config to a top-level trainer."""
    if (method := _method_of(args)) not in ("SFT", "Reward", "DPO", "KTO", "GRPO", "RLOO", "Distillation"):
        return None
    return f"For TRL's defaults, numbers and log names, use `from hf_rlhf_trainers.trl import {method}Trainer`."


def _method_of(args: TrainingArguments) -> str | None:
    config = config_class(args)
    return None if config is None else config.__name__.removesuffix("Config")
