"""A row's columns that describe its responses, and what becomes of them when the responses are picked or reordered."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from .errors import DataError
from .fields import Row, plain_name, read_structure
from .layouts import LAYOUT_COLUMNS, LAYOUTS, ULTRAFEEDBACK_ATTRIBUTES
from .predictions import has_responses
from .processors.ratings import RATED_COLUMNS
from .ratings import RATINGS_COLUMN, find_column
from .records import Record

_RATED = {*RATED_COLUMNS, *ULTRAFEEDBACK_ATTRIBUTES, "ratings", "overall_score", "fine_grained_score"}
_VERDICTS = {"score", "input_score", "input_scores", "attributes", "label", "kto_tag", RATINGS_COLUMN}
_VERDICTS |= LAYOUT_COLUMNS - {"context"}
_SIDES = ("chosen", "rejected")
_SIDE = re.compile(r"(?<![^_])(?:chosen|rejected)(?![^_])")
_OF_A_RESPONSE = re.compile(r"chosen|rejected|logps|log_?probs|response_?(?:\d|[ab]$)|^(?:model|score)_[ab012]$")
_REORDERING = {layout.name for layout in LAYOUTS} | {"RewardBench 2", "ms-swift pair"}


@dataclass(frozen=True)
class AnswerColumns:
    """Moves a `row`'s columns with the responses of its `record`.

    Attributes:
        order: The indices of the responses that are kept, in their new order.
        keep: `best`, `pair` or `all`.
        attributes: The names of ratings, besides the well-known ones.
        is_renamed: Whether `columns` has renamed a pair's sides, so that other names no longer show whose they are.
    """

    row: Row
    record: Record
    order: Sequence[int]
    keep: str
    attributes: Collection[str] = ()
    is_renamed: bool = False

    def moved(self, column: str) -> Row | None:
        """What to write for this column, or None if it describes responses and cannot be moved with certainty."""
        name, value, count = plain_name(column), self.row[column], len(self.record.responses)
        is_sampled = has_responses(self.row)  # Its columns were written for other responses.
        if count == 1 and not is_sampled and not _SIDE.search(name):
            return {column: value}
        is_in_order = not is_sampled and self.record.format not in _REORDERING
        if self._is_rating(name):
            picked = self._picked(_parsed(value)) if is_in_order else None
            return None if picked is None else {column: picked[0]}
        if name in _VERDICTS or _OF_A_RESPONSE.search(name):
            return self._of_a_side(column) if is_in_order else None
        earlier = _parsed(self.row.get("input_responses"))
        # A list of that length may have an entry for each response, or may be a row's tags.
        lengths = {count, len(earlier) if isinstance(earlier, list) else 0, 2 * ("rejected" in self.row)} - {0, 1}
        return None if _has_list(_parsed(value), lengths) else {column: value}

    def _is_rating(self, name: str) -> bool:
        return name in _RATED or name in map(plain_name, self.attributes)

    def _picked(self, value: object) -> tuple[object] | None:
        """The kept responses' entries of a list, or of each list in a dict."""
        if isinstance(value, Mapping):
            picked = {key: each[0] for key in value if (each := self._picked(value[key]))}
            return (picked,) if len(picked) == len(value) else None
        if isinstance(value, list) and len(value) == len(self.record.responses):
            return (value[self.order[0]] if self.keep == "best" else [value[at] for at in self.order],)
        return (None,) if value is None else None

    def _of_a_side(self, column: str) -> Row | None:
        """A pair's column gets the name of its new side. Without sides, a rating gets that of its attribute."""
        name, row = plain_name(column), self.row
        is_pair = len(self.record.responses) == 2 and all(find_column(row, side) for side in _SIDES)
        if not is_pair or self.is_renamed or name.startswith("input_") or len(found := _SIDE.findall(name)) != 1:
            return None
        sides = [find_column(row, _SIDE.sub(side, name)) for side in _SIDES]
        is_rating = self._is_rating(attribute := _SIDE.sub("", name).strip("_"))
        if self.keep == "pair" and (is_rating or all(sides)):
            at = self.order.index(_SIDES.index(found[0]))
            return {sides[at] or _SIDE.sub(_SIDES[at], name): row[column]}
        if not is_rating or attribute == "ratings" or find_column(row, attribute):
            return None
        picked = self._picked([side and row[side] for side in sides])
        return None if picked is None else {attribute: picked[0]}


def _parsed(value: object) -> object:
    """In a table, a list or a dict is text."""
    with suppress(DataError):
        if not isinstance(value, str) or value.lstrip().startswith(("[", "{")):
            return read_structure(value, "", "")
    return value


def _has_list(value: object, lengths: Collection[int]) -> bool:
    if isinstance(value, Mapping):
        return any(key in _SIDES or _has_list(each, lengths) for key, each in value.items())
    return isinstance(value, list) and len(value) in lengths
