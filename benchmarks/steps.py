"""Where there is nothing to save: a step's forward and backward pass beside `Trainer`'s, and our test of the model.

    python benchmarks/steps.py summaries.jsonl --model HuggingFaceTB/SmolLM2-135M --batch_size 4

The sides take turns on each batch in one process, so a machine whose speed drifts slows both alike. The optimizer is
the same on both sides, and is left out.
"""

import argparse
import statistics
import tempfile
import time

import transformers
from compare import sample
from sides import TASKS, Work


def step_seconds(trainer: transformers.Trainer, batch: dict[str, object]) -> float:
    """The time of one forward and backward pass."""
    trainer.model.zero_grad()
    trainer.current_gradient_accumulation_steps = 1
    start = time.perf_counter()
    batches, count = trainer.get_batch_samples(iter([dict(batch)]), 1, trainer.args.device)
    trainer.training_step(trainer.model, batches[0], count).item()
    return time.perf_counter() - start


def main() -> None:
    """Print one row of the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a file of prompt and completion")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--batch_size", type=int, default=2)
    parser.add_argument("--steps", type=int, default=9)
    options, task = parser.parse_args(), TASKS["equal"]
    transformers.logging.set_verbosity_error()
    work = Work(options.model, sample(options.data, options.steps * options.batch_size, True), options.batch_size)
    with tempfile.TemporaryDirectory() as folder:
        sides = ours, stock = task.ours(work, folder), task.peers["Trainer"](work, folder)
        batches = list(stock.get_train_dataloader())
        step_seconds(stock, batches[0])  # Both sides read their weights from the disk once.
        ours.model(input_ids=batches[0]["input_ids"][:1, :2])
        start = time.perf_counter()
        strategy, test = ours.compute_path.strategy, time.perf_counter() - start
        times: dict[object, list[float]] = {side: [] for side in sides}
        for number, batch in enumerate(batches):
            for side in sides[::-1] if number % 2 else sides:
                times[side].append(step_seconds(side, batch))
    ratios = [theirs / own for own, theirs in zip(*times.values(), strict=True)]
    speed_up = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    medians = " | ".join(f"{statistics.median(each):.2f} s" for each in times.values())
    print(f"| {options.model} | {strategy} | {medians} | {speed_up} | {test:.1f} s |")


if __name__ == "__main__":
    main()
