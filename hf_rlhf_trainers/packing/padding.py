"""Reading and moving the real tokens of padded rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..host import on_host, to_device


def left_padded(prompts: Sequence[list[int]], device: torch.device) -> dict[str, Tensor]:
    """`input_ids` and `attention_mask` [prompts, the longest one's length]."""
    width = max(map(len, prompts))
    # A row is padded with a token of its own, because a repetition penalty reads padding too.
    input_ids = torch.tensor([prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
    return {"input_ids": input_ids, "attention_mask": mask}


def at_last_token(values: Tensor, mask: Tensor) -> Tensor:
    """Pick from `values` [rows, width] at the last position where `mask` [rows, width] is true."""
    last = (mask * torch.arange(mask.shape[1], device=mask.device)).argmax(1, keepdim=True)
    return values.gather(1, last).squeeze(1)


def padding_last(values: Tensor, mask: Tensor) -> Tensor:
    """Move each row's real entries of `values` [rows, width] to its start; [rows, the longest row's length]."""
    mask = on_host(mask)
    order = (~mask).byte().argsort(dim=1, stable=True)[:, : int(mask.sum(1).max())]
    return values.gather(1, to_device(order, values.device))


def in_place_of(mask: Tensor, values: Tensor) -> Tensor:
    """Undo `padding_last` for `values` [rows, length, ...], giving [rows, width, ...] with 0 at padding."""
    rows = torch.arange(len(mask), device=values.device)[:, None]
    moved = values[rows, (mask.cumsum(1) - 1).clamp(min=0).to(values.device)]
    return moved.masked_fill(~mask.to(values.device).view(*mask.shape, *[1] * (values.dim() - 2)), 0)


def unpack_rows(
    input_ids: Tensor, attention_mask: Tensor, lengths: Sequence[int] | Tensor, inputs: Mapping[str, Any]
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Turn `input_ids` [1, N], its mask and other inputs of that shape into right-padded rows [rows, longest].

    Only ids are padded here. The fast path packs them again, with every shared prefix once.
    """
    lengths = torch.as_tensor(lengths, device=input_ids.device).flatten()
    if len(input_ids) != 1 or "decoder_input_ids" in inputs:
        raise ValueError(
            "With packed_seq_lens, input_ids must be one row [1, N], and decoder_input_ids cannot be given."
        )
    if len(lengths) == 0 or lengths.min() < 1 or lengths.sum() != attention_mask.sum():
        raise ValueError(
            f"packed_seq_lens must be positive and add up to the {int(attention_mask.sum())} real tokens; "
            f"got {lengths.tolist()}."
        )
    rows = torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]

    def unpacked(value: Tensor) -> Tensor:
        is_per_token = value.shape == attention_mask.shape
        return value.new_zeros(rows.shape).masked_scatter(rows, value[attention_mask]) if is_per_token else value

    # Positions that restart with each row say nothing new, and would keep the batch off the fast path.
    inputs = {name: unpacked(value) if isinstance(value, Tensor) else value for name, value in inputs.items()}
    if "position_ids" in inputs and torch.equal(inputs["position_ids"], (rows.cumsum(1) - 1) * rows):
        del inputs["position_ids"]
    return unpacked(input_ids), rows, inputs
