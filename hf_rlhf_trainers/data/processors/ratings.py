"""Rows that also give a reward model ratings or a weight, and finding out what a dataset rates."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np
from datasets.features.features import FeatureType, List, Value
from transformers import PreTrainedTokenizerBase

from ..columns import ColumnMapping
from ..errors import DataError, short, unexpected
from ..fields import Row, read_list
from ..formats import read_record
from ..layouts import LAYOUTS, ULTRAFEEDBACK, ULTRAFEEDBACK_ATTRIBUTES
from ..ranking import Ranking, is_tokenized
from ..ratings import RATINGS_COLUMN, WEIGHT_COLUMN, find_column, named_ratings, read_rating, read_ratings, read_weight
from ..records import Record
from ..rows import UNREAD, RowSource
from ..tokenizing import Draft
from .base import Encoded, Limits, joined_warnings
from .reward import NO_COMPLETIONS, RewardProcessor, TrainingRewardProcessor

RATED_COLUMNS = ("helpfulness", "correctness", "coherence", "complexity", "verbosity", "rating")  # HelpSteer's first.
_REORDERING = frozenset(layout.name for layout in LAYOUTS)  # They put the winner first.
_ROWS_TO_LOOK_AT = 100


@dataclass(frozen=True)
class RatingOptions:
    """What is read from a row besides its responses.

    Attributes:
        attributes: The ratings, in the order of the head's outputs.
        attribute_weights: One for each. They rank rated `responses` that have no `scores`.
        weight_column: The column with the row's weight, if any.
        learns_pairs: Whether a row without ratings is of use in training.
    """

    attributes: tuple[str, ...] = ()
    attribute_weights: tuple[float, ...] = ()
    weight_column: str | None = None
    learns_pairs: bool = True


class RatingsProcessor(RewardProcessor):
    """A `RewardProcessor` that adds `responses_ratings` [K][attributes] and `responses_weight`, as `options` ask.

    For `training`, a row needs a rating or a preference.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None,
        limits: Limits,
        options: RatingOptions,
        training: bool,
        may_drop: bool = True,
    ) -> None:
        super().__init__(tokenizer, limits)
        self.options, self.training, self.may_drop = options, training, may_drop

    def read(self, row: Row) -> Record:
        """A raw row's record, with its ratings."""
        record, options = super().read(row), self.options
        ratings, used = read_ratings({**row, **record.other_columns}, options.attributes, len(record.responses))
        used |= {*filter(None, [find_column(row, options.weight_column or "")])}
        if len(ratings) > 1 and record.format in _REORDERING and _has_rating(ratings):
            raise DataError(f"it is a {record.format} pair, which cannot have ratings; use `responses` + `scores`")
        is_unranked = record.scores is None and row.get("responses") is not None and row.get("chosen") is None
        scores = self.as_scores(ratings) if is_unranked else record.scores
        others = {name: value for name, value in record.other_columns.items() if name not in used}
        return replace(record, scores=scores, ratings=ratings, other_columns=others)

    def encode(self, row: Row, draft: Draft | None) -> Encoded:
        if draft is not None and not draft.texts:
            return NO_COMPLETIONS
        ratings = self.of_tokenized(row) if draft is None else draft.record.ratings
        if draft is None and row.get("scores") is None:
            row = {**row, "scores": self.as_scores(ratings)}
        encoded, options, warnings = super().encode(row, draft), self.options, []
        columns: dict[str, object] = {RATINGS_COLUMN: ratings} if options.attributes else {}
        if options.weight_column is not None:
            weight = read_weight(row, WEIGHT_COLUMN if WEIGHT_COLUMN in row else options.weight_column)
            columns[WEIGHT_COLUMN] = 1.0 if weight is None else weight
            warnings += [f"have no `{options.weight_column}`, and get the weight 1"] * (weight is None)
        if self.training and not options.attributes:
            encoded = TrainingRewardProcessor.compared(encoded)
        elif self.training and not _has_rating(ratings):
            lacking = f"no rating for {' or '.join(options.attributes)}"
            if options.learns_pairs and Ranking.from_row(encoded.row).comparisons():
                warnings.append(f"have {lacking}, so they count only in the pairwise loss")
            else:
                encoded = encoded._replace(drop_reason=f"it has {lacking}")
        warning = joined_warnings([encoded.warning], warnings if self.training else ())
        return encoded._replace(row={**encoded.row, **columns}, warning=warning)

    def features(self) -> dict[str, FeatureType]:
        """A ranking's columns, and these two."""
        return super().features() | {RATINGS_COLUMN: List(List(Value("float64"))), WEIGHT_COLUMN: Value("float64")}

    def as_scores(self, ratings: Sequence[Sequence[float]]) -> tuple[float, ...] | None:
        """Each response's reward, from the attributes on which all are rated; or None without any rating."""
        if not _has_rating(ratings):
            return None
        shared = ~np.isnan(table := np.array(ratings)).any(0)
        return tuple((table * self.options.attribute_weights)[:, shared].sum(1).round(9).tolist())

    def of_tokenized(self, row: Row) -> list[list[float]]:
        """A tokenised row's ratings [responses][attributes]."""
        names, responses = self.options.attributes, len(Ranking.from_row(row).ranks)
        if row.get(RATINGS_COLUMN) is None or not names:
            return read_ratings(row, names, responses)[0]
        ratings = [read_list(each, RATINGS_COLUMN) for each in read_list(row[RATINGS_COLUMN], RATINGS_COLUMN)]
        if list(map(len, ratings)) != [len(names)] * responses:
            raise unexpected(RATINGS_COLUMN, ratings, f"{len(names)} ratings for each of the {responses} responses")
        return [[read_rating(value, RATINGS_COLUMN) for value in each] for each in ratings]


