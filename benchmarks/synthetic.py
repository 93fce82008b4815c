"""Llama-shaped models from a config, and random rows of realistic lengths. Nothing is downloaded."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from measuring import training_options
from torch.nn.functional import logsigmoid

import hf_rlhf_trainers

TASKS = ["sft", "reward", "equal"]  # The last has nothing to save: one length, and every token labelled.
SHAPES = {
    "1b": {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    | {"num_attention_heads": 32, "num_key_value_heads": 8},
    "small": {"vocab_size": 8192, "hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4}
    | {"num_attention_heads": 4, "num_key_value_heads": 2},
}


@dataclass(frozen=True)
class Training:
    """One epoch of one of `TASKS`. The `side` is "stock", "ours", or one of our attention back ends."""

    task: str
    side: str
    shape: str
    rows: int
    batch_size: int
    bf16: bool = False
    warm_up: int = 0

    def __call__(self, output_dir: str) -> transformers.Trainer:
        """The trainer, after `warm_up` forward and backward passes that change no weight."""
        if self.side not in ("stock", "ours"):
            os.environ["HF_RLHF_ATTENTION"] = self.side
        config = transformers.LlamaConfig(**SHAPES[self.shape], tie_word_embeddings=True, pad_token_id=0, num_labels=1)
        options = training_options(output_dir, self.batch_size) | {"bf16": self.bf16, "remove_unused_columns": False}
        args = transformers.TrainingArguments(**options, use_cpu=not torch.cuda.is_available())
        if self.task != "reward":
            trainer_class = transformers.Trainer if self.side == "stock" else hf_rlhf_trainers.SFTTrainer
            model_class, collator = transformers.LlamaForCausalLM, hf_rlhf_trainers.SFTDataCollator()
        else:
            trainer_class = _StockRewardTrainer if self.side == "stock" else hf_rlhf_trainers.RewardTrainer
            model_class, collator = transformers.LlamaForSequenceClassification, _pad_pairs
        with args.device:
            model = model_class(config)
        generator = np.random.default_rng(0)
        rows = [_row(self.task, generator, config.vocab_size) for _ in range(self.rows)]
        trainer = trainer_class(model, args, collator, rows)
        for _ in range(self.warm_up):
            batch = {name: each.to(args.device) for name, each in collator(rows[: self.batch_size]).items()}
            with torch.autocast(args.device.type, torch.bfloat16, enabled=self.bf16):
                loss = trainer.compute_loss(model, batch)
            loss.backward()
        model.zero_grad()
        if self.side != "stock" and not trainer.compute_path.fast:
            raise RuntimeError(f"The fast path is not taken, because {trainer.compute_path.reason}.")
        return trainer


def _row(task: str, generator: np.random.Generator, vocabulary: int) -> dict[str, list[int]]:
    def tokens(median: int, most: int) -> list[int]:
        length = np.clip(generator.lognormal(np.log(median), 0.7), 4, most)
        return generator.integers(3, vocabulary, int(length)).tolist()

    if task == "equal":
        ids = generator.integers(3, vocabulary, 512).tolist()
        return {"input_ids": ids, "labels": ids}
    prompt, first, second = tokens(200, 1024), tokens(100, 512), tokens(100, 512)
    if task == "sft":
        return {"input_ids": prompt + first, "labels": [-100] * len(prompt) + first}
    return {"better": prompt + first, "worse": prompt + second}


def _pad_pairs(pairs: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    rows = [torch.tensor(pair[side]) for side in ("better", "worse") for pair in pairs]
    input_ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": input_ids, "attention_mask": (input_ids != 0).long()}


class _StockRewardTrainer(transformers.Trainer):
    def compute_loss(self, model: Any, inputs: dict[str, torch.Tensor], **_: Any) -> torch.Tensor:
        chosen, rejected = model(**inputs, use_cache=False).logits.float().chunk(2)
        return -logsigmoid(chosen - rejected).mean()
