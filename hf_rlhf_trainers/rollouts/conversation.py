"""An episode of several turns as tokens: what the policy reads next, and the rows to train on."""

from collections.abc import Sequence
from dataclasses import replace

from ..data.chat.escaping import Escaper
from ..data.chat.messages import Message
from ..data.chat.turns import last_turn
from ..data.errors import DataError
from ..data.fields import Row
from ..data.passages import Passage, PassageTokenizer
from ..data.processors.prompt import Prompt, PromptProcessor
from ..data.tokenizing import Branch, Written
from ..data.truncation import keep_end
from ..kernels.cross_entropy import IGNORE_INDEX
from .types import Trajectory, Turns

_JOINT_SIZE = 64


class ContextWriter:
    """Writes out and tokenises conversations as the `processor` does a dataset's prompts."""

    def __init__(self, processor: PromptProcessor) -> None:
        self._processor, self.renderer = processor, processor.records.chat
        self._tokenize = PassageTokenizer(processor.records.tokenizer)
        self._escape_result = Escaper(token for token in self.renderer.added_tokens if token.strip())

    def adapted(self, messages: list[Message], options: Row) -> tuple[list[Message], Row]:
        """What the template takes. No text becomes a turn marker, and a tool's becomes no added token at all."""
        messages, options = self.renderer.adapt(messages, options)
        messages = [self._escape_result(each) if each["role"] == "tool" else each for each in messages]
        return self.renderer.escape(messages), self.renderer.escape(dict(options))

    def whole(self, text: str, spent: int) -> list[int]:
        """The tokens of a context. Its start is cut to a prompt's limit plus what the episode has `spent`."""
        ids = self._processor.records.branches(Written([Passage(text)], is_conversation=True))[-1].input_ids
        limit, opening = self.prompt_limit, {self._processor.records.tokenizer.bos_token_id}
        return keep_end(ids, limit and limit + spent, opening)

    def following(self, before: str, text: str) -> list[int]:
        """The tokens of `text` where it goes on from the text `before`."""
        joint = before[-_JOINT_SIZE:]
        _, labels = self._tokenize(Passage(joint + text, learnt=[(len(joint), len(joint + text))]))
        return [token for token in labels if token != IGNORE_INDEX]

    @property
    def prompt_limit(self) -> int | None:
        """The most tokens in a prompt."""
        return self._processor.limits.max_length


class Conversation:
    """Sampled tokens stay in the context as they are, unless the template rewrites their turn. A branch then begins.

    Attributes:
        prompt: With the tokens of the first turn's context.
        context: The tokens that the policy reads next.
        turns: The messages, rows and counts so far.
    """

    def __init__(self, writer: ContextWriter, prompt: Prompt, max_tokens: int) -> None:
        assert not isinstance(prompt.content, str)
        self._writer, self._history, self._max_tokens = writer, prompt.content, max_tokens
        text = writer.renderer.render(*writer.adapted(self._history, prompt.template_options), generation_prompt=True)
        self.prompt, self.turns = replace(prompt, ids=writer.whole(text, 0)), Turns()
        self.context = self.prompt.ids
        # Texts that the template wrote, and the tokens that the policy had for them.
        self._known = [(text, self.context)]
        self._is_closed = True
        self._parts: list[Trajectory] = []
        self._results: list[list[int]] = []

    @property
    def room(self) -> int:
        """How many more tokens the episode may have."""
        return self._max_tokens - sum(len(each.token_ids) for each in self._parts) - sum(map(len, self._results))

    def add_turn(self, turn: Trajectory, message: Message, is_closed: bool = True) -> None:
        """Take what the policy wrote after `context`. A turn that a stop string has ended lacks its terminator."""
        branches, self._is_closed = self.turns.branches, is_closed
        is_continued = branches and self.context[: len(branches[-1].input_ids)] == branches[-1].input_ids
        labels = branches.pop().labels if is_continued else []
        labels = labels + [IGNORE_INDEX] * (len(self.context) - len(labels)) + turn.labels
        branches.append(Branch(self.context + turn.token_ids, labels))
        self.turns.messages.append(message)
        self._parts.append(turn)

    def add_results(self, results: Sequence[Message]) -> bool:
        """Make the context for another turn, unless the results leave no room for one."""
        writer, renderer, so_far = self._writer, self._writer.renderer, self.turns.branches[-1].input_ids
        history = [*self._history, *self.turns.messages, *results]
        messages, options = writer.adapted(history, self.prompt.template_options)
        try:
            asked, answer, _ = last_turn(renderer, messages[: -len(results)], options)
            text = renderer.render(messages, options, generation_prompt=True)
        except DataError:  # Nothing that a policy writes may stop the run.
            return False
        for terminator in () if self._is_closed else renderer.terminators:
            answer = answer.removesuffix(terminator)
        # The sampled tokens can stand for the template's own text of this turn, if it still has the same prompt.
        known = self._known + [(asked + answer, so_far)] * (asked == self._known[-1][0])
        start, ids = next(((each, ids) for each, ids in reversed(known) if text.startswith(each)), ("", []))

        added = writer.following(start, text[len(start) :]) if start else []
        # What counts against the limit: all that was appended, or after a rewriting only the results.
        contents = "".join(each["content"] for each in messages[-len(results) :])
        shown = added if ids is so_far else writer.following("", contents)
        spent = self._max_tokens - self.room + len(shown)
        if spent >= self._max_tokens:
            return False
        fits = start and (writer.prompt_limit is None or len(ids) + len(added) <= writer.prompt_limit + spent)
        self.context = ids + added if fits else writer.whole(text, spent)
        self._known = [*known, (text, self.context)]
        self._results.append(shown)
        self.turns.messages += results
        return True

    def trajectory(self) -> Trajectory:
        """All turns in a row, with the tokens of the results between them."""
        ids: list[int] = []
        mask: list[bool] = []
        logprobs: list[float] = []
        entropy: list[float] = []
        for turn, result in zip(self._parts, [*self._results, []], strict=True):
            gap = [0.0] * len(result)
            ids, mask = ids + turn.token_ids + result, mask + turn.loss_mask + [False] * len(result)
            logprobs, entropy = logprobs + turn.logprobs + gap, entropy + (turn.entropy or []) + gap
        return Trajectory(ids, mask, logprobs, self._parts[-1].stopped, entropy if len(entropy) == len(ids) else None)
