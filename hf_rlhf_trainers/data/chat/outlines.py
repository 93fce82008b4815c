"""Finding the answers in a conversation's text without rendering it again for each of them.

That is possible where the template leaves the history alone. Whether it does, and what stands before and after each
kind of answer, is learnt from a few of the turns, once for all conversations of that shape.
"""

import re
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

from ..fields import Row
from .messages import REASONING_KEYS, Message
from .rendering import ChatRenderer
from .turns import after_last_message, last_turn

Span = tuple[int, int]

_WORDS = frozenset({"role", "content", "name", "id", "tool_calls", "tool_call_id", *REASONING_KEYS})


class Exchange(NamedTuple):
    """An answer, after the messages since the previous one. A conversation's last exchange has no answer."""

    messages: list[Message]
    kind: Hashable


class _Landmark(NamedTuple):
    """A place in a text: the end of the `number`-th occurrence of `text` after the previous place."""

    text: str
    number: int


Outline = dict[Hashable, tuple[_Landmark, _Landmark]]
"""For each kind of exchange, where its answer starts and ends."""


def exchanges_of(renderer: ChatRenderer, messages: list[Message]) -> list[Exchange]:
    """A conversation, cut after each answer."""
    ends = [turn + 1 for turn, entry in enumerate(messages) if entry["role"] == "assistant"]
    parts = (messages[start:end] for start, end in zip([0, *ends], [*ends, len(messages)], strict=True))
    return [
        Exchange(part, (number == 0, *(_kind(renderer, entry) for entry in part))) for number, part in enumerate(parts)
    ]


def sample_of(exchanges: list[Exchange]) -> list[Exchange]:
    """A short conversation that has every succession of two kinds of exchange, and the same end."""
    sample, seen = exchanges[:1], set()
    path: list[Exchange] = []
    for previous, exchange in pairwise(exchanges):
        kinds = [each.kind for each in (sample[-1], *path)]
        path.append(exchange)
        if (previous.kind, exchange.kind) not in seen:
            seen.add((previous.kind, exchange.kind))
            sample, path = sample + path, []
        elif exchange.kind in kinds:  # Without this loop, each exchange still follows one of the same kind as before.
            del path[kinds.index(exchange.kind) :]
    return sample


def learn_outline(renderer: ChatRenderer, sample: list[Exchange], options: Row, awaits_reply: bool) -> Outline | None:
    """The outline of conversations like `sample`, or None if their turns must be rendered one by one."""
    messages = [entry for exchange in sample for entry in exchange.messages]
    text = closed_text(renderer, messages, renderer.render(messages, options, awaits_reply), awaits_reply)
    outline: Outline = {}
    spans: list[Span] = []
    count = 0
    for exchange in sample[:-1]:
        count += len(exchange.messages)
        prompt, answer, warning = last_turn(renderer, messages[:count], options)
        since_answer = prompt[spans[-1][1] :] if spans else prompt
        # Before an answer that opens the conversation, the last few characters are the template's own.
        lead = after_last_message(renderer, messages[: count - 1], options) if count > 1 else prompt[-8:]
        lead = lead[-len(since_answer) :]
        ending = next(filter(answer.endswith, renderer.terminators), "")
        if warning or not (lead and ending and text.startswith(prompt + answer)):
            return None
        outline[exchange.kind] = _Landmark(lead, since_answer.count(lead)), _Landmark(ending, answer.count(ending))
        spans.append((len(prompt), len(prompt) + len(answer)))
    return outline if find_answers(outline, sample, text) == spans else None


def find_answers(outline: Outline, exchanges: Sequence[Exchange], text: str) -> list[Span] | None:
    """Where each answer lies in `text`, or None if a message could be mistaken for the template's own words."""
    places, position = [], 0
    for exchange in exchanges[:-1]:
        *asked, answer = exchange.messages
        for (landmark, number), messages in zip(outline[exchange.kind], (asked, [answer]), strict=True):
            if landmark in "".join(map(_words, messages)):
                return None
            for _ in range(number):
                if (found := text.find(landmark, position)) < 0:
                    return None
                position = found + len(landmark)
            places.append(position)
    return list(zip(places[::2], places[1::2], strict=True))


def closed_text(renderer: ChatRenderer, messages: list[Message], text: str, awaits_reply: bool) -> str:
    """A conversation's `text`, with the last answer's terminator if the template leaves that to the next turn."""
    if awaits_reply or messages[-1]["role"] != "assistant":
        return text
    return max(text, renderer.closed(text, "tool_calls" in messages[-1]), key=len)


def _kind(renderer: ChatRenderer, entry: Message) -> Hashable:
    """All of a message that a template may act on, but for its words."""
    content = entry["content"]
    kind = (entry["role"], bool(content.strip()), "</think>" in content or "[/THINK]" in content)
    if len(entry) == 2:
        return kind
    settings = (f"{key}={entry[key]!r}" for key in entry if key not in _WORDS and renderer.mentions(re.escape(key)))
    words, calls = filter(_WORDS.__contains__, entry), len(entry.get("tool_calls", ()))
    return *kind, calls, *words, *settings


def _words(entry: Message) -> str:
    return entry["content"] if len(entry) == 2 else "".join(map(str, entry.values()))
