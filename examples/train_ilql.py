"""Train a support agent with ILQL on good and bad replies, with `python` or `accelerate launch`.

python examples/train_ilql.py --output_dir out/ilql --beta 4    # and any ILQLArguments flag
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import LoraConfig
from transformers import HfArgumentParser

from hf_rlhf_trainers import ILQLArguments, ILQLTrainer

DATA = Path(__file__).parent / "data"


@dataclass
class ScriptArguments:
    """What to train, and on which preference pairs. A `lora_rank` above 0 trains an adapter and the heads."""

    model: str = "EleutherAI/pythia-70m"
    train_data: str = str(DATA / "replies_train.jsonl")
    eval_data: str = str(DATA / "replies_eval.jsonl")
    lora_rank: int = 0


def episodes(file: str, rewards: dict[str, float]) -> list[dict[str, Any]]:
    """One row for each side of a pair that `rewards` names."""
    pairs = map(json.loads, Path(file).read_text(encoding="utf-8").splitlines())
    return [
        {"prompt": pair["prompt"], "completion": pair[side], "reward": reward}
        for pair in pairs
        for side, reward in rewards.items()
    ]


def main() -> None:
    """Train and save, then write steered replies to the held-out prompts."""
    parser = HfArgumentParser((ScriptArguments, ILQLArguments))
    parser.set_defaults(predict_with_generate=True, max_new_tokens=24)
    script, args = parser.parse_args_into_dataclasses()
    adapter = LoraConfig(r=script.lora_rank, target_modules="all-linear") if script.lora_rank else None
    train, held_out = (
        episodes(script.train_data, {"chosen": 1, "rejected": -1}),
        episodes(script.eval_data, {"chosen": 1}),
    )

    trainer = ILQLTrainer(script.model, args, train_dataset=train, eval_dataset=held_out, peft_config=adapter)
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()

    predictions = trainer.predict(held_out, metric_key_prefix="eval")
    trainer.save_predictions(predictions)
    trainer.log_metrics("eval", predictions.metrics)
    trainer.save_metrics("eval", predictions.metrics)


if __name__ == "__main__":
    main()
