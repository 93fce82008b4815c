"""Time and memory of reading and tokenising a file, and of checking it, as the file grows.

    python benchmarks/data_scale.py reward pairs.jsonl

The file's rows are repeated to each size, and written in each format. Every measurement has a fresh process and an
empty cache. Memory is the peak of what the process holds beyond its start; the memory-mapped cache is not counted,
because the system can drop it at any time.
"""

import argparse
import csv
import json
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil


def write_rows(sample: list[dict[str, Any]], count: int, path: Path) -> None:
    """Write `count` rows in the format that `path` names."""
    rows = islice(cycle(sample), count)
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, list(sample[0]))
            writer.writeheader()
            writer.writerows(rows)
        elif path.suffix == ".json":
            json.dump(list(rows), file, indent=1)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def seconds_and_megabytes(work: Callable[[], Any]) -> tuple[float, float]:
    """Run `work`, sampling the process's own memory twenty times a second."""
    process, finished = psutil.Process(), threading.Event()

    def held() -> int:
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    def watch() -> None:
        while not finished.wait(0.05):
            samples.append(held())

    samples, start = [held()], time.perf_counter()
    threading.Thread(target=watch, daemon=True).start()
    work()
    finished.set()
    return time.perf_counter() - start, (max(samples) - samples[0]) / 1e6


def measure(job: str, path: Path, options: argparse.Namespace) -> tuple[float, float]:
    """Build a trainer on the file, or check the file, in this process."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HF_DATASETS_CACHE"] = scratch  # `datasets` reads it on import.
        import datasets
        import transformers

        from hf_rlhf_trainers import RewardTrainer, SFTTrainer, check_data

        datasets.disable_progress_bars()
        transformers.logging.set_verbosity_error()
        if job == "check":
            return seconds_and_megabytes(lambda: check_data(options.task, options.model, path))
        trainer_class = RewardTrainer if options.task == "reward" else SFTTrainer
        args = transformers.TrainingArguments(scratch)
        loaded = trainer_class(options.model, args)
        return seconds_and_megabytes(
            lambda: trainer_class(loaded.model, args, None, path, None, loaded.processing_class)
        )


def main() -> None:
    """Print a line for each job, format and size."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["reward", "sft"])
    parser.add_argument("data", type=Path, help="JSON Lines with text columns")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--sizes", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--formats", nargs="+", choices=["jsonl", "json", "csv"], default=["jsonl", "json", "csv"])
    options = parser.parse_args()

    with options.data.open(encoding="utf-8") as file:
        sample = [json.loads(line) for line in file]
    print(f"{'job':8}{'format':8}{'rows':>8}{'file MB':>9}{'seconds':>9}{'ms a row':>10}{'memory MB':>11}")
    for job, suffix in [*(("trainer", suffix) for suffix in options.formats), ("check", options.formats[0])]:
        for size in options.sizes:
            spawn = multiprocessing.get_context("spawn")
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, mp_context=spawn) as pool:
                path = Path(folder, f"rows.{suffix}")
                write_rows(sample, size, path)
                seconds, memory = pool.submit(measure, job, path, options).result()
                figures = f"{path.stat().st_size / 1e6:9.0f}{seconds:9.1f}{1e3 * seconds / size:10.2f}{memory:11.0f}"
                print(f"{job:8}{suffix:8}{size:8}{figures}", flush=True)


if __name__ == "__main__":
    main()
