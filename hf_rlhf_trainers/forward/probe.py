"""The test of a model: which strategy is exact for it, shown by a few passes of a few dozen tokens."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from peft import PeftConfig
from torch import Tensor, nn

from ..data.batches import TokenBatch, decoder_mask
from ..distributed.collectives import everywhere
from ..distributed.sharding import has_shards
from ..introspection import (
    embedding_rows,
    is_encoder,
    is_encoder_decoder,
    is_peft_model,
    sample_batch,
    text_config,
    unwrap_peft,
)
from ..kernels.attention.sdpa import selected_backend
from ..kernels.cross_entropy import IGNORE_INDEX
from ..kernels.vocabulary import LogitRule
from ..packing.packed_batch import PackedBatch
from .attention import CausalMask, NotPackableError
from .hooks import last_hidden_state, restoring_layers
from .isolation import finding_mixers
from .modes import evaluating
from .patching import HeadPatch, LayerPatches
from .paths import SWITCHED_OFF, ComputePath, Strategy
from .pruning import Prunable, finding_prunable
from .readouts.base import ModelCall, PackedPass, Readout
from .router_loss import has_experts
from .strategies.mixer_trial import MixerTrials, cache_keyword
from .strategies.mixers import Mixer, mixer_wrappers
from .strategies.packed import Packed
from .strategies.padded import padded
from .strategies.projections import SharedProjections, unpadded_streams
from .strategies.tokenwise import Signature, finding_tokenwise
from .tracing import MIXES, CapacityTracer

logger = logging.getLogger(__name__)

# Rounding alone stays far below these shares of the states' spread; a wrong position or mask does not.
_FP32_TOLERANCE = 5e-3
_HALF_TOLERANCE = 0.1
_LARGEST_TOLERANCE = 0.4
_COPY_TOLERANCE = 5e-4  # Two copies of a token in one pass are rounded alike, in any precision.
_SHARED_START = 7  # What the sample's first and third row have in common.

Found = TypeVar("Found")


@dataclass(frozen=True)
class Findings:
    """What the test showed. It holds names and no modules, so processes can exchange it.

    Attributes:
        path: That of a batch with nothing unusual.
        logits: What becomes of the head's output, if logits can be formed at labels alone.
        mixers: The layers that mix tokens outside attention, by the names of their classes.
        tokenwise: For a strategy on padded batches, the modules that treat each token alone.
        prunable: For a strategy on packed tokens, the modules that need run only at the tokens that are read.
    """

    path: ComputePath
    logits: LogitRule | None = None
    mixers: Mapping[str, Mixer] = field(default_factory=dict)
    tokenwise: Mapping[str, Signature] = field(default_factory=dict)
    prunable: Prunable = field(default_factory=Prunable)


class Probe:
    """Tests a model with the readout, the attention and the very passes that it will be used with.

    Attributes:
        call: The readout's `check_head` gives it the model's `LogitRule`.
        needs_padding: That check sets it if the result depends on what is computed at padding.
        router_loss: That of the sample's padded pass.
    """

    def __init__(self, call: ModelCall, readout: Readout[Any], packing: Packed, device: torch.device) -> None:
        self.call, self._readout, self._packing, self._device = call, readout, packing, device
        self.needs_padding, self.router_loss = False, torch.zeros(())
        self._expected: Tensor | None = None

    @cached_property
    def batch(self) -> TokenBatch:
        """Unequal rows, some of which share a prefix, with labels. An encoder-decoder's has a row twice."""
        input_ids, mask = sample_batch(model := self.call.model, self._device)
        labels = input_ids.masked_fill(mask == 0, IGNORE_INDEX)
        if is_encoder_decoder(model):  # Its halves must differ in their numbers of tokens, to be told apart.
            input_ids, mask, labels = (each[[0, 1, 2, 3, 1]] for each in (input_ids, mask, labels[:, 5:]))
            labels[4, 1:6] = labels[0, 1:6]
        else:
            labels[:, 0] = IGNORE_INDEX
        inputs = {"input_ids": input_ids, "attention_mask": mask, "labels": labels}
        return self._readout.sample(model, TokenBatch(inputs, is_encoder_decoder(model)))

    @cached_property
    def tolerance(self) -> float:
        """The relative error that rounding explains."""
        return rounding_tolerance(self.call.model)

    def holds(self, finding: Tensor | bool) -> bool:
        """A sharded model's test makes collective calls, so all processes must take the same turns in it."""
        return everywhere(bool(finding), self.call.model, self._device)

    def require(self, finding: Tensor | bool, otherwise: str) -> None:
        """End the test of a strategy with that reason, unless the `finding` holds."""
        if not self.holds(finding):
            raise NotPackableError(otherwise)

    def find(self, fallback_reason: str | None, is_enabled: bool) -> Findings:
        """Try the strategies in order. With a `fallback_reason`, nothing in the model is patched."""
        selected_backend()  # Below, a mistyped name would pass for a fault of the model.
        with restoring_layers(self.call.model) as were_swapped:
            findings = self._first_exact(fallback_reason, is_enabled)
            if not were_swapped():
                return findings
        reason = "the model replaces some of its layers when it gets a short input" if is_enabled else SWITCHED_OFF
        return Findings(ComputePath(Strategy.PADDED, reason))

    def _first_exact(self, fallback_reason: str | None, is_enabled: bool) -> Findings:
        if reason := fallback_reason or foreign_code(self.call.model):
            return self._padded(reason if is_enabled else SWITCHED_OFF)
        with evaluating(self.call.model):
            with CapacityTracer() as capacity:
                head_reason = self._attempt(self._check_head)
            reason = (
                "its experts have a capacity limit, so a token's result depends on the other tokens"
                if capacity.found
                else self._unknown_rows()
            )
            if reason := reason if is_enabled else SWITCHED_OFF:
                self._check_tiles()
                return self._padded(reason)
            reason = self._not_a_decoder() or head_reason
            packed: Findings | str = reason or self._attempt(self._packed)
            if isinstance(packed, Findings):
                return packed
            self._check_tiles()
            findings = self._padded(packed)
            if findings.path.row_by_row or self.needs_padding or self._expected is None:
                return findings
            shared = self._attempt(partial(self._shared_projections, packed), "its projections cannot be shared")
        if isinstance(shared, Findings):
            return shared
        return replace(findings, path=ComputePath(Strategy.PADDED, f"{packed}; {shared}"))

    def _unknown_rows(self) -> str | None:
        adapter = getattr(self.call.model, "active_peft_config", None) if is_peft_model(self.call.model) else None
        return None if adapter is None else adapter_fallback_reason(adapter)

    def _not_a_decoder(self) -> str | None:
        if is_encoder_decoder(self.call.model):
            return "the model is an encoder-decoder"
        has_head = self._readout.head(self.call.model) is not None
        return None if has_head else "the model has no head that reads one token at a time, as a decoder's does"

    def _attempt(self, check: Callable[[], Found], otherwise: str = "the model cannot be packed") -> Found | str:
        """What the `check` gives, or why it fails."""
        try:
            return check()
        except NotPackableError as error:
            return f"{otherwise}: {error}"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A model that nobody has seen can fail in any way; the padded path still works.
            if self._expected is None and has_shards(self.call.model):
                raise  # The backend failed on a padded batch, and would say less about it a second time.
            if CausalMask.__name__ in str(error):
                return f"{otherwise}: it applies the attention mask itself"
            return f"{otherwise}: it fails ({error!r:.200})"

    def _check_head(self) -> None:
        with self._final_states() as states:
            try:
                self._readout.check_head(self)
            except NotPackableError:
                self._expected = states()
                raise
            self._expected = states()

    def _check_tiles(self) -> None:
        """A padded pass without labels must still have the model's own states, which an encoder-decoder may not."""
        failure = None if self.call.logits is None else self._attempt(partial(self._check_states, padded))
        if failure is not None:
            self.call = replace(self.call, logits=None)

    def _padded(self, reason: str) -> Findings:
        if self._readout.allows_padding(self):
            return Findings(ComputePath(Strategy.PADDED, reason), self.call.logits)
        reason = f"{reason}; padding changes its scores, so rows run one by one"
        return Findings(ComputePath(Strategy.ROW_BY_ROW, reason))

    def _packed(self) -> Findings:
        call, batch, attention, trials = self.call, self.batch, self._packing.attention, MixerTrials(self._agree)
        apart = PackedBatch(batch.input_ids, batch.attention_mask, share_prefixes=False)
        poisoned = torch.zeros_like(apart.input_ids, dtype=torch.bool)
        poisoned[0, apart.token_index[1][batch.attention_mask[1]]] = True
        watching = finding_mixers(unwrap_peft(call.model), poisoned, attention)
        with watching as (layers, unwatched), self._final_states() as states:
            self._readout.from_tokens(PackedPass(call, apart, unwatched), batch)
            self.require(torch.equal(states().isnan().any(-1).cpu(), poisoned.cpu()), f"it {MIXES}")
        if layers:
            self.require(self._is_causal(), "later tokens change earlier ones")
            wrappers = {layer: partial(trials.in_packed, layer, apart) for layer in layers}
            self._readout.from_tokens(PackedPass(call, apart, attention, wrappers), batch)
        self._check_states(replace(self._packing, mixers=(mixers := trials.found), least_saving=1))

        prunable = self._attempt(partial(self._prunable, apart, mixers), "the model cannot leave any out")
        if isinstance(prunable, str):
            logger.warning(f"Computing the last layer at every token, which is slower, because {prunable}.")
            prunable = Prunable()

        findings = {type(layer).__name__: finding for layer, finding in layers.items()}
        reasons = [f"{name} {findings[name]}, and {each.reason}" for name, each in mixers.items() if each.reason]
        strategy = Strategy.UNPACKED_MIXERS if reasons else Strategy.SHARED_STATES if mixers else Strategy.PACKED
        return Findings(ComputePath(strategy, "; ".join(reasons)), call.logits, mixers, prunable=prunable)

    def _prunable(self, packed: PackedBatch, mixers: Mapping[str, Mixer]) -> Prunable:
        call, model, head = self.call, unwrap_peft(self.call.model), self._readout.head(self.call.model)
        # Any balancing loss reads every token too, also one that only the model itself can compute.
        if head is None or self._readout.reads_every_token or hasattr(text_config(model), "output_router_logits"):
            return Prunable()
        count, wrappers = packed.input_ids.shape[1], mixer_wrappers(call, packed, mixers, least_saving=1)
        read = torch.arange(5, count, 7)  # A few from within each row.
        reading = HeadPatch(head, lambda states: states[0, read], lambda states, _output: {"states": states})

        with finding_prunable(model, count, mixers, self._packing.attention) as (found, attention):
            expected = PackedPass(call, packed, attention, wrappers).run(reading)["states"]
        pruned = PackedPass(call, packed, self._packing.attention, wrappers, prunable=found).reading(read)
        self.require(self._agree(pruned.run(reading)["states"], expected), "its results on fewer tokens differ")
        return found

    def _shared_projections(self, reason: str) -> Findings:
        model, modules, trials = unwrap_peft(self.call.model), {}, MixerTrials(self._agree)
        is_causal = not is_encoder_decoder(model) and not is_encoder(model.config) and self._is_causal()

        def trying(**inputs: object) -> object:
            indexes, wrappers = unpadded_streams(model, inputs, shares_rows=True)
            inputs |= {"output_router_logits": False} if has_experts(model) else {}  # Each trial would add to them.
            with LayerPatches(model, wrappers).applied(), finding_tokenwise(model, indexes, self._agree) as found:
                output = self.call.forward(**inputs)
            modules.update(found)
            return output

        self._readout.from_padded(replace(self.call, forward=trying), self.batch)
        head = self._readout.head(self.call.model) if self.call.logits is not None else None  # It is the readout's.
        own = {name: each for name, each in modules.items() if head not in [*model.get_submodule(name).modules()]}
        self.require(bool(own), "none of its modules works on each token independently")
        convolving = (each for each in model.modules() if any(isinstance(part, nn.Conv1d) for part in each.children()))
        wrappers = {each: partial(trials.in_padded, each) for each in convolving if is_causal and cache_keyword(each)}
        if wrappers:
            with LayerPatches(model, wrappers).applied():
                self._readout.from_padded(self.call, self.batch)
        mixers = {name: each for name, each in trials.found.items() if each.branching}
        self._check_states(SharedProjections(own, is_causal, mixers, least_saving=1))
        strategy = Strategy.SHARED_PROJECTIONS if is_causal else Strategy.UNPADDED_PROJECTIONS
        return Findings(ComputePath(strategy, reason), self.call.logits, mixers, own)

    def _is_causal(self) -> bool:
        assert self._expected is not None
        first, second = (self._expected[row, :_SHARED_START].float() for row in (0, 2))
        return self.holds((first - second).norm() <= _COPY_TOLERANCE * (first - first.mean(0)).norm())

    def _check_states(self, strategy: Callable[..., object]) -> None:
        """The strategy's final states must equal those of the model's own padded pass."""
        assert self._expected is not None
        batch, model = self.batch, self.call.model
        mask = decoder_mask(batch.inputs) if batch.encoder_decoder else batch.attention_mask
        mask = mask.to(self._expected.device)

        def unpadded(states: Tensor) -> Tensor:
            if len(states) == 1:
                tokens = PackedBatch(batch.input_ids, batch.attention_mask).token_index
                states = states[0, tokens.to(states.device)]
            return states[:, -mask.shape[1] :][mask].float()

        def states_of(run: Callable[[], object]) -> Tensor:
            with self._final_states() as states:
                run()
                return unpadded(states())

        run, expected = partial(strategy, self.call, batch, self._readout), unpadded(self._expected)
        found = states_of(lambda: self._readout.check_result(self, run))
        spread, tolerance = (expected - expected.mean(0)).norm(), self.tolerance
        error = (found - expected).norm() / spread
        if tolerance == _HALF_TOLERANCE and not self.holds(error <= tolerance):
            # Some models, pythia among them, amplify rounding this much. One rounding step in the input shows it.
            embedding = unwrap_peft(model).get_input_embeddings()
            with embedding.register_forward_hook(lambda _, __, each: each * (1 + 2**-7)):
                amplified = 3 * float((states_of(run) - found).norm() / spread)
            tolerance = min(max(amplified, tolerance), _LARGEST_TOLERANCE)
        self.require(error <= tolerance, f"its hidden states differ from those of a padded batch by {error:.1%}")

    def _agree(self, found: Tensor, expected: Tensor) -> bool:
        return self.holds((found - expected).float().norm() <= self.tolerance * expected.float().norm())

    @contextmanager
    def _final_states(self) -> Iterator[Callable[[], Tensor]]:
        """Yield a function that gives what the head read in the latest pass, or without one the last hidden state."""
        states: list[Tensor] = []
        if (head := self._readout.head(self.call.model)) is None:
            with last_hidden_state(unwrap_peft(self.call.model)) as read:
                yield read
            return
        with head.register_forward_pre_hook(lambda _head, inputs: states.append(inputs[0])):
            yield lambda: states[-1]


