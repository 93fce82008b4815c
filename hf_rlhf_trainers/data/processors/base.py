"""One dataset row in, one row of token ids out, with a count of what was cut."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from datasets.features.features import FeatureType, List, Value
from transformers import PreTrainedTokenizerBase

from ...kernels.cross_entropy import IGNORE_INDEX
from ..branches import branch_cost
from ..errors import DataError, short
from ..fields import Row
from ..formats import read_record
from ..records import Record
from ..tokenizing import Branch, Draft, RecordTokenizer, Written

TOKEN_IDS = List(Value("int32"))


@dataclass(frozen=True)
class Limits:
    """What a row must fit. None is no limit.

    Attributes:
        max_length: Longer rows are cut.
        positions: Rows that are still longer than this are an error.
        embeddings: Token ids from this one up are an error.
        takes_branches: Whether the collator can give a conversation several rows.
    """

    max_length: int | None = None
    positions: int | None = None
    embeddings: int | None = None
    takes_branches: bool = True

    def leaving(self, room: int) -> "Limits":
        """The limits of a decoder's prompt, after which a completion needs `room` tokens."""
        if self.max_length is None:
            return self
        if room >= self.max_length:
            raise ValueError(
                f"max_completion_length={room} leaves no room for a prompt in {self.max_length} tokens. Lower it, or "
                "raise max_length."
            )
        return replace(self, max_length=self.max_length - room, positions=self.positions and self.positions - room)

    def check(self, ids: list[int]) -> list[int]:
        """Return `ids` if the model can run them."""
        if not ids:
            raise DataError("it has no tokens")
        if self.positions is not None and len(ids) > self.positions:
            raise DataError(
                f"it has {len(ids)} tokens, but the model has only {self.positions} positions; lower max_length"
            )
        if self.embeddings is not None and not 0 <= min(ids) <= max(ids) < self.embeddings:
            raise DataError(
                f"it holds token id {min(ids) if min(ids) < 0 else max(ids)}, but the model has only "
                f"{self.embeddings} embeddings; use the model's own tokenizer, or call "
                "model.resize_token_embeddings(len(tokenizer)) after adding tokens"
            )
        return ids


class Encoded(NamedTuple):
    """What became of one row.

    Attributes:
        row: Its token ids, as a collator takes them.
        lengths: Its sequences' lengths before any cut.
        cut_tokens: How many tokens were cut.
        drop_reason: Why nothing can be learnt from it, if that is so.
        warning: What the user should know about how it was read, in lines that each follow "3 of 8 rows".
        error: Why it is a bad row.
        is_final: Whether that error stops a run even under `skip_bad_rows`.
        is_chat: Whether it went through the chat template.
        branch_tokens: If it has branches, their distinct tokens.
        turn_tokens: If it has branches, the tokens that one row for each answer would have.
    """

    row: Row
    lengths: tuple[int, ...] = ()
    cut_tokens: int = 0
    drop_reason: str = ""
    warning: str = ""
    error: str = ""
    is_final: bool = False
    is_chat: bool = False
    branch_tokens: int = 0
    turn_tokens: int = 0


class RowProcessor(ABC):
    """Turns raw or tokenised rows into what a collator takes. `tokenizer` may be None if no row is raw.

    Attributes:
        fits_table: Whether `features` covers an encoded row. If not, a row is encoded again whenever it is read.
    """

    fits_table = True

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase | None, limits: Limits, encoder_decoder: bool = False
    ) -> None:
        self.tokenizer, self.limits, self.encoder_decoder = tokenizer, limits, encoder_decoder
        openers = (getattr(tokenizer, name, None) for name in ("bos_token_id", "cls_token_id"))
        self._opening_ids = {token for token in openers if token is not None}
        self._closing_ids = {getattr(tokenizer, "eos_token_id", IGNORE_INDEX)}

    @cached_property
    def records(self) -> RecordTokenizer:
        """The tokenizer step for raw rows."""
        if self.tokenizer is None:
            raise DataError("it is text, so the trainer needs a tokenizer; pass it as processing_class")
        return RecordTokenizer(self.tokenizer, self.encoder_decoder)

    @staticmethod
    def is_tokenized(row: object) -> bool:
        """Whether `row` already holds token ids."""
        return isinstance(row, Mapping) and "input_ids" in row

    def __call__(self, row: Row) -> Encoded:
        """Encode one row, or raise a `DataError`."""
        return self.encode(row, self.draft(row))

    def draft(self, row: Row) -> Draft | None:
        """The first half of encoding a raw row: all but its tokens. A tokenised row has none."""
        return None if self.is_tokenized(row) else Draft(record := self.read(row), self.write(record))

    def prefetch(self, drafts: Sequence[Draft]) -> None:
        """Tokenise these drafts at once, so that `encode` finds their tokens ready."""
        if drafts:
            self.records.prefetch(drafts)

    @abstractmethod
    def write(self, record: Record) -> list[Written]:
        """The texts that `encode` needs of a record."""

    @abstractmethod
    def encode(self, row: Row, draft: Draft | None) -> Encoded:
        """The second half of encoding a row."""

    def read(self, row: Row) -> Record:
        """A raw row's record, in the format that suits this processor if it fits several."""
        return read_record(row, ranking=False)

    def features(self) -> dict[str, FeatureType]:
        """The type of every column that an encoded row may have."""
        return {"input_ids": TOKEN_IDS}

    def _with_cost(self, encoded: Encoded, branches: Sequence[Branch]) -> Encoded:
        """`encoded`, of a row that has several `branches`, with what they cost."""
        if not self.limits.takes_branches:
            raise DataError(
                "the chat template rewrites earlier turns, so each answer needs a row of its own in the batch, which "
                "a custom data_collator or data loader cannot give it; leave out data_collator"
            )
        distinct, separate = branch_cost(branches)
        return encoded._replace(branch_tokens=distinct, turn_tokens=separate)


def joined_warnings(*groups: Iterable[str]) -> str:
    """Warnings as `Encoded` holds them."""
    return "\n".join(dict.fromkeys(warning for group in groups for warning in group if warning))


def other_columns_hint(record: Record) -> str:
    """For a record that lacks its response, the end of a message that points to where it may be."""
    return f". If one of {short(list(record.other_columns))} holds it, set `columns`" if record.other_columns else ""
