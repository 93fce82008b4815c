"""Keeping what is trained in a precision that can be trained."""

import logging
from functools import partial
from itertools import compress

import torch
from torch import Tensor, nn

from ..distributed.collectives import all_gather_objects
from ..distributed.sharding import has_shards, local_part
from ..errors import DivergenceError
from ..introspection import head_names, is_peft_model, unwrap_peft

logger = logging.getLogger(__name__)

HALF = (torch.float16, torch.bfloat16)
_SAMPLES = 1024


def loading_dtype(frozen_base: bool, device: torch.device) -> torch.dtype:
    """fp32 for weights that train; bf16 for a frozen base on a GPU that has it."""
    return torch.bfloat16 if frozen_base and has_bf16(device) else torch.float32


def has_bf16(device: torch.device) -> bool:
    """Whether it is a GPU whose hardware computes in bf16."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def leave_fp16(model: nn.Module) -> None:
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


def share_rounded_away(optimizer: torch.optim.Optimizer) -> float:
    """The share of the optimizer's weights that are bf16, and so coarse that a step of the learning rate is lost.

    That is about the size of Adam's steps. It is estimated on a sample of this process's weights.
    """
    lost, total = 0.0, 0
    for group in optimizer.param_groups:
        rate = float(group.get("initial_lr", group.get("lr")) or 0)
        keeps_rest = any(group[name] is not False for name in group if "kahan" in name or "stochastic" in name)
        for weight in group["params"] if rate else ():
            values = local_part(weight).flatten() if weight.requires_grad and not weight.is_meta else torch.empty(0)
            total += len(values)
            if values.dtype == torch.bfloat16 and len(values) and not keeps_rest:
                sample = values[:: len(values) // _SAMPLES + 1].abs()
                lost += len(values) * float(((sample.float() + rate).to(sample.dtype) == sample).float().mean())
    return lost / max(total, 1)


def check_finite(model: nn.Module, occasion: str) -> None:
    """Before a save, raise if a weight holds a NaN or an infinity. If the model is sharded, every process must ask."""
    weights = {name: local_part(weight) for name, weight in model.named_parameters()}
    is_lost = torch.zeros(len(weights), dtype=torch.int32)
    for number, weight in enumerate(weights.values()):
        if weight.is_floating_point() and weight.element_size() > 1 and weight.numel() and not weight.is_meta:
            is_lost[number] = not torch.stack(torch.aminmax(weight)).isfinite().all()  # Without a copy of its size.
    if has_shards(model):
        is_lost = torch.stack(all_gather_objects(is_lost)).sum(0)
    if names := list(compress(weights, is_lost.tolist())):
        raise DivergenceError(
            f"Nothing was saved {occasion}, because these weights are not finite: {', '.join(names[:3])}. Earlier "
            "saves are untouched."
        )


def upcast_adapter(model: nn.Module) -> None:
    """Hold a `PeftModel`'s own weights in fp32 over a half-precision base, with or without autocast."""
    base = unwrap_peft(model)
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
        module.register_forward_hook(partial(_output_to, output_dtype))


def _inputs_to_fp32(_module: nn.Module, inputs: tuple[object, ...]) -> tuple[object, ...]:
    return tuple(each.float() if isinstance(each, Tensor) and each.is_floating_point() else each for each in inputs)


def _output_to(dtype: torch.dtype, _module: nn.Module, _inputs: object, output: object) -> object:
    return output.to(dtype) if isinstance(output, Tensor) else output
