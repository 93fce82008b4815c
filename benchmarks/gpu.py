"""Train a Llama-shaped model of 1B parameters in bf16 with each attention back end, and with a padded `Trainer`.

    python benchmarks/gpu.py

It needs no download and no `datasets`. Prompts have a median of 200 tokens and responses of 100, with long tails.
Runs alternate, each in a fresh process. The exit status is 1 if losses or gradient norms disagree.
The padded side needs most of an 80 GB card; on a smaller one lower --batch_size.
"""

import argparse
import sys

import torch
from measuring import device_name, largest_gap, measure, median_seconds, peak_gigabytes, timing
from synthetic import SHAPES, TASKS, Training

SIDES = ["stock", "variable_length", "padded"]
IMPORTS = [
    "transformers.models.llama.modeling_llama",
    "hf_rlhf_trainers.trainers.reward",
    "hf_rlhf_trainers.trainers.sft",
]
TOLERANCE = 0.05  # Relative, at every step. A score in bf16 has two or three digits.


def main() -> int:
    """Print a row for each task and side."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--shape", choices=SHAPES, default="1b")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if torch.cuda.device_count() > 1:
        parser.error("Trainer would use DataParallel. Choose one GPU with CUDA_VISIBLE_DEVICES.")
    if options.shape == "1b" and not torch.cuda.is_available():
        parser.error("There is no GPU. To try the script without one, pass --shape small.")

    print(f"{options.shape}, {options.steps} steps of {options.batch_size} rows, bf16, {device_name()}\n")
    print("| Work | Side | Time | Speed-up | Peak GB | Gaps in loss and gradient norm |\n" + "| --- " * 6 + "|")
    gaps, sizes = [], (options.shape, options.steps * options.batch_size, options.batch_size)
    for task in options.tasks:
        runs = {side: [] for side in SIDES}
        for side in SIDES * options.repeats:
            runs[side].append(measure(Training(task, side, *sizes, bf16=True, warm_up=1), IMPORTS))
        for side, own in runs.items():
            gaps += [largest_gap(own[0], runs["stock"][0], name) for name in ("loss", "grad_norm")]
            speed_up = median_seconds(runs["stock"]) / median_seconds(own)
            cells = f"{timing(own)} | {speed_up:.2f}x | {peak_gigabytes(own):.1f} | {gaps[-2]:.0e}, {gaps[-1]:.0e}"
            print(f"| {task} | {side} | {cells} |", flush=True)
    return 0 if all(gap <= TOLERANCE for gap in gaps) else 1


if __name__ == "__main__":
    sys.exit(main())
