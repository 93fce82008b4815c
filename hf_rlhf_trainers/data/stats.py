"""What became of a dataset's rows, in one line."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_LISTED_PROBLEMS = 10


class Encoded(NamedTuple):
    """What became of one row.

    Attributes:
        row: Its token ids, as a collator takes them.
        lengths: Its sequences' lengths before any cut.
        cut_tokens: How many tokens were cut.
        fault: Why nothing can be learnt from it, if that is so.
        note: What the user should know about how it was read, to follow "3 of 8 rows".
        problem: Why it is a bad row.
        is_final: Whether that problem stops a run even under `skip_bad_rows`.
        is_chat: Whether it went through the chat template.
    """

    row: dict[str, Any]
    lengths: tuple[int, ...] = ()
    cut_tokens: int = 0
    fault: str = ""
    note: str = ""
    problem: str = ""
    is_final: bool = False
    is_chat: bool = False


@dataclass
class PreprocessStats:
    """Totals over `Encoded` rows. `problems` holds the first few bad rows, by index."""

    rows: int = 0
    cut_rows: int = 0
    cut_tokens: int = 0
    bad_rows: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    problems: dict[int, str] = field(default_factory=dict)

    def add(self, encoded: Encoded) -> None:
        """Count the next row."""
        if encoded.problem and len(self.problems) < _LISTED_PROBLEMS:
            self.problems[self.rows] = encoded.problem
        self.rows += 1
        self.bad_rows += bool(encoded.problem)
        self.cut_rows += encoded.cut_tokens > 0
        self.cut_tokens += encoded.cut_tokens
        self.faults.update(filter(None, [encoded.fault]))
        self.notes.update(filter(None, [encoded.note]))

    @property
    def usable_rows(self) -> int:
        """The rows that are neither bad nor dropped."""
        return self.rows - self.bad_rows - self.faults.total()

    def findings(self, max_length: int | None, faults_are_kept: bool = False) -> list[str]:
        """A phrase for each thing that happened to rows that could be read."""
        verb = "kept although" if faults_are_kept else "dropped because"
        counts = {f"cut to max_length={max_length}, by {self.cut_tokens} tokens": self.cut_rows}
        counts |= {f"{verb} {fault}": count for fault, count in self.faults.items()} | self.notes
        return [f"{count} of {self.rows} rows {phrase}" for phrase, count in counts.items() if count]
