"""The ways in which a batch can go through a model. Each gives what the model makes of each row alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..data.batches import TokenBatch
from ..distributed.collectives import all_reduce_max
from ..kernels.attention.sdpa import attend
from ..packing.packed_batch import PackedBatch
from .attention import AttentionBackend
from .readouts.base import ModelCall, PackedPass, Readout, Result


@dataclass(frozen=True)
class Packed:
    """Each distinct token once.

    Attributes:
        pack: From `input_ids`, `attention_mask` and `share_prefixes` to the tokens that this process computes.
        attention: Computes attention over those.
        more_inputs: Further keywords for the model, given those tokens.
    """

    pack: Callable[[Tensor, Tensor, bool], PackedBatch] = PackedBatch
    attention: AttentionBackend = attend
    more_inputs: Callable[[PackedBatch], Mapping[str, object]] = lambda _tokens: {}

    def __call__(self, call: ModelCall, batch: TokenBatch, readout: Readout[Result]) -> Result:
        tokens = self.pack(batch.input_ids, batch.attention_mask, batch.share_prefixes)
        return readout.from_packed(PackedPass(call, tokens, self.attention, self.more_inputs(tokens)), batch)


def padded(call: ModelCall, batch: TokenBatch, readout: Readout[Result]) -> Result:
    """The padded batch in one pass."""
    return readout.from_padded(call, batch)


def row_by_row(call: ModelCall, batch: TokenBatch, readout: Readout[Tensor]) -> Tensor:
    """A pass for each row, for a model whose results padding would change."""

    def run(row: slice) -> Tensor:
        inputs = {name: value[row] if isinstance(value, Tensor) else value for name, value in batch.inputs.items()}
        return readout.from_padded(call, replace(batch, inputs=inputs))

    rows = len(batch.input_ids)
    passes = all_reduce_max(rows, batch.input_ids.device) if call.in_lockstep else rows
    # Spare passes repeat the last row. They stay in the graph, since backward must make as many calls too.
    return torch.cat([run(slice(min(row, rows - 1), row + 1)) for row in range(passes)])[:rows]
