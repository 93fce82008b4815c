import json
import random

import datasets
import pytest

from hf_rlhf_trainers import DataError, PairwiseDataCollator, SFTDataCollator
from hf_rlhf_trainers.data.columns import ColumnMapping
from hf_rlhf_trainers.data.formats import read_record
from hf_rlhf_trainers.data.processors.base import Limits
from hf_rlhf_trainers.data.processors.reward import RewardProcessor
from hf_rlhf_trainers.data.ranking import Ranking
from hf_rlhf_trainers.data.records import Record

from .. import samples, tiny
from ..samples import labelled_texts, say, sft_example, shared
from ..tiny import BOS, EOS

BOS_TEMPLATE = "{{ bos_token }}" + tiny.CHATML.replace("<|end|>", "</s>")


def sequences(row, tokenizer, max_length=None):
    encoded = RewardProcessor(tokenizer, Limits(max_length))(row)
    return Ranking.from_row(encoded.row).sequences, encoded.drop_reason


def test_alpaca_with_every_field():
    row = {"instruction": "a", "input": "b", "output": "c", "system": "s", "history": [["q", "r"]], "text": "unused"}
    record = read_record(row, ranking=False)
    turns = [say("system", "s"), say("user", "q"), say("assistant", "r"), say("user", "a\nb"), say("assistant", "c")]
    assert (record.wholes(), record.format, record.other_columns) == ([turns], "Alpaca", {"text": "unused"})
    assert labelled_texts(sft_example(row), tiny.tokenizer()) == ["r<|end|>", "c<|end|>"]


def test_sharegpt_with_tools():
    call = {"name": "look", "arguments": {"at": "cat"}}
    turns = [("system", "s"), ("Human", "q"), ("function_call", json.dumps(call)), ("observation", "o"), ("GPT", "a")]
    record = read_record({"conversations": [shared(*turn) for turn in turns], "tools": '[{"name": "look"}]'})
    calling = say("assistant", "", tool_calls=[{"type": "function", "function": call}])
    assert record.wholes() == [[say("system", "s"), say("user", "q"), calling, say("tool", "o"), say("assistant", "a")]]
    assert record.template_options == {"tools": [{"name": "look"}]}


def test_openai_messages_have_text_parts_and_arguments_as_json():
    call = {"id": "7", "type": "function", "function": {"name": "look", "arguments": '{"at": 1}'}}
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    question, reply = read_record(
        {"messages": [say("user", parts), say("assistant", None, tool_calls=[call])]}
    ).wholes()[0]
    assert (question["content"], reply["tool_calls"][0]["function"]["arguments"]) == ("ab", {"at": 1})
    assert reply["tool_calls"][0]["id"] == "7"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "a"}, Record("", ("a",))),
        ({"prompt": "a", "completion": "b", "reward": "-0,5"}, Record("a", ("b",), (-0.5,))),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "margin": "2"}, Record("a", ("b", "c"), margin=2.0)),
        ({"prompt": "a", "responses": '["b", "c"]', "scores": "[1, 1]"}, Record("a", ("b", "c"), (1.0, 1.0))),
        ({"responses": "['b', 'c']"}, Record("", ("b", "c"))),
        (
            {"responses": "['b' \"it's ...\"\n 'array(']", "scores": "[1.  0.5 -2. ]"},
            Record("", ("b", "it's ...", "array("), (1, 0.5, -2)),
        ),
        ({"instruction": "a"}, Record([say("user", "a")], ())),
    ],
)
def test_a_row_becomes_the_record(row, expected):
    assert read_record(row) == expected


def test_a_bare_prompt_keeps_its_other_columns():
    record = read_record({"prompt": "a", "solution": 42})
    assert (record.responses, record.other_columns, record.format) == ((), {"solution": 42}, "prompt")


@pytest.mark.parametrize("seed", range(20))
def test_every_format_of_a_pair_gives_the_same_tokens_and_survives_cutting(seed):
    generator, tokenizer = random.Random(seed), tiny.tokenizer("<s> $A", "</s>", BOS_TEMPLATE)
    prompt, good, bad = tiny.words(generator, 1, 20), tiny.words(generator, 0, 9), tiny.words(generator, 0, 9)
    texts, max_length = (prompt, good + " good", bad + " bad"), generator.choice([None, generator.randint(4, 30)])
    plain = [tokenizer.encode(prompt + answer + "</s>") for answer in texts[1:]]
    turns = ([say("user", prompt), say("assistant", answer)] for answer in texts[1:])
    chat = [tokenizer.apply_chat_template(whole, return_dict=False) for whole in turns]

    families = [
        (samples.text_pairs(*texts) + samples.tokenized_pairs(*plain), plain),
        (samples.chat_pairs(*texts), chat),
    ]
    for rows, wholes in families:
        expected = [[BOS, *ids[1:][-(max_length or 999) + 1 :]] for ids in wholes]
        assert expected[0] != expected[1]
        for row in rows:
            assert sequences(row, tokenizer, max_length) == (expected, "")
            assert expected[0].count(BOS) == 1


