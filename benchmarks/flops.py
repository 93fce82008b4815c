"""The floating-point operations that a training run cannot do without."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch


def needed_flops(model: Any, batches: Iterable[Mapping[str, torch.Tensor]]) -> int:
    """Matrix products, forward and backward, for each batch's distinct tokens, and for logits at labels only."""
    config, head = model.config, model.get_output_embeddings()
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    matrices = (weight for weight in model.base_model.parameters() if weight.dim() == 2)
    weights = sum(weight.numel() for weight in matrices if id(weight) not in embeddings)
    head_width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    per_key = 2 * config.num_hidden_layers * config.num_attention_heads * head_width  # For a score and for a value.

    products = 0
    for batch in batches:
        prefixes: dict[tuple[int, int], int] = {}
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True):
            prefix = -1
            for position, token in enumerate(ids[mask != 0].tolist()):
                products += 0 if (prefix, token) in prefixes else weights + per_key * (position + 1)
                prefix = prefixes.setdefault((prefix, token), len(prefixes))
        if head is not None:
            products += int((batch["labels"][:, 1:] != -100).sum()) * head.weight.numel()
    return 6 * products  # Two operations each, and backward costs twice what forward does.
