"""Teach distilgpt2 to prefer favourable film reviews with DPO, and print its accuracy on held-out pairs.

python benchmarks/dpo_sentiment.py train.jsonl eval.jsonl
"""

import argparse
import tempfile

from hf_rlhf_trainers import DPOArguments, DPOTrainer


def main() -> None:
    """Train, then evaluate."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", help="JSON Lines with chosen and rejected")
    parser.add_argument("held_out", help="the same")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as output_dir:
        args = DPOArguments(output_dir, max_steps=options.steps, save_strategy="no", disable_tqdm=True)
        trainer = DPOTrainer("distilbert/distilgpt2", args, None, options.train, options.held_out)
        trainer.train()
        metrics = trainer.evaluate()
    print(f"accuracy {metrics['eval_accuracy']:.3f}; the longer response: {metrics['eval_longer_accuracy']:.3f}")


if __name__ == "__main__":
    main()