def test_in_every_format_a_cut_that_makes_a_pair_equal_drops_it():
    tokenizer, texts = tiny.tokenizer(), ("the", " good" + " cat" * 9, " bad" + " cat" * 9)
    ids = [tokenizer.encode(texts[0] + answer) for answer in texts[1:]]
    for row in samples.text_pairs(*texts) + samples.chat_pairs(*texts) + samples.tokenized_pairs(*ids):
        assert "identical once they are cut" in sequences(row, tokenizer, 8)[1]


@pytest.mark.parametrize("seed", range(20))
def test_every_format_of_an_sft_example_labels_its_answer_and_eos_and_survives_cutting(seed):
    generator, tokenizer = random.Random(seed), tiny.tokenizer("<s> $A", "</s>", BOS_TEMPLATE)
    prompt, answer, max_length = tiny.words(generator, 1, 20), tiny.words(generator, 1, 9), generator.randint(2, 40)
    answer_ids, prompt_ids = tokenizer.encode(answer + "</s>", add_special_tokens=False), tokenizer.encode(prompt)
    ids, mask = prompt_ids + answer_ids, [0] * len(prompt_ids) + [1] * len(answer_ids)
    tokenized = [
        {"input_ids": ids, "labels": [-100] * len(prompt_ids) + answer_ids},
        {"input_ids": ids, "completion_mask": mask},
    ]
    rows = [
        *samples.text_examples(prompt, answer).values(),
        *samples.chat_examples(prompt, answer).values(),
    ]

    for row in rows + tokenized:
        whole, cut = (SFTDataCollator(tokenizer)([sft_example(row, tokenizer, limit)]) for limit in (None, max_length))
        assert whole["labels"][whole["labels"] != -100].tolist() == answer_ids
        kept = cut["labels"][0, 1:][cut["labels"][0, 1:] != -100].tolist()
        assert 0 < len(kept) < cut["input_ids"].shape[1] <= max_length
        assert kept == answer_ids[: len(kept)]
        assert (kept[-1] == EOS) or len(answer_ids) > max_length - max(max_length // 4, 1)
        assert (cut["input_ids"] == BOS).nonzero().tolist() == [[0, 0]]


@pytest.mark.parametrize("seed", range(10))
def test_a_conversation_is_the_same_record_in_any_spelling_and_through_arrow(seed):
    generator = random.Random(seed)
    exchanges = [[tiny.words(generator, 1, 4), tiny.words(generator, 0, 4)] for _ in range(generator.randint(1, 4))]
    system = generator.choice(["", "be good"])
    turns = [turn for question, answer in exchanges for turn in (say("user", question), say("assistant", answer))]
    speakers = {
        "user": generator.choice(["human", "USER", " Human"]),
        "assistant": generator.choice(["gpt", "Assistant"]),
    }
    rows = [
        {"messages": turns, "system": system},
        {"Messages ": json.dumps(turns), "SYSTEM": system},
        {"conversations": [shared(speakers[turn["role"]], turn["content"]) for turn in turns], "system": system},
        {"instruction": exchanges[-1][0], "output": exchanges[-1][1], "history": exchanges[:-1], "system": system},
    ]
    columns = {column for row in rows for column in row} - {"Messages ", "SYSTEM"}
    mixed = datasets.Dataset.from_list([{column: row.get(column) for column in columns} for row in rows[:1] + rows[2:]])
    for row in [*rows, *mixed]:
        assert read_record(ColumnMapping()(row)).wholes() == [[say("system", system)] * bool(system) + turns]


@pytest.mark.parametrize("seed", range(10))
def test_collators_lose_nothing_and_add_only_masked_padding(seed):
    generator = random.Random(seed)
    multiple = generator.choice([None, 4])

    def ids():
        return generator.choices(range(6), k=generator.randint(1, 9))  # Often the pad id itself.

    def unpadded(batch, name):
        assert batch[name].shape[1] % (multiple or 1) == 0
        return [row[mask == 1].tolist() for row, mask in zip(batch[name], batch["attention_mask"], strict=True)]

    examples = [[ids() for _ in range(generator.randint(2, 4))] for _ in range(generator.randint(1, 5))]
    batch = PairwiseDataCollator(pad_to_multiple_of=multiple)([{"responses_ids": example} for example in examples])
    assert unpadded(batch, "input_ids") == [example[k] for k in range(4) for example in examples if k < len(example)]

    rows = [
        {"input_ids": each[0], "labels": [generator.choice([token, -100]) for token in each[0]]} for each in examples
    ]
    batch = SFTDataCollator(pad_to_multiple_of=multiple)(rows)
    assert all(unpadded(batch, name) == [row[name] for row in rows] for name in ("input_ids", "labels"))
    assert (batch["labels"][batch["attention_mask"] == 0] == -100).all()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {
                "prompt": "a",
                "completion": [],
            },
            r"`completion` holds \[\]; expected text",
        ),
        ({"prompt": None, "completion": "a"}, "`prompt` holds None"),
        ({"prompt": "a", "completion": "b\ud83d"}, r"`completion` holds 'b\\ud83d'; expected valid text"),
        ({"prompt": "a", "completion": "b", "reward": "1,234"}, "could also be a thousands separator"),
        ({"instruction": "a", "output": "b", "history": ["q"]}, r"`history` holds \['q'\]; expected a list of \[q"),
        ({"instruction": "a", "input": 7, "output": "b"}, "`input` holds 7; expected text"),
        ({"conversations": [shared("human", "a"), {"from": "gpt"}]}, r"`conversations\[1\]` holds"),
        ({"conversations": [shared("function_call", "{")]}, "expected a tool call"),
        ({"messages": [say("user", [{"type": "image"}])]}, r"`messages\[0\].content` holds"),
        ({"responses": "['a', 'b'"}, "or its JSON"),
        ({"responses": "['a' ... 'b']"}, "whose middle was replaced"),
        ({"messages": "hello"}, "expected a list of messages"),
        ({"messages": [say("user", "a")] * 2001}, "2,001 messages; the limit is 2,000"),
        ({"messages": [say("user", "a")], "chat_template_kwargs": [1]}, "expected a dict"),
        ({"prompt": "a" * 6_000_000, "completion": "b" * 6_000_000}, "limit of 10,000,000 characters"),
    ],
)
def test_a_bad_field_is_named_with_what_was_found_and_expected(row, message):
    with pytest.raises(DataError, match=message):
        read_record(row)


