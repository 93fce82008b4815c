"""A tokenizer's chat template, and its habits, which are found by showing it small conversations."""

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from ..errors import DataError
from ..fields import Row
from ..ranking import common_start
from .escaping import ESCAPE, Escaper
from .messages import REASONING_KEYS, Message, message
from .tools import arguments_as_json, changing_calls, with_linked_results, wrapped_schema

logger = logging.getLogger(__name__)

MARKER = "\ue000\ue001"
"""Stands for a text. No template trims, escapes or looks for private-use characters."""

_OTHER_MARKER = "\ue002\ue003"
_SPELT_ESCAPE = ascii(ESCAPE)[1:-1]
_QUESTION, _ANSWER = message("user", "?"), message("assistant", MARKER)
_CALL = {"id": "123456789", "type": "function", "function": {"name": MARKER, "arguments": {"a": 1}}}
_CALLING = {**message("assistant", ""), "tool_calls": [_CALL]}
_RESULT = {**message("tool", _OTHER_MARKER), "name": "f", "tool_call_id": _CALL["id"]}
_SCHEMA = {"name": MARKER, "description": "", "parameters": {"type": "object", "properties": {}}}
_PLAIN_TEMPLATE = (
    "{% if tools %}{{ 'Tools: ' + tools | tojson + '\\n\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ ('' if loop.first else '\\n\\n') + message['role'] | capitalize + ': ' + message['content'] }}"
    "{% for call in message['tool_calls'] %}"
    "{{ ('\\n' if message['content'] or not loop.first else '') + (call['function'] or call) | tojson }}"
    "{% endfor %}"
    "{% if message['role'] == 'assistant' %}{{ eos_token or '' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}{% endif %}"
)


