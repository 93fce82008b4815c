"""The same content in every dataset format, and helpers that look at what the processors make of it."""

import json
from pathlib import Path

from hf_rlhf_trainers.data.processors.base import Limits
from hf_rlhf_trainers.data.processors.sft import SFTProcessor

from . import tiny


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(speaker, value):
    return {"from": speaker, "value": value}


def jsonl(rows, name="rows.jsonl"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return name


def sft_example(row, tokenizer=None, max_length=None, encoder_decoder=False, train_on="answers"):
    tokenizer = tokenizer or tiny.tokenizer()
    return SFTProcessor(tokenizer, Limits(max_length), encoder_decoder=encoder_decoder, train_on=train_on)(row).row


def labelled_texts(row, tokenizer):
    """The text of each run of labels."""
    runs = [[]]
    for token, label in zip(row["input_ids"], row["labels"], strict=True):
        assert label in (-100, token)
        runs = [*runs, []] if label == -100 else [*runs[:-1], [*runs[-1], token]]
    return [tokenizer.decode(run) for run in runs if run]


def text_examples(prompt, answer):
    row = {"prompt": prompt, "completion": answer}
    return {"prompt + completion": row, "prompt + completion + reward": {**row, "reward": 0.5}}


def chat_examples(prompt, answer):
    question, reply = [say("user", prompt)], [say("assistant", answer)]
    return {
        "messages": {"messages": question + reply},
        "messages + reward": {"messages": question + reply, "reward": 1},
        "prompt + completion": {"prompt": question, "completion": reply},
        "Alpaca": {"instruction": prompt, "input": "", "output": answer},
        "ShareGPT": {"conversations": [shared("human", prompt), shared("gpt", answer)]},
    }


def text_pairs(prompt, good, bad):
    return [
        {"prompt": prompt, "chosen": good, "rejected": bad},
        {"chosen": prompt + good, "rejected": prompt + bad},
        {"prompt": prompt, "responses": [good, bad]},
        {"responses": [prompt + good, prompt + bad], "scores": [2, 1]},
    ]


def chat_pairs(prompt, good, bad):
    question, better, worse = [say("user", prompt)], [say("assistant", good)], [say("assistant", bad)]
    return [
        {"prompt": question, "chosen": better, "rejected": worse},
        {"chosen": question + better, "rejected": question + worse},
        {"prompt": question, "responses": [better, worse]},
        {"messages": question, "chosen": better[0], "rejected": worse[0]},
        {"instruction": prompt, "chosen": good, "rejected": bad},
        {"instruction": prompt, "input": None, "output": [good, bad]},
        {"conversations": [shared("human", prompt)], "chosen": shared("gpt", good), "rejected": shared("gpt", bad)},
    ]


def tokenized_pairs(chosen, rejected):
    names = ["{}_ids", "{}_input_ids", "input_ids_{}"]
    rows = [{name.format("chosen"): chosen, name.format("rejected"): rejected} for name in names]
    return [*rows, {"accept_ids": chosen, "reject_ids": rejected}, {"responses_ids": [chosen, rejected]}]
