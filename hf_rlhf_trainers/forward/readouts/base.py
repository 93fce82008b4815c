"""What every readout can do, and the passes that it is given to do it with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ...data.batches import TokenBatch, decoder_mask, token_mask
from ...distributed.collectives import all_reduce_max
from ...distributed.sharding import has_shards
from ...host import on_host, to_device, via_host
from ...introspection import Model, decoder_start, first_position, forward_parameters, unwrap_peft, virtual_tokens
from ...kernels.vocabulary import LogitRule
from ...packing.packed_batch import PackedBatch
from ...packing.padding import padding_last
from ..attention import AttentionBackend, packed_inputs
from ..patching import HeadPatch, LayerPatches, Wrapper
from ..pruning import Prunable
from ..splitting import Part

if TYPE_CHECKING:
    from ..probe import Probe

Result = TypeVar("Result")


@dataclass(frozen=True)
class ModelCall:
    """A model, and the way into it.

    Attributes:
        forward: Calls it through whatever DDP, DeepSpeed or FSDP put around it.
        in_lockstep: Whether other processes run the model too, and so must call its modules as often as this one.
        is_sharded: Whether it is `in_lockstep` and takes weights from those processes.
        logits: The model's rule, if its logits can be formed at labels alone.
        compiled: The wrappers that `torch_compile` asks for.
        pads_right: Whether `forward` saves work only on rows that are padded on the right.
        shares_prefixes: Whether `forward` computes the same for rows that start alike.
    """

    model: Model
    forward: Callable[..., Any]
    in_lockstep: bool = False
    is_sharded: bool = False
    logits: LogitRule | None = None
    compiled: Mapping[nn.Module, Wrapper] = field(default_factory=dict)
    pads_right: bool = False
    shares_prefixes: bool = False

    def for_any_process(self, holds: bool, device: torch.device) -> bool:
        """Whether that `holds` here or elsewhere, if all processes must call the model's modules alike."""
        return bool(all_reduce_max(holds, device)) if self.is_sharded else holds

    def sized_for(self, module: nn.Module, tokens: int, device: torch.device) -> int:
        """The number of tokens to chunk for, such that every process calls a sharded `module` equally often."""
        return all_reduce_max(tokens, device) if self.is_sharded and has_shards(module) else tokens

    def right_padded(self, batch: TokenBatch, pad_id: int = 0) -> dict[str, object]:
        """The model's inputs with all padding on the right, where positions start at 0 for every architecture."""
        mask, given = on_host(batch.attention_mask), batch.inputs.get("attention_mask")
        own = {"input_ids": on_host(batch.input_ids).masked_fill(~mask, pad_id)}
        own |= {"attention_mask": mask.long()} if given is not None and given.shape == mask.shape else {}
        inputs: dict[str, object] = {"attention_mask": given, **batch.extra_inputs}
        for name, value in inputs.items():
            is_other = name in own or name.startswith("decoder_")
            if isinstance(value, Tensor) and value.shape == mask.shape and not is_other:
                inputs[name] = padding_last(value, mask)
        moved = {name: to_device(padding_last(value, mask), batch.device) for name, value in own.items()}
        return inputs | moved | self.without_cache

    @property
    def without_cache(self) -> dict[str, object]:
        """The keyword that spares a pass its cache, if the model can do without one."""
        takes_it = "use_cache" in forward_parameters(self.model) and not virtual_tokens(self.model)
        return {"use_cache": False} if takes_it else {}

    def left_padded_positions(self, batch: TokenBatch) -> dict[str, Tensor]:
        """Count positions from each row's first token, as `generate` and the fast path do."""
        counts_from_zero = "position_ids" in forward_parameters(self.model) and first_position(self.model) == 0
        if batch.encoder_decoder or not counts_from_zero or on_host(batch.attention_mask)[:, 0].all():
            return {}
        return {"position_ids": (batch.attention_mask.cumsum(1) - 1).clamp(min=0)}


@dataclass(frozen=True)
class PackedPass:
    """A batch's distinct `tokens`, ready to go through a model. Every packed pass is a `run` of one of these."""

    call: ModelCall
    tokens: PackedBatch
    attention: AttentionBackend
    wrappers: Mapping[nn.Module, Wrapper] = field(default_factory=dict)
    more_inputs: Mapping[str, object] = field(default_factory=dict)
    prunable: Prunable = field(default_factory=Prunable)

    def distinct(self, states: Tensor) -> Tensor:
        """[1, N, ...] from `states` as the model has them."""
        return states

    def reading(self, tokens: Tensor) -> "PackedPass":
        """The same pass, but its final states are right only at these packed indices, which are on the host."""
        pruning = self.prunable.wrappers(unwrap_peft(self.call.model), self.tokens, tokens)
        return replace(self, wrappers={**self.wrappers, **pruning})

    def run(self, head: HeadPatch | None = None, **keywords: object) -> Mapping[str, Tensor]:
        """Return the model's output, or with a `head` what that reads."""
        model, length = self.call.model, self.tokens.input_ids.shape[1]
        inputs = {**packed_inputs(model, self.tokens, self.attention), **self.more_inputs, **keywords}
        with self.tokens.drawing(), nullcontext() if head is None else head.applied(model, length):
            patches = LayerPatches(model, self.wrappers, packs=True, compiled=self.call.compiled)
            return patches.call(self.call.forward, **inputs)


