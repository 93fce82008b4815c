"""A tokenizer's chat template, and its habits, which are found by showing it small conversations."""

import json
import logging
import re
from collections.abc import Callable, Iterable
from contextlib import suppress

from transformers import PreTrainedTokenizerBase

from ..errors import DataError
from ..fields import Row
from .messages import Message, message

logger = logging.getLogger(__name__)

MARKER = "\ue000\ue001"
"""Stands for a text. No template trims, escapes or looks for private-use characters."""

_OTHER_MARKER = "\ue002\ue003"
_QUESTION, _ANSWER = message("user", "?"), message("assistant", MARKER)
_CALL = {"id": "123456789", "type": "function", "function": {"name": MARKER, "arguments": {"a": 1}}}
_CALLING = {**message("assistant", ""), "tool_calls": [_CALL]}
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
        terminator: What closes the last answer: the first added token after it, or else all the text after it.
        terminators: That, and what closes an earlier answer or a tool call.
        stop_ids: The ids of the terminators that are tokens and that end a whole reply.
        takes_system: Whether it writes a system message.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        ensure_template(tokenizer)
        self.tokenizer = tokenizer
        self.is_plain = tokenizer.chat_template == _PLAIN_TEMPLATE
        self.added_tokens: dict[str, int] = tokenizer.get_added_vocab()
        self.takes_system = MARKER in self._probe([message("system", MARKER), _QUESTION, message("assistant", "!")])
        # transformers documents a call's arguments as a dict, and DeepSeek's templates take only JSON.
        calls = (_CALLING, changing_calls(_CALLING, _arguments_as_json))
        as_dict, as_json = (MARKER in self._probe([_QUESTION, call]) for call in calls)
        self._needs_json = as_json and not as_dict

        _, written, tail = self.render([_QUESTION, _ANSWER], {}).rpartition(MARKER)
        if not written:
            raise DataError("the chat template does not write messages whose content is text")
        self.terminator = _first_token(tail, self.added_tokens) or tail
        self.terminators = list(dict.fromkeys(filter(None, [self.terminator, *self._other_terminators()])))
        # gpt-oss closes earlier answers with the token that also closes the reasoning within an answer.
        reasoning = dict.fromkeys(("thinking", "reasoning_content"), _OTHER_MARKER)
        within = self._probe([_QUESTION, _ANSWER | reasoning]).partition(_OTHER_MARKER)[2].partition(MARKER)[0]
        stops = [token for token in self.terminators if token == self.terminator or token not in within]
        self.stop_ids = [self.added_tokens[token] for token in stops if token in self.added_tokens]

    def render(self, messages: list[Message], options: Row, generation_prompt: bool = False) -> str:
        """The text of `messages`, optionally followed by the opening of an assistant's turn."""
        try:
            apply = self.tokenizer.apply_chat_template
            return str(apply(messages, tokenize=False, add_generation_prompt=generation_prompt, **options))
        except Exception as error:  # A template is a program of its own, and raises what it likes.
            raise DataError(f"the chat template refuses the conversation: {error!s:.300}") from error

    def adapt(self, messages: list[Message]) -> list[Message]:
        """A dataset's conversation in the form that this template takes."""
        if self._needs_json:
            messages = [changing_calls(entry, _arguments_as_json) for entry in messages]
        return messages if self.takes_system else _without_system(messages)

    def mentions(self, pattern: str) -> bool:
        """Whether the template's source matches a regular expression."""
        return bool(re.search(pattern, template_text(self.tokenizer)))

    def _probe(self, messages: list[Message]) -> str:
        with suppress(DataError):
            return self.render(messages, {})
        return ""

    def _other_terminators(self) -> list[str | None]:
        """The special tokens that close an answer before a further question, and a tool call."""
        if self.terminator.strip() and self.terminator not in self.added_tokens:
            return []
        special = [str(token) for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        continued = self._probe([_QUESTION, _ANSWER, message("user", _OTHER_MARKER), message("assistant", "!")])
        earlier = _first_token(continued.partition(MARKER)[2].partition(_OTHER_MARKER)[0], special)

        calling = self.adapt([_QUESTION, _CALLING])
        through_call = self._probe(calling).rstrip()
        after_name = through_call.partition(MARKER)[2]
        if not after_name or _first_token(after_name, [self.terminator, earlier or ""]):
            return [earlier]
        answered = self._probe([*calling, {**message("tool", _OTHER_MARKER), "tool_call_id": _CALL["id"]}])
        before_result = answered.partition(_OTHER_MARKER)[0].partition(after_name)[2]
        return [earlier, next(filter(through_call.endswith, special), None) or _first_token(before_result, special)]


def ensure_template(tokenizer: PreTrainedTokenizerBase) -> None:
    """Give the plain template to a tokenizer that has none."""
    if tokenizer.chat_template is None:
        tokenizer.chat_template = _PLAIN_TEMPLATE
        logger.warning("The tokenizer has no chat template, so it now has a plain 'User: ... Assistant: ...' one.")


def template_stop_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The `stop_ids` of the tokenizer's template; none if it has no template that works, which plain text allows."""
    with suppress(DataError):
        return [] if tokenizer.chat_template is None else ChatRenderer(tokenizer).stop_ids
    return []


def template_text(tokenizer: PreTrainedTokenizerBase) -> str:
    """The source of the tokenizer's chat template, or of all of them if it has several."""
    templates = tokenizer.chat_template or ""
    return templates if isinstance(templates, str) else "".join(templates.values())


def changing_calls(entry: Message, change: Callable[[Row], Row]) -> Message:
    """A message whose calls have had `change` applied to the dict that holds their `name` and `arguments`."""
    if "tool_calls" not in entry:
        return entry
    calls = [
        {**call, "function": change(call["function"])} if "function" in call else change(call)
        for call in entry["tool_calls"]
    ]
    return {**entry, "tool_calls": calls}


def _first_token(text: str, tokens: Iterable[str]) -> str | None:
    found = (token for token in tokens if token.strip() and token in text)
    return min(found, key=lambda token: (text.index(token), -len(token)), default=None)


def _arguments_as_json(function: Row) -> Row:
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {**function, "arguments": text}


def _without_system(messages: list[Message]) -> list[Message]:
    """Make each system message the start of the user's next one."""
    joined: list[Message] = []
    for previous, entry in zip([None, *messages], messages, strict=False):
        if entry["role"] in ("system", "user") and previous is not None and previous["role"] == "system":
            entry = {**entry, "content": "\n\n".join(filter(None, [joined.pop()["content"], entry["content"]]))}
        joined.append({**entry, "role": "user"} if entry["role"] == "system" else entry)
    return joined
