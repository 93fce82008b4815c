"""Raw datasets in, tokenised ones out."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import fields
from typing import Any, Literal
from weakref import WeakValueDictionary

from transformers import PreTrainedTokenizerBase, Trainer

from ...data.columns import ColumnMapping
from ...data.errors import DataError
from ...data.formats import is_raw
from ...data.io.reading import FileRows
from ...data.options import DataOptions
from ...data.preprocess import Preprocessor
from ...data.processors.base import Limits, RowProcessor
from ...data.processors.sft import LABEL_MASKS
from ...data.ranking import TOKENIZED_COLUMNS, is_tokenized
from ...data.sources import UNREAD, RowSource, open_source
from ...introspection import forward_parameters
from ...models.limits import row_limits
from ...models.loading import own_tokenizer
from ...models.towers import TEXT_INPUTS
from ..arguments import own_options

Split = Literal["train", "eval", "test"]


class DatasetMixin(Trainer, ABC):
    """Opens and tokenises datasets, unless the user's own collator does."""

    _arguments_class: type[Any]
    _collator_class: type
    processing_class: Any

    def __init__(self, *, data_collator: Any, train_dataset: Any, eval_dataset: Any, **arguments: Any) -> None:
        self.args, self.data_collator = arguments["args"], data_collator
        self._uses_our_collator = data_collator is None or type(data_collator) is self._collator_class
        self._data_options = self._read_data_options()
        self._encoded: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._loaded_tokenizer: Any = None

        # Before the model loads, so that a missing file costs no time and the model can be fitted to the rows.
        train = self._open(train_dataset, "train_dataset")
        evaluation = self._open_sets(eval_dataset, "eval_dataset")
        self._may_tokenize_training_rows = train is not None and self._may_tokenize(train)
        self._training_source = train
        super().__init__(
            data_collator=data_collator, train_dataset=_rows(train), eval_dataset=_rows(evaluation), **arguments
        )
        # Now rather than in `train`, so that a bad row stops the script before any long work.
        self.train_dataset: Any = self._encode(train, "train")
        self.eval_dataset: Any = self._encode(evaluation, "eval")
        if isinstance(eval_dataset, dict) and all(self.eval_dataset[key] is eval_dataset[key] for key in eval_dataset):
            self.eval_dataset = eval_dataset  # It may be a `DatasetDict`, or be changed later.
        if data_collator is None:
            self.data_collator = self._default_collator()

    @abstractmethod
    def _encoder(self, split: Split, is_file: bool) -> RowProcessor:
        """What turns this split's rows into the collator's input."""

    @abstractmethod
    def _default_collator(self) -> Any:
        """The collator to use if the user gave none."""

    @abstractmethod
    def _passes_unchanged(self, row: Any, is_file: bool) -> bool:
        """Whether a dataset with this first row goes to the collator as it is."""

    @property
    def _tokenizer(self) -> Any:
        holders = (self.processing_class, self.data_collator)
        held = (getattr(holder, "tokenizer", None) for holder in holders)
        found = (self.processing_class, *held, self._loaded_tokenizer)
        return next((tokenizer for tokenizer in found if isinstance(tokenizer, PreTrainedTokenizerBase)), None)

    def _tokenizer_for(self, model: Any) -> Any:
        """The tokenizer that was given, or else the one saved with `model`, or None."""
        if self._tokenizer is None:
            self._loaded_tokenizer = own_tokenizer(model)
        return self._tokenizer

    def _own_option(self, name: str) -> Any:
        """One of our arguments, or None: a field of that name in a script's own class is that script's business."""
        is_read = name in own_options(self.args) and name in self._arguments_class.__dataclass_fields__
        return getattr(self.args, name) if is_read else None

    def _read_data_options(self) -> DataOptions:
        given = {field.name: self._own_option(field.name) for field in fields(DataOptions)}
        given["columns"] = ColumnMapping.parse(given["columns"])
        return DataOptions(**{name: value for name, value in given.items() if value is not None})

    def _row_options_in_use(self) -> list[str]:
        """The arguments that are set, and that apply only to rows that the trainer encodes."""
        names = self._data_options.row_options_in_use()
        return names if self._own_option("max_length") is None else ["max_length", *names]

    def _limits(self) -> Limits:
        asked = self.args.max_length  # In a script's own arguments, 0 or -1 may mean no limit.
        return row_limits(self.model, self._tokenizer, asked if asked is not None and asked > 1 else None)

    def _collator_reads_text(self) -> bool:
        """A collator sees raw columns only with `remove_unused_columns=False`, or through a script's own loader."""
        only_pads = self._uses_our_collator or type(self.data_collator).__module__.startswith(("transformers.", "trl."))
        script_has_loader = type(self).get_train_dataloader is not Trainer.get_train_dataloader
        return not only_pads and (script_has_loader or not self.args.remove_unused_columns)

    def _open(self, dataset: Any, name: str) -> RowSource | None:
        if dataset is None:
            return None
        with self._first_process_first(isinstance(dataset, str | os.PathLike)):
            return open_source(dataset, name, self._data_options, quiet=self.args.process_index != 0)

    def _open_sets(self, dataset: Any, name: str) -> Any:
        if not isinstance(dataset, dict):
            return self._open(dataset, name)
        return {key: self._open_sets(part, f"{name}[{key!r}]") for key, part in dataset.items()}

    def _first_row(self, source: RowSource) -> Any:
        """The first row under the layouts' names, or `UNREAD` if it cannot be had."""
        with suppress(DataError):  # Encoding will say what is wrong with it.
            return self._data_options.columns(source.first_row)
        return UNREAD

    def _may_tokenize(self, source: RowSource) -> bool:
        """Whether the trainer will tokenise the rows, as far as that shows before it has a model."""
        row = self._first_row(source)
        if row is UNREAD and source.is_stream:
            return self._uses_our_collator
        return not self._collator_reads_text() and not is_tokenized(row) and (self._uses_our_collator or is_raw(row))

    def _rows_hold_only_text(self, model: Any) -> bool:
        """Whether the training rows show that no batch will hold an image or a sound for `model`."""
        row = UNREAD if self._training_source is None else self._first_row(self._training_source)
        if not isinstance(row, Mapping):
            return self._may_tokenize_training_rows
        others = row.keys() - {*TEXT_INPUTS, *TOKENIZED_COLUMNS, *LABEL_MASKS}
        return not others if self._collator_reads_text() else others.isdisjoint(forward_parameters(model))

    def _encode(self, source: Any, split: Split) -> Any:
        if isinstance(source, dict):
            return {key: self._encode(part, split) for key, part in source.items()}
        if source is None or self._encoded.get(id(source.rows)) is source.rows:
            return _rows(source)
        if isinstance(source.rows, Sized) and len(source.rows) == 0:
            if split == "train":
                raise DataError(f"{source.name} has no rows.")
            return source.rows
        row = self._first_row(source)
        is_unseen = row is UNREAD and source.is_stream
        unchanged = not self._uses_our_collator if is_unseen else self._passes_unchanged(row, source.is_file)
        if unchanged:
            return self._unchanged(source)

        if is_raw(row) or row is UNREAD:
            self._tokenizer_for(self.model)
        if self.processing_class is None and self._loaded_tokenizer is not None:  # So that it is saved.
            self.processing_class = self.callback_handler.processing_class = self._loaded_tokenizer
        encoder, quiet = self._encoder(split, source.is_file), not self.is_world_process_zero()
        preparation = Preprocessor(encoder, self._data_options, keep_every_row=split == "test", quiet=quiet)
        with self._first_process_first():
            encoded = preparation.apply(source, self.args.dataset_num_proc, shared=self.args.world_size > 1)
        self._encoded[id(encoded)] = encoded
        return encoded

    def _unchanged(self, source: RowSource) -> Any:
        if unused := self._row_options_in_use():
            raise ValueError(f"{unused[0]} cannot be applied: {source.name} goes to the data_collator as it is.")
        for index, row in enumerate(source.rows if isinstance(source.rows, FileRows) else ()):
            if isinstance(row, DataError):
                raise DataError(f"{source.place(index)}: {row}.")
        return source.rows

    @contextmanager
    def _first_process_first(self, applies: bool = True) -> Iterator[None]:
        """One process on each machine does the work, and the others then find it in the cache."""
        with self.args.main_process_first(desc="preparing data") if applies else nullcontext():
            yield


def _rows(source: Any) -> Any:
    if isinstance(source, dict):
        return {key: _rows(part) for key, part in source.items()}
    return None if source is None else source.rows
