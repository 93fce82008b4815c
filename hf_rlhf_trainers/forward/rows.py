"""What the runners that read a number from each row or token share: results that padding cannot change."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..distributed.collectives import all_reduce_max
from ..introspection import check_token_ids, forward_parameters, is_encoder_decoder, sample_batch, virtual_tokens
from ..packing.padding import at_last_token, padding_last
from .hooks import evaluating
from .pad_token import PadKeeper
from .runner import ComputePath, Forward, Runner


class RowRunner(Runner):
    """Runs a batch packed, padded on the right, or row by row, whichever is the cheapest that is exact.

    Args:
        model: The model.
        pad_keeper: If given, keeps the pad token such that the stock classifier would give the same scores.
    """

    def __init__(self, model: Any, pad_keeper: PadKeeper | None = None) -> None:
        super().__init__(model)
        self._pad_keeper = pad_keeper
        self._accepted = forward_parameters(model)

    def choose_path(self, wrapped: Forward, device: torch.device, objection: str | None = None) -> ComputePath:
        """Choose as `Runner` does; on the plain path, also find out whether padding changes this model's scores."""
        path = super().choose_path(wrapped, device, objection)
        if not path.fast and not self._padding_is_harmless(wrapped, device):
            reason = f"{path.reason}; padding changes its scores, so rows run one by one"
            path = self.path = replace(path, reason=reason, row_by_row=True)
        return path

    def extra_inputs(self, batch: Mapping[str, Any]) -> list[str]:
        """The model's inputs in `batch` besides ids and mask. A batch that has any takes the plain path."""
        return sorted(self._accepted.intersection(batch) - {"input_ids", "attention_mask", "labels"})

    def scores(self, wrapped: Forward, batch: Mapping[str, Any]) -> Tensor:
        """Score `input_ids` [rows, width] under an `attention_mask` with padding on either side; [rows] in fp32."""
        input_ids, real = batch["input_ids"], batch["attention_mask"] != 0
        extra = {name: batch[name] for name in self.extra_inputs(batch)}
        return self._row_scores(self.run(wrapped, input_ids, real, extra), real, extra)

    def run(self, wrapped: Forward, input_ids: Tensor, real: Tensor, extra: Mapping[str, Any]) -> Tensor:
        """The runner's result for `input_ids` [rows, width], whose tokens are where `real` is true."""
        assert self.path is not None, "choose_path comes first"
        if not real.any(1).all():
            raise ValueError("A row of the batch has no tokens, so it has no score.")
        check_token_ids(self.model, input_ids[real])
        if self._pad_keeper is not None:
            self._pad_keeper.see(at_last_token(input_ids, real).tolist())
        if self.path.fast and not extra:
            return self._packed(wrapped, input_ids, real)
        return (self._row_by_row if self.path.row_by_row else self._padded)(wrapped, input_ids, real, extra)

    @abstractmethod
    def _packed(self, wrapped: Forward, input_ids: Tensor, real: Tensor) -> Tensor:
        """The result on the fast path."""

    @abstractmethod
    def _padded(self, wrapped: Forward, input_ids: Tensor, real: Tensor, extra: Mapping[str, Any]) -> Tensor:
        """The result on the plain path."""

    def _row_scores(self, result: Tensor, real: Tensor, extra: Mapping[str, Any]) -> Tensor:
        """[rows] from a result."""
        return result

    def _right_padded(self, input_ids: Tensor, real: Tensor, extra: Mapping[str, Any]) -> dict[str, Any]:
        """The model's inputs with all padding on the right, where positions start at 0 for every architecture."""
        pad_id = 0 if self._pad_keeper is None else self._pad_keeper.pad_id
        inputs = {"input_ids": input_ids.masked_fill(~real, pad_id), "attention_mask": real.long(), **extra}
        for name, value in inputs.items():
            if isinstance(value, Tensor) and value.shape == real.shape and not name.startswith("decoder_"):
                inputs[name] = padding_last(value, real)
        if "use_cache" in self._accepted and not virtual_tokens(self.model):
            inputs["use_cache"] = False
        return inputs

    def _row_by_row(self, wrapped: Forward, input_ids: Tensor, real: Tensor, extra: Mapping[str, Any]) -> Tensor:
        def run(row: slice) -> Tensor:
            row_extra = {name: value[row] if isinstance(value, Tensor) else value for name, value in extra.items()}
            return self._padded(wrapped, input_ids[row], real[row], row_extra)

        rows = len(input_ids)
        passes = all_reduce_max(rows, input_ids.device) if self.in_lockstep else rows
        # Spare passes repeat the last row. They stay in the graph, since backward must make as many calls too.
        return torch.cat([run(slice(min(row, rows - 1), row + 1)) for row in range(passes)])[:rows]

    def _padding_is_harmless(self, wrapped: Forward, device: torch.device) -> bool:
        input_ids, attention_mask = sample_batch(self.model, device)
        real, eos = attention_mask != 0, getattr(self.model.config, "eos_token_id", None)
        if is_encoder_decoder(self.model) and isinstance(eos, int):  # Stock classifiers refuse rows without one.
            input_ids[torch.arange(len(real)), real.sum(1) - 1] = eos
        with evaluating(self.model):
            together, alone = (run(wrapped, input_ids, real, {}) for run in (self._padded, self._row_by_row))
        # A new head gives all rows much the same score, and rounding follows the size of that score.
        scale = max((alone - alone.mean()).norm(), alone.norm() / 5)
        return self._holds((together - alone).norm() <= self._tolerance() * scale)
