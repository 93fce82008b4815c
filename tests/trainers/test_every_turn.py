"""Predictions for every assistant turn, and the metrics of an agent."""

import json
import math
from pathlib import Path

import datasets
import pytest

from hf_rlhf_trainers import ILQLArguments, ILQLTrainer, SFTArguments, SFTTrainer
from hf_rlhf_trainers.data.processors.base import Limits
from hf_rlhf_trainers.data.processors.sft import SOURCE_COLUMN, SFTProcessor
from hf_rlhf_trainers.data.turns import split_turns
from hf_rlhf_trainers.metrics.predictions import PredictionReader, generation_metrics

from .. import agents, launching, tiny
from ..data import test_published_templates as published
from ..rollouts.test_tool_calls import READABLE
from ..samples import say


def calling(*numbers, name="add"):
    return say("assistant", "", tool_calls=[{"name": name, "arguments": {"a": each, "b": 0}} for each in numbers])


TOOLS = [{"name": "add"}]
AGENT = [say("user", "one"), calling(1, 2), say("tool", "two"), calling(3), say("tool", "three"), say("assistant", "6")]
ROWS = [
    {"messages": AGENT, "tools": TOOLS},
    {"messages": [say("user", "four"), say("assistant", "Hm</think>cat"), say("user", "five"), calling(4)]},
    {"messages": [say("user", "six"), say("assistant", "dog"), say("user", "seven")]},
]
PLACES = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (2, 0), (2, 1)]


def build(kind="llama", template=None, options=None, **settings):
    settings = {"predict_turns": "all", "max_new_tokens": 4, "per_device_eval_batch_size": 4, **settings}
    model = tiny.language_model(kind, max_position_embeddings=1024)
    options = {"processing_class": tiny.tokenizer(chat_template=template or agents.template()), **(options or {})}
    return SFTTrainer(model, tiny.arguments(SFTArguments, predict_with_generate=True, **settings), **options)


def places(rows):
    return [(row["row"], row["turn"]) for row in rows]


def cut_after_each_turn():
    return [{**ROWS[row], "messages": ROWS[row]["messages"][: 2 * turn + 2]} for row, turn in PLACES]


@pytest.mark.parametrize(("kind", "forgets"), [("llama", False), ("llama", True), ("t5", False)])
def test_each_turn_is_predicted_and_scored_as_if_the_conversation_ended_there(kind, forgets):
    template, seen = agents.template(forgets=forgets), []
    options = {"compute_metrics": lambda evaluation: seen.append(evaluation) or {}}
    found = build(kind, template, options).predict(ROWS)
    expected = build(kind, template, options, predict_turns="last", train_on="last_answer").predict(
        cut_after_each_turn()
    )
    expected.rows[-1]["perplexity"] = None  # There, a conversation that awaits a reply is scored on its last answer.
    assert places(found.rows) == PLACES
    assert found.predictions.tolist() == expected.predictions.tolist() == seen[0].predictions.tolist()
    for row, alone in zip(found.rows, expected.rows, strict=True):
        assert (row.pop("perplexity") or 0) == pytest.approx(alone.pop("perplexity") or 0, rel=1e-4)
        assert {key: row[key] for key in alone} == alone
    assert ("Hm" in found.rows[4]["prompt"]) != forgets


def test_the_default_is_the_last_turn_and_both_measure_the_same_labels():
    options = {"compute_metrics": lambda _: {}}
    last, every = (build(options=options, predict_turns=each).predict(ROWS) for each in ("last", "all"))
    assert SFTArguments.predict_turns == "last"
    assert [row["predict"] for row in last.rows] == [every.rows[index]["predict"] for index in (2, 4, 6)]
    assert list(last.rows[2]) == ["prompt", "predict", "label", "perplexity"]
    for name in ("test_perplexity", "test_mean_token_accuracy"):
        assert every.metrics[name] == pytest.approx(last.metrics[name], rel=1e-5)


def test_every_kind_of_dataset_gives_the_same_lines():
    rows = [{"messages": row["messages"], "tools": json.dumps(TOOLS)} for row in ROWS]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    table, trainer = datasets.Dataset.from_list(rows), build(options={"compute_metrics": lambda _: {}})
    expected = trainer.predict(rows).rows
    for data in ("rows.jsonl", table.to_iterable_dataset(), [table.select([0]), table.select([1, 2])]):
        lines = list(map(json.loads, trainer.save_predictions(trainer.predict(data)).read_text().splitlines()))
        assert [line.pop("perplexity") or 0 for line in lines] == pytest.approx(
            [r["perplexity"] or 0 for r in expected]
        )
        assert lines == [{key: row[key] for key in row if key != "perplexity"} for row in expected]


