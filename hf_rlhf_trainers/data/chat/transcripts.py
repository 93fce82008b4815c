"""A conversation as the texts that a chat template makes of it, and where in them the assistant speaks."""

import re
from collections.abc import Collection, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from ..errors import DataError, unexpected
from ..fields import MAX_ROW_SIZE, Row
from ..passages import Passage
from ..ranking import common_start
from .messages import ROLES, Message
from .outlines import Outline, Span, closed_text, exchanges_of, find_answers, learn_outline, sample_of
from .rendering import MARKER, ChatRenderer
from .tools import changing_calls
from .turns import TAG, last_turn

MAX_BRANCHES = 256
MAX_BRANCHES_SIZE = 5 * MAX_ROW_SIZE
"""The most characters in all the branches of a conversation."""

_REMEMBERED_SHAPES = 4096
_ANSWER_LOST = (
    "have an answer of which the chat template leaves out a part, such as its reasoning or the text beside a tool call"
)
_HISTORY_LOST = (
    "have an earlier answer of which the chat template leaves out a part, such as its reasoning, once another turn "
    "follows"
)


@dataclass
class KnownShapes:
    """What one template is known to do with conversations of each shape: write them whole, and with which outline."""

    whole: set[Hashable] = field(default_factory=set)
    outlines: dict[Hashable, Outline | None] = field(default_factory=dict)


class Transcript:
    """A dataset's conversation as text. It raises a `DataError` if the template would lose a message or a call.

    Attributes:
        messages: The conversation in the form that the template takes, with its turn markers escaped.
        text: What the template writes; with `awaits_reply`, followed by the opening of an assistant's turn.
        warnings: What the template makes of it that the user may not expect, each to follow "3 of 8 rows".
    """

    def __init__(
        self, renderer: ChatRenderer, known: KnownShapes, messages: list[Message], options: Row, awaits_reply: bool
    ) -> None:
        self._renderer, self._known, self._awaits_reply = renderer, known, awaits_reply
        adapted = renderer.adapt(messages, options)
        self.messages: list[Message] = [_escaped(renderer, entry) for entry in adapted[0]]
        self._options = renderer.escape(dict(adapted[1]))
        self.text = renderer.render(self.messages, self._options, awaits_reply)

        self._exchanges = exchanges_of(renderer, self.messages)
        self._sample = sample_of(self._exchanges)
        settings = (name if name == "tools" else f"{name}={value!r}" for name, value in options.items())
        self._shape = (awaits_reply, *settings, *(exchange.kind for exchange in self._sample))
        self._incomplete = set(_incomplete(self.messages, self.text))
        if self._incomplete or self._shape not in known.whole:
            self._check_written()
        if len(known.whole) >= _REMEMBERED_SHAPES:
            known.whole, known.outlines = set(), {}
        known.whole.add(self._shape)

        has_system = any(entry["role"] == "system" for entry in messages)
        warnings = {
            "have the chat template's turn markers in a message, where they are tokenised as ordinary text": (
                (self.messages, self._options) != adapted
            ),
            "have `tools`, which the chat template ignores": "tools" in options and not renderer.takes_tools,
            "have their system message merged into the user's, because the chat template has no system role": (
                has_system and not renderer.takes_system
            ),
        }
        self.warnings = [warning for warning, applies in warnings.items() if applies]

    def whole(self) -> Passage:
        """The finished conversation, as a reward model reads it."""
        last = len(self.messages) - 1
        self.warnings += [_ANSWER_LOST if turn == last else _HISTORY_LOST for turn in self._answers(self._incomplete)]
        return Passage(self.text)

    def branches(self, learnt: Collection[int]) -> list[Passage]:
        """Texts in which each answer at the indices `learnt` follows its own generation prompt, and is learnt once.

        That is one text, unless the template rewrites an answer or its prompt once other messages follow.
        """
        answers = self._answers(range(len(self.messages)))
        text = closed_text(self._renderer, self.messages, self.text, self._awaits_reply)
        if (spans := self._outlined(answers, text)) is None:
            return self._turn_by_turn(answers, learnt, text)
        by_turn = list(zip(answers, spans, strict=True))
        given = [span for turn, span in by_turn if turn not in learnt]
        return [Passage(text, given, [span for turn, span in by_turn if turn in learnt])]

    def _answers(self, turns: Collection[int]) -> list[int]:
        return [turn for turn in turns if self.messages[turn]["role"] == "assistant"]

    def _outlined(self, answers: list[int], text: str) -> list[Span] | None:
        if not answers:
            return []
        outlines = self._known.outlines
        if self._shape not in outlines:
            outlines[self._shape] = None
            with suppress(DataError):  # A template may refuse the sample, whose results answer other calls.
                outlines[self._shape] = learn_outline(self._renderer, self._sample, self._options, self._awaits_reply)
        if not (outline := outlines[self._shape]) or not (spans := find_answers(outline, self._exchanges, text)):
            return None
        # What a template drops from the last answer too, such as all reasoning, is no rewriting. Anything else may be.
        always_lost = set()
        for number, (turn, (start, end)) in enumerate(zip(answers, spans, strict=True)):
            kind = self._exchanges[number].kind
            if kind not in always_lost and not _is_written(self.messages[turn], text[start:end]):
                if last_turn(self._renderer, self.messages[: turn + 1], self._options).answer != text[start:end]:
                    return None
                always_lost.add(kind)
        self.warnings += [_ANSWER_LOST] * bool(always_lost)
        return spans

    def _turn_by_turn(self, answers: list[int], learnt: Collection[int], whole: str) -> list[Passage]:
        branches: list[Passage] = []
        current = Passage("")
        for turn in answers:
            prompt, answer, warning = last_turn(self._renderer, self.messages[: turn + 1], self._options)
            current = _continued(current, prompt + answer, branches)
            (current.learnt if turn in learnt else current.given).append((len(prompt), len(current.text)))
            if turn in learnt:
                _check_limits([*branches, current])
                self.warnings += [warning, "" if _is_written(self.messages[turn], answer) else _ANSWER_LOST]
            elif turn in self._incomplete:
                self.warnings.append(_HISTORY_LOST)
        current = _continued(current, whole, branches)
        return [*branches, current] if current.learnt or not branches else branches

    def _check_written(self) -> None:
        """Put a marker in the place of each content and each call's name, and look for them all."""
        for role in dict.fromkeys(entry["role"] for entry in self.messages):
            if role not in (*ROLES, "developer") and not self._renderer.mentions(f"""['"]{re.escape(role)}['"]"""):
                raise unexpected("role", role, f"one of {', '.join(ROLES)}, or a role that the chat template names")
        spoken = {turn for turn, entry in enumerate(self.messages) if entry["content"] and "tool_calls" not in entry}
        numbers = count(len(self.messages))
        marked = [
            changing_calls(entry, lambda call: {**call, "name": f"{MARKER}{next(numbers)}{MARKER}"})
            | ({"content": f"{MARKER}{turn}{MARKER}"} if turn in spoken else {})
            for turn, entry in enumerate(self.messages)
        ]
        text = self._renderer.render(marked, self._options, self._awaits_reply)
        written = set(map(int, re.findall(rf"{MARKER}(\d+){MARKER}", text)))
        if lost := spoken - written:
            role = self.messages[min(lost)]["role"]
            raise DataError(
                f"the chat template leaves out message {min(lost)}, whose role is {role!r}; change that role, or set "
                "chat_template_path"
            )
        calls = range(len(self.messages), next(numbers))
        if lost := set(calls) - written:
            raise DataError(
                f"the chat template leaves out {len(lost)} of its {len(calls)} tool calls; set chat_template_path to "
                "a template that supports them"
            )


