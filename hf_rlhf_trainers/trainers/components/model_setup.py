"""From what the user passed as `model` to a model that is ready to train."""

import logging
import os
from typing import TypeAlias, cast

from torch import nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from ...data.chat.rendering import template_stop_ids
from ...data.chat.templates import adopt_template, template_tokens
from ...introspection import Model, is_peft_model, unwrap_head, unwrap_peft, vocabulary_size
from ...models.base import SavableWrapper
from ...models.heads.ilql import PolicyWithILQLHeads
from ...models.loading import load_tokenizer
from ...models.options import AdapterConfig, Loading
from ...models.peft.setup import add_adapter, check_checkpointing
from ...models.peft.targets import frozen_experts
from ...models.policy_wrapper import unwrap_policy
from ...models.precision import leave_fp16, loading_dtype
from ...models.quantization import keep_4bit_layout
from ...models.vocabulary import embed_new_tokens, foreign_token_ids, stop_at
from ..arguments import BaseArguments, loading_options, own_value
from .model_kinds import ModelKind
from .pipeline import DataPipeline

logger = logging.getLogger(__name__)

ModelSource: TypeAlias = nn.Module | PreTrainedConfig | str | os.PathLike[str]


def tokenizer_of(source: ModelSource | None, args: BaseArguments) -> PreTrainedTokenizerBase | None:
    """The tokenizer that goes with a model's name or config."""
    if isinstance(source, str | os.PathLike):
        return load_tokenizer(source, **loading_options(args))
    return load_tokenizer(source.name_or_path or "") if isinstance(source, PreTrainedConfig) else None


def prepare_model(
    source: ModelSource, kind: ModelKind, args: BaseArguments, peft_config: AdapterConfig | None, data: DataPipeline
) -> Model:
    """Load or build the model, and give it its kind's heads, the template's tokens, its adapter and its precision."""
    has_adapter = peft_config is not None
    if isinstance(source, str | os.PathLike):
        name, loading = os.fspath(source), Loading.parse(options := loading_options(args))
        dtype = loading.dtype or loading_dtype(has_adapter or bool(loading.folder(name).adapter_config), args.device)
        source = kind.load(name, **options | {"dtype": dtype})
    elif own_value(args, "model_init_kwargs"):
        raise ValueError("model_init_kwargs can be applied only to a model that is given by its name.")
    elif isinstance(source, PreTrainedConfig):
        source = kind.build(source, loading_dtype(has_adapter, args.device))
    model = kind.wrap(unwrap_policy(cast(Model, source)))
    keep_4bit_layout(model)

    new_token_ids, adapts_towers = _fit_vocabulary(model, args, data, has_adapter), not data.holds_text_alone(model)
    if peft_config is not None and isinstance(model, SavableWrapper):
        model.add_peft_adapter(peft_config, new_token_ids, adapts_towers)
    elif peft_config is not None:
        model = add_adapter(unwrap_head(model), peft_config, kind.peft_task(model), new_token_ids, adapts_towers)
    if args.process_index == 0 and (experts := frozen_experts(model)):
        logger.warning(
            "The adapter leaves the model's experts frozen, because they are fused weights and no linear layers. "
            f"To adapt them too, set target_parameters to {experts}."
        )
    if getattr(args, "activation_checkpointing", None) or args.gradient_checkpointing:
        check_checkpointing(model)
    if args.deepspeed_plugin is None:  # DeepSpeed keeps fp32 copies of its own.
        leave_fp16(model)
    return model


def _fit_vocabulary(model: Model, args: BaseArguments, data: DataPipeline, gets_adapter: bool) -> list[int]:
    """Give the template's tokens embeddings that train, and return the ids that a new adapter has to learn."""
    template_path = own_value(args, "chat_template_path")
    if template_path is None and not data.may_tokenize_training_rows:  # The script does its own tokenising.
        return []
    if (tokenizer := data.tokenizer_for(model)) is None:
        if template_path is not None:
            raise ValueError("chat_template_path needs a tokenizer; pass it as processing_class.")
        return []

    size = len(tokenizer)
    if template_path is not None:
        adopt_template(tokenizer, template_path)
        if isinstance(data.processing_class, ProcessorMixin):  # It would save its own over the tokenizer's.
            data.processing_class.chat_template = tokenizer.chat_template
    if is_peft_model(model) and len(tokenizer) > size:
        raise ValueError(
            f"{template_path} brings new tokens, which the model's adapter could not learn. Pass the model "
            "without an adapter, and a peft_config."
        )
    tokens, q_values = template_tokens(tokenizer), isinstance(model, PolicyWithILQLHeads) and vocabulary_size(model)
    created = embed_new_tokens(model, len(tokenizer), tokens)
    if q_values and vocabulary_size(model) != q_values:
        raise ValueError("The chat template brings new tokens, which the Q heads lack. Fine-tune with it first.")
    stop_at(model, template_stop_ids(tokenizer))
    if gets_adapter:
        return sorted({*created, *range(size, len(tokenizer)), *foreign_token_ids(model, tokens)})
    if created and not unwrap_peft(model).get_input_embeddings().weight.requires_grad:
        raise ValueError("The chat template brings new tokens, and the model's embeddings are frozen.")
    return []
