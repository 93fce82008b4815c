"""TRL's configs are `TrainingArguments`, so a script may pass one with options that nothing here reads."""

from dataclasses import MISSING, Field, fields

from transformers import TrainingArguments

# They change speed or logs, and no result.
_HARMLESS = {"dataset_num_proc", "pad_to_multiple_of", "padding_free", "precompute_ref_batch_size"}
_HARMLESS |= {"vllm_group_port", "log_unique_prompts"}
_READ_FROM_OUR_CLASSES_ONLY = {"chat_template_path", "router_aux_loss_coef"}


def unread_trl_options(args: TrainingArguments, arguments_class: type) -> str:
    """The options that are set in a TRL config and that `arguments_class` lacks, as text; or an empty string."""
    config = next((each for each in type(args).__mro__ if each.__module__.startswith("trl.")), None)
    if config is None:
        return ""
    read = {each.name for each in fields(arguments_class)} - _READ_FROM_OUR_CLASSES_ONLY | _HARMLESS
    # What is done here anyway.
    also_fine = {"assistant_only_loss": True, "disable_dropout": True, "num_generations_eval": 1}
    also_fine |= {"shuffle_dataset": False} if args.train_sampling_strategy == "sequential" else {}
    unread = ((each, getattr(args, each.name)) for each in fields(config) if each.name not in read)
    return ", ".join(
        f"{each.name}={value!r}" for each, value in unread if value not in (default_of(each), also_fine.get(each.name))
    )


def implied_by_trl_config(args: TrainingArguments) -> dict[str, object]:
    """The options that TRL expresses by the config's class."""
    is_rloo = any(each.__module__.startswith("trl.") and each.__name__ == "RLOOConfig" for each in type(args).__mro__)
    return {"advantage_estimator": "rloo"} if is_rloo else {}


def default_of(option: Field[object]) -> object:
    """A dataclass field's default."""
    return option.default if option.default_factory is MISSING else option.default_factory()
