"""The `DataPipeline` of each kind of training."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from transformers import DataCollatorForLanguageModeling
from transformers.data.data_collator import DataCollator

from ...data.branches import BRANCH_LENGTHS, BranchCarrier
from ...data.carriers import SourceCarrier
from ...data.collators import PairwiseDataCollator, SFTDataCollator
from ...data.formats import is_raw
from ...data.processors.base import RowProcessor
from ...data.processors.preference import PreferenceProcessor, TrainingPreferenceProcessor
from ...data.processors.prompt import PromptProcessor, collate_prompts
from ...data.processors.ratings import RatingOptions, RatingsProcessor, attribute_names, check_columns, find_attributes
from ...data.processors.reward import RewardProcessor, TrainingRewardProcessor
from ...data.processors.sft import LABEL_MASKS, SOURCE_COLUMN, ILQLProcessor, SFTProcessor
from ...data.rows import Rows, RowSource
from ...data.turns import split_turns
from ...forward.hooks import overriding
from ...introspection import Model, is_encoder_decoder, is_language_model
from ...models.attributes import Attributes
from ...trl.configs import is_from_trl, skips_preparation
from ...trl.packing import arranged_branches, arranges_rows, cuts_rows
from ..arguments import OnlineArguments, keywords, own_value
from .pipeline import DataPipeline, Sources, Split


class SFTPipeline(DataPipeline):
    """Texts, completions and conversations, or rows that a stock script has tokenised."""

    collator_class = SFTDataCollator
    processor_class = SFTProcessor
    rows_are_model_inputs = learns_labels = True

    def processor(self, model: Model, split: Split, is_file: bool) -> RowProcessor:
        return self.processor_class(
            self.tokenizer,
            replace(self.limits(model), max_length=None) if cuts_rows(self.args) else self.limits(model),
            encoder_decoder=is_encoder_decoder(model),
            training=split == "train",
            cut_tokenized=self.checks_token_ids(is_file),
            train_on=self.options.train_on,
            every_turn=self._splits_turns(split),
        )

    def arrange(self, encoded: Rows, split: Split) -> Rows:
        if self._splits_turns(split):
            with self.main_process_first():
                return split_turns(encoded)
        if not arranges_rows(self.args):
            return encoded
        with self.main_process_first():
            return arranged_branches(encoded, self.args, split)

    def default_collator(self, model: Model) -> DataCollator:
        if not is_language_model(model) or model.main_input_name != "input_ids":
            return self.collator  # The stock default.
        return SFTDataCollator(self.tokenizer, label_inputs=not is_encoder_decoder(model))

    def passes_unchanged(self, model: Model, row: object, is_file: bool) -> bool:
        if skips_preparation(self.args):
            return True
        if SFTProcessor.is_tokenized(row):
            return not self.checks_token_ids(is_file)
        has_model_input = isinstance(row, Mapping) and getattr(model, "main_input_name", None) in row
        if has_model_input or not is_language_model(model) or self._collator_reads_text:
            return True
        if is_raw(row) and isinstance(self.collator, DataCollatorForLanguageModeling):
            raise ValueError(
                "DataCollatorForLanguageModeling would overwrite the labels that the trainer makes for untokenised "
                "rows. Leave out data_collator."
            )
        return not is_raw(row) and not self.uses_our_collator

    def checks_token_ids(self, is_file: bool) -> bool:
        """A stock script's tokenised rows stay as they are. It has no files and none of our options."""
        is_asked = self._row_options_in_use() or arranges_rows(self.args)
        return bool((is_file and self.args.remove_unused_columns) or is_asked)

    def holds_text_alone(self, model: Model) -> bool:
        return self._rows_are_text(model)

    def needs_every_row(self, split: Split) -> bool:
        return split == "test" or (split == "eval" and self._generates)

    def collator_for(self, split: Split) -> DataCollator:
        if split == "train":
            return BranchCarrier(super().collator_for(split), carry=self.groups_branches)
        collator = self.collator
        if (self._generates or split == "test") and type(collator) is SFTDataCollator:
            collator = replace(collator, label_inputs=False)  # A row without labels is then a prompt.
        with overriding(self, collator=SourceCarrier(collator, carry=self._generates)):
            return BranchCarrier(super().collator_for(split), carry=True)

    def kept_columns(self) -> tuple[str, ...]:
        return (SOURCE_COLUMN, BRANCH_LENGTHS, *(LABEL_MASKS if self.uses_our_collator else ()), *self.loss_columns)

    def _splits_turns(self, split: Split) -> bool:
        return split != "train" and self.options.predict_turns == "all"

    @property
    def _generates(self) -> bool:
        return getattr(self.args, "predict_with_generate", False)


class ILQLPipeline(SFTPipeline):
    """The same, with each row's `reward`, which rows to evaluate may lack."""

    processor_class = ILQLProcessor

    def checks_token_ids(self, is_file: bool) -> bool:
        return True


