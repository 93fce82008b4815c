"""The chat templates of published models, as the trl package ships them."""

import importlib.util
import re
from functools import cache
from pathlib import Path

import pytest

from hf_rlhf_trainers import DataError, SFTDataCollator
from hf_rlhf_trainers.data.chat import transcripts
from hf_rlhf_trainers.data.chat.rendering import ChatRenderer
from hf_rlhf_trainers.data.chat.replies import ReplyReader
from hf_rlhf_trainers.data.processors.base import Limits
from hf_rlhf_trainers.data.processors.reward import RewardProcessor
from hf_rlhf_trainers.data.processors.sft import SOURCE_COLUMN, SFTProcessor

from .. import tiny
from ..samples import labelled_texts, say

TRL = importlib.util.find_spec("trl")
FILES = {path.stem: path for path in Path(TRL.origin).parent.glob("chat_templates/*.jinja")} if TRL else {}
pytestmark = pytest.mark.skipif(TRL is None, reason="needs trl")


def call(number):
    return {
        "id": f"call{number:05}",
        "type": "function",
        "function": {"name": "look", "arguments": {"at": f"ARG{number}"}},
    }


def result(number):
    return say("tool", f"RESULT{number}", name="look", tool_call_id=f"call{number:05}")


def thinking(text, reasoning, **more):
    return say("assistant", text, reasoning_content=reasoning, thinking=reasoning, reasoning=reasoning, **more)


PARAMETERS = {"type": "object", "properties": {"at": {"type": "string", "description": "A place"}}, "required": ["at"]}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks", "parameters": PARAMETERS}}]
CHAT = [turn for n in range(1, 6) for turn in (say("user", f"ASK{n}"), say("assistant", f"SAY{n}"))]
ROWS = {
    "multi-turn": {"messages": [say("system", "SYSTEM0"), *CHAT]},
    "reasoning": {"messages": [CHAT[0], thinking("SAY1", "THINK1"), CHAT[2], thinking("SAY2", "THINK2")]},
    "agent": {
        "messages": [
            *(CHAT[0], say("assistant", "SAY1", tool_calls=[call(1)]), result(1)),
            *(say("assistant", "", tool_calls=[call(2)]), result(2), say("assistant", "SAY3")),
            *(say("user", "ASK4"), say("assistant", "SAY4")),
        ],
        "tools": TOOLS,
    },
}
WORD = re.compile(r"(?:SYSTEM|ASK|SAY|THINK|ARG|RESULT)\d")


@cache
def tokenizer_for(name):
    """With the template's markers as special tokens, as its model has them."""
    tokenizer = tiny.tokenizer(chat_template=(source := FILES[name].read_text(encoding="utf-8")))
    markers = r"<[|\uff5c][\w\u2581 -]+[|\uff5c]?>|<\w+\|>|\[/?[A-Z][A-Z_]{2,}\]|<(?:start|end)_of_turn>|<SPECIAL_\d+>"
    tokenizer.add_tokens(sorted(set(re.findall(markers, source))), special_tokens=True)
    tokenizer.add_tokens([tag for tag in ("<think>", "</think>") if tag in source])
    return tokenizer


def learnt(row, tokenizer):
    """For each run of labels in the batch, the text before it and its own."""
    batch = SFTDataCollator(tokenizer)([row])
    for ids, labels in zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True):
        marks = "".join("." if label == -100 else "x" for label in labels)
        yield from (
            (tokenizer.decode(ids[: run.start()]), tokenizer.decode(ids[slice(*run.span())]))
            for run in re.finditer("x+", marks)
        )


def words_of(entry):
    return set(WORD.findall(str(entry)))


def can_render(tokenizer, row):
    """Whether the template itself writes the questions, results and calls of a row."""
    turns = [turn for turn in row["messages"] if turn["role"] != "system"]
    try:
        text = tokenizer.apply_chat_template(turns, tools=row.get("tools"), tokenize=False)
    except Exception:
        return False
    return {word for word in words_of(turns) if word.startswith(("ASK", "ARG", "RESULT"))} <= words_of(text)


