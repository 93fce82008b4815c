"""PPO's episodes a second and peak memory, against TRL 1.12.0, the last release that has PPO.

    pip install --no-deps --target trl-1.12 trl==1.12.0
    python benchmarks/ppo_speed.py prompts.jsonl --trl trl-1.12

Every side has a policy, a frozen reference and a reward model of one size. TRL also has a critic of that size, as has
one of our two sides. Runs alternate, each in a fresh process, in fp32 and without gradient checkpointing. The time is
that of `train()`.
"""

import argparse
import statistics
import sys
from functools import partial
from typing import Any

import datasets
import torch
from measuring import measure
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from hf_rlhf_trainers import CriticModel, PPOArguments, PPOTrainer, RewardScorer

SIDES = ("TRL 1.12.0", "ours, separate critic", "ours, shared head")


def build(side: str, options: argparse.Namespace, output_dir: str) -> Any:
    """One side's trainer."""
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.convert_ids_to_tokens(188)  # A byte that text does not have.
    rows = datasets.load_dataset("json", data_files=options.data, split="train").take(
        options.rollouts * options.episodes
    )
    policy = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)

    def classifier() -> Any:
        return AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=1, dtype=torch.float32)

    settings = {"output_dir": output_dir, "num_train_epochs": 1, "num_ppo_epochs": options.epochs, "temperature": 1.0}
    settings |= {
        "per_device_train_batch_size": options.batch_size,
        "gradient_accumulation_steps": options.episodes // options.batch_size,
    }
    settings |= {"learning_rate": 1e-6, "save_strategy": "no", "report_to": "none", "disable_tqdm": True, "bf16": False}
    if side != SIDES[0]:
        args = PPOArguments(
            **settings, max_completion_length=options.tokens, per_device_rollout_batch_size=options.episodes
        )
        critic = CriticModel.from_backbone(options.model, dtype=torch.float32) if side == SIDES[1] else None
        scorer = RewardScorer(classifier().to(args.device), tokenizer, batch_size=options.episodes)
        return PPOTrainer(
            policy, args, train_dataset=rows, processing_class=tokenizer, reward_funcs=scorer, value_model=critic
        )

    sys.path.insert(0, options.trl)
    import trl
    from trl.experimental import ppo

    assert trl.__version__ == "1.12.0", f"--trl holds TRL {trl.__version__}"
    settings |= {
        "response_length": options.tokens,
        "local_rollout_forward_batch_size": options.episodes,
        "stop_token": "eos",
    }
    config = ppo.PPOConfig(**settings, gradient_checkpointing=False, num_sample_generations=0)
    rows = rows.map(lambda row: {"input_ids": tokenizer(row["prompt"])["input_ids"]}, remove_columns=rows.column_names)
    models = {"model": policy, "ref_model": None, "reward_model": classifier(), "value_model": classifier()}
    return ppo.PPOTrainer(config, tokenizer, **models, train_dataset=rows, eval_dataset=rows)


def main() -> None:
    """Run every side and print the comparison."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="JSON Lines with a prompt")
    parser.add_argument("--trl", required=True, help="a folder that holds trl 1.12.0")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    for name, default in {
        "rollouts": 2,
        "episodes": 32,
        "batch_size": 32,
        "tokens": 24,
        "epochs": 2,
        "repeats": 3,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    runs: dict[str, list[tuple[float, float]]] = {side: [] for side in SIDES}
    for side in SIDES * options.repeats:
        run = measure(partial(build, side, options))
        runs[side].append((options.rollouts * options.episodes / run.seconds, run.peak_gigabytes))
    peer = statistics.median(speed for speed, _ in runs[SIDES[0]])
    for side in SIDES:
        speeds, peaks = zip(*runs[side], strict=True)
        speed = statistics.median(speeds)
        spread = f"({min(speeds):.2f} to {max(speeds):.2f})"
        print(f"{side:22} {speed:.2f} episodes/s {spread}  {speed / peer:.2f}x  {max(peaks):.2f} GB")


if __name__ == "__main__":
    main()
