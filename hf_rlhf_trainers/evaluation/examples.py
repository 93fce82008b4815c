"""The rows that models are judged on, read and checked before any model loads."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..data.columns import ColumnMapping
from ..data.errors import DataError, naming_row, printable
from ..data.fields import Row
from ..data.groups import check_group_column, group_of
from ..data.layouts import ULTRAFEEDBACK
from ..data.options import DataOptions
from ..data.predictions import given_scores
from ..data.processors.base import Limits, other_columns_hint
from ..data.processors.ratings import find_attributes
from ..data.processors.reward import ScoringProcessor, is_prediction
from ..data.ranking import Ranking, common_start, is_tokenized, prompt_ids, read_scores, shared_start
from ..data.records import Content, Record
from ..data.rows import RowSource
from .ratings import Weighting, unused_numbers

logger = logging.getLogger(__name__)

Part = Content | list[int]


@dataclass(frozen=True, eq=False)
class Example:
    """One row.

    Attributes:
        place: Its file and its number there.
        row: Its columns as they came.
        renamed: Its columns under the formats' names.
        record: What was read from those, or None for token ids.
        prompt: What its responses start with. It is empty if they share no prompt.
        responses: What each adds to that.
        key: A string that is equal for rows with the same prompt.
        ranks: [K], where 0 is best. All are 0 for samples, which nobody has compared.
        labels: [K] each response's score or weighted rating in the data, or None.
        unused: Numeric columns that look like ratings, but were not used to rank the responses.
    """

    place: str
    row: Row
    renamed: Row
    record: Record | None
    prompt: Part
    responses: Sequence[Part]
    key: str
    ranks: np.ndarray
    labels: Sequence[float] | None
    unused: Sequence[str]

    @property
    def is_rewardbench(self) -> bool:
        """Whether it has RewardBench 2's lists of chosen and of rejected responses."""
        return self.record is not None and self.record.format == "RewardBench 2"


