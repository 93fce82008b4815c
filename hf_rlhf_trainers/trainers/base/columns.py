"""Which of a dataset's columns reach the collator."""

from typing import Any

from ...introspection import forward_parameters
from ...wrapper import ModelWrapper
from .loaders import LoadersMixin


class RowColumnsMixin(LoadersMixin):
    """For trainers whose dataset rows are the model's inputs: `Trainer` prunes them, but for `_extra_columns`."""

    @property
    def _extra_columns(self) -> tuple[str, ...]:
        return ()

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        passed_on = sorted(forward_parameters(self.model)) if isinstance(self.model, ModelWrapper) else ()
        columns = [*self._signature_columns, *passed_on, *self._extra_columns]
        self._signature_columns: list[str] = list(dict.fromkeys(columns))


class ExampleColumnsMixin(LoadersMixin):
    """For trainers whose collator makes several batch rows of each example, from columns the model does not know."""

    _batches_are_indivisible = True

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
