"""The runner that scores a model's rows."""

from typing import Any

from ..introspection import is_language_model
from ..wrapper import ModelWrapper
from .classifier import ClassifierRunner
from .pad_token import PadKeeper
from .rows import RowRunner
from .values import ValueRunner


def scoring_runner(model: Any, tokenizer: Any) -> RowRunner:
    """The runner for a stock classifier or for a model with a head of ours."""
    if not isinstance(model, ModelWrapper):
        return ClassifierRunner(model, PadKeeper(model, tokenizer))
    # No classifier opens a language model's folder, and its pad token is `generate`'s business.
    return ValueRunner(model, None if is_language_model(model) else PadKeeper(model, tokenizer))