class Examples:
    """A dataset, with its comparisons as indices into a flat array of all its responses.

    Attributes:
        items: Its rows, but for those whose numbers are in `skipped`.
        notes: What was done to the rows, whichever model reads them.
        prompts: [rows] a number that rows with the same prompt share.
        starts: [rows + 1] where each row's responses start.
        rows: [responses] each one's row.
        labels: [responses] each one's score or weighted rating in the data, or NaN.
        merits: [responses] higher is better among the candidates for a prompt, and NaN is not compared.
        candidates: The responses to pick from: those of one row, or the single ones of rows that share a prompt.
        better: [comparisons] the better response of each. Those among the same candidates are adjacent.
        worse: [comparisons] the worse one.
        contests: [comparisons] the index of its candidates.
        owners: [comparisons] the row of its better response.
        groups: For each value of the column `group_by`, the comparisons in which both responses have it.
    """

    def __init__(
        self, source: RowSource, options: DataOptions, group_by: str | None, weights: Sequence[Mapping[str, float]]
    ) -> None:
        self.name, self.group_by, weighting = source.name, group_by, Weighting(weights)
        read = [example for part in source.members for example in _read_source(part, options, weighting)]
        self.items = [each for each in read if each is not None]
        self.skipped = [index for index, each in enumerate(read) if each is None]
        self.notes: list[str] = []
        if self.skipped:
            self.notes.append(f"{len(self.skipped)} of {len(read)} rows have no completions, and are left out")
        if unused := sorted({column for each in self.items for column in each.unused}):
            self.notes.append(f"responses without `scores` are taken as best first, ignoring `{'`, `'.join(unused)}`")
        if not self.items:
            raise DataError(f"{self.name} has no rows{' with completions' * bool(read)}.")

        numbers: dict[str, int] = {}
        self.prompts = np.array([numbers.setdefault(each.key, len(numbers)) for each in self.items])
        self.starts = np.cumsum([0, *(len(each.ranks) for each in self.items)])
        self.rows = np.repeat(np.arange(len(self.items)), np.diff(self.starts))
        self.labels = np.concatenate([each.labels or [np.nan] * len(each.ranks) for each in self.items])

        self.candidates: list[np.ndarray] = []
        singles = defaultdict(list)
        for example, start in zip(self.items, self.starts, strict=False):
            if len(example.ranks) > 1:
                self.candidates.append(start + np.arange(len(example.ranks)))
            elif example.prompt:
                singles[example.key].append(start)
        shared = [np.array(each) for each in singles.values() if len(each) > 1]
        self.candidates += shared
        if shared and not self._label_by_ratings(shared, weighting):
            names = find_attributes(source, options.columns)  # As for a new model of these ratings.
            self._label_by_ratings(shared, Weighting([{name: 1 / len(names) for name in names}]))
        is_single = np.diff(self.starts)[self.rows] == 1
        self.merits = np.where(is_single, self.labels, -np.concatenate([each.ranks for each in self.items]))

        if group_by is not None:
            check_group_column((each.row for each in self.items), group_by, self.name)
        if not self.candidates:
            raise DataError(
                f"{self.name} has one response to each prompt, so there is nothing to compare; expected chosen + "
                "rejected, or responses. To score single texts, use `hf-rlhf score`."
            )
        pairs = [own[np.argwhere(self.merits[own, None] > self.merits[own])] for own in self.candidates]
        self.contests = np.repeat(np.arange(len(pairs)), [len(each) for each in pairs])
        self.better, self.worse = np.concatenate(pairs).T
        self.owners = self.rows[self.better]
        self.groups = {} if group_by is None else self._groups(group_by)
        if self.notes:
            logger.warning(printable(f"{self.name}: {'; '.join(self.notes)}."))

    def by_row(self, values: np.ndarray) -> list[np.ndarray]:
        """`values` [responses] as an array for each row."""
        return np.split(values, self.starts[1:-1])

    def gaps(self, values: np.ndarray) -> np.ndarray:
        """[comparisons] by how much the better response is ahead in `values` [responses]."""
        return values[self.better] - values[self.worse]

    def by_prompt(self, values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sum and the number of `values` for each prompt that has any, given the row of each value."""
        _, prompts = np.unique(self.prompts[rows], return_inverse=True)
        return np.bincount(prompts, values), np.bincount(prompts)

    def _label_by_ratings(self, shared: Sequence[np.ndarray], weighting: Weighting) -> bool:
        """Label the rated ones among single responses that share a prompt, and return whether there are any."""
        has_any = False
        for own in shared:
            rated: dict[int, Sequence[float]] = {}
            for response in own:
                example = self.items[self.rows[response]]
                if example.labels is None and not is_prediction(example.renamed):  # Its columns rate the reference.
                    with naming_row(example.place):
                        rated |= dict(zip([response], weighting.ratings(example.renamed), strict=False))
            if rated:
                self.labels[list(rated)], has_any = weighting.labels(list(rated.values())), True
        if has_any:
            self.notes.append(f"rows that share a prompt are compared by their ratings, with the weights {weighting}")
        return has_any

    def _groups(self, column: str) -> dict[str, np.ndarray]:
        names, groups = [group_of(each.row, column) for each in self.items], defaultdict(list)
        for index, (better, worse) in enumerate(zip(self.owners, self.rows[self.worse], strict=True)):
            if names[better] == names[worse]:
                groups[names[better]].append(index)
        if across := len(self.owners) - sum(map(len, groups.values())):
            self.notes.append(
                f"{across} of {len(self.owners)} comparisons are of rows that differ in `{column}`, and are in no group"
            )
        elif not groups:
            self.notes.append(f"there is no accuracy to give for each `{column}`")
        return {name: np.array(groups[name]) for name in sorted(groups)}


def _read_source(source: RowSource, options: DataOptions, weighting: Weighting) -> list[Example | None]:
    if source.weight != 1:
        raise DataError(f"{source.name} has a weight, and an evaluation counts each row once; leave it out.")
    rows, columns, examples = list(source), source.columns or options.columns, []
    columns.check(rows, source.name)
    for index, row in enumerate(rows):
        with naming_row(place := source.place(index)):
            examples.append(_read_row(row, columns, place, weighting))
    return examples


def _read_row(row: Row | DataError, columns: ColumnMapping, place: str, weighting: Weighting) -> Example | None:
    """Read one row. Return None for an UltraFeedback row without completions, which the published dataset has."""
    if isinstance(row, DataError):
        raise row
    prompt: Part
    parts: Sequence[Part]
    if is_tokenized(renamed := columns(row)):
        record, wholes, given = None, Ranking.from_row(renamed).sequences, prompt_ids(renamed)
        is_given = bool(given) and all(ids[: len(given)] == given for ids in wholes)
        end = len(given) if is_given else shared_start(wholes)
        prompt, parts = wholes[0][:end], [ids[end:] for ids in wholes]
        is_listed = renamed.get("responses_ids") is not None
        labels = read_scores(renamed, len(wholes)) if is_listed else None
    else:
        record = ScoringProcessor(None, Limits()).read(renamed)
        if not record.responses and record.format == ULTRAFEEDBACK.name:
            return None
        if not record.responses:
            raise DataError(f"it has a prompt but no response to score{other_columns_hint(record)}")
        wholes, (prompt, parts), is_given = record.wholes(), record.split(), bool(record.prompt)
        if record.is_conversation:  # Whole conversations still start with their prompt.
            parts = [whole[len(prompt) :] for whole in wholes]
            # Those that already differ in their first question share at most a system message.
            is_given = bool(prompt) and (_has_question(prompt) or not any(map(_has_question, parts)))
        is_listed = renamed.get("responses") is not None and renamed.get("chosen") is None
        labels = given_scores(renamed, len(wholes)) if is_prediction(renamed) else record.scores

    are_samples, unused = is_prediction(renamed) and record is not None, list[str]()
    if labels is None and is_listed and len(wholes) > 1 and not are_samples:
        labels = weighting.labels(weighting.ratings(renamed))
        unused = unused_numbers(renamed) if labels is None else []
    ranks = Ranking.from_scores(wholes, labels or ([0.0] * len(wholes) if are_samples else None), 0.0).ranks
    key = repr(prompt) if is_given else _key_of_wholes(wholes)
    return Example(place, row, renamed, record, prompt, parts, key, np.array(ranks), labels, unused)


def _has_question(turns: Part) -> bool:
    return any(isinstance(turn, dict) and turn["role"] == "user" for turn in turns)


def _key_of_wholes(wholes: Sequence[Part]) -> str:
    """Unrelated rows may open alike, with a heading or a BOS token, so only a long common start is a prompt."""
    end = common_start(*wholes)
    return repr(wholes[0][:end] if end > 1 and 2 * end >= min(map(len, wholes)) else sorted(map(repr, wholes)))
