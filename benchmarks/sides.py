"""How each library does each kind of work. A side is a function of the work and of a folder, which returns a job."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import accumulate, pairwise, permutations
from math import ceil
from operator import attrgetter
from typing import Any

import torch
import transformers
from agent import look_up
from agent import prompt as agent_prompt
from datasets import Dataset
from measuring import Job, training_options
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments
from transformers.modeling_layers import GenericForSequenceClassification

import hf_rlhf_trainers

NEW_TOKENS = 32
EQUAL_LENGTH = 256

Row = dict[str, Any]


@dataclass(frozen=True)
class Work:
    """A model's name, the rows in the order in which they are taken, how many make a step, and a sample's length."""

    model: str
    rows: list[Row]
    batch_size: int
    new_tokens: int = NEW_TOKENS
    is_accumulated: bool = False

    @property
    def rows_at_once(self) -> int:
        """The rows of one pass through the model."""
        return 1 if self.is_accumulated else self.batch_size

    def options(self, output_dir: str) -> dict[str, Any]:
        """The training arguments."""
        options = training_options(output_dir, self.rows_at_once)
        return options | {"gradient_accumulation_steps": self.batch_size // self.rows_at_once}


Side = Callable[[Work, str], Job]


def by_length(side: Side, inputs: Callable[[Work], list[Row]], work: Work, output_dir: str) -> Job:
    """`side` with its `inputs` sorted by their number of tokens."""
    tokenizer = AutoTokenizer.from_pretrained(work.model)

    def length(row: Row) -> int:
        answers = row.get("responses") or [row.get(name, "") for name in ("completion", "chosen", "rejected")]
        return max(len(tokenizer.encode(row.get("prompt", "") + answer)) for answer in answers)

    return side(replace(work, rows=sorted(inputs(work), key=length)), output_dir)


def row_by_row(side: Side, work: Work, output_dir: str) -> Job:
    """`side` with each batch accumulated from single rows, which leaves it little or no padding."""
    return side(replace(work, is_accumulated=True), output_dir)


def _tokenizer(work: Work, **options: Any) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(work.model, **options)
    if tokenizer.pad_token in (None, tokenizer.eos_token):  # A stock classifier would not read its score at the EOS.
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(1)
    return tokenizer


def _language_model(work: Work) -> Any:
    return AutoModelForCausalLM.from_pretrained(work.model, dtype=torch.float32)


def _classifier(work: Work) -> Any:
    options = {"num_labels": 1, "dtype": torch.float32, "pad_token_id": _tokenizer(work).pad_token_id}
    config = transformers.AutoConfig.from_pretrained(work.model)
    if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return AutoModelForSequenceClassification.from_pretrained(work.model, **options)
    # TRL takes only classifiers, so a model that has none gets transformers' generic one, on both sides.
    base = transformers.MODEL_MAPPING[type(config)].__base__
    namespace = {"__module__": base.__module__, "config_class": type(config)}
    return type("Classifier", (GenericForSequenceClassification, base), namespace).from_pretrained(
        work.model, **options
    )


def _placed(model: Any) -> Any:
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


# Reward models. Each side tokenises the rows itself.


def our_reward(work: Work, output_dir: str) -> Job:
    """Pairs or rankings."""
    args = TrainingArguments(**work.options(output_dir))
    return hf_rlhf_trainers.RewardTrainer(_classifier(work), args, None, work.rows, None, _tokenizer(work))


def trl_reward(work: Work, output_dir: str, checkpointing: bool = False) -> Job:
    """A ranking becomes the pairs that it implies, and these stay in one step unless that is accumulated."""
    import trl

    pairs, options = list(map(_pairs, work.rows)), work.options(output_dir)
    bounds = [0, *accumulate(map(len, pairs))]
    rows = Dataset.from_list([pair for each in pairs for pair in each])
    if work.is_accumulated:
        options["gradient_accumulation_steps"] = ceil(work.batch_size * len(rows) / len(pairs))
    config = trl.RewardConfig(**options, gradient_checkpointing=checkpointing, max_length=None)
    trainer = trl.RewardTrainer(_classifier(work), config, train_dataset=rows, processing_class=_tokenizer(work))
    if not work.is_accumulated and "responses" in work.rows[0]:
        edges = [*bounds[: -1 : work.batch_size], bounds[-1]]
        steps = [list(range(start, end)) for start, end in pairwise(edges)]
        loader = torch.utils.data.DataLoader(
            trainer.train_dataset, batch_sampler=steps, collate_fn=trainer.data_collator
        )
        trainer.get_train_dataloader = lambda: trainer.accelerator.prepare(loader)
    return trainer


def _pairs(row: Row) -> list[Row]:
    if "responses" not in row:
        return [row]
    ordered = permutations(zip(row["scores"], row["responses"], strict=True), 2)
    return [{"prompt": row["prompt"], "chosen": a, "rejected": b} for (high, a), (low, b) in ordered if high > low]


# Fine-tuning. Every side gets the same token ids.


def completions(work: Work) -> list[Row]:
    """Rows that are labelled after their prompt."""
    tokenizer, rows = _tokenizer(work), []
    for row in work.rows:
        prompt = tokenizer.encode(row["prompt"])
        answer = [*tokenizer.encode(row["completion"], add_special_tokens=False), tokenizer.eos_token_id]
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return rows


def equal_rows(work: Work) -> list[Row]:
    """Rows with nothing to save: of one length, each with a first token of its own, and labelled throughout."""
    repeated = (row["input_ids"] * EQUAL_LENGTH for row in completions(work))
    rows = [[2 + number % work.batch_size, *ids[: EQUAL_LENGTH - 1]] for number, ids in enumerate(repeated)]
    return [{"input_ids": ids, "labels": ids} for ids in rows]


def fine_tuning(trainer_name: str, rows: Callable[[Work], list[Row]], work: Work, output_dir: str) -> Job:
    """One script for `Trainer` and for our `SFTTrainer`; only the class differs."""
    trainer_class = transformers.Trainer if trainer_name == "Trainer" else hf_rlhf_trainers.SFTTrainer
    args, collator = (
        TrainingArguments(**work.options(output_dir)),
        transformers.DataCollatorForSeq2Seq(_tokenizer(work)),
    )
    return trainer_class(_language_model(work), args, collator, Dataset.from_list(rows(work)))


def trl_sft(work: Work, output_dir: str, **settings: bool) -> Job:
    """TRL's `SFTTrainer`. Its `packing` would change the batches."""
    import trl

    config, rows = (
        trl.SFTConfig(**work.options(output_dir), **settings, max_length=None),
        Dataset.from_list(completions(work)),
    )
    return trl.SFTTrainer(_language_model(work), config, train_dataset=rows, processing_class=_tokenizer(work))


