"""Records as token ids. Training, scoring and generation all go through here, so they cannot disagree."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from ..kernels.cross_entropy import IGNORE_INDEX
from .chat.escaping import unescaped
from .chat.messages import Message, message
from .chat.rendering import ChatRenderer, template_stop_ids
from .chat.transcripts import KnownShapes, Transcript
from .errors import DataError
from .passages import Passage, PassageTokenizer
from .ranking import Ranking
from .records import Record

_PLACEHOLDER = "placeholder-for-a-question"


class Written(NamedTuple):
    """A prompt and one response as text, which is not tokenised yet.

    Attributes:
        passages: A conversation's branches, or one text. For an encoder-decoder, its input and then its output.
        is_conversation: Whether it went through the chat template.
        warnings: The `Transcript`'s.
        label_text: The last answer as the dataset has it.
        turn: How many of the assistant's messages come before that answer, or before the one that is awaited.
    """

    passages: list[Passage]
    is_conversation: bool = False
    warnings: Sequence[str] = ()
    label_text: str = ""
    turn: int = 0


class Branch(NamedTuple):
    """One sequence to fine-tune on or to generate from.

    Attributes:
        input_ids: Prompt and answer for a decoder; the prompt alone for an encoder-decoder.
        labels: For a decoder, `input_ids` with -100 where nothing is learnt; for an encoder-decoder, the answer.
            A bare prompt has only -100.
    """

    input_ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class Draft:
    """A raw row, read and written out. Its tokens come later, so that many rows can be tokenised at once."""

    record: Record
    texts: list[Written]

    def ranking(self, sequences: list[list[int]]) -> Ranking:
        """`sequences`, one for each response, with the record's ranks."""
        return Ranking.from_scores(sequences, self.record.scores, self.record.margin)


