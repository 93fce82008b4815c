"""Conversations as text, and where in that text the assistant speaks."""

import logging
from typing import Any

from .records import DataError, Message

logger = logging.getLogger(__name__)

Span = tuple[int, int]

_MARKER = "\ue000\ue001"  # Private-use characters: no template trims, escapes or looks for them.
_PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ ('' if loop.first else '\\n\\n') + message['role'] | capitalize + ': ' + message['content'] }}"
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

    def render(self, messages: list[Message], options: dict[str, Any], generation_prompt: bool = False) -> str:
        """The conversation's text, optionally followed by the opening of an assistant's turn."""
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=generation_prompt, **options
            )
        except Exception as error:  # A template is a program of its own, and raises what it likes.
            raise DataError(f"the chat template refuses the conversation: {error}") from error

    def assistant_span(self, messages: list[Message], turn: int, text: str, options: dict[str, Any]) -> Span:
        """Where `messages[turn]` and its terminator lie in `text`, the rendering of all of `messages`."""
        before = self.render(messages[:turn], options, generation_prompt=True) if turn else None
        through = self.render(messages[: turn + 1], options)
        if before is not None and text.startswith(before):
            start = len(before)
        else:
            start, _ = self._content_span(messages, turn, text, options)

        end = through.rfind(self.terminator, start) if self.terminator else -1
        end = end + len(self.terminator) if end >= 0 else len(through.rstrip())
        if end <= start or not text.startswith(through[:end]):
            # The template rewrites a turn once others follow it, by dropping its reasoning for example.
            _, content_end = self._content_span(messages, turn, text, options)
            end = text.find(self.terminator, max(start, content_end))
            if end < 0:
                raise DataError(f"the end of message {turn} cannot be found in what the chat template wrote")
            end += len(self.terminator)
        return start, end

    def _content_span(self, messages: list[Message], turn: int, text: str, options: dict[str, Any]) -> Span:
        """Find a message's content as the part of `text` that changes when the content is replaced."""
        marked = [*messages[:turn], {**messages[turn], "content": _MARKER}, *messages[turn + 1 :]]
        other = self.render(marked, options)
        if other == text:
            raise DataError(f"the chat template does not write the content of message {turn}")
        start = _common_start(text, other)
        return start, len(text) - _common_start(text[start:][::-1], other[start:][::-1])

    def _find_terminator(self) -> tuple[str, int | None]:
        """What closes an assistant's turn: the first added token after it, or else the text that follows it."""
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARKER}]
        tail = self.render(exchange, {}).rpartition(_MARKER)[2]
        added = self.tokenizer.get_added_vocab()
        if found := [token for token in added if token.strip() and token in tail]:
            token = min(found, key=lambda token: (tail.index(token), -len(token)))
            return token, added[token]
        return tail, None


def _common_start(first: str, second: str) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