# DPO and KTO run a frozen reference at every step, and distillation a teacher. GRPO has none, by both sides' default.


def dpo(ours: bool, work: Work, output_dir: str, checkpointing: bool = False) -> Job:
    """Each side tokenises the pairs itself."""
    inputs = {"ref_model": _language_model(work), "train_dataset": Dataset.from_list(work.rows)}
    inputs |= {"model": _language_model(work), "processing_class": _tokenizer(work)}
    if ours:
        return hf_rlhf_trainers.DPOTrainer(args=TrainingArguments(**work.options(output_dir)), **inputs)
    import trl

    config = trl.DPOConfig(**work.options(output_dir), gradient_checkpointing=checkpointing, max_length=None)
    return trl.DPOTrainer(args=config, **inputs)


def kto(ours: bool, work: Work, output_dir: str, checkpointing: bool = False) -> Job:
    """One script, with one response for each prompt, so that no two rows share theirs. Only the import differs."""
    library = import_module("hf_rlhf_trainers.trl" if ours else "trl")
    options = work.options(output_dir)
    if work.is_accumulated:  # A response needs another row's prompt, so the smallest batch has two rows.
        options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": ceil(work.batch_size / 2)}
    config = library.KTOConfig(**options, gradient_checkpointing=checkpointing, max_length=None)
    rows = [
        {"prompt": row["prompt"], "completion": row["rejected" if number % 2 else "chosen"], "label": number % 2 == 0}
        for number, row in enumerate(work.rows)
    ]
    models = _language_model(work), _language_model(work)
    return library.KTOTrainer(*models, config, train_dataset=Dataset.from_list(rows), processing_class=_tokenizer(work))


