"""Calls and their results under the chat templates of published models."""

import pytest

from hf_rlhf_trainers import Trajectory
from hf_rlhf_trainers.data.chat.calls import Call, CallReader
from hf_rlhf_trainers.data.chat.rendering import ChatRenderer
from hf_rlhf_trainers.data.chat.replies import ReplyReader
from hf_rlhf_trainers.data.chat.turns import last_turn
from hf_rlhf_trainers.data.processors.base import Limits
from hf_rlhf_trainers.data.processors.prompt import Prompt, PromptProcessor
from hf_rlhf_trainers.rollouts.conversation import ContextWriter, Conversation

from .. import agents, tiny
from ..data.test_published_templates import FILES, TOOLS, pytestmark, tokenizer_for  # noqa: F401

READABLE = [
    "qwen2_5",
    "qwen3",
    "qwen3_5_think",
    "qwen3_6",
    "gemma4",
    "gptoss",
    "llama3_1",
    "glm4moe",
    "nemotron_3_nano",
    "lfm2_v2",
]
# Those left out write no reply after a result, or do not escape their strings.
OTHERS = [
    pytest.param(name, marks=pytest.mark.exhaustive)
    for name in sorted(FILES)
    if name not in READABLE and not name.startswith(("diffusion", "lfm2_2_5"))
]


def reader_for(tokenizer):
    return CallReader(ChatRenderer(tokenizer), ReplyReader(tokenizer))


def read(tokenizer, text, context=()):
    ids = tokenizer.encode(text)
    return reader_for(tokenizer)(ids, ReplyReader(tokenizer).text(ids), list(context), TOOLS)


@pytest.mark.parametrize("name", [*READABLE, *OTHERS])
def test_each_turn_is_read_and_sampled_after_just_what_the_template_writes(name):
    tokenizer = tokenizer_for(name)
    try:
        read_calls = reader_for(tokenizer)
    except ValueError:
        assert name not in READABLE
        return
    writer, messages, options = (
        ContextWriter(PromptProcessor(tokenizer, Limits())),
        list(agents.QUESTION),
        {"tools": TOOLS},
    )
    talk = Conversation(writer, Prompt([], agents.QUESTION, {}, options), 10_000)
    for number, place in enumerate(["12", 'a "b",\n<c> {d}: é']):
        asked = Call("look", {"at": place})
        messages.append({"role": "assistant", "content": "", "tool_calls": [asked.as_dict()]})
        turn = last_turn(writer.renderer, *writer.renderer.adapt(messages, options))
        ids = tokenizer.encode(turn.answer)
        message, calls = read_calls(ids, ReplyReader(tokenizer).text(ids[:-1]), talk.context, TOOLS)
        assert calls == [asked]
        talk.add_turn(Trajectory(ids, [True] * len(ids), [0.0] * len(ids), True), message)
        messages.append({"role": "tool", "name": "look", "content": f"RESULT{number}"})
        assert talk.add_results(messages[-1:])
        assert tokenizer.decode(talk.context) == writer.renderer.render(*writer.renderer.adapt(messages, options), True)


@pytest.mark.parametrize(
    ("name", "text", "content", "places"),
    [
        (
            "qwen2_5",
            'So.<tool_call>{"arguments":{"at":"a"},"name":"look"}</tool_call>\n'
            '<tool_call>\n{"name": "look", "arguments": "{\\"at\\": \\"b\\"}"}',
            "So.",
            "ab",
        ),
        ("qwen2_5", 'It is {"name": "look"}.', 'It is {"name": "look"}.', ""),
        (
            "qwen3",
            '<think><tool_call>{"name": "x"}</tool_call></think>No.',
            '<think><tool_call>{"name": "x"}</tool_call></think>No.',
            "",
        ),
        (
            "qwen3_6",
            "Hm</think><tool_call><function=look><parameter=at>a</parameter></function></tool_call>",
            "",
            "a",
        ),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.look json<|message|>{"at":"a"}',
            "",
            "a",
        ),
        (
            "gemma4",
            '<|tool_call>call:look{at:<|"|>a<|"|>}<tool_call|><|tool_call>call:look{at:<|"|>b<|"|>}<tool_call|>',
            "",
            "ab",
        ),
    ],
)
def test_calls_as_models_write_them(name, text, content, places):
    message, calls = read(tokenizer_for(name), text)
    assert (message["content"], calls) == (content, [Call("look", {"at": place}) for place in places])


@pytest.mark.parametrize("name", READABLE)
def test_no_start_or_end_of_a_call_makes_the_reader_fail(name):
    tokenizer = tokenizer_for(name)
    read_calls, renderer = reader_for(tokenizer), ChatRenderer(tokenizer)
    answer = {"role": "assistant", "content": "", "tool_calls": [Call("look", {"at": "a", "n": [1]}).as_dict()]}
    text = last_turn(renderer, *renderer.adapt([*agents.QUESTION, answer], {"tools": TOOLS})).answer
    for part in (part for at in range(len(text)) for part in (text[:at], text[at:], text[:at] + "[" * 2000)):
        assert all(isinstance(each.arguments, dict) for each in read_calls([], part, [], TOOLS)[1])


def test_several_calls_are_an_error_if_the_template_writes_only_one():
    _, (call,) = read(
        tokenizer_for("llama3_1"), '{"name": "look", "parameters": {}}; {"name": "look", "parameters": {}}'
    )
    assert "only one tool call" in call.error


def test_a_tokenizers_own_response_template_comes_first():
    tokenizer = tiny.tokenizer(chat_template=agents.template())
    calls = {"open": "<<", "close": ">>", "repeats": True, "content": "json", "transform": {"function": "{content}"}}
    tokenizer.response_template = {
        "start_anchor": "assistant\n",
        "fields": {"tool_calls": calls, "content": {"close": "<|end|>"}},
    }
    context = tokenizer.encode("assistant\n")
    message, found = read(tokenizer, 'So<<{"name": "look", "arguments": {"at": "a"}}>><|end|>', context)
    assert (message["content"], found) == ("So", [Call("look", {"at": "a"})])
    assert "cannot be read" in read(tokenizer, "<<{>><|end|>", context)[1][0].error
