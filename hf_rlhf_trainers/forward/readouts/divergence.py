"""What distillation reads from a teacher, and then from its student."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from ...data.batches import TokenBatch
from ...host import select, spread, to_device
from ...kernels.divergence import Logits, token_divergences
from ...kernels.vocabulary import Head, LogitRule
from ..modes import in_eval_mode
from ..splitting import Part
from .base import PackedPass, PaddedPass, in_order
from .language import LabelReadout, TokenOutputs, label_places


@dataclass(frozen=True)
class DeferredLogits:
    """A model's `Logits` at a batch's n labels, kept as the `states` [n, width] that its `head` makes them from.

    Without a head, the `states` are the logits: the model could only be run whole.
    """

    states: Tensor
    head: nn.Module | None = None
    rule: LogitRule = LogitRule()

    def __call__(self, tokens: Tensor) -> Tensor:
        states = self.states.index_select(0, to_device(tokens, self.states.device))
        if self.head is None:
            return states
        with in_eval_mode(self.head):
            logits = self.head(states)  # Through its hooks, which fetch a weight that is sharded or offloaded.
        return logits if self.rule == LogitRule() else self.rule(logits.float())


class HeadInputs(LabelReadout[DeferredLogits]):
    """Reads what the head would be given at each label, and does not run it."""

    def scores(self, hidden: Tensor, head: Head, targets: Tensor, rule: LogitRule, sized_for: int) -> Tensor:
        return hidden

    def result(self, batch: TokenBatch, scores: Tensor, states: Tensor) -> DeferredLogits:
        return DeferredLogits(scores)

    def from_tokens(self, packed: PackedPass | PaddedPass, batch: TokenBatch) -> DeferredLogits:
        states = super().from_tokens(packed, batch).states
        return DeferredLogits(states, self.head(packed.call.model), packed.call.logits or LogitRule())

    def in_parts(
        self, batch: TokenBatch, parts: Sequence[Part], run: Callable[[TokenBatch, Self], DeferredLogits]
    ) -> DeferredLogits:
        found = [run(part.batch, self) for part in parts]
        return replace(found[0], states=in_order([each.states for each in found], label_places(batch, parts)))


@dataclass(frozen=True, kw_only=True)
class StudentOutputs(TokenOutputs):
    """`TokenOutputs` with each token's `divergence` from the teacher, like `logprobs`."""

    divergence: Tensor


@dataclass(frozen=True)
class Divergence(LabelReadout[StudentOutputs]):
    """Reads a student's divergence from its `teacher` at each label. The fields are those of `token_divergences`."""

    teacher: Logits
    beta: float
    temperature: float = 1.0
    entropy_gradient: bool = False
    sized_for: int = 0

    def scores(self, hidden: Tensor, head: Head, targets: Tensor, rule: LogitRule, sized_for: int) -> Tensor:
        return token_divergences(
            hidden,
            head,
            targets,
            self.teacher,
            beta=self.beta,
            rule=rule,
            temperature=self.temperature,
            entropy_gradient=self.entropy_gradient,
            sized_for=max(sized_for, self.sized_for),
        )

    def result(self, batch: TokenBatch, scores: Tensor, states: Tensor) -> StudentOutputs:
        logprobs, entropy, divergence = spread(scores.to(batch.device), batch.loss_mask)
        token_ids = select(batch.targets, batch.has_target)
        return StudentOutputs(batch.loss_mask, logprobs, entropy, token_ids, states, divergence=divergence)

    def in_parts(
        self, batch: TokenBatch, parts: Sequence[Part], run: Callable[[TokenBatch, Self], StudentOutputs]
    ) -> StudentOutputs:
        places = label_places(batch, parts)
        outputs = [run(part.batch, self._at(torch.tensor(own))) for part, own in zip(parts, places, strict=True)]
        scores = [select(torch.stack([o.logprobs, o.entropy, o.divergence], -1), o.loss_mask) for o in outputs]
        return self.result(batch, in_order(scores, places).T, in_order([o.hidden_states for o in outputs], places))

    def _at(self, places: Tensor) -> Self:
        """The readout for a part whose tokens have these `places` in the batch."""
        return replace(self, teacher=lambda tokens: self.teacher(places[tokens]))
