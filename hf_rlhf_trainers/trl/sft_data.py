"""The rows of TRL's `SFTTrainer`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeGuard

from torch import Tensor
from transformers.data.data_collator import DataCollator
from trl import SFTConfig
from trl.chat_template_utils import get_training_chat_template

from ..data.branches import BRANCH_LENGTHS
from ..data.collators import SFTDataCollator
from ..data.errors import DataError
from ..data.fields import Row
from ..data.ranking import common_start
from ..data.rows import RowSource
from ..introspection import Model
from ..kernels.cross_entropy import IGNORE_INDEX
from ..trainers.components import data_kinds
from ..trainers.components.pipeline import Sources, Split
from .configs import is_from_trl, skips_preparation
from .packing import SEQUENCE_LENGTHS, arranged
from .rows import Dataset, as_lists, first_row, mapped, picked
from .tokenizing import RowTokenizer, TrlPipeline

FormattingFunction = Callable[[Row], str]

_CONVERSATION_COLUMNS = ("messages", "conversations", "prompt", "completion")
_IMAGE_COLUMNS = ("image", "images")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}


class SFTPipeline(TrlPipeline, data_kinds.SFTPipeline):
    """Gives rows `input_ids` and `labels`, and then cuts or packs them.

    Attributes:
        completion_only_loss: The option of that name, or whether the training rows have a prompt and a completion.
        has_conversations: Whether the training rows are messages.
    """

    formatting_func: FormattingFunction | None = None
    takes_images = True
    args: SFTConfig

    def open_training_set(self, dataset: object) -> Sources:
        """Also raises if the options do not fit the rows."""
        source, args = super().open_training_set(dataset), self.args
        assert isinstance(source, RowSource)
        row = first_row(source.rows)
        self._has_images = any(name in row for name in _IMAGE_COLUMNS)
        self.has_conversations = _is_conversation(row)
        asked = args.completion_only_loss
        self.completion_only_loss = {"prompt", "completion"} <= row.keys() if asked is None else asked
        self._is_skipped = self._has_images or skips_preparation(args)
        packs_apart = args.packing and args.packing_strategy != "wrapped"
        conflicts = {
            "Rows with images need a data_collator that processes them, such as TRL's "
            "DataCollatorForVisionLanguageModeling, and no packing.": (
                self._has_images and (self.collator is None or args.packing)
            ),
            "padding_free and packing make their own batches, so leave out data_collator.": (
                self.collator is not None and (args.padding_free or packs_apart)
            ),
            "assistant_only_loss needs conversational rows, and these are plain text.": (
                args.assistant_only_loss and not self.has_conversations
            ),
            "completion_only_loss must be False with a formatting_func, which turns a row into one text.": (
                self.formatting_func is not None and self.completion_only_loss and not self._is_skipped
            ),
        }
        if message := next((message for message, applies in conflicts.items() if applies), None):
            raise ValueError(message)
        if row and not (self._is_skipped or self.formatting_func or "input_ids" in row):
            _learnt_column(_from_sharegpt(row), args.dataset_text_field)
        return source

    def prepare(self, dataset: Dataset, split: Split) -> Dataset:
        args, row = self.args, first_row(dataset)
        masks = ["completion_mask"] * self.completion_only_loss + ["assistant_masks"]
        if self._is_skipped:
            only_pads = self.uses_our_collator or is_from_trl(self.collator)
            if only_pads and "labels" not in row and {"completion_mask", "assistant_masks"} & row.keys():
                raise ValueError(
                    "With skip_prepare_dataset, completion_mask and assistant_masks are not turned into labels, so "
                    "add a `labels` column."
                )
            return dataset
        if getattr(dataset, "format", {}).get("type") == "custom":
            raise ValueError(
                "The dataset has a with_transform, which would be applied only once, when it is tokenised. Use `map` "
                "instead, or have the transform tokenise and set dataset_kwargs={'skip_prepare_dataset': True}."
            )
        dataset = as_lists(dataset)
        formatting_func = None if "input_ids" in row or _is_conversation(row) else self.formatting_func
        if formatting_func is not self.formatting_func:
            self.say("As in TRL, formatting_func is not applied to rows that have input_ids or messages.")
        if "input_ids" not in row:
            options = (args.dataset_text_field, args.assistant_only_loss, formatting_func)
            dataset = mapped(dataset, _Tokenizing(self.row_tokenizer, *options), args)
        if "labels" not in (row := first_row(dataset)):
            masks = [name for name in masks if name in row]
            dataset = mapped(dataset, partial(_labels, masks=masks), args, remove_columns=masks)
        return arranged(dataset, args, split)

    @cached_property
    def row_tokenizer(self) -> RowTokenizer:
        """With `assistant_only_loss`, it uses TRL's version of a published template, which marks the answers."""
        assert self.tokenizer is not None
        if not self.args.assistant_only_loss:
            return RowTokenizer(self.tokenizer)
        return RowTokenizer(
            self.tokenizer, get_training_chat_template(self.tokenizer, require_prefix_preservation=False)
        )

    def default_collator(self, model: Model) -> DataCollator:
        return _RowCollator(self.tokenizer, pad_to_multiple_of=self.width_multiple)

    def collated_columns(self) -> Mapping[str, str]:
        names = (*_CONVERSATION_COLUMNS, *_IMAGE_COLUMNS) if self._has_images else ("input_ids", "labels")
        lengths = BRANCH_LENGTHS if self.has_plain_collator else SEQUENCE_LENGTHS
        return {name: name for name in names} | {SEQUENCE_LENGTHS: lengths}

    def holds_text_alone(self, model: Model) -> bool:
        return self.uses_our_collator or not self._is_skipped


