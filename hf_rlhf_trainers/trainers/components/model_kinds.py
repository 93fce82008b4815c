"""The kinds of model that a trainer can train."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ...introspection import Model, is_encoder_decoder, is_language_model, text_config, unwrap_head, unwrap_peft
from ...models.heads.base import ModelWithHead
from ...models.heads.language import LanguageModelWithHead
from ...models.heads.policy import PolicyWithValueHead
from ...models.heads.reward_critic import RewardModel, ScoringModel
from ...models.loading import build_reward_model, load_language_model, load_reward_model, with_heads
from ...models.peft.setup import check_head_is_saved
from ...models.policy_wrapper import PolicyWrapper
from ...models.pretrained import build_model, has_classifier, language_model_class
from ...models.towers import tower_names
from .critic import critic_of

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
            raise ValueError(f"Expected a language model, and a {type(model).__name__} gives no logits.")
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
        return policy

    def unused_weights(self, model: Model, has_custom_loss: bool) -> list[nn.Parameter]:
        if not isinstance(model, PolicyWithValueHead):
            return []
        if self.head_classes is None:
            return [*model.head.parameters(), *model.companions.parameters()]
        return [] if (critic := critic_of(model)) is None else [*model.head.parameters(), *critic.weights_beside_head()]


class RewardKind(ModelKind):
    """A model that gives each row one score."""

    def load(self, name: str, **options: Any) -> Model:
        return load_reward_model(name, for_training=True, **options)

    def build(self, config: PreTrainedConfig, dtype: torch.dtype) -> Model:
        return build_reward_model(config, dtype=dtype)

    def wrap(self, model: Model) -> Model:
        is_language = isinstance(model, PreTrainedModel) and model.can_generate()
        if is_language and (tower_names(model) or not has_classifier(model.config)):
            model = RewardModel.from_backbone(model)
        if isinstance(model, ModelWithHead):
            model.check_gives_values()
            model.gives_rewards = True
            return model
        base = unwrap_peft(model)
        if text_config(model) is None or is_language_model(model) or base.base_model is base:
            problem = f"got {type(base).__name__}"
        elif model.config.num_labels != 1:
            problem = f"this one has num_labels={model.config.num_labels}"
        else:
            if getattr(model, "peft_config", None):
                check_head_is_saved(model)
            return model
        raise ValueError(
            "RewardTrainer needs an AutoModelForSequenceClassification with num_labels=1, a RewardModel or a model "
            f"with a value head; {problem}."
        )

    def peft_task(self, model: Model) -> str:
        return "SEQ_CLS"

    def unused_weights(self, model: Model, has_custom_loss: bool) -> list[nn.Parameter]:
        return model.weights_beside_head() if isinstance(model, ModelWithHead) and not has_custom_loss else []
