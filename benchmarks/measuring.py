"""How the benchmarks time a run."""

import gc
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import transformers

Job = transformers.Trainer | Callable[[], list[Any]]
"""A trainer to train, or a function to call."""


@dataclass
class Run:
    """What one run measured.

    Attributes:
        seconds: The job's time.
        peak_gigabytes: The most that the GPU held, or without one the process.
        product_rate: The FLOPs a second of large fp32 matrix products, just before and after the job.
        results: The trainer's logs, or what the function returned.
    """

    seconds: float
    peak_gigabytes: float
    product_rate: float
    results: list[Any]

    def logged(self, name: str) -> list[float]:
        """The values that a trainer logged under `name`."""
        return [entry[name] for entry in self.results if name in entry]


def measure(build: Callable[[str], Job], imports: Sequence[str] = ()) -> Run:
    """Time the job of `build(output_dir)` in a fresh process, with no memory or cache left over from another run.

    On Linux the process is forked from one that has only made the `imports`, which saves seconds on each run.
    """
    os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # The usual check starts CUDA, which no fork can then use.
    context = multiprocessing.get_context("forkserver" if imports and sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(list(imports))
    with ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(_measure_here, build).result()


def measure_epochs(build: Callable[[str], transformers.Trainer]) -> list[Run]:
    """Train in this process, and give a run for each epoch but the first. Each has all the logs, and no product rate.

    The first epoch meets every shape of batch, so the others hold no compiling, tuning or growth of the allocator.
    Memory is the GPU's, and NaN without one.
    """
    gc.collect()  # An earlier run's model.
    if on_gpu := torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    held_before, clock = torch.cuda.memory_allocated(), _EpochClock()
    with tempfile.TemporaryDirectory() as output_dir:
        trainer = build(output_dir)
        trainer.add_callback(clock)
        logs = _train(trainer)
    peak = (torch.cuda.max_memory_allocated() - held_before) / 1e9 if on_gpu else torch.nan
    return [Run(end - start, peak, torch.nan, logs) for start, end in pairwise(clock.ends)]


def median_seconds(runs: Sequence[Run]) -> float:
    """The time by which sides are compared."""
    return statistics.median(run.seconds for run in runs)


def peak_gigabytes(runs: Sequence[Run]) -> float:
    """The memory by which sides are compared."""
    return max(run.peak_gigabytes for run in runs)


def timing(runs: Sequence[Run]) -> str:
    """The median, and the range if there is one."""
    seconds = [run.seconds for run in runs]
    return f"{median_seconds(runs):.1f} s" + (f" ({min(seconds):.1f} to {max(seconds):.1f})" if len(runs) > 1 else "")


def largest_gap(first: Run, second: Run, name: str = "loss") -> float:
    """The largest relative difference between two runs' logs at any step. It is NaN if any of them is."""
    found, expected = (torch.tensor(run.logged(name), dtype=torch.float64) for run in (first, second))
    return float(((found - expected) / expected).abs().max()) if found.shape == expected.shape else torch.nan


def device_name() -> str:
    """What the runs ran on."""
    return torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"


def training_options(output_dir: str, batch_size: int) -> dict[str, Any]:
    """The arguments that every side trains with. Rows come in the dataset's order, so the batches are the same."""
    return {
        "output_dir": output_dir,
        "per_device_train_batch_size": batch_size,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 1,
        "learning_rate": 1e-6,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "bf16": False,
        "dataloader_pin_memory": torch.cuda.is_available(),
    }


class _EpochClock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_epoch_end(self, *_: object, **__: object) -> None:
        self.ends.append(_now())


def _measure_here(build: Callable[[str], Job]) -> Run:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    with tempfile.TemporaryDirectory() as output_dir:
        job = build(output_dir)
        rate_before, start = _product_rate(), _now()
        results = _train(job) if isinstance(job, transformers.Trainer) else job()
        seconds = _now() - start
    if torch.cuda.is_available():
        peak_bytes = torch.cuda.max_memory_allocated()
    else:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Run(seconds, peak_bytes / 1e9, (rate_before + _product_rate()) / 2, results)


def _train(trainer: transformers.Trainer) -> list[dict[str, Any]]:
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return trainer.state.log_history


def _product_rate(size: int = 2048, repeats: int = 4) -> float:
    factor = torch.ones(size, size, device="cuda" if torch.cuda.is_available() else "cpu")
    product, start = factor @ factor, _now()
    for _ in range(repeats):
        torch.mm(factor, factor, out=product)
    return repeats * 2 * size**3 / (_now() - start)


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
