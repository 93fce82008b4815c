"""The same training for each side, on a model from a config and random rows. Nothing is downloaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import stock
import tokenizers
import torch
import transformers
from measuring import training_options

import hf_rlhf_trainers
from hf_rlhf_trainers import RolloutEngine, RolloutRequest, Trajectory

PAD, EOS = 0, 1
GROUP_SIZE = 8


class Work(NamedTuple):
    """A method and its data. Lengths have a long tail, and are given as the median and the greatest."""

    method: str
    responses: int
    prompt_tokens: tuple[int, int] = (200, 1024)
    response_tokens: tuple[int, int] = (100, 512)


WORKS = {
    "sft": Work("SFT", 1),
    "reward": Work("Reward", 2),
    "dpo": Work("DPO", 2),
    "grpo": Work("GRPO", GROUP_SIZE, (800, 1024), (100, 256)),
}


class Example(NamedTuple):
    """Token ids. Each response ends in EOS."""

    prompt: list[int]
    responses: list[list[int]]


@dataclass(frozen=True)
class Training:
    """Builds a trainer.

    Attributes:
        shape: The model's config.
        side: "ours", "TRL", or the stock `Trainer`, "padded" or "padding-free".
        rows: The prompts in the dataset.
        batch_size: The prompts in a step.
        bf16: Weights and autocast. With fp32 weights, experts would ignore autocast and compute in fp32.
    """

    shape: dict[str, Any]
    work: Work
    side: str
    rows: int
    batch_size: int
    epochs: int = 1
    bf16: bool = False

    def __call__(self, output_dir: str) -> transformers.Trainer:
        options = training_options(output_dir, self.batch_size) | {"num_train_epochs": self.epochs, "bf16": self.bf16}
        options["use_cpu"] = not torch.cuda.is_available()
        # With equal weights every DPO loss would be log 2, whatever the models compute.
        models = {"model": self._model(0)} | ({"ref_model": self._model(1)} if self.work.method == "DPO" else {})
        build = {"ours": self._ours, "TRL": self._trl}.get(self.side, self._stock)
        return build(options, self.examples(), **models)

    def examples(self) -> list[Example]:
        """The dataset, which is the same for every side."""

        def tokens(median: int, most: int) -> list[int]:
            length = np.clip(generator.lognormal(np.log(median), 0.7), 2, most)
            return generator.integers(EOS + 1, self.shape["vocab_size"], int(length)).tolist()

        def response() -> list[int]:
            return [*tokens(*work.response_tokens)[1:], EOS]

        generator, work = np.random.default_rng(0), self.work
        return [
            Example(tokens(*work.prompt_tokens), [response() for _ in range(work.responses)]) for _ in range(self.rows)
        ]

    def _model(self, seed: int) -> transformers.PreTrainedModel:
        tokens = {"pad_token_id": PAD, "bos_token_id": None, "eos_token_id": EOS}
        config = transformers.AutoConfig.for_model(**self.shape, **tokens, num_labels=1, use_cache=False)
        is_reward, on_gpu = self.work.method == "Reward", torch.cuda.is_available()
        auto = transformers.AutoModelForSequenceClassification if is_reward else transformers.AutoModelForCausalLM
        attention = stock.FLASH_ATTENTION if on_gpu and self.side == "padding-free" else "sdpa"
        torch.manual_seed(seed)
        with torch.device("cuda" if on_gpu else "cpu"):  # A CPU takes many seconds to draw a billion weights.
            dtype = torch.bfloat16 if self.bf16 else torch.float32
            return auto.from_config(config, dtype=dtype, attn_implementation=attention)

    def _stock(self, options: dict[str, Any], examples: list[Example], model: Any, **reference: Any) -> Any:
        rows = list(map(_sequences, examples))
        if self.work.method == "GRPO":
            rewards = [_rewards(example.responses) for example in examples]
            rows = [
                [row | {"reward": r} for row, r in zip(*each, strict=True)] for each in zip(rows, rewards, strict=True)
            ]
        args = transformers.TrainingArguments(**options, remove_unused_columns=False)
        collator = stock.Collator(_tokenizer(self.shape["vocab_size"]), self.side == "padding-free")
        trainer_class = getattr(stock, f"{self.work.method}Trainer", transformers.Trainer)
        return trainer_class(model, args, collator, rows, **reference)

    def _ours(self, options: dict[str, Any], examples: list[Example], **inputs: Any) -> Any:
        if (method := self.work.method) == "GRPO":
            options |= self._group_options()
            inputs |= {"reward_funcs": _rewards, "rollout_engine": _Replay(examples)}
        trainer = getattr(hf_rlhf_trainers, f"{method}Trainer")(
            args=getattr(hf_rlhf_trainers, f"{method}Arguments")(**options),
            train_dataset=list(map(self._row, examples)),
            processing_class=_tokenizer(self.shape["vocab_size"]),
            **inputs,
        )
        if not trainer.compute_path.fast:
            raise RuntimeError(f"The fast path is not taken, because {trainer.compute_path.reason}.")
        return trainer

    def _trl(self, options: dict[str, Any], examples: list[Example], **inputs: Any) -> Any:
        import datasets
        import trl

        def rollout(prompts: list[str], _trainer: object) -> dict[str, Any]:
            prompt_ids = tokenizer(prompts)["input_ids"]
            completions = _Replay(examples).completions(prompt_ids)
            return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None}

        tokenizer, options["gradient_checkpointing"] = _tokenizer(self.shape["vocab_size"]), False
        if (method := self.work.method) == "GRPO":
            del options["train_sampling_strategy"]  # It has a sampler of its own.
            options |= self._group_options() | {"shuffle_dataset": False}
            inputs |= {"reward_funcs": _rewards, "rollout_func": rollout}
        else:
            options["max_length"] = None
        if "router_aux_loss_coef" in (config_class := getattr(trl, f"{method}Config")).__dataclass_fields__:
            options["router_aux_loss_coef"] = 0.0  # No other side adds that loss.
        rows = datasets.Dataset.from_list(list(map(self._row, examples)))
        trainer_class = getattr(trl, f"{method}Trainer")
        return trainer_class(args=config_class(**options), train_dataset=rows, processing_class=tokenizer, **inputs)

    def _group_options(self) -> dict[str, int]:
        sizes = {"num_generations": GROUP_SIZE, "per_device_train_batch_size": self.batch_size * GROUP_SIZE}
        return sizes | {"max_completion_length": self.work.response_tokens[1]}

    def _row(self, example: Example) -> dict[str, Any]:
        """In a format that we and TRL both read. Both add the EOS to a text."""
        if self.work.method == "SFT":
            return _sequences(example)[0]
        if self.work.method == "GRPO":
            return {"prompt": _text(example.prompt)}
        chosen, rejected = (_text(response[:-1]) for response in example.responses)
        return {"prompt": _text(example.prompt), "chosen": chosen, "rejected": rejected}


class _Replay(RolloutEngine):
    """Gives the examples' responses, so that every side learns from the same completions and none is timed sampling."""

    matches_trainer = True  # As the default engine does. An on-policy update reads none of the sampler's numbers.

    def __init__(self, examples: list[Example]) -> None:
        self._responses = {tuple(example.prompt): example.responses for example in examples}

    def completions(self, prompts: list[list[int]]) -> list[list[int]]:
        return [self._responses[tuple(prompt)][row % GROUP_SIZE] for row, prompt in enumerate(prompts)]

    def generate(self, requests: Sequence[RolloutRequest]) -> list[Trajectory]:
        completions = self.completions([request.prompt.ids for request in requests])
        return [Trajectory(ids, [True] * len(ids), [0.0] * len(ids), True, [0.0] * len(ids)) for ids in completions]


def _rewards(completion_ids: list[list[int]], **_: object) -> list[float]:
    """Length, since with a reward that is unrelated to it the loss is too near 0 to compare."""
    return [float(len(ids)) for ids in completion_ids]


def _sequences(example: Example) -> list[dict[str, list[int]]]:
    prompt = example.prompt
    return [{"input_ids": prompt + ids, "labels": [-100] * len(prompt) + ids} for ids in example.responses]


def _text(ids: list[int]) -> str:
    return "".join(f" {token}" for token in ids)


@cache
def _tokenizer(size: int) -> transformers.PreTrainedTokenizerFast:
    """Each word is the number of its token."""
    words = {"<pad>": PAD, "<eos>": EOS} | {str(token): token for token in range(EOS + 1, size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>")
