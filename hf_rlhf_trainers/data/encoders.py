"""One dataset row in, one row of token ids out, with an account of what was cut."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple, TypedDict

from ..losses.cross_entropy import IGNORE
from .rankings import Ranking, is_tokenized
from .records import DataError, Row, read_record, read_token_ids
from .tokenizing import RecordTokenizer
from .truncation import keep_answer, keep_end, keep_start, split_at_answer

SOURCE_COLUMN = "_hf_rlhf_source"
"""The column in which an evaluation row keeps its `Source`."""


class Source(TypedDict):
    """What generation starts from and is compared with, which cutting a row for the loss must not change.

    The texts are as the dataset has them, which decoding may not give back. They are None for tokenised rows.
    """

    prompt_ids: list[int]
    answer_ids: list[int]
    prompt: str | None
    label: str | None


class Encoded(NamedTuple):
    """A tokenised row, the number of tokens cut from it, and why nothing can be learnt from it, if that is so."""

    row: dict[str, Any]
    cut_tokens: int = 0
    fault: str = ""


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


class RankingEncoder(RowEncoder):
    """Encodes pairs, ranked responses and rows to score.

    Each sequence is cut from its start without regard to its partners, so a text has the same tokens in a pair as
    it has alone.
    """

    is_tokenized = staticmethod(is_tokenized)

    def __call__(self, row: Row) -> Encoded:
        whole = Ranking.from_row(row) if is_tokenized(row) else self._tokenize(row)
        kept = [self.limits.check(keep_end(ids, self.limits.max_length, self._opening_ids)) for ids in whole.sequences]
        encoded = replace(whole, sequences=kept).to_row(as_list="responses" in row or "responses_ids" in row)
        if "margin" in row:
            encoded["margin"] = whole.margin

        fault = ""
        if any(kept[a] == kept[b] and whole.sequences[a] != whole.sequences[b] for a, b in whole.comparisons()):
            fault = "max_length cuts off all that its responses differ in"
        return Encoded(encoded, sum(map(len, whole.sequences)) - sum(map(len, kept)), fault)

    def _tokenize(self, row: Row) -> Ranking:
        record = read_record(row)
        if not record.responses:
            raise DataError("it has a prompt but no response to score")
        if len(record.responses) == 1 and "chosen" in row:
            raise DataError("`chosen` holds None; keep pairs and single texts in separate datasets")
        return Ranking.from_scores(self.records.sequences(record), record.scores, record.margin)


class TrainingRankingEncoder(RankingEncoder):
    """A `RankingEncoder` for rows that must hold a preference."""

    def __call__(self, row: Row) -> Encoded:
        encoded = super().__call__(row)
        if "input_ids" in encoded.row:
            raise DataError("it has one response; reward training needs `chosen` + `rejected`, or `responses`")
        if len(set(encoded.row.get("scores", [0, 1]))) < 2:
            return encoded._replace(fault="no response is better than another")
        return encoded


class DemonstrationEncoder(RowEncoder):
    """Encodes rows to fine-tune on or to generate from.

    Args:
        tokenizer: The model's tokenizer.
        limits: What a row must fit.
        encoder_decoder: Whether the prompt and the answer go to different halves of the model.
        training: If False, rows keep their text and may be bare prompts.
        cut_tokenized: If False, rows that are already tokenised pass unchanged, as they do in a stock `Trainer`.
    """

    def __init__(
        self, tokenizer: Any, limits: Limits, encoder_decoder: bool, training: bool, cut_tokenized: bool
    ) -> None:
        super().__init__(tokenizer, limits)
        self.encoder_decoder, self.training, self.cut_tokenized = encoder_decoder, training, cut_tokenized

    @staticmethod
    def is_tokenized(row: Any) -> bool:
        """Whether `row` has `input_ids`."""
        return isinstance(row, Mapping) and "input_ids" in row

    def __call__(self, row: Row) -> Encoded:
        if self.is_tokenized(row):
            return self._shorten(row) if self.cut_tokenized else Encoded(dict(row))
        record = read_record(row, ranking=False)
        tokenize = self.records.for_encoder_decoder if self.encoder_decoder else self.records.for_decoder
        if self.training:
            example = tokenize(record)
            if set(example.labels) <= {IGNORE}:
                raise DataError("it has no completion or assistant turn to learn from")
            return self._fit(example.input_ids, example.labels)

        question = record.awaiting_reply()
        asked = tokenize(question)
        # A decoder is still scored on the earlier answers of a conversation that awaits a reply.
        example = asked if question is record or self.encoder_decoder else tokenize(record)
        encoded = self._fit(example.input_ids, example.labels)
        encoded.row[SOURCE_COLUMN] = self._source(asked.input_ids, asked.labels, asked.prompt_text, asked.label_text)
        return encoded

    def _source(self, ids: list[int], labels: list[int], prompt: str | None = None, label: str | None = None) -> Source:
        if self.encoder_decoder or len(ids) != len(labels):
            prompt_ids, answer_ids = ids, [token for token in labels if token != IGNORE]
        else:
            prompt_ids, answer_ids = split_at_answer(ids, labels)
        limit = self.limits.max_length
        if limit is not None and len(prompt_ids) >= limit:
            # Room to answer in, and the same room whatever the label's length.
            prompt_ids = keep_end(prompt_ids, limit - max(limit // 4, 1), self._opening_ids)
        return Source(prompt_ids=prompt_ids, answer_ids=answer_ids, prompt=prompt, label=label)

    def _shorten(self, row: Row) -> Encoded:
        columns = [column for column in ("input_ids", "labels", "attention_mask") if column in row]
        values = {column: read_token_ids(row[column], column) for column in columns}
        ids, labels = values["input_ids"], values.get("labels", values["input_ids"])
        aligned = len(labels) == len(ids) and not self.encoder_decoder
        if mask := values.get("attention_mask"):
            ids, labels = list(compress(ids, mask)), list(compress(labels, mask)) if aligned else labels
        kept = {**row, **values}
        if not self.training:
            kept[SOURCE_COLUMN] = self._source(ids, labels if "labels" in values else [IGNORE] * len(ids))
        if self.limits.max_length is None or max(map(len, values.values())) <= self.limits.max_length:
            return Encoded(kept)

        lists = [name for name, value in row.items() if isinstance(value, Sized) and not isinstance(value, str)]
        if per_token := [name for name in lists if name not in values and len(row[name]) == len(row["input_ids"])]:
            raise DataError(f"it is longer than max_length, which cannot cut `{per_token[0]}`; shorten the row")
        if not aligned and not self.encoder_decoder:
            raise DataError("it is longer than max_length, and its input_ids and labels differ in length")
        encoded = self._fit(ids, labels)
        fitted = {**encoded.row, "attention_mask": [1] * len(encoded.row["input_ids"])}
        return encoded._replace(row={**kept, **{column: fitted[column] for column in values}})

    def _fit(self, ids: list[int], labels: list[int]) -> Encoded:
        max_length = self.limits.max_length
        if self.encoder_decoder:
            kept = keep_start(ids, max_length, {getattr(self.tokenizer, "eos_token_id", IGNORE)})
            kept_labels = predicted = keep_start(labels, max_length)
            cut = len(ids) - len(kept) + len(labels) - len(kept_labels)
        else:
            kept, kept_labels = keep_answer(ids, labels, max_length, self._opening_ids)
            predicted, cut = kept_labels[1:], len(ids) - len(kept)
        fault = "it has no token to predict" if self.training and set(predicted) <= {IGNORE} else ""
        return Encoded({"input_ids": self.limits.check(kept), "labels": kept_labels}, cut, fault)
