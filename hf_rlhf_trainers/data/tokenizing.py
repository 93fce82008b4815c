"""Records as token ids. Training, scoring and generation all go through here, so they cannot disagree."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..losses.cross_entropy import IGNORE
from .chat import ChatRenderer, Span
from .errors import DataError
from .records import Record


@dataclass(frozen=True)
class Demonstration:
    """One row to fine-tune on or to generate from.

    Attributes:
        input_ids: Prompt and answer for a decoder; the prompt alone for an encoder-decoder.
        labels: For a decoder, `input_ids` with -100 where nothing is learnt; for an encoder-decoder, the answer.
            A bare prompt has only -100.
        prompt_text: The text before the last answer.
        label_text: The last answer as the dataset has it.
    """

    input_ids: list[int]
    labels: list[int]
    prompt_text: str
    label_text: str


class _Answers(NamedTuple):
    """A record's whole text, with where it holds answers that are only given and answers to learn."""

    text: str
    given: list[Span]
    learnt: list[Span]
    last_as_written: str = ""

    @property
    def prompt(self) -> str:
        return self.text[: self.learnt[-1][0]] if self.learnt else self.text


class RecordTokenizer:
    """Tokenises records with a model's tokenizer and, for conversations, its chat template."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        bare, framed = self._encode("a"), tokenizer("a")["input_ids"]
        start = next(start for start in range(len(framed) + 1) if framed[start : start + len(bare)] == bare)
        self.opening: list[int] = framed[:start]  # BOS or CLS, where the tokenizer adds one.
        self.closing: list[int] = framed[start + len(bare) :]
        eos_id = tokenizer.eos_token_id
        self._ending = self.closing or ([] if eos_id is None else [eos_id])

    @cached_property
    def chat(self) -> ChatRenderer:
        """Built on first use, because it gives a template to a tokenizer that has none."""
        return ChatRenderer(self.tokenizer)

    def sequences(self, record: Record) -> list[list[int]]:
        """The ids of `prompt + response` for each response. They do not depend on where the prompt ends."""
        wholes = [record.prompt + response for response in record.responses]
        if record.is_conversation:
            wholes = [self.chat.transcript(whole, record.template_options).text for whole in wholes]
            if not self.chat.is_plain:
                return [self._encode(text) for text in wholes]
        return [self._closed(self._opened(self._encode(text)), self._ending) for text in wholes]

    def for_decoder(self, record: Record) -> Demonstration:
        """One sequence, labelled on the completion or on the assistant's turns, terminators included."""
        answers = self._answers(record)
        ids, labels = self._in_pieces(answers, self.chat if record.is_conversation else None)
        if answers.learnt and not record.is_conversation:
            answered = len(ids) - labels.count(IGNORE)
            ids = self._closed(ids, self._ending) if answered else ids + self._ending
            labels += ids[len(labels) :]
        if not record.is_conversation or self.chat.is_plain:
            ids = self._opened(ids)
            labels = [IGNORE] * (len(ids) - len(labels)) + labels
        return Demonstration(ids, labels, answers.prompt, answers.last_as_written)

    def for_encoder_decoder(self, record: Record) -> Demonstration:
        """The prompt as the encoder's input, and the last answer as the labels."""
        answers = self._answers(record)
        if not answers.prompt:
            raise DataError("an encoder-decoder needs a prompt to encode; use `prompt` + `completion` or `messages`")
        input_ids = self._closed(self._opened(self._encode(answers.prompt)), self.closing)
        labels = self._closed(self._opened(self._encode(answers.last_as_written)), self._ending)
        return Demonstration(input_ids, labels if answers.learnt else [IGNORE], answers.prompt, answers.last_as_written)

    def _answers(self, record: Record) -> _Answers:
        if len(record.responses) > 1:
            raise DataError(f"it has {len(record.responses)} responses; fine-tuning takes one")
        whole = record.wholes()[0]
        response = whole[len(record.prompt) :]
        if not record.is_conversation:
            return _Answers(whole, [], [(len(record.prompt), len(whole))] if record.responses else [], response)

        to_learn = sum(entry["role"] == "assistant" for entry in response)
        transcript = self.chat.transcript(whole, record.template_options, awaits_reply=not to_learn)
        turns = [turn for turn, entry in enumerate(transcript.messages) if entry["role"] == "assistant"]
        given: list[Span] = []
        for turn in turns[: len(turns) - to_learn]:
            with suppress(DataError):  # A template may leave out history.
                given.append(transcript.assistant_span(turn))
        if not to_learn:
            return _Answers(transcript.text, given, [])
        learnt, last = [transcript.assistant_span(turn) for turn in turns[-to_learn:]], transcript.messages[turns[-1]]
        rendered = transcript.text[slice(*learnt[-1])].removesuffix(self.chat.terminator)
        return _Answers(transcript.text, given, learnt, rendered if "tool_calls" in last else last["content"])

    def _in_pieces(self, answers: _Answers, chat: ChatRenderer | None) -> tuple[list[int], list[int]]:
        """Ids and labels in which no token straddles an end of an answer, learnt or given.

        A turn therefore has the same tokens in training as in the prompt of a later one.
        """
        text, ends = answers.text, []
        for spans, learnt in ((answers.given, False), (answers.learnt, True)):
            ends += [piece for start, end in spans for piece in ((start, False), (end, learnt))]
        ids: list[int] = []
        labels: list[int] = []
        position = settled_ids = settled_text = 0
        for end, learnt in [*ends, (len(text), False)]:
            if end <= position:
                continue
            tail = self._extended(ids[settled_ids:], text[settled_text:end], position - settled_text)
            added, position = tail[len(ids) - settled_ids :], end
            ids += added
            labels += added if learnt else [IGNORE] * len(added)
            # Nothing reaches back past an added token, so a long conversation is tokenised once, not once a turn.
            if chat and ids[-1:] == [chat.terminator_id] and text.endswith(chat.terminator, 0, end):
                settled_ids, settled_text = len(ids) - 1, end - len(chat.terminator)
        return ids, labels

    def _extended(self, ids: list[int], text: str, position: int) -> list[int]:
        """The ids of `text`, starting with `ids`, which are those of `text[:position]`."""
        whole = self._encode(text)
        if whole[: len(ids)] == ids:
            return whole
        # A token would straddle the boundary. Generation starts from `ids`, so training has to as well.
        rest = text[position:]
        alone, newline, anchored = self._encode(rest), self._encode("\n"), self._encode("\n" + rest)
        # SentencePiece puts a space before a text of its own; after a newline it does not.
        if self.tokenizer.decode(ids + alone) != self.tokenizer.decode(whole) and anchored[: len(newline)] == newline:
            return ids + anchored[len(newline) :]
        return ids + alone

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    @staticmethod
    def _closed(ids: list[int], ending: Sequence[int]) -> list[int]:
        return ids if ids[len(ids) - len(ending) :] == ending else [*ids, *ending]


def stop_token_ids(tokenizer: Any) -> list[int]:
    """The tokens that end an answer here: EOS, and the terminator of the chat template if there is one."""
    ids = [tokenizer.eos_token_id]
    if tokenizer.chat_template is not None:
        with suppress(DataError):  # Rows of plain text need no working template.
            ids.append(ChatRenderer(tokenizer).terminator_id)
    return [id_ for id_ in ids if id_ is not None]
