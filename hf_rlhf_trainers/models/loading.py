"""The model that a trainer or a scorer needs, from a name or a folder in any checkpoint format."""

import copy
import logging
import os
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME

from ..checkpoints.folder import SavedFolder, is_name
from ..checkpoints.formats import VALUE_HEAD, find_head, no_head_error
from ..distributed.sharding import without_weights
from ..introspection import Model, check_has_decoder, head_names, is_encoder_decoder, shares_weights, vocabulary_size
from ..wrapper import InnerModel
from .attributes import Attributes
from .heads.base import ModelWithHead
from .heads.language import LanguageModelWithHead
from .heads.policy import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead
from .heads.reward_critic import CriticModel, RewardModel
from .options import Loading
from .peft.files import load_adapter
from .peft.setup import language_task, score_layer_name
from .pretrained import backbone_class, build_model, has_classifier, language_model_class, open_model, read_config

logger = logging.getLogger(__name__)

Name = str | os.PathLike[str]
_WithHead = TypeVar("_WithHead", bound=LanguageModelWithHead)
VALUE_HEAD_CLASSES = (AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead)


def load_language_model(name: Name, **options: Any) -> Model:
    """Load a decoder-only or encoder-decoder language model for training, with its value head if it has one."""
    return _load_language_model(name, None, options)


def load_frozen_model(name: Name, argument: str, **options: Any) -> Model:
    """The same for a model that a trainer's `argument` names. It is never trained, so none of it may be new."""
    return _load_language_model(name, argument, options)


def _load_language_model(name: Name, frozen_as: str | None, options: dict[str, Any]) -> Model:
    loading = Loading.parse(options)
    saved = loading.folder(name)
    if (head := find_head(saved)) is not None and head.name == VALUE_HEAD:
        return with_heads(VALUE_HEAD_CLASSES, name, **options)
    opened = open_model(language_model_class(read_config(saved, loading)), saved, loading)
    opened.check(may_be_new=head_names(opened.model))
    if new := sorted(opened.missing | opened.misshapen):
        lacks = f"{opened.source} has no {', '.join(new)}"
        if frozen_as is not None:
            raise ValueError(f"{lacks}, so its predictions would be random. {frozen_as} must be a language model.")
        logger.warning(f"{lacks}, so those weights are initialised randomly.")
    if not saved.adapter_config:
        return opened.model
    return load_adapter(opened.model, saved, language_task(opened.model), trainable=True)


def load_reward_model(name: Name, for_training: bool, attributes: Attributes | None = None, **options: Any) -> Model:
    """Load a model that gives one score, or the `attributes` (by default its own). Only to train may its head be new.

    That is the stock classifier, unless there is none, or the folder has a head that only a class of ours reads.
    """
    loading = Loading.parse(options)
    saved = loading.folder(name)
    if (head := find_head(saved)) is None and saved.adapter_config and "value_head_prefix" in saved.json(CONFIG_NAME):
        raise no_head_error(saved)
    if (head is None or head.is_stock) and has_classifier(read_config(saved, loading)):
        return _load_classifier(saved, loading, for_training, attributes)
    if attributes is not None:
        raise no_classifier_error(saved)
    if head is None:
        return (RewardModel.from_backbone if for_training else RewardModel.from_pretrained)(name, **options)
    if not for_training and saved.metadata.head is not None and saved.metadata.head.is_new:
        logger.warning(f"The head of {name} was never trained, so its scores are random.")
    elif not for_training and head.name == VALUE_HEAD and saved.metadata.head and not saved.metadata.head.gives_rewards:
        logger.warning(
            f"{name} is a policy with a value head, not a reward model, so its scores are value estimates and not "
            "learnt rewards."
        )
    if head.name == VALUE_HEAD:
        return with_heads(VALUE_HEAD_CLASSES, name, **options)
    return RewardModel.from_pretrained(name, **options)


def build_reward_model(config: PreTrainedConfig, outputs: int = 1, **options: Any) -> PreTrainedModel | RewardModel:
    """The stock classifier with that many outputs, or else a `RewardModel`, with random weights."""
    if not has_classifier(config):
        return RewardModel.from_backbone(config, **options)
    config = copy.deepcopy(config)
    config.num_labels = outputs
    return build_model(AutoModelForSequenceClassification, config, **options)


