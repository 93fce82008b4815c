"""Rows that a reward model reads: pairs, ranked responses and texts to score."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from datasets.features.features import FeatureType, List, Value

from ..errors import DataError
from ..fields import Row, read_text
from ..formats import read_record
from ..layouts import ULTRAFEEDBACK
from ..predictions import has_responses, read_prediction
from ..ranking import CUT_COLUMN, Ranking, is_tokenized
from ..records import Record
from ..tokenizing import Draft, Written
from ..truncation import keep_end
from ..unused import unused_warnings
from .base import TOKEN_IDS, Encoded, RowProcessor, joined_warnings, other_columns_hint

NO_COMPLETIONS = Encoded({}, drop_reason="it has no completions")


class RewardProcessor(RowProcessor):
    """Encodes pairs, ranked responses and rows to score.

    Each sequence is cut from its start without regard to its partners, so a text has the same tokens in a pair as
    it has alone.

    Attributes:
        may_drop: Whether to drop a row of UltraFeedback that has no completions, as a published one has.
    """

    is_tokenized = staticmethod(is_tokenized)
    may_drop = False

    def draft(self, row: Row) -> Draft | None:
        draft = super().draft(row)
        if draft is not None and len(draft.record.responses) == 1 and "chosen" in row:
            raise DataError("`chosen` holds None; keep pairs and single texts in separate datasets")
        return draft

    def write(self, record: Record) -> list[Written]:
        if not record.responses and record.format == ULTRAFEEDBACK.name:
            if self.may_drop:
                return []
            raise DataError("it has no completions to score")
        if not record.responses:
            raise DataError(f"it has a prompt but no response to score{other_columns_hint(record)}")
        return self._write_responses(record)

    def encode(self, row: Row, draft: Draft | None) -> Encoded:
        whole = Ranking.from_row(row) if draft is None else draft.ranking([*map(self.records.sequence, draft.texts)])
        kept = [self.limits.check(keep_end(ids, self.limits.max_length, self._opening_ids)) for ids in whole.sequences]
        lengths, drop_reason = tuple(map(len, whole.sequences)), self._drop_reason_of_cut(whole, whole.sequences, kept)
        cuts = [length - len(ids) for length, ids in zip(lengths, kept, strict=True)]
        return self._described(Encoded(self._row(row, whole, kept, cuts), lengths, sum(cuts), drop_reason), draft)

    def read(self, row: Row) -> Record:
        """A raw row's record, as a ranking if it holds one."""
        return read_record(row, ranking=True)

    def features(self) -> dict[str, FeatureType]:
        """The columns of pairs, of rankings and of single rows."""
        ranked = {"responses_ids": List(TOKEN_IDS), "scores": TOKEN_IDS, "margin": Value("float64")}
        return dict.fromkeys(("chosen_ids", "rejected_ids", "input_ids", CUT_COLUMN), TOKEN_IDS) | ranked

    def _row(self, row: Row, whole: Ranking, kept: list[list[int]], cuts: list[int]) -> dict[str, object]:
        """The row that `Ranking.from_row` reads back. A pair has TRL's column names, unless it came as a list."""
        encoded: dict[str, object] = {"responses_ids": kept, "scores": [-rank for rank in whole.ranks]}
        if whole.ranks in ([0], [0, 1]) and all(row.get(column) is None for column in ("responses", "responses_ids")):
            encoded = {"chosen_ids": kept[0], "rejected_ids": kept[1]} if len(kept) == 2 else {"input_ids": kept[0]}
        encoded |= {CUT_COLUMN: cuts} if len(set(cuts)) > 1 else {}  # Or the longer response would no longer show.
        return encoded | ({"margin": whole.margin} if "margin" in row else {})

    @staticmethod
    def _drop_reason_of_cut(whole: Ranking, before: Sequence[object], after: Sequence[object]) -> str:
        if any(after[a] == after[b] and before[a] != before[b] for a, b in whole.comparisons()):
            return "its responses are identical once they are cut to max_length"
        return ""

    def _write_responses(self, record: Record) -> list[Written]:
        return self.records.write_wholes(record)

    @staticmethod
    def _described(encoded: Encoded, draft: Draft | None) -> Encoded:
        if draft is None:
            return encoded
        warning = joined_warnings(unused_warnings(draft.record), *(text.warnings for text in draft.texts))
        return encoded._replace(warning=warning, is_chat=draft.record.is_conversation)


class TrainingRewardProcessor(RewardProcessor):
    """A `RewardProcessor` for rows that must hold a preference."""

    may_drop = True

    def encode(self, row: Row, draft: Draft | None) -> Encoded:
        return NO_COMPLETIONS if draft is not None and not draft.texts else self.compared(super().encode(row, draft))

    @staticmethod
    def compared(encoded: Encoded) -> Encoded:
        """Refuse a single response, and drop a row whose responses all tie."""
        if "input_ids" in encoded.row:
            raise DataError(
                "it has one response; training needs `chosen` + `rejected`, or `responses`. To train a reward model "
                "on the ratings of single responses, set `attributes`"
            )
        if len(set(encoded.row.get("scores", [0, 1]))) < 2:
            return encoded._replace(drop_reason="no response is better than another")
        return encoded


class ScoringProcessor(RewardProcessor):
    """A `RewardProcessor` that also takes the rows of a predictions file, each as its prompt and its samples."""

    def draft(self, row: Row) -> Draft | None:
        return Draft(record := self.read(row), self.write(record)) if is_prediction(row) else super().draft(row)

    def encode(self, row: Row, draft: Draft | None) -> Encoded:
        if draft is not None and is_prediction(row) and not draft.record.is_conversation:
            # The prompt may be a conversation that a chat template has already written out.
            ids = [self.records.replied(draft.record.prompt, reply) for reply in draft.record.responses]
            if None not in ids:
                return super().encode({"responses_ids": ids} if len(ids) > 1 else {"input_ids": ids[0]}, None)
        return super().encode(row, draft)

    def read(self, row: Row) -> Record:
        """A raw row's record. That of a prediction leaves out its label and its other columns."""
        if has_responses(row):
            return replace(read_prediction(row), other_columns={})
        if is_prediction(row):
            sample = read_text(row["predict"], "predict")
            return read_record({"prompt": row.get("prompt"), "completion": sample}, sampled=True)
        return super().read(row)


def is_prediction(row: object) -> bool:
    """Whether `row` is a line of a predictions file."""
    return isinstance(row, Mapping) and "predict" in row
