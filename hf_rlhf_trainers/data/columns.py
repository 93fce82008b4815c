"""A dataset's own column names as those that the dataset formats have."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .errors import DataError, short
from .fields import Row, check_width, plain_name
from .formats import OPTIONAL_COLUMNS, PROMPT_COLUMNS, RESPONSE_COLUMNS
from .layouts import LAYOUT_COLUMNS
from .ranking import TOKENIZED_COLUMNS

KNOWN_COLUMNS = frozenset({*PROMPT_COLUMNS, *RESPONSE_COLUMNS, *OPTIONAL_COLUMNS, *TOKENIZED_COLUMNS, "labels"})


@dataclass(frozen=True)
class ColumnMapping:
    """Renames a row's columns: those in `pairs` of (format's name, dataset's name), and those in another case."""

    pairs: tuple[tuple[str, str], ...] = ()
    loss_columns: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def parse(cls, columns: str | Mapping[str, str] | None, loss_columns: Collection[str] = ()) -> "ColumnMapping":
        """Read `prompt=question,completion=answer`, or the same as a dict."""
        entries = [entry.split("=", 1) for entry in columns.split(",")] if isinstance(columns, str) and columns else []
        entries = [list(item) for item in columns.items()] if isinstance(columns, Mapping) else entries
        if (columns and not entries) or not all(len(entry) == 2 and all(map(plain_name, entry)) for entry in entries):
            raise ValueError(f"columns must look like 'prompt=question,completion=answer'; got {columns!r}.")
        pairs = tuple((plain_name(target), source.strip()) for target, source in entries)
        for target, source in pairs:
            if target not in {*KNOWN_COLUMNS, *LAYOUT_COLUMNS, *loss_columns}:
                raise ValueError(
                    f"`columns` names the field {target!r}, which no dataset format has. {_advice(target, source)}"
                )
        if len(dict(pairs)) < len(pairs):
            raise ValueError(f"columns names a column twice: {columns!r}.")
        return cls(pairs, tuple(loss_columns))

    def __call__(self, row: Any) -> Any:
        """The row under the formats' names. Anything but a mapping stays as it is."""
        if not isinstance(row, Mapping) or (not self.pairs and "input_ids" in row):
            return row
        check_width(len(row))
        if not self.pairs and KNOWN_COLUMNS.issuperset(row):
            return dict(row)
        sources = {target: name for target, source in self.pairs if (name := _find(source, row)) is not None}
        # A mapped response is the one that is meant, whichever others the row has.
        displaced = (
            set() if {*sources}.isdisjoint((*RESPONSE_COLUMNS, "response")) else {*RESPONSE_COLUMNS, "input_ids"}
        )
        displaced -= {"chosen", "rejected", "conversations"} if {"chosen", "rejected"} & {*sources} else set()
        displaced |= {"prompt"} if "instruction" in sources else set()

        renamed: dict[str, object] = {}
        for name in row:
            plain = plain_name(name)
            if name in sources.values() or plain in displaced or plain in sources:
                continue
            if plain in KNOWN_COLUMNS and plain not in row:
                _find(plain, row)  # Raises if another column has the same claim.
                renamed[plain] = row[name]
            else:
                renamed[name] = row[name]
        renamed |= {target: row[name] for target, name in sources.items()}
        for target, source in self.pairs:
            if target not in renamed and target not in OPTIONAL_COLUMNS:
                raise DataError(f"`columns` asks for {source!r}, and the row has {short(list(row))}")
        return renamed

    def applies_to(self, row: object) -> bool:
        """Whether `row` has any of the columns that the mapping names."""
        return isinstance(row, Mapping) and not {*map(plain_name, row)}.isdisjoint(self.sources)

    @property
    def sources(self) -> set[str]:
        """The plain names of the dataset's columns that are mapped."""
        return {plain_name(source) for _, source in self.pairs}

    def absent(self, row: Any) -> str | None:
        """A column that the mapping names and `row` lacks."""
        return next((source for _, source in self.pairs if _find(source, row) is None), None)

    def check(self, rows: Iterable[object], name: str) -> None:
        """Raise if no row has a mapped column under either of its names, which a single row may well lack."""
        missing = list(self.pairs)
        found: list[str] = []
        for row in rows if missing else ():
            if isinstance(row, Mapping):
                found, present = found or list(row), set(map(plain_name, row))
                if not (missing := [pair for pair in missing if present.isdisjoint(map(plain_name, pair))]):
                    return
        if missing and found:
            raise DataError(f"{name} has no column {missing[0][1]!r}, which `columns` asks for; it has {short(found)}.")


def _find(column: str, row: Row) -> str | None:
    if column in row:
        return column
    matches = [name for name in row if plain_name(name) == plain_name(column)]
    if len(matches) > 1:
        raise DataError(f"both {matches[0]!r} and {matches[1]!r} could be `{column}`; choose one with `columns`")
    return matches[0] if matches else None


def _advice(target: str, source: str) -> str:
    if plain_name(source) in KNOWN_COLUMNS:
        return f"Put the field first and your column second: {plain_name(source)}={target}."
    nearest = difflib.get_close_matches(target, KNOWN_COLUMNS, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"They have {sorted(KNOWN_COLUMNS)}."
