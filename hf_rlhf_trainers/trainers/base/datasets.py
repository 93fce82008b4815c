"""Raw datasets in, tokenised batches out."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Literal
from weakref import WeakValueDictionary

from torch.utils.data import IterableDataset
from transformers import PreTrainedTokenizerBase, Trainer

from ...data.encoders import Limits, RowEncoder
from ...data.preparation import EncodedStream, Preparation
from ...data.records import DataError, is_raw
from ...dependencies import is_instance
from ...models.anatomy import context_length, embedding_rows, position_limit
from .model_setup import load_tokenizer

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

    def _evaluation_collator(self) -> Any:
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
        return self.args.max_length or context_length(self.model, self._tokenizer)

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
            return {key: self._encode(part, split, f"{name}[{key!r}]") for key, part in dataset.items()}
        if dataset is None or self._encoded.get(id(dataset)) is dataset:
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
                stack.enter_context(_overriding(self, data_collator=self._evaluation_collator()))
            if self._needs_every_row(split):
                stack.enter_context(_overriding(self.args, dataloader_drop_last=False, dataloader_in_order=True))
                sampler_fn = None
            return super()._get_dataloader(dataset, description, batch_size, sampler_fn, is_training, **rest)


class RowColumnsMixin(DatasetMixin):
    """For trainers whose dataset rows are the model's inputs: `Trainer` prunes them, but for `_extra_columns`."""

    _extra_columns: tuple[str, ...] = ()

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns: list[str] = list(dict.fromkeys([*self._signature_columns, *self._extra_columns]))


class ExampleColumnsMixin(DatasetMixin):
    """For trainers whose collator makes several batch rows of each example, from columns the model does not know."""

    _rows_are_examples = False

    def _remove_unused_columns(self, dataset: Any, description: str | None = None) -> Any:
        return dataset

    def _get_collator_with_removed_columns(self, data_collator: Any, description: str | None = None) -> Any:
        return data_collator

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        dataset = self.train_dataset if train_dataset is None else train_dataset
        if self.args.train_sampling_strategy in ("group_by_length", "batch_rebalance"):
            # These samplers measure `input_ids`, so they are shown stand-ins as wide as each example's batch.
            widths = (self.data_collator([dataset[index]])["input_ids"].shape[1] for index in range(len(dataset)))
            dataset = [{"input_ids": range(width)} for width in widths]
        return super()._get_train_sampler(dataset)


def _first_row(dataset: Any, name: str) -> Any:
    if isinstance(dataset, str):
        raise DataError(f"{name} is the string {dataset!r}; load it first, for example with datasets.load_dataset.")
    if is_instance(dataset, "datasets", "IterableDataset"):
        return next(iter(dataset), _UNREAD)
    if isinstance(dataset, IterableDataset):
        return _UNREAD
    if len(dataset) == 0:
        raise DataError(f"{name} has no rows.")
    return dataset[0]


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