class TestColumnMapping:
    @pytest.mark.parametrize(
        "columns", ["prompt=question, completion=answer", {"Prompt": "question", "completion": "answer"}]
    )
    def test_it_renames_in_any_case_and_wins_over_other_formats(self, columns):
        row = {"Question": "q", "answer": "a", "messages": [say("user", "x")], "chosen": "y", "id": 1}
        assert ColumnMapping.parse(columns)(row) == {"prompt": "q", "completion": "a", "id": 1}

    def test_it_can_swap(self):
        swap = ColumnMapping.parse("chosen=rejected,rejected=chosen")
        assert swap({"chosen": "a", "rejected": "b"}) == {"chosen": "b", "rejected": "a"}

    def test_a_row_that_already_has_the_formats_names_passes(self):
        assert ColumnMapping.parse("prompt=question")({"prompt": "a", "text": "b"}) == {"prompt": "a", "text": "b"}

    @pytest.mark.parametrize(
        ("columns", "message"),
        [
            ("prompt", "must look like"),
            ("promt=question", "Did you mean 'prompt'"),
            ("question=prompt", "your column second: prompt=question"),
            ("prompt=a,prompt=b", "twice"),
        ],
    )
    def test_a_bad_mapping_is_refused(self, columns, message):
        with pytest.raises(ValueError, match=message):
            ColumnMapping.parse(columns)

    def test_a_missing_or_ambiguous_column_is_an_error(self):
        with pytest.raises(DataError, match="asks for 'question'"):
            ColumnMapping.parse("prompt=question")({"completion": "a"})
        with pytest.raises(DataError, match="has no column 'contxt'"):
            ColumnMapping.parse("input=contxt").check([{"instruction": "a", "context": "b"}], "rows")
        with pytest.raises(DataError, match="both 'Text' and 'TEXT'"):
            ColumnMapping()({"Text": "a", "TEXT": "b"})
