"""What every way of running a model shares: the choice of path, and the packed forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed.collectives import all_gather_objects, everywhere
from ..distributed.sharding import has_shards
from ..introspection import embedding_rows, is_encoder_decoder, is_peft_model, sample_batch, text_config, unwrap_peft
from ..kernels.attention.sdpa import selected_backend
from ..packing.packed_batch import PackedBatch
from ..packing.ring_slice import RingSlice
from .hooks import evaluating
from .patching import CausalMask, NotPackableError, model_inputs, packed_attention, repeat_in_backward
from .prompt_cache import PromptCache

Forward = Callable[..., Any]

# Rounding alone stays far below these shares of the states' spread; a wrong position or mask does not.
_FP32_TOLERANCE = 5e-3
_HALF_TOLERANCE = 0.1
_LARGEST_TOLERANCE = 0.4


@dataclass(frozen=True)
class ComputePath:
    """How a model's batches are computed.

    Attributes:
        fast: True if each distinct token is computed once; False if the padded batch is.
        reason: Why the plain path is taken. Empty on the fast path.
        row_by_row: Padding changes this model's results, so the plain path runs one row at a time.
    """

    fast: bool
    reason: str = ""
    row_by_row: bool = False

    @property
    def notice(self) -> str:
        """The line that is logged for the plain path."""
        return f"Computing padded batches instead of each token once, because {self.reason}."


class Runner(ABC):
    """Runs one model for one task, on the fast path if a test of that very model shows that it is exact.

    Methods take `wrapped`, the model inside whatever DDP, DeepSpeed or FSDP put around it, and call only that.

    Attributes:
        path: What `choose_path` found. It tests the model without a ring, so the next two are set after it.
        ring: The process group that shares each batch, or None.
        in_lockstep: Whether other processes run the model too, and so must make as many passes as this one.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.path: ComputePath | None = None
        self.ring: Any = None
        self.in_lockstep = False
        self._has_packed = False
        self._inputs_for = model_inputs

    def choose_path(self, wrapped: Forward, device: torch.device, objection: str | None = None) -> ComputePath:
        """Test the model with a few forward passes of a few dozen tokens, unless the caller has an `objection`."""
        self._device = device
        selected_backend()  # In the test, a mistyped name would pass for a fault of the model.
        reason = objection or self._evident_objection()
        if reason is None:
            with evaluating(self.model):
                reason = self._tested_objection(wrapped, device)
        self.path = ComputePath(reason is None, reason or "")
        return self.path

    def agree_on_path(self) -> ComputePath:
        """Take the most careful path that any process has found, since devices round differently. All must call it."""
        self.path = max(all_gather_objects(self.path), key=lambda path: (path.row_by_row, not path.fast))
        return self.path

    @contextmanager
    def filling(self, cache: PromptCache) -> Iterator[None]:
        """Have packed passes leave their keys and values in `cache`."""
        self._inputs_for = cache.filling_inputs
        try:
            yield
        finally:
            self._inputs_for = model_inputs

    @property
    @abstractmethod
    def head(self) -> nn.Module | None:
        """The module that maps each token's final state to the task's output."""

    @abstractmethod
    def _check_head(self, wrapped: Forward, input_ids: Tensor, attention_mask: Tensor) -> None:
        """Run the padded batch, then the packed one; raise `NotPackableError` if the head is used in another way."""

    def _holds(self, finding: Any) -> bool:
        """A sharded model's test makes collective calls, so all processes must take the same turns in it."""
        return everywhere(finding, self.model, self._device)

    def _layout(self, input_ids: Tensor, attention_mask: Tensor, share_prefixes: bool = True) -> PackedBatch:
        self._has_packed = True
        if self.ring is None:
            return PackedBatch(input_ids, attention_mask, share_prefixes)
        return RingSlice(input_ids, attention_mask, share_prefixes, self.ring)

    def _packed_forward(
        self, wrapped: Forward, layout: PackedBatch, read: Callable[[Tensor, Any], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """Run `layout` through the model, and return `read(the head's output, the model's output)`."""
        assert self.head is not None
        head_outputs: list[Tensor] = []

        def take_head_output(_head: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
            head_outputs.append(output)
            return output.new_zeros(1, layout.input_ids.shape[1], 1)  # For the rest of the model's forward.

        def replace_output(_model: nn.Module, _inputs: Any, output: Any) -> dict[str, Tensor]:
            return read(head_outputs.pop(), output)

        with ExitStack() as stack:
            stack.enter_context(packed_attention(self.model))
            stack.enter_context(layout.drawing())
            stack.enter_context(self.head.register_forward_hook(take_head_output))
            # The result leaves as the model's own output, because that is where DDP, ZeRO and FSDP hook backward.
            stack.enter_context(self.model.register_forward_hook(replace_output, prepend=True))
            results = wrapped(**self._inputs_for(layout))
        repeat_in_backward(self.model, results.values())
        return results

    def _evident_objection(self) -> str | None:
        if text_config(self.model) is None or embedding_rows(self.model) is None:
            return "the model is not a transformers text model"
        if is_encoder_decoder(self.model):
            return "the model is an encoder-decoder"
        if self.head is None:
            return "the model has no head that reads one token at a time, as a decoder's does"
        model = unwrap_peft(self.model)
        # The fast path stands in for the end of `forward`, and no sample shows all that foreign code does there.
        if not type(model).forward.__module__.startswith("transformers.") or "_loss_function" in vars(model):
            return "the model has a forward method or a loss function of its own"
        if is_peft_model(self.model):
            adapter = self.model.active_peft_config
            if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
                return "the adapter depends on where a row starts"
        return None

    def _tested_objection(self, wrapped: Forward, device: torch.device) -> str | None:
        input_ids, attention_mask = sample_batch(self.model, device)
        try:
            with self._head_inputs() as states:
                self._check_head(wrapped, input_ids, attention_mask)
            self._check_isolation(wrapped, input_ids, attention_mask)
            self._check_states(wrapped, PackedBatch(input_ids, attention_mask), attention_mask != 0, *states)
        except NotPackableError as error:
            return f"the model cannot be packed: {error}"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A model that nobody has seen can fail in any way; the plain path still works.
            if not self._has_packed and has_shards(self.model):
                raise  # The engine failed on a padded batch, and would say less about it a second time.
            if CausalMask.__name__ in str(error):
                return "the model cannot be packed: it applies the attention mask itself"
            return f"the model fails on packed input ({error!r:.200})"
        return None

    def _check_isolation(self, wrapped: Forward, input_ids: Tensor, attention_mask: Tensor) -> None:
        """Fill one row with NaN. However weak a leak between rows is, and in any precision, it carries that along."""
        layout = PackedBatch(input_ids, attention_mask, share_prefixes=False)
        poisoned = torch.zeros_like(layout.input_ids, dtype=torch.bool)
        poisoned[0, layout.token_index[1][attention_mask[1].bool()]] = True
        states = self._packed_states(
            wrapped, layout, lambda embedded: embedded.masked_fill(poisoned[..., None].to(embedded.device), torch.nan)
        )
        if not self._holds(torch.equal(states.isnan().any(-1).cpu(), poisoned.cpu())):
            raise NotPackableError("it mixes tokens outside attention")

    def _check_states(
        self, wrapped: Forward, layout: PackedBatch, real: Tensor, padded: Tensor, packed: Tensor
    ) -> None:
        """Packed states must equal the padded ones, and follow `position_ids`."""
        real = real.to(padded.device)
        index, expected = layout.token_index.to(padded.device)[real], padded[real].float()
        spread, tolerance = (expected - expected.mean(0)).norm(), self._tolerance()
        error = (packed[0, index] - expected).norm() / spread
        if tolerance == _HALF_TOLERANCE and not self._holds(error <= tolerance):
            # Some models, pythia among them, amplify rounding this much. One rounding step in the input shows it.
            nudged = self._packed_states(wrapped, layout, lambda embedded: embedded * (1 + 2**-7))
            amplified = 3 * float((nudged - packed)[0, index].float().norm() / spread)
            tolerance = min(max(amplified, tolerance), _LARGEST_TOLERANCE)
        if not self._holds(error <= tolerance):
            raise NotPackableError(f"its packed states differ from the padded ones by {error:.1%}")

        layout.position_ids = torch.zeros_like(layout.position_ids)
        if not self._holds(not torch.equal(packed, self._packed_states(wrapped, layout))):
            raise NotPackableError("it ignores position_ids")

    def _packed_states(
        self, wrapped: Forward, layout: PackedBatch, change: Callable[[Tensor], Tensor] = lambda embedded: embedded
    ) -> Tensor:
        """The final states [1, N, width] of `layout`, after a `change` to its token embeddings."""
        embedding = self.model.get_input_embeddings()
        with self._head_inputs() as states, embedding.register_forward_hook(lambda _, __, output: change(output)):
            self._packed_forward(wrapped, layout, lambda output, _: {"output": output})
        return states[0]

    def _tolerance(self) -> float:
        return _HALF_TOLERANCE if self.is_half_precision else _FP32_TOLERANCE

    @property
    def is_half_precision(self) -> bool:
        """Half precision can come from the weights, a quantiser or autocast, which accelerate puts inside `forward`."""
        device = next(self.model.parameters()).device.type
        autocast = torch.is_autocast_enabled(device) or hasattr(self.model, "_original_forward")
        return autocast or any(parameter.element_size() < 4 for parameter in self.model.parameters())

    @contextmanager
    def _head_inputs(self) -> Iterator[list[Tensor]]:
        """Collect what the head is given in each pass."""
        assert self.head is not None
        states: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _head, inputs: states.append(inputs[0])):
            yield states
