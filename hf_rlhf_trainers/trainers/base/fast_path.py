"""Choosing, once for each model, between the fast and the plain path."""

from abc import ABC, abstractmethod
from typing import Any

from torch import nn

from ...distributed.collectives import all_reduce_max
from ...distributed.sharding import has_shards
from ...forward.runner import ComputePath, Runner
from .notices import NoticesMixin
from .parallelism import ParallelismMixin


class FastPathMixin(NoticesMixin, ParallelismMixin, ABC):
    """Holds the model's `Runner`, and says once why batches are not packed."""

    _ring_group: Any = None
    _is_evaluating = False

    def __init__(self, **arguments: Any) -> None:
        self._current_runner: Runner | None = None
        self._latest_path: ComputePath | None = None
        super().__init__(**arguments)

    @property
    def compute_path(self) -> ComputePath:
        """The path that the latest batch took, or before any batch the path that the model will take."""
        if self._runner.path is None and self._has_engine and not self.is_in_train:
            raise RuntimeError("Under DeepSpeed or FSDP the path is known once training or evaluation has started.")
        return self._latest_path or self._runner.path or self._path(self.model_wrapped, alone=not self._has_engine)

    def call_model_init(self, trial: Any = None) -> Any:
        """Let go of the previous model before the next one is built."""
        self._current_runner = None
        return super().call_model_init(trial)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Run the stock loop."""
        self._is_evaluating = True
        try:
            return super().evaluation_loop(*args, **kwargs)
        finally:
            self._is_evaluating = False

    @abstractmethod
    def _make_runner(self) -> Runner:
        """The runner for `self.model`."""

    @property
    def _runner(self) -> Any:
        if self._current_runner is None or self._current_runner.model is not self.model:
            self._current_runner, self._latest_path = self._make_runner(), None
        return self._current_runner

    def _model_path(self, wrapped: nn.Module, alone: bool = False) -> ComputePath:
        """The path for a batch that has nothing unusual. The first call tests the model.

        Unless this process asks `alone`, the first call in a loop also makes all processes agree.
        """
        runner = self._runner
        if runner.path is None:
            # Only a sharded model needs its wrapper; without it the test involves no other process.
            tested, device = (wrapped, self.args.device) if self._has_engine else (self.model, self._model_device)
            runner.choose_path(tested, device, self._objection())
            runner.ring = self._ring_group
        # Outside the loops a script may compute a loss in one process.
        is_shared = self.is_in_train or self._is_evaluating or self._has_engine or self._ring_group is not None
        if self.args.world_size > 1 and not runner.in_lockstep and is_shared and not alone:
            runner.agree_on_path()
            runner.in_lockstep = True
        return runner.path

    def _path(self, wrapped: nn.Module, batch_objection: str | None = None, alone: bool = False) -> ComputePath:
        """The path for one batch."""
        path = self._model_path(wrapped, alone)
        # The paths may call a sharded model's modules a different number of times.
        if path.fast and has_shards(self.model) and all_reduce_max(bool(batch_objection), self.args.device):
            batch_objection = batch_objection or "another process's batch needs them"
        path = ComputePath(False, batch_objection) if path.fast and batch_objection else path
        if not path.fast and self._ring_group is not None:
            raise ValueError(f"Ring attention needs the fast path, which is not taken because {path.reason}.")
        if not path.fast and self.args.fast_path:
            self.warning_once(path.notice)
        self._latest_path = path
        return path

    def _objection(self) -> str | None:
        """Why this run's settings rule out the fast path, or None."""
        objections = {
            "fast_path=False": not self.args.fast_path,
            "DataParallel divides batches by row (use `accelerate launch` instead)": self.args.n_gpu > 1,
            "torch_compile would recompile for every layout": self.accelerator.state.dynamo_plugin.backend != "NO",
            "use_liger_kernel replaces the model's forward pass": self.args.use_liger_kernel,
            "parallelism_config divides the model or its rows": self._splits_model_or_rows,
        }
        return next((reason for reason, applies in objections.items() if applies), None)

    @property
    def _model_device(self) -> Any:
        device = next(self.model.parameters()).device
        return self.args.device if device.type == "meta" else device
