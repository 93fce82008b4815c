from functools import partial

import pytest
import torch
import trl
from datasets import Dataset

import hf_rlhf_trainers as ours
from hf_rlhf_trainers import trl as door

from .. import tiny
from . import parity

COMPLETIONS = tiny.completions(11)
TEXTS = [{"text": row["prompt"] + row["completion"]} for row in COMPLETIONS]
CHATS = list(map(parity.chat, COMPLETIONS))
MESSAGES = [{"messages": (row["prompt"] + row["completion"]) * (1 + at % 2)} for at, row in enumerate(CHATS)]
SHAREGPT = [
    {"conversations": [{"from": m["role"], "value": m["content"]} for m in row["messages"]]} for row in MESSAGES
]
MASKED = [
    {"input_ids": row["input_ids"], "completion_mask": [int(x > 0) for x in row["labels"]]} for row in tiny.tokenized()
]
MARKED = tiny.CHATML.replace(
    "{{ m.content }}<|end|>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|end|>{% endif %}",
)
EXPERTS = partial(tiny.language_model, "mixtral", router_aux_loss_coef=0.5)
PADDING_COUNTS = {"unlike": ["num_tokens"]}  # In a packed batch TRL counts the padding too.

CASES = {
    "text": (TEXTS, {}),
    "completions": (COMPLETIONS, {"gradient_accumulation_steps": 2}),
    "chat": (CHATS, {"extras": parity.with_lora()}),
    "messages": (MESSAGES, {"model": EXPERTS, "gradient_accumulation_steps": 2}),
    "tokenised, over-long": (tiny.tokenized(), {"max_length": 12}),
    "over-long, experts, LoRA": (
        CHATS,
        {"max_length": 24, "model": EXPERTS, "extras": parity.with_lora(target_modules=["q_proj"])},
    ),
    "packing": (COMPLETIONS, {"packing": True, "max_length": 24, "per_device_train_batch_size": 2, **PADDING_COUNTS}),
    "a text beside turns that are not ShareGPT's": (
        [text | {"conversations": row["messages"]} for text, row in zip(TEXTS, MESSAGES, strict=True)],
        {},
    ),
    "formatting turns without a role": (
        [{"messages": [{"said": row["text"]}], "conversations": ["a"]} for row in TEXTS],
        {"extras": lambda: {"formatting_func": lambda row: row["messages"][0]["said"]}},
    ),
    "dft": (TEXTS, {"loss_type": "dft", "model": EXPERTS, "router_aux_loss_coef": 0.01}),
    "answers": (
        MESSAGES,
        {"assistant_only_loss": True, "extras": lambda: {"processing_class": tiny.tokenizer(chat_template=MARKED)}},
    ),
}
MORE_CASES = {
    "sharegpt": (SHAREGPT, {}),
    "masks": (MASKED, {"completion_only_loss": True}),
    "unread masks": (MASKED, {}),
    "whole rows": (COMPLETIONS, {"completion_only_loss": False, "eos_token": "<|end|>"}),
    "text field": ([{"body": row["text"]} for row in TEXTS], {"dataset_text_field": "body", "shuffle_dataset": True}),
    "keep_end": (TEXTS, {"max_length": 8, "truncation_mode": "keep_end"}),
    "bfd_split": (
        TEXTS,
        {"packing": True, "packing_strategy": "bfd_split", "max_length": 9, "shuffle_dataset": True, **PADDING_COUNTS},
    ),
    "wrapped": (CHATS, {"packing": True, "packing_strategy": "wrapped", "max_length": 32}),
    "a text called completion": ([{"completion": row["text"]} for row in TEXTS], {"dataset_text_field": "completion"}),
    "hidden labels": (Dataset.from_list(tiny.tokenized()).with_format(None, columns=["input_ids"]), {}),
    "selective": (TEXTS, {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"selective": True}}),
    "padding_free": (TEXTS, {"padding_free": True}),
    "formatting": (
        [{"answer": row["completion"]} for row in COMPLETIONS],
        {"completion_only_loss": False, "extras": lambda: {"formatting_func": lambda row: row["answer"]}},
    ),
    "skipped": (tiny.tokenized(), {"dataset_kwargs": {"skip_prepare_dataset": True}}),
    "stream": (Dataset.from_list(CHATS).to_iterable_dataset(), {}),
    "smoothing": (TEXTS, {"label_smoothing_factor": 0.1, "model": EXPERTS, "unlike": ["aux_loss"]}),
    "loss function": (
        TEXTS,
        {
            "extras": lambda: {
                "compute_loss_func": lambda out, labels, num_items_in_batch: out.logits[:, 0].square().sum() / 10
            }
        },
    ),
    "experts switched on": (
        TEXTS,
        {"model": partial(EXPERTS, output_router_logits=True), "gradient_checkpointing": True},
    ),
    "experts switched off": (
        TEXTS,
        {"model": partial(EXPERTS, output_router_logits=True), "router_aux_loss_coef": 0.0},
    ),
    "gpt-oss": (CHATS, {"model": partial(tiny.language_model, "gpt_oss")}),
    "hybrid": (CHATS, {"model": partial(tiny.language_model, "qwen3_5_text")}),
    "gpt2": (TEXTS, {"model": partial(tiny.language_model, "gpt2"), "gradient_accumulation_steps": 2}),
    "by name": (
        TEXTS,
        {
            "model": lambda: tiny.saved(tiny.language_model()),
            "extras": lambda: {"processing_class": None, "peft_config": tiny.lora()},
        },
    ),
    "their collator": (
        TEXTS,
        {"extras": lambda: {"data_collator": trl.trainer.sft_trainer.DataCollatorForLanguageModeling(0)}},
    ),
}


