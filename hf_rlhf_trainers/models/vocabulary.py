"""Embeddings for the tokens that a chat template brings, and stopping at its terminator."""

import logging
from collections.abc import Mapping
from typing import Any

from .anatomy import embedding_rows, id_list, is_encoder_decoder, is_language_model, is_peft_model, without_peft
from .loading import load_tokenizer

logger = logging.getLogger(__name__)


def embed_new_tokens(model: Any, tokenizer_size: int, tokens: Mapping[str, int]) -> list[int]:
    """Grow the embeddings to `tokenizer_size` if one of `tokens` has none, and return the ids of the new rows."""
    rows = embedding_rows(model)
    if rows is None or not (missing := [token for token, id_ in tokens.items() if id_ >= rows]):
        return []
    if is_peft_model(model):
        raise ValueError(
            f"The chat template writes {missing}, which the model has no embeddings for, and its adapter could not "
            "learn new ones. Pass the model without an adapter, and a peft_config."
        )
    model.resize_token_embeddings(tokenizer_size)  # New rows start at the mean of the old ones.
    logger.warning(f"The chat template brings {missing}, so the model now has {tokenizer_size} embeddings, not {rows}.")
    return list(range(rows, tokenizer_size))


def foreign_token_ids(model: Any, tokens: Mapping[str, int]) -> list[int]:
    """The ids of those `tokens` that the model's own tokenizer lacks, whose embeddings were therefore never trained."""
    own = load_tokenizer(model.name_or_path) if tokens else None
    if own is None:
        return []
    vocabulary = own.get_vocab()
    return [id_ for token, id_ in tokens.items() if vocabulary.get(token) != id_]


def stop_at(model: Any, token_ids: list[int]) -> None:
    """Add tokens to those that end a decoder's generation, so that the saved model stops there too."""
    if not token_ids or not is_language_model(model) or is_encoder_decoder(model):
        return
    config = without_peft(model).generation_config
    stops = id_list(config.eos_token_id)
    if new := [token for token in token_ids if token not in stops]:
        config.eos_token_id = [*stops, *new]
