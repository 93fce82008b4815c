"""Added tokens: embeddings for those of a chat template, which ones are untrained, and stopping at a terminator."""

import logging
from collections.abc import Iterable, Mapping
from functools import cache

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from ..checkpoints.lineage import vocabulary_as_loaded
from ..distributed.sharding import full_tensor, is_sharded
from ..introspection import (
    Model,
    embedding_rows,
    id_list,
    is_encoder_decoder,
    is_language_model,
    is_peft_model,
    unwrap_peft,
)
from .tokenizers import own_tokenizer

logger = logging.getLogger(__name__)

_SAME_ROW = 0.02  # As a share of a typical row's distance from the mean.


def embed_new_tokens(model: Model, tokenizer_size: int, tokens: Mapping[str, int]) -> list[int]:
    """Grow the embeddings to `tokenizer_size` if one of `tokens` has none, and return the ids of the new rows."""
    rows = embedding_rows(model)
    if rows is None or not (missing := [token for token, id_ in tokens.items() if id_ >= rows]):
        return []
    if is_peft_model(model):
        raise ValueError(
            f"The chat template uses the tokens {missing}, which the model has no embeddings for, and its existing "
            "adapter cannot learn new ones. Pass the model without an adapter, together with a peft_config."
        )
    model.resize_token_embeddings(tokenizer_size)  # New rows start at the mean of the old ones.
    logger.warning(
        f"The chat template adds the tokens {missing}, so the model now has {tokenizer_size} embeddings, not {rows}."
    )
    return list(range(rows, tokenizer_size))


def foreign_token_ids(model: nn.Module, tokens: Mapping[str, int]) -> list[int]:
    """The ids of those `tokens` that the model's own tokenizer lacks, whose embeddings were therefore never trained."""
    own = own_tokenizer(model) if tokens else None
    if own is None:
        return []
    vocabulary = own.get_vocab()
    return [id_ for token, id_ in tokens.items() if vocabulary.get(token) != id_]


def frozen_untrained_tokens(model: nn.Module, tokenizer: PreTrainedTokenizerBase | None) -> list[int]:
    """The ids of added tokens with an input or output embedding that was never trained, and does not train now.

    If the model is sharded, every process must ask.
    """
    if not is_language_model(model):
        return []
    base, found = unwrap_peft(model), set()
    added = {} if tokenizer is None else tokenizer.get_added_vocab()
    # The ids that the model got since it was read. That loads a tokenizer, so it is done once for both layers.
    new_ids = cache(lambda size: [*range(vocabulary_as_loaded(base) or size, size), *foreign_token_ids(base, added)])
    for layer in filter(None, (base.get_input_embeddings(), base.get_output_embeddings())):
        rows = getattr(layer, "token_adapter", None)  # peft's, for `trainable_token_indices`.
        if rows is None and any(weight.requires_grad for weight in layer.parameters()):
            continue
        weight = next(weight for name, weight in layer.named_parameters() if name.endswith("weight"))
        weight = full_tensor(weight) if is_sharded(weight) else weight.detach()
        if weight.is_meta or not weight.is_floating_point():
            continue
        ids = {*_placeholder_rows(weight, added.values()), *new_ids(len(weight))}
        found |= ids.difference(*(() if rows is None else rows.token_indices.values()))
    return sorted(found - {getattr(base.get_input_embeddings(), "padding_idx", None)})


def stop_at(model: nn.Module, token_ids: list[int]) -> None:
    """Add tokens to those that end a decoder's generation, so that the saved model stops there too."""
    if not token_ids or not is_language_model(model) or is_encoder_decoder(model):
        return
    config = unwrap_peft(model).generation_config
    stops = id_list(config.eos_token_id)
    if new := [token for token in token_ids if token not in stops]:
        config.eos_token_id = [*stops, *new]


def _placeholder_rows(weight: Tensor, added_ids: Iterable[int]) -> list[int]:
    """The ids whose rows are zero or the mean, as new ones start; and those of added tokens whose rows are alike."""
    mean = weight.mean(0)
    to_zero, to_mean = (torch.cat([(rows - point).norm(dim=1) for rows in weight.split(4096)]) for point in (0, mean))
    near = _SAME_ROW * to_mean.float().median()
    is_placeholder = (to_zero < near) | (to_mean < near)
    if len(ids := [id_ for id_ in added_ids if id_ < len(weight)]) > 1:
        rows = weight[ids].float() - mean
        is_placeholder[ids] |= torch.cdist(rows, rows).fill_diagonal_(torch.inf).amin(1) < near
    return is_placeholder.nonzero()[:, 0].tolist()