class _RowCollator(SFTDataCollator):
    """Passes over a row's other columns as TRL's does, since a script's own collator may hand it whole rows."""

    def __call__(self, features: Sequence[Row]) -> dict[str, Tensor]:
        names = {"input_ids": "input_ids", "labels": "labels", SEQUENCE_LENGTHS: BRANCH_LENGTHS}
        return super().__call__(picked(features, names))


@dataclass(frozen=True)
class _Tokenizing:
    tokenizer: RowTokenizer
    text_column: str
    marks_answers: bool
    formatting_func: FormattingFunction | None

    def __call__(self, given: Row) -> Row:
        row = _from_sharegpt(given)
        if self.formatting_func is not None:
            row = {self.text_column: self.formatting_func(dict(given))}
        column, has_prompt = _learnt_column(row, self.text_column), {"prompt", "completion"} <= row.keys()
        row = row if has_prompt else {**row, "prompt": None}
        whole = self.tokenizer.whole(row, column, return_assistant_tokens_mask=self.marks_answers)
        result = {name: whole[name] for name in ("input_ids", "assistant_masks") if name in whole}
        if 1 not in result.get("assistant_masks", [1]):
            raise RuntimeError(
                "With assistant_only_loss a row has no assistant token. It needs an assistant turn, and the chat "
                "template a {% generation %} block around it."
            )
        if has_prompt:
            start = common_start(self.tokenizer.prompt_ids(row), ids := result["input_ids"])
            result["completion_mask"] = [0] * start + [1] * (len(ids) - start)
        return result


def _learnt_column(row: Row, text_column: str) -> str:
    columns = ["completion"] * ({"prompt", "completion"} <= row.keys())
    columns += ["messages"] * _has_turns(row.get("messages"), "role")
    if not columns and text_column not in row:
        raise DataError(
            f"A row needs `{text_column}`, `messages` with a `role` each, or `prompt` and `completion`; it has "
            f"{sorted(row)}. Set dataset_text_field, or pass a formatting_func."
        )
    return next(iter(columns), text_column)


def _is_conversation(row: Row) -> bool:
    return any(_has_turns(_from_sharegpt(row).get(name), "role") for name in ("messages", "prompt", "completion"))


def _from_sharegpt(row: Row) -> Row:
    if not _has_turns(turns := row.get("conversations"), *_SHAREGPT_KEYS):
        return row
    return {**row, "messages": [{_SHAREGPT_KEYS.get(key, key): turn[key] for key in turn} for turn in turns]}


def _has_turns(value: Any, *keys: str) -> TypeGuard[list[Row]]:
    """As in TRL, a list of any other form is one more column, for a `formatting_func` to read."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and {*keys} <= value[0].keys()


def _labels(row: Row, masks: list[str]) -> Row:
    marked = zip(row["input_ids"], *(row[name] for name in masks), strict=True)
    return {"labels": [token if all(marks) else IGNORE_INDEX for token, *marks in marked]}