class RecordTokenizer:
    """Writes out and tokenises records with a model's tokenizer and, for conversations, its chat template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, encoder_decoder: bool = False) -> None:
        self.tokenizer, self.encoder_decoder = tokenizer, encoder_decoder
        self._tokenize, self._known_shapes = PassageTokenizer(tokenizer), KnownShapes()
        bare, framed = self._tokenize.encode("a"), tokenizer("a")["input_ids"]
        start = next(start for start in range(len(framed) + 1) if framed[start : start + len(bare)] == bare)
        self.opening: list[int] = framed[:start]  # BOS or CLS, where the tokenizer adds one.
        self.closing: list[int] = framed[start + len(bare) :]
        eos_id = tokenizer.eos_token_id
        self._ending = self.closing or ([] if eos_id is None else [eos_id])

    @cached_property
    def chat(self) -> ChatRenderer:
        """Built on first use, because it gives a template to a tokenizer that has none."""
        return ChatRenderer(self.tokenizer)

    def write_wholes(self, record: Record) -> list[Written]:
        """`prompt + response` for each response, wherever the prompt ends. It is for `sequence`."""
        if not record.is_conversation:
            return [Written([Passage(text)]) for text in record.wholes()]
        transcripts = [self._transcript(record, whole, awaits_reply=False) for whole in record.wholes()]
        return [Written([transcript.whole()], True, transcript.warnings) for transcript in transcripts]

    def write_answers(self, record: Record, only_last: bool = False) -> Written:
        """A record of at most one response, with the answers to learn, or `only_last` of them. It is for `branches`."""
        whole = _only_whole(record)
        if record.is_conversation:
            return self._for_model(self._write_turns(record, whole, only_last or self.encoder_decoder)[0])
        learnt = [(len(record.prompt), len(whole))] if record.responses else []
        return self._for_model(Written([Passage(whole, [], learnt)], label_text=whole[len(record.prompt) :]))

    def write_each_answer(self, record: Record) -> list[Written]:
        """For each answer to learn in a conversation, a text that ends with it, and in which it alone is learnt."""
        written, labels = self._write_turns(record, _only_whole(record), only_last=False)
        passages = (
            Passage(each.text[:end], [span for span in each.given + each.learnt if span[1] <= start], [(start, end)])
            for each in written.passages
            for start, end in each.learnt
        )
        return [
            self._for_model(written._replace(passages=[passage], label_text=label, turn=turn))
            for passage, (turn, label) in zip(passages, labels.items(), strict=True)
        ]

    def prefetch(self, drafts: Sequence[Draft]) -> None:
        """Tokenise at once all that `sequence` and `branches` will need for these rows."""
        self._tokenize.prefetch([passage for draft in drafts for text in draft.texts for passage in text.passages])

    def sequence(self, written: Written) -> list[int]:
        """The ids that a reward model reads."""
        ids, _ = self._tokenize(written.passages[0])
        is_framed = written.is_conversation and not self.chat.is_plain
        return ids if is_framed else self._closed(self._opened(ids), self._ending)

    def branches(self, written: Written) -> list[Branch]:
        """The ids and labels for this kind of model. The last branch has the last answer."""
        if not self.encoder_decoder:
            return [self._for_decoder(passage, written.is_conversation) for passage in written.passages]
        prompt, *output = (self._opened(self._tokenize(passage)[0]) for passage in written.passages)
        labels = self._closed(output[0], self._ending) if output else [IGNORE_INDEX]
        return [Branch(self._closed(prompt, self.closing), labels)]

    def prompt_text(self, written: Written) -> str:
        """The text before the last answer."""
        return unescaped(_prompt_of(written.passages[0 if self.encoder_decoder else -1]))

    def replied(self, prompt: str, reply: str) -> list[int] | None:
        """What `sequence` gives for a conversation whose start is already written out as `prompt`.

        None unless `prompt` ends as this tokenizer's template asks for a reply.
        """
        if self.tokenizer.chat_template is None:
            return None
        question = [message("user", _PLACEHOLDER)]
        asking = self.chat.render(question, {}, generation_prompt=True).partition(_PLACEHOLDER)[2]
        if not asking.strip() or not prompt.endswith(asking):
            return None
        answer = message("assistant", self.chat.escape(reply))
        answering = self.chat.render([*question, answer], {}).partition(_PLACEHOLDER)[2]
        return self.sequence(Written([Passage(prompt.removesuffix(asking) + answering)], is_conversation=True))

    def _transcript(self, record: Record, messages: list[Message], awaits_reply: bool) -> Transcript:
        return Transcript(self.chat, self._known_shapes, messages, record.template_options, awaits_reply)

    def _write_turns(self, record: Record, whole: list[Message], only_last: bool) -> tuple[Written, dict[int, str]]:
        """A conversation, and the `label_text` of each answer that is learnt, by its `turn`."""
        response = whole[len(record.prompt) :]
        replies = sum(entry["role"] == "assistant" for entry in response)
        transcript = self._transcript(record, whole, awaits_reply=not replies)
        turns = [turn for turn, entry in enumerate(transcript.messages) if entry["role"] == "assistant"]
        learnt = [turn for turn in turns[len(turns) - replies :] if transcript.messages[turn].get("weight") != 0]
        learnt = learnt[-1:] if only_last else learnt
        passages, labels = transcript.branches(set(learnt)), {}
        answers = (passage.text[start:end] for passage in passages for start, end in passage.learnt)
        for turn, rendered in zip(learnt, answers, strict=True):
            entry = transcript.messages[turn]
            label = rendered.removesuffix(self.chat.terminator) if "tool_calls" in entry else entry["content"]
            labels[turns.index(turn)] = label
        if any(entry.get("weight", 0) not in (0, entry["role"] == "assistant") for entry in response):
            transcript.warnings.append(
                "have a turn whose `weight` is ignored: only 0 on an assistant turn has an effect, which is to leave "
                "it out of the loss"
            )
        last = max(labels, default=len(turns))
        return Written(passages, True, transcript.warnings, labels.get(last, ""), last), labels

    def _for_model(self, written: Written) -> Written:
        """For an encoder-decoder, the last answer apart from its prompt."""
        if not self.encoder_decoder:
            return written
        if not (prompt := _prompt_of(written.passages[-1])):
            raise DataError(
                "an encoder-decoder model needs a prompt as its encoder's input; use `prompt` + `completion` or "
                "`messages`"
            )
        output = [Passage(written.label_text)] if written.passages[-1].learnt else []
        return written._replace(passages=[Passage(prompt), *output])

    def _for_decoder(self, passage: Passage, is_conversation: bool) -> Branch:
        """One sequence, labelled on the completion or on the assistant's turns, terminators included."""
        ids, labels = self._tokenize(passage)
        if passage.learnt and not is_conversation:
            answered = len(ids) - labels.count(IGNORE_INDEX)
            ids = self._closed(ids, self._ending) if answered else ids + self._ending
            labels = labels + ids[len(labels) :]
        if not is_conversation or self.chat.is_plain:
            ids = self._opened(ids)
            labels = [IGNORE_INDEX] * (len(ids) - len(labels)) + labels
        return Branch(ids, labels)

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    @staticmethod
    def _closed(ids: list[int], ending: Sequence[int]) -> list[int]:
        return ids if ids[len(ids) - len(ending) :] == ending else [*ids, *ending]


def stop_token_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens that end an answer here: EOS, and the terminators of the chat template if there is one."""
    return [id_ for id_ in (tokenizer.eos_token_id, *template_stop_ids(tokenizer)) if id_ is not None]


def _only_whole(record: Record) -> Any:
    if len(record.responses) > 1:
        hint = ". To train on the better one, set `columns` to completion=chosen" * ("chosen" in record.format)
        raise DataError(f"it has {len(record.responses)} responses; fine-tuning takes one" + hint)
    return record.wholes()[0]


def _prompt_of(passage: Passage) -> str:
    return passage.text[: passage.learnt[-1][0]] if passage.learnt else passage.text
