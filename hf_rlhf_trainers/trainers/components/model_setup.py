"""From what the user passed as `model` to a model of the trainer's kind that is ready to train."""

import logging
import os
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from ...data.chat.rendering import template_stop_ids
from ...data.chat.templates import adopt_template, template_tokens
from ...introspection import (
    Model,
    is_encoder_decoder,
    is_language_model,
    is_peft_model,
    text_config,
    unwrap_head,
    unwrap_peft,
    vocabulary_size,
)
from ...models.attributes import Attributes
from ...models.base import SavableWrapper
from ...models.heads.base import ModelWithHead
from ...models.heads.ilql import PolicyWithILQLHeads
from ...models.heads.language import LanguageModelWithHead
from ...models.heads.policy import PolicyWithValueHead
from ...models.heads.reward_critic import RewardModel, ScoringModel
from ...models.loading import (
    build_reward_model,
    load_language_model,
    load_reward_model,
    no_classifier_error,
    with_heads,
)
from ...models.options import AdapterConfig, Loading
from ...models.peft.setup import add_adapter, check_checkpointing, check_head_is_saved
from ...models.peft.targets import frozen_experts
from ...models.policy_wrapper import PolicyWrapper, unwrap_policy
from ...models.precision import leave_fp16, loading_dtype
from ...models.pretrained import build_model, has_classifier, language_model_class
from ...models.quantization import dequantizing, keep_4bit_layout, keep_dequantized
from ...models.tokenizers import load_tokenizer
from ...models.towers import tower_names
from ...models.vocabulary import embed_new_tokens, foreign_token_ids, stop_at
from ...module_tree import forget_tree
from ...trl.special_tokens import set_named_tokens
from ..arguments import BaseArguments, loading_options, own_value
from .critic import critic_of
from .pipeline import DataPipeline

logger = logging.getLogger(__name__)

ModelSource: TypeAlias = nn.Module | PreTrainedConfig | str | os.PathLike[str]


Policy = PolicyWrapper | PolicyWithValueHead


@dataclass(frozen=True)
class ModelKind:
    """A language model, trained as it comes. Subclasses are the other kinds.

    Attributes:
        head_classes: The causal and the encoder-decoder class with the heads that the method needs, if any.
    """

    head_classes: tuple[type[LanguageModelWithHead], type[LanguageModelWithHead]] | None = None

    def load(self, name: str, **options: Any) -> Model:
        """Load a model of this kind."""
        if self.head_classes is None:
            return load_language_model(name, **options)
        return with_heads(self.head_classes, name, **options)

    def build(self, config: PreTrainedConfig, dtype: torch.dtype) -> Model:
        """Build one with random weights."""
        if self.head_classes is None:
            return build_model(language_model_class(config), config, dtype=dtype)
        return with_heads(self.head_classes, config, dtype=dtype)

    def wrap(self, model: Model) -> Model:
        """The model with the heads or the wrapper that it lacks. Raises if it cannot be one of this kind."""
        if self.head_classes is None and isinstance(model, ScoringModel):
            raise ValueError(f"Expected a language model, but a {type(model).__name__} gives no logits.")
        return model if self.head_classes is None else with_heads(self.head_classes, model)

    def peft_task(self, model: Model) -> str:
        """peft's `task_type` for a `model` without a wrapper of ours."""
        return "SEQ_2_SEQ_LM" if is_encoder_decoder(model) else "CAUSAL_LM"

    def unused_weights(self, model: Model, has_custom_loss: bool) -> list[nn.Parameter]:
        """The weights that the loss does not reach."""
        is_spare = self.head_classes is None and not has_custom_loss
        return list(model.head.parameters()) if is_spare and isinstance(model, LanguageModelWithHead) else []


class PolicyKind(ModelKind):
    """A language model that trains without dropout, in a wrapper that has room for a reference and a critic."""

    def wrap(self, model: Model) -> Policy:
        model = model if self.head_classes is None else with_heads(self.head_classes, model)
        if isinstance(model, ModelWithHead) and not isinstance(model, PolicyWithValueHead):
            raise ValueError(f"Expected a language model, with or without a value head, not a {type(model).__name__}.")
        policy = model if isinstance(model, PolicyWithValueHead) else PolicyWrapper(unwrap_head(model))
        if "reference" in policy.companions:  # An earlier trainer's.
            del policy.companions["reference"]
            forget_tree(policy)
        return policy

    def unused_weights(self, model: Model, has_custom_loss: bool) -> list[nn.Parameter]:
        if not isinstance(model, PolicyWithValueHead):
            return []
        if self.head_classes is None:
            return [*model.head.parameters(), *model.companions.parameters()]
        return [] if (critic := critic_of(model)) is None else [*model.head.parameters(), *critic.weights_beside_head()]


