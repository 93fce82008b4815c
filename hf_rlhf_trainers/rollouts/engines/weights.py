"""A policy's weights in the form in which another engine loads them."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from peft import PeftModel, get_peft_model_state_dict
from peft.utils.integrations import dequantize_bnb_weight
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from ...checkpoints.tensor_files import write_tensors
from ...distributed.sharding import full_state_dict, full_tensor, is_sharded
from ...introspection import is_encoder_decoder, is_peft_model, unwrap_head, unwrap_peft

_LAYER = re.compile(r".*?\.\d+\.")
_BEYOND_LORA = (
    "use_dora",
    "modules_to_save",
    "trainable_token_indices",
    "alpha_pattern",
    "lora_bias",
    "layer_replication",
)
_QUANTIZER_STATE = re.compile(r"\.(weight\.[\w.]+|SCB|weight_format)$")


def check_for_vllm(model: nn.Module) -> None:
    """Raise unless vLLM can be given all that is trained."""
    if is_encoder_decoder(model):
        raise ValueError("use_vllm needs a decoder-only model.")
    if (config := adapter_config(model)) is None:
        return
    used = [name for name in _BEYOND_LORA if getattr(config, name, None)]
    used += ["bias"] * (getattr(config, "bias", "none") != "none")
    if config.peft_type != "LORA" or used:
        found = f"sets {used[0]}" if config.peft_type == "LORA" else f"is {config.peft_type.value}"
        raise ValueError(f"vLLM loads only plain LoRA adapters, and this one {found}. Leave out use_vllm.")


def adapter_config(model: nn.Module) -> Any:
    """That of the adapter that is trained, or None."""
    return inner.active_peft_config if is_peft_model(inner := unwrap_head(model)) else None


def checkpoint_layers(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """The language model without any adapter, one layer at a time, under the names that its checkpoints have.

    Tied weights come under both names, since vLLM may keep a copy for each. All processes must go through it together.
    """
    base, is_adapted = unwrap_peft(model), adapter_config(model) is not None
    state = base.state_dict(keep_vars=True)
    quantized = {f"{name}.weight": each for name, each in base.named_modules() if _is_quantized(each)}
    names = [name for name in state if not (is_adapted and "lora_" in name) and not _QUANTIZER_STATE.search(name)]
    for _, layer in groupby(names, key=lambda name: (found := _LAYER.match(name)) and found[0]):
        tensors = {name.replace(".base_layer.", "."): _whole(state[name], quantized.get(name)) for name in layer}
        yield revert_weight_conversion(base, tensors)


def write_lora(model: nn.Module, folder: Path | None) -> None:
    """Write the adapter that is trained. All processes call it, those that have nothing to write without a `folder`."""
    adapted = unwrap_head(model)
    assert isinstance(adapted, PeftModel)
    name = adapted.active_adapter
    state = full_state_dict(adapted, lambda key, _: name in key.split("."), keep=folder is not None)
    if folder is not None:
        weights = get_peft_model_state_dict(adapted, state, name, save_embedding_layers=False)
        write_tensors(folder / ADAPTER_SAFE_WEIGHTS_NAME, weights)
        adapted.active_peft_config.save_pretrained(str(folder))


def _is_quantized(module: nn.Module) -> bool:
    return type(module).__module__.startswith("bitsandbytes.")


def _whole(tensor: Tensor, quantized: Any) -> Tensor:
    if quantized is not None:
        return dequantize_bnb_weight(quantized.weight, getattr(quantized, "state", None))
    return full_tensor(tensor) if is_sharded(tensor) else tensor.detach()