def adapter_fallback_reason(adapter: PeftConfig) -> str | None:
    """Why a model with this adapter needs padded batches, or None."""
    if adapter.peft_type == "LILY":  # While it is new its output is zero, so no test would show this.
        return "the adapter averages over all of a batch's tokens, padding included"
    reads_rows = adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None)
    return "the adapter depends on where a row starts" if reads_rows else None


def foreign_code(model: nn.Module) -> str | None:
    """Why nothing may be changed in the model's passes, whatever a test would show; or None."""
    if embedding_rows(model) is None:
        return "the model is not a transformers text model"
    inner = unwrap_peft(model)
    # We replace the end of `forward`, and no sample shows all that foreign code does there.
    if not type(inner).forward.__module__.startswith("transformers.") or "_loss_function" in vars(inner):
        return "the model has a forward method or a loss function of its own"
    return None


def is_half_precision(model: nn.Module) -> bool:
    """Half precision can come from the weights, a quantiser or autocast, which accelerate puts inside `forward`."""
    autocast = torch.is_autocast_enabled(next(model.parameters()).device.type) or hasattr(model, "_original_forward")
    return autocast or any(parameter.element_size() < 4 for parameter in model.parameters())


def rounding_tolerance(model: nn.Module) -> float:
    """The relative error that rounding explains in this model."""
    return _HALF_TOLERANCE if is_half_precision(model) else _FP32_TOLERANCE
