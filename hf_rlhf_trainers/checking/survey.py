"""One pass over a dataset, keeping a few numbers for each row and a sample of whole rows."""

import hashlib
import json
import random
from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np
from tqdm.auto import tqdm

from ..data.errors import printable
from ..data.fields import Row
from ..data.preprocess import Preprocessor
from ..data.processors.base import Encoded, RowProcessor
from ..data.processors.feedback import FeedbackProcessor
from ..data.processors.prompt import PromptProcessor
from ..data.processors.ratings import RatingsProcessor
from ..data.processors.sft import SFTProcessor
from ..data.ranking import Ranking, common_start
from ..data.ratings import RATINGS_COLUMN
from ..data.records import Content, Record
from ..data.rows import RowSource
from ..data.stats import PreprocessStats

SAMPLE_ROWS = 1024


class Survey:
    """Encodes every row of `source` as a trainer would, without stopping at a bad one.

    Attributes:
        stats: What was cut, dropped and bad.
        part_stats: The same for each source of a mix.
        formats: How many rows have each format.
        unread_columns: The columns that no format reads.
        lengths: Each readable row's longest sequence, in tokens, before any cut.
        identical_pairs: The indices of the rows in which a better and a worse response are the same.
        empty_answers: Those of the rows with a response that is empty or only white space.
        comparisons: The number of (better, worse) pairs.
        longer_wins: In how many of them the better one has more tokens, before any cut.
        ratings: For each attribute, the readable responses' ratings, with NaN for a missing one.
        first_rows: The first `shown_rows` usable rows, encoded, by index.
        sample: A uniform sample of the usable rows, encoded, in random order.
    """

    def __init__(self, source: RowSource, preprocessor: Preprocessor, shown_rows: int = 0) -> None:
        for part in source.members:
            preprocessor.for_source(part).options.columns.check(() if part.is_stream else part, part.name)
        self.source, self.stats, self.preprocessor = source, PreprocessStats(), preprocessor
        self.part_stats = [PreprocessStats() for _ in source.parts]
        self.formats: Counter[str] = Counter()
        self.unread_columns: dict[str, None] = {}
        self.lengths = array("q")
        self.comparisons = self.longer_wins = 0
        processor = preprocessor.processor
        attributes = processor.options.attributes if isinstance(processor, RatingsProcessor) else ()
        self.ratings = {name: array("d") for name in attributes}
        self.first_rows: dict[int, Row] = {}
        self.sample: list[Row] = []
        self._indices, self._row_keys, self._prompt_keys = array("q"), array("Q"), array("Q")
        self.identical_pairs, self.empty_answers, self._random = array("q"), array("q"), random.Random(0)

        total = None if source.is_stream else len(source.rows)
        title = printable(f"Checking {source.name}")
        bar = tqdm(preprocessor.outcomes(source), title, total, leave=False, disable=None, unit=" rows")
        for index, (row, encoded) in enumerate(bar):
            self.stats.add(encoded)
            if source.parts:
                self.part_stats[source.rows.locate(index)[0]].add(encoded)
            if encoded.lengths:
                self.lengths.append(max(encoded.lengths))
            if encoded.row:
                self._describe(row, encoded, index)
            if encoded.row and not encoded.drop_reason:
                if len(self.sample) < SAMPLE_ROWS:
                    self.sample.append(encoded.row)
                elif (slot := self._random.randrange(self.stats.usable_rows)) < SAMPLE_ROWS:
                    self.sample[slot] = encoded.row
                self.first_rows |= {index: encoded.row} if len(self.first_rows) < shown_rows else {}
        self._random.shuffle(self.sample)

    @property
    def duplicates(self) -> np.ndarray:
        """The indices of the rows that repeat an earlier row."""
        _, first_occurrences = np.unique(np.asarray(self._row_keys), return_index=True)
        return np.delete(np.asarray(self._indices), first_occurrences)

    def prompts_also_in(self, other: "Survey") -> np.ndarray:
        """The indices of the rows whose prompt `other` has too. Rows without a prompt are compared whole."""
        return np.asarray(self._indices)[np.isin(self._prompt_keys, other._prompt_keys)]

    def _describe(self, row: Row, encoded: Encoded, index: int) -> None:
        processor = self.preprocessor.processor
        record = _token_record(row, processor) if processor.is_tokenized(row) else processor.read(row)
        self.formats[record.format] += 1
        self.unread_columns |= dict.fromkeys(record.other_columns)
        for attribute, values in enumerate(self.ratings.values()):
            values.extend(ratings[attribute] for ratings in encoded.row[RATINGS_COLUMN])

        wholes = record.wholes()
        prompt, answers = (record.prompt, record.responses) if record.format == "tokenised" else record.split()
        if "input_ids" not in encoded.row:
            self._compare(encoded, wholes, index)
        if any(map(_is_empty, answers)):
            self.empty_answers.append(index)
        self._indices.append(index)
        boundary = prompt if record.format == "tokenised" else False
        self._row_keys.append(_key([wholes, boundary, record.scores, record.template_options]))
        stripped = prompt.strip() if isinstance(prompt, str) else prompt
        self._prompt_keys.append(_key(stripped if prompt else wholes))

    def _compare(self, encoded: Encoded, wholes: Sequence[object], index: int) -> None:
        ranking, lengths = Ranking.from_row(encoded.row), encoded.lengths
        # Tokens show where a template makes two texts the same, but only in a row that was not cut.
        sides = ranking.sequences if tuple(map(len, ranking.sequences)) == lengths else wholes
        if any(sides[a] == sides[b] for a, b in ranking.comparisons()):
            self.identical_pairs.append(index)
        wins = [lengths[a] > lengths[b] for a, b in ranking.comparisons()]
        self.comparisons, self.longer_wins = self.comparisons + len(wins), self.longer_wins + sum(wins)


def _token_record(row: Row, processor: RowProcessor) -> Record:
    """A tokenised row as a record whose prompt and responses are lists of ids."""
    if isinstance(processor, SFTProcessor):
        prompt, answer = processor.read_tokenized(row)
        return Record(prompt, (answer,), format="tokenised")
    ranking = Ranking.from_row(processor.as_ranking(row) if isinstance(processor, FeedbackProcessor) else row)
    if isinstance(processor, PromptProcessor):
        return Record(ranking.sequences[0], (), format="tokenised")
    first, *others = ranking.sequences
    shared = min((common_start(first, other) for other in others if other != first), default=0)
    scores = tuple(-float(rank) for rank in ranking.ranks)
    return Record(first[:shared], tuple(ids[shared:] for ids in ranking.sequences), scores, format="tokenised")


def _is_empty(answer: Content | list[int]) -> bool:
    if isinstance(answer, str):
        return not answer.strip()
    replies = (entry for entry in answer if isinstance(entry, dict) and entry["role"] == "assistant")
    return not answer or any(not reply["content"].strip() and "tool_calls" not in reply for reply in replies)


def _key(value: object) -> int:
    text = json.dumps(value, sort_keys=True, default=str)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