def distill(ours: bool, work: Work, output_dir: str, checkpointing: bool = False) -> Job:
    """One script, under which both sides sample the same tokens. The teacher is a noisy copy of the student."""
    library = import_module("hf_rlhf_trainers.trl" if ours else "trl")
    options = work.options(output_dir) | {"max_completion_length": work.new_tokens, "shuffle_dataset": False}
    config = library.DistillationConfig(**options, gradient_checkpointing=checkpointing)
    teacher, rows = _language_model(work).requires_grad_(False), Dataset.from_list(_prompts(work))
    for weight in teacher.parameters():
        weight.mul_(1 + 0.01 * torch.randn_like(weight))
    tokenizer = _tokenizer(work, padding_side="left")
    return library.DistillationTrainer(_language_model(work), teacher, config, rows, processing_class=tokenizer)


def grpo(ours: bool, work: Work, output_dir: str, checkpointing: bool = False) -> Job:
    """Groups of 8 completions, with a reward that takes no time."""

    def variety(completions: list[str], **_: Any) -> list[int]:
        return [len(set(completion)) for completion in completions]

    options = work.options(output_dir) | {"num_generations": 8, "max_completion_length": work.new_tokens}
    del options["train_sampling_strategy"]  # Each side has a sampler of its own.
    inputs = {"reward_funcs": variety, "train_dataset": Dataset.from_list(work.rows).select_columns("prompt")}
    inputs |= {"model": _language_model(work), "processing_class": _tokenizer(work)}
    if ours:
        return hf_rlhf_trainers.GRPOTrainer(args=hf_rlhf_trainers.GRPOArguments(**options), **inputs)
    import trl

    return trl.GRPOTrainer(args=trl.GRPOConfig(**options, gradient_checkpointing=checkpointing), **inputs)


def agent(ours: bool, work: Work, output_dir: str, checkpointing: bool = False) -> Job:
    """Groups of 8 episodes of three turns, all under the first row's prompt. No group has equal rewards."""

    def in_turn(completions: list[Any], **_: Any) -> list[int]:
        return [number % 2 + sum(map(ord, str(completion))) % 7 / 7 for number, completion in enumerate(completions)]

    options = work.options(output_dir) | {"num_generations": 8, "max_completion_length": 160}
    options |= {"max_tool_calling_iterations": 2}
    del options["train_sampling_strategy"]
    rows = [{"prompt": agent_prompt(work.rows[0]["prompt"], number)} for number in range(len(work.rows))]
    inputs = {"reward_funcs": in_turn, "train_dataset": Dataset.from_list(rows), "tools": [look_up]}
    inputs |= {"model": _language_model(work), "processing_class": _tokenizer(work, padding_side="left")}
    if ours:
        return hf_rlhf_trainers.GRPOTrainer(args=hf_rlhf_trainers.GRPOArguments(**options), **inputs)
    import trl

    return trl.GRPOTrainer(args=trl.GRPOConfig(**options, gradient_checkpointing=checkpointing), **inputs)


# Scores and predictions. The time includes tokenising.


def our_scores(work: Work, _output_dir: str) -> Job:
    """`RewardScorer`, with its test of the model."""
    model, tokenizer = _placed(_classifier(work)), _tokenizer(work)
    return lambda: hf_rlhf_trainers.RewardScorer(model, tokenizer, batch_size=work.batch_size)(_texts(work))