class ChatRenderer:
    """Applies a tokenizer's own, unmodified chat template. A tokenizer without one is given a plain one.

    Attributes:
        terminator: What closes the last answer: an added token, or else all the text after the answer.
        terminators: That, and what closes an earlier answer or a tool call.
        stop_ids: The ids of the terminators that are tokens and that end a whole reply.
        takes_system: Whether it writes a system message.
        takes_tools: Whether it writes the schemas in `tools`.
        takes_reasoning: Whether it writes an answer's `reasoning_content`.
        reasoning_tags: What opens and what closes an answer's reasoning.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        ensure_template(tokenizer)
        self.tokenizer = tokenizer
        self.is_plain = tokenizer.chat_template == _PLAIN_TEMPLATE
        self._plain_settings: dict[str, Any] = {}
        is_stock = (
            getattr(tokenizer.apply_chat_template, "__func__", None) is PreTrainedTokenizerBase.apply_chat_template
        )
        if is_stock and isinstance(tokenizer.chat_template, str):
            self._plain_settings = {**tokenizer.special_tokens_map, "chat_template": tokenizer.chat_template}
        self.added_tokens: dict[str, int] = tokenizer.get_added_vocab()
        self.special_tokens = [str(token) for token in tokenizer.added_tokens_decoder.values() if token.special]
        self.takes_system = MARKER in self._probe([message("system", MARKER), _QUESTION, message("assistant", "!")])
        schemas = (_SCHEMA, wrapped_schema(_SCHEMA))
        bare, wrapped = (MARKER in self._probe([_QUESTION], {"tools": [schema]}) for schema in schemas)
        self.takes_tools, self._wraps_schemas = bare or wrapped, wrapped and not self.is_plain
        # transformers documents a call's arguments as a dict, and DeepSeek's templates take only JSON.
        calls = (_CALLING, changing_calls(_CALLING, arguments_as_json))
        as_dict, as_json = (MARKER in self._probe([_QUESTION, call]) for call in calls)
        self._needs_json, self._wraps_calls = as_json and not as_dict, as_dict or as_json
        self.reasoning_tags = self._reasoning_tags()
        self._find_terminators()

    def render(self, messages: list[Message], options: Row, generation_prompt: bool = False) -> str:
        """The text of `messages`, optionally followed by the opening of an assistant's turn."""
        try:
            if self._plain_settings and messages and not options and all(len(entry) == 2 for entry in messages):
                # Of `apply_chat_template`'s time, a third goes to tidying messages, and these have only text.
                settings = {"add_generation_prompt": generation_prompt, **self._plain_settings}
                text = render_jinja_template([messages], **settings)[0][0]
            else:
                apply = self.tokenizer.apply_chat_template
                text = str(apply(messages, tokenize=False, add_generation_prompt=generation_prompt, **options))
        except Exception as error:  # A template is a program of its own, and raises what it likes.
            raise DataError(f"the chat template raised an error for this conversation: {error!s:.300}") from error
        return text.replace(_SPELT_ESCAPE, ESCAPE)  # A template may write a text as its JSON or `repr`.

    def adapt(self, messages: list[Message], options: Row) -> tuple[list[Message], Row]:
        """A dataset's conversation and its keywords, in the form that this template takes."""
        if max(map(len, messages)) > 2:  # More than a role and its content.
            messages = [_with_reasoning_aliases(entry) for entry in messages]
            messages = with_linked_results(messages) if self._wraps_calls else messages
            messages = [changing_calls(each, arguments_as_json) for each in messages] if self._needs_json else messages
        if self._wraps_schemas and isinstance(options.get("tools"), list):
            options = {**options, "tools": [wrapped_schema(tool) for tool in options["tools"]]}
        return messages if self.takes_system else _without_system(messages), options

    def closed(self, text: str, is_call: bool) -> str:
        """A text that ends with an answer, up to the terminator that the model must write after that answer."""
        for cut in (text.removesuffix(self._after_terminator), text.rstrip()):
            if cut.endswith(tuple(self.terminators)):
                return cut
        # GLM's templates write a terminator only as the start of the next turn.
        return text + self._unwritten[is_call] if self._unwritten[is_call] else text.rstrip()

    def mentions(self, pattern: str) -> bool:
        """Whether the template's source matches a regular expression."""
        return bool(re.search(pattern, template_text(self.tokenizer)))

    @cached_property
    def turn_markers(self) -> list[str]:
        """The added tokens with which the template opens and closes turns."""
        turns = [_QUESTION, _ANSWER, message("user", _OTHER_MARKER), message("assistant", "!")]
        text = self._probe([message("system", "!")] * self.takes_system + turns)
        between_turns = text.rpartition("?")[2] + self._probe([_QUESTION], prompt=True).rpartition("?")[2]
        named = f"{self.tokenizer.bos_token} {self.tokenizer.eos_token}"
        found = _tokens_in(between_turns, self.added_tokens)
        found += _tokens_in(text + "".join(self._around_result()) + named, self.special_tokens)
        # Datasets hold these inside their answers, and mean the tokens.
        inline = "".join(self.reasoning_tags) if self.reasoning_tags[1] in self.added_tokens else ""
        markers = [*(token for token in found if token not in inline), *self.terminators]
        return [token for token in dict.fromkeys(markers) if token.strip() and token in self.added_tokens]

    @cached_property
    def escape(self) -> Escaper:
        """Makes ordinary text of the `turn_markers` in a message."""
        return Escaper(self.turn_markers)

    @cached_property
    def answer_frame(self) -> tuple[str, str]:
        """What the model writes before the text of an answer without reasoning, and between it and the terminator."""
        prompt, (before, _, after) = (
            self._probe([_QUESTION], prompt=True),
            self._probe([_QUESTION, _ANSWER]).partition(MARKER),
        )
        opening = before.removeprefix(prompt) if before.startswith(prompt) else ""
        closing = after.partition(self.terminator)[0] if self.terminator else ""
        return opening.strip(), closing.strip()

    def _probe(self, messages: list[Message], options: Row | None = None, prompt: bool = False) -> str:
        with suppress(DataError):
            return self.render(messages, options or {}, prompt)
        return ""

    def _reasoning_tags(self) -> tuple[str, str]:
        options, answer = {"enable_thinking": True}, _ANSWER | dict.fromkeys(REASONING_KEYS, _OTHER_MARKER)
        before, _, after = self._probe([_QUESTION, answer], options).partition(_OTHER_MARKER)
        self.takes_reasoning = bool(closer := after.rpartition(MARKER)[0].strip())
        if not closer:
            return ("[THINK]", "[/THINK]") if "[/THINK]" in self.added_tokens else ("<think>", "</think>")
        opener = before[common_start(before, self._probe([_QUESTION], options, prompt=True)) :].strip()
        return opener or closer.replace("/", ""), closer  # The prompt may hold the opening tag.

    def _find_terminators(self) -> None:
        head, written, tail = self.render([_QUESTION, _ANSWER], {}).rpartition(MARKER)
        if not written:
            raise DataError(
                "the chat template leaves out the content of plain-text messages; set chat_template_path to another "
                "template"
            )
        continued = self._probe([_QUESTION, _ANSWER, message("user", _OTHER_MARKER), message("assistant", "!")])
        between = continued.partition(MARKER)[2].partition(_OTHER_MARKER)[0]
        # Some templates close an answer's text and then its turn. Others go on to open a turn that never comes.
        openers = _tokens_in(head, self.added_tokens)[:2]
        always = _tokens_in(tail[: common_start(tail, between)], self.added_tokens)
        closers = [*takewhile(lambda token: token not in openers, always)] or _tokens_in(tail, self.added_tokens)[:1]
        is_text = not closers and bool(tail.strip())
        earlier = "" if is_text or len(closers) > 1 else _first_token(between, self.special_tokens)
        self.terminator = closers[-1] if closers else earlier or tail
        self._after_terminator = tail.partition(self.terminator)[2] if closers else ""

        after_call = self._probe(self.adapt([_QUESTION, _CALLING], {})[0]).rstrip().partition(MARKER)[2]
        call_end = next_turn = ""
        if after_call and not is_text and not _first_token(after_call, [self.terminator, earlier]):
            call_end = next(filter(after_call.endswith, self.special_tokens), "")
            next_turn = "" if call_end else _first_token(self._around_result()[0], self.special_tokens)
        self._unwritten = {False: "" if closers else earlier, True: next_turn}
        self.terminators = list(dict.fromkeys(filter(None, [self.terminator, earlier, call_end, next_turn])))
        # gpt-oss closes earlier answers with the token that also closes the reasoning within an answer.
        stops = [token for token in self.terminators if token == self.terminator or token not in self.reasoning_tags[1]]
        self.stop_ids = [self.added_tokens[token] for token in stops if token in self.added_tokens]

    def _around_result(self) -> tuple[str, str]:
        """What the template writes between a call and its result, and after the result."""
        calling = self.adapt([_QUESTION, _CALLING], {})[0]
        before, _, after = self._probe([*calling, _RESULT], prompt=True).partition(_OTHER_MARKER)
        return before[common_start(before, self._probe(calling)) :], after


