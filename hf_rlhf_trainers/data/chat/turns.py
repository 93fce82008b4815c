"""An assistant's turn in the context in which the model will produce it."""

import re
from typing import NamedTuple

from ..errors import DataError
from ..fields import Row
from ..ranking import common_start
from .messages import Message, message
from .rendering import MARKER, ChatRenderer

TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,40}\]")
_OTHER_PROMPT = (
    "are trained with a different prompt than the chat template gives for generation, for example because it opens a "
    "reasoning block that the answer lacks; set `enable_thinking` or a similar key in their `chat_template_kwargs`"
)


class Turn(NamedTuple):
    """A generation prompt, and the answer to it through its terminator. `warning` follows "3 of 8 rows"."""

    prompt: str
    answer: str
    warning: str = ""


def last_turn(renderer: ChatRenderer, messages: list[Message], options: Row) -> Turn:
    """The last of `messages`, which is the assistant's, and the prompt that the others make."""
    through = renderer.render(messages, options)
    if len(messages) > 1:
        prompt = renderer.render(messages[:-1], options, generation_prompt=True)
    else:
        prompt = through[: _shared_start(through, renderer.render([message("assistant", MARKER)], options))]
    turn = Turn(prompt, through[len(prompt) :])
    if not through.startswith(prompt):
        turn = _aligned(renderer, messages, options, prompt, through)
    return turn._replace(answer=renderer.closed(turn.answer, "tool_calls" in messages[-1]))


def after_last_message(renderer: ChatRenderer, history: list[Message], options: Row, *answer: Message) -> str:
    """What follows the content of the last message of `history`: the `answer`, or else the prompt for one."""
    marked = [*history[:-1], {**history[-1], "content": history[-1]["content"] + MARKER}, *answer]
    _, found, after = renderer.render(marked, options, generation_prompt=not answer).rpartition(MARKER)
    return after if found else ""


def _aligned(renderer: ChatRenderer, messages: list[Message], options: Row, prompt: str, through: str) -> Turn:
    """For a template whose finished conversation does not start with its generation prompt."""
    *history, answer = messages
    # The history may differ between the two, so they are compared from its end on.
    asked, given = (after_last_message(renderer, history, options, *each) for each in ((), [answer]))
    if not (given and prompt.endswith(asked) and through.endswith(given)):
        asked, given = prompt, through
        if common_start(prompt, through) < len(renderer.render(history, options).rstrip()):
            raise DataError(
                f"the start of message {len(history)} cannot be found in the chat template's output; set "
                "chat_template_path to another template"
            )
    shared, (opener, closer) = _shared_start(asked, given), renderer.reasoning_tags
    only_asked, rest = asked[shared:].strip(), given[shared:]
    has_reasoning = bool(answer.get("reasoning_content")) or closer in answer["content"]
    if not only_asked or only_asked.endswith(tuple(filter(None, map(str.strip, renderer.terminators)))):
        return Turn(prompt, rest)
    if only_asked.endswith(closer) and not has_reasoning:  # The prompt has an empty block of reasoning.
        return Turn(prompt, rest.partition(closer)[2].lstrip() if closer in rest else rest)
    if has_reasoning and given[:shared].rstrip().endswith(opener):
        rest = given[given.rindex(opener, 0, shared) :]
    return Turn(through.removesuffix(rest), rest, _OTHER_PROMPT)


def _shared_start(first: str, second: str) -> int:
    """The length of the start that two texts share, which does not end inside a tag."""
    end = common_start(first, second)
    tags = (tag for text in (first, second) for tag in TAG.finditer(text, max(end - 42, 0), end + 42))
    return min((tag.start() for tag in tags if tag.start() < end < tag.end()), default=end)
