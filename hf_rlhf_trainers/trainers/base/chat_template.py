"""A model made ready for its chat template."""

from typing import Any

from transformers import ProcessorMixin

from ...data.chat.rendering import template_stop_ids
from ...data.chat.templates import adopt_template, template_tokens
from ...data.preprocess import EncodedStream
from ...introspection import is_peft_model
from ...models.vocabulary import embed_new_tokens, foreign_token_ids, stop_at
from .loaders import LoadersMixin
from .model_setup import ModelSetupMixin


class ChatTemplateMixin(LoadersMixin, ModelSetupMixin):
    """Gives the template's tokens embeddings that train, unless the script does its own tokenising."""

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save as the stock class does, with the template that a stream's workers may have settled on."""
        if isinstance(self.train_dataset, EncodedStream):
            self.train_dataset.take_workers_template()
        super().save_model(output_dir, _internal_call)

    def _fit_vocabulary(self, model: Any) -> list[int]:
        template_path = self._own_option("chat_template_path")
        if template_path is None and not self._may_tokenize_training_rows:
            return []
        tokenizer = self._tokenizer_for(model)
        if tokenizer is None and template_path is not None:
            raise ValueError("chat_template_path needs a tokenizer; pass it as processing_class.")
        if tokenizer is None:
            return []

        size = len(tokenizer)
        if template_path is not None:
            adopt_template(tokenizer, template_path)
            if isinstance(self.processing_class, ProcessorMixin):  # It would save its own over the tokenizer's.
                self.processing_class.chat_template = tokenizer.chat_template
        if is_peft_model(model) and len(tokenizer) > size:
            raise ValueError(
                f"{template_path} brings new tokens, which the model's adapter could not learn. Pass the model "
                "without an adapter, and a peft_config."
            )
        tokens = template_tokens(tokenizer)
        created = embed_new_tokens(model, len(tokenizer), tokens)
        stop_at(model, template_stop_ids(tokenizer))
        if self._peft_config is not None:
            return sorted({*created, *range(size, len(tokenizer)), *foreign_token_ids(model, tokens)})
        if created and not model.get_input_embeddings().weight.requires_grad:
            raise ValueError("The chat template brings new tokens, and the model's embeddings are frozen.")
        return []
