"""Which transformers class opens a config, for each task. Its auto classes have no public base to name as a type."""

import copy
from typing import Any

from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMultimodalLM, AutoModelForSeq2SeqLM
from transformers.configuration_utils import PreTrainedConfig
from transformers.models.auto import modeling_auto as auto

from ..checkpoints.formats import STOCK_HEAD
from ..distributed.sharding import without_weights
from ..introspection import check_has_decoder, head_names


def language_model_class(config: PreTrainedConfig) -> Any:
    """The auto class of the language model that `config` describes, with any towers that it was published with."""
    check_has_decoder(config)
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    names_text_class = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type) in (config.architectures or ())
    is_multimodal = config.model_type in auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES and not names_text_class
    return AutoModelForMultimodalLM if is_multimodal else AutoModelForCausalLM


def backbone_class(config: PreTrainedConfig) -> Any:
    """`AutoModel`, or for an architecture without a bare class, such as Llama 4, the language model's."""
    if type(config) in auto.MODEL_MAPPING or "AutoModel" in getattr(config, "auto_map", ()):
        return AutoModel
    return language_model_class(config)


def has_classifier(config: PreTrainedConfig) -> bool:
    """Whether `AutoModelForSequenceClassification` opens the architecture."""
    in_remote_code = "AutoModelForSequenceClassification" in getattr(config, "auto_map", ())
    return in_remote_code or type(config) in auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def has_score_layer(config: PreTrainedConfig) -> bool:
    """Whether the architecture's classifier is its backbone and one `score` layer without a bias, as decoders' are."""
    if type(config) not in auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return False
    classifier_class = auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    with without_weights():
        classifier = classifier_class(copy.deepcopy(config))  # type: ignore[operator]
    score = getattr(classifier, STOCK_HEAD, None)
    return head_names(classifier) == [STOCK_HEAD] and isinstance(score, nn.Linear) and score.bias is None
