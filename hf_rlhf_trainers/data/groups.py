"""The column by whose values an evaluation is divided."""

import difflib
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from .errors import DataError, short
from .fields import Row, is_blank, plain_name

GROUP_COLUMN = "eval_group"
NO_GROUP = "(none)"


def group_of(row: Row, column: str) -> str:
    """The name of a row's group, which is the same whether a table or JSON held the value."""
    value = row.get(column, next((row[name] for name in row if plain_name(name) == plain_name(column)), None))
    value = value.tolist() if hasattr(value, "tolist") else value
    if is_blank(value) or (isinstance(value, float) and math.isnan(value)):
        return NO_GROUP
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def check_group_column(rows: Iterable[object], column: str, name: str) -> None:
    """Raise unless one of the `rows` of the dataset `name` has `column`."""
    found: dict[str, None] = {}
    for row in rows:
        found |= dict.fromkeys(map(str, row)) if isinstance(row, Mapping) else {}
        if plain_name(column) in map(plain_name, found):
            return
    if found:
        hint = "".join(f" Did you mean {each!r}?" for each in difflib.get_close_matches(column, found, n=1))
        raise DataError(f"{name} has no column {column!r} to group by; it has {short(list(found))}.{hint}")


@dataclass
class GroupCarrier:
    """Keeps each row's group away from `collator`, and puts it into the batch as a list."""

    collator: Callable[..., Mapping[str, object]]
    column: str

    def __call__(self, features: Sequence[Row]) -> dict[str, object]:
        batch = self.collator([{name: row[name] for name in row if name != GROUP_COLUMN} for row in features])
        return {**batch, GROUP_COLUMN: [row.get(GROUP_COLUMN) or group_of(row, self.column) for row in features]}
