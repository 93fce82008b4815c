"""Train a support agent with GRPO, with `python` or `accelerate launch`.

python examples/train_grpo.py --output_dir out/grpo    # and any GRPOArguments flag
"""

from dataclasses import dataclass
from pathlib import Path

from peft import LoraConfig
from transformers import HfArgumentParser

from hf_rlhf_trainers import GRPOArguments, GRPOTrainer

DATA = Path(__file__).parent / "data"
COURTESIES = ("sorry", "thank", "please", "help")


@dataclass
class ScriptArguments:
    """What to train, and on which prompts. A `reward_model`, such as `train_reward.py` saves, replaces `courtesy`."""

    model: str = "EleutherAI/pythia-70m"
    train_data: str = str(DATA / "replies_train.jsonl")
    eval_data: str = str(DATA / "replies_eval.jsonl")
    reward_model: str | None = None
    lora_rank: int = 0


def courtesy(completions: list[str]) -> list[float]:
    """The share of the courteous words that each completion uses."""
    return [sum(word in completion.lower() for word in COURTESIES) / len(COURTESIES) for completion in completions]


def main() -> None:
    """Train and save, then write held-out completions with their rewards."""
    script, args = HfArgumentParser((ScriptArguments, GRPOArguments)).parse_args_into_dataclasses()
    adapter = LoraConfig(r=script.lora_rank, target_modules="all-linear") if script.lora_rank else None

    trainer = GRPOTrainer(
        script.model,
        args,
        train_dataset=script.train_data,
        eval_dataset=script.eval_data,
        reward_funcs=script.reward_model or courtesy,
        peft_config=adapter,
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()

    predictions = trainer.predict(script.eval_data, metric_key_prefix="eval")
    trainer.save_predictions(predictions)
    trainer.log_metrics("eval", predictions.metrics)
    trainer.save_metrics("eval", predictions.metrics)


if __name__ == "__main__":
    main()
