"""The result of a data check, as figures and as text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from ..data.errors import printable, short
from .marking import CLOSE, OPEN


class SourceCount(NamedTuple):
    """One source of a mix: its rows, how many of them are usable, and how often an epoch has each."""

    name: str
    rows: int
    usable_rows: int
    weight: float

    def __str__(self) -> str:
        weight = "" if self.weight == 1 else f", with weight {self.weight:g}"
        return f"{self.name}: {self.rows:,} rows, {self.usable_rows:,} usable{weight}"


class RatingCount(NamedTuple):
    """One attribute: how many responses have a rating and how many lack it, and the ratings' range and mean."""

    rated: int
    missing: int
    lowest: float
    highest: float
    mean: float

    @classmethod
    def of(cls, ratings: Sequence[float]) -> "RatingCount":
        """Count `ratings`, in which a missing one is NaN."""
        given = [rating for rating in ratings if not math.isnan(rating)]
        spread = (min(given), max(given), fmean(given)) if given else (math.nan,) * 3
        return cls(len(given), len(ratings) - len(given), *spread)

    def __str__(self) -> str:
        spread = f", from {self.lowest:g} to {self.highest:g}, mean {self.mean:.3g}" if self.rated else ""
        return f"{self.rated:,} rated, {self.missing:,} missing{spread}"


@dataclass(frozen=True, kw_only=True)
class DataReport:
    """The result of `check_data`. Print it to get the report that `hf-rlhf check` shows.

    Attributes:
        name: The dataset's path or name.
        sources: The sources of a mix. The other figures count each of their rows once, whatever its weight.
        layouts: How many rows have each dataset format.
        unread_columns: The columns that are not read.
        rows: The number of rows, which is the sum of `usable_rows`, `dropped_rows` and `bad_rows`.
        lengths: Percentiles (0, 50, 90, 99, 100) of a row's longest sequence in tokens, before truncation.
        max_length: The maximum number of tokens in a row, or None if there is no limit.
        overlong_rows: The number of rows that are longer than `max_length`.
        cut_tokens: The number of tokens that truncation removes from those rows.
        identical_pairs: The number of rows in which a better and a worse response are the same.
        empty_answers: The number of rows with a response that is empty or only white space.
        duplicates: The number of rows that repeat an earlier row.
        prompts_in_eval: The number of rows whose prompt is also in the evaluation data, or None if there is none.
        longer_is_chosen: The share of comparisons whose better response has more tokens. None without comparisons.
        saved_share: The share of the padded batches' tokens that the fast path skips, estimated on
            a sample of the rows. None for an encoder-decoder, or without a usable row.
        batch_size: The batch size of that estimate.
        warnings: Findings that may be mistakes, but that do not stop training.
        errors: Findings that stop training, such as the first few bad rows with their row numbers and causes.
        examples: A few rows as text, by their row numbers, with the trained tokens marked.
        evaluation: The same report on the evaluation data, or None.
        ratings: For a reward model, the attributes that it learns.
    """

    name: str
    sources: list[SourceCount] = field(default_factory=list)
    layouts: dict[str, int]
    unread_columns: list[str]
    rows: int
    usable_rows: int
    dropped_rows: int
    bad_rows: int
    lengths: dict[int, int]
    max_length: int | None
    overlong_rows: int
    cut_tokens: int
    identical_pairs: int
    empty_answers: int
    duplicates: int
    prompts_in_eval: int | None
    longer_is_chosen: float | None
    saved_share: float | None
    batch_size: int
    warnings: list[str]
    errors: list[str]
    examples: dict[str, str]
    evaluation: "DataReport | None"
    ratings: dict[str, RatingCount] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether training would start: neither this data nor the evaluation data has an error."""
        return not self.errors and (self.evaluation is None or self.evaluation.ok)

    def __str__(self) -> str:
        figures = [*(("source", str(each)) for each in self.sources), *self._figures().items()]
        figures += [("attribute", f"{name}: {count}") for name, count in self.ratings.items()]
        lines = [self.name, *(f"  {label:24}{value}" for label, value in figures if value)]
        if self.examples:
            lines += ["", f"  The first rows, with the tokens that are trained on in {OPEN} {CLOSE}:"]
        for place, text in self.examples.items():
            lines += [f"  {place}", *(f"    {line}" for line in text.split("\n"))]
        notices = [*(f"  warning: {text}" for text in self.warnings), *(f"  error: {text}" for text in self.errors)]
        lines += ["", *notices] if notices else []
        text = "\n".join(printable(line).replace("\n", "\\n") for line in lines)
        return text if self.evaluation is None else f"{text}\n\n{self.evaluation}"

    def _figures(self) -> dict[str, str | None]:
        names = {0: "shortest", 50: "median", 90: "90th percentile", 99: "99th", 100: "longest"}
        overlong = f"{self.max_length or 0:,}; {self.overlong_rows:,} rows are longer"
        cut = f", and lose {self.cut_tokens:,} tokens" if self.cut_tokens else ""
        saved = f"saves {self.saved_share or 0:.0%} of the tokens of padded batches of {self.batch_size}"
        longer = f"{self.longer_is_chosen or 0:.1%} of comparisons"
        return {
            "layout": "; ".join(f"{name} ({count:,} rows)" for name, count in self.layouts.items()),
            "columns not read": short(self.unread_columns) if self.unread_columns else None,
            "rows": f"{self.rows:,}: {self.usable_rows:,} usable, {self.dropped_rows:,} dropped, {self.bad_rows:,} bad",
            "tokens in a row": ", ".join(f"{names[share]} {length:,}" for share, length in self.lengths.items()),
            "max_length": overlong + cut if self.max_length else "none",
            "identical pairs": None if self.longer_is_chosen is None else f"{self.identical_pairs:,}",
            "empty answers": f"{self.empty_answers:,}",
            "duplicates": f"{self.duplicates:,}",
            "prompts also in eval": None if self.prompts_in_eval is None else f"{self.prompts_in_eval:,}",
            "longer answer chosen": None if self.longer_is_chosen is None else longer,
            "each token once": None if self.saved_share is None else saved,
        }
