"""Records as token ids. Training, scoring and generation all go through here, so they cannot disagree."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from ..kernels.cross_entropy import IGNORE_INDEX
from .chat.messages import message
from .chat.rendering import ChatRenderer, template_stop_ids
from .chat.transcripts import Span, Transcript
from .errors import DataError
from .records import Record

_PLACEHOLDER = "placeholder-for-a-question"


@dataclass(frozen=True)
class SFTExample:
    """One row to fine-tune on or to generate from.

    Attributes:
        input_ids: Prompt and answer for a decoder; the prompt alone for an encoder-decoder.
        labels: For a decoder, `input_ids` with -100 where nothing is learnt; for an encoder-decoder, the answer.
            A bare prompt has only -100.
        prompt_text: The text before the last answer.
        label_text: The last answer as the dataset has it.
        warning: The `Transcript`'s, for a conversation.
    """

    input_ids: list[int]
    labels: list[int]
    prompt_text: str
    label_text: str
    warning: str


class _Answers(NamedTuple):
    """A record's whole text, with where it holds answers that are only given and answers to learn."""

    text: str
    given: list[Span]
    learnt: list[Span]
    last_as_written: str = ""
    warning: str = ""


class RecordTokenizer:
    """Tokenises records with a model's tokenizer and, for conversations, its chat template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, encoder_decoder: bool = False) -> None:
        self.tokenizer, self.encoder_decoder = tokenizer, encoder_decoder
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

    def sequences(self, record: Record) -> tuple[list[list[int]], str]:
        """The ids of `prompt + response` for each response, wherever the prompt ends, and a `Transcript`'s warning."""
        texts, warning = record.wholes(), ""
        if record.is_conversation:
            transcripts = [Transcript(self.chat, whole, record.template_options) for whole in texts]
            texts, warning = [each.text for each in transcripts], max(each.warning for each in transcripts)
        return [self._whole(text, record.is_conversation) for text in texts], warning

    def replied(self, prompt: str, reply: str) -> list[int] | None:
        """What `sequences` gives for a conversation whose start is already written out as `prompt`.

        None unless `prompt` ends as this tokenizer's template asks for a reply.
        """
        if self.tokenizer.chat_template is None:
            return None
        question = [message("user", _PLACEHOLDER)]
        asking = self.chat.render(question, {}, generation_prompt=True).partition(_PLACEHOLDER)[2]
        if not asking.strip() or not prompt.endswith(asking):
            return None
        answering = self.chat.render([*question, message("assistant", reply)], {}).partition(_PLACEHOLDER)[2]
        return self._whole(prompt.removesuffix(asking) + answering, is_conversation=True)

    def example(self, record: Record) -> SFTExample:
        """The record's ids and labels, for this kind of model."""
        answers = self._answers(record)
        prompt = answers.text[: answers.learnt[-1][0]] if answers.learnt else answers.text
        ids, labels = self._for_seq2seq(prompt, answers) if self.encoder_decoder else self._for_decoder(record, answers)
        return SFTExample(ids, labels, prompt, answers.last_as_written, answers.warning)

    def _for_decoder(self, record: Record, answers: _Answers) -> tuple[list[int], list[int]]:
        """One sequence, labelled on the completion or on the assistant's turns, terminators included."""
        ids, labels = self._in_pieces(answers, self.chat if record.is_conversation else None)
        if answers.learnt and not record.is_conversation:
            answered = len(ids) - labels.count(IGNORE_INDEX)
            ids = self._closed(ids, self._ending) if answered else ids + self._ending
            labels += ids[len(labels) :]
        if not record.is_conversation or self.chat.is_plain:
            ids = self._opened(ids)
            labels = [IGNORE_INDEX] * (len(ids) - len(labels)) + labels
        return ids, labels

    def _for_seq2seq(self, prompt: str, answers: _Answers) -> tuple[list[int], list[int]]:
        """The prompt as the encoder's input, and the last answer as the labels."""
        if not prompt:
            raise DataError("an encoder-decoder needs a prompt to encode; use `prompt` + `completion` or `messages`")
        input_ids = self._closed(self._opened(self._encode(prompt)), self.closing)
        labels = self._closed(self._opened(self._encode(answers.last_as_written)), self._ending)
        return input_ids, labels if answers.learnt else [IGNORE_INDEX]

    def _whole(self, text: str, is_conversation: bool) -> list[int]:
        ids = self._encode(text)
        return ids if is_conversation and not self.chat.is_plain else self._closed(self._opened(ids), self._ending)

    def _answers(self, record: Record) -> _Answers:
        if len(record.responses) > 1:
            hint = ". For the better one, set `columns` to completion=chosen" * ("chosen" in record.format)
            raise DataError(f"it has {len(record.responses)} responses; fine-tuning takes one" + hint)
        whole = record.wholes()[0]
        response = whole[len(record.prompt) :]
        if not record.is_conversation:
            return _Answers(whole, [], [(len(record.prompt), len(whole))] if record.responses else [], response)

        replies = sum(entry["role"] == "assistant" for entry in response)
        transcript = Transcript(self.chat, whole, record.template_options, awaits_reply=not replies)
        turns = [turn for turn, entry in enumerate(transcript.messages) if entry["role"] == "assistant"]
        spans = {turn: transcript.assistant_span(turn) for turn in turns}
        # OpenAI's files mark a turn that is not to be learnt with a `weight` of 0.
        to_learn = [turn for turn in turns[len(turns) - replies :] if transcript.messages[turn].get("weight") != 0]
        learnt = [spans.pop(turn) for turn in to_learn]
        written = ""
        if learnt:
            last, rendered = transcript.messages[to_learn[-1]], transcript.text[slice(*learnt[-1])]
            written = rendered.removesuffix(self.chat.terminator) if "tool_calls" in last else last["content"]
        return _Answers(transcript.text, list(spans.values()), learnt, written, transcript.warning)

    def _in_pieces(self, answers: _Answers, chat: ChatRenderer | None) -> tuple[list[int], list[int]]:
        """Ids and labels in which no token straddles an end of an answer, learnt or given.

        A turn therefore has the same tokens in training as in the prompt of a later one.
        """
        text, learnt_spans = answers.text, set(answers.learnt)
        spans = sorted([*answers.given, *answers.learnt])
        ends = [piece for span in spans for piece in ((span[0], False), (span[1], span in learnt_spans))]
        anchors = {chat.added_tokens.get(token): token for token in chat.terminators} if chat else {}
        ids: list[int] = []
        labels: list[int] = []
        position = settled_ids = settled_text = 0
        for end, learnt in [*ends, (len(text), False)]:
            if end <= position:
                continue
            tail = self._extended(ids[settled_ids:], text[settled_text:end], position - settled_text)
            added, position = tail[len(ids) - settled_ids :], end
            ids += added
            labels += added if learnt else [IGNORE_INDEX] * len(added)
            # Nothing reaches back past an added token, so a long conversation is tokenised once, not once a turn.
            if ids and ids[-1] in anchors and text.endswith(anchors[ids[-1]], 0, end):
                settled_ids, settled_text = len(ids) - 1, end - len(anchors[ids[-1]])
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


def stop_token_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens that end an answer here: EOS, and the terminators of the chat template if there is one."""
    return [id_ for id_ in (tokenizer.eos_token_id, *template_stop_ids(tokenizer)) if id_ is not None]
