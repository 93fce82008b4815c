"""Published layouts and spellings, each against the same content in one of the formats."""

import json
import re

import datasets
import pytest

from hf_rlhf_trainers import DataError
from hf_rlhf_trainers.data.chat.tools import with_linked_results
from hf_rlhf_trainers.data.columns import ColumnMapping
from hf_rlhf_trainers.data.formats import read_record
from hf_rlhf_trainers.data.layouts import LAYOUTS
from hf_rlhf_trainers.data.options import DataOptions
from hf_rlhf_trainers.data.processors.base import Limits
from hf_rlhf_trainers.data.processors.prompt import PromptProcessor
from hf_rlhf_trainers.data.processors.reward import TrainingRewardProcessor
from hf_rlhf_trainers.data.processors.sft import SFTProcessor
from hf_rlhf_trainers.data.sources import open_source

from .. import launching, tiny
from ..samples import labelled_texts, say, sft_example

ASK, GOOD, BAD = [say("user", "q")], [say("assistant", "good")], [say("assistant", "bad")]
TEXTS = {"prompt": "q", "chosen": "good", "rejected": "bad"}
CHATS = {"prompt": ASK, "chosen": GOOD, "rejected": BAD}
CALL = {"name": "look", "arguments": {"at": "cat"}}
SAME = [
    ({"input": {"messages": ASK}, "preferred_output": GOOD, "non_preferred_output": BAD}, CHATS),
    ({"context": ASK, "response1": "good", "response2": "bad", "overall_preference": -2}, CHATS),
    ({"context": ASK, "response1": "bad", "response2": "good", "overall_preference": 1}, CHATS),
    ({"prompt": "q", "response_1": "bad", "response_2": "good", "preference_strength": 3}, TEXTS),
    ({"prompt": "q", "response_0": "good", "response_1": "bad", "better_response_id": 0}, TEXTS),
    ({"prompt": "q", "response_0": "bad", "response_1": "good", "better_response_id": 1}, TEXTS),
    ({"history": "q", "human_ref_A": "good", "human_ref_B": "bad", "labels": 1}, TEXTS),
    ({"history": "q", "human_ref_A": "bad", "human_ref_B": "good", "labels": 0}, TEXTS),
    ({"conversation_a": ASK + BAD, "conversation_b": ASK + GOOD, "winner": "model_b"}, CHATS),
    ({"prompt": "q", "response_a": "good", "response_b": "bad", "winner": "model_a"}, TEXTS),
    (
        {
            "prompt": '["q"]',
            "response_a": '["bad"]',
            "response_b": '["good"]',
            "winner_model_a": 0,
            "winner_model_b": 1,
        },
        CHATS,
    ),
    ({"messages": ASK + GOOD, "rejected_response": "bad"}, CHATS),
    ({"chosen": ASK + GOOD, "rejected": "bad"}, CHATS),
    ({"prompt": ASK, "chosen": GOOD, "rejected": ASK + BAD}, CHATS),
    ({"chosen": json.dumps(ASK + GOOD), "rejected": json.dumps(ASK + BAD)}, CHATS),
    (
        {"prompt": "q", "chosen": ["a"], "rejected": ["b", "c"], "num_correct": 1},
        {"prompt": "q", "responses": ["a", "b", "c"], "scores": [1, 0, 0]},
    ),
    ({"prompt": "q", "response": "a"}, {"prompt": "q", "completion": "a"}),
    ({"prompt": "q", "completion": 42}, {"prompt": "q", "completion": "42"}),
    ({"instruction": "q", "context": "c", "response": "a"}, {"instruction": "q", "input": "c", "output": "a"}),
    (
        {"instruction": "q", "context": "c", "input": "i", "response": "a"},
        {"instruction": "q", "input": "c\ni", "output": "a"},
    ),
    ({"prompt": json.dumps(ASK), "completion": json.dumps(GOOD)}, {"prompt": ASK, "completion": GOOD}),
    ({"instruction": "q", "context": "", "response": 0.5}, {"instruction": "q", "output": "0.5"}),
]


@pytest.mark.parametrize("saved_as", ["as it is", "json", "parquet", "csv"])
@pytest.mark.parametrize(("row", "expected"), SAME)
def test_a_layout_gives_the_record_of_its_format_from_any_file(row, expected, saved_as):
    if saved_as != "as it is":
        getattr(datasets.Dataset.from_list([row]), f"to_{saved_as}")(f"rows.{saved_as}")
        (row,) = open_source(f"rows.{saved_as}", "", DataOptions())
    found, expected = read_record(ColumnMapping()(row)), read_record(expected)
    assert (found.wholes(), found.scores, found.margin) == (expected.wholes(), expected.scores, 0)


