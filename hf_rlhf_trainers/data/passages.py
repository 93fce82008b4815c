"""A text with the places of its answers, and its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from ..kernels.cross_entropy import IGNORE_INDEX
from .chat.escaping import ESCAPE

_CONTEXT_SIZE = 48


class Piece(NamedTuple):
    """A stretch of text whose ends no token may straddle, and the word before it, which can change its first token."""

    context: str
    text: str
    is_learnt: bool


@dataclass
class Passage:
    """A text that becomes one sequence, with the start and end of each answer that is only `given` or is `learnt`."""

    text: str
    given: list[tuple[int, int]] = field(default_factory=list)
    learnt: list[tuple[int, int]] = field(default_factory=list)
    tokens: tuple[list[int], list[int]] | None = None

    def pieces(self) -> list[Piece]:
        """The text, cut at both ends of every answer. A turn so has the same tokens in the prompt of a later one."""
        spans = sorted([*((*span, False) for span in self.given), *((*span, True) for span in self.learnt)])
        ends = [each for start, end, is_learnt in spans for each in ((start, False), (end, is_learnt))]
        pieces, context, position = [], "", 0
        for end, is_learnt in [*ends, (len(self.text), False)]:
            for text in filter(None, self.text[position:end].split(ESCAPE)):
                pieces.append(Piece(context, text, is_learnt))
                context = _last_word(context + text[-_CONTEXT_SIZE:])
            position = end
        return pieces


class PassageTokenizer:
    """Tokenises passages, without BOS or EOS. It is quicker for many at a time, through `prefetch`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        # A subclass with its own `__call__` may do anything to a text.
        is_stock = type(tokenizer).__call__ is PreTrainedTokenizerBase.__call__
        self._backend = getattr(tokenizer, "backend_tokenizer", None) if is_stock else None

    def __call__(self, passage: Passage) -> tuple[list[int], list[int]]:
        """The ids, and as labels the same with -100 outside the learnt answers."""
        if passage.tokens is None:
            self.prefetch([passage])
        assert passage.tokens is not None
        return passage.tokens

    def prefetch(self, passages: Sequence[Passage]) -> None:
        """Give `passages` their `tokens`, from one call of the tokenizer, which uses all cores."""
        pieces = [passage.pieces() for passage in passages]
        texts = (text for each in pieces for piece in each for text in (piece.context, piece.context + piece.text))
        known = self._encode_all(list(dict.fromkeys(texts)))
        for passage, each in zip(passages, pieces, strict=True):
            ids: list[int] = []
            labels: list[int] = []
            for context, text, is_learnt in each:
                before, joined = known[context], known[context + text]
                ids += (added := joined[len(before) :] if joined[: len(before)] == before else self._apart(text))
                labels += added if is_learnt else [IGNORE_INDEX] * len(added)
            passage.tokens = ids, labels

    def encode(self, text: str) -> list[int]:
        """The ids of a text on its own."""
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _encode_all(self, texts: list[str]) -> dict[str, list[int]]:
        if self._backend is None:
            return {text: self.encode(text) for text in texts}
        self.encode("a")  # An earlier call of the tokenizer may have left its truncation or padding in the backend.
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return {text: encoding.ids for text, encoding in zip(texts, encodings, strict=True)}

    def _apart(self, text: str) -> list[int]:
        """Where a token would straddle its start. Generation starts from the tokens before, so training must too."""
        if self._adds_space:
            newline, anchored = self.encode("\n"), self.encode("\n" + text)
            if anchored[: len(newline)] == newline:
                return anchored[len(newline) :]
        return self.encode(text)

    @cached_property
    def _adds_space(self) -> bool:
        """SentencePiece puts a space before a text of its own; after a newline it does not."""
        return self._tokenizer.decode(self.encode("a") * 2) != self._tokenizer.decode(self.encode("aa"))


def _last_word(text: str) -> str:
    words = text.rstrip()
    return text[max(words.rfind(" "), words.rfind("\n"), words.rfind("<"), len(text) - _CONTEXT_SIZE, 0) :]