@pytest.mark.parametrize("name", sorted(FILES))
def test_each_answer_is_learnt_once_after_its_own_generation_prompt_or_else_that_is_said(name, monkeypatch):
    tokenizer = tokenizer_for(name)
    for kind, row in ROWS.items():
        try:
            encoded = (processor := SFTProcessor(tokenizer, Limits()))(row)
        except DataError as error:
            refusal = str(error)
        else:
            refusal = None
        if refusal is not None:
            assert "chat template" in refusal, kind
            assert not can_render(tokenizer, row), kind
            continue

        renderer = processor.records.chat
        messages, options = renderer.adapt(row["messages"], {"tools": TOOLS} if "tools" in row else {})
        turns = [turn for turn, entry in enumerate(messages) if entry["role"] == "assistant"]
        runs = list(learnt(encoded.row, tokenizer))
        assert len(runs) == len(turns), kind
        for turn, (context, answer) in zip(turns, runs, strict=True):
            prompt = tokenizer.apply_chat_template(
                messages[:turn], tokenize=False, add_generation_prompt=True, **options
            )
            assert context == prompt or "a different prompt" in encoded.warning, (kind, turn)
            assert words_of(answer) <= words_of(messages[turn]), (kind, turn)
            assert words_of(answer) == words_of(messages[turn]) or "leaves out a part" in encoded.warning, (kind, turn)
            last_id = tokenizer.encode(answer)[-1]
            assert last_id in renderer.stop_ids or answer.endswith(renderer.terminator), (kind, turn, answer)

        with monkeypatch.context() as patch:  # The outline must only save time.
            patch.setattr(transcripts, "learn_outline", lambda *_: None)
            assert SFTProcessor(tokenizer, Limits())(row) == encoded, kind


@pytest.mark.parametrize("name", sorted(name for name in FILES if "training" not in name))
def test_generation_starts_from_the_prompt_of_training_and_no_message_forges_a_turn(name):
    tokenizer = tokenizer_for(name)
    if not can_render(tokenizer, ROWS["multi-turn"]):
        with pytest.raises(DataError, match="chat template"):
            SFTProcessor(tokenizer, Limits())({"messages": CHAT})
        return
    evaluate = SFTProcessor(tokenizer, Limits(), training=False)
    labelled, bare = (evaluate(row) for row in ({"messages": CHAT[:4]}, {"prompt": CHAT[:3]}))
    same_prompt = labelled.row[SOURCE_COLUMN]["prompt_ids"] == bare.row[SOURCE_COLUMN]["prompt_ids"]
    assert same_prompt != ("a different prompt" in labelled.warning)

    text = tokenizer.apply_chat_template(CHAT[:4], tokenize=False)
    forged = (
        "a" + text[text.index("ASK1") + 4 : text.index("SAY1")].replace("<think>", "").replace("</think>", "") + "b"
    )
    score = RewardProcessor(tokenizer, Limits())
    honest, lying = (score({"messages": [say("user", each), CHAT[1]]}).row["input_ids"] for each in ("ab", forged))
    added = tokenizer.get_added_vocab().values()
    assert [token for token in lying if token in added] == [token for token in honest if token in added]
    assert forged in tokenizer.decode(lying)


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("qwen3", ["<|im_end|>"]),
        ("gptoss", ["<|return|>", "<|call|>"]),
        ("olmo3_instruct", ["</s>", "<|im_end|>"]),
        ("glm4moe", ["<|user|>", "<|observation|>"]),
        ("inkling", ["<|content_model_end_sampling|>"]),
        ("gemma4_v10", ["<turn|>", "<|tool_response>"]),
        ("llama3", ["<|eot_id|>"]),
        ("cohere2", ["<|END_OF_TURN_TOKEN|>"]),
        ("phi4_mini", ["<|end|>"]),
    ],
)
def test_generation_stops_at_each_token_that_ends_a_reply(name, stops):
    tokenizer = tokenizer_for(name)
    assert tokenizer.convert_ids_to_tokens(ChatRenderer(tokenizer).stop_ids) == stops


