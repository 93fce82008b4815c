"""Train one reward model with our trainer or with TRL's, on the same batches, and save it for `hf-rlhf evaluate`.

python benchmarks/reward_accuracy.py ours train.jsonl out/ours
python benchmarks/reward_accuracy.py trl train.jsonl out/trl
"""

import argparse
import json
import time
from pathlib import Path

import torch
import transformers
import trl
from datasets import Dataset
from measuring import device_name, training_options

from hf_rlhf_trainers import RewardTrainer


def main() -> None:
    """Print the time from raw pairs to a trained model."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("side", choices=("ours", "trl"))
    parser.add_argument("train", type=Path, help="JSON Lines with chosen and rejected")
    parser.add_argument("output_dir")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--learning_rate", type=float, default=3e-5)
    options = parser.parse_args()

    with options.train.open(encoding="utf-8") as file:
        rows = Dataset.from_list([json.loads(line) for line in file]).shuffle(seed=0)
    rows = rows.select(range(options.steps * options.batch_size))
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    if tokenizer.pad_token in (None, tokenizer.eos_token):  # A stock classifier would not read its score at the EOS.
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(1)
    transformers.set_seed(0)  # Both sides start from the same head.
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model, num_labels=1, dtype=torch.float32, pad_token_id=tokenizer.pad_token_id
    )
    settings = training_options(options.output_dir, options.batch_size) | {"learning_rate": options.learning_rate}

    start = time.perf_counter()
    if options.side == "ours":
        trainer = RewardTrainer(model, transformers.TrainingArguments(**settings), None, rows, None, tokenizer)
    else:  # TRL at its quickest, without its default gradient checkpointing.
        config = trl.RewardConfig(**settings, gradient_checkpointing=False, max_length=None)
        trainer = trl.RewardTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    trainer.remove_callback(transformers.PrinterCallback)
    loss = trainer.train().training_loss
    seconds = time.perf_counter() - start
    trainer.save_model()
    print(f"{options.side}: {len(rows)} pairs in {seconds:.1f} s on {device_name()}, with a mean loss of {loss:.4f}")


if __name__ == "__main__":
    main()
