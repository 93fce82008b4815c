"""A row for each turn of a conversation. Until every row is encoded, a conversation's last turn holds the others."""

from collections.abc import Iterator

import datasets

from .fields import Row, by_row
from .preprocess import EncodedRows
from .processors.sft import EARLIER_TURNS
from .rows import Rows, RowSource

_ROWS_AT_A_TIME = 64  # Each turn has its own copy of the history.


def split_turns(encoded: Rows) -> Rows:
    """What an `SFTProcessor` made with `every_turn`, as one row for each turn, in order. A stream is read whole."""
    if not isinstance(encoded, datasets.Dataset):
        return EncodedRows(turn for row in RowSource("rows", encoded) for turn in _turns(row))
    if EARLIER_TURNS not in encoded.column_names:
        return encoded
    features = encoded.remove_columns(EARLIER_TURNS).features
    return encoded.map(
        _split_table,
        batched=True,
        batch_size=_ROWS_AT_A_TIME,
        remove_columns=encoded.column_names,
        features=features,
        desc="Splitting conversations into turns",
    )


def _turns(row: Row) -> Iterator[Row]:
    last = {name: value for name, value in row.items() if name != EARLIER_TURNS}
    yield from (last | turn for turn in row.get(EARLIER_TURNS) or ())
    yield last


def _split_table(table: dict[str, list[object]]) -> dict[str, list[object]]:
    turns = [turn for row in by_row(table) for turn in _turns(row)]
    return {name: [turn[name] for turn in turns] for name in turns[0]}
