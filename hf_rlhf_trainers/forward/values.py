"""The output of a head of ours at every token."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..introspection import decoder_start, is_encoder_decoder
from ..packing.packed_batch import PackedBatch
from ..packing.padding import at_last_token, in_place_of, padding_last
from .patching import model_inputs, packed_attention, repeat_in_backward
from .rows import RowRunner
from .runner import Forward


class ValueRunner(RowRunner):
    """Runs a `ModelWithHead`. Its result is the values [rows, width], in the input's places and 0 at padding.

    An encoder-decoder's values belong to `decoder_input_ids`. Without those its decoder reads the input too, shifted
    by its start token, as in the stock classifiers.
    """

    @property
    def head(self) -> nn.Module:
        """The model's value or reward head."""
        return self.model.head

    def _row_scores(self, result: Tensor, real: Tensor, extra: Mapping[str, Any]) -> Tensor:
        return at_last_token(result, valued_tokens(real, extra))

    def _packed(self, wrapped: Forward, input_ids: Tensor, real: Tensor) -> Tensor:
        packed = self._layout(input_ids, real)
        values = self._packed_forward(wrapped, packed, lambda values, _output: {"value": values})["value"]
        return packed.joined(values.to(real.device))[0, packed.token_index].masked_fill(~real, 0)

    def _padded(self, wrapped: Forward, input_ids: Tensor, real: Tensor, extra: Mapping[str, Any]) -> Tensor:
        inputs, valued = self._right_padded(input_ids, real, extra), valued_tokens(real, extra)
        if "decoder_input_ids" in extra:
            decoder_ids = extra["decoder_input_ids"].masked_fill(~valued, 0)
            inputs["decoder_input_ids"] = padding_last(decoder_ids, valued)
            inputs["decoder_attention_mask"] = padding_last(valued.long(), valued)
        elif is_encoder_decoder(self.model):
            start = torch.full_like(inputs["input_ids"][:, :1], decoder_start(self.model))
            inputs["decoder_input_ids"] = torch.cat([start, inputs["input_ids"][:, :-1]], dim=1)
        return in_place_of(valued, wrapped(**inputs, values_only=True)["value"].to(real.device))

    def _packed_forward(
        self, wrapped: Forward, packed: PackedBatch, read: Callable[[Tensor, Any], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        with packed_attention(self.model), packed.drawing():
            output = wrapped(**model_inputs(packed), values_only=True)
        repeat_in_backward(self.model, [output["value"]])
        return read(output["value"], output)

    def _check_head(self, wrapped: Forward, input_ids: Tensor, attention_mask: Tensor) -> None:
        self._padded(wrapped, input_ids, attention_mask != 0, {})
        self._packed(wrapped, input_ids, attention_mask != 0)


def valued_tokens(real: Tensor, extra: Mapping[str, Any]) -> Tensor:
    """Where there are values: at the decoder's real tokens if it has an input of its own, or else at `real`."""
    if "decoder_input_ids" not in extra:
        return real
    mask = extra.get("decoder_attention_mask")
    return torch.ones_like(extra["decoder_input_ids"], dtype=torch.bool) if mask is None else mask != 0
