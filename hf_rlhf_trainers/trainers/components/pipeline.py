"""Raw datasets in, loaders of batches out."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import fields, replace
from itertools import chain
from typing import Any, ClassVar, Literal
from weakref import WeakValueDictionary

from accelerate import Accelerator
from torch.utils.data import IterableDataset
from transformers import PreTrainedTokenizerBase
from transformers.data.data_collator import DataCollator

from ...data.carriers import ColumnCarrier
from ...data.columns import ColumnMapping
from ...data.errors import DataError, printable
from ...data.formats import is_raw
from ...data.groups import GroupCarrier, check_group_column
from ...data.holding_out import hold_out
from ...data.io.reading import FileRows
from ...data.options import DataOptions
from ...data.preprocess import EncodedRows, EncodedStream, Preprocessor
from ...data.processors.base import Limits, RowProcessor
from ...data.processors.sft import LABEL_MASKS
from ...data.ranking import TOKENIZED_COLUMNS, is_tokenized
from ...data.rows import UNREAD, MixedRows, Rows, RowSource
from ...data.sources import is_mix, is_named_sets, open_source
from ...forward.hooks import overriding
from ...introspection import Model, forward_parameters, is_encoder_decoder, row_limits
from ...models.tokenizers import own_tokenizer
from ...models.towers import TEXT_INPUTS, tower_names
from ...trl.configs import bypassed_options, config_class, is_from_trl, options_for_rows
from ...trl.packing import cuts_rows
from ..arguments import BaseArguments, own_value

logger = logging.getLogger(__name__)

Split = Literal["train", "eval", "test"]
Sources = RowSource | dict[str, "Sources"] | None


class DataPipeline(ABC):
    """Opens and tokenises datasets, unless the user's own collator does, and sets the stock loader up for them.

    Args:
        arguments_class: The class whose options the trainer reads.
        collator: The user's, or None.
        loss_columns: Columns of numbers that reach each batch.
        has_own_loader: Whether the script builds the training loader itself.

    Attributes:
        rows_are_model_inputs: If so, `Trainer` prunes their columns. If not, the collator makes a batch's rows from
            columns that the model does not know, and a batch cannot be divided by row.
        learns_labels: Whether a batch's `labels` are tokens from the data that the model is to learn.
        fits_vocabulary: Whether the model gets embeddings and stop tokens for the chat template.
        loaded_tokenizer: The one that was saved with the model, if none was given and one was needed.
        groups_branches: Whether a training batch says which of its rows are branches of one conversation.
        default_max_length: The length to cut to without `max_length`, if that is not the model's context.
        group_by: The column whose values reach each batch outside training, as `eval_group_by` asks.
    """

    collator_class: ClassVar[type]
    rows_are_model_inputs = False
    learns_labels = False
    fits_vocabulary = True

    def __init__(
        self,
        args: BaseArguments,
        arguments_class: type[BaseArguments],
        collator: DataCollator | None,
        loss_columns: tuple[str, ...] = (),
        has_own_loader: bool = False,
    ) -> None:
        self.args, self.loss_columns, self._has_own_loader = args, loss_columns, has_own_loader
        self.collator: Any = collator
        self.uses_our_collator = collator is None or type(collator) is self.collator_class
        self.processing_class: Any = None
        self.loaded_tokenizer: PreTrainedTokenizerBase | None = None
        self.default_max_length: int | None = None
        self.groups_branches = True
        self.may_tokenize_training_rows = self.has_training_set = False
        self._first_training_row: object = UNREAD
        self._encoded: WeakValueDictionary[int, Rows] = WeakValueDictionary()

        known = {each.name for each in fields(arguments_class)}
        self.group_by: str | None = own_value(args, "eval_group_by") if "eval_group_by" in known else None
        read = {each.name for each in fields(DataOptions)} & known
        given = {name: own_value(args, name) for name in read}
        given["seed"] = args.seed if args.data_seed is None else args.data_seed
        given["columns"] = ColumnMapping.parse(given["columns"], loss_columns)
        self.options = DataOptions(**{name: value for name, value in given.items() if value is not None})

    @abstractmethod
    def processor(self, model: Model, split: Split, is_file: bool) -> RowProcessor:
        """What turns this split's rows into the collator's input."""

    @abstractmethod
    def default_collator(self, model: Model) -> DataCollator:
        """The collator to use if the user gave none."""

    def passes_unchanged(self, model: Model, row: object, is_file: bool) -> bool:
        """Whether a dataset with this first row goes to the collator as it is."""
        return False

    def arrange(self, encoded: Rows, split: Split) -> Rows:
        """What is done to a dataset once its rows are encoded."""
        return encoded

    def holds_text_alone(self, model: Model) -> bool:
        """Whether no training batch can hold an image or a sound for `model`."""
        return True

    def needs_every_row(self, split: Split) -> bool:
        """Whether this split must be read whole and in order, whatever the loader's options say."""
        return split != "train"

    def collator_for(self, split: Split) -> DataCollator:
        """The collator of this split's loader."""
        collator = ColumnCarrier(self.collator, self.loss_columns) if self.loss_columns else self.collator
        return collator if self.group_by is None or split == "train" else GroupCarrier(collator, self.group_by)

    def kept_columns(self) -> tuple[str, ...]:
        """The columns that `Trainer` must not prune, although the model does not take them."""
        return self.loss_columns

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The one that was given, in any way, or else the one that was loaded."""
        held = (getattr(holder, "tokenizer", None) for holder in (self.processing_class, self.collator))
        found = (self.processing_class, *held, self.loaded_tokenizer)
        return next((tokenizer for tokenizer in found if isinstance(tokenizer, PreTrainedTokenizerBase)), None)

    def tokenizer_for(self, model: Model) -> PreTrainedTokenizerBase | None:
        """The tokenizer that was given, or else the one saved with `model`, or None."""
        if self.tokenizer is None:
            self.loaded_tokenizer = own_tokenizer(model)
        return self.tokenizer

    def limits(self, model: Model) -> Limits:
        """What a row must fit."""
        asked = self.default_max_length if self.args.max_length is None else self.args.max_length
        # In a script's own arguments, 0 or -1 may mean no limit.
        limits = row_limits(model, self.tokenizer, asked if asked is not None and asked > 1 else None)
        is_wrapped = self.rows_are_model_inputs and not self._has_own_loader  # By `collator_for`.
        return replace(limits, takes_branches=is_wrapped or self.uses_our_collator)

    def open(self, dataset: object, name: str) -> Sources:
        """A source or a list of them; or a dict of those for `eval_dataset`."""
        if is_named_sets(dataset) and name.startswith("eval_dataset"):
            return {key: self.open(part, f"{name}[{key!r}]") for key, part in dataset.items()}
        if dataset is None:
            return None
        any_rows = not self._collator_only_pads
        with self.main_process_first(isinstance(dataset, str | os.PathLike) or is_mix(dataset, any_rows)):
            return open_source(dataset, name, self.options, self.args.process_index != 0, any_rows)

    def open_splits(self, train_dataset: object, eval_dataset: object) -> tuple[Sources, Sources]:
        """The trainer's two datasets. With `eval_split`, the second is taken from the first."""
        train, size = self.open_training_set(train_dataset), own_value(self.args, "eval_split")
        if not size:
            return train, self._with_groups(self.open(eval_dataset, "eval_dataset"))
        if eval_dataset is not None or not isinstance(train, RowSource):
            raise ValueError(
                "Set either eval_split or eval_dataset, not both. eval_split takes the evaluation rows from "
                "train_dataset."
            )
        train, held = hold_out(train, size, self.options)
        self.say(f"{train.name}: {len(held.rows)} rows are held out for evaluation, and {len(train.rows)} are left.")
        return train, self._with_groups(held)

    def open_training_set(self, dataset: object) -> Sources:
        """`open`, and see from the first row whether it will be tokenised here, which the model must be fitted to."""
        if isinstance(source := self.open(dataset, "train_dataset"), RowSource):
            self.has_training_set, self._first_training_row = True, (row := self._first_row(source))
            is_ours = self.uses_our_collator or is_raw(row)
            is_text = is_ours and not self._collator_reads_text and not is_tokenized(row)
            self.may_tokenize_training_rows = self.uses_our_collator if row is UNREAD and source.is_stream else is_text
        return source

    def encode(self, source: Sources, split: Split, model: Model) -> Rows:
        """The rows that the collator takes. What this has returned before stays as it is."""
        if isinstance(source, dict):
            return {key: self.encode(part, split, model) for key, part in source.items()}
        if source is None or self.is_encoded(source.rows):
            return rows_of(source)
        if isinstance(source.rows, Sized) and len(source.rows) == 0:
            if split == "train":
                raise DataError(f"{source.name} has no rows.")
            return source.rows
        if source.parts:
            return self._encode_mix(source, split, model)
        with overriding(self, options=options_for_rows(self.args, self.options, source.first_row)):
            return self._encode_one(source, split, model)

    def mark_encoded(self, rows: Rows) -> Any:
        """Have `encode` leave these rows as they are, and return them."""
        self._encoded[id(rows)] = rows
        return rows

    def is_encoded(self, rows: object) -> bool:
        """Whether they have been marked so."""
        return rows is not None and self._encoded.get(id(rows)) is rows

    def sample(self, encoded: Any, size: int) -> EncodedRows:
        """Up to `size` rows from all over an `encoded` dataset."""
        indices = range(0, len(encoded), -(-len(encoded) // size))
        return self.mark_encoded(EncodedRows(encoded[index] for index in indices))

    def as_samplers_see(self, dataset: Any) -> Any:
        """Samplers that go by length measure `input_ids`, so they get stand-ins as wide as each example's batch."""
        goes_by_length = self.args.train_sampling_strategy in ("group_by_length", "batch_rebalance")
        if self.rows_are_model_inputs or not goes_by_length:
            return dataset
        batches = (self.collator([dataset[index]]) for index in range(len(dataset)))
        return [{"input_ids": range(batch["input_ids"].shape[1])} for batch in batches]

    @contextmanager
    def loader_settings(self, dataset: Rows, split: Split, accelerator: Accelerator) -> Iterator[Any]:
        """Yield the dataset to load, under settings that keep every row and never split an example."""
        is_ours = isinstance(dataset, EncodedStream) or not self.rows_are_model_inputs
        is_divided = self.args.world_size > 1 and (is_ours or (own_value(self.args, "ring_attention_size") or 1) > 1)
        if is_divided and split != "train" and isinstance(dataset, IterableDataset):
            dataset = list(dataset)  # Without a length, nothing tells the rows that fill up the last batch.
        with ExitStack() as stack:
            if is_ours or self.args.max_tokens_per_forward:
                # A dispatcher stacks whole batches and slices them by row, which needs one width and splits pairs.
                if accelerator.dispatch_batches and accelerator.num_processes > 1:
                    raise ValueError(
                        "dispatch_batches=True cannot divide this trainer's batches among processes. Set it to False "
                        "in accelerator_config."
                    )
                stack.enter_context(overriding(accelerator.dataloader_config, dispatch_batches=False))
            if split != "train":
                stack.enter_context(overriding(accelerator.dataloader_config, even_batches=True))
            if self.needs_every_row(split):
                stack.enter_context(overriding(self.args, dataloader_drop_last=False, dataloader_in_order=True))
            yield dataset

    def say(self, notice: str) -> None:
        """Log something about the data, from one process."""
        if self.args.process_index == 0:
            logger.warning(printable(notice))

    def main_process_first(self, applies: bool = True) -> AbstractContextManager[None]:
        """One process on each machine does the work, and the others then find it in the cache."""
        return self.args.main_process_first(desc="preparing data") if applies else nullcontext()

    @property
    def _collator_reads_text(self) -> bool:
        """A collator sees raw columns only with `remove_unused_columns=False`, or through a script's own loader."""
        return not self._collator_only_pads and (self._has_own_loader or not self.args.remove_unused_columns)

    @property
    def _collator_only_pads(self) -> bool:
        is_stock = type(self.collator).__module__.startswith("transformers.")
        return self.uses_our_collator or is_stock or is_from_trl(self.collator)

    def _rows_are_text(self, model: Model) -> bool:
        """Whether the model has no towers, or the training rows show that no batch will reach them."""
        if not tower_names(model):
            return True
        if not isinstance(self._first_training_row, Mapping):
            return self.may_tokenize_training_rows
        others = self._first_training_row.keys() - {*TEXT_INPUTS, *TOKENIZED_COLUMNS, *LABEL_MASKS}
        return not others if self._collator_reads_text else others.isdisjoint(forward_parameters(model))

    def _row_options_in_use(self) -> list[str]:
        """The arguments that are set, and that apply only to rows that are encoded here."""
        names = self.options.row_options_in_use()
        return names if own_value(self.args, "max_length") is None else ["max_length", *names]

    def _with_groups(self, sources: Sources) -> Sources:
        """The evaluation sets, once one of them is seen to have the column to group by. A stream is not read for it."""
        sets = [
            each
            for each in (sources.values() if isinstance(sources, dict) else [sources])
            if isinstance(each, RowSource)
        ]
        if self.group_by is not None and sets and not any(each.is_stream for each in sets):
            check_group_column(chain(*sets), self.group_by, " or ".join(each.name for each in sets))
        return sources

    def _first_row(self, source: RowSource) -> object:
        """The first row under the formats' names, or `UNREAD` if it cannot be had."""
        rows = []
        for part in source.members:
            with suppress(DataError):  # Encoding will say what is wrong with it.
                rows.append((part.columns or self.options.columns)(part.first_row))
        return next(filter(is_raw, rows), rows[0] if rows else UNREAD)

    def _encode_one(self, source: RowSource, split: Split, model: Model) -> Rows:
        row = self._first_row(source)
        is_unseen = row is UNREAD and source.is_stream
        if not self.uses_our_collator if is_unseen else self.passes_unchanged(model, row, source.is_file):
            return self._unchanged(source)

        if cuts_rows(self.args) and is_encoder_decoder(model):
            raise ValueError("packing and truncation_mode are for decoder-only models, and this is an encoder-decoder.")
        if is_raw(row) or row is UNREAD:
            self.tokenizer_for(model)
        self.processing_class = self.processing_class or self.loaded_tokenizer  # So that it is saved.
        processor, quiet = self.processor(model, split, source.is_file), self.args.process_index != 0
        group_by = None if split == "train" else self.group_by
        preprocessor = Preprocessor(processor, self.options, split == "test", quiet, self.loss_columns, group_by)
        with self.main_process_first():
            encoded = preprocessor.apply(source, self.args.dataset_num_proc, shared=self.args.world_size > 1)
        return self.mark_encoded(self.arrange(encoded, split))

    def _encode_mix(self, source: RowSource, split: Split, model: Model) -> MixedRows:
        weights = [part.weight for part in source.parts]
        if split == "test" and set(weights) != {1}:
            raise DataError(
                f"{source.name} has source weights, which cannot be used for prediction, since every row must get "
                "exactly one result. Remove the weights."
            )
        parts: list[Any] = [self.encode(part, split, model) for part in source.parts]
        mixed = self.mark_encoded(MixedRows(parts, weights, self.options.seed))
        counts = (
            f"{len(rows)} from {part.name}" + f" with weight {part.weight:g}" * (part.weight != 1)
            for part, rows in zip(source.parts, parts, strict=True)
        )
        self.say(f"{source.name} has {len(mixed)} rows: {', '.join(counts)}.")
        return mixed

    def _unchanged(self, source: RowSource) -> Rows:
        if bypassed := ", ".join(bypassed_options(self.args, source.first_row)):
            self.say(
                f"{source.name} is passed to the data_collator unchanged, so the config's {bypassed} has no effect on "
                "it."
            )
        unused = self._row_options_in_use() if config_class(self.args) is None else []
        if unused := unused or ["columns"] * bool(source.columns and source.columns.pairs):
            raise ValueError(
                f"{unused[0]} cannot be applied, because {source.name} is passed to the data_collator unchanged. "
                "Leave out the option or the data_collator."
            )
        for index, row in enumerate(source.rows if isinstance(source.rows, FileRows) else ()):
            if isinstance(row, DataError):
                raise DataError(f"{source.place(index)}: {row}.")
        return source.rows


def are_same_sets(encoded: object, given: object) -> bool:
    """Whether `given` is a dict of datasets, each of which encoding has left as it is."""
    return (
        isinstance(encoded, dict) and isinstance(given, dict) and all(encoded.get(key) is given[key] for key in given)
    )


def rows_of(source: Sources) -> Rows:
    """The datasets that were opened, as they are."""
    if isinstance(source, dict):
        return {key: rows_of(part) for key, part in source.items()}
    return None if source is None else source.rows