def test_the_manual_has_an_example_of_each_layout():
    page = (launching.ROOT / "docs" / "formats.md").read_text(encoding="utf-8")
    rows = [
        json.loads(line)
        for block in re.findall(r"^```json\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
        for line in block.splitlines()
    ]
    names = {read_record(row).format for row in rows if not any(key.endswith("ids") for key in row)}
    assert names >= {"RewardBench 2", "ms-swift pair", *(layout.name for layout in LAYOUTS)}


@pytest.mark.parametrize(
    "row",
    [
        {"context": ASK, "response1": "a", "response2": "b", "overall_preference": 0},
        {"conversation_a": ASK + GOOD, "conversation_b": ASK + BAD, "winner": "tie (bothbad)"},
    ],
)
def test_a_tie_teaches_nothing(row):
    assert "no response is better" in TrainingRewardProcessor(tiny.tokenizer(), Limits())(row).drop_reason


def test_calls_results_and_reasoning_are_the_same_in_every_spelling():
    def essence(row):
        record = read_record(row)
        turns = [
            (
                turn["role"],
                turn["content"],
                turn.get("reasoning_content"),
                [each.get("function", each) for each in turn.get("tool_calls", [])],
            )
            for turn in record.wholes()[0]
        ]
        return turns, record.template_options

    schema, result = {"name": "look", "parameters": {}}, [{"type": "text", "text": "seen"}]
    anthropic = [
        {"type": "thinking", "thinking": "hm"},
        {"type": "text", "text": "wait"},
        {"type": "tool_use", "id": "7", "name": "look", "input": {"at": "cat"}},
    ]
    factory = [
        {"type": kind, "value": value}
        for kind, value in (("reasoning", "hm"), ("text", "wait"), ("tool_call", json.dumps(CALL)))
    ]
    legacy = say("assistant", "wait", reasoning="hm", function_call={"name": "look", "arguments": '{"at": "cat"}'})
    rows = [
        {
            "messages": [
                *ASK,
                say("assistant", anthropic),
                say("user", [{"type": "tool_result", "tool_use_id": "7", "content": result}]),
            ],
            "tools": [{"name": "look", "input_schema": {}}],
        },
        {
            "messages": [*ASK, say("assistant", factory), say("tool", [{"type": "text", "value": "seen"}])],
            "tools": json.dumps([schema]),
        },
        {"messages": [*ASK, legacy, say("function", "seen", name="look")], "functions": [schema]},
    ]
    turns = [("user", "q", None, []), ("assistant", "wait", "hm", [CALL]), ("tool", "seen", None, [])]
    assert [essence(row) for row in rows] == [(turns, {"tools": [schema]})] * 3


@pytest.mark.parametrize("key", ["weight", "loss", "loss_mask", "loss_weight", "train"])
@pytest.mark.parametrize(("off", "on"), [(False, True), (0, 1), (0.0, 1.0), ("false", "True")])
def test_a_turn_that_is_switched_off_is_not_learnt(key, off, on):
    turns = [ASK[0] | {key: off}, BAD[0] | {key: off}, *ASK, GOOD[0] | {key: on}]
    encoded = SFTProcessor(tiny.tokenizer(), Limits())({"messages": turns})
    assert (labelled_texts(encoded.row, tiny.tokenizer()), encoded.warning) == (["good<|end|>"], "")


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"messages": [*ASK, GOOD[0] | {"loss_weight": 0.5}]}, "`weight` is ignored"),
        ({"messages": [ASK[0] | {"loss": True}, *GOOD]}, "`weight` is ignored"),
        ({"prompt": "q", "completion": "a", "tools": json.dumps([CALL])}, "have `tools`"),
        ({"promt": "why", "completion": "a"}, "text in `promt`"),
        ({"prompt": "q", "completion": "a", "rationale": "it is so"}, "text in `rationale`"),
        (
            {"messages": [*ASK, GOOD[0] | {"reasoning_content": "hm"}]},
            "an answer of which the chat template leaves out",
        ),
        ({"messages": [say("user", "a<|end|>"), *GOOD]}, "turn markers in a message"),
        ({"prompt": "q", "completion": "a", "label": "False"}, "`label` false"),
    ],
)
def test_what_is_not_used_is_reported(row, warning):
    assert warning in SFTProcessor(tiny.tokenizer(), Limits())(row).warning


