"""Scoring a dataset. Tokenising is a separate step, so that bad rows show for every model before scoring starts."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from ..data.chat.messages import message
from ..data.errors import DataError, printable
from ..data.fields import Row, texts_in
from ..data.preprocess import Preprocessor
from ..data.processors.reward import ScoringProcessor
from ..data.ranking import Ranking
from ..data.records import Content
from ..data.rows import RowSource
from ..data.stats import PreprocessStats
from ..errors import ScoreError
from ..forward.hooks import exclusively
from ..introspection import row_limits
from ..models.scorer import RewardScorer
from .examples import Example, Examples, Part

logger = logging.getLogger(__name__)

Scorer = RewardScorer | Callable[[list[Content]], Sequence[float]]

_RESPONSES_AT_A_TIME = 256


class Inputs(NamedTuple):
    """What one scorer is given.

    Attributes:
        wholes: For each row, its prompt joined with each response: token ids, or for a function texts or messages.
        lengths: [responses] their lengths before any cut.
        unit: What those count.
        notes: What was done to the rows, such as cutting them.
    """

    wholes: list[Sequence[Part]]
    lengths: np.ndarray
    unit: str
    notes: list[str]


def prepare(scorer: Scorer, examples: Examples, name: str) -> Inputs:
    """Tokenise every row as training does, and log what became of them."""
    if not isinstance(scorer, RewardScorer):
        return _as_text(examples, name)
    has_template = scorer.tokenizer.chat_template is not None
    chats = [_as_chat(each) if has_template else None for each in examples.items]
    source = RowSource(examples.name, [chat or each.renamed for chat, each in zip(chats, examples.items, strict=True)])
    processor = ScoringProcessor(scorer.tokenizer, row_limits(scorer.model, scorer.tokenizer, scorer.max_length))
    wholes: list[Sequence[Part]] = []
    lengths, stats = list[int](), PreprocessStats()
    with exclusively(scorer.model):
        for example, (_, encoded) in zip(examples.items, Preprocessor(processor).outcomes(source), strict=True):
            if encoded.error:
                raise DataError(f"{example.place}: {encoded.error}.")
            stats.add(encoded)
            wholes.append(Ranking.from_row(encoded.row).sequences)
            lengths += encoded.lengths
    notes = stats.findings(processor.limits.max_length, dropped_are_kept=True)
    if count := sum(chat is not None for chat in chats):
        notes.append(f"{count} of {stats.rows} rows go through the chat template, as RewardBench 2 prescribes")
    if notes:
        logger.warning(printable(f"{examples.name}, for {name}: {'; '.join(notes)}."))
    return Inputs(wholes, np.array(lengths), "tokens", notes)


def score(scorer: Scorer, inputs: Inputs, examples: Examples, name: str) -> np.ndarray:
    """[responses] the scores, a few rows at a time."""
    call: Callable[..., Sequence[float]] = scorer.score_ids if isinstance(scorer, RewardScorer) else scorer
    scores, size = [], max(_RESPONSES_AT_A_TIME * len(inputs.wholes) // len(inputs.lengths), 1)
    with tqdm(desc=printable(name), total=len(inputs.wholes), unit=" rows", leave=False, disable=None) as bar:
        for start in range(0, len(inputs.wholes), size):
            rows = inputs.wholes[start : start + size]
            wholes = [whole for row in rows for whole in row]
            scores.append(found := np.array([float(each) for each in call(wholes)]))
            if len(found) != len(wholes):
                raise ScoreError(f"{name} gave {len(found)} scores for {len(wholes)} inputs.")
            if not (is_finite := np.isfinite(found)).all():
                row = np.searchsorted(examples.starts, examples.starts[start] + is_finite.argmin(), side="right") - 1
                raise ScoreError(
                    f"{examples.items[row].place}: the score of {name} is not finite. Its weights have diverged, or "
                    "overflow in this dtype."
                )
            bar.update(len(rows))
    return np.concatenate(scores)


def _as_chat(example: Example) -> Row | None:
    """The benchmark's own rows hold a user's question and bare answers, which are not meant to be joined as text."""
    if example.is_rewardbench and "num_correct" in example.row and isinstance(example.renamed.get("prompt"), str):
        return {**example.renamed, "prompt": [message("user", example.renamed["prompt"])]}
    return None


def _as_text(examples: Examples, name: str) -> Inputs:
    wholes: list[Sequence[Part]] = []
    for example in examples.items:
        if example.record is None:
            raise DataError(f"{example.place}: it holds token ids, and {name} is a function of texts.")
        wholes.append(example.record.wholes())
    lengths = [sum(map(len, texts_in(whole))) for row in wholes for whole in row]
    return Inputs(wholes, np.array(lengths), "characters", [])