@pytest.mark.parametrize("case", [*CASES, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in MORE_CASES)])
def test_a_script_trains_and_evaluates_as_under_trl(case):
    rows, options = (CASES | MORE_CASES)[case]
    theirs, found = parity.assert_same_run("SFT", rows, **options)
    dataset = Dataset.from_list(rows) if isinstance(rows, list) else rows
    parity.assert_same_logs(found.evaluate(dataset), theirs.evaluate(dataset), options.get("unlike", ()))
    assert found.model.generation_config.eos_token_id == theirs.model.generation_config.eos_token_id


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
def test_packing_makes_trls_rows(strategy):
    sizes = torch.randint(0, 30, (1200,)).tolist()
    rows = [{"input_ids": [5 + at % 300] * size} for at, size in enumerate(sizes)]
    options = {"packing": True, "packing_strategy": strategy, "max_length": 20}
    theirs, found = (parity.trainer(library, "SFT", rows, **options).train_dataset for library in (trl, door))
    assert found.to_list() == theirs.to_list()


@pytest.mark.parametrize("extras", [dict, parity.with_lora()], ids=["full", "LoRA"])
def test_another_tokenizers_template_brings_its_tokens(extras):
    source = tiny.tokenizer(chat_template=tiny.CHATML.replace("<|end|>", "<|stop|>"))
    source.add_special_tokens({"eos_token": "<|stop|>"})
    source.save_pretrained("source")
    theirs, found = parity.assert_same_run("SFT", MESSAGES, extras=extras, chat_template_path="source")
    assert found.processing_class.get_vocab() == theirs.processing_class.get_vocab()
    assert found.processing_class.eos_token == "<|stop|>"


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (TEXTS, {"assistant_only_loss": True}, "conversational"),
        (TEXTS, {"packing": True, "max_length": None}, "max_length"),
        (TEXTS, {"loss_type": "mse"}, "loss_type"),
        (TEXTS, {"eos_token": "<nope>"}, "vocabulary"),
        (TEXTS, {"router_aux_loss_coef": 0.1}, "(?i)experts"),
        (TEXTS, {"extras": parity.with_lora(target_modules=["lm_head"])}, "lm_head"),
        (TEXTS, {"loss_type": "dft", "extras": lambda: {"compute_loss_func": print}}, "compute_loss_func"),
        (TEXTS, {"packing": True, "extras": lambda: {"data_collator": print}}, "collator"),
        (COMPLETIONS, {"extras": lambda: {"formatting_func": str}}, "completion_only_loss"),
        (MASKED, {"dataset_kwargs": {"skip_prepare_dataset": True}}, "labels"),
        (Dataset.from_list(TEXTS).with_transform(dict), {}, "with_transform"),
    ],
)
def test_what_trl_refuses_is_refused(rows, options, cause):
    for library in (trl, door):
        with pytest.raises(ValueError, match=cause):
            parity.trainer(library, "SFT", rows, **options)


@pytest.mark.parametrize("case", ["packing", "dft", "text field", "whole rows", "keep_end", "skipped"])
def test_the_top_level_trainer_honours_what_is_set_in_trls_config(case, notices):
    rows, options = (CASES | MORE_CASES)[case]
    options = {name: value for name, value in options.items() if name != "unlike"}
    model, library = options.pop("model", tiny.language_model), ours
    expected = parity.trainer(door, "SFT", rows, model, **options)
    found = library.SFTTrainer(model(), parity.config("SFT", **options), None, rows, None, tiny.tokenizer())
    assert [each for each in notices() if "TRL" in each] == [
        "For TRL's defaults, numbers and log names, use `from hf_rlhf_trainers.trl import SFTTrainer`."
    ]
    expected.train(), found.train()
    assert tiny.logged(found) == pytest.approx(tiny.logged(expected), rel=1e-5)


def test_the_top_level_trainer_cuts_tokenised_rows_if_trls_config_says_so():
    rows = [{"input_ids": list(range(5, 25))}]
    trainer = ours.SFTTrainer(tiny.language_model(), parity.config("SFT", max_length=8), train_dataset=rows)
    assert len(trainer.train_dataset[0]["input_ids"]) == 8


def top_level(rows, model=None, collator=None, **options):
    model = tiny.language_model() if model is None else model
    return ours.SFTTrainer(model, parity.config("SFT", **options), collator, rows, None, tiny.tokenizer())


def test_at_the_top_level_shuffling_leaves_an_encoder_decoders_rows_whole_and_packing_is_refused():
    plain, shuffled = (
        top_level(COMPLETIONS, tiny.language_model("t5"), shuffle_dataset=each) for each in (False, True)
    )
    rows = [[str(each.train_dataset[at]) for at in range(len(COMPLETIONS))] for each in (plain, shuffled)]
    assert rows[0] != rows[1] and sorted(rows[0]) == sorted(rows[1])
    with pytest.raises(ValueError, match="encoder-decoder"):
        top_level(COMPLETIONS, tiny.language_model("t5"), packing=True)


@pytest.mark.parametrize("option", [{"completion_only_loss": False}, {"dataset_text_field": "body"}])
def test_at_the_top_level_given_labels_stay_as_in_trl(option):
    assert top_level(tiny.tokenized(), **option).train_dataset[0]["labels"] == tiny.tokenized()[0]["labels"]


def test_at_the_top_level_an_option_that_a_scripts_collator_gets_around_is_named(notices):
    top_level(TEXTS, collator=lambda rows: rows, remove_unused_columns=False, max_length=64, packing=True)
    assert [each for each in notices() if "max_length, packing" in each]
    skipping = {"dataset_kwargs": {"skip_prepare_dataset": True}, "dataset_text_field": "", "max_length": 4}
    assert top_level(tiny.tokenized(), **skipping).train_dataset == tiny.tokenized()
