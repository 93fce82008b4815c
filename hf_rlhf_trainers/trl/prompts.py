"""Prompts as TRL's sampling trainers tokenise them, and the order in which they take them."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, islice
from typing import Any

import datasets
import torch
from transformers import TrainingArguments
from transformers.data.data_collator import DataCollator

from ..data.errors import DataError, short
from ..data.fields import Row
from ..data.processors.base import Limits
from ..data.processors.prompt import Prompt, PromptProcessor
from ..introspection import Model
from ..trainers.arguments import keywords
from ..trainers.components.data_kinds import PromptPipeline
from ..trainers.components.pipeline import Sources, Split
from ..trainers.online import EndlessPrompts
from .rows import Dataset, first_row
from .tokenizing import RowTokenizer, TrlPipeline

_NO_PROMPT = next(iter(EndlessPrompts()))
_NEVER_UNUSED = ("environment", "teacher_id")


@dataclass(frozen=True)
class PromptCollator:
    """Tokenises rows as they are read, since a transform may write them only then. No prompt is cut.

    Attributes:
        template_options: Gives the keywords for the chat template. A row's own are not read.
        keeps_columns: Whether reward functions get the rows' other columns.
    """

    tokenizer: RowTokenizer
    limits: Limits
    template_options: Callable[[], Row]
    keeps_columns: bool

    def __call__(self, rows: Sequence[Row]) -> dict[str, list[Prompt]]:
        return {"prompts": list(map(self.prompt, rows))}

    def prompt(self, row: Row) -> Prompt:
        """One row's."""
        content, options = copy.deepcopy(row.get("prompt", _NO_PROMPT["prompt"])), self.template_options()
        try:
            if not isinstance(content, str | list):
                raise DataError("it is neither text nor a list of messages")
            if _has_images(row):
                raise DataError("its row has images, which only SFTTrainer takes here")
            ids = self.tokenizer.prompt_ids({"prompt": content, "chat_template_kwargs": options})
            self.limits.check(ids)
        except DataError as error:
            raise DataError(f"The prompt {short(content)} cannot be used: {error}.") from None
        kept = (name for name in row if name != "prompt" and (self.keeps_columns or name in _NEVER_UNUSED))
        return Prompt(ids, content, {name: row[name] for name in kept}, options)


class TrlPromptPipeline(TrlPipeline, PromptPipeline):
    """Leaves the datasets as the script gave them."""

    @cached_property
    def template_options(self) -> dict[str, Any]:
        """The chat template's keywords, which a script may change or replace."""
        return keywords(self.args, "chat_template_kwargs")

    def present_template_options(self) -> Row:
        """A copy of those."""
        return dict(self.template_options or {})

    def open_training_set(self, dataset: object) -> Sources:
        if dataset is None:
            raise ValueError("Without a `train_dataset`, `max_steps` must say how long to train on the environment.")
        if isinstance(dataset, EndlessPrompts):
            dataset = datasets.Dataset.from_list([_NO_PROMPT] * prompts_per_rollout(self.args))
        return super().open_training_set(dataset)

    def prepare(self, dataset: Dataset, split: Split) -> Dataset:
        row = first_row(dataset)
        if self.needs_prompt and "prompt" not in row:
            raise DataError(f"The {split} dataset needs a column `prompt`, and has {short(list(row))}.")
        if taken := [name for name in ("prompts", "completions") if name in row]:
            raise DataError(f"The column `{taken[0]}` has the name of an argument of the reward functions. Rename it.")
        self._collator(Limits()).prompt(row)
        return dataset

    def processor(self, model: Model, split: Split, is_file: bool) -> PromptProcessor:
        """For the later turns of an episode with tools."""
        return PromptProcessor(self.tokenizer, self.limits(model))

    def limits(self, model: Model) -> Limits:
        return replace(super().limits(model), max_length=None)

    def default_collator(self, model: Model) -> PromptCollator:
        return self._collator(self.limits(model))

    def collated_columns(self) -> Mapping[str, str]:
        return {}

    def collator_for(self, split: Split) -> DataCollator:
        return self.collator  # It reads whole rows.

    def _collator(self, limits: Limits) -> PromptCollator:
        return PromptCollator(
            self.row_tokenizer, limits, self.present_template_options, not self.args.remove_unused_columns
        )


def group_size(args: TrainingArguments) -> int:
    """The completions for each prompt. Distillation has one."""
    return getattr(args, "num_generations", 1)


def batches_per_rollout(args: TrainingArguments) -> int:
    """The batches of each process that are sampled together."""
    return getattr(args, "steps_per_generation", None) or args.gradient_accumulation_steps


def prompts_per_rollout(args: TrainingArguments) -> int:
    """The different prompts that all processes sample for together."""
    return args.per_device_train_batch_size * args.world_size * batches_per_rollout(args) // group_size(args)


def training_rows(dataset: Dataset, size: int, seed: int | None, epoch: int) -> Iterator[list[Row]]:
    """One epoch in lists of `size` rows, shuffled unless `seed` is None. What does not fill a list is left out."""
    if isinstance(dataset, datasets.IterableDataset):
        stream = dataset if seed is None else dataset.shuffle(seed=seed)
        stream.set_epoch(epoch)
        rows = iter(stream)
    else:
        rows = map(dataset.__getitem__, range(len(dataset)) if seed is None else shuffled(len(dataset), seed, epoch))
    while len(taken := list(islice(rows, size))) == size:
        yield taken


def shuffled(length: int, seed: int, epoch: int = 0) -> list[int]:
    """The order of a dataset's rows. One generator serves all epochs, one after the other."""
    generator = torch.Generator().manual_seed(seed)
    orders = (torch.randperm(length, generator=generator) for _ in count())
    return next(islice(orders, epoch, None)).tolist()


def _has_images(row: Row) -> bool:
    messages = row["prompt"] if isinstance(row.get("prompt"), list) else ()
    parts = (part for each in messages if isinstance(each.get("content"), list) for part in each["content"])
    return row.get("image") is not None or bool(row.get("images")) or any(part["type"] == "image" for part in parts)
