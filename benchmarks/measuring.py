"""How the benchmarks time a training run."""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import datasets
import torch
import transformers

Build = Callable[[str], transformers.Trainer]


@dataclass
class Run:
    """What one training run measured."""

    seconds: float
    peak_gigabytes: float
    logs: list[dict[str, Any]]

    def logged(self, name: str) -> list[float]:
        """The values that the run logged under `name`."""
        return [entry[name] for entry in self.logs if name in entry]


def measure(build: Build) -> Run:
    """Time `build(output_dir).train()` in a fresh process, with no memory or cache left over from another run."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_here, build).result()


def _measure_here(build: Build) -> Run:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    transformers.set_seed(0)
    with tempfile.TemporaryDirectory() as output_dir:
        trainer = build(output_dir)
        trainer.remove_callback(transformers.PrinterCallback)
        start = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - start
    if torch.cuda.is_available():
        peak_bytes = torch.cuda.max_memory_allocated()
    else:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Run(seconds, peak_bytes / 1e9, trainer.state.log_history)
