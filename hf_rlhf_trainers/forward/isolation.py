"""Which layers of a model would let the rows of a packed batch affect each other."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .attention import AttentionBackend, NotPackableError
from .hooks import patch_forward
from .patching import Forward
from .tracing import MIXES, TokenTracer


def is_states(value: object, tokens: int) -> TypeGuard[Tensor]:
    """Whether it is the states [1, tokens, ...] of a packed pass."""
    return isinstance(value, Tensor) and value.is_floating_point() and value.shape[:2] == (1, tokens)


@contextmanager
def finding_mixers(
    model: PreTrainedModel, poisoned: Tensor, attention: AttentionBackend
) -> Iterator[tuple[dict[nn.Module, str], AttentionBackend]]:
    """Watch one packed pass, in which the tokens that are `poisoned` [1, N] are NaN.

    However weak a leak between rows is, and in any precision, it carries a NaN along. The layer that leaks is noted and
    the leak is wiped away, so that one pass finds them all.

    Yields:
        What will be the layers that need rows, with a phrase for why; and the attention to run the pass with.
    """
    found: dict[nn.Module, str] = {}
    tracer = TokenTracer(tokens := poisoned.shape[1], found.setdefault)

    def leaked(states: Tensor) -> Tensor:
        return states.isnan() & ~poisoned.to(states.device).view(*poisoned.shape, *[1] * (states.dim() - 2))

    def watch(module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        states = args[0] if args else kwargs.get("hidden_states")
        if isinstance(module, PreTrainedModel):  # What a model does above its backbone is its readout's to check.
            with tracer.owned_by(None if module.can_generate() or module.base_model is not module else module):
                return forward(*args, **kwargs)
        if not is_states(states, tokens) or tracer.owner is None:
            return forward(*args, **kwargs)
        was_clean = not leaked(states).any()
        with tracer.owned_by(module):
            output = forward(*args, **kwargs)
        result = output[0] if isinstance(output, tuple) else output
        if was_clean and is_states(result, tokens) and (leak := leaked(result)).any():
            found.setdefault(module, MIXES)
            result.masked_fill_(leak, 0)
        return output

    def unwatched(query: Tensor, key: Tensor, value: Tensor, *layout: object) -> Tensor:
        # FlashAttention 3 and 4 read past a row's end and weigh that by 0, which is harmless for all but a NaN.
        with tracer.owned_by(None):
            inputs = (query, key, value)
            has_nan = torch.cat([each.isnan().flatten(1) for each in inputs], dim=1).any(1)
            output = attention(*(each.nan_to_num() for each in inputs), *layout)
            return output.masked_fill(has_nan[:, None, None], torch.nan)

    def poison(_embedding: nn.Module, _inputs: object, states: Tensor) -> Tensor:
        return states.masked_fill(poisoned[..., None].to(states.device), float("nan"))

    with ExitStack() as stack:
        for module in model.modules():
            if module._modules or not module._parameters:  # A lone projection or norm is judged with its parent.
                stack.enter_context(patch_forward(module, partial(watch, module, module.forward)))
        stack.enter_context(model.get_input_embeddings().register_forward_hook(poison))
        stack.enter_context(tracer)
        yield found, unwatched

    if whole := [module for module in found if isinstance(module, PreTrainedModel)]:
        raise NotPackableError(f"it {found[whole[0]]}")
    inner = {part for module in found for part in module.modules() if part is not module}
    findings = {type(module): finding for module, finding in found.items() if module not in inner}
    found.clear()
    found.update({module: findings[type(module)] for module in model.modules() if type(module) in findings})
