"""Pairs as TRL's `DPOTrainer` tokenises, drops and cuts them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar

from datasets import IterableDataset
from torch import Tensor
from transformers.data.data_collator import DataCollator

from ..data.collators import SFTDataCollator
from ..data.errors import DataError
from ..data.fields import Row
from ..data.ranking import common_start
from ..introspection import Model
from ..kernels.cross_entropy import IGNORE_INDEX
from ..trainers.components.data_kinds import RewardPipeline
from ..trainers.components.pipeline import Sources, Split
from .rows import Dataset, as_lists, first_row, kept, mapped
from .tokenizing import RowTokenizer, TrlPipeline

logger = logging.getLogger(__name__)

_SIDES = ("chosen", "rejected")
_IDS = ("prompt_ids", "chosen_ids", "rejected_ids")


@dataclass
class PairCollator:
    """Gives n pairs as `input_ids`, `attention_mask` and `completion_mask` [2n, width], chosen rows first.

    Each side is cut to `max_length` by itself, so with `keep_end` the two may keep different parts of their prompt.
    """

    pad_token_id: int | None
    max_length: int | None = None
    truncation_mode: str = "keep_start"
    pad_to_multiple_of: int | None = None

    def __call__(self, features: Sequence[Row]) -> dict[str, Tensor]:
        return self.pad([(row["prompt_ids"], row[f"{side}_ids"]) for side in _SIDES for row in features])

    def pad(self, sequences: Sequence[tuple[Sequence[int], Sequence[int]]]) -> dict[str, Tensor]:
        """The same three tensors, with a row for each prompt and its response."""
        collate = SFTDataCollator(pad_token_id=self.pad_token_id, pad_to_multiple_of=self.pad_to_multiple_of)
        batch = collate([self._row(*each) for each in sequences])
        batch["completion_mask"] = (batch.pop("labels") != IGNORE_INDEX).long()
        return batch

    def _row(self, prompt: Sequence[int], response: Sequence[int]) -> Row:
        limit = self.max_length
        part = slice(-limit, None) if limit and self.truncation_mode == "keep_end" else slice(limit)
        return {"input_ids": [*prompt, *response][part], "labels": [*[IGNORE_INDEX] * len(prompt), *response][part]}


class PairPipeline(TrlPipeline, RewardPipeline):
    """Gives rows `prompt_ids`, `chosen_ids` and `rejected_ids`, which stay whole until a collator cuts them."""

    collator_class: ClassVar[type] = PairCollator
    learns_labels = True
    args: Any

    def open(self, dataset: object, name: str) -> Sources:
        if self.args.precompute_ref_log_probs and isinstance(dataset, IterableDataset):
            raise ValueError(f"precompute_ref_log_probs is not supported with IterableDataset, and `{name}` is one.")
        return super().open(dataset, name)

    def prepare(self, dataset: Dataset, split: Split) -> Dataset:
        dataset, args = as_lists(dataset), self.args
        if {*_SIDES} <= (columns := first_row(dataset).keys()):
            dataset = mapped(dataset, partial(_tokenized, tokenizer=self.row_tokenizer), args)
        elif not {*_IDS} <= columns:
            raise DataError(f"A row needs `chosen` and `rejected`, or {', '.join(_IDS)}; it has {sorted(columns)}.")
        return dataset if args.truncation_mode == "keep_end" else self.with_room(dataset, split)

    def with_room(self, dataset: Dataset, split: Split) -> Dataset:
        """Without the rows in which no token of a response fits after the prompt."""
        if (limit := self.args.max_length) is None or split == "test":
            return dataset
        reason = f"the prompt alone fills max_length={limit}"
        return kept(dataset, partial(_leaves_room, limit=limit), self.args, reason)

    def collated_columns(self) -> Mapping[str, str]:
        return {name: name for name in _IDS}

    def default_collator(self, model: Model) -> DataCollator:
        pad_token_id = getattr(self.tokenizer, "pad_token_id", None)
        mode = getattr(self.args, "truncation_mode", "keep_start")  # KTO's config has none.
        return self.collator_class(pad_token_id, self.args.max_length, mode, self.width_multiple)

    def holds_text_alone(self, model: Model) -> bool:
        return True


def _tokenized(row: Row, tokenizer: RowTokenizer) -> Row:
    parts = {} if "prompt" in row else with_prompt(row["chosen"], row["rejected"])
    return {**parts, **divided_ids({**row, **parts}, tokenizer, _SIDES, warns=not parts)}


def divided_ids(row: Row, tokenizer: RowTokenizer, columns: Sequence[str], warns: bool = True) -> Row:
    """`prompt_ids`, and `<column>_ids` for each of the responses in these `columns`."""
    if row["prompt"] in (None, []):
        raise DataError("A row has no `prompt`, or its two conversations differ from their first message on.")
    wholes = {column: tokenizer.whole(row, column)["input_ids"] for column in columns}
    start = common_start(prompt := tokenizer.prompt_ids(row), *wholes.values())
    if start < len(prompt) and warns:
        warn_of_boundary()
    return {"prompt_ids": prompt[:start]} | {f"{column}_ids": ids[start:] for column, ids in wholes.items()}


def with_prompt(chosen: Sequence[object], rejected: Sequence[object]) -> Row:
    """Two texts or conversations, divided where they part."""
    if not chosen or not rejected:
        raise DataError("A row has no `prompt`, and nothing in `chosen` or in `rejected`.")
    start = common_start(chosen, rejected)
    if start == min(len(chosen), len(rejected)) or chosen[:start][-1:] == " ":
        start -= 1  # No response is left empty, and a word keeps the space before it.
    return {"prompt": chosen[:start], "chosen": chosen[start:], "rejected": rejected[start:]}


def _leaves_room(row: Row, limit: int) -> bool:
    return len(row["prompt_ids"]) < limit


@cache
def warn_of_boundary() -> None:
    """Say once that a prompt's tokens are not the start of the whole row's."""
    logger.warning(
        "A prompt's last tokens change when it is tokenised together with a response, so the response is scored from "
        "the first token that changes. Check the chat template, or move the prompt's trailing space to the start of "
        "the responses."
    )
