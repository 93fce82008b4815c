"""The router's auxiliary loss for models that, unlike language models, do not compute it themselves."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from ..introspection import Model, is_checkpointing, text_config, unwrap_peft
from ..losses.moe import router_aux_loss
from ..packing.packed_batch import PackedBatch
from .hooks import overriding


def has_experts(model: Model) -> bool:
    """Whether the model is a mixture of experts that reports its routing."""
    config = text_config(model)
    return hasattr(config, "output_router_logits") and bool(getattr(config, "num_experts_per_tok", None))


def router_loss_coefficient(model: Model, asked: float | None) -> float:
    """The `asked` weight of the loss, or else the config's if that switches it on, as it does for a language model."""
    if asked and not has_experts(model):
        raise ValueError(
            "router_aux_loss_coef is set, but the model is not a mixture of experts that can return router_logits. "
            "Leave the option out."
        )
    if asked is not None:
        return asked
    config = text_config(model)
    is_on = has_experts(model) and getattr(config, "output_router_logits", False)
    return getattr(config, "router_aux_loss_coef", 0.0) if is_on else 0.0


def packed_router_loss(model: Model, router_logits: Sequence[Tensor], packed: PackedBatch) -> Tensor:
    """The unweighted loss over all of a packed batch's tokens, each counted once for each row that holds it."""
    weights = packed.joined(packed.multiplicity)[0]
    stacked = torch.stack([logits.flatten(0, -2).to(weights.device) for logits in router_logits], dim=1)
    experts_per_token = model.config.get_text_config().num_experts_per_tok
    return router_aux_loss(packed.joined(stacked[None])[0].unbind(1), experts_per_token, weights)


@contextmanager
def router_losses(model: Model, wanted: bool, replaces_own: bool = False) -> Iterator[list[Tensor]]:
    """If `wanted`, collect the unweighted loss of each pass through the model's backbone, be it padded or packed.

    With `replaces_own`, a language model adds none to its own loss meanwhile.
    """
    is_switched_off = replaces_own and has_experts(model)
    switch = overriding(text_config(model), output_router_logits=False) if is_switched_off else nullcontext()
    with switch, ExitStack() as stack:
        yield stack.enter_context(_collecting(model, replaces_own)) if wanted else []


def trained_router_loss(losses: Sequence[Tensor]) -> Tensor:
    """The mean over the passes with a gradient. Without any it is the last, since a reference runs first."""
    trained = [each for each in losses if each.requires_grad] or losses[-1:]
    return torch.stack([each.to(trained[0].device) for each in trained]).mean()


@contextmanager
def _collecting(model: Model, hides_routing: bool) -> Iterator[list[Tensor]]:
    losses: list[Tensor] = []
    backbone = unwrap_peft(model).base_model

    def ask_for_routing(_module: nn.Module, args: object, kwargs: dict[str, Any]) -> tuple[object, dict[str, Any]]:
        return args, {**kwargs, "output_router_logits": True}

    def measure(_module: nn.Module, _args: object, kwargs: dict[str, Any], output: ModelOutput) -> None:
        if not (router_logits := getattr(output, "router_logits", None)):
            raise ValueError(
                f"{type(backbone).__name__} returns no router_logits, so the load-balancing loss cannot be computed. "
                "Set router_aux_loss_coef=0."
            )
        states, mask = output[0], kwargs.get("attention_mask")
        if hides_routing:  # Some language models add their loss whenever they see it.
            output["router_logits"] = None
        if states.requires_grad and not router_logits[-1].requires_grad and is_checkpointing(backbone):
            raise ValueError(
                "The load-balancing loss gets no gradient under reentrant checkpointing. Pass use_reentrant=False in "
                "gradient_checkpointing_kwargs."
            )
        if (packed := kwargs.get("packed_batch")) is not None:
            losses.append(packed_router_loss(model, router_logits, packed))
            return
        # Prefix tuning's mask is longer than its tokens.
        weights = torch.ones_like(states[..., 0]) if mask is None else mask[:, -states.shape[1] :]
        layers = [logits.flatten(0, -2) for logits in router_logits]
        losses.append(router_aux_loss(layers, model.config.get_text_config().num_experts_per_tok, weights.flatten()))

    asking = backbone.register_forward_pre_hook(ask_for_routing, with_kwargs=True)
    with asking, backbone.register_forward_hook(measure, with_kwargs=True):
        yield losses
