"""The rows that models are judged on, read and checked before any model loads."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..data.columns import ColumnMapping
from ..data.errors import DataError
from ..data.fields import Row
from ..data.groups import check_group_column, group_of
from ..data.options import DataOptions
from ..data.processors.base import Limits, other_columns_hint
from ..data.processors.reward import ScoringProcessor, is_prediction
from ..data.ranking import Ranking, is_tokenized, shared_start
from ..data.records import Content, Record
from ..data.rows import RowSource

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
        ranks: [K], where 0 is best. All are 0 for samples, which nobody has compared.
    """

    place: str
    row: Row
    renamed: Row
    record: Record | None
    prompt: Part
    responses: Sequence[Part]
    ranks: np.ndarray

    @property
    def is_rewardbench(self) -> bool:
        """Whether it has RewardBench 2's lists of chosen and of rejected responses."""
        return self.record is not None and self.record.format == "RewardBench 2"


class Examples:
    """A dataset, with its comparisons as indices into a flat array of all its responses.

    Attributes:
        items: Its rows.
        prompts: [rows] a number that rows with the same prompt share.
        groups: For each value of the column `group_by`, the indices of its rows.
        starts: [rows + 1] where each row's responses start.
        better: [comparisons] the better response of each. Those of one row are adjacent.
        worse: [comparisons] the worse one.
        owners: [comparisons] its row.
        candidates: For each prompt with several responses to pick from, those responses.
    """

    def __init__(self, source: RowSource, options: DataOptions, group_by: str | None = None) -> None:
        self.name, self.group_by = source.name, group_by
        self.items = [example for part in source.members for example in _read_source(part, options)]
        if not self.items:
            raise DataError(f"{self.name} has no rows.")
        if group_by is not None:
            check_group_column((each.row for each in self.items), group_by, self.name)

        numbers: dict[str, int] = {}
        keys = (repr(each.prompt or sorted(map(repr, each.responses))) for each in self.items)
        self.prompts = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
        self.starts = np.cumsum([0, *(len(each.ranks) for each in self.items)])
        pairs = [np.argwhere(each.ranks[:, None] < each.ranks) for each in self.items]
        self.owners = np.repeat(np.arange(len(pairs)), [len(each) for each in pairs])
        self.better, self.worse = np.concatenate(pairs).T + self.starts[self.owners]

        groups, singles = defaultdict(list), defaultdict(list)
        self.candidates: list[Sequence[int]] = []
        for index, example in enumerate(self.items):
            if group_by is not None:
                groups[group_of(example.row, group_by)].append(index)
            if len(example.ranks) > 1:
                self.candidates.append(range(self.starts[index], self.starts[index + 1]))
            elif example.prompt:
                singles[self.prompts[index]].append(self.starts[index])
        self.groups = {name: np.array(groups[name]) for name in sorted(groups)}
        self.candidates += [each for each in singles.values() if len(each) > 1]
        if not self.candidates:
            raise DataError(
                f"{self.name} has one response to each prompt, so there is nothing to compare; expected chosen + "
                "rejected, or responses. To score single texts, use `hf-rlhf score`."
            )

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


def _read_source(source: RowSource, options: DataOptions) -> list[Example]:
    if source.weight != 1:
        raise DataError(f"{source.name} has a weight, and an evaluation counts each row once; leave it out.")
    rows, columns, examples = list(source), source.columns or options.columns, []
    columns.check(rows, source.name)
    for index, row in enumerate(rows):
        try:
            examples.append(_read_row(row, columns, source.place(index)))
        except DataError as error:
            raise DataError(f"{source.place(index)}: {error}.") from None
    return examples


def _read_row(row: Row | DataError, columns: ColumnMapping, place: str) -> Example:
    if isinstance(row, DataError):
        raise row
    if is_tokenized(renamed := columns(row)):
        ranking = Ranking.from_row(renamed)
        end = shared_start(ranking.sequences)
        prompt, responses = ranking.sequences[0][:end], [ids[end:] for ids in ranking.sequences]
        return Example(place, row, renamed, None, prompt, responses, np.array(ranking.ranks))
    record = ScoringProcessor(None, Limits()).read(renamed)
    if not record.responses:
        raise DataError(f"it has a prompt but no response to score{other_columns_hint(record)}")
    scores = [0.0] * len(record.responses) if is_prediction(renamed) else record.scores
    ranks = Ranking.from_scores([[]] * len(record.responses), scores, 0.0).ranks
    prompt, parts = record.split()
    if record.is_conversation:  # Whole conversations still start with their prompt.
        parts = [whole[len(prompt) :] for whole in record.wholes()]
    return Example(place, row, renamed, record, prompt, parts, np.array(ranks))
