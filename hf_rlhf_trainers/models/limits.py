"""What a model asks of the rows that it is given."""

from torch import nn
from transformers import PreTrainedTokenizerBase

from ..data.processors.base import Limits
from ..introspection import context_length, embedding_rows, position_limit


def row_limits(model: nn.Module, tokenizer: PreTrainedTokenizerBase | None, max_length: int | None) -> Limits:
    """The model's limits, with its context as `max_length` unless that is given."""
    return Limits(max_length or context_length(model, tokenizer), position_limit(model), embedding_rows(model))
