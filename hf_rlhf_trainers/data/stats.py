"""What became of a dataset's rows, in one line."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from .values import Row

_LISTED_ERRORS = 10


class Encoded(NamedTuple):
    """What became of one row.

    Attributes:
        row: Its token ids, as a collator takes them.
        lengths: Its sequences' lengths before any cut.
        cut_tokens: How many tokens were cut.
        drop_reason: Why nothing can be learnt from it, if that is so.
        warning: What the user should know about how it was read, to follow "3 of 8 rows".
        error: Why it is a bad row.
        is_final: Whether that error stops a run even under `skip_bad_rows`.
        is_chat: Whether it went through the chat template.
    """

    row: Row
    lengths: tuple[int, ...] = ()
    cut_tokens: int = 0
    drop_reason: str = ""
    warning: str = ""
    error: str = ""
    is_final: bool = False
    is_chat: bool = False


@dataclass
class PreprocessStats:
    """Totals over `Encoded` rows. `errors` holds the first few bad rows, by index."""

    rows: int = 0
    cut_rows: int = 0
    cut_tokens: int = 0
    bad_rows: int = 0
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
        self.drop_reasons.update(filter(None, [encoded.drop_reason]))
        self.warnings.update(filter(None, [encoded.warning]))

    @property
    def usable_rows(self) -> int:
        """The rows that are neither bad nor dropped."""
        return self.rows - self.bad_rows - self.drop_reasons.total()

    def findings(self, max_length: int | None, dropped_are_kept: bool = False) -> list[str]:
        """A phrase for each thing that happened to rows that could be read."""
        verb = "kept although" if dropped_are_kept else "dropped because"
        counts = {f"cut to max_length={max_length}, by {self.cut_tokens} tokens": self.cut_rows}
        counts |= {f"{verb} {drop_reason}": count for drop_reason, count in self.drop_reasons.items()} | self.warnings
        return [f"{count} of {self.rows} rows {phrase}" for phrase, count in counts.items() if count]
