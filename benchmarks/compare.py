"""Train with this library and with its peer on the same batches, and compare time, memory and losses.

    python benchmarks/compare.py reward pairs.jsonl       # against TRL's RewardTrainer
    python benchmarks/compare.py sft completions.jsonl    # against the stock Trainer
    python benchmarks/compare.py dpo pairs.jsonl          # against TRL's DPOTrainer
    python benchmarks/compare.py grpo prompts.jsonl       # against TRL's GRPOTrainer

Runs alternate, each in a fresh process, in fp32 and without gradient checkpointing. The time is that of `train()`,
which for this library includes its test of the model. The exit status is 1 if the losses disagree.
"""

import argparse
import json
import statistics
import sys
from functools import partial
from typing import Any

import datasets
import torch
import transformers
from measuring import Run, measure
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import hf_rlhf_trainers

LOSS_TOLERANCE = 0.01  # Relative, at every step. Rounding differences grow as the optimizer runs.
COMPLETION_TOKENS = 32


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


def language_model(name: str) -> tuple[Any, Any]:
    """A causal model, and its tokenizer with a padding token."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tokenizer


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
    model, tokenizer = language_model(name)

    def tokenize(row: dict[str, str]) -> dict[str, list[int]]:
        prompt = tokenizer(row["prompt"])["input_ids"]
        answer = [*tokenizer(row["completion"], add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    trainer_class = hf_rlhf_trainers.SFTTrainer if ours else transformers.Trainer
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    return trainer_class(model, transformers.TrainingArguments(**settings), collator, rows.map(tokenize))


def dpo_trainer(ours: bool, name: str, rows: datasets.Dataset, settings: dict[str, Any]) -> transformers.Trainer:
    """Each side tokenises the raw pairs itself, and runs a frozen reference at every step."""
    (model, tokenizer), (reference, _) = language_model(name), language_model(name)
    shared = {"ref_model": reference, "train_dataset": rows, "processing_class": tokenizer}
    if ours:
        return hf_rlhf_trainers.DPOTrainer(model, transformers.TrainingArguments(**settings), **shared)
    import trl

    config = trl.DPOConfig(**settings, gradient_checkpointing=False, max_length=None)
    return trl.DPOTrainer(model, args=config, **shared)


def grpo_trainer(ours: bool, name: str, rows: datasets.Dataset, settings: dict[str, Any]) -> transformers.Trainer:
    """Groups of 8 completions, with a reward that takes no time and no KL term, which is both sides' default."""
    model, tokenizer = language_model(name)

    def variety(completions: list[str], **_: Any) -> list[int]:
        return [len(set(completion)) for completion in completions]

    settings = {**settings, "num_generations": 8, "max_completion_length": COMPLETION_TOKENS}
    shared = {"reward_funcs": variety, "train_dataset": rows.select_columns("prompt"), "processing_class": tokenizer}
    if ours:
        return hf_rlhf_trainers.GRPOTrainer(model, hf_rlhf_trainers.GRPOArguments(**settings), **shared)
    import trl

    return trl.GRPOTrainer(model, args=trl.GRPOConfig(**settings, gradient_checkpointing=False), **shared)


TASKS = {
    "reward": ("TRL RewardTrainer", reward_trainer),
    "sft": ("transformers Trainer", sft_trainer),
    "dpo": ("TRL DPOTrainer", dpo_trainer),
    "grpo": ("TRL GRPOTrainer", grpo_trainer),
}


def build(ours: bool, options: argparse.Namespace, output_dir: str) -> transformers.Trainer:
    """One side's trainer."""
    rows = datasets.load_dataset("json", data_files=options.data, split="train").shuffle(seed=0).take(options.rows)
    settings = training_options(options, output_dir)
    if not ours and options.peer_batch_size:
        steps = options.batch_size // options.peer_batch_size
        settings |= {"per_device_train_batch_size": options.peer_batch_size, "gradient_accumulation_steps": steps}
    return TASKS[options.task][1](ours, options.model, rows, settings | ({} if ours else options.peer_options))


def summary(name: str, runs: list[Run]) -> str:
    """One line of the report."""
    seconds, peak = [run.seconds for run in runs], max(run.peak_gigabytes for run in runs)
    return f"{name:22} {statistics.median(seconds):7.1f} s ({min(seconds):.1f} to {max(seconds):.1f})  {peak:5.2f} GB"


def main() -> int:
    """Run both sides and print the comparison."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument(
        "data", help="JSON Lines: pairs for reward and dpo, prompt + completion for sft, prompt for grpo"
    )
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--rows", type=int, default=64, help="the size of a seeded random sample of the file")
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--learning_rate", type=float, default=1e-6)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer_batch_size", type=int, help="the peer accumulates each batch in parts of this size")
    parser.add_argument("--peer_options", type=json.loads, default={}, help="more arguments for the peer, as JSON")
    options = parser.parse_args()
    if options.peer_batch_size and options.batch_size % options.peer_batch_size:
        parser.error("--peer_batch_size must divide --batch_size.")

    runs = [measure(partial(build, ours, options)) for ours in (True, False) * options.repeats]
    our_runs, peer_runs = runs[::2], runs[1::2]
    our_seconds, peer_seconds = (statistics.median(run.seconds for run in runs) for runs in (our_runs, peer_runs))

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"
    print(f"{options.task}, {options.model}, {options.rows} rows, batch {options.batch_size}, {device}")
    print(summary("hf_rlhf_trainers", our_runs))
    print(summary(TASKS[options.task][0], peer_runs))
    print(f"speed-up {peer_seconds / our_seconds:.2f}x")
    if options.task == "grpo":  # The sides draw other samples, so what can agree is the amount of work.
        lengths = [our_runs[0].logged("completion_length"), peer_runs[0].logged("completions/mean_length")]
        print(" and ".join(f"{len(each)} steps of {statistics.mean(each):.1f} tokens a completion" for each in lengths))
        return 0
    gaps = [abs(a - b) / abs(b) for a, b in zip(our_runs[0].logged("loss"), peer_runs[0].logged("loss"), strict=True)]
    agree = all(gap <= LOSS_TOLERANCE for gap in gaps)
    verdict = "agree" if agree else "DISAGREE"
    print(f"losses {verdict}: relative gap {gaps[0]:.1e} at the first step, at most {max(gaps):.1e} over {len(gaps)}")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
