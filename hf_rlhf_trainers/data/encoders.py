"""One dataset row in, one row of token ids out, with an account of what was cut."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from .account import Encoded
from .errors import DataError, short
from .layouts import overlooked_note, read_record
from .rankings import Ranking, is_tokenized
from .records import Record
from .tokenizing import RecordTokenizer
from .truncation import keep_end
from .values import Row, read_text


@dataclass(frozen=True)
class Limits:
    """What a row must fit. None is no limit.

    Attributes:
        max_length: Longer rows are cut.
        positions: Rows that are still longer than this are an error.
        embeddings: Token ids from this one up are an error.
    """

    max_length: int | None = None
    positions: int | None = None
    embeddings: int | None = None

    def check(self, ids: list[int]) -> list[int]:
        """Return `ids` if the model can run them."""
        if not ids:
            raise DataError("it has no tokens")
        if self.positions is not None and len(ids) > self.positions:
            raise DataError(f"it has {len(ids)} tokens and the model has {self.positions} positions; lower max_length")
        if self.embeddings is not None and not 0 <= min(ids) <= max(ids) < self.embeddings:
            raise DataError(
                f"it holds token id {min(ids) if min(ids) < 0 else max(ids)}, but the model has only "
                f"{self.embeddings} embeddings; use the model's own tokenizer, or call "
                "model.resize_token_embeddings(len(tokenizer)) after adding tokens"
            )
        return ids


class RowEncoder(ABC):
    """Turns raw or tokenised rows into what a collator takes. `tokenizer` may be None if no row is raw."""

    def __init__(self, tokenizer: Any, limits: Limits) -> None:
        self.tokenizer, self.limits = tokenizer, limits
        openers = (getattr(tokenizer, name, None) for name in ("bos_token_id", "cls_token_id"))
        self._opening_ids = {token for token in openers if token is not None}

    @cached_property
    def records(self) -> RecordTokenizer:
        """The tokenizer step for raw rows."""
        if self.tokenizer is None:
            raise DataError("it is text, so the trainer needs a tokenizer; pass it as processing_class")
        return RecordTokenizer(self.tokenizer)

    @staticmethod
    @abstractmethod
    def is_tokenized(row: Any) -> bool:
        """Whether `row` already holds token ids."""

    @abstractmethod
    def __call__(self, row: Row) -> Encoded:
        """Encode one row, or raise a `DataError`."""

    @abstractmethod
    def read(self, row: Row) -> Record:
        """A raw row's record, in the layout that suits this encoder if it fits several."""

    @abstractmethod
    def features(self, datasets: Any) -> dict[str, Any]:
        """The type of every column that an encoded row may have, given the `datasets` module."""


class RankingEncoder(RowEncoder):
    """Encodes pairs, ranked responses and rows to score.

    Each sequence is cut from its start without regard to its partners, so a text has the same tokens in a pair as
    it has alone.
    """

    is_tokenized = staticmethod(is_tokenized)

    def __call__(self, row: Row) -> Encoded:
        record = None if is_tokenized(row) else self.read(row)
        whole, note = (Ranking.from_row(row), "") if record is None else self._tokenize(record, row)
        kept = [keep_end(ids, self.limits.max_length, self._opening_ids) for ids in whole.sequences]
        lengths, fault = tuple(map(len, whole.sequences)), self._cutting_fault(whole, whole.sequences, kept)
        cut_tokens, is_chat = sum(lengths) - sum(map(len, kept)), record is not None and record.is_conversation
        return Encoded(self._row(row, whole, kept), lengths, cut_tokens, fault, note, is_chat=is_chat)

    def read(self, row: Row) -> Record:
        """A raw row's record, as a ranking if it holds one."""
        return read_record(row, ranking=True)

    def features(self, datasets: Any) -> dict[str, Any]:
        """The columns of pairs, of rankings and of single rows."""
        ids = datasets.List(datasets.Value("int32"))
        ranked = {"responses_ids": datasets.List(ids), "scores": ids, "margin": datasets.Value("float64")}
        return {"chosen_ids": ids, "rejected_ids": ids, "input_ids": ids, **ranked}

    def _row(self, row: Row, whole: Ranking, kept: list[list[int]]) -> dict[str, Any]:
        is_list = len(kept) > 2 or any(row.get(column) is not None for column in ("responses", "responses_ids"))
        encoded = replace(whole, sequences=[self.limits.check(ids) for ids in kept]).to_row(is_list)
        return encoded | ({"margin": whole.margin} if "margin" in row else {})

    @staticmethod
    def _cutting_fault(whole: Ranking, before: Sequence[Any], after: Sequence[Any]) -> str:
        if any(after[a] == after[b] and before[a] != before[b] for a, b in whole.comparisons()):
            return "max_length cuts off all that its responses differ in"
        return ""

    def _tokenize(self, record: Record, row: Row) -> tuple[Ranking, str]:
        if not record.responses:
            raise DataError(f"it has a prompt but no response to score{other_columns_hint(record)}")
        if len(record.responses) == 1 and "chosen" in row:
            raise DataError("`chosen` holds None; keep pairs and single texts in separate datasets")
        sequences, note = self.records.sequences(record)
        return Ranking.from_scores(sequences, record.scores, record.margin), overlooked_note(record) or note


class TrainingRankingEncoder(RankingEncoder):
    """A `RankingEncoder` for rows that must hold a preference."""

    def __call__(self, row: Row) -> Encoded:
        encoded = super().__call__(row)
        if "input_ids" in encoded.row:
            raise DataError("it has one response; training needs `chosen` + `rejected`, or `responses`")
        if len(set(encoded.row.get("scores", [0, 1]))) < 2:
            return encoded._replace(fault="no response is better than another")
        return encoded


class ScoringEncoder(RankingEncoder):
    """A `RankingEncoder` that also takes the rows of a predictions file, each as its `prompt` and `predict`."""

    def __call__(self, row: Row) -> Encoded:
        if not is_prediction(row):
            return super().__call__(row)
        prompt, reply = row.get("prompt"), read_text(row["predict"], "predict")
        ids = self.records.replied(prompt, reply) if isinstance(prompt, str) else None
        return super().__call__({"prompt": prompt, "completion": reply} if ids is None else {"input_ids": ids})


def is_prediction(row: Any) -> bool:
    """Whether `row` is a line of a predictions file."""
    return isinstance(row, Mapping) and "predict" in row


def other_columns_hint(record: Record) -> str:
    """For a record that lacks its response, the end of a message that points to where it may be."""
    return f". If one of {short(list(record.other_columns))} holds it, set `columns`" if record.other_columns else ""
