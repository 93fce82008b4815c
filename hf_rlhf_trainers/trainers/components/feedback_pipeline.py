"""The `DataPipeline` of KTO."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate import Accelerator
from transformers.data.data_collator import DataCollator

from ...data.collators import SFTDataCollator
from ...data.feedback import FeedbackCollator
from ...data.mismatching import Mismatcher
from ...data.processors.base import RowProcessor
from ...data.processors.feedback import LABEL_COLUMN, FeedbackProcessor, OptionalFeedbackProcessor
from ...data.rows import Rows
from ...introspection import Model, is_encoder_decoder
from ...trl.configs import is_from_trl
from ..arguments import BaseArguments, KTOArguments
from .pipeline import DataPipeline, Sources, Split


class FeedbackPipeline(DataPipeline):
    """Rows with a `label`, and pairs. For the `kto` loss, a loader gives each its mismatched responses."""

    collator_class = FeedbackCollator
    learns_labels = True
    args: KTOArguments

    def __init__(
        self,
        args: BaseArguments,
        arguments_class: type[BaseArguments],
        collator: DataCollator | None,
        loss_columns: tuple[str, ...] = (),
        has_own_loader: bool = False,
    ) -> None:
        # So that `columns` may name the label. The processor reads it, and not as a number.
        super().__init__(args, arguments_class, collator, (LABEL_COLUMN, *loss_columns), has_own_loader)
        self.loss_columns, self.uses_our_collator = loss_columns, True  # Any collator gets rows that are encoded here.
        self.mismatch: Mismatcher | None = None
        if is_from_trl(collator):
            raise ValueError("TRL's collator needs rows that TRL has tokenised. Leave out data_collator.")

    def processor(self, model: Model, split: Split, is_file: bool) -> RowProcessor:
        processor_class = OptionalFeedbackProcessor if split == "test" else FeedbackProcessor
        return processor_class(self.tokenizer, self.limits(model), is_encoder_decoder(model))

    def default_collator(self, model: Model) -> DataCollator:
        return FeedbackCollator(SFTDataCollator(self.tokenizer), self.mismatch)

    def encode(self, source: Sources, split: Split, model: Model) -> Rows:
        if self.args.loss_type == "kto":
            self.mismatch = Mismatcher(self.limits(model), is_encoder_decoder(model))
        return super().encode(source, split, model)

    @contextmanager
    def loader_settings(self, dataset: Rows, split: Split, accelerator: Accelerator) -> Iterator[Any]:
        with super().loader_settings(dataset, split, accelerator) as rows:
            yield rows if self.mismatch is None else self.mismatch(rows)