def attribute_names(given: Sequence[str] | str | None) -> tuple[str, ...]:
    """Read the option `attributes`: a list of names, or names between commas."""
    texts = [given] if isinstance(given, str) else given or ()
    names = tuple(name.strip() for text in texts for name in str(text).split(","))
    if not all(names) or len({*names}) < len(names):
        raise ValueError(f"attributes must be a list of different names; got {given!r}.")
    return names


def find_attributes(source: RowSource, columns: ColumnMapping) -> tuple[str, ...]:
    """What UltraFeedback's rows or single responses are rated on. A pair's other columns are left alone."""
    is_rated: dict[str, bool] = {}
    for part in source.members:
        for index, (row, responses, format_name) in enumerate(_readable(part, columns)):
            if format_name == ULTRAFEEDBACK.name:
                is_rated |= dict.fromkeys(ULTRAFEEDBACK_ATTRIBUTES, True)
                break
            if responses != 1 or (index >= _ROWS_TO_LOOK_AT and not any(is_rated.values())):
                break
            with suppress(DataError):
                for name in (*named_ratings(row, 1), *RATED_COLUMNS):
                    is_rated[name] = is_rated.get(name) or _holds(row, name, 1)
    found = [name for name in is_rated if is_rated[name]]
    return tuple(name for name in found if find_column(dict.fromkeys(found, True), name) == name)  # In one spelling.


def check_columns(source: RowSource, columns: ColumnMapping, attributes: Sequence[str], weight: str | None) -> None:
    """Raise if no row has one of the `attributes`, or the `weight`. A stream cannot be searched."""
    missing = {"attributes": list(attributes), "weight_column": [weight] if weight else []}
    found: list[str] = []
    for part in () if source.is_stream else source.members:
        for row, responses, _ in _readable(part, columns):
            found = found or list(row)
            missing["attributes"] = [name for name in missing["attributes"] if not _holds(row, name, responses)]
            missing["weight_column"] = [] if find_column(row, weight or "", WEIGHT_COLUMN) else missing["weight_column"]
            if not any(missing.values()):
                return
    for option, names in missing.items():
        if names and found:
            raise DataError(f"No row of {source.name} has {names[0]!r}, which {option} names; found {short(found)}.")


def _readable(part: RowSource, columns: ColumnMapping) -> Iterator[tuple[Row, int, str]]:
    """Each row that can be read, with its number of responses and its format. Of a stream, the first few."""
    if part.first_row is UNREAD:
        return
    # Where the first row settles it, no more are read, so a dataset that draws random numbers draws none for this.
    for given in chain([part.first_row], islice(part, _ROWS_TO_LOOK_AT if part.is_stream else None)):
        with suppress(DataError):  # Encoding will say what is wrong with it.
            if is_tokenized(row := (part.columns or columns)(given)):
                yield row, len(Ranking.from_row(row).ranks), "tokenised"
            else:
                record = read_record(row)
                yield {**row, **record.other_columns}, len(record.responses), record.format


def _holds(row: Row, attribute: str, responses: int) -> bool:
    """Whether the row has a rating for it. One that cannot be read counts, since encoding will name the cause."""
    with suppress(DataError):
        return RATINGS_COLUMN in row or _has_rating(read_ratings(row, [attribute], responses)[0])
    return True


def _has_rating(ratings: Sequence[Sequence[float]]) -> bool:
    return not all(math.isnan(rating) for each in ratings for rating in each)