def pipeline_scores(work: Work, _output_dir: str) -> Job:
    """A `text-classification` pipeline, on texts that end as ours do."""
    model, tokenizer = _placed(_classifier(work)), _tokenizer(work)
    model.config.use_cache = False
    pipeline = transformers.pipeline("text-classification", model, tokenizer=tokenizer, device=model.device)
    texts = [text + tokenizer.eos_token for text in _texts(work)]
    return lambda: [each["score"] for each in pipeline(texts, batch_size=work.rows_at_once, function_to_apply="none")]


def _texts(work: Work) -> list[str]:
    answers = ([row[side] for side in ("chosen", "rejected") if side in row] or [""] for row in work.rows)
    return [row.get("prompt", "") + answer for row, each in zip(work.rows, answers, strict=True) for answer in each]


def _single_texts(work: Work) -> list[Row]:
    return [{"prompt": text} for text in _texts(work)]


def _prompts(work: Work) -> list[Row]:
    return [{"prompt": row["prompt"]} for row in work.rows]


def our_predictions(work: Work, output_dir: str) -> Job:
    """`SFTTrainer.predict`, which also computes the loss, each row's perplexity, ROUGE and BLEU."""
    options = {"predict_with_generate": True, "max_new_tokens": work.new_tokens}
    args = hf_rlhf_trainers.SFTArguments(
        **work.options(output_dir), **options, per_device_eval_batch_size=work.batch_size
    )
    trainer = hf_rlhf_trainers.SFTTrainer(_language_model(work), args, processing_class=_tokenizer(work))
    return lambda: [row["predict"] for row in trainer.predict(work.rows, do_sample=False).rows]


def stock_predictions(work: Work, _output_dir: str) -> Job:
    """Greedy `generate` on batches that are padded on the left."""
    model, tokenizer = _placed(_language_model(work)), _tokenizer(work, padding_side="left")

    def predict(start: int) -> list[str]:
        prompts = [row["prompt"] for row in work.rows[start : start + work.rows_at_once]]
        batch = tokenizer(prompts, padding=True, return_tensors="pt").to(model.device)
        ids = model.generate(
            **batch, max_new_tokens=work.new_tokens, do_sample=False, pad_token_id=tokenizer.eos_token_id
        )
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], **options)

    return lambda: [text for start in range(0, len(work.rows), work.rows_at_once) for text in predict(start)]


@dataclass(frozen=True)
class Task:
    """Our side, the peers of which the fastest counts, a peer with its defaults, and the rows that a peer batches."""

    ours: Side
    peers: dict[str, Side]
    defaults: Side | None = None
    inputs: Callable[[Work], list[Row]] = attrgetter("rows")


def _against_trl(side: Callable[..., Job]) -> Task:
    peers = {"TRL": partial(side, False), "TRL row by row": partial(row_by_row, partial(side, False))}
    return Task(partial(side, True), peers, partial(side, False, checkpointing=True))


TASKS = {
    "reward": Task(our_reward, {"TRL": trl_reward}, partial(trl_reward, checkpointing=True)),
    "sft": Task(
        partial(fine_tuning, "ours", completions),
        {
            "Trainer": partial(fine_tuning, "Trainer", completions),
            "TRL": partial(trl_sft, gradient_checkpointing=False),
            "TRL padding-free": partial(trl_sft, gradient_checkpointing=False, padding_free=True),
        },
        trl_sft,
    ),
    "equal": Task(partial(fine_tuning, "ours", equal_rows), {"Trainer": partial(fine_tuning, "Trainer", equal_rows)}),
    "dpo": _against_trl(dpo),
    "kto": _against_trl(kto),
    "distill": _against_trl(distill),
    "grpo": _against_trl(grpo),
    "agent": _against_trl(agent),
    "score": Task(our_scores, {"pipeline": pipeline_scores}, inputs=_single_texts),
    "predict": Task(our_predictions, {"generate": stock_predictions}, inputs=_prompts),
}
