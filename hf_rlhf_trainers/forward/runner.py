"""The one way in which a batch goes through a model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..data.batches import TokenBatch
from ..distributed.collectives import all_gather_objects, all_reduce_max
from ..distributed.sharding import has_shards
from ..host import on_host
from ..introspection import Model, unwrap_peft
from ..kernels.attention.ring import ring_attention
from ..packing.ring_slice import RingSlice
from ..wrapper import ModelWrapper
from .compiling import BlockCompiler
from .hooks import has_compiled_modules, has_foreign_hooks, overriding
from .paths import ComputePath, Strategy
from .probe import Findings, Probe
from .pruning import Prunable
from .readouts.base import ModelCall, Readout, Result
from .splitting import BatchSplitter
from .strategies.packed import Packed
from .strategies.padded import padded, row_by_row
from .strategies.projections import SharedProjections, drops_apart

DIRECT_CALL = "compute_loss calls the model itself"


class ModelRunner:
    """Runs batches through one model, on the best strategy that a test of that very model shows to be exact.

    Attributes:
        readout: The kind of result that the model is tested for.
        wrapped: Calls the model through whatever DDP, DeepSpeed or FSDP put around it.
        packing: How tokens are packed, where they can be.
        findings: What `test_model` found.
        settings: What it was given besides the device.
        max_tokens: The most tokens in a pass without gradient, or None. Training divides its batches before the loss.
        compiler: Compiles the model's layers, if that is wanted.
        saved_tokens: How many places of padded batches the passes with a gradient have not computed.
        prefill_reason: Why `generate` cannot share equal prompts; empty if it can, and None until that is known.
        continuous_reason: The same for continuous batching.
        latest_path: The path that the latest batch took.
        in_lockstep: Whether other processes run the model too, and so must make as many passes as this one.
    """

    def __init__(self, model: Model, readout: Readout[Any], warn: Callable[..., None] = lambda *_: None) -> None:
        self.model, self.readout, self.warn = model, readout, warn
        self.wrapped: Callable[..., Any] = model
        self.packing = Packed()
        self.findings: Findings | None = None
        self.settings: tuple[str | None, bool] = (None, True)
        self.max_tokens: int | None = None
        self.compiler: BlockCompiler | None = None
        self.saved_tokens = 0
        self.continuous_reason: str | None = None
        self.prefill_reason: str | None = None
        self.latest_path: ComputePath | None = None
        self.in_lockstep = self.in_ring = self._is_redirected = self._is_running = False

    def test_model(self, device: torch.device, fallback_reason: str | None = None, enabled: bool = True) -> ComputePath:
        """Find the path for a batch that has nothing unusual. With a `fallback_reason`, nothing will be patched."""
        self.settings = (fallback_reason, enabled)
        with overriding(self, _is_running=True):
            probe = Probe(ModelCall(self.model, self.wrapped), self.readout, self.packing, device)
            self.findings = probe.find(fallback_reason, enabled)
        return self.findings.path

    @property
    def tested_path(self) -> ComputePath:
        """What `test_model` returned."""
        return self._tested.path

    @property
    def _tested(self) -> Findings:
        assert self.findings is not None, "test_model comes first"
        return self.findings

    @property
    def _call(self) -> ModelCall:
        is_sharded = self.in_lockstep and self._has_shards
        return ModelCall(self.model, self.wrapped, self.in_lockstep, is_sharded, self._tested.logits)

    @cached_property
    def _has_shards(self) -> bool:
        return has_shards(self.model)

    def enter_lockstep(self) -> None:
        """Take the most careful path that any process has found, since devices round differently. All must call it."""
        self.findings = max(all_gather_objects(self._tested), key=lambda each: each.path.strategy.caution)
        self.in_lockstep = True

    def follow(self, leader: "ModelRunner", device: torch.device, role: str) -> None:
        """Run as `leader` does, for a model beside its own. The first call tests it, and says if it gives up more."""
        if self.findings is None:
            self.compiler = leader.compiler
            path = self.test_model(device, *leader.settings)
            if path.notice and path.strategy != leader.tested_path.strategy:
                leader.warn(path.notice_starting(f"The {role} computes"))
        self.in_lockstep, self.max_tokens = leader.in_lockstep, leader.max_tokens

    def enter_ring(self, group: ProcessGroup) -> None:
        """From now on compute this rank's slice of each batch. The model is tested without a ring, so before."""
        self.packing = replace(self.packing, pack=partial(RingSlice, group=group), attention=ring_attention)
        self.in_ring = True

    def plan(self, batch: TokenBatch, readout: Readout[Result]) -> ComputePath:
        """Decide how this batch runs and why, and say so if it falls back."""
        path = self.tested_path
        if readout.needs_model_output:  # It was asked for, so it is no fallback.
            if self.in_ring:
                self.warn(
                    "The full logits of a batch are needed, so ring attention cannot split it, and every process of "
                    "the ring computes all of it."
                )
            path = ComputePath(Strategy.PADDED, "the model's full output is needed")
            self.latest_path = path if self.model.training else self.latest_path  # Metrics say nothing of training.
            return path
        if path.strategy.caution < Strategy.PADDED.caution:
            reason = readout.fallback_reason(batch)
            # The paths may call a sharded model's modules a different number of times.
            if self._call.for_any_process(bool(reason), batch.device):
                path = ComputePath(Strategy.PADDED, reason or "another process's batch needs padding")
            elif path.strategy == Strategy.SHARED_PROJECTIONS and drops_apart(self.model, self._tested.tokenwise):
                path = ComputePath(Strategy.UNPADDED_PROJECTIONS, f"{path.reason}; its dropout differs between rows")
        self.latest_path = self.announce(path)
        return path

    def announce(self, path: ComputePath | None = None) -> ComputePath:
        """Say so if this path, or else the model's, is a fallback. In a ring that is an error."""
        path = path or self.tested_path
        if self.in_ring and path.strategy != Strategy.PACKED:
            reason = path.reason or "the model has layers that mix tokens outside attention"
            raise ValueError(
                f"Ring attention needs the fast path in every layer, which cannot be used here because {reason}. Set "
                "ring_attention_size=1."
            )
        if path.notice:
            self.warn(path.notice)
        return path

    def forward(self, batch: TokenBatch, readout: Readout[Result]) -> Result:
        """Run a padded batch on the path that `plan` gives it, and return what `readout` reads."""
        path = self.plan(batch, readout)
        readout.accept(self.model, batch)
        if self.may_split:
            return self._within_budget(path, batch, readout)
        result = self._run(path, batch, readout)
        self.saved_tokens += self._saving(path, batch) if torch.is_grad_enabled() else 0
        return result

    @property
    def may_split(self) -> bool:
        """Whether `forward` would now divide a batch that has more than `max_tokens`."""
        return self.max_tokens is not None and not torch.is_grad_enabled()

    def _within_budget(self, path: ComputePath, batch: TokenBatch, readout: Readout[Result]) -> Result:
        assert self.max_tokens is not None
        splitter = BatchSplitter(batch, path) if "input_ids" in batch.inputs else None
        held = "the model's full output is needed" if readout.needs_model_output else None
        if name := "its input" if splitter is None else splitter.indivisible_input:
            held = f"{name} cannot be split into rows"
        passes = [] if splitter is None else splitter.planner.fewest(self.max_tokens)
        if held and len(passes) != 1:
            self.warn(f"A batch runs in one pass in spite of max_tokens_per_forward, because {held}.", True)
        count = 1 if held else len(passes)
        most = all_reduce_max(count, batch.device) if self._call.is_sharded else count
        if splitter is None or count == 1:
            result = self._run(path, batch, readout)
        else:
            result = readout.in_parts(batch, list(map(splitter.part, passes)), partial(self._run, path))
        for _ in range(most - count):  # Other processes have more passes, in which this one must take part.
            self._run(path, batch if splitter is None or held else splitter.part(passes[-1][:1]).batch, readout)
        return result

    def _run(self, path: ComputePath, batch: TokenBatch, readout: Readout[Result]) -> Result:
        call, found = self._call, self._tested
        if self.compiler is not None:
            call = replace(
                call, compiled=self.compiler.wrappers(unwrap_peft(self.model), found.mixers, found.tokenwise)
            )
        if self._is_redirected and isinstance(self.model, ModelWrapper):
            call = replace(call, model=self.model.pretrained_model, forward=self.model.pretrained_model)
        with overriding(self, _is_running=True):
            return self._strategy(path)(call, batch, readout)

    def _saving(self, path: ComputePath, batch: TokenBatch) -> int:
        if path.strategy.caution >= Strategy.PADDED.caution:
            return 0
        mask = on_host(batch.attention_mask)
        if not path.fast:
            return mask.numel() - int(mask.sum())
        return mask.numel() - sum(length - shared for shared, length in batch.packed(self.packing.pack).segments)

    def _strategy(self, path: ComputePath) -> Callable[..., Any]:
        if path.strategy in (Strategy.PADDED, Strategy.ROW_BY_ROW):
            return row_by_row if path.row_by_row else padded
        if self._tested.tokenwise:
            return SharedProjections(self._tested.tokenwise, path.fast, self._tested.mixers)
        return replace(self.packing, mixers=self._tested.mixers, prunable=self.prunable)

    @property
    def prunable(self) -> Prunable:
        """The modules that a packed pass would now run only at the tokens that are read."""
        is_compiled = self.compiler is not None or has_compiled_modules(self.model)
        has_dropout = drops_apart(self.model, {})  # A row on its own must draw what the stock model does.
        needs_all = self.in_ring or is_compiled or has_dropout or has_foreign_hooks(self.model)
        return Prunable() if needs_all else self._tested.prunable

    def redirect(self, work: Callable[[], dict[str, Tensor]]) -> Mapping[str, Tensor]:
        """Do `work` as the `forward` of a language model's wrapper, and return its tensors.

        It may make several passes, and use heads and auxiliary models, in what DDP, DeepSpeed and FSDP see as one.
        """
        if self._is_redirected or not isinstance(self.model, ModelWrapper):
            return work()
        with overriding(self, _is_redirected=True, _is_running=True):
            return self.wrapped(within=work)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Have `latest_path` tell the truth about a batch whose loss may call the model without this runner."""
        was_running: list[bool] = []
        self.latest_path = None
        with self.model.register_forward_pre_hook(lambda *_: was_running.append(self._is_running)):
            yield
        if self.latest_path is None or (self.latest_path.strategy != Strategy.PADDED and not all(was_running)):
            is_padded = self.tested_path.strategy.caution >= Strategy.PADDED.caution
            self.latest_path = ComputePath(Strategy.PADDED, self.tested_path.reason if is_padded else DIRECT_CALL)
            if self.latest_path.notice:
                self.warn(self.latest_path.notice)
