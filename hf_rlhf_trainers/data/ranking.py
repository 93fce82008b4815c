"""Tokenised responses to one prompt with their ranks: a pair, K ranked responses, or one row to score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .errors import DataError, short
from .fields import Row, is_blank, read_fp32, read_list, read_number, read_responses, read_token_ids

_PAIR_COLUMNS = (
    ("chosen_ids", "rejected_ids"),
    ("chosen_input_ids", "rejected_input_ids"),
    ("input_ids_chosen", "input_ids_rejected"),
    ("accept_ids", "reject_ids"),
)
_MASK_COLUMNS = {
    "input_ids": "attention_mask",
    "prompt_input_ids": "prompt_attention_mask",
    "chosen_input_ids": "chosen_attention_mask",
    "rejected_input_ids": "rejected_attention_mask",
    "input_ids_chosen": "attention_mask_chosen",
    "input_ids_rejected": "attention_mask_rejected",
}
_ID_COLUMNS = (*(column for pair in _PAIR_COLUMNS for column in pair), "responses_ids", "input_ids")
_PROMPT_COLUMNS = ("prompt_ids", "prompt_input_ids")
LABELS_COLUMN = "responses_labels"
CUT_COLUMN = "cut_tokens"
TOKENIZED_COLUMNS = (*_ID_COLUMNS, *_PROMPT_COLUMNS, LABELS_COLUMN, CUT_COLUMN, *_MASK_COLUMNS.values())


@dataclass(frozen=True)
class Ranking:
    """Whole token sequences, their ranks (0 is best, equal is a tie) and the margin asked of a better one."""

    sequences: list[list[int]]
    ranks: list[int]
    margin: float = 0.0

    @classmethod
    def from_scores(cls, sequences: list[list[int]], scores: Sequence[float] | None, margin: float) -> "Ranking":
        """Rank by `scores`, higher first, or else in the given order."""
        if scores is None:
            return cls(sequences, list(range(len(sequences))), margin)
        return cls(sequences, [sum(other > score for other in scores) for score in scores], margin)

    @classmethod
    def from_row(cls, row: Row) -> "Ranking":
        """Read a tokenised row, in any of the usual spellings."""
        if not is_tokenized(row):
            found = short(list(row)) if isinstance(row, Mapping) else type(row).__name__
            raise DataError(f"found {found}; expected chosen_ids + rejected_ids, responses_ids, or input_ids")
        # Arrow fills the columns that a row lacks with None, so a column with a value goes before one without.
        column = min((column for column in _ID_COLUMNS if column in row), key=lambda column: row[column] is None)
        for pair in _PAIR_COLUMNS:
            if column in pair:
                return cls(_after_prompt(row, [unpadded(row, column) for column in pair]), [0, 1], read_margin(row))
        if column == "responses_ids":
            responses = read_responses(row[column], column)
            sequences = _after_prompt(row, [read_token_ids(ids, column) for ids in responses])
            return cls.from_scores(sequences, read_scores(row, len(sequences)), read_margin(row))
        return cls([unpadded(row, "input_ids")], [0])

    def comparisons(self) -> list[tuple[int, int]]:
        """The indices of every (better, worse) pair."""
        ranks = list(enumerate(self.ranks))
        return [(better, worse) for better, first in ranks for worse, second in ranks if first < second]


def is_tokenized(row: object) -> bool:
    """Whether `Ranking.from_row` reads this row's columns."""
    return isinstance(row, Mapping) and any(column in row for column in _ID_COLUMNS)


def read_scores(row: Row, responses: int) -> tuple[float, ...] | None:
    """The row's `scores`, one for each response, if it has any."""
    if is_blank(row.get("scores")):
        return None
    scores = tuple(read_number(score, "scores") for score in read_list(row["scores"], "scores", "a list of numbers"))
    if len(scores) != responses:
        raise DataError(f"`scores` has {len(scores)} entries; expected one for each of the {responses} responses")
    return scores


def read_margin(row: Row) -> float:
    """The row's `margin`, or 0."""
    return 0.0 if is_blank(row.get("margin")) else read_fp32(row["margin"], "margin")


def prompt_ids(row: Row) -> list[int]:
    """A tokenised row's prompt, which is empty if it has none."""
    column = next((column for column in _PROMPT_COLUMNS if row.get(column) is not None), None)
    return [] if column is None else unpadded(row, column)


def common_start(first: Sequence[object], *others: Sequence[object]) -> int:
    """The length of the start that texts or lists share."""
    low, high = 0, min(map(len, (first, *others)))
    while low < high:  # By halves, since comparing slices is far quicker than comparing items.
        middle = (low + high + 1) // 2
        is_shared = all(other[low:middle] == first[low:middle] for other in others)
        low, high = (middle, high) if is_shared else (low, middle - 1)
    return low


def shared_start(sequences: Sequence[Sequence[object]]) -> int:
    """How many items all the sequences start with, leaving each at least one. A single sequence shares none."""
    return common_start(*(each[:-1] for each in sequences)) if len(sequences) > 1 else 0


def _after_prompt(row: Row, sequences: list[list[int]]) -> list[list[int]]:
    """Put the row's tokenised prompt, if it has one, before sequences that do not already start with it."""
    prompt = prompt_ids(row)
    return sequences if all(ids[: len(prompt)] == prompt for ids in sequences) else [prompt + ids for ids in sequences]


def unpadded(row: Row, column: str) -> list[int]:
    """The ids in `column`, less those that its attention mask hides."""
    ids, mask_column = read_token_ids(row.get(column), column), _MASK_COLUMNS.get(column, "")
    if row.get(mask_column) is None:
        return ids
    mask = read_token_ids(row[mask_column], mask_column)
    if len(mask) != len(ids) or not any(mask):
        raise DataError(f"`{mask_column}` must be as long as `{column}` and keep at least one token")
    return [token for token, attended in zip(ids, mask, strict=True) if attended]
