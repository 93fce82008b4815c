"""Labels that a model with frozen embeddings cannot learn."""

from typing import Any

import torch
from torch import Tensor, nn

from ...models.vocabulary import frozen_untrained_tokens
from .notices import NoticesMixin


class FrozenTokensMixin(NoticesMixin):
    """Says so at the first batch whose labels use a token with an embedding that was never trained, and is frozen."""

    _untrained_tokens: Tensor | None = None

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """Take a stock step."""
        if self._untrained_tokens is not None and isinstance(labels := inputs.get("labels"), Tensor):
            used = labels[torch.isin(labels, self._untrained_tokens.to(labels.device))].unique().tolist()
            if used:
                self._untrained_tokens = None
                self.warning_once(_notice(used, self._tokenizer), in_any_process=True)
        return super().training_step(model, inputs, num_items_in_batch)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        ids = frozen_untrained_tokens(self.model, self._tokenizer)
        self._untrained_tokens = torch.tensor(ids) if ids else None
        return prepared


def _notice(ids: list[int], tokenizer: Any) -> str:
    tokens = f" ({tokenizer.convert_ids_to_tokens(ids[:5])})" if tokenizer is not None else ""
    return (
        f"The labels use the token ids {ids[:5]}{tokens}, whose embeddings were never trained and are frozen, so the "
        "model can hardly learn them. Name such ids in the adapter's trainable_token_indices, or the embedding layers "
        "in its modules_to_save."
    )
