"""A batch without gradient, in as many passes as a budget of tokens asks for."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.batches import TokenBatch, decoder_mask, token_mask
from ..data.branches import cut
from ..host import on_host, via_host
from ..packing.budget import PackedPlanner, PaddedPlanner, PassPlanner, Unit
from .paths import ComputePath


class Part(NamedTuple):
    """Some `examples` of a batch, their `rows`, and the `batch` of those."""

    examples: list[int]
    rows: list[int]
    batch: TokenBatch


def token_rows(inputs: Mapping[str, Tensor], encoder_decoder: bool) -> list[np.ndarray]:
    """Each row's real tokens. An encoder-decoder's are followed by its decoder's."""
    ids, mask = on_host(inputs["input_ids"]).long(), on_host(token_mask(inputs))
    if encoder_decoder and (labels := inputs.get("labels")) is not None:
        ids, mask = torch.cat([ids, on_host(labels)], 1), torch.cat([mask, on_host(decoder_mask(inputs))], 1)
    return [row[attended] for row, attended in zip(ids.numpy(), mask.numpy(), strict=True)]


def pass_planner(units: Sequence[Unit], is_packed: bool, share_prefixes: bool) -> PassPlanner:
    """What counts tokens as a pass holds them."""
    return PackedPlanner(units, share_prefixes) if is_packed else PaddedPlanner(units)


class BatchSplitter:
    """Divides a batch between its `groups`, or else between its examples.

    Attributes:
        planner: For those units.
    """

    def __init__(self, batch: TokenBatch, path: ComputePath) -> None:
        self._batch, rows = batch, token_rows(batch.inputs, batch.encoder_decoder)
        counts = [1] * len(rows) if batch.branch_counts is None else on_host(batch.branch_counts).tolist()
        self._rows: list[range] = cut(range(len(rows)), counts)
        groups = np.arange(len(counts)) if batch.groups is None else batch.groups.numpy()
        self._examples = [np.flatnonzero(groups == group).tolist() for group in np.unique(groups)]
        units = [[rows[row] for example in each for row in self._rows[example]] for each in self._examples]
        self.planner = pass_planner(units, path.fast, batch.share_prefixes)

    @property
    def indivisible_input(self) -> str | None:
        """The name of an input that has no entry for each row, such as images, or None."""
        rows, inputs = len(self._batch.input_ids), self._batch.extra_inputs
        return next((name for name, each in inputs.items() if getattr(each, "shape", ())[:1] != (rows,)), None)

    def part(self, units: Sequence[int]) -> Part:
        """Those units, without the padding at the end that only others need."""
        batch, examples = self._batch, sorted(example for unit in units for example in self._examples[unit])
        rows = [row for example in examples for row in self._rows[example]]
        width = int(on_host(batch.attention_mask)[rows].any(0).nonzero().max()) + 1

        is_regular = batch.inputs.get("labels") is None or not batch.irregularity  # Or padding may have labels.

        def taken(name: str, values: Tensor) -> Tensor:
            is_decoders = name.startswith("decoder_") or (name == "labels" and batch.encoder_decoder)
            is_cut = values.shape == batch.input_ids.shape and not is_decoders and is_regular
            return via_host(lambda each: each[rows, :width] if is_cut else each[rows], values)

        inputs = {name: taken(name, values) for name, values in batch.inputs.items() if values is not None}
        counts = None if batch.branch_counts is None else via_host(lambda each: each[examples], batch.branch_counts)
        return Part(examples, rows, TokenBatch(inputs, batch.encoder_decoder, {}, batch.share_prefixes, counts))
