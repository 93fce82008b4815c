"""Fine-tune a small model, train a reward model on top of it, and print held-out figures before and after."""

import argparse
from pathlib import Path
from typing import Any

import transformers
from datasets import Dataset, load_dataset

from hf_rlhf_trainers import RewardArguments, RewardScorer, RewardTrainer, SFTArguments, SFTTrainer

SETTINGS: dict[str, Any] = {
    "num_train_epochs": 2,
    "learning_rate": 5e-5,
    "warmup_steps": 2,
    "logging_steps": 10,
    "per_device_eval_batch_size": 20,
    "save_strategy": "no",
    "dataloader_pin_memory": False,
}


def rows(name: str) -> Dataset:
    """One of the model-written files beside this script."""
    return load_dataset("json", data_files=str(Path(__file__).parent / "data" / f"{name}.jsonl"), split="train")


def table(title: str, before: dict[str, float], after: dict[str, float], names: list[str]) -> list[str]:
    """Metrics side by side."""
    lines = [f"  {name:36}{before[f'test_{name}']:8.2f}{after[f'test_{name}']:8.2f}" for name in names]
    return ["", f"{title:38}{'before':>8}{'after':>8}", *lines]


def fine_tune(model: str, folder: Path) -> list[str]:
    """Teach the model to summarise support tickets."""
    args = SFTArguments(str(folder), predict_with_generate=True, max_new_tokens=24, **SETTINGS)
    trainer, held_out = SFTTrainer(model, args, train_dataset=rows("tickets_train")), rows("tickets_eval")
    before = trainer.predict(held_out)
    trainer.train()
    trainer.save_model()
    after = trainer.predict(held_out)
    return [
        *table("Ticket summaries, held out", before.metrics, after.metrics, ["perplexity", "rouge-l", "bleu-4"]),
        f"  reference: {after.rows[0]['label']!r}",
        f"  before:    {before.rows[0]['predict']!r}",
        f"  after:     {after.rows[0]['predict']!r}",
        f"  all rows:  {trainer.save_predictions(after)}",
    ]


def train_reward_model(model: Path, folder: Path) -> list[str]:
    """Teach it to prefer helpful replies, then score with the saved copy."""
    args = RewardArguments(str(folder), **SETTINGS)
    trainer, held_out = RewardTrainer(model, args, train_dataset=rows("replies_train")), rows("replies_eval")
    before = trainer.predict(held_out)
    trainer.train()
    trainer.save_model()
    after = trainer.predict(held_out)

    pair = held_out[0]
    chosen, rejected = RewardScorer.from_pretrained(folder)(
        [pair["prompt"] + pair[side] for side in ("chosen", "rejected")]
    )
    return [
        *table("Reply preferences, held out", before.metrics, after.metrics, ["accuracy", "longer_accuracy", "loss"]),
        f"  reloaded from {folder}, with the score in memory beside it:",
        f"  {chosen:+6.2f} ({after.rows[0]['chosen']:+.2f}) {pair['chosen']!r}",
        f"  {rejected:+6.2f} ({after.rows[0]['rejected']:+.2f}) {pair['rejected']!r}",
    ]


def main() -> None:
    """Run both stages, on the GPU if there is one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--output_dir", type=Path, default=Path("out/demo"))
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()

    report = fine_tune(options.model, options.output_dir / "sft")
    report += train_reward_model(options.output_dir / "sft", options.output_dir / "reward")
    print("\n".join(report))


if __name__ == "__main__":
    main()
