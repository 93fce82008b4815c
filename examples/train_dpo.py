"""Train a support agent on preference pairs with DPO, with `python` or `accelerate launch`.

python examples/train_dpo.py --output_dir out/dpo    # and any DPOArguments flag
"""

from dataclasses import dataclass
from pathlib import Path

from peft import LoraConfig
from transformers import HfArgumentParser

from hf_rlhf_trainers import DPOArguments, DPOTrainer

DATA = Path(__file__).parent / "data"


@dataclass
class ScriptArguments:
    """What to train, and on which files. A `lora_rank` above 0 trains an adapter."""

    model: str = "EleutherAI/pythia-70m"
    train_data: str = str(DATA / "replies_train.jsonl")
    eval_data: str = str(DATA / "replies_eval.jsonl")
    lora_rank: int = 0


def main() -> None:
    """Train and save, then write the held-out implicit rewards and metrics."""
    script, args = HfArgumentParser((ScriptArguments, DPOArguments)).parse_args_into_dataclasses()
    adapter = LoraConfig(r=script.lora_rank, target_modules="all-linear") if script.lora_rank else None

    trainer = DPOTrainer(
        script.model, args, train_dataset=script.train_data, eval_dataset=script.eval_data, peft_config=adapter
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()

    predictions = trainer.predict(script.eval_data, metric_key_prefix="eval")
    trainer.save_predictions(predictions)
    trainer.log_metrics("eval", predictions.metrics)
    trainer.save_metrics("eval", predictions.metrics)


if __name__ == "__main__":
    main()
