"""The floating-point operations that a training run cannot do without."""

from collections.abc import Iterable, Mapping
from itertools import compress
from typing import Any

import torch


def needed_flops(model: Any, batches: Iterable[Mapping[str, torch.Tensor]]) -> int:
    """Matrix products, forward and backward, for each batch's distinct tokens, and for logits at labels only.

    Of a token that has no label to predict and no score, the last layer needs only the key and the value.
    """
    config, head = model.config, model.get_output_embeddings()
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    matrices = (weight for weight in model.base_model.parameters() if weight.dim() == 2)
    weights = sum(weight.numel() for weight in matrices if id(weight) not in embeddings)
    head_width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    layers, heads = config.num_hidden_layers, config.num_attention_heads
    per_key = 2 * heads * head_width  # For a score and for a value.
    key_and_value = 2 * config.hidden_size * getattr(config, "num_key_value_heads", heads) * head_width

    products = 0
    for batch in batches:
        prefixes: dict[tuple[int, int], int] = {}
        layer_costs, read = {}, set()
        for row, (ids, mask) in enumerate(zip(batch["input_ids"], batch["attention_mask"] != 0, strict=True)):
            path = [-1]
            for position, token in enumerate(ids[mask].tolist()):
                path.append(prefixes.setdefault((path[-1], token), len(prefixes)))
                layer_costs[path[-1]] = weights // layers + per_key * (position + 1)
            read.update(path[-1:] if head is None else compress(path[1:], batch["labels"][row, mask][1:] != -100))
        for token, cost in layer_costs.items():
            products += (layers - 1) * cost + (cost if token in read else key_and_value)
        if head is not None:
            products += int((batch["labels"][:, 1:] != -100).sum()) * head.weight.numel()
    return 6 * products  # Two operations each, and backward costs twice what forward does.