class PaddedPass:
    """A padded pass of these `inputs`, whose head gets the `batch`'s distinct tokens, as it would in a packed one."""

    def __init__(self, call: ModelCall, batch: TokenBatch, inputs: Mapping[str, Any]) -> None:
        self.call, self._inputs = call, inputs
        ids, mask, places = batch.input_ids, batch.attention_mask, token_mask(inputs)
        if batch.encoder_decoder:
            ids, mask, places = batch.labels, decoder_mask(batch.inputs), decoder_mask(batch.inputs)
        self.tokens = PackedBatch(ids, mask, call.shares_prefixes)
        self._index = self.tokens.index_in(places)

    def distinct(self, states: Tensor) -> Tensor:
        """[1, N, ...] from `states` as the model has them. Prompt tuning puts its own tokens in front."""
        return self._index.gather(states[:, states.shape[1] - self._index.tokens.shape[1] :])

    def reading(self, tokens: Tensor) -> Self:
        """A padded pass computes all tokens, whichever are read."""
        return self

    def run(self, head: HeadPatch) -> Mapping[str, Tensor]:
        """Return what the `head` reads."""
        with head._replace(forward=lambda states: head.forward(self.distinct(states))).applied(self.call.model, 1):
            return self.call.forward(**{**self._inputs, "return_dict": True})


class Readout(ABC, Generic[Result]):
    """One kind of result, and how to get it from a packed pass and from a padded one.

    Attributes:
        needs_model_output: The caller wants all that the model returns for the padded batch.
        reads_every_token: No part of a packed pass can be pruned for it.
    """

    needs_model_output = False
    reads_every_token = False

    def head(self, model: Model) -> nn.Module | None:
        """The module that maps each token's final state to this kind of output."""
        return None

    @abstractmethod
    def from_tokens(self, packed: PackedPass, batch: TokenBatch) -> Result:
        """Run the batch's distinct tokens."""

    def from_padded(self, call: ModelCall, batch: TokenBatch) -> Result:
        """Run the batch as the model itself would."""
        raise NotImplementedError(f"{type(self).__name__} needs a packed pass.")

    def in_parts(self, batch: TokenBatch, parts: Sequence[Part], run: Callable[[TokenBatch, Self], Result]) -> Result:
        """`run` the `parts` of a batch without gradient, and give the result of the whole."""
        raise NotImplementedError(f"{type(self).__name__} needs the whole batch.")

    def sample(self, model: Model, batch: TokenBatch) -> TokenBatch:
        """The batch to test the model with, given the usual one."""
        return batch

    def check_head(self, probe: "Probe") -> None:
        """Make one padded pass, and `require` that the model uses its head as `from_tokens` assumes."""
        self.from_padded(probe.call, probe.batch)

    def check_result(self, probe: "Probe", run: Callable[[], Result]) -> None:
        """`run` a strategy, last of all, and `require` whatever its final states do not show."""
        run()

    def allows_padding(self, probe: "Probe") -> bool:
        """Whether the result of a padded batch will do, or its rows have to run one by one."""
        return True

    def accept(self, model: Model, batch: TokenBatch) -> None:
        """Look at a batch before it runs, and raise if it has no result."""

    def fallback_reason(self, batch: TokenBatch) -> str | None:
        """Why this batch must run padded even on a model that can be packed, or None."""
        extras = sorted(batch.extra_inputs.keys() - {"decoder_input_ids", "decoder_attention_mask"})
        return f"the batch holds {', '.join(extras)}" if extras else None


def in_order(pieces: Sequence[Tensor], places: Sequence[Sequence[int]]) -> Tensor:
    """One tensor from `pieces` of it, given the `places` of each piece's entries."""
    order = torch.tensor([place for each in places for place in each]).argsort()
    return torch.cat(list(pieces)).index_select(0, to_device(order, pieces[0].device))


def decoder_inputs(model: Model, labels: Tensor) -> Tensor:
    """[rows, 1 + length] an encoder-decoder's start token, and then its `labels`, with its pad token for -100."""
    pad_id = getattr(model.config, "pad_token_id", None) or 0
    return via_host(lambda ids: pad(ids.masked_fill(ids < 0, pad_id), (1, 0), value=decoder_start(model)), labels)
