"""Datasets as TRL tokenises them: whole texts and conversations, which are divided where their tokens part."""

import json
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import datasets
from transformers import BatchEncoding, PreTrainedTokenizerBase
from transformers.data.data_collator import DataCollator

from ..data.errors import DataError
from ..data.fields import Row
from ..data.rows import Rows, RowSource
from ..introspection import Model
from ..trainers.components.pipeline import DataPipeline, Sources, Split
from .rows import Dataset, first_row, picked

_ID_COLUMNS = ("input_ids", "chosen_ids", "completion_ids")

Content: TypeAlias = str | list[dict[str, Any]]
"""A text, or a list of messages."""


@dataclass(frozen=True)
class RowTokenizer:
    """Tokenises the parts of a row, with the row's own `tools` and `chat_template_kwargs`.

    Attributes:
        template: A chat template to use in place of the tokenizer's.
    """

    tokenizer: PreTrainedTokenizerBase
    template: str | None = None

    def encode(self, content: Content, row: Row, **options: bool) -> BatchEncoding:
        """All that the tokenizer returns. The `options` are for the chat template."""
        if isinstance(content, str):
            return self.tokenizer(text=content)
        tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
        keywords: dict[str, Any] = {"chat_template": self.template, "tools": tools or None, **options}
        keywords |= row.get("chat_template_kwargs") or {}
        return cast(BatchEncoding, self.tokenizer.apply_chat_template(content, return_dict=True, **keywords))

    def prompt_ids(self, row: Row) -> list[int]:
        """The row's `prompt`, up to where an answer would begin."""
        return self.encode(row["prompt"], row, add_generation_prompt=True)["input_ids"]

    def whole(self, row: Row, column: str, **options: bool) -> BatchEncoding:
        """The row's `prompt`, if it has one, and then this column. A text gets an EOS unless it ends with one."""
        content, prompt = row[column], row.get("prompt")
        if not isinstance(content, str | list) or not isinstance(prompt, type(content) | None):
            kinds = " and ".join(type(each).__name__ for each in (prompt, content) if each is not None) or "nothing"
            raise DataError(f"`{column}` and any `prompt` must both be text or both be messages; a row has {kinds}.")
        if isinstance(content, str) and not content.endswith(self.tokenizer.eos_token):
            content += self.tokenizer.eos_token
        return self.encode(content if prompt is None else prompt + content, row, **options)


class TrlPipeline(DataPipeline):
    """Takes `datasets` objects only, and leaves them such, with TRL's columns. Put it before a method's pipeline."""

    fits_vocabulary = takes_images = _has_prepared = False

    @abstractmethod
    def prepare(self, dataset: Dataset, split: Split) -> Dataset:
        """The dataset as the collator takes it. A `test` set keeps every row, so that predictions line up."""

    @abstractmethod
    def collated_columns(self) -> Mapping[str, str]:
        """The columns that reach a collator, each with the name that it gets there."""

    @property
    def width_multiple(self) -> int | None:
        """The config's `pad_to_multiple_of`, if that is a number."""
        return multiple if isinstance(multiple := getattr(self.args, "pad_to_multiple_of", None), int) else None

    @property
    def has_plain_collator(self) -> bool:
        """Whether the collator is now a `collator_class`, which may read columns that TRL's would pass over."""
        return type(self.collator) is self.collator_class

    @property
    def row_tokenizer(self) -> RowTokenizer:
        """One for the trainer's tokenizer."""
        assert self.tokenizer is not None
        return RowTokenizer(self.tokenizer)

    def open(self, dataset: object, name: str) -> Sources:
        if isinstance(dataset, dict) and name.startswith("eval_dataset"):
            return {key: self.open(part, f"{name}[{key!r}]") for key, part in dataset.items()}
        if self.is_encoded(dataset):
            return RowSource(name, dataset)
        if dataset is not None and not isinstance(dataset, Dataset):
            raise TypeError(
                f"`{name}` must be a `Dataset` or `IterableDataset`, not {type(dataset).__name__}. The top-level "
                "trainers also take lists and files."
            )
        if dataset is not None and not self.takes_images and {"image", "images"} & first_row(dataset).keys():
            raise ValueError(f"`{name}` has images, and this trainer reads text alone. Use TRL's own trainer for them.")
        return None if dataset is None else RowSource(name, dataset)

    def encode(self, source: Sources, split: Split, model: Model) -> Rows:
        if not isinstance(source, RowSource) or self.is_encoded(source.rows):
            return super().encode(source, split, model)
        rows = source.rows
        # As in TRL, a training set that a script puts in the first one's place is taken to be ready.
        is_ready = split == "train" and self._has_prepared and not first_row(rows).keys().isdisjoint(_ID_COLUMNS)
        self._has_prepared |= split == "train"
        if _has_rows(rows) and not is_ready:
            with self.main_process_first():
                rows = self.prepare(rows, split)
        if split == "train" and not _has_rows(rows):
            reason = f" left with max_length={self.args.max_length}" if _has_rows(source.rows) else ""
            raise DataError(f"{source.name} has no rows{reason}.")
        return self.mark_encoded(rows)

    def kept_columns(self) -> tuple[str, ...]:
        return (*self.collated_columns(), *self.loss_columns)

    def collator_for(self, split: Split) -> DataCollator:
        collator = super().collator_for(split)
        if not self.args.remove_unused_columns and not self.has_plain_collator:
            return collator
        return _ColumnPicker(collator, {**self.collated_columns(), **{name: name for name in self.loss_columns}})


@dataclass(frozen=True)
class _ColumnPicker:
    collator: DataCollator
    names: Mapping[str, str]

    def __call__(self, rows: list[Row]) -> dict[str, Any]:
        return self.collator(picked(rows, self.names))


def _has_rows(dataset: Dataset) -> bool:
    return not isinstance(dataset, datasets.Dataset) or len(dataset) > 0
