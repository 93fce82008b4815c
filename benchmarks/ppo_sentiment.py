"""Teach distilgpt2 to continue film reviews favourably, and print its learning curve on held-out prompts.

    python benchmarks/ppo_sentiment.py prompts.jsonl

The reward is the probability of "positive" that the SST-2 DistilBERT gives the prompt with its completion.
"""

import argparse
import tempfile

import datasets
import transformers

from hf_rlhf_trainers import PPOArguments, PPOTrainer

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EPISODES, EPOCHS = 32, 2


def main() -> None:
    """Train, and evaluate every few rollouts."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="JSON Lines with a prompt")
    parser.add_argument("--rollouts", type=int, default=60)
    parser.add_argument("--every", type=int, default=15, help="rollouts between two evaluations")
    parser.add_argument("--held_out", type=int, default=256)
    options = parser.parse_args()
    prompts = datasets.load_dataset("json", data_files=options.data, split="train").unique("prompt")
    rows = datasets.Dataset.from_dict({"prompt": prompts}).train_test_split(options.held_out, seed=0)
    judge = transformers.pipeline("text-classification", JUDGE, batch_size=EPISODES)

    def positive(prompts: list[str], completions: list[str]) -> list[float]:
        verdicts = judge([prompt + completion for prompt, completion in zip(prompts, completions, strict=True)])
        return [each["score"] if each["label"] == "POSITIVE" else 1 - each["score"] for each in verdicts]

    with tempfile.TemporaryDirectory() as output_dir:
        args = PPOArguments(
            output_dir,
            per_device_train_batch_size=EPISODES,
            per_device_eval_batch_size=64,
            num_ppo_epochs=EPOCHS,
            max_steps=options.rollouts * EPOCHS,
            max_completion_length=16,
            learning_rate=5e-5,
            lr_scheduler_type="constant",
            kl_coef=0.03,
            eval_strategy="steps",
            eval_steps=options.every * EPOCHS,
            eval_on_start=True,
            logging_steps=5 * EPOCHS,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = PPOTrainer("distilbert/distilgpt2", args, None, rows["train"], rows["test"], reward_funcs=positive)
        trainer.train()
    for entry in trainer.state.log_history:
        if "eval_reward" in entry:
            print(
                f"rollout {entry['step'] // EPOCHS:3}: positive {entry['eval_reward']:.3f}, KL {entry['eval_kl']:.2f}"
            )


if __name__ == "__main__":
    main()
