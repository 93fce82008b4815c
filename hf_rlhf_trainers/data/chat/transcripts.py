"""One conversation as a chat template writes it, and where in that text the assistant speaks."""

import re
from contextlib import suppress

from ..errors import DataError, unexpected
from ..fields import Row
from ..ranking import common_start
from .messages import ROLES, Message
from .rendering import MARKER, ChatRenderer, changing_calls

Span = tuple[int, int]

_TAG = re.compile(r"<[^<>\s]{1,40}>")
_REASONING_KEYS = ("reasoning_content", "thinking")


class Transcript:
    """A dataset's conversation as text. It raises a `DataError` if the template would lose a message or a call.

    Attributes:
        messages: The conversation in the form that the template takes.
        text: What the template writes; with `awaits_reply`, followed by the opening of an assistant's turn.
        warning: What the template makes of it that the user may not expect, to follow "3 of 8 rows".
    """

    def __init__(
        self, renderer: ChatRenderer, messages: list[Message], options: Row, awaits_reply: bool = False
    ) -> None:
        self._renderer, self._options, self._awaits_reply = renderer, options, awaits_reply
        self.messages = renderer.adapt(messages)
        self.text = renderer.render(self.messages, options, awaits_reply)
        self._check_messages()
        self._check_calls()

        self.warning = ""
        if self.messages[-1]["role"] == "assistant" and not self._has_all_of(self.messages[-1]):
            self.warning = "lose part of their last answer, such as its reasoning, to the chat template"
        elif "tools" in options and not renderer.mentions(r"\btools\b"):
            self.warning = "have `tools`, which the chat template does not write"
        elif not renderer.takes_system and any(entry["role"] == "system" for entry in messages):
            self.warning = "have their system message put before the user's, because the chat template takes none"

    def assistant_span(self, turn: int) -> Span:
        """Where `messages[turn]` and its terminator lie in `text`."""
        is_last = turn == len(self.messages) - 1 and not self._awaits_reply
        prompt = self._renderer.render(self.messages[:turn], self._options, generation_prompt=True) if turn else None
        if prompt is not None and self.text.startswith(prompt):
            start = len(prompt)
        else:
            start = self._content_span(turn)[0]
            if is_last and prompt is not None and not self.warning:
                self.warning = (
                    "have another prompt in training than the chat template gives for generation, as when it opens "
                    "reasoning that the answer lacks; see its `chat_template_kwargs`"
                )

        through = self.text if is_last else self._renderer.render(self.messages[: turn + 1], self._options)
        terminator = self._renderer.terminator
        end = through.rfind(terminator, start) if terminator else -1
        end = end + len(terminator) if end >= 0 else len(through.rstrip())
        if end <= start or not self.text.startswith(through[:end]):
            # The template rewrites a turn once others follow it, by dropping its reasoning for example.
            return start, self._terminator_end(turn, max(start, self._content_span(turn)[1]))
        is_closed = through.endswith(tuple(self._renderer.terminators), start, end)
        return start, end if is_closed or is_last else self._terminator_end(turn, end)

    def _terminator_end(self, turn: int, content_end: int) -> int:
        """The end of the first terminator between a turn's content and the next one's, or else `content_end`."""
        limit = len(self.text)
        with suppress(DataError, IndexError):
            limit = max(self._content_span(turn + 1)[0], content_end)
        # A turn's content is found by comparing texts, so its end may lie within the terminator.
        starts = {
            end: self.text.find(end, max(content_end - len(end) + 1, 0), limit) for end in self._renderer.terminators
        }
        return min((start + len(end) for end, start in starts.items() if start >= 0), default=content_end)

    def _content_span(self, turn: int) -> Span:
        """Find what a message says as the part of `text` that changes when it says something else."""
        kept = {key: entry for key, entry in self.messages[turn].items() if key not in ("tool_calls", *_REASONING_KEYS)}
        marked = [*self.messages[:turn], {**kept, "content": MARKER}, *self.messages[turn + 1 :]]
        try:
            other = self._renderer.render(marked, self._options, self._awaits_reply)
        except DataError:  # A tool's result may need its call.
            if "tool_calls" not in self.messages[turn]:
                raise
            calling = {**self.messages[turn], "content": MARKER}
            marked[turn] = changing_calls(calling, lambda call: {**call, "name": MARKER})
            other = self._renderer.render(marked, self._options, self._awaits_reply)
        if other == self.text:
            raise DataError(f"the chat template does not write message {turn}, whose role is {kept['role']!r}")
        start = common_start(self.text, other)
        end = len(self.text) - common_start(self.text[start:][::-1], other[start:][::-1])
        tags = _TAG.finditer(self.text, max(start - 42, 0), start + 42)
        return next((tag.start() for tag in tags if tag.start() < start < tag.end()), start), end

    def _check_messages(self) -> None:
        for turn, entry in enumerate(self.messages):
            role = entry["role"]
            is_known = role in (*ROLES, "developer") or self._renderer.mentions(f"""['"]{re.escape(role)}['"]""")
            if not is_known:
                raise unexpected("role", role, f"one of {', '.join(ROLES)}, or a role that the chat template names")
            # A short result could be anywhere in the text by chance.
            content = entry["content"].strip()
            if content not in self.text or (role not in ("user", "assistant") and 0 < len(content) < 20):
                self._content_span(turn)

    def _check_calls(self) -> None:
        if calls := sum(len(entry.get("tool_calls", ())) for entry in self.messages):
            names = [f"{MARKER}{number}{MARKER}" for number in range(calls)]
            unused = iter(names)
            marked = [changing_calls(entry, lambda call: {**call, "name": next(unused)}) for entry in self.messages]
            text = self._renderer.render(marked, self._options)
            if lost := sum(name not in text for name in names):
                raise DataError(f"the chat template does not write {lost} of its {calls} tool calls")

    def _has_all_of(self, entry: Message) -> bool:
        texts = (entry.get(key) for key in ("content", *_REASONING_KEYS))
        return all(part.strip() in self.text for text in texts if isinstance(text, str) for part in _TAG.split(text))