def _continued(current: Passage, text: str, branches: list[Passage]) -> Passage:
    """`text`, with the answers of `current` that it starts with. If it lacks a learnt one, `current` is a branch."""
    shared = common_start(current.text, text)
    given, learnt = ([span for span in spans if span[1] <= shared] for spans in (current.given, current.learnt))
    if learnt == current.learnt:
        return Passage(text, given, learnt)
    end = current.learnt[-1][1]
    branches.append(Passage(current.text[:end], [span for span in current.given if span[1] <= end], current.learnt))
    return Passage(text, sorted(given + learnt), [])


def _check_limits(branches: list[Passage]) -> None:
    if len(branches) > MAX_BRANCHES or sum(len(branch.text) for branch in branches) > MAX_BRANCHES_SIZE:
        raise DataError(
            "the chat template rewrites earlier turns, so each answer needs a sequence (branch) of its own, and the "
            f"limit is {MAX_BRANCHES} branches or {MAX_BRANCHES_SIZE:,} characters in all; split the conversation, or "
            "set train_on=last_answer"
        )


def _escaped(renderer: ChatRenderer, entry: Message) -> Message:
    return {**entry, "content": renderer.escape(entry["content"])} if len(entry) == 2 else renderer.escape(entry)


def _is_written(entry: Message, text: str) -> bool:
    """Whether `text` holds a message's content and reasoning. A template may set inline tags in its own way."""
    if len(entry) == 2 and entry["content"] in text:
        return True
    for words in (entry["content"], str(entry.get("reasoning_content", ""))):
        if words.strip() not in text and not all(part.strip() in text for part in TAG.split(words)):
            return False
    return True


def _incomplete(messages: list[Message], text: str) -> Iterator[int]:
    """The indices of the messages that `text` does not hold whole. Searching on from the last find takes one pass."""
    position = 0
    for turn, entry in enumerate(messages):
        found = text.find(entry["content"].strip(), position)
        has_reasoning = "reasoning_content" not in entry or text.find(str(entry["reasoning_content"]), position) >= 0
        if found >= 0 and has_reasoning:
            position = found
        elif not _is_written(entry, text):
            yield turn
