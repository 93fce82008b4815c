"""The bare backbone under a scoring head, from a folder or from a live model."""

import copy
from typing import cast

from torch import nn
from transformers import AutoModel, PreTrainedModel

from ...checkpoints.folder import SavedFolder
from ...distributed.sharding import has_shards, without_weights
from ...introspection import head_names, is_encoder_decoder, is_peft_model, unwrap_head, unwrap_peft
from ...wrapper import InnerModel
from ..options import Loading
from ..peft.files import load_adapter
from ..peft.setup import BACKBONE_TASK
from ..pretrained import backbone_class, build_model, open_model, read_config
from ..quantization import is_quantized, prepare_quantized
from ..towers import decoder_name

_LOADING_NOTES = ["hub_options", "hf_device_map", "hf_quantizer", "is_quantized", "quantization_method"]
_LOADING_NOTES += ["is_loaded_in_4bit", "is_loaded_in_8bit"]


def open_backbone(saved: SavedFolder, loading: Loading) -> InnerModel:
    """The saved model without its task's head, under its adapter if it has one."""
    opened = open_model(backbone_class(read_config(saved, loading)), saved, loading)
    opened.check(may_be_new=head_names(opened.model))
    backbone = live_backbone(opened.model)
    if not saved.adapter_config:
        return backbone
    prepare_quantized(backbone)
    return load_adapter(unwrap_peft(backbone), saved, BACKBONE_TASK, trainable=True).eval()


def live_backbone(model: nn.Module) -> InnerModel:
    """A live model without its task's head, with the very same weights."""
    model = unwrap_head(model)
    inner = unwrap_peft(model)
    if not hasattr(inner, "base_model_prefix"):
        raise TypeError(f"Expected a name, a config or a transformers model, not {type(model).__name__}.")
    if inner.base_model is inner and not inner.can_generate():
        return model
    if is_peft_model(model):
        raise ValueError(
            "This PeftModel wraps a model that already has a head, so it cannot be used as a backbone directly. Save "
            "it, and pass its folder."
        )
    if inner.base_model is not inner:
        return _as_loaded(inner.base_model, inner)
    if not is_encoder_decoder(inner):  # Llama 4 has no bare class with its tower.
        return _as_loaded(inner.get_submodule(decoder_name(inner)), inner)
    with without_weights():
        backbone = build_model(AutoModel, inner.config)
    if own := [child for child in inner.children() if type(child) is type(backbone)]:
        return _as_loaded(own[0], inner)
    # T5 and its like have their encoder and decoder directly, so the bare class is built around the same weights.
    for name, _ in list(backbone.named_children()):
        setattr(backbone, name, getattr(inner, name))
    return _as_loaded(backbone, inner).train(inner.training)


def copy_of_backbone(model: nn.Module) -> InnerModel:
    """`live_backbone` with weights of its own, which train."""
    if has_shards(model):
        raise ValueError("A sharded model cannot be copied. Save it, and pass its folder.")
    backbone = copy.deepcopy(live_backbone(model))
    if not any(parameter.requires_grad for parameter in backbone.parameters()):
        _unfreeze(backbone)
    return backbone


def _as_loaded(part: nn.Module, model: PreTrainedModel) -> PreTrainedModel:
    """transformers notes only on the outer model where it was read, and how it was quantised and placed."""
    backbone = cast(PreTrainedModel, part)
    backbone.name_or_path = backbone.config.name_or_path = model.name_or_path
    vars(backbone).update({name: vars(model)[name] for name in _LOADING_NOTES if name in vars(model)})
    return backbone


def _unfreeze(backbone: InnerModel) -> None:
    """A reward model is usually frozen by the time that a critic starts from it."""
    if is_peft_model(backbone):
        for name, parameter in backbone.named_parameters():
            parameter.requires_grad_(backbone.active_adapter in name.split("."))
    elif not is_quantized(backbone):
        backbone.requires_grad_(True)
