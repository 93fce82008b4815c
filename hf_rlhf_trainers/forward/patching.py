"""Packed attention as a transformers attention implementation that is switched on for one pass."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import causal_mask_function

from ..kernels.attention.sdpa import attend
from ..packing.packed_batch import PackedBatch
from .activations import fused_activations

_IMPLEMENTATION = "hf_rlhf_packed"

# Keywords that reach an attention function without changing its result. Any other may, so it is declined.
_INERT_KEYWORDS = frozenset(
    {"cache_position", "logits_to_keep", "output_hidden_states", "output_router_logits", "position_ids", "return_dict"}
    | {"use_cache"}
    | {"sliding_window"}  # The mask carries it, also for the models that leave this keyword out.
)


class NotPackableError(RuntimeError):
    """The model asks for something that packed attention does not do."""


def model_inputs(packed: PackedBatch) -> dict[str, Any]:
    """The keywords that run a model on `packed` while `packed_attention` is on."""
    return {
        "input_ids": packed.input_ids,
        "position_ids": packed.position_ids,
        # Attention ignores this mask, and an expert-balancing loss weighs tokens by it: once for each row.
        "attention_mask": packed.multiplicity,
        "use_cache": False,
        "return_dict": True,
        # Gradient checkpointing replays forward keywords, so the packed batch travels as one.
        "packed_batch": packed,
    }


@contextmanager
def packed_attention(model: nn.Module) -> Iterator[None]:
    """Switch `model` to packed attention and fused activations, and back afterwards."""
    AttentionInterface.register(_IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, _describe_mask)
    # `set_attn_implementation` would validate, log and perhaps fetch kernels on every step.
    previous = [(config, config._attn_implementation_internal) for config in _configs(model)]
    try:
        for config, _ in previous:
            config._attn_implementation_internal = _IMPLEMENTATION
        with fused_activations(model):
            yield
    finally:
        for config, implementation in previous:
            config._attn_implementation_internal = implementation


def repeat_in_backward(model: nn.Module, outputs: Iterable[Tensor]) -> None:
    """Switch packed attention on during any backward pass through `outputs`, which may replay checkpointed layers."""

    def switch_on(_gradient: Tensor) -> None:
        switch = ExitStack()
        switch.enter_context(packed_attention(model))
        # If backward fails, the engine drops this callback, and finalising the generator switches back.
        torch.autograd.Variable._execution_engine.queue_callback(switch.close)

    if differentiable := [output for output in outputs if output.requires_grad]:
        torch.autograd.graph.register_multi_grad_hook(differentiable, switch_on, mode="any")


def _configs(model: nn.Module) -> list[Any]:
    configs = (vars(module).get("config") for module in model.modules())
    found = {id(config): config for config in configs if isinstance(config, PreTrainedConfig)}
    return [config for config in found.values() if config._attn_implementation_internal != _IMPLEMENTATION]


@dataclass
class CausalMask:
    """Stands in for the mask tensor: causal, within `window` tokens if that is set."""

    window: int | None


def _describe_mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> CausalMask:
    if mask_function is causal_mask_function:
        return CausalMask(None)
    if local_size is not None and not use_vmap:
        # A window is usually far longer than any test input, so ask the rule itself about its edges.
        positions = torch.tensor([0, 1, local_size - 1, local_size, local_size + 1, 2 * local_size])
        queries, keys, first = positions[:, None], positions[None, :], torch.tensor(0)
        expected = (keys <= queries) & (queries - keys < local_size)
        if torch.equal(mask_function(first, first, queries, keys).cpu(), expected):
            return CausalMask(local_size)
    raise NotPackableError("its attention mask is neither causal nor a causal sliding window")


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    packed_batch: PackedBatch | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Take [1, heads, N, width] tensors and return [1, N, heads, width], as transformers expects."""
    if packed_batch is None:
        raise NotPackableError("its layers do not pass keywords on to their attention")
    if not isinstance(attention_mask, CausalMask) or is_causal is False:
        raise NotPackableError("it builds its own attention mask")
    for name, setting in keywords.items():
        if name not in _INERT_KEYWORDS and setting is not None and setting is not False:
            raise NotPackableError(f"its attention uses `{name}`")
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return attend(query, key, value, packed_batch, attention_mask.window, scaling, dropout)[None], None
