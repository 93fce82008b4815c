"""Conversations as text, and where in that text the assistant speaks."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .errors import DataError, unexpected
from .messages import ROLES, Message, message

logger = logging.getLogger(__name__)

Span = tuple[int, int]

_MARKER = "\ue000\ue001"  # Private-use characters: no template trims, escapes or looks for them.
_EVERYDAY_ROLES = ("system", "user", "assistant")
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
    """Applies a tokenizer's own, unmodified chat template. A tokenizer without one is given a plain one."""

    def __init__(self, tokenizer: Any) -> None:
        if tokenizer.chat_template is None:
            tokenizer.chat_template = _PLAIN_TEMPLATE
            logger.warning("The tokenizer has no chat template, so it now has a plain 'User: ... Assistant: ...' one.")
        self.tokenizer = tokenizer
        self.is_plain = tokenizer.chat_template == _PLAIN_TEMPLATE
        self.terminator, self.terminator_id = self._find_terminator()
        self._takes_system = self._writes_system_message()

    def render(self, messages: list[Message], options: dict[str, Any], generation_prompt: bool = False) -> str:
        """The text of `messages`, optionally followed by the opening of an assistant's turn."""
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=generation_prompt, **options
            )
        except Exception as error:  # A template is a program of its own, and raises what it likes.
            raise DataError(f"the chat template refuses the conversation: {error!s:.300}") from error

    def transcript(self, messages: list[Message], options: dict[str, Any], awaits_reply: bool = False) -> "Transcript":
        """Render a dataset's conversation, or raise if the template would lose some of it."""
        unusual: dict[str, int] = {}
        messages = messages if self._takes_system else _without_system(messages)
        for turn, entry in enumerate(messages):
            if "tool_calls" in entry and not self._mentions("tool_calls"):
                raise DataError(f"message {turn} calls a tool, and the chat template does not write tool calls")
            if entry["role"] not in _EVERYDAY_ROLES:
                unusual.setdefault(entry["role"], turn)

        transcript = Transcript(self, messages, options, awaits_reply)
        for role, turn in unusual.items():
            if role not in ("tool", "developer") and not self._mentions(f"""['"]{re.escape(role)}['"]"""):
                raise unexpected("role", role, f"one of {', '.join(ROLES)}, or a role that the chat template names")
            transcript.content_span(turn)
        return transcript

    def note(self, messages: list[Message], options: dict[str, Any]) -> str:
        """What this template makes of a conversation that the user may not expect, to follow "3 of 8 rows"."""
        if "tools" in options and not self._mentions(r"\btools\b"):
            return "have `tools`, which the chat template does not write"
        if not self._takes_system and any(entry["role"] == "system" for entry in messages):
            return "have their system message put before the user's, because the chat template takes none"
        return ""

    def _mentions(self, pattern: str) -> bool:
        return bool(re.search(pattern, template_text(self.tokenizer)))

    def _writes_system_message(self) -> bool:
        with suppress(DataError):
            turns = [message("system", _MARKER), message("user", "?"), message("assistant", "!")]
            return _MARKER in self.render(turns, {})
        return False

    def _find_terminator(self) -> tuple[str, int | None]:
        """What closes an assistant's turn: the first added token after it, or else the text that follows it."""
        tail = self.render([message("user", "?"), message("assistant", _MARKER)], {}).rpartition(_MARKER)[2]
        added = self.tokenizer.get_added_vocab()
        if found := [token for token in added if token.strip() and token in tail]:
            token = min(found, key=lambda token: (tail.index(token), -len(token)))
            return token, added[token]
        return tail, None


@dataclass
class Transcript:
    """One conversation as a template writes it."""

    renderer: ChatRenderer
    messages: list[Message]
    options: dict[str, Any]
    awaits_reply: bool

    @cached_property
    def text(self) -> str:
        """The whole conversation."""
        return self.renderer.render(self.messages, self.options, self.awaits_reply)

    def assistant_span(self, turn: int) -> Span:
        """Where `messages[turn]` and its terminator lie in `text`."""
        text, terminator, render = self.text, self.renderer.terminator, self.renderer.render
        before = render(self.messages[:turn], self.options, generation_prompt=True) if turn else None
        is_last = turn == len(self.messages) - 1 and not self.awaits_reply
        through = text if is_last else render(self.messages[: turn + 1], self.options)
        start = len(before) if before is not None and text.startswith(before) else self.content_span(turn)[0]

        end = through.rfind(terminator, start) if terminator else -1
        end = end + len(terminator) if end >= 0 else len(through.rstrip())
        if end <= start or not text.startswith(through[:end]):
            # The template rewrites a turn once others follow it, by dropping its reasoning for example.
            end = text.find(terminator, max(start, self.content_span(turn)[1]))
            if end < 0:
                raise DataError(f"the end of message {turn} cannot be found in what the chat template wrote")
            end += len(terminator)
        return start, end

    def content_span(self, turn: int) -> Span:
        """Find what a message says as the part of `text` that changes when it says something else."""
        replacement = {key: entry for key, entry in self.messages[turn].items() if key != "tool_calls"}
        marked = [*self.messages[:turn], {**replacement, "content": _MARKER}, *self.messages[turn + 1 :]]
        text, other = self.text, self.renderer.render(marked, self.options, self.awaits_reply)
        if other == text:
            raise DataError(f"the chat template does not write message {turn}, whose role is {replacement['role']!r}")
        start = common_start(text, other)
        return start, len(text) - common_start(text[start:][::-1], other[start:][::-1])


def template_text(tokenizer: Any) -> str:
    """The source of the tokenizer's chat template, or of all of them if it has several."""
    templates = tokenizer.chat_template or ""
    return templates if isinstance(templates, str) else "".join(templates.values())


def common_start(first: Any, second: Any) -> int:
    """The length of the start that two texts or lists share."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # By halves, since comparing slices is far quicker than comparing items.
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def _without_system(messages: list[Message]) -> list[Message]:
    """Make each system message the start of the user's next one."""
    joined: list[Message] = []
    for previous, entry in zip([None, *messages], messages, strict=False):
        if entry["role"] in ("system", "user") and previous is not None and previous["role"] == "system":
            entry = {**entry, "content": "\n\n".join(filter(None, [joined.pop()["content"], entry["content"]]))}
        joined.append({**entry, "role": "user"} if entry["role"] == "system" else entry)
    return joined
