"""The one way in which a batch goes through a model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..data.batches import TokenBatch
from ..distributed.collectives import all_gather_objects, all_reduce_max
from ..distributed.sharding import has_shards
from ..introspection import Model
from ..kernels.attention.ring import ring_attention
from ..packing.ring_slice import RingSlice
from ..wrapper import ModelWrapper
from .hooks import overriding
from .probe import Probe
from .readouts.base import ModelCall, Readout, Result
from .strategies import Packed, padded, row_by_row

SWITCHED_OFF = "fast_path=False"
DIRECT_CALL = "compute_loss calls the model itself"


@dataclass(frozen=True)
class ComputePath:
    """How a model's batches are computed.

    Attributes:
        fast: True if each distinct token is computed once; False if the padded batch is.
        reason: Why the padded path is taken. Empty on the fast path.
        row_by_row: Padding changes this model's results, so the padded path runs one row at a time.
    """

    fast: bool
    reason: str = ""
    row_by_row: bool = False

    @property
    def notice(self) -> str:
        """The line that is logged for the padded path."""
        return f"Computing padded batches instead of each token once, because {self.reason}."


class ModelRunner:
    """Runs batches through one model, on the fast path if a test of that very model shows that it is exact.

    Attributes:
        readout: The kind of result that the model is tested for.
        wrapped: Calls the model through whatever DDP, DeepSpeed or FSDP put around it.
        packing: The strategy of the fast path.
        path: What `test_model` found.
        latest_path: The path that the latest batch took.
        in_lockstep: Whether other processes run the model too, and so must make as many passes as this one.
    """

    def __init__(self, model: Model, readout: Readout[Any], warn: Callable[[str], None] = lambda _notice: None) -> None:
        self.model, self.readout, self._warn = model, readout, warn
        self.wrapped: Callable[..., Any] = model
        self.packing = Packed()
        self.path: ComputePath | None = None
        self.latest_path: ComputePath | None = None
        self.in_lockstep = self.in_ring = self._is_redirected = self._is_running = False

    def test_model(self, device: torch.device, fallback_reason: str | None = None) -> ComputePath:
        """Find the path for a batch that has nothing unusual. With a `fallback_reason`, packing is not tried."""
        probe = Probe(ModelCall(self.model, self.wrapped), self.packing.attention, device)
        with overriding(self, _is_running=True):
            reason = fallback_reason or probe.fallback_reason(self.readout)
            self.path = ComputePath(reason is None, reason or "")
            if reason is not None and not self.readout.allows_padding(probe):
                self.path = ComputePath(False, f"{reason}; padding changes its scores, so rows run one by one", True)
        return self.path

    @property
    def tested_path(self) -> ComputePath:
        """`path`, which must be known."""
        assert self.path is not None, "test_model comes first"
        return self.path

    def enter_lockstep(self) -> None:
        """Take the most careful path that any process has found, since devices round differently. All must call it."""
        self.path = max(all_gather_objects(self.tested_path), key=lambda path: (path.row_by_row, not path.fast))
        self.in_lockstep = True

    def enter_ring(self, group: ProcessGroup) -> None:
        """From now on compute this rank's slice of each batch. The model is tested without a ring, so before."""
        self.packing = replace(self.packing, pack=partial(RingSlice, group=group), attention=ring_attention)
        self.in_ring = True

    def plan(self, batch: TokenBatch, readout: Readout[Result]) -> ComputePath:
        """Decide how this batch runs and why, and say so if it falls back."""
        path = self.tested_path
        if readout.needs_model_output:  # It was asked for, so it is no fallback.
            if self.in_ring:
                self._warn("All the logits were asked for, so each rank of a ring computes such a batch whole.")
            path = ComputePath(False, path.reason or "the model's whole output was asked for")
            self.latest_path = path if self.model.training else self.latest_path  # Metrics say nothing of training.
            return path
        if path.fast:
            reason = readout.fallback_reason(batch)
            # The paths may call a sharded model's modules a different number of times.
            if self.in_lockstep and has_shards(self.model) and all_reduce_max(bool(reason), batch.device):
                reason = reason or "another process's batch needs them"
            path = ComputePath(False, reason) if reason else path
        self.latest_path = self.announce(path)
        return path

    def announce(self, path: ComputePath | None = None) -> ComputePath:
        """Say so if this path, or else the model's, is a fallback. In a ring that is an error."""
        path = path or self.tested_path
        if self.in_ring and not path.fast:
            raise ValueError(f"Ring attention needs the fast path, which is not taken because {path.reason}.")
        if not path.fast and not path.reason.startswith(SWITCHED_OFF):
            self._warn(path.notice)
        return path

    def forward(self, batch: TokenBatch, readout: Readout[Result]) -> Result:
        """Run a padded batch on the path that `plan` gives it, and return what `readout` reads."""
        path = self.plan(batch, readout)
        readout.accept(self.model, batch)
        strategy: Callable[..., Any] = self.packing if path.fast else row_by_row if path.row_by_row else padded
        call = ModelCall(self.model, self.wrapped, self.in_lockstep)
        if self._is_redirected and isinstance(self.model, ModelWrapper):
            call = ModelCall(self.model.pretrained_model, self.model.pretrained_model, self.in_lockstep)
        with overriding(self, _is_running=True):
            return strategy(call, batch, readout)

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
        if self.latest_path is None or (self.latest_path.fast and not all(was_running)):
            self.latest_path = ComputePath(False, self.tested_path.reason or DIRECT_CALL)
            if self.latest_path.reason != SWITCHED_OFF:
                self._warn(self.latest_path.notice)