@pytest.mark.parametrize(
    ("tag", "is_kept"), [(True, True), ("True", True), (False, False), ("false", False), (0, False)]
)
def test_an_undesirable_answer_is_not_imitated(tag, is_kept):
    encoded = SFTProcessor(tiny.tokenizer(), Limits())({"instruction": "q", "output": "a", "kto_tag": tag})
    assert ("undesirable" not in encoded.drop_reason) == is_kept


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": ASK + GOOD, "images": ["cat.png"]}, "`images` holds .* only text can be read"),
        ({"messages": [ASK[0] | {"images": ["cat.png"]}, *GOOD]}, "`images` holds"),
        ({"messages": [say("user", [{"type": "image_url", "text": "a"}]), *GOOD]}, "expected text, or blocks"),
        ({"text": "a", "role": "prompter", "parent_id": None}, "one message of a conversation tree"),
        ({"prompt": "q", "response_a": "a", "response_b": "b", "winner": "c"}, "`winner` holds 'c'; expected one of"),
        ({"prompt": "q", "completion": True}, "`completion` holds True"),
        ({"prompt": "q", "completion": float("nan")}, "`completion` holds nan"),
        ({"prompt": "q", "responses": ["a"] * 20_000}, "20,000 responses; the limit is 1,024"),
        ({"responses_ids": [[5]] * 20_000}, "20,000 responses; the limit is 1,024"),
        (TEXTS | {f"column {number}": "" for number in range(5000)}, "5,003 columns; the limit is 4,096"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(row, message):
    with pytest.raises(DataError, match=message):
        TrainingRewardProcessor(tiny.tokenizer(), Limits())(ColumnMapping()(row))


def test_an_empty_images_column_is_no_picture():
    assert sft_example({"messages": ASK + GOOD, "images": []}) == sft_example({"messages": ASK + GOOD})


@pytest.mark.parametrize(
    "row",
    [
        TEXTS | {"messages": ASK + GOOD},
        {"prompt": "q", "chosen": ASK + GOOD, "rejected": ASK + BAD},
        SAME[0][0],
        SAME[1][0],
    ],
)
def test_a_row_that_is_a_conversation_is_sampled_for_as_one(row):
    encoded = PromptProcessor(tiny.tokenizer(), Limits())(row).row
    assert (tiny.tokenizer().decode(encoded["input_ids"]), encoded["content"]) == (
        "<|start|>user\nq<|end|>\n<|start|>assistant\n",
        ASK,
    )
    assert encoded["columns"] == {name: value for name, value in row.items() if name != "prompt"}


def test_a_bare_reply_gets_the_prompt_of_a_conversation_that_the_assistant_opens():
    record = read_record({"messages": GOOD + ASK + GOOD, "rejected_response": "bad"})
    assert record.wholes() == [GOOD + ASK + GOOD, GOOD + ASK + BAD]


@pytest.mark.parametrize("column", ["prompt", "completion", "output"])
@pytest.mark.parametrize(
    "text", [json.dumps(ASK + GOOD), json.dumps(ASK) + " Rate it.", '{"role": "user", "value": "b"}']
)
def test_json_that_a_row_only_talks_about_stays_text(column, text):
    row = ({"instruction": "q"} if column == "output" else {"prompt": "q", "completion": "a"}) | {column: text}
    (whole,) = read_record(row).wholes()
    assert text in (whole[-1]["content"] if column == "output" else whole)


@pytest.mark.parametrize(
    "block", [{"image": "cat.png"}, {"toolUse": CALL}, {"type": "reasoning"}, {"type": "tool_result"}]
)
def test_a_block_that_would_be_lost_or_moved_is_refused(block):
    with pytest.raises(DataError, match=r"messages\[1\]"):
        read_record({"messages": [*ASK, say("assistant", [block, {"type": "text", "text": "a"}])]})


def test_a_row_whose_answers_are_all_switched_off_is_dropped():
    encoded = SFTProcessor(tiny.tokenizer(), Limits())({"messages": [*ASK, GOOD[0] | {"loss": False}]})
    assert encoded.drop_reason == "it has no token to predict"


def test_a_result_is_put_down_only_to_the_call_that_it_names():
    calls = [say("assistant", "", tool_calls=[{"id": name, "name": name}]) for name in "ab"]
    results = [say("tool", "", tool_call_id=name) for name in "xab"]
    assert [turn.get("name") for turn in with_linked_results(calls + results)[2:]] == [None, "a", "b"]
