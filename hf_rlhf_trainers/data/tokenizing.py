"""Records as token ids. Training, scoring and generation all go through here, so they cannot disagree."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..losses.cross_entropy import IGNORE
from .chat import ChatRenderer, Span
from .records import DataError, Record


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
            wholes = [self.chat.render(whole, record.template_options) for whole in wholes]
            if not self.chat.is_plain:
                return [self._encode(text) for text in wholes]
        return [self._closed(self._opened(self._encode(text)), self._ending) for text in wholes]

    def for_decoder(self, record: Record) -> Demonstration:
        """One sequence, labelled on the completion or on the assistant's turns, terminators included."""
        text, spans, label_text = self._answers(record)
        ids: list[int] = []
        labels: list[int] = []
        position = 0
        for start, end in spans or [(len(text), len(text))]:
            ids = self._extended(ids, text[:start], position)
            labels += [IGNORE] * (len(ids) - len(labels))
            ids = self._extended(ids, text[:end], start)
            labels += ids[len(labels) :]
            position = end
        ids = self._extended(ids, text, position)

        if spans and not record.is_conversation:
            answered = len(ids) - labels.count(IGNORE)
            ids = self._closed(ids, self._ending) if answered else ids + self._ending
            labels += ids[len(labels) :]
        labels += [IGNORE] * (len(ids) - len(labels))
        if not record.is_conversation or self.chat.is_plain:
            ids = self._opened(ids)
            labels = [IGNORE] * (len(ids) - len(labels)) + labels
        return Demonstration(ids, labels, text[: spans[-1][0]] if spans else text, label_text)

    def for_encoder_decoder(self, record: Record) -> Demonstration:
        """The prompt as the encoder's input, and the last answer as the labels."""
        text, spans, label_text = self._answers(record)
        prompt_text = text[: spans[-1][0]] if spans else text
        if not prompt_text:
            raise DataError("an encoder-decoder needs a prompt to encode; use `prompt` + `completion` or `messages`")
        input_ids = self._closed(self._opened(self._encode(prompt_text)), self.closing)
        labels = self._closed(self._opened(self._encode(label_text)), self._ending) if spans else [IGNORE]
        return Demonstration(input_ids, labels, prompt_text, label_text)

    def _answers(self, record: Record) -> tuple[str, list[Span], str]:
        """The record's whole text, the spans in it to learn from, and the last answer as it was written."""
        options = record.template_options
        if len(record.responses) > 1:
            raise DataError(f"it has {len(record.responses)} responses; fine-tuning takes one")
        if not record.responses:
            return self.chat.render(record.prompt, options, True) if record.is_conversation else record.prompt, [], ""
        whole = record.prompt + record.responses[0]
        if not record.is_conversation:
            return whole, [(len(record.prompt), len(whole))], record.responses[0]

        turns = [turn for turn in range(len(record.prompt), len(whole)) if whole[turn]["role"] == "assistant"]
        if not turns:
            return self.chat.render(whole, options, generation_prompt=True), [], ""
        text = self.chat.render(whole, options)
        spans = [self.chat.assistant_span(whole, turn, text, options) for turn in turns]
        answer = whole[turns[-1]]
        if "tool_calls" in answer or not isinstance(answer["content"], str):
            return text, spans, text[slice(*spans[-1])].removesuffix(self.chat.terminator)
        return text, spans, answer["content"]

    def _extended(self, ids: list[int], text: str, position: int) -> list[int]:
        """The ids of `text`, starting with `ids`, which are those of `text[:position]`."""
        if position == len(text):
            return ids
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
