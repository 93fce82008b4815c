"""The tokenizer and the processor that were saved with a model."""

import os
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import AutoTokenizer
from transformers.tokenization_utils_base import PreTrainedTokenizerBase

from ..checkpoints.folder import SavedFolder
from ..checkpoints.lineage import hub_options, source_of
from ..introspection import unwrap_peft
from .options import Loading
from .pretrained import base_of
from .processor_files import ProcessorFiles, read_processor, with_processor_template, without_template
from .towers import tower_names


def load_tokenizer(name: str | os.PathLike[str], **options: Any) -> PreTrainedTokenizerBase | None:
    """The tokenizer saved with a model, or else with its base. None if there is none."""
    loading = Loading.parse(options)
    saved = loading.folder(name) if name else None
    while saved is not None:
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                saved.name, trust_remote_code=loading.trust_remote_code, **saved.hub_options
            )
            # Without tokenizer files, transformers may build a tokenizer that has only special tokens.
            if len(tokenizer) > len(tokenizer.added_tokens_decoder):
                return with_processor_template(tokenizer, saved)
        except (OSError, ValueError, TypeError):
            pass
        try:
            saved, loading = base_of(saved, loading), replace(loading, base_model=None)
        except (OSError, ValueError):
            return None  # Loading the model will say what is wrong.
    return None


def load_processor_files(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase | None, saved: SavedFolder | None = None
) -> ProcessorFiles:
    """The processor of a model with towers, from `saved` or else from where the model was read.

    Its chat template is left out if `tokenizer` has been given another than it came with.
    """
    if not tower_names(model):
        return {}
    for source in filter(None, (saved, source_of(unwrap_peft(model)))):
        if files := read_processor(source):
            own = None if without_template(files) == files else load_tokenizer(source.name, **source.hub_options)
            is_replaced = own is not None and tokenizer is not None and own.chat_template != tokenizer.chat_template
            return without_template(files) if is_replaced else files
    return {}


def own_tokenizer(model: nn.Module) -> PreTrainedTokenizerBase | None:
    """The tokenizer that was saved where a live model was read, or None."""
    return load_tokenizer(getattr(model, "name_or_path", ""), **hub_options(model))
