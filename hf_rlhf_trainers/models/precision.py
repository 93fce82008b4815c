"""Keeping what is trained in a precision that can be trained."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from .anatomy import head_names, is_peft_model, without_peft

logger = logging.getLogger(__name__)

HALF = (torch.float16, torch.bfloat16)


def loading_dtype(frozen_base: bool, device: torch.device) -> torch.dtype:
    """fp32 for weights that train; bf16 for a frozen base on a GPU that has it."""
    use_bf16 = frozen_base and device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if use_bf16 else torch.float32


def leave_fp16(model: Any) -> None:
    """Move trainable fp16 weights to fp32. Adam's epsilon and most updates are below what fp16 can hold."""
    if not any(parameter.requires_grad and parameter.dtype == torch.float16 for parameter in model.parameters()):
        return
    logger.warning("The model's trainable weights are fp16, which cannot be trained stably; they are now fp32.")
    if is_peft_model(model):
        upcast_adapter(model)
    else:
        model.float()
        if hasattr(getattr(model, "config", None), "dtype"):
            model.config.dtype = torch.float32


def upcast_adapter(model: Any) -> None:
    """Hold a `PeftModel`'s own weights in fp32 over a half-precision base, with or without autocast."""
    base = without_peft(model)
    heads = {module for name in head_names(base) for module in getattr(base, name).modules()}
    for wrapper in base.modules():
        copies = wrapper._modules.get("modules_to_save")
        for module in copies.children() if copies is not None else ():
            dtype = next(module.parameters(), torch.empty(0)).dtype
            if dtype in HALF:  # Unlike LoRA's layers, peft's copies of whole modules do not cast what they are given.
                compute_in_fp32(module, output_dtype=None if module in heads else dtype)
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.dtype in HALF:
            parameter.data = parameter.data.float()


def compute_in_fp32(module: nn.Module, output_dtype: torch.dtype | None) -> None:
    """Hold `module` in fp32 inside a half-precision model, to which it hands back `output_dtype` if that is given."""
    module.float().register_forward_pre_hook(_inputs_to_fp32)
    if output_dtype is not None:
        module.register_forward_hook(_OutputTo(output_dtype))


def _inputs_to_fp32(_module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        value.float() if isinstance(value, Tensor) and value.is_floating_point() else value for value in inputs
    )


class _OutputTo:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __call__(self, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        return output.to(self.dtype) if isinstance(output, Tensor) else output