def test_turns_that_are_only_history_are_counted_and_not_predicted(notices):
    chat = [say("user", "a"), say("assistant", "b")] * 3
    rows = [
        {"messages": [*chat[:3], chat[3] | {"weight": 0}, *chat[4:]]},
        {"prompt": chat[:3], "completion": chat[3:]},
        {"prompt": chat[:3]},
        {"prompt": "the cat", "completion": " sat"},
    ]
    trainer = build(options={"compute_metrics": lambda _: {}})
    assert places(trainer.predict(rows).rows) == [(0, 0), (0, 2), (1, 1), (1, 2), (2, 1), (3, 0)]
    assert not notices()
    assert places(trainer.predict(tiny.tokenized(2)).rows) == [(0, None), (1, None)]
    assert "A tokenised row gets one prediction" in notices()[0]


def saying(tokenizer, replies):
    """Options that make `generate` write, after a message, the reply that `replies` has for its content."""

    def allowed(_row, ids):
        history, _, written = tokenizer.decode(ids).rpartition("<|end|>\n<|start|>assistant\n")
        rest = replies[history.rpartition("\n")[2]].removeprefix(written)
        return [tokenizer.encode(rest)[0] if rest and "<|end|>" not in written else agents.END]

    return {"prefix_allowed_tokens_fn": allowed, "max_new_tokens": 200}


def test_hand_worked_metrics():
    replies = {
        "one": '<call>{"arguments":{"b":0,"a":2.0},"name":"add"}</call>' + agents.call("add", a=7, b=0),
        "two": agents.call("add", a=3, b=0),
        "three": '<call>{"name": "add", "argu',
        "four": "Well</think> cat",
        "five": agents.call("sub", a=4, b=0),
        "six": "a dog",
        "seven": agents.call("add"),  # It has no label.
    }
    trainer = build(per_device_eval_batch_size=7)
    output = trainer.predict(ROWS, **saying(trainer.processing_class, replies))
    assert [row["predict"] for row in output.rows] == list(replies.values())
    expected = {"exact_match": 2 / 6, "tool_name_accuracy": 3 / 4, "tool_call_accuracy": 2 / 4}
    expected |= {"tool_call_precision": 2 / 5}
    assert {name: output.metrics[f"test_{name}"] for name in expected} == expected
    assert output.rows[4]["predict_tool_calls"] == [{"name": "sub", "arguments": {"a": 4, "b": 0}}]
    assert output.rows[4]["label_tool_calls"] == [{"name": "add", "arguments": {"a": 4, "b": 0}}]
    assert ([*output.rows[2]["predict_tool_calls"][0]], output.rows[2]["label_tool_calls"]) == (["error"], [])


def judged(tokenizer, row, warn=pytest.fail):
    """The records and the metrics of a model that writes each label's own tokens."""
    turns = split_turns([SFTProcessor(tokenizer, Limits(), training=False, every_turn=True)(row).row])
    read, padding = PredictionReader(tokenizer, warn), [tiny.PAD] * 2
    records = [read(turn[SOURCE_COLUMN], turn[SOURCE_COLUMN]["answer_ids"] + padding) for turn in turns]
    return records, generation_metrics(records, False, warn)


@published.pytestmark
@pytest.mark.parametrize("name", READABLE)
@pytest.mark.parametrize("tools", [published.TOOLS, None])
def test_the_labels_own_tokens_are_right_under_published_templates(name, tools):
    tokenizer, messages = published.tokenizer_for(name), published.ROWS["agent"]["messages"]
    records, metrics = judged(tokenizer, {"messages": messages, "tools": tools})
    assert list(metrics.values()) == [1, 1, 1, 1]
    calls = [[tuple(call.values()) for call in record["label_tool_calls"]] for record in records]
    assert [len(record["message"].get("tool_calls", ())) for record in json.loads(json.dumps(records))] == [1, 1, 0, 0]
    assert calls == [[("look", {"at": "ARG1"})], [("look", {"at": "ARG2"})], [], []]
    for record, at in zip(records, (1, 3, 5, 7), strict=True):
        assert published.words_of(record["prompt"]) <= published.words_of(messages[:at])
        assert published.words_of(record["prompt"]) >= published.words_of(messages[at - 1])


