"""Data loaders that keep every row, and never split an example."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.utils.data import IterableDataset

from ...data.preprocess import EncodedRows, EncodedStream
from .datasets import DatasetMixin, Split


class LoadersMixin(DatasetMixin):
    """Encodes a dataset that comes after the constructor, and sets the stock loader up for its split."""

    _batches_are_indivisible = False

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """As in `Trainer`, except that a string that names no evaluation set is a file or a Hub dataset."""
        named_sets = self.eval_dataset if isinstance(self.eval_dataset, dict) else {}
        if isinstance(eval_dataset, str) and eval_dataset not in named_sets:
            eval_dataset = self._encode(self._open(eval_dataset, "eval_dataset"), "eval")
        return super().get_eval_dataloader(eval_dataset)

    def _whole_dataloader(self, dataset: Any) -> Any:
        """A loader of all the usable rows of any dataset, which is not kept for later evaluations."""
        return self.get_test_dataloader(self._encode(self._open(dataset, "dataset"), "eval"))

    def _sample_dataloader(self, most: int) -> Any:
        """A loader of up to `most` rows from all over the training set."""
        stride = -(-len(self.train_dataset) // most)
        sample = EncodedRows(self.train_dataset[index] for index in range(0, len(self.train_dataset), stride))
        self._encoded[id(sample)] = sample
        return self.get_test_dataloader(sample)

    def _evaluation_collator(self, split: Split) -> Any:
        return self.data_collator

    def _needs_every_row(self, split: Split) -> bool:
        """Whether this split must be read whole and in order, whatever the loader's options say."""
        return split != "train"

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
        dataset = self._encode(self._open(dataset, f"{split}_dataset"), split)
        is_ours = isinstance(dataset, EncodedStream) or self._batches_are_indivisible
        is_divided = self.args.world_size > 1 and (is_ours or (self._own_option("ring_attention_size") or 1) > 1)
        if is_divided and not is_training and isinstance(dataset, IterableDataset):
            dataset = list(dataset)  # Without a length, nothing tells the rows that fill up the last batch.
        with ExitStack() as stack:
            if is_ours:
                # A dispatcher stacks whole batches and slices them by row, which needs one width and splits pairs.
                if self.accelerator.dispatch_batches and self.accelerator.num_processes > 1:
                    raise ValueError("dispatch_batches=True cannot divide these batches among processes.")
                stack.enter_context(_overriding(self.accelerator.dataloader_config, dispatch_batches=False))
            if not is_training:
                stack.enter_context(_overriding(self.accelerator.dataloader_config, even_batches=True))
                stack.enter_context(_overriding(self, data_collator=self._evaluation_collator(split)))
            if self._needs_every_row(split):
                stack.enter_context(_overriding(self.args, dataloader_drop_last=False, dataloader_in_order=True))
                sampler_fn = None
            return super()._get_dataloader(dataset, description, batch_size, sampler_fn, is_training, **rest)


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