@dataclass(frozen=True)
class RewardKind(ModelKind):
    """A model that gives each row one score, or else a prediction for each of the `attributes`."""

    attributes: Attributes | None = None

    @property
    def outputs(self) -> int:
        """How many its head has."""
        return 1 if self.attributes is None else len(self.attributes.names)

    def load(self, name: str, **options: Any) -> Model:
        return load_reward_model(name, for_training=True, attributes=self.attributes, **options)

    def build(self, config: PreTrainedConfig, dtype: torch.dtype) -> Model:
        return build_reward_model(config, self.outputs, dtype=dtype)

    def wrap(self, model: Model) -> Model:
        is_language = isinstance(model, PreTrainedModel) and model.can_generate()
        if is_language and (tower_names(model) or not has_classifier(model.config)):
            model = RewardModel.from_backbone(model)
        if isinstance(model, ModelWithHead):
            if self.attributes is not None:
                raise no_classifier_error(f"this {type(model).__name__}")
            model.check_gives_values()
            model.gives_rewards = True
            return model
        base = unwrap_peft(model)
        if text_config(model) is None or is_language_model(model) or base.base_model is base:
            problem = f"got {type(base).__name__}"
        elif model.config.num_labels != self.outputs:
            problem = f"this one has num_labels={model.config.num_labels}"
        else:
            if getattr(model, "peft_config", None):
                check_head_is_saved(model)
            if self.attributes is not None:
                self.attributes.store(model.config)
            return model
        if self.attributes is not None:
            raise ValueError(
                f"To learn {', '.join(self.attributes.names)}, RewardTrainer needs a name, a config or an "
                f"AutoModelForSequenceClassification with num_labels={self.outputs}; {problem}."
            )
        raise ValueError(
            "RewardTrainer needs an AutoModelForSequenceClassification with num_labels=1, a RewardModel or a model "
            f"with a value head; {problem}."
        )

    def peft_task(self, model: Model) -> str:
        return "SEQ_CLS"

    def unused_weights(self, model: Model, has_custom_loss: bool) -> list[nn.Parameter]:
        return model.weights_beside_head() if isinstance(model, ModelWithHead) and not has_custom_loss else []


def attributes_of(source: ModelSource, args: BaseArguments) -> Attributes | None:
    """Those that a model has been trained on, without loading it."""
    if isinstance(source, str | os.PathLike):
        return Attributes.of_folder(Loading.parse(loading_options(args)).folder(source))
    return Attributes.of(source if isinstance(source, PreTrainedConfig) else getattr(source, "config", None))


def tokenizer_of(source: ModelSource | None, args: BaseArguments) -> PreTrainedTokenizerBase | None:
    """The tokenizer that goes with a model's name or config."""
    if isinstance(source, str | os.PathLike):
        return load_tokenizer(source, **loading_options(args))
    return load_tokenizer(source.name_or_path or "") if isinstance(source, PreTrainedConfig) else None


def load_model(source: ModelSource, kind: ModelKind, args: BaseArguments, has_adapter: bool) -> nn.Module:
    """The model of a name or a config. A live one stays as it is."""
    if isinstance(source, str | os.PathLike):
        name, loading = os.fspath(source), Loading.parse(options := loading_options(args))
        saved = loading.folder(name)
        dtype = loading.dtype or loading_dtype(has_adapter or bool(saved.adapter_config), args.device)
        return kind.load(name, **options | {"dtype": dtype} | dequantizing(saved, loading))
    if own_value(args, "model_init_kwargs"):
        raise ValueError(
            "model_init_kwargs can be applied only to a model that is given by its name. Pass the name, or leave the "
            "option out."
        )
    if isinstance(source, PreTrainedConfig):
        return kind.build(source, loading_dtype(has_adapter, args.device))
    return source


def prepare_model(
    source: ModelSource, kind: ModelKind, args: BaseArguments, peft_config: AdapterConfig | None, data: DataPipeline
) -> Model:
    """Load or build the model, and give it its kind's heads, the template's tokens, its adapter and its precision."""
    has_adapter = peft_config is not None
    model = kind.wrap(unwrap_policy(cast(Model, load_model(source, kind, args, has_adapter))))
    keep_4bit_layout(model)
    keep_dequantized(model)

    new_token_ids = _fit_vocabulary(model, args, data, has_adapter) if data.fits_vocabulary else []
    adapts_towers = not data.holds_text_alone(model)
    if peft_config is not None and isinstance(model, SavableWrapper):
        model.add_peft_adapter(peft_config, new_token_ids, adapts_towers)
    elif peft_config is not None:
        model = add_adapter(unwrap_head(model), peft_config, kind.peft_task(model), new_token_ids, adapts_towers)
    if args.process_index == 0 and (experts := frozen_experts(model)):
        logger.warning(
            "The adapter leaves the model's experts frozen, because they are fused parameters and not linear layers. "
            f"To adapt them too, set target_parameters to {experts}."
        )
    if getattr(args, "activation_checkpointing", None) or args.gradient_checkpointing:
        check_checkpointing(model)
    if args.deepspeed_plugin is None:  # DeepSpeed keeps fp32 copies of its own.
        leave_fp16(model)
    return model


def _fit_vocabulary(model: Model, args: BaseArguments, data: DataPipeline, gets_adapter: bool) -> list[int]:
    """Give the template's tokens embeddings that train, and return the ids that a new adapter has to learn."""
    set_named_tokens(model, args, data.tokenizer_for)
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
            f"{template_path} adds new tokens, which the model's existing adapter cannot learn. Pass the model "
            "without an adapter, together with a peft_config."
        )
    tokens, q_values = template_tokens(tokenizer), isinstance(model, PolicyWithILQLHeads) and vocabulary_size(model)
    created = embed_new_tokens(model, len(tokenizer), tokens)
    if q_values and vocabulary_size(model) != q_values:
        raise ValueError(
            "The chat template adds new tokens, which the Q heads have no outputs for. Fine-tune the model with this "
            "template first."
        )
    stop_at(model, template_stop_ids(tokenizer))
    if gets_adapter:
        return sorted({*created, *range(size, len(tokenizer)), *foreign_token_ids(model, tokens)})
    if created and not unwrap_peft(model).get_input_embeddings().weight.requires_grad:
        raise ValueError(
            "The chat template adds new tokens, which cannot be learnt because the model's embeddings are frozen. "
            "Unfreeze them, or pass a peft_config."
        )
    return []
