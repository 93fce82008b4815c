"""Turning ratings into the labels that models are judged against, as training turns them into a ranking."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from ..data.columns import KNOWN_COLUMNS
from ..data.errors import DataError
from ..data.fields import Row, read_list, read_number
from ..data.processors.base import Limits
from ..data.processors.ratings import RATED_COLUMNS, RatingOptions, RatingsProcessor
from ..data.ranking import is_tokenized
from ..data.ratings import RATINGS_COLUMN, find_column


class Weighting:
    """The weighted sum of ratings that is a response's label.

    Args:
        weights: Each model's `attribute_weights`, which are empty if it predicts no ratings.
    """

    def __init__(self, weights: Iterable[Mapping[str, float]]) -> None:
        self._weights = [dict(each) for each in weights if each]
        options = (RatingOptions(tuple(each), tuple(each.values())) for each in self._weights)
        self._processors = [RatingsProcessor(None, Limits(), each, training=False) for each in options]

    def __str__(self) -> str:
        return ", ".join(f"{name}={weight:.3g}" for name, weight in self._weights[0].items())

    def ratings(self, row: Row) -> Sequence[Sequence[float]]:
        """[responses][attributes] the row's ratings, which are empty if it has none that a model predicts."""
        found = [each.of_tokenized(row) if is_tokenized(row) else each.read(row).ratings for each in self._processors]
        if all(math.isnan(rating) for table in found for response in table for rating in response):
            return ()
        if any(each != self._weights[0] for each in self._weights):
            raise DataError(
                "the models weight its ratings differently, so it is unknown which response is better; give "
                "`responses` with `scores`, or the same attribute_weights for all"
            )
        return found[0]

    def labels(self, ratings: Sequence[Sequence[float]]) -> tuple[float, ...] | None:
        """One for each of the responses that are compared, or None if there are no ratings."""
        return self._processors[0].as_scores(ratings) if ratings else None


def unused_numbers(row: Row) -> list[str]:
    """The numeric columns that might be ratings of the responses. Raise if one has a known name for ratings."""
    columns = [name for name in row if name not in KNOWN_COLUMNS and _has_numbers(row[name])]
    if column := find_column({name: row[name] for name in columns}, "ratings", RATINGS_COLUMN, *RATED_COLUMNS):
        raise DataError(
            f"it has ratings in `{column}`, but none of the models has attribute_weights to combine them, so it is "
            "unknown which response is better; add `scores`, one for each response"
        )
    return columns


def _has_numbers(value: object) -> bool:
    """Whether it is a list or a dict with a number in it, at any depth. A bare number rates the whole row."""
    if isinstance(value, str):
        return value.lstrip().startswith(("[", "{")) and any(map(str.isdigit, value))
    with suppress(DataError):
        for each in value.values() if isinstance(value, Mapping) else read_list(value, ""):
            with suppress(DataError):
                return _has_numbers(each) or math.isfinite(read_number(each, ""))
    return False
