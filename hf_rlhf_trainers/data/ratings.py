"""A row's ratings: for each response, a number for each attribute, or NaN where there is none."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

from .errors import DataError, unexpected
from .fields import Row, is_blank, plain_name, read_fp32, read_list, read_structure

RATINGS_COLUMN = "responses_ratings"
WEIGHT_COLUMN = "responses_weight"

_MISSING = frozenset({"", "n/a", "na", "nan", "none", "null"})


def read_rating(value: object, column: str) -> float:
    """A number or its text, or NaN for None, NaN, an empty cell and `N/A`."""
    return math.nan if str(value).strip().lower() in _MISSING else read_fp32(value, column)


def read_ratings(row: Row, attributes: Sequence[str], responses: int) -> tuple[list[list[float]], set[str]]:
    """The ratings [responses][attributes], and the columns that hold them.

    An attribute is a key in `ratings` or a column, with a list for several responses. A pair may instead have a
    column for each side, such as `chosen_rating` or `score_chosen`.
    """
    named, by_attribute, used = named_ratings(row, responses), [], set()
    for attribute in attributes:
        sides = [find_column(row, f"{side}_{attribute}", f"{attribute}_{side}") for side in ("chosen", "rejected")]
        if (key := find_column(named, attribute)) is not None:
            value, columns = named[key], ["ratings"]
        elif responses == 2 and any(sides):
            value, columns = [None if side is None else row[side] for side in sides], [*filter(None, sides)]
        elif (column := find_column(row, attribute)) is not None:
            value, columns = row[column], [column]
        else:
            value, columns = None, [attribute]
        by_attribute.append(_for_each_response(value, attribute, responses))
        used.update(columns)
    return [[each[response] for each in by_attribute] for response in range(responses)], used


def named_ratings(row: Row, responses: int) -> Row:
    """What `ratings` holds for each attribute, if it is a dict, or a list with a dict for each response."""
    value = None
    if (column := find_column(row, "ratings")) is not None:
        is_printed = not isinstance(row[column], str) or row[column].lstrip().startswith(("[", "{"))
        value = read_structure(row[column], column, "a dict of ratings") if is_printed else None
    if isinstance(value, list | tuple) and any(isinstance(each, Mapping) for each in value):
        if len(value) != responses or not all(isinstance(each, Mapping | None) for each in value):
            raise unexpected("ratings", value, f"a dict for each of the {responses} responses")
        return {name: [(each or {}).get(name) for each in value] for rated in value for name in rated or ()}
    return value if isinstance(value, Mapping) else {}


def read_weight(row: Row, name: str) -> float | None:
    """The row's weight in the column with this `name`, if it has one."""
    if (column := find_column(row, name)) is None or is_blank(row[column]):
        return None
    if (weight := read_fp32(row[column], name)) < 0:
        raise unexpected(name, row[column], "a weight of 0 or more")
    return weight


def find_column(row: Row, *names: str) -> str | None:
    """The column with one of these `names`, in any letter case, that holds something."""
    wanted = {*map(plain_name, names)}
    return next((column for column in row if plain_name(column) in wanted and row[column] is not None), None)


def _for_each_response(value: object, attribute: str, responses: int) -> list[float]:
    with suppress(DataError):
        if math.isnan(read_rating(value, attribute)):
            return [math.nan] * responses
    expected = f"a list with a rating for each of the {responses} responses"
    values = [value] if responses == 1 and not isinstance(value, list) else read_list(value, attribute, expected)
    if len(values) != responses:
        raise unexpected(attribute, value, "one rating" if responses == 1 else expected)
    return [read_rating(each, attribute) for each in values]
