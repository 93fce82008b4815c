"""Where TRL loads and adapts a model otherwise than the top-level trainers do."""

import os
from typing import Any

import torch
from torch import nn
from transformers.utils import CONFIG_NAME
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from ..introspection import unwrap_peft
from ..models.options import Loading

_DEQUANTIZERS = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


def as_trl_loads(name: str | os.PathLike[str], options: dict[str, Any], quantization_config: object) -> dict[str, Any]:
    """The keywords for loading: fp32 unless they say otherwise, and dequantised if the stored form cannot train."""
    if quantization_config is not None:
        if "quantization_config" in options:
            raise ValueError("`quantization_config` is given both to the trainer and in model_init_kwargs. Keep one.")
        options = {**options, "quantization_config": quantization_config}
    loading = Loading.parse(options)
    if isinstance(loading.dtype, str) and loading.dtype not in ("auto", "float32", "bfloat16", "float16"):
        raise ValueError(f"dtype must be auto, float32, bfloat16 or float16; got {loading.dtype!r}.")
    stored = (loading.folder(name).json(CONFIG_NAME).get("quantization_config") or {}).get("quant_method")
    if stored in _DEQUANTIZERS and not loading.quantizes:
        options = {**options, "quantization_config": _DEQUANTIZERS[stored](dequantize=True)}
    return {**options, "dtype": loading.dtype or ("auto" if "dtype" in options else torch.float32)}


def learning_tokens(peft_config: Any, model: nn.Module, token_ids: list[int]) -> Any:
    """Have an adapter's config train the input embeddings of new tokens, and the whole vocabulary projection."""
    names = {module: name.rpartition(".")[2] for name, module in model.named_modules()}
    base, asked = unwrap_peft(model), peft_config.trainable_token_indices or {}
    embedding = names[base.get_input_embeddings()]
    indices = dict(asked) if isinstance(asked, dict) else {embedding: asked}
    peft_config.trainable_token_indices = indices | {embedding: [*indices.get(embedding, ()), *token_ids]}
    if (projection := base.get_output_embeddings()) is not None:
        peft_config.modules_to_save = list(dict.fromkeys([*(peft_config.modules_to_save or ()), names[projection]]))
    return peft_config


def round_quantized_adapter(model: nn.Module) -> None:
    """Hold the adapter of a bitsandbytes model in bf16, as QLoRA does. DoRA's magnitudes would not move in that."""
    if getattr(model, "is_loaded_in_4bit", False) or getattr(model, "is_loaded_in_8bit", False):
        for name, weight in model.named_parameters():
            if weight.requires_grad and "lora_magnitude_vector" not in name:
                weight.data = weight.data.bfloat16()
