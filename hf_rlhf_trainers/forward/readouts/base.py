"""What every readout can do, and the passes that it is given to do it with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ...data.batches import TokenBatch
from ...distributed.collectives import all_reduce_max
from ...distributed.sharding import has_shards
from ...introspection import Model, decoder_start, first_position, forward_parameters, virtual_tokens
from ...packing.packed_batch import PackedBatch
from ...packing.padding import padding_last
from ..attention import AttentionBackend, packed_inputs
from ..patching import HeadPatch, patch_backward, patch_pass

if TYPE_CHECKING:
    from ..probe import Probe

Result = TypeVar("Result")


@dataclass(frozen=True)
class ModelCall:
    """A model, and the way into it.

    Attributes:
        forward: Calls it through whatever DDP, DeepSpeed or FSDP put around it.
        in_lockstep: Whether other processes run the model too, and so must call its modules as often as this one.
    """

    model: Model
    forward: Callable[..., Any]
    in_lockstep: bool = False

    def sized_for(self, module: nn.Module, tokens: int, device: torch.device) -> int:
        """The number of tokens to chunk for, such that every process calls a sharded `module` equally often."""
        return all_reduce_max(tokens, device) if self.in_lockstep and has_shards(module) else tokens

    def right_padded(self, batch: TokenBatch, pad_id: int = 0) -> dict[str, object]:
        """The model's inputs with all padding on the right, where positions start at 0 for every architecture."""
        mask, given = batch.attention_mask, batch.inputs.get("attention_mask")
        inputs: dict[str, object] = {"input_ids": batch.input_ids.masked_fill(~mask, pad_id), **batch.extra_inputs}
        inputs["attention_mask"] = mask.long() if given is not None and given.shape == mask.shape else given
        for name, value in inputs.items():
            if isinstance(value, Tensor) and value.shape == mask.shape and not name.startswith("decoder_"):
                inputs[name] = padding_last(value, mask)
        if "use_cache" in forward_parameters(self.model) and not virtual_tokens(self.model):
            inputs["use_cache"] = False
        return inputs

    def left_padded_positions(self, batch: TokenBatch) -> dict[str, Tensor]:
        """Count positions from each row's first token, as `generate` and the fast path do."""
        counts_from_zero = "position_ids" in forward_parameters(self.model) and first_position(self.model) == 0
        if batch.encoder_decoder or not counts_from_zero or batch.attention_mask[:, 0].all():
            return {}
        return {"position_ids": (batch.attention_mask.cumsum(1) - 1).clamp(min=0)}


@dataclass(frozen=True)
class PackedPass:
    """A batch's distinct `tokens`, ready to go through a model. Every packed pass is a `run` of one of these."""

    call: ModelCall
    tokens: PackedBatch
    attention: AttentionBackend
    more_inputs: Mapping[str, object] = field(default_factory=dict)

    def run(self, head: HeadPatch | None = None, **keywords: object) -> Mapping[str, Tensor]:
        """Return the model's output, or with a `head` what that reads."""
        inputs = {**packed_inputs(self.tokens, self.attention), **self.more_inputs, **keywords}
        with patch_pass(self.call.model, self.tokens, head):
            output = self.call.forward(**inputs)
        patch_backward(self.call.model, [value for value in output.values() if isinstance(value, Tensor)])
        return output


class Readout(ABC, Generic[Result]):
    """One kind of result, and how to get it from a packed pass and from a padded one.

    Attributes:
        needs_model_output: The caller wants all that the model returns for the padded batch.
    """

    needs_model_output = False

    def head(self, model: Model) -> nn.Module | None:
        """The module that maps each token's final state to this kind of output."""
        return None

    @abstractmethod
    def from_packed(self, packed: PackedPass, batch: TokenBatch) -> Result:
        """Run the batch's distinct tokens."""

    def from_padded(self, call: ModelCall, batch: TokenBatch) -> Result:
        """Run the batch as the model itself would."""
        raise NotImplementedError(f"{type(self).__name__} needs a packed pass.")

    def check_head(self, probe: "Probe") -> None:
        """Make a padded pass and then a packed one, and `require` that the model uses its head as this assumes."""
        self.from_padded(probe.call, probe.batch)
        probe.run_packed(self)

    def allows_padding(self, probe: "Probe") -> bool:
        """Whether the result of a padded batch will do, or its rows have to run one by one."""
        return True

    def accept(self, model: Model, batch: TokenBatch) -> None:
        """Look at a batch before it runs, and raise if it has no result."""

    def fallback_reason(self, batch: TokenBatch) -> str | None:
        """Why this batch must run padded even on a model that can be packed, or None."""
        return f"the batch holds {', '.join(sorted(batch.extra_inputs))}" if batch.extra_inputs else None


def decoder_inputs(model: Model, labels: Tensor) -> Tensor:
    """[rows, 1 + length] an encoder-decoder's start token, and then its `labels`, with 0 at padding."""
    return pad(labels.clamp(min=0), (1, 0), value=decoder_start(model))
