"""The chat templates of published models, as the trl package ships them."""

import importlib.util
import re
from pathlib import Path

import pytest

from hf_rlhf_trainers import DataError
from hf_rlhf_trainers.data.chat.rendering import ChatRenderer
from hf_rlhf_trainers.data.chat.templates import adopt_template
from hf_rlhf_trainers.data.processors.base import Limits
from hf_rlhf_trainers.data.processors.sft import SOURCE_COLUMN, SFTProcessor

from .. import tiny
from ..samples import labelled_texts, say

TRL = importlib.util.find_spec("trl")
FILES = {path.stem: path for path in Path(TRL.origin).parent.glob("chat_templates/*.jinja")} if TRL else {}
NAMES = sorted(name for name in FILES if "training" not in name)
IMAGES_ONLY = ("idefics2", "idefics3", "smolvlm", "llava_next")
FAIL_ON_TOOLS = ("deepseek_r1_distill", "deepseek_r1_distill_v2", "deepseekv3_v3", "mistral_v2")
pytestmark = pytest.mark.skipif(TRL is None, reason="needs trl")

TURNS = [
    say("system", "SYSTEM"),
    say("user", "ASK1"),
    say("assistant", "SAY1"),
    say("user", "ASK2"),
    say("assistant", "SAY2"),
]
CALL = {"id": "123456789", "type": "function", "function": {"name": "CALL", "arguments": {"key": "ARGUMENT"}}}
TOOL_TURNS = [TURNS[1], say("assistant", "", tool_calls=[CALL]), say("tool", "RESULT", name="CALL"), TURNS[2]]


def tokenizer_for(name):
    tokenizer = tiny.tokenizer()
    adopt_template(tokenizer, str(FILES[name]))
    return tokenizer


def learnt_words(row, tokenizer):
    return [re.findall(r"SYSTEM|ASK\d|SAY\d|ARGUMENT|RESULT", text) for text in labelled_texts(row, tokenizer)]


@pytest.mark.parametrize("name", NAMES)
def test_only_the_assistants_turns_are_learnt_and_nothing_is_lost(name):
    tokenizer = tokenizer_for(name)
    train, evaluate = (SFTProcessor(tokenizer, Limits(), training=training) for training in (True, False))
    if name in IMAGES_ONLY:
        with pytest.raises(DataError, match="chat template"):
            train({"messages": TURNS})
        return

    encoded = train({"messages": TURNS})
    assert learnt_words(encoded.row, tokenizer) == [["SAY1"], ["SAY2"]]
    assert all(turn["content"] in tokenizer.decode(encoded.row["input_ids"]) for turn in TURNS)
    ends = tuple(ChatRenderer(tokenizer).terminators)
    assert [text.endswith(ends) for text in labelled_texts(encoded.row, tokenizer)] == [
        True,
        "stop" not in encoded.warning,
    ]
    assert learnt_words(train({"prompt": TURNS[:4], "completion": TURNS[4:]}).row, tokenizer) == [["SAY2"]]
    assert learnt_words(train({"messages": TURNS[:4]}).row, tokenizer) == [["SAY1"]]

    labelled, bare = (evaluate(row) for row in ({"messages": TURNS[1:]}, {"prompt": TURNS[1:4]}))
    same_prompt = labelled.row[SOURCE_COLUMN]["prompt_ids"] == bare.row[SOURCE_COLUMN]["prompt_ids"]
    assert same_prompt != ("another prompt" in labelled.warning)


@pytest.mark.parametrize("name", [name for name in NAMES if "tool_calls" in FILES[name].read_text(encoding="utf-8")])
def test_tool_calls_are_learnt_and_their_results_are_not(name):
    tokenizer = tokenizer_for(name)
    if name in FAIL_ON_TOOLS:
        with pytest.raises(DataError, match="chat template"):
            SFTProcessor(tokenizer, Limits())({"messages": TOOL_TURNS})
        return
    row = SFTProcessor(tokenizer, Limits())({"messages": TOOL_TURNS}).row
    assert learnt_words(row, tokenizer) == [["ARGUMENT"], ["SAY1"]]
    assert "RESULT" in tokenizer.decode(row["input_ids"])


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("qwen3", ["<|im_end|>"]),
        ("gptoss", ["<|return|>", "<|call|>"]),
        ("olmo3_instruct", ["</s>", "<|im_end|>"]),
        ("glm4moe", ["<|user|>", "<|observation|>"]),
    ],
)
def test_generation_stops_at_each_token_that_ends_a_reply(name, stops):
    tokenizer = tokenizer_for(name)
    assert tokenizer.convert_ids_to_tokens(ChatRenderer(tokenizer).stop_ids) == stops


@pytest.mark.parametrize(("name", "is_lost"), [("qwen3", False), ("deepseek_r1_distill", True)])
def test_reasoning_that_a_template_drops_from_the_last_answer_gives_a_warning(name, is_lost):
    turns = [say("user", "a"), say("assistant", "<think>REASON</think>4")]
    assert ("lose part" in SFTProcessor(tokenizer_for(name), Limits())({"messages": turns}).warning) == is_lost
