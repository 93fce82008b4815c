"""`cast_lm_head_to_fp32`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..introspection import Model, shares_weights, unwrap_peft
from ..models.precision import compute_in_fp32


def project_in_fp32(model: Model) -> None:
    """Hold the vocabulary projection in fp32, and compute it so even under autocast (arXiv 2506.13585)."""
    base = unwrap_peft(model)
    head, embeddings = base.get_output_embeddings(), base.get_input_embeddings()
    if shares_weights(head, embeddings):
        compute_in_fp32(embeddings, output_dtype=next(embeddings.parameters()).dtype)
    head.forward = partial(_in_fp32, head.float().forward)


def _in_fp32(forward: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
    with torch.autocast(states.device.type, enabled=False):
        return forward(states.float())