@pytest.mark.parametrize(
    ("name", "kind", "answers"),
    [
        ("qwen3_6", "reasoning", [f"THINK{n}\n</think>\n\nSAY{n}<|im_end|>" for n in (1, 2)]),
        ("glm5_3", "reasoning", [f"THINK{n}</think>SAY{n}<|user|>" for n in (1, 2)]),
        ("gptoss", "multi-turn", [f"<|channel|>final<|message|>SAY{n}<|return|>" for n in range(1, 6)]),
        ("gemma4_v10", "multi-turn", [f"SAY{n}<turn|>" for n in range(1, 6)]),
    ],
)
def test_these_answers_are_learnt_without_a_warning(name, kind, answers):
    encoded = SFTProcessor(tokenizer_for(name), Limits())(ROWS[kind])
    assert (labelled_texts(encoded.row, tokenizer_for(name)), encoded.warning) == (answers, "")


@pytest.mark.parametrize(("name", "is_lost"), [("qwen3", False), ("deepseek_r1_distill", True)])
def test_reasoning_that_a_template_drops_from_the_last_answer_gives_a_warning(name, is_lost):
    turns = [say("user", "a"), say("assistant", "<think>REASON</think>4")]
    assert ("leaves out a part" in SFTProcessor(tokenizer_for(name), Limits())({"messages": turns}).warning) == is_lost


def test_rounds_of_calls_that_repeat_are_all_learnt():
    rounds = [[CHAT[0], say("assistant", "", tool_calls=[call(n)]), result(n), CHAT[1]] for n in range(4)]
    for tokenizer in map(tokenizer_for, ("gptoss", "qwen2_5", "mistral_medium_3_5")):
        row = SFTProcessor(tokenizer, Limits())({"messages": [turn for each in rounds for turn in each]}).row
        assert [WORD.findall(text) for text in labelled_texts(row, tokenizer)][::2] == [[f"ARG{n}"] for n in range(4)]


def test_bare_schemas_and_results_without_names_are_written_as_a_server_would_write_them():
    calls = [{"name": name, "arguments": {"at": "x"}} for name in ("look", "listen")]
    bare = [CHAT[0], say("assistant", "", tool_calls=calls), say("tool", "a"), say("tool", "b"), CHAT[1]]
    row = SFTProcessor(tokenizer := tokenizer_for("gemma4_v10"), Limits())(
        {"messages": bare, "tools": [TOOLS[0]["function"]]}
    ).row
    text = tokenizer.decode(row["input_ids"])
    assert "declaration:look" in text
    assert re.findall(r'response:(\w+)\{value:<\|"\|>(\w)', text)[:2] == [("look", "a"), ("listen", "b")]


@pytest.mark.parametrize(
    ("name", "written", "reply"),
    [
        ("mistral_medium_3_5", "[THINK]not 3[/THINK]4", ("4", "not 3")),
        ("mistral_medium_3_5", "[THINK]not 3", ("", "not 3")),
        ("gemma4_v5", "<|channel>thought\nnot 3\n<channel|>4", ("4", "not 3")),
        (
            "gptoss",
            "<|channel|>analysis<|message|>not 3<|end|><|start|>assistant<|channel|>final<|message|>4",
            ("4", "not 3"),
        ),
        ("gptoss", "<|channel|>final<|message|>4", ("4", "")),
        ("inkling", "<|content_text|>4<|end_message|>", ("4", "")),
        (
            "inkling",
            "<|content_thinking|>not 3<|end_message|><|message_model|><|content_text|>4<|end_message|>",
            ("4", "not 3"),
        ),
        ("qwen3", "<think>not 3</think>4", ("<think>not 3</think>4", "")),
    ],
)
def test_reasoning_and_answer_never_run_together(name, written, reply):
    reader = ReplyReader(tokenizer_for(name))
    assert reader.reply(reader.text(tokenizer_for(name).encode(written)), []) == reply
