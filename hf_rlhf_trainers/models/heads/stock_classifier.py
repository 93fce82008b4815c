"""Whether a stock class can be a reward model of ours."""

import copy

from torch import nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, PreTrainedConfig

from ...checkpoints.formats import STOCK_HEAD
from ...distributed.sharding import without_weights
from ...introspection import head_names


def has_score_layer(config: PreTrainedConfig) -> bool:
    """Whether the architecture's classifier is its backbone and one `score` layer without a bias, as decoders' are."""
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return False
    classifier_class = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    with without_weights():
        classifier = classifier_class(copy.deepcopy(config))  # type: ignore[operator]
    score = getattr(classifier, STOCK_HEAD, None)
    return head_names(classifier) == [STOCK_HEAD] and isinstance(score, nn.Linear) and score.bias is None