class RewardPipeline(DataPipeline):
    """Pairs and ranked responses, as whole sequences to score."""

    collator_class: ClassVar[type] = PairwiseDataCollator

    def processor(self, model: Model, split: Split, is_file: bool) -> RowProcessor:
        return (TrainingRewardProcessor if split == "train" else RewardProcessor)(self.tokenizer, self.limits(model))

    def attributes(self, own: Attributes | None) -> Attributes | None:
        """The outputs that a reward model is to have, given its `own`."""
        return own

    def default_collator(self, model: Model) -> DataCollator:
        return PairwiseDataCollator(self.tokenizer)

    def passes_unchanged(self, model: Model, row: object, is_file: bool) -> bool:
        is_collators = RewardProcessor.is_tokenized(row) or not is_raw(row) or self._collator_reads_text
        return is_collators and not self.uses_our_collator

    def holds_text_alone(self, model: Model) -> bool:
        return self.uses_our_collator or self._rows_are_text(model)


class RatingsPipeline(RewardPipeline):
    """The same, with each row's weight, and its ratings on the model's attributes."""

    _found: tuple[str, ...] = ()

    def open_training_set(self, dataset: object) -> Sources:
        if isinstance(source := super().open_training_set(dataset), RowSource) and self.uses_our_collator:
            if self._asked or self._weight_column:
                check_columns(source, self.options.columns, self._asked, self._weight_column)
            self._found = () if self._asked else find_attributes(source, self.options.columns)
        return source

    def attributes(self, own: Attributes | None) -> Attributes | None:
        """Those that the arguments name, or else a model's `own`, or else those of the training rows."""
        names = self._asked or (self._found if own is None else ())
        attributes = Attributes.choose(names, own_value(self.args, "attribute_weights"), own)
        if attributes is None and own_value(self.args, "pairwise_loss_weight") not in (None, 1):
            raise ValueError(
                "pairwise_loss_weight applies only when training on ratings, and there are no attributes. Set "
                "`attributes`, or leave it out."
            )
        if (attributes or self._weight_column) and not self.uses_our_collator:
            raise ValueError("Ratings and weight_column work only with the default collator. Leave out data_collator.")
        if attributes is not None and attributes != own and self.has_training_set:
            terms = (f"{weight:.3g} * {name}" for name, weight in attributes.by_name(attributes.weights).items())
            self.say(
                f"The model learns ratings, and its reward is {' + '.join(terms)}. To change that, set "
                "attribute_weights."
            )
        if unread := self._unread(attributes):
            self.say(
                f"The training rows have {', '.join(unread)}, which the model does not learn. To learn "
                "them, list them in `attributes`."
            )
        return attributes

    def processor(self, model: Model, split: Split, is_file: bool) -> RowProcessor:
        attributes = Attributes.of(model.config) or Attributes((), ())
        if not (attributes.names or self._weight_column):
            return super().processor(model, split, is_file)
        learns_pairs = own_value(self.args, "pairwise_loss_weight") != 0
        options = RatingOptions(attributes.names, attributes.weights, self._weight_column, learns_pairs)
        return RatingsProcessor(self.tokenizer, self.limits(model), options, split == "train", split != "test")

    def _unread(self, attributes: Attributes | None) -> list[str]:
        if attributes is not None:
            return [name for name in self._found if name not in attributes.names]
        row = self._first_training_row
        return ["ratings"] if self.uses_our_collator and isinstance(row, Mapping) and "ratings" in row else []

    @property
    def _asked(self) -> tuple[str, ...]:
        return attribute_names(own_value(self.args, "attributes"))

    @property
    def _weight_column(self) -> str | None:
        return own_value(self.args, "weight_column") or None


class PreferencePipeline(RewardPipeline):
    """The same, with labels on the responses' own tokens."""

    learns_labels = True

    def processor(self, model: Model, split: Split, is_file: bool) -> RowProcessor:
        processor_class = TrainingPreferenceProcessor if split == "train" else PreferenceProcessor
        return processor_class(self.tokenizer, self.limits(model), is_encoder_decoder(model))

    def open_training_set(self, dataset: object) -> Sources:
        source = super().open_training_set(dataset)
        if self.may_tokenize_training_rows and is_from_trl(self.collator):
            raise ValueError("TRL's collator needs rows that TRL has tokenised. Leave out data_collator.")
        return source

    def holds_text_alone(self, model: Model) -> bool:
        return True


class PromptPipeline(DataPipeline):
    """Prompts to sample completions for.

    Attributes:
        needs_prompt: Whether a row must have one. An environment may give it instead.
    """

    collator_class = type(None)
    needs_prompt = True
    args: OnlineArguments

    def processor(self, model: Model, split: Split, is_file: bool) -> PromptProcessor:
        limits, is_seq2seq = self.limits(model), is_encoder_decoder(model)
        limits = limits if is_seq2seq else limits.leaving(self.args.max_completion_length)
        options = keywords(self.args, "chat_template_kwargs")
        return PromptProcessor(self.tokenizer_for(model), limits, is_seq2seq, options, self.needs_prompt)

    def default_collator(self, model: Model) -> DataCollator:
        return collate_prompts

    def collator_for(self, split: Split) -> DataCollator:
        return self.collator  # A prompt keeps all its columns.
