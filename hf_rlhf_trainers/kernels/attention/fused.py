"""torch's fused attention kernels, called directly, since `scaled_dot_product_attention` hides their log-sum-exp.

Queries are [queries, heads, width], and keys and values [keys, key heads, width]. `visible` is a mask [queries, keys],
or True for a causal square, or False for no mask at all.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad


def fused_forward(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and the logits' log-sum-exp [queries, heads] in fp32. A query that sees nothing has 0 and -inf."""
    aten, inputs, bias = torch.ops.aten, _inputs(query, key, value), _bias(visible, query)
    if query.device.type == "cpu":
        output, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            *inputs, 0.0, visible is True, attn_mask=bias, scale=scale
        )
    else:  # The one CUDA kernel that takes every dtype, and a mask.
        output, lse, *_ = aten._scaled_dot_product_efficient_attention(
            *inputs, bias, True, 0.0, visible is True, scale=scale
        )
    output, lse = output[0].transpose(0, 1), lse[0, :, : len(query)].T
    if isinstance(visible, Tensor):
        is_blind = ~visible.any(1, keepdim=True)
        output, lse = output.masked_fill(is_blind[..., None], 0), lse.masked_fill(is_blind, -torch.inf)
    return output, lse


def fused_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor | bool,
    scale: float,
    gradient: Tensor,
    output: Tensor,
    lse: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The fp32 gradients of query, key and value, given the `output`, its `gradient` and its log-sum-exp."""
    aten, inputs, bias = torch.ops.aten, _inputs(query, key, value), _bias(visible, query)
    gradient, output = (each.contiguous().transpose(0, 1)[None] for each in (gradient, output))
    if query.device.type == "cpu":
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            gradient, *inputs, output, lse.contiguous().T[None], 0.0, visible is True, attn_mask=bias, scale=scale
        )
    else:
        lse = pad(lse.T[None], (0, 0 if torch.version.hip else -len(query) % 32), value=torch.inf).contiguous()
        no_seed, wanted = torch.zeros((), dtype=torch.long), [True, True, True, False]
        gradients = aten._scaled_dot_product_efficient_attention_backward(
            gradient, *inputs, bias, output, lse, no_seed, no_seed, 0.0, wanted, visible is True, scale=scale
        )
    to_query, to_key, to_value = (each[0].transpose(0, 1).float() for each in gradients[:3])
    return to_query, to_key.unflatten(1, (key.shape[1], -1)).sum(2), to_value.unflatten(1, (key.shape[1], -1)).sum(2)


def _inputs(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """[1, heads, tokens, width] each. Not every kernel takes grouped heads."""
    groups = query.shape[1] // key.shape[1]
    key, value = (each.repeat_interleave(groups, dim=1) if groups > 1 else each for each in (key, value))
    return [each.contiguous().transpose(0, 1)[None] for each in (query, key, value)]


def _bias(visible: Tensor | bool, query: Tensor) -> Tensor | None:
    if not isinstance(visible, Tensor):
        return None
    queries, keys = visible.shape
    bias = query.new_zeros(queries, keys + -keys % 16)[:, :keys]  # CUDA wants its rows aligned.
    return bias.masked_fill_(~visible, -torch.inf).expand(1, query.shape[1], queries, keys)
