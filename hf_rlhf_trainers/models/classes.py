"""Which transformers class opens a config, for each task. Its auto classes have no public base to name as a type."""

from typing import Any

from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMultimodalLM, AutoModelForSeq2SeqLM
from transformers.configuration_utils import PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
)

from ..introspection import check_has_decoder


def language_model_class(config: PreTrainedConfig) -> Any:
    """The auto class of the language model that `config` describes, with any towers that it was published with."""
    check_has_decoder(config)
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    names_text_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type) in (config.architectures or ())
    is_multimodal = config.model_type in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES and not names_text_class
    return AutoModelForMultimodalLM if is_multimodal else AutoModelForCausalLM


def backbone_class(config: PreTrainedConfig) -> Any:
    """`AutoModel`, or for an architecture without a bare class, such as Llama 4, the language model's."""
    if type(config) in MODEL_MAPPING or "AutoModel" in getattr(config, "auto_map", ()):
        return AutoModel
    return language_model_class(config)


def has_classifier(config: PreTrainedConfig) -> bool:
    """Whether `AutoModelForSequenceClassification` opens the architecture."""
    in_remote_code = "AutoModelForSequenceClassification" in getattr(config, "auto_map", ())
    return in_remote_code or type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
