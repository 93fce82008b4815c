"""Raw datasets in, tokenised batches out."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager
from typing import Any, Literal
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch.utils.data import IterableDataset
from transformers import PreTrainedTokenizerBase, Trainer

from ...data.encoders import Limits, RowEncoder
from ...data.preparation import EncodedStream, Preparation
from ...data.records import DataError, is_raw
from ...dependencies import is_instance
from ...models.anatomy import context_length, embedding_rows, position_limit
from ...models.loading import load_tokenizer

Split = Literal["train", "eval", "test"]

_UNREAD = object()  # The first row of a stream that reading might use up.


class DatasetMixin(Trainer, ABC):
    """Tokenises datasets, unless the user's own collator does."""

    _arguments_class: type[Any]
    _collator_class: type
    _rows_are_examples = True

    def __init__(self, *, data_collator: Any, **arguments: Any) -> None:
        super().__init__(data_collator=data_collator, **arguments)
        self._encoded: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._has_own_collator = data_collator is None or type(data_collator) is self._collator_class
        if isinstance(self.train_dataset, Mapping):
            raise DataError(f"train_dataset has the splits {list(self.train_dataset)}; pass one of them.")
        # Now rather than in `train`, so that a bad row stops the script before any long work.
        self.train_dataset: Any = self._encode(self.train_dataset, "train", "train_dataset")
        self.eval_dataset: Any = self._encode(self.eval_dataset, "eval", "eval_dataset")
        if data_collator is None:
            self.data_collator = self._default_collator()

    @abstractmethod
    def _encoder(self, split: Split) -> RowEncoder:
        """What turns this split's rows into the collator's input."""

    @abstractmethod
    def _default_collator(self) -> Any:
        """The collator to use if the user gave none."""

    @abstractmethod
    def _passes_unchanged(self, row: Any) -> bool:
        """Whether a dataset with this first row goes to the collator as it is."""

    def _evaluation_collator(self, split: Split) -> Any:
        return self.data_collator

    def _needs_every_row(self, split: Split) -> bool:
        """Whether this split must be read whole and in order, whatever the loader's options say."""
        return split != "train"

    @property
    def _tokenizer(self) -> Any:
        holders = (self.processing_class, self.data_collator)
        found = (self.processing_class, *(getattr(holder, "tokenizer", None) for holder in holders))
        return next((tokenizer for tokenizer in found if isinstance(tokenizer, PreTrainedTokenizerBase)), None)

    @property
    def _max_length(self) -> int | None:
        asked = self.args.max_length  # In a script's own arguments, 0 or -1 may mean no limit.
        return asked if asked is not None and asked > 1 else context_length(self.model, self._tokenizer)

    @property
    def _asks_for_max_length(self) -> bool:
        """A `max_length` field in a script's own arguments class is that script's to apply to what it tokenises."""
        return isinstance(self.args, self._arguments_class) and self.args.max_length is not None

    def _limits(self) -> Limits:
        return Limits(self._max_length, position_limit(self.model), embedding_rows(self.model))

    def _collator_reads_text(self) -> bool:
        """A stock `Trainer` shows raw columns to a collator only with `remove_unused_columns=False`."""
        only_pads = self._has_own_collator or type(self.data_collator).__module__.startswith(("transformers.", "trl."))
        return not only_pads and not self.args.remove_unused_columns

    def _encode(self, dataset: Any, split: Split, name: str) -> Any:
        if isinstance(dataset, dict):
            parts = {key: self._encode(part, split, f"{name}[{key!r}]") for key, part in dataset.items()}
            return dataset if all(parts[key] is dataset[key] for key in parts) else parts
        if dataset is None or self._encoded.get(id(dataset)) is dataset:
            return dataset
        if isinstance(dataset, Sized) and len(dataset) == 0:
            if split == "train":
                raise DataError(f"{name} has no rows.")
            return dataset
        row = _first_row(dataset, name)
        unchanged = not self._has_own_collator if row is _UNREAD else self._passes_unchanged(row)
        if unchanged:
            if self._asks_for_max_length:
                raise ValueError(f"max_length cannot be applied: {name} goes to the data_collator as it is.")
            return dataset

        if self._tokenizer is None and is_raw(row):
            self.processing_class = load_tokenizer(getattr(self.model, "name_or_path", ""))
            self.callback_handler.processing_class = self.processing_class
        preparation = Preparation(self._encoder(split), name, split == "test", quiet=not self.is_world_process_zero())
        with self.args.main_process_first(desc="tokenising"):  # The others then find it in the cache.
            encoded = preparation.apply(dataset, self.args.dataset_num_proc)
        self._encoded[id(encoded)] = encoded
        return encoded

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Any = None,
        is_training: bool = False,
        **rest: Any,
    ) -> Any:
        split: Split = "train" if is_training else "test" if description == "test" else "eval"
        dataset = self._encode(dataset, split, f"{split}_dataset")
        with ExitStack() as stack:
            if isinstance(dataset, EncodedStream) or not self._rows_are_examples:
                # A dispatcher stacks whole batches and slices them by row, which needs one width and splits pairs.
                if self.accelerator.dispatch_batches and self.accelerator.num_processes > 1:
                    raise ValueError("dispatch_batches=True cannot divide these batches among processes.")
                stack.enter_context(_overriding(self.accelerator.dataloader_config, dispatch_batches=False))
            if not is_training:
                stack.enter_context(_overriding(self, data_collator=self._evaluation_collator(split)))
            if self._needs_every_row(split):
                stack.enter_context(_overriding(self.args, dataloader_drop_last=False, dataloader_in_order=True))
                sampler_fn = None
            return super()._get_dataloader(dataset, description, batch_size, sampler_fn, is_training, **rest)


def _first_row(dataset: Any, name: str) -> Any:
    if isinstance(dataset, str):
        raise DataError(f"{name} is the string {dataset!r}; load it first, for example with datasets.load_dataset.")
    restarts = is_instance(dataset, "datasets", "IterableDataset")
    if isinstance(dataset, IterableDataset) and not restarts:
        return _UNREAD
    # A dataset that draws random numbers must give training the rows that it would have given without this look.
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            return next(iter(dataset), _UNREAD) if restarts else dataset[0]
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _overriding(target: Any, **values: Any) -> Iterator[None]:
    previous = {name: getattr(target, name) for name in values}
    try:
        for name, value in values.items():
            setattr(target, name, value)
        yield
    finally:
        for name, value in previous.items():
            setattr(target, name, value)
