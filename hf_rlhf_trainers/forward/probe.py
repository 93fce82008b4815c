"""The test of a model: whether packing is exact for it, shown by a few passes of a few dozen tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from ..data.batches import TokenBatch
from ..distributed.collectives import everywhere
from ..distributed.sharding import has_shards
from ..introspection import embedding_rows, is_encoder_decoder, is_peft_model, sample_batch, text_config, unwrap_peft
from ..kernels.attention.sdpa import selected_backend
from ..kernels.cross_entropy import IGNORE_INDEX
from ..packing.packed_batch import PackedBatch
from .attention import AttentionBackend, CausalMask, NotPackableError
from .hooks import evaluating
from .readouts.base import ModelCall, PackedPass, Readout, Result

# Rounding alone stays far below these shares of the states' spread; a wrong position or mask does not.
_FP32_TOLERANCE = 5e-3
_HALF_TOLERANCE = 0.1
_LARGEST_TOLERANCE = 0.4


class Probe:
    """Tests a model with the readout, the attention and the very pass that it will be used with."""

    def __init__(self, call: ModelCall, attention: AttentionBackend, device: torch.device) -> None:
        self.call, self._attention, self._device = call, attention, device
        self._has_packed = False

    @cached_property
    def batch(self) -> TokenBatch:
        """Unequal rows, some of which share a prefix, labelled on all their tokens."""
        input_ids, mask = sample_batch(self.call.model, self._device)
        labels = input_ids.masked_fill(mask == 0, IGNORE_INDEX)
        return TokenBatch({"input_ids": input_ids, "attention_mask": mask, "labels": labels})

    @property
    def tolerance(self) -> float:
        """The relative error that rounding explains."""
        return _HALF_TOLERANCE if is_half_precision(self.call.model) else _FP32_TOLERANCE

    def holds(self, finding: Tensor | bool) -> bool:
        """A sharded model's test makes collective calls, so all processes must take the same turns in it."""
        return everywhere(bool(finding), self.call.model, self._device)

    def require(self, finding: Tensor | bool, otherwise: str) -> None:
        """End the test with that reason, unless the `finding` holds."""
        if not self.holds(finding):
            raise NotPackableError(otherwise)

    def run_packed(self, readout: Readout[Result], tokens: PackedBatch | None = None) -> Result:
        """A packed pass of `batch`, as these `tokens` if they are given."""
        self._has_packed = True
        return readout.from_packed(PackedPass(self.call, tokens or self._pack(), self._attention), self.batch)

    def fallback_reason(self, readout: Readout[Result]) -> str | None:
        """Why the model cannot be packed, or None."""
        selected_backend()  # Below, a mistyped name would pass for a fault of the model.
        model = self.call.model
        if text_config(model) is None or embedding_rows(model) is None:
            return "the model is not a transformers text model"
        if is_encoder_decoder(model):
            return "the model is an encoder-decoder"
        if (head := readout.head(model)) is None:
            return "the model has no head that reads one token at a time, as a decoder's does"
        inner = unwrap_peft(model)
        # A packed pass replaces the end of `forward`, and no sample shows all that foreign code does there.
        if not type(inner).forward.__module__.startswith("transformers.") or "_loss_function" in vars(inner):
            return "the model has a forward method or a loss function of its own"
        adapter = getattr(model, "active_peft_config", None) if is_peft_model(model) else None
        if adapter is not None and (adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None)):
            return "the adapter depends on where a row starts"
        with evaluating(model):
            return self._tested_reason(readout, head)

    def _tested_reason(self, readout: Readout[Result], head: nn.Module) -> str | None:
        embedding = unwrap_peft(self.call.model).get_input_embeddings()

        def states_of(tokens: PackedBatch, change: Callable[[Tensor], Tensor]) -> Tensor:
            """The final states [1, N, width] of `tokens`, after a `change` to their embeddings."""
            with _inputs_of(head) as states, embedding.register_forward_hook(lambda _, __, output: change(output)):
                self.run_packed(readout, tokens)
            return states[0]

        try:
            with _inputs_of(head) as states:
                readout.check_head(self)
            self._check_isolation(states_of)
            self._check_states(states_of, *states)
        except NotPackableError as error:
            return f"the model cannot be packed: {error}"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A model that nobody has seen can fail in any way; the padded path still works.
            if not self._has_packed and has_shards(self.call.model):
                raise  # The backend failed on a padded batch, and would say less about it a second time.
            if CausalMask.__name__ in str(error):
                return "the model cannot be packed: it applies the attention mask itself"
            return f"the model fails on packed input ({error!r:.200})"
        return None

    def _check_isolation(self, states_of: Callable[..., Tensor]) -> None:
        """Fill one row with NaN. However weak a leak between rows is, and in any precision, it carries that along."""
        tokens = self._pack(share_prefixes=False)
        poisoned = torch.zeros_like(tokens.input_ids, dtype=torch.bool)
        poisoned[0, tokens.token_index[1][self.batch.attention_mask[1]]] = True
        states = states_of(tokens, lambda each: each.masked_fill(poisoned[..., None].to(each.device), torch.nan))
        self.require(torch.equal(states.isnan().any(-1).cpu(), poisoned.cpu()), "it mixes tokens outside attention")

    def _check_states(self, states_of: Callable[..., Tensor], padded: Tensor, packed: Tensor) -> None:
        """Packed states must equal the padded ones, and follow `position_ids`."""
        tokens, mask = self._pack(), self.batch.attention_mask.to(padded.device)
        index, expected = tokens.token_index.to(padded.device)[mask], padded[mask].float()
        spread, tolerance = (expected - expected.mean(0)).norm(), self.tolerance
        error = (packed[0, index] - expected).norm() / spread
        if tolerance == _HALF_TOLERANCE and not self.holds(error <= tolerance):
            # Some models, pythia among them, amplify rounding this much. One rounding step in the input shows it.
            nudged = states_of(tokens, lambda each: each * (1 + 2**-7))
            amplified = 3 * float((nudged - packed)[0, index].float().norm() / spread)
            tolerance = min(max(amplified, tolerance), _LARGEST_TOLERANCE)
        self.require(error <= tolerance, f"its packed states differ from the padded ones by {error:.1%}")

        tokens.position_ids = torch.zeros_like(tokens.position_ids)
        self.require(not torch.equal(packed, states_of(tokens, lambda each: each)), "it ignores position_ids")

    def _pack(self, share_prefixes: bool = True) -> PackedBatch:
        return PackedBatch(self.batch.input_ids, self.batch.attention_mask, share_prefixes)


def is_half_precision(model: nn.Module) -> bool:
    """Half precision can come from the weights, a quantiser or autocast, which accelerate puts inside `forward`."""
    autocast = torch.is_autocast_enabled(next(model.parameters()).device.type) or hasattr(model, "_original_forward")
    return autocast or any(parameter.element_size() < 4 for parameter in model.parameters())


@contextmanager
def _inputs_of(head: nn.Module) -> Iterator[list[Tensor]]:
    states: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _head, inputs: states.append(inputs[0])):
        yield states
