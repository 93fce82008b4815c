"""Generated tokens as an answer and its reasoning."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from .rendering import working_renderer
from .templates import template_tokens


class Reply(NamedTuple):
    """What a model wrote. `reasoning` is apart only where the template marks it with special tokens."""

    answer: str
    reasoning: str = ""


class ReplyReader:
    """Decodes what a model generated, up to its terminator.

    Special tokens are left out, but for those with which the template structures an answer: without them, texts would
    run together.

    Attributes:
        stop_text: The template's terminator, if that is ordinary text and no token.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, self._size, chat = tokenizer, len(tokenizer), working_renderer(tokenizer)
        special = {id_: str(token) for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.stop_text = self._opener = self._closer = self._opening = self._closing = ""
        shown: set[str] = set()
        if chat is not None:
            self.stop_text = "" if chat.terminator in chat.added_tokens else chat.terminator.strip()
            if any(token in chat.reasoning_tags[1] for token in special.values()):
                self._opener, self._closer = chat.reasoning_tags
            frame = (each if any(token in each for token in special.values()) else "" for each in chat.answer_frame)
            self._opening, self._closing = frame
            structure = self._opener + self._closer + self._opening
            shown = template_tokens(tokenizer).keys() - {*chat.turn_markers, tokenizer.pad_token}
            shown |= {token for token in special.values() if token in structure}
        self._hidden = {id_ for id_ in (*special, *tokenizer.all_special_ids) if special.get(id_) not in shown}

    def text(self, ids: Sequence[int]) -> str:
        """All of `ids` as text."""
        return self._decode([token for token in ids if token not in self._hidden])

    def continuation(self, before: Sequence[int], ids: Sequence[int]) -> str:
        """The text of `ids` after the tokens `before`. On their own, SentencePiece would drop the joining space."""
        start, joined = self.text(before[-4:]), self.text([*before[-4:], *ids])
        return joined.removeprefix(start) if joined.startswith(start) else self.text(ids)

    def _decode(self, ids: Sequence[int]) -> str:
        known = [token for token in ids if token < self._size]  # Embeddings may be spare.
        return str(self._tokenizer.decode(known, clean_up_tokenization_spaces=False))

    def length_to_stop(self, ids: Sequence[int], strings: Sequence[str] = ()) -> int | None:
        """How many of `ids` it takes to write `stop_text` or one of `strings`, or None if they write none."""
        strings = [each for each in (self.stop_text, *strings) if each]

        def has_stopped(length: int) -> bool:
            text = self._decode(ids[:length])  # With special tokens, since one may be a part of a string.
            return any(each in text for each in strings)

        return bisect_left(range(len(ids)), True, key=has_stopped) if strings and has_stopped(len(ids)) else None

    def reply(self, text: str, prompt_ids: Sequence[int]) -> Reply:
        """The `text` of a turn in a conversation, taken apart. The prompt may have opened the reasoning."""
        start = (text := text.removesuffix(self._closing)).lstrip()
        if self._closer and self._closer in text:
            reasoning, _, answer = start.partition(self._closer)
            return Reply(answer.lstrip(), reasoning.removeprefix(self._opener).strip())
        if self._opener and (start.startswith(self._opener) or self._opens_reasoning(prompt_ids)):
            return Reply("", start.removeprefix(self._opener).strip())
        return Reply(start.removeprefix(self._opening) if self._opening and start.startswith(self._opening) else text)

    def _opens_reasoning(self, prompt_ids: Sequence[int]) -> bool:
        return self.text(prompt_ids[-len(self._opener) - 4 :]).rstrip().endswith(self._opener)
