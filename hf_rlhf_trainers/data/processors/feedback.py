"""Responses that are each desirable or undesirable: rows with a `label`, and pairs."""

from collections.abc import Mapping
from dataclasses import replace

from datasets.features.features import FeatureType, Value
from torch import Tensor

from ..branches import BRANCH_LENGTHS, RESPONSES_BRANCH_LENGTHS
from ..errors import DataError, unexpected
from ..fields import Row, is_blank, plain_name, read_token_ids
from ..formats import read_record
from ..ranking import LABELS_COLUMN, Ranking, is_tokenized, prompt_ids, read_margin
from ..records import Record
from ..tokenizing import Draft
from .base import Encoded, joined_warnings
from .preference import PreferenceProcessor
from .sft import LABEL_MASKS, SFTProcessor

LABEL_COLUMN = "label"
_SPELLINGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class FeedbackProcessor(PreferenceProcessor):
    """Encodes rows as for DPO. A single response keeps its `label`, as a bool, and a pair needs none."""

    needs_label = True

    @staticmethod
    def is_tokenized(row: object) -> bool:
        """Whether `row` already holds token ids."""
        return is_tokenized(row) or (isinstance(row, Mapping) and row.get("completion_ids") is not None)

    def draft(self, row: Row) -> Draft | None:
        """In a table that also has pairs, a labelled row's `chosen` and `rejected` are empty."""
        if isinstance(row, Mapping) and _has_label(row):
            row = {name: each for name, each in row.items() if each is not None or name not in ("chosen", "rejected")}
        return super().draft(row)

    def read(self, row: Row) -> Record:
        """A raw row's record. With a label, that is its single response if it has one."""
        if not isinstance(row, Mapping) or not _has_label(row):
            return super().read(row)
        if len((record := read_record(row, ranking=False)).responses) != 1:
            return record
        column = _label_column(row)
        others = {name: value for name, value in record.other_columns.items() if name != column}
        return replace(record, format=f"{record.format} + {column}", other_columns=others)

    def encode(self, row: Row, draft: Draft | None) -> Encoded:
        encoded = super().encode(row if draft else self.as_ranking(row), draft)
        ranks = Ranking.from_row(encoded.row).ranks
        if len(ranks) == 1:
            if self.needs_label and not _has_label(row):
                raise DataError(
                    "it has no `label` that says whether its response is desirable. If another column holds it, set "
                    "`columns`, as in label=thumbs_up"
                )
            return encoded._replace(row={**encoded.row, LABEL_COLUMN: read_label(row) if _has_label(row) else None})
        if len(set(ranks)) > 2:
            raise DataError(
                "it ranks its responses on more than two levels, and KTO has only desirable and undesirable; give "
                "each response its own row and a `label`"
            )
        unused = (
            "have a `margin`, which is ignored, since only DPO and reward models use it" if read_margin(row) else ""
        )
        drop_reason = encoded.drop_reason if any(ranks) else "no response is better than another"
        return encoded._replace(drop_reason=drop_reason, warning=joined_warnings([encoded.warning, unused]))

    def features(self) -> dict[str, FeatureType]:
        """Those for DPO, and the label."""
        return super().features() | {LABEL_COLUMN: Value("bool")}

    def as_ranking(self, row: Row) -> Row:
        """A tokenised row in the columns that DPO reads."""
        if row.get("completion_ids") is not None:
            prompt, completion = prompt_ids(row), read_token_ids(row["completion_ids"], "completion_ids")
            return {"prompt_ids": prompt or None, "input_ids": prompt + completion}
        if row.get("input_ids") is None or all(row.get(column) is None for column in ("labels", *LABEL_MASKS)):
            return row
        reader = SFTProcessor(None, self.limits, encoder_decoder=self.encoder_decoder)
        (ids, labels), lengths = reader.read_labelled(row), row.get(BRANCH_LENGTHS)
        return {"input_ids": ids, LABELS_COLUMN: [labels], RESPONSES_BRANCH_LENGTHS: lengths and [lengths]}


class OptionalFeedbackProcessor(FeedbackProcessor):
    """A `FeedbackProcessor` for rows to predict, which may lack their label."""

    needs_label = False


def read_label(row: Row) -> bool:
    """Whether the row's response is desirable."""
    value = row.get(column := _label_column(row))
    text = str(value.item() if isinstance(value, Tensor) and not value.dim() else value)
    if (label := _SPELLINGS.get(text.strip().lower().removesuffix(".0"))) is None:
        raise unexpected(column, value, "true or false, yes or no, or 1 or 0")
    return label


def responses_of(row: Row) -> list[Row]:
    """Each response of an encoded row, after its prompt, as a row to fine-tune on."""
    sequences = Ranking.from_row(row).sequences
    responses = zip(
        sequences, row[LABELS_COLUMN], row.get(RESPONSES_BRANCH_LENGTHS) or [None] * len(sequences), strict=True
    )
    return [{"input_ids": ids, "labels": labels, BRANCH_LENGTHS: lengths} for ids, labels, lengths in responses]


def _has_label(row: Row) -> bool:
    value = row.get(_label_column(row))
    return not is_blank(value) and str(value) != "nan"  # pandas has NaN for an empty cell.


def _label_column(row: Row) -> str:
    """`label`, or else LLaMA-Factory's name for it, in any case."""
    named = (column for name in (LABEL_COLUMN, "kto_tag") for column in (name, *row) if plain_name(column) == name)
    return next((column for column in named if row.get(column) is not None), LABEL_COLUMN)