@published.pytestmark
@pytest.mark.parametrize("name", READABLE)
def test_another_argument_after_the_same_reasoning_is_wrong_under_published_templates(name):
    tokenizer = published.tokenizer_for(name)
    encode = SFTProcessor(tokenizer, Limits(), training=False)
    turns = (published.thinking("", "Hm", tool_calls=[published.call(number)]) for number in (1, 2))
    right, wrong = (encode({"messages": [AGENT[0], turn]}).row[SOURCE_COLUMN] for turn in turns)
    record = PredictionReader(tokenizer, pytest.fail)(right, wrong["answer_ids"])
    assert list(generation_metrics([record], False, pytest.fail).values()) == [0, 1, 0, 0]


@published.pytestmark
@pytest.mark.parametrize("schema", [{}, {"parameters": {"at": "a place"}}, {"parameters": {"properties": {"at": "x"}}}])
def test_a_schema_may_lack_any_part(schema):
    row = {"messages": published.ROWS["agent"]["messages"], "tools": [{"name": "look", **schema}]}
    assert judged(published.tokenizer_for("glm4moe"), row)[1]["tool_call_accuracy"] == 1


def test_calls_that_cannot_be_read_are_left_out_and_that_is_said():
    said, row = [], {"messages": AGENT}
    unmarked = agents.template("", "").replace("call.function | tojson", "call.function.name")
    assert judged(tiny.tokenizer(chat_template=unmarked), row, said.append)[1] == {"exact_match": 1}
    code = say("assistant", "", tool_calls=[{"name": "python", "arguments": "print(1)"}])
    row = {"messages": [*AGENT[:3], code]}
    assert judged(tiny.tokenizer(chat_template=agents.template()), row, said.append)[1]["tool_call_precision"] == 1
    assert [each[:28] for each in said] == ["Tool calls are not evaluated", "1 of 2 labels have a tool ca"]


def test_ilql_keeps_a_conversations_reward_for_each_turn():
    args = tiny.arguments(ILQLArguments, predict_with_generate=True, predict_turns="all", max_new_tokens=2)
    options = {"processing_class": tiny.tokenizer(), "compute_metrics": lambda _: {}}
    output = ILQLTrainer(tiny.language_model(), args, **options).predict([{**ROWS[2], "reward": 1.0}])
    assert (places(output.rows), math.isfinite(output.metrics["test_loss"])) == ([(0, 0), (0, 1)], True)


def test_an_option_that_cannot_be_honoured_raises():
    with pytest.raises(ValueError, match="predict_turns must be one of last, all"):
        build(predict_turns="every")
    with pytest.raises(ValueError, match="set predict_with_generate too"):
        SFTTrainer("no-such-model", tiny.arguments(SFTArguments, predict_turns="all"))


@pytest.mark.launch
@pytest.mark.exhaustive
def test_two_processes_give_what_one_gives():
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    flags = ["-m", "hf_rlhf_trainers", "sft", "--model", agents.base(), "--train_data", "rows.jsonl", "--use_cpu"]
    flags += ["--eval_data", "rows.jsonl", "--do_predict", "--predict_with_generate", "--predict_turns", "all"]
    flags += ["--max_new_tokens", 4, "--per_device_eval_batch_size", 2, "--learning_rate", 0, "--max_steps", 1]
    launching.run(*flags, "--output_dir", "one")
    launching.run(*launching.ranks(), *flags, "--output_dir", "two")
    one, two = (Path(each, "generated_predictions.jsonl").read_text().splitlines() for each in ("one", "two"))
    for first, second in zip(map(json.loads, one), map(json.loads, two), strict=True):
        assert (second.pop("perplexity") or 0) == pytest.approx(first.pop("perplexity") or 0, rel=1e-4)
        assert first == second
    assert places(map(json.loads, two)) == PLACES
    one, two = (json.loads(Path(each, "eval_results.json").read_text()) for each in ("one", "two"))
    for name in ("perplexity", "mean_token_accuracy", "exact_match", "tool_call_accuracy"):
        assert two[f"eval_{name}"] == pytest.approx(one[f"eval_{name}"], rel=1e-4)
