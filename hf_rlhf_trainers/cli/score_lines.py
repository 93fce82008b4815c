"""The lines that `hf-rlhf score` writes for each row, and its final summary."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count, dropwhile, islice, repeat
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, TypedDict

from ..data.answer_columns import AnswerColumns
from ..data.columns import KNOWN_COLUMNS
from ..data.errors import DataError, naming_row, printable, short
from ..data.fields import Row, plain_name
from ..data.options import DataOptions
from ..data.predictions import has_responses, read_prediction
from ..data.preprocess import Preprocessor
from ..data.processors.base import Limits
from ..data.processors.reward import ScoringProcessor, is_prediction
from ..data.ranking import Ranking
from ..data.records import Record
from ..data.rows import RowSource
from ..data.selection import best_first, kept_order, training_row
from ..introspection import row_limits
from ..metrics.best_of_n import best_of_n
from ..metrics.output_files import scores_row
from ..models.scorer import RewardScorer, check_finite
from .jobs import Job, Result
from .usage import UsageError, nearest

_BATCHES_AT_A_TIME = 4  # Enough to batch similar rows together, and few enough for results to come soon.
_RESERVED = {*KNOWN_COLUMNS, "functions", "predict"}  # A trainer, or this command, would read a column of such a name.


class Note(TypedDict):
    """For the summary: a row's scores, its kind, whether its best sample was cut off, and its dropped columns."""

    scores: list[float]
    is_pair: bool
    is_cut: bool
    left_out: list[str]


class _Input(NamedTuple):
    number: int
    ranking: Ranking
    row: Row
    record: Record | None


@dataclass(frozen=True)
class ScoreLines:
    """Builds the output for the rows of `source`. Creating it checks `keep` and `keep_columns` against the data.

    Attributes:
        keep: `best`, `pair` or `all` for rows to train on, or None for scores.
        keep_columns: The input's columns to copy. An empty list is all of them.
    """

    source: RowSource
    options: DataOptions
    keep: str | None
    keep_columns: list[str] | None

    def __post_init__(self) -> None:
        if self.keep_columns:
            found = dict.fromkeys(name for row in self.source if isinstance(row, Mapping) for name in row)
            for name in self.keep_columns:
                if name not in found:
                    advice = nearest(name, found) or f" It has {short(list(found))}."
                    raise UsageError(f"{self.source.name} has no column {name!r} to keep.{advice}")
        if self.keep in ("pair", "all") and all(len(record.responses) == 1 for record in self._records()):
            raise UsageError(
                f"--keep {self.keep} needs several responses to a prompt, and each row of {self.source.name} has one. "
                "Sample them with hf-rlhf predict --num_return_sequences."
            )

    def write(self, job: Job, scorer: RewardScorer, quiet: bool) -> list[Note]:
        """Score the rows that `job` has left. It returns every row's note."""
        processor = ScoringProcessor(scorer.tokenizer, row_limits(scorer.model, scorer.tokenizer, scorer.max_length))
        preprocessor = Preprocessor(processor, self.options, keep_every_row=True, quiet=quiet)
        if isinstance(job.output, Path):  # A job cannot resume on corrected data, so find bad rows first.
            deque(preprocessor.encode_rows(self.source), maxlen=0)
            deque(self._records() if self.keep else (), maxlen=0)
            preprocessor = replace(preprocessor, quiet=True)
        rankings = map(Ranking.from_row, preprocessor.encode_rows(self.source))
        rows = map(_Input, count(), rankings, self.source, self._records() if self.keep else repeat(None))

        def work(indices: range) -> Iterator[Result]:
            chunk = []
            try:
                for each in islice(dropwhile(lambda each: each.number < indices.start, rows), len(indices)):
                    chunk.append(each)
            except DataError:
                yield from self._results(scorer, chunk)  # So that the output ends just where the bad row is.
                raise
            yield from self._results(scorer, chunk)

        notes = job.run(work, _BATCHES_AT_A_TIME * scorer.batch_size, "Scoring")
        if not preprocessor.quiet:
            deque(rows, maxlen=0)  # It reports what was cut once it ends.
        return notes

    def _results(self, scorer: RewardScorer, chunk: list[_Input]) -> Iterator[Result]:
        rated = scorer.rate_ids([ids for each in chunk for ids in each.ranking.sequences])
        all_scores, all_ratings = iter(rated[0]), iter(rated[1])
        for index, ranking, row, record in chunk:
            check_finite(scores := list(islice(all_scores, len(ranking.ranks))), self.source, index)
            ratings = list(islice(all_ratings, len(scores)))
            stopped = row.get("stopped") if has_responses(row) else None
            is_cut = isinstance(stopped, list) and stopped[best_first(scores)[0] :][:1] == [False]
            note = Note(scores=scores, is_pair=self._is_pair(row, ranking), is_cut=is_cut, left_out=[])
            if self.keep is None or record is None:
                yield Result([self._scores_line(row, scores, ratings, note["is_pair"])], note)
            else:
                lines, note["left_out"] = self._training_lines(row, record, scores, self.keep, scorer.attribute_weights)
                yield Result(lines, note)

    def _is_pair(self, row: Row, ranking: Ranking) -> bool:
        """Whether the row is a preference pair. Two `responses` count as one only without the `--keep` options."""
        are_samples = row.get("responses") is not None and (self.keep or self.keep_columns is not None)
        return ranking.ranks == [0, 1] and not (are_samples or is_prediction(row))

    def _scores_line(self, row: Row, scores: list[float], ratings: list[dict[str, float]], is_pair: bool) -> Row:
        line: Row = scores_row(scores, [0, 1] if is_pair else [])
        attributes = {"attributes": ratings if ratings[1:] else ratings[0]} if ratings[0] else {}
        if is_prediction(row):  # `predict` is the first sample.
            line = {"score": scores[0], **({"scores": scores} if len(scores) > 1 else {})}
        elif self.keep_columns is None:
            return {**line, **attributes}
        elif is_pair:  # Those names are the texts'.
            line = {f"score_{side}": score for side, score in line.items()}
        return _joined({name: row[name] for name in self.keep_columns or row if name in row}, {**line, **attributes})

    def _training_lines(
        self, row: Row, record: Record, scores: list[float], keep: str, attributes: Collection[str]
    ) -> tuple[list[Row], list[str]]:
        """The row to train on, if there is one, and the columns left out of it for describing other responses."""
        if (line := training_row(record, scores, keep)) is None:
            return [], []
        others = read_prediction(row).other_columns if has_responses(row) else record.other_columns
        names = self.keep_columns or [name for name in others if plain_name(name) not in _RESERVED]
        pairs = (pair for part in self.source.members for pair in (part.columns or self.options.columns).pairs)
        is_renamed = any(target in ("chosen", "rejected", "responses") for target, _ in pairs)
        answers = AnswerColumns(row, record, kept_order(scores, keep), keep, attributes, is_renamed)
        columns: dict[str, object] = {}
        stale = []
        for name in filter(row.__contains__, names):
            moved = None if plain_name(name) in _RESERVED else answers.moved(name)
            stale += [name] * (moved is None)
            columns |= moved or ({name: row[name]} if self.keep_columns else {})
        if self.keep_columns:  # Those that were asked for stay, under a name that no trainer reads.
            return [_joined(columns, line, {*map(plain_name, stale)})], []
        return [_joined(columns, line)], stale

    def _records(self) -> Iterator[Record]:
        read = ScoringProcessor(None, Limits()).read
        for part in self.source.members:
            for index, row in enumerate(part):
                with naming_row(part.place(index)):
                    if isinstance(row, DataError):
                        raise row
                    record = read((part.columns or self.options.columns)(row))
                yield record


