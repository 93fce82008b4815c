"""The padded batch, with nothing but `torch_compile` changing anything below the head."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...data.batches import TokenBatch
from ...distributed.collectives import all_reduce_max
from ..patching import LayerPatches
from ..readouts.base import ModelCall, Readout, Result


def padded(call: ModelCall, batch: TokenBatch, readout: Readout[Result]) -> Result:
    """The padded batch in one pass."""
    if call.compiled:
        call = replace(call, forward=partial(LayerPatches(call.model, compiled=call.compiled).call, call.forward))
    return readout.from_padded(call, batch)


def row_by_row(call: ModelCall, batch: TokenBatch, readout: Readout[Tensor]) -> Tensor:
    """A pass for each row, for a model whose results padding would change."""

    def run(row: slice) -> Tensor:
        inputs = {name: value[row] if isinstance(value, Tensor) else value for name, value in batch.inputs.items()}
        return padded(call, replace(batch, inputs=inputs), readout)

    rows = len(batch.input_ids)
    passes = all_reduce_max(rows, batch.input_ids.device) if call.in_lockstep else rows
    # Spare passes repeat the last row. They stay in the graph, since backward must make as many calls too.
    return torch.cat([run(slice(min(row, rows - 1), row + 1)) for row in range(passes)])[:rows]
