"""NEFTune (Jain et al. 2023, arXiv 2310.05914): uniform noise on the token embeddings during training."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..introspection import Model, is_encoder_decoder, unwrap_head, unwrap_peft


@contextmanager
def neftune(model: Model, alpha: float) -> Iterator[None]:
    """Add noise of at most `alpha / sqrt(the row's own length * width)` to real tokens, in training mode only.

    An encoder-decoder gets it on its encoder's input. Rows must not share tokens.
    """
    current = threading.local()  # `DataParallel` runs its replicas in threads.

    def measure_rows(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, Any]) -> None:
        inputs = {**inspect.signature(module.forward).bind_partial(*args).arguments, **kwargs} if args else kwargs
        if inputs.get("input_ids") is None:
            raise ValueError("NEFTune adds noise to token embeddings, and this batch has no input_ids.")
        current.training = model.training  # A frozen trunk is in evaluation mode while the model trains.
        if (packed := inputs.get("packed_batch")) is not None:
            current.lengths = packed.row_lengths
        else:
            current.lengths = _row_lengths(inputs["input_ids"], *map(inputs.get, ("attention_mask", "position_ids")))

    def add_noise(_embedding: nn.Module, _inputs: object, output: Tensor) -> Tensor | None:
        # Only a pass's first call embeds its input; later ones embed a decoder's input or token types.
        lengths, current.lengths = getattr(current, "lengths", None), None
        if lengths is None or not current.training:
            return None
        bounds = torch.where(lengths > 0, alpha * (lengths * output.shape[-1]).rsqrt(), 0).to(output.device)
        noise = torch.empty_like(output, dtype=torch.float32).uniform_(-1, 1)
        return output + (noise * bounds[..., None]).to(output.dtype)

    with ExitStack() as stack:
        stack.enter_context(unwrap_head(model).register_forward_pre_hook(measure_rows, with_kwargs=True))
        for embedding in _input_embeddings(unwrap_peft(model)):
            stack.enter_context(embedding.register_forward_hook(add_noise))
        yield


def _row_lengths(input_ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> Tensor:
    """[rows, width]: the length of the example that each token belongs to, and 0 at padding."""
    mask = torch.ones_like(input_ids)
    if attention_mask is not None and attention_mask.shape == input_ids.shape:
        mask = (attention_mask != 0).long()
    # Where several examples lie in one row, each starts at position 0.
    examples = torch.zeros_like(mask) if position_ids is None else ((position_ids == 0) * mask).cumsum(1)
    sizes = mask.new_zeros(len(mask), mask.shape[1] + 1).scatter_add_(1, examples, mask)
    return sizes.gather(1, examples) * mask


def _input_embeddings(model: PreTrainedModel) -> set[nn.Module]:
    # T5's and BART's encoders have modules of their own that only share the weight; prompt tuning calls the model's.
    encoder = [model.get_encoder().get_input_embeddings()] if is_encoder_decoder(model) else []
    return {model.get_input_embeddings(), *encoder}