def ensure_template(tokenizer: PreTrainedTokenizerBase) -> None:
    """Give the plain template to a tokenizer that has none."""
    if tokenizer.chat_template is None:
        tokenizer.chat_template = _PLAIN_TEMPLATE
        logger.warning(
            "The tokenizer has no chat template, so a plain 'User: ... Assistant: ...' one is used. To choose "
            "another, set chat_template_path."
        )


def working_renderer(tokenizer: PreTrainedTokenizerBase) -> ChatRenderer | None:
    """That of the tokenizer's template; None if it has no template that works, which plain text allows."""
    with suppress(DataError):
        return None if tokenizer.chat_template is None else ChatRenderer(tokenizer)
    return None


def template_stop_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The `stop_ids` of the tokenizer's template, if it has one that works."""
    return [] if (renderer := working_renderer(tokenizer)) is None else renderer.stop_ids


def template_text(tokenizer: PreTrainedTokenizerBase) -> str:
    """The source of the tokenizer's chat template, or of all of them if it has several."""
    templates = tokenizer.chat_template or ""
    return templates if isinstance(templates, str) else "".join(templates.values())


def _tokens_in(text: str, tokens: Iterable[str]) -> list[str]:
    """Those of `tokens` that `text` holds, in its order."""
    found = sorted((token for token in tokens if token.strip() and token in text), key=len, reverse=True)
    return re.findall("|".join(map(re.escape, found)), text) if found else []


def _first_token(text: str, tokens: Iterable[str]) -> str:
    return next(iter(_tokens_in(text, tokens)), "")


def _with_reasoning_aliases(entry: Message) -> Message:
    reasoning = entry.get("reasoning_content")
    return entry | dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else entry


def _without_system(messages: list[Message]) -> list[Message]:
    """Make each system message the start of the user's next one."""
    joined: list[Message] = []
    for previous, entry in zip([None, *messages], messages, strict=False):
        if entry["role"] in ("system", "user") and previous is not None and previous["role"] == "system":
            entry = {**entry, "content": "\n\n".join(filter(None, [joined.pop()["content"], entry["content"]]))}
        joined.append({**entry, "role": "user"} if entry["role"] == "system" else entry)
    return joined
