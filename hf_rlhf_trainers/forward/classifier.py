"""A stock sequence classifier's score for each row, read at the row's last attended token."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..introspection import unwrap_peft, virtual_tokens
from ..packing.padding import at_last_token
from .patching import NotPackableError
from .rows import RowRunner
from .runner import Forward


class ClassifierRunner(RowRunner):
    """Its result is the scores [rows]."""

    @property
    def head(self) -> nn.Module | None:
        """The decoder's per-token score layer."""
        return getattr(unwrap_peft(self.model), "score", None)

    def _packed(self, wrapped: Forward, input_ids: Tensor, real: Tensor) -> Tensor:
        packed = self._layout(input_ids, real)
        last_tokens = at_last_token(packed.token_index, real)

        def read(token_scores: Tensor, _output: Any) -> dict[str, Tensor]:
            return {"scores": packed.joined(token_scores.to(last_tokens.device))[0, last_tokens, 0].float()}

        return self._packed_forward(wrapped, packed, read)["scores"]

    def _padded(self, wrapped: Forward, input_ids: Tensor, real: Tensor, extra: Mapping[str, Any]) -> Tensor:
        output = wrapped(**self._right_padded(input_ids, real, extra))
        return (output["logits"] if isinstance(output, Mapping) else output[0])[:, 0].float()

    def _padding_is_harmless(self, wrapped: Forward, device: torch.device) -> bool:
        if virtual_tokens(self.model) and self.head is not None:
            return False  # Given embeddings instead of ids, a stock decoder reads the last position, padding or not.
        return super()._padding_is_harmless(wrapped, device)

    def _check_head(self, wrapped: Forward, input_ids: Tensor, attention_mask: Tensor) -> None:
        assert self.head is not None
        real, head_outputs = attention_mask != 0, []
        with self.head.register_forward_hook(lambda _head, _inputs, output: head_outputs.append(output)):
            scores = self._padded(wrapped, input_ids, real, {})
        token_scores = head_outputs[0][..., 0].float().to(scores.device)
        if not self._holds(token_scores.shape == real.shape and torch.equal(scores, at_last_token(token_scores, real))):
            raise NotPackableError("its score is not its head's output at the last token")
        self._packed(wrapped, input_ids, real)