def summary(notes: list[Note], keep: str | None) -> str:
    """The best-of-N table if rows have several responses, notes on what was left out, and the totals."""
    pairs = [note["scores"] for note in notes if note["is_pair"]]
    others = [note["scores"] for note in notes if not note["is_pair"]]
    lines, curve = [], best_of_n(others)
    if curve:
        shown = [n for n in curve if n.bit_count() == 1 or n == len(curve)]
        lines += ["    N  Expected best score", *(f"{n:5}  {curve[n]:19.4f}" for n in shown)]
    tied = sum(min(note["scores"]) == max(note["scores"]) for note in notes)
    if keep == "pair" and tied:
        lines.append(f"Left out {tied:,} of {len(notes):,} rows, in which no response scores higher than another.")
    if keep and (cut := sum(note["is_cut"] for note in notes)):
        lines.append(f"In {cut:,} of {len(notes):,} rows the best response was cut off by the length limit.")
    if keep == "best" and (single := sum(len(note["scores"]) == 1 for note in notes)):
        lines.append(
            f"{single:,} of {len(notes):,} rows have only one response, which is kept however low it scores. "
            "To choose among answers, put a prompt's answers into one row, as `responses`."
        )
    if names := dict.fromkeys(name for note in notes for name in note["left_out"]):
        lines.append(
            printable(f"Left out columns that may describe other answers than those kept: {', '.join(names)}. ")
            + "--keep_columns NAME copies one as input_NAME."
        )
    totals = f"Scored {len(notes):,} rows."
    if others:
        totals += f" The mean score is {fmean(map(fmean, others)):.4f}."
    if pairs:
        totals += (
            f" The chosen response wins {fmean(chosen > rejected for chosen, rejected in pairs):.1%} of the pairs."
        )
    return "\n".join([*lines, totals])


def _joined(columns: Row, line: Row, reserved: Collection[str] = ()) -> Row:
    """The input's `columns`, and then `line`. A column whose name is taken or `reserved` becomes `input_<name>`."""
    kept = {}
    for name, value in columns.items():
        if name in line and line[name] == value:
            continue
        if name in line or plain_name(name) in reserved:
            while name in columns:
                name = f"input_{name}"
        kept[name] = value
    return {**kept, **line}
