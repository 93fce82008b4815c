"""A causal language model's loss on the fast path."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..distributed.collectives import all_reduce_max
from ..distributed.sharding import has_shards
from ..introspection import is_language_model, text_config, unwrap_peft
from ..kernels.cross_entropy import (
    IGNORE_INDEX,
    chunked_cross_entropy,
    linear_cross_entropy,
    row_negative_log_likelihood,
)
from ..packing.packed_batch import PackedBatch
from ..packing.ring_slice import RingSlice
from .hooks import patch_forward
from .patching import NotPackableError
from .router_loss import packed_router_loss
from .runner import Forward, Runner


class LanguageLoss(NamedTuple):
    """What one batch costs.

    Attributes:
        total: The loss summed over the labels.
        balancing: A mixture of experts' weighted load-balancing loss, or 0.
        row_nll: [rows] each row's summed negative log-likelihood, without gradient.
    """

    total: Tensor
    balancing: Tensor
    row_nll: Tensor


class LanguageRunner(Runner):
    """Computes the next-token loss from distinct tokens, with logits at labels only."""

    @property
    def head(self) -> nn.Module | None:
        """The vocabulary projection."""
        return unwrap_peft(self.model).get_output_embeddings() if is_language_model(self.model) else None

    def loss(
        self,
        wrapped: Forward,
        input_ids: Tensor,
        attention_mask: Tensor,
        labels: Tensor,
        label_smoothing: float = 0.0,
        share_prefixes: bool = True,
    ) -> LanguageLoss:
        """Run a batch of [rows, width] tensors, with unshifted `labels`, to which `batch_objection` has none."""
        packed = self._layout(input_ids, attention_mask, share_prefixes)
        rows, columns = (labels[:, 1:] != IGNORE_INDEX).nonzero(as_tuple=True)
        # Rows that share a token and its label share that projection too.
        keys = packed.token_index[rows, columns] << 32 | labels[rows, columns + 1]
        keys, label_to_key, counts = keys.unique(return_inverse=True, return_counts=True)
        is_held, tokens = packed.held(keys >> 32)
        targets, counts = (keys & 0xFFFFFFFF)[is_held], counts[is_held]
        token_nll = torch.zeros(len(keys), device=labels.device)

        def summed_loss(hidden: Tensor, cross_entropy: Callable[..., tuple[Tensor, Tensor]]) -> Tensor:
            labelled = hidden.squeeze(0).index_select(0, tokens.to(hidden.device))
            total, nll = cross_entropy(labelled, targets.to(hidden.device), counts.to(hidden.device), label_smoothing)
            token_nll[is_held] = nll.to(labels.device)
            return total

        def read(total: Tensor, output: Any) -> dict[str, Tensor]:
            return {"total": total.to(labels.device), "balancing": self._balancing(output, labels.device, packed)}

        with self._head_computing(summed_loss, len(targets), labels.device):
            results = self._packed_forward(wrapped, packed, read)
        row_nll = token_nll.new_zeros(len(labels)).index_add_(0, rows, packed.summed(token_nll)[label_to_key])
        return LanguageLoss(packed.summed(results["total"]), results["balancing"], row_nll)

    def _head_computing(
        self, summed_loss: Callable[..., Tensor], tokens: int, device: torch.device
    ) -> AbstractContextManager[None]:
        """Have the head return the loss instead of logits. Only inside its own call is a sharded weight whole."""
        head: Any = self.head
        replaced, project = vars(head).get("forward"), head.forward
        is_linear = type(head).forward is nn.Linear.forward  # FSDP gives a module a subclass of its own.
        is_bare_linear = is_linear and replaced is None and self._logit_settings() == (1.0, None)
        if not is_bare_linear and self.in_lockstep and has_shards(head):  # Each chunk gathers its children's weights.
            tokens = all_reduce_max(tokens, device)

        def logits(chunk: Tensor) -> Tensor:
            return self._finish_logits(project(chunk))

        def cross_entropy(hidden: Tensor, targets: Tensor, counts: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
            if is_bare_linear:
                return linear_cross_entropy(hidden, head.weight, head.bias, targets, counts, smoothing)
            return chunked_cross_entropy(hidden, logits, targets, counts, smoothing, sized_for=tokens)

        return patch_forward(head, lambda hidden: summed_loss(hidden, cross_entropy))

    def _logit_settings(self) -> tuple[float, float | None]:
        """The scale and soft cap that the config puts after the head. `_check_head` confirms them."""
        config = text_config(self.model)
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return scale, getattr(config, "final_logit_softcapping", None)

    def _finish_logits(self, logits: Tensor) -> Tensor:
        scale, cap = self._logit_settings()
        logits = logits if scale == 1.0 else logits * scale
        return logits if cap is None else torch.tanh(logits / cap) * cap

    def _balancing(self, output: Any, device: torch.device, packed: PackedBatch | None = None) -> Tensor:
        loss = getattr(output, "aux_loss", None)
        if not isinstance(loss, Tensor):
            return torch.zeros((), device=device)
        if isinstance(packed, RingSlice):  # The model's own has seen only this rank's tokens.
            loss = packed_router_loss(self.model, output.router_logits, packed)
        model = unwrap_peft(self.model)
        owner = model if hasattr(model, "router_aux_loss_coef") else text_config(model)
        return owner.router_aux_loss_coef * loss.to(device)

    def _check_head(self, wrapped: Forward, input_ids: Tensor, attention_mask: Tensor) -> None:
        assert self.head is not None
        labels = input_ids.masked_fill(attention_mask == 0, IGNORE_INDEX)
        planted: list[Tensor] = []

        def plant_logits(_head: nn.Module, _inputs: Any, logits: Tensor) -> Tensor:
            # An untrained model's own logits are too small to show a soft cap or an extra term in the loss.
            wave = 40 * torch.arange(logits.shape[-1], device=logits.device).sin()
            planted.append(wave.to(logits.dtype).expand_as(logits))
            return planted[0].clone()

        with self.head.register_forward_hook(plant_logits, prepend=True):
            output = wrapped(
                input_ids=input_ids, attention_mask=attention_mask, labels=labels, use_cache=False, return_dict=True
            )
        logits, expected = output.logits.float(), self._finish_logits(planted[0]).float().to(output.logits.device)
        rounding = 4 * torch.finfo(planted[0].dtype).eps
        is_same = logits.shape == expected.shape and torch.allclose(logits, expected, rtol=rounding, atol=1e-4)
        if not self._holds(is_same):
            raise NotPackableError("it changes its logits after the vocabulary projection")

        targets = pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
        balancing = self._balancing(output, logits.device)
        plain_loss = row_negative_log_likelihood(logits, targets).sum() / (targets != IGNORE_INDEX).sum() + balancing
        if not self._holds(torch.isclose(output.loss.float(), plain_loss, rtol=1e-5)):
            raise NotPackableError("its loss is not the next-token cross-entropy")

        packed = self.loss(wrapped, input_ids, attention_mask, labels)
        if not self._holds(torch.isclose(packed.balancing.float(), balancing.float(), rtol=self._tolerance())):
            raise NotPackableError("its load-balancing loss does not weigh tokens by the attention mask")


def batch_objection(batch: Mapping[str, Any]) -> str | None:
    """Why this batch needs the plain path even on a model that can be packed, or None."""
    if extra := sorted({name for name in batch if batch[name] is not None} - {"input_ids", "attention_mask", "labels"}):
        return f"the batch holds {', '.join(extra)}"
    if "input_ids" not in batch:
        return "the batch has no input_ids"
    input_ids, labels, mask = batch["input_ids"], batch["labels"], batch.get("attention_mask")
    if input_ids.dim() != 2 or labels.shape != input_ids.shape or (mask is not None and mask.shape != input_ids.shape):
        return "the batch's input_ids, attention_mask and labels differ in shape"
    if mask is None:
        return None
    real = mask != 0
    starts = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1)
    has_gaps = (starts > 1).any() | (real & (mask != 1)).any()
    learns_from_padding = ((labels[:, 1:] != IGNORE_INDEX) & ~real[:, :-1]).any()
    faults = torch.stack([has_gaps, learns_from_padding]).tolist()
    if faults[0]:
        return "the batch's attention_mask is not one run of ones in each row"
    return "the batch has labels that are predicted from padding" if faults[1] else None
