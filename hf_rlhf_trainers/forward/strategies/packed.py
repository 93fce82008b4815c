"""A batch as one sequence of its distinct tokens."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from ...data.batches import TokenBatch
from ...kernels.attention.sdpa import attend
from ...packing.packed_batch import PackedBatch
from ..attention import AttentionBackend
from ..pruning import Prunable
from ..readouts.base import ModelCall, PackedPass, Readout, Result
from .mixers import Mixer, mixer_wrappers


@dataclass(frozen=True)
class Packed:
    """The strategy.

    Attributes:
        pack: From `input_ids`, `attention_mask` and `share_prefixes` to the tokens that this process computes.
        attention: Computes attention over those.
        more_inputs: Further keywords for the model, given those tokens.
        mixers: How to run the layers that need rows, by the names of their classes.
        least_saving: As for `plan_branches`.
        prunable: The modules to run only at the tokens that are read.
    """

    pack: Callable[[Tensor, Tensor, bool], PackedBatch] = PackedBatch
    attention: AttentionBackend = attend
    more_inputs: Callable[[PackedBatch], Mapping[str, object]] = lambda _tokens: {}
    mixers: Mapping[str, Mixer] = field(default_factory=dict)
    least_saving: int | None = None
    prunable: Prunable = field(default_factory=Prunable)

    def __call__(self, call: ModelCall, batch: TokenBatch, readout: Readout[Result]) -> Result:
        tokens = batch.packed(self.pack)
        wrappers = mixer_wrappers(call, tokens, self.mixers, self.least_saving)
        packed = PackedPass(call, tokens, self.attention, wrappers, self.more_inputs(tokens), self.prunable)
        return readout.from_tokens(packed, batch)
