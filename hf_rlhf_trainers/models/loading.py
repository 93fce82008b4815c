"""Models from a name or a folder, full or adapter."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ..checkpoints.metadata import Metadata
from .adapters import adapter_base, load_adapter, score_layer_name
from .anatomy import head_names, text_config

logger = logging.getLogger(__name__)


def load_language_model(name: str | Path, dtype: torch.dtype) -> Any:
    """Load a decoder-only or encoder-decoder language model for training."""
    base_name = _base_name(name, None)
    config = AutoConfig.from_pretrained(base_name or name, trust_remote_code=False)
    has_decoder = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not has_decoder:
        raise ValueError(f"{name} is an encoder, which would see the tokens that it is to predict.")
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    model = auto_class.from_pretrained(base_name or name, dtype=dtype, trust_remote_code=False)
    return model if base_name is None else load_adapter(model, name, trainable=True)


def load_reward_model(
    name: str | Path,
    dtype: torch.dtype | str,
    for_training: bool,
    base_model: str | Path | None = None,
    **options: Any,
) -> Any:
    """Load a sequence classifier with one output. Only `for_training` may its head be new."""
    base_name = _base_name(name, base_model)
    options = {"trust_remote_code": False, **options}
    with _without_load_report():  # It would call a new head an accident; what really is one is raised below.
        model, report = AutoModelForSequenceClassification.from_pretrained(
            base_name or name,
            num_labels=1,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    resized = {key for key, *_ in report["mismatched_keys"]}
    new, heads = resized | set(report["missing_keys"]), {*head_names(model), "pooler"}
    if lost := sorted(key for key in new if heads.isdisjoint(key.split("."))):
        raise ValueError(f"{base_name or name} lacks weights of the backbone, or has other shapes: {lost[:5]}.")

    if base_name is not None:
        if (pad_token_id := Metadata.load(name).pad_token_id) is not None:
            text_config(model).pad_token_id = pad_token_id
        head = score_layer_name(model) if new else None
        return load_adapter(model, name, trainable=for_training, untrained_head=head)
    if new and not for_training:
        raise ValueError(
            f"{name} has no trained reward head with one output ({', '.join(sorted(new))}), so its scores would be "
            "random. Train one with RewardTrainer."
        )
    if resized:
        logger.warning(f"The head of {name} has more than one output, so a new reward head replaces it.")
    return model


def load_skeleton(name: str | os.PathLike[str]) -> Any:
    """The backbone of a model, or of an adapter's base, with its shapes and without any weights."""
    config = AutoConfig.from_pretrained(_base_name(os.fspath(name), None) or name, trust_remote_code=False)
    with torch.device("meta"):
        return AutoModel.from_config(config, trust_remote_code=False)


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    """The tokenizer saved with a model, or with an adapter's base. None if there is none."""
    for source in filter(None, (name, adapter_base(name) if name else None)):
        try:
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
        except (OSError, ValueError, TypeError):
            continue
        # Without tokenizer files, transformers may build a tokenizer that has only special tokens.
        if len(tokenizer) > len(tokenizer.added_tokens_decoder):
            return tokenizer
    return None


def _base_name(name: str | Path, override: str | Path | None) -> str | Path | None:
    """The base model of the adapter at `name`, or None if `name` is a full model."""
    base_name = adapter_base(name)
    if base_name is None and override is not None:
        raise ValueError(f"base_model was given, but {name} is a full model, not an adapter.")
    if base_name == "" and override is None:
        raise ValueError(f"The adapter at {name} does not name its base model, which was not loaded from a folder.")
    return override or base_name


@contextmanager
def _without_load_report() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(max(verbosity, logging.ERROR))
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
