"""The bare backbone under a scoring head, from a folder or from a live model."""

import copy
from typing import Any

from transformers import AutoModel

from ...checkpoints.folder import SavedFolder
from ...distributed.sharding import has_shards, without_weights
from ..adapter_files import load_adapter
from ..adapters import BACKBONE_TASK
from ..anatomy import is_peft_model, without_head, without_peft
from ..opening import build_model, open_model
from ..options import Loading
from ..quantization import is_quantized, prepare_quantized


def open_backbone(saved: SavedFolder, loading: Loading) -> Any:
    """The saved model without its task's head, under its adapter if it has one."""
    opened = open_model(AutoModel, saved, loading)
    opened.check()
    if not saved.adapter_config:
        return opened.model
    prepare_quantized(opened.model)
    return load_adapter(opened.model, saved, BACKBONE_TASK, trainable=True).eval()


def live_backbone(model: Any) -> Any:
    """The same of a live model, with the very same weights."""
    model = without_head(model)
    inner = without_peft(model)
    if not hasattr(inner, "base_model_prefix"):
        raise TypeError(f"Expected a name, a config or a transformers model, not {type(model).__name__}.")
    if inner.base_model is inner and not inner.can_generate():
        return model
    if is_peft_model(model):
        raise ValueError("This adapter wraps a model with a head of its own. Save it, and pass its folder.")
    if inner.base_model is not inner:
        return inner.base_model
    with without_weights():
        backbone = build_model(AutoModel, inner.config)
    if own := [child for child in inner.children() if type(child) is type(backbone)]:
        return own[0]
    # T5 and its like have their encoder and decoder directly, so the bare class is built around the same weights.
    for name, _ in list(backbone.named_children()):
        setattr(backbone, name, getattr(inner, name))
    backbone.name_or_path = backbone.config.name_or_path = inner.name_or_path
    return backbone.train(inner.training)


def copy_of_backbone(model: Any) -> Any:
    """`live_backbone` with weights of its own, which train."""
    if has_shards(model):
        raise ValueError("A sharded model cannot be copied. Save it, and pass its folder.")
    backbone = copy.deepcopy(live_backbone(model))
    if not any(parameter.requires_grad for parameter in backbone.parameters()):
        _unfreeze(backbone)
    return backbone


def _unfreeze(backbone: Any) -> None:
    """A reward model is usually frozen by the time that a critic starts from it."""
    if is_peft_model(backbone):
        for name, parameter in backbone.named_parameters():
            parameter.requires_grad_(backbone.active_adapter in name.split("."))
    elif not is_quantized(backbone):
        backbone.requires_grad_(True)
