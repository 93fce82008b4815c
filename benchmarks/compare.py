"""Train with this library and with its peer on the same batches, and compare time, memory and losses.

    python benchmarks/compare.py reward pairs.jsonl       # against TRL's RewardTrainer
    python benchmarks/compare.py sft completions.jsonl    # against the stock Trainer

Runs alternate, each in a fresh process, in fp32 and without gradient checkpointing. The time is that of `train()`,
which for this library includes its test of the model. The exit status is 1 if the losses disagree.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import datasets
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import hf_rlhf_trainers

PEERS = {"reward": "TRL RewardTrainer", "sft": "transformers Trainer"}
LOSS_TOLERANCE = 0.01  # Relative, at every step. Rounding differences grow as the optimizer runs.


@dataclass
class Run:
    """What one training run measured."""

    seconds: float
    peak_gigabytes: float
    losses: list[float]


def training_options(options: argparse.Namespace, output_dir: str) -> dict[str, Any]:
    """The arguments that both sides train with."""
    return {
        "output_dir": output_dir,
        "per_device_train_batch_size": options.batch_size,
        "num_train_epochs": 1,
        "learning_rate": options.learning_rate,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "bf16": False,
        "dataloader_pin_memory": torch.cuda.is_available(),
    }


def reward_trainer(ours: bool, name: str, rows: datasets.Dataset, settings: dict[str, Any]) -> transformers.Trainer:
    """Each side tokenises the raw pairs itself."""
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=1, dtype=torch.float32)
    shared = {"train_dataset": rows, "processing_class": AutoTokenizer.from_pretrained(name)}
    if ours:
        return hf_rlhf_trainers.RewardTrainer(model, transformers.TrainingArguments(**settings), **shared)
    import trl

    if shared["processing_class"].pad_token is None:  # TRL would pad with EOS, and then not read the score there.
        shared["processing_class"].pad_token = shared["processing_class"].convert_ids_to_tokens(1)
    return trl.RewardTrainer(
        model, trl.RewardConfig(**settings, gradient_checkpointing=False, max_length=None), **shared
    )


def sft_trainer(ours: bool, name: str, rows: datasets.Dataset, settings: dict[str, Any]) -> transformers.Trainer:
    """One script for both sides; only the class differs."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def tokenize(row: dict[str, str]) -> dict[str, list[int]]:
        prompt = tokenizer(row["prompt"])["input_ids"]
        answer = [*tokenizer(row["completion"], add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    trainer_class = hf_rlhf_trainers.SFTTrainer if ours else transformers.Trainer
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    return trainer_class(model, transformers.TrainingArguments(**settings), collator, rows.map(tokenize))


def measure(ours: bool, options: argparse.Namespace) -> Run:
    """Train once, in this process."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    transformers.set_seed(0)
    rows = datasets.load_dataset("json", data_files=options.data, split="train").shuffle(seed=0).take(options.rows)
    with tempfile.TemporaryDirectory() as output_dir:
        build = reward_trainer if options.task == "reward" else sft_trainer
        trainer = build(ours, options.model, rows, training_options(options, output_dir))
        trainer.remove_callback(transformers.PrinterCallback)
        start = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - start
    if torch.cuda.is_available():
        peak_bytes = torch.cuda.max_memory_allocated()
    else:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Run(seconds, peak_bytes / 1e9, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def measure_in_fresh_process(ours: bool, options: argparse.Namespace) -> Run:
    """Train once, with no memory or cache left over from another run."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, ours, options).result()


def summary(name: str, runs: list[Run]) -> str:
    """One line of the report."""
    seconds, peak = [run.seconds for run in runs], max(run.peak_gigabytes for run in runs)
    return f"{name:22} {statistics.median(seconds):7.1f} s ({min(seconds):.1f} to {max(seconds):.1f})  {peak:5.2f} GB"


def main() -> int:
    """Run both sides and print the comparison."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=PEERS)
    parser.add_argument("data", help="JSON Lines: chosen + rejected for reward, prompt + completion for sft")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--rows", type=int, default=64, help="the size of a seeded random sample of the file")
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--learning_rate", type=float, default=1e-6)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    pairs = [[measure_in_fresh_process(ours, options) for ours in (True, False)] for _ in range(options.repeats)]
    our_runs, peer_runs = map(list, zip(*pairs, strict=True))
    our_seconds, peer_seconds = (statistics.median(run.seconds for run in runs) for runs in (our_runs, peer_runs))
    gaps = [abs(a - b) / abs(b) for a, b in zip(our_runs[0].losses, peer_runs[0].losses, strict=True)]
    agree = all(gap <= LOSS_TOLERANCE for gap in gaps)

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"
    print(f"{options.task}, {options.model}, {options.rows} rows, batch {options.batch_size}, {device}")
    print(summary("hf_rlhf_trainers", our_runs))
    print(summary(PEERS[options.task], peer_runs))
    print(f"speed-up {peer_seconds / our_seconds:.2f}x")
    verdict = "agree" if agree else "DISAGREE"
    print(f"losses {verdict}: relative gap {gaps[0]:.1e} at the first step, at most {max(gaps):.1e} over {len(gaps)}")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
