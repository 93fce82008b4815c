"""Equal prompts computed once in `generate`, for a model whose cache holds more than keys and values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import Cache

from ..introspection import Model, is_encoder_decoder, sample_batch, unwrap_peft
from .probe import rounding_tolerance
from .strategies.projections import distinct_rows, pick_rows


@contextmanager
def shared_prefill(model: Model, prompts: Sequence[Sequence[int]]) -> Iterator[None]:
    """Have the first pass of one `generate` run on the distinct `prompts`, and copy its state to each sample.

    That pass is an encoder-decoder's encoder. Everything else is `generate`'s own, and so is the cache.
    """
    inner = unwrap_peft(model)
    module = inner.get_encoder() if is_encoder_decoder(model) else inner
    firsts, copies = distinct_rows(prompts)

    def before(_module: nn.Module, args: object, kwargs: dict[str, Any]) -> tuple[object, dict[str, Any]]:
        first.remove()
        tensors = {name: value for name, value in kwargs.items() if isinstance(value, Tensor)}
        # Multimodal models have several kinds of positions, in front of the rows.
        dims = {name: value.dim() - 2 if name == "position_ids" else 0 for name, value in tensors.items()}
        return args, kwargs | {name: pick_rows(firsts, len(copies), tensors[name], dim) for name, dim in dims.items()}

    def after(_module: nn.Module, _args: object, output: Any) -> Any:
        second.remove()
        for cache in {id(each): each for each in tree_leaves(output) if isinstance(each, Cache)}.values():
            cache.reorder_cache(cast(torch.LongTensor, copies))
        return tree_map_only(Tensor, partial(pick_rows, copies, len(firsts)), output)

    with (
        module.register_forward_pre_hook(before, with_kwargs=True) as first,
        module.register_forward_hook(after) as second,
    ):
        yield


def prefill_fallback_reason(model: Any, device: torch.device) -> str:
    """Why `shared_prefill` is not exact for the model, as a sample shows; or an empty string."""
    input_ids, mask = (each[[1, 0, 1]].flip(1) for each in sample_batch(model, device))
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "max_length": None, "do_sample": False, "num_beams": 1}
    options |= {"use_cache": True, "synced_gpus": False, "return_dict_in_generate": True, "output_logits": True}
    options |= {"output_router_logits": False} if getattr(model.config, "output_router_logits", False) else {}

    def logits() -> Tensor:
        # The second token is forced, since rounding could otherwise choose another.
        output = model.generate(input_ids=input_ids, attention_mask=mask, sequence_bias=[[[token], 1e4]], **options)
        return torch.stack(output.logits).float().nan_to_num(neginf=0)

    token = int(input_ids[1, 0])
    try:
        expected = logits()
        with shared_prefill(model, input_ids.tolist()):
            error = (logits() - expected).norm() / (expected - expected.mean(-1, keepdim=True)).norm()
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # A model that nobody has seen can keep its state anywhere.
        return f"its state cannot be copied ({failure!r:.200})"
    return "" if error <= rounding_tolerance(model) else f"its logits from a copied state differ by {error:.1%}"
