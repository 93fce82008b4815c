"""Counts of the rows that tokenising cut, dropped or could not read."""

from collections import Counter
from dataclasses import dataclass, field

from .processors.base import Encoded

_LISTED_ERRORS = 10


@dataclass
class PreprocessStats:
    """Totals over `Encoded` rows. `errors` holds the first few bad rows, by index."""

    rows: int = 0
    cut_rows: int = 0
    cut_tokens: int = 0
    bad_rows: int = 0
    branched_rows: int = 0
    branch_tokens: int = 0
    turn_tokens: int = 0
    drop_reasons: Counter[str] = field(default_factory=Counter)
    warnings: Counter[str] = field(default_factory=Counter)
    errors: dict[int, str] = field(default_factory=dict)

    def add(self, encoded: Encoded) -> None:
        """Count the next row."""
        if encoded.error and len(self.errors) < _LISTED_ERRORS:
            self.errors[self.rows] = encoded.error
        self.rows += 1
        self.bad_rows += bool(encoded.error)
        self.cut_rows += encoded.cut_tokens > 0
        self.cut_tokens += encoded.cut_tokens
        self.branched_rows += encoded.branch_tokens > 0
        self.branch_tokens += encoded.branch_tokens
        self.turn_tokens += encoded.turn_tokens
        if encoded.drop_reason:
            self.drop_reasons[encoded.drop_reason] += 1
        if encoded.warning:
            self.warnings.update(encoded.warning.split("\n"))

    @property
    def usable_rows(self) -> int:
        """The rows that are neither bad nor dropped."""
        return self.rows - self.bad_rows - self.drop_reasons.total()

    def findings(self, max_length: int | None, dropped_are_kept: bool = False) -> list[str]:
        """A phrase for each thing that happened to rows that could be read."""
        verb = "kept although" if dropped_are_kept else "dropped because"
        counts = {f"cut to max_length={max_length}, by {self.cut_tokens} tokens": self.cut_rows}
        counts |= {f"{verb} {drop_reason}": count for drop_reason, count in self.drop_reasons.items()} | self.warnings
        counts[
            "are split into several sequences (branches), because the chat template rewrites earlier turns: "
            f"{self.branch_tokens} distinct tokens, where one row for each answer would have {self.turn_tokens}"
        ] = self.branched_rows
        return [f"{count} of {self.rows} rows {phrase}" for phrase, count in counts.items() if count]
