"""Quantised weights: a frozen base in 4 or 8 bits through bitsandbytes, and models that are published in MXFP4."""

from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME
from transformers.utils.quantization_config import Mxfp4Config

from ..checkpoints.folder import SavedFolder
from ..errors import require
from ..introspection import Model, unwrap_peft
from .options import Loading
from .precision import HALF, compute_in_fp32


def quantization_config(bits: int, compute_dtype: torch.dtype) -> BitsAndBytesConfig:
    """NF4 with double quantisation, as in QLoRA (Dettmers et al. 2023, arXiv 2305.14314), or LLM.int8()."""
    require("bitsandbytes", f"load_in_{bits}bit")
    if bits == 8:
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute_dtype,
    )


def saved_quantization_config(settings: dict[str, object]) -> BitsAndBytesConfig:
    """The config that `quantization_settings` described."""
    require("bitsandbytes", "This adapter was trained on a quantised base, which")
    return BitsAndBytesConfig.from_dict(settings)


def dequantizing(saved: SavedFolder, loading: Loading) -> dict[str, Any]:
    """The loading keywords that unpack a model stored in MXFP4, as gpt-oss is. They are empty for any other model.

    MXFP4 weights have no backward pass and take no adapter.
    """
    stored = saved.json(CONFIG_NAME).get("quantization_config") or {}
    is_packed = stored.get("quant_method") == "mxfp4" and not loading.quantizes
    return {"quantization_config": Mxfp4Config(dequantize=True)} if is_packed else {}


def cast_dequantized(model: PreTrainedModel, saved: SavedFolder) -> None:
    """Give unpacked weights the model's dtype. transformers 5.17 leaves those of MXFP4 in bf16, whatever was asked."""
    if saved.json(CONFIG_NAME).get("quantization_config") and not is_quantized(model):
        for weight in model.parameters():
            if weight.dtype == torch.bfloat16:
                weight.data = weight.data.to(model.config.dtype)


def keep_dequantized(model: nn.Module) -> None:
    """Have weights that were unpacked in loading saved as they are.

    transformers 5.17 tries to undo the unpacking, which loses the experts of MXFP4 and rounds the weights of FP8.
    """
    for module in model.modules():
        conversions = vars(module).get("_weight_conversions") or ()
        steps = (step for each in conversions for step in getattr(each, "operations", ()))
        if any(hasattr(step, "hf_quantizer") for step in steps) and not is_quantized(module):
            del module._weight_conversions


def quantization_settings(model: nn.Module) -> dict[str, object] | None:
    """How bitsandbytes quantised the model, or None."""
    config = getattr(getattr(unwrap_peft(model), "config", None), "quantization_config", None)
    if not is_quantized(model) or not isinstance(config, BitsAndBytesConfig):
        return None
    return {name: value for name, value in config.to_dict().items() if not name.startswith("_")}


def is_quantized(model: nn.Module) -> bool:
    """Whether any method quantised the model."""
    return bool(getattr(unwrap_peft(model), "is_quantized", False))


def prepare_quantized(model: Model) -> None:
    """Make a quantised transformers model ready for an adapter. Others stay as they are."""
    if not is_quantized(model):
        return
    keep_4bit_layout(model)
    model.disable_input_require_grads()
    model.enable_input_require_grads()  # Or a checkpointed layer would see nothing that needs a gradient.
    for module in model.modules():
        dtype = next(module.parameters(recurse=False), torch.empty(0)).dtype
        if "Norm" in type(module).__name__ and dtype in HALF:
            compute_in_fp32(module, output_dtype=dtype)


def keep_4bit_layout(model: nn.Module) -> None:
    """On a CPU with AVX-512 BF16, one evaluation would repack 4-bit weights for a kernel that has no backward pass."""
    for module in model.modules():
        if vars(module).get("support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False
