"""A sequence classifier's score for each row, read at the row's last attended token."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..packing.interface import NotPackableError
from ..packing.layout import Layout
from .anatomy import check_token_ids, forward_parameters, is_encoder_decoder, text_config, virtual_tokens, without_peft
from .pad_token import separate_pad_token
from .runner import ComputePath, Runner, evaluating, sample_batch


class ScoreRunner(Runner):
    """Scores padded batches, and keeps the pad token such that the stock class would give the same scores."""

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        super().__init__(model)
        self.tokenizer = tokenizer
        self._final_ids: set[int] = set()
        self._pad_id = separate_pad_token(model, tokenizer, self._final_ids)
        self._tolerates_padding = True
        self._accepted = forward_parameters(model)

    @property
    def head(self) -> nn.Module | None:
        """The decoder's per-token score layer."""
        return getattr(without_peft(self.model), "score", None)

    def choose_path(self, wrapped: nn.Module, device: torch.device, objection: str | None = None) -> ComputePath:
        """Choose as `Runner` does; on the plain path, also find out whether padding changes this model's scores."""
        path = super().choose_path(wrapped, device, objection)
        if not path.fast and not self._padding_is_harmless(wrapped, device):
            self._tolerates_padding = False
            path = self.path = ComputePath(False, f"{path.reason}; padding changes its scores, so rows run one by one")
        return path

    def extra_inputs(self, batch: Mapping[str, Any]) -> list[str]:
        """The model's inputs in `batch` besides ids and mask. A batch that has any takes the plain path."""
        return sorted(self._accepted.intersection(batch) - {"input_ids", "attention_mask", "labels"})

    def scores(self, wrapped: nn.Module, batch: Mapping[str, Any]) -> Tensor:
        """Score `input_ids` [rows, width] under an `attention_mask` with padding on either side; [rows] in fp32."""
        assert self.path is not None, "choose_path comes first"
        input_ids, real = batch["input_ids"], batch["attention_mask"] != 0
        if not real.any(1).all():
            raise ValueError("A row of the batch has no tokens, so it has no score.")
        check_token_ids(self.model, input_ids[real])
        self._final_ids.update(_at_last_token(input_ids, real).tolist())
        if self._pad_id in self._final_ids or self._pad_id != text_config(self.model).pad_token_id:
            self._pad_id = separate_pad_token(self.model, self.tokenizer, self._final_ids)

        extra = {name: batch[name] for name in self.extra_inputs(batch)}
        if self.path.fast and not extra:
            return self._packed_scores(wrapped, input_ids, real)
        if self._tolerates_padding:
            return self._padded_scores(wrapped, input_ids, real, extra)
        return self._single_scores(wrapped, input_ids, real, extra)

    def _packed_scores(self, wrapped: nn.Module, input_ids: Tensor, real: Tensor) -> Tensor:
        layout = Layout(input_ids, real)
        last_tokens = _at_last_token(layout.token_index, real)

        def read(token_scores: Tensor, _output: Any) -> dict[str, Tensor]:
            return {"scores": token_scores.to(last_tokens.device)[0, last_tokens, 0].float()}

        return self._packed_forward(wrapped, layout, read)["scores"]

    def _padded_scores(self, wrapped: nn.Module, input_ids: Tensor, real: Tensor, extra: Mapping[str, Any]) -> Tensor:
        # With all padding on the right, positions start at 0 and the stock pooling finds the last token.
        order = (~real).byte().argsort(dim=1, stable=True)[:, : int(real.sum(1).max())]
        inputs = {"input_ids": input_ids.masked_fill(~real, self._pad_id), "attention_mask": real.long(), **extra}
        for name, value in inputs.items():
            if isinstance(value, Tensor) and value.shape == real.shape:
                inputs[name] = value.gather(1, order)
        if "use_cache" in self._accepted and not virtual_tokens(self.model):
            inputs["use_cache"] = False
        output = wrapped(**inputs)
        return (output["logits"] if isinstance(output, Mapping) else output[0])[:, 0].float()

    def _single_scores(self, wrapped: nn.Module, input_ids: Tensor, real: Tensor, extra: Mapping[str, Any]) -> Tensor:
        def score(row: slice) -> Tensor:
            row_extra = {name: value[row] if isinstance(value, Tensor) else value for name, value in extra.items()}
            return self._padded_scores(wrapped, input_ids[row], real[row], row_extra)

        return torch.cat([score(slice(row, row + 1)) for row in range(len(input_ids))])

    def _padding_is_harmless(self, wrapped: nn.Module, device: torch.device) -> bool:
        if virtual_tokens(self.model) and self.head is not None:
            return False  # Given embeddings instead of ids, a stock decoder reads the last position, padding or not.
        input_ids, attention_mask = sample_batch(self.model, device)
        real = attention_mask != 0
        if is_encoder_decoder(self.model):  # These read their score at EOS, and refuse rows without one.
            input_ids[torch.arange(len(real)), real.sum(1) - 1] = self.model.config.eos_token_id
        with evaluating(self.model):
            together = self._padded_scores(wrapped, input_ids, real, {})
            alone = self._single_scores(wrapped, input_ids, real, {})
        # A new head gives all rows much the same score, and rounding follows the size of that score.
        scale = max((alone - alone.mean()).norm(), alone.norm() / 5)
        return bool((together - alone).norm() <= self._tolerance() * scale)

    def _check_head(self, wrapped: nn.Module, input_ids: Tensor, attention_mask: Tensor) -> None:
        assert self.head is not None
        real, head_outputs = attention_mask != 0, []
        with self.head.register_forward_hook(lambda _head, _inputs, output: head_outputs.append(output)):
            scores = self._padded_scores(wrapped, input_ids, real, {})
        token_scores = head_outputs[0][..., 0].float().to(scores.device)
        if token_scores.shape != real.shape or not torch.equal(scores, _at_last_token(token_scores, real)):
            raise NotPackableError("its score is not its head's output at the last token")
        self._packed_scores(wrapped, input_ids, real)


def _at_last_token(values: Tensor, real: Tensor) -> Tensor:
    """Pick from `values` [rows, width] at the last position where `real` [rows, width] is true."""
    last = (real * torch.arange(real.shape[1], device=real.device)).argmax(1, keepdim=True)
    return values.gather(1, last).squeeze(1)