def no_classifier_error(model: object) -> ValueError:
    """The error for a model that is to learn ratings, and has a head of ours or needs one."""
    return ValueError(
        f"Training on ratings needs an AutoModelForSequenceClassification, and {model} cannot be loaded as one."
    )


def with_heads(
    classes: tuple[type[_WithHead], type[_WithHead]], source: Name | PreTrainedConfig | nn.Module, **options: Any
) -> _WithHead:
    """A name, a config or a live language model as whichever of a causal and an encoder-decoder class fits it."""
    if isinstance(source, classes):
        return source
    if isinstance(source, ModelWithHead):
        raise ValueError(f"Expected a language model or a {classes[0].__name__}, not a {type(source).__name__}.")
    if isinstance(source, PreTrainedConfig):
        return classes[source.is_encoder_decoder].from_config(source, **options)
    loading = Loading.parse(options)
    config = read_config(loading.folder(source), loading) if is_name(source) else getattr(source, "config", None)
    return classes[bool(getattr(config, "is_encoder_decoder", False))].from_pretrained(source, **options)


def load_critic(source: Name | SavedFolder | nn.Module) -> CriticModel:
    """A critic itself, a copy of a live reward model, or a saved model: with its head, or else a new one."""
    if isinstance(source, CriticModel):
        return source
    if not isinstance(source, str | os.PathLike | SavedFolder):
        return CriticModel.from_pretrained(source)
    saved = source if isinstance(source, SavedFolder) else SavedFolder(source)
    options: dict[str, Any] = saved.hub_options | ({} if saved.adapter_config else {"dtype": torch.float32})
    load = CriticModel.from_backbone if find_head(saved) is None else CriticModel.from_pretrained
    return load(saved.name, **options)


def check_critic(critic: CriticModel, policy: nn.Module, tokens: int) -> None:
    """Raise unless it can give the values of a `policy` whose tokenizer has that many `tokens`."""
    if vocabulary_size(critic) < tokens or is_encoder_decoder(critic) != is_encoder_decoder(policy):
        raise ValueError(
            "The value_model must have the policy's vocabulary, and be an encoder-decoder only if the policy is one, "
            "since it reads the policy's tokens."
        )
    if shares_weights(critic, policy):
        raise ValueError("The value_model shares weights with the model. Leave it out, to use the model's own head.")
    check_has_decoder(critic.config)


def load_skeleton(name: Name) -> PreTrainedModel:
    """The backbone of a model, or of an adapter's base, with its shapes and without any weights."""
    config = read_config(SavedFolder(name), Loading())
    with without_weights():
        return backbone_class(config).from_config(config, trust_remote_code=False)


def _load_classifier(saved: SavedFolder, loading: Loading, for_training: bool, asked: Attributes | None) -> InnerModel:
    own = Attributes.of_folder(saved)
    attributes = asked or own
    outputs = 1 if attributes is None else len(attributes.names)
    loading = replace(loading, model_options={**loading.model_options, "num_labels": outputs})
    opened = open_model(AutoModelForSequenceClassification, saved, loading)
    model, new = opened.model, opened.missing | opened.misshapen
    opened.check(may_be_new=head_names(model))
    if attributes is not None:
        attributes.store(model.config)
        if own is not None and own.names != attributes.names and len(own.names) == outputs:
            logger.warning(
                f"The head of {saved} was trained to predict {', '.join(own.names)}, and will now learn other "
                "attributes."
            )
    if saved.adapter_config:
        return load_adapter(model, saved, "SEQ_CLS", for_training, new_head=score_layer_name(model) if new else None)
    if new and not for_training:
        raise ValueError(
            f"{saved} has no trained reward head with one output ({', '.join(sorted(new))} in "
            f"{saved.place(min(new)).name}), so its scores would be random. Train one with RewardTrainer."
            + (" To score by a classifier's labels, give attribute_weights for them." if opened.misshapen else "")
        )
    if opened.misshapen:
        found = "more than one output" if attributes is None else "another number of outputs"
        logger.warning(f"The head of {saved} has {found}, so a new reward head replaces it.")
    return model
