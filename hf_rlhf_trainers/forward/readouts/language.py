"""What is read from a language model's vocabulary projection, which runs only where a label is."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from ...data.batches import TokenBatch, decoder_mask
from ...data.branches import cut
from ...host import on_host, select, spread, via_host
from ...introspection import Model, is_language_model, unwrap_peft, virtual_tokens
from ...kernels.cross_entropy import IGNORE_INDEX
from ...kernels.vocabulary import Head, LinearHead, LogitRule, token_scores
from ...packing.padding import padding_last
from ..hooks import last_hidden_state
from ..patching import HeadPatch
from ..probe import Probe
from ..splitting import Part
from .base import ModelCall, PackedPass, PaddedPass, Readout, Result, decoder_inputs, in_order

_TINY, _HUGE = 2.0**-20, 2.0**40  # Logits that show a scale and a soft cap.
_NOT_FOR_TILES = ("shift_labels", "logits_to_keep", "decoder_inputs_embeds")


@dataclass(frozen=True)
class TokenOutputs:
    """The model's results at the n tokens of a batch that have a loss. `loss` gets them as its second argument.

    Tensors of shape [rows, tokens] hold only those tokens, left-aligned and padded with 0. So prompts and tool results
    have no column. All branches of a conversation are in one row.

    Attributes:
        loss_mask: [rows, tokens], false at the padding.
        logprobs: [rows, tokens] each token's log-probability, in fp32.
        entropy: [rows, tokens] the entropy of the distribution that predicts each token, in fp32.
        token_ids: [n] the tokens, those of the first row first.
        hidden_states: [n, hidden size] the last hidden states that predict them.
        is_top1: [rows, tokens] 1.0 where the token is the most likely one. This and the next two have no gradient, and
            are None unless the trainer asks for these statistics.
        mean_logits: [rows, tokens] the mean of the logits over the vocabulary.
        log_sum_sq_probs: [rows, tokens] the log of the sum of the squared probabilities.
    """

    loss_mask: Tensor
    logprobs: Tensor
    entropy: Tensor
    token_ids: Tensor
    hidden_states: Tensor
    is_top1: Tensor | None = None
    mean_logits: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None

    def by_row(self, values: Tensor) -> Tensor:
        """`values` [..., n] as [..., rows, the most tokens], like `logprobs`."""
        return spread(values, self.loss_mask)


class LanguageReadout(Readout[Result]):
    """Reads through a language model's vocabulary projection, after testing what the model does to its logits."""

    def head(self, model: Model) -> nn.Module | None:
        return projection_of(model) if is_language_model(model) else None

    def fallback_reason(self, batch: TokenBatch) -> str | None:
        if batch.inputs.get("labels") is None or "shift_labels" in batch.inputs:
            return "the batch has no `labels`, or has `shift_labels`"
        return super().fallback_reason(batch) or batch.irregularity

    def check_head(self, probe: Probe) -> None:
        rule, _ = self._measure_head(probe)
        probe.require(rule is not None, "it changes its logits after the vocabulary projection")
        probe.call = replace(probe.call, logits=rule)

    def _measure_head(self, probe: Probe) -> tuple[LogitRule | None, ModelOutput]:
        """Make a padded pass with logits of our own. Return the rule that explains the model's, and its output."""
        planted = []

        def plant_logits(_head: nn.Module, _inputs: object, logits: Tensor) -> Tensor:
            # An untrained model's own logits are too small to show a soft cap or an extra term in the loss.
            tokens, places = (torch.arange(logits.shape[dim], device=logits.device) for dim in (-1, -2))
            planted.append((40 * (tokens + places[:, None]).sin()).expand_as(logits).clone())
            planted[0][1, -1, :2] = planted[0].new_tensor([_TINY, _HUGE])  # At padding.
            return planted[0].clone()

        with projection_of(probe.call.model).register_forward_hook(plant_logits, prepend=True):
            output = probe.call.forward(**probe.batch.inputs, **probe.call.without_cache, return_dict=True)
        logits = output.logits.float()
        if not planted or logits.shape != planted[0].shape:
            return None, output
        tiny, huge = logits[1, -1, :2].tolist()
        rule = LogitRule(1.0 if math.isclose(tiny, _TINY, rel_tol=1e-6) else tiny / _TINY, huge if huge < 1e6 else None)
        return rule if torch.allclose(logits, rule(planted[0]).to(logits), rtol=1e-5, atol=1e-4) else None, output

    def _tiled_pass(self, call: ModelCall, batch: TokenBatch, moves_padding: bool) -> PaddedPass | None:
        """A padded pass that forms logits at labels alone, unless that could change the result."""
        if call.logits is None or self.needs_model_output:
            return None
        is_regular = batch.inputs.get("labels") is not None and not batch.irregularity
        # A learnt prompt's last token predicts a row's first label.
        is_regular = is_regular and not (
            virtual_tokens(call.model) and (on_host(batch.labels)[:, 0] != IGNORE_INDEX).any()
        )
        is_regular = is_regular and batch.extra_inputs.keys().isdisjoint(_NOT_FOR_TILES)
        if call.for_any_process(not is_regular, batch.device):
            return None
        given = {name: each for name, each in batch.inputs.items() if name != "labels" and each is not None}
        inputs = given | call.without_cache
        if moves_padding:
            inputs = call.right_padded(batch)
        elif not self.fallback_reason(batch):
            inputs |= call.left_padded_positions(batch)
        if batch.encoder_decoder:
            inputs.setdefault("decoder_input_ids", decoder_inputs(call.model, batch.labels)[:, :-1])
        if batch.encoder_decoder and call.pads_right:  # Without labels, nothing else says where its padding is.
            inputs.setdefault("decoder_attention_mask", via_host(Tensor.long, decoder_mask(batch.inputs)))
        return PaddedPass(call, batch, inputs)


class LabelReadout(LanguageReadout[Result]):
    """Reads something for each of a batch's n labelled tokens, from what the head would be given there."""

    @abstractmethod
    def scores(self, hidden: Tensor, head: Head, targets: Tensor, rule: LogitRule, sized_for: int) -> Tensor:
        """What takes the place of the head's output. The arguments are those of `token_scores`."""

    @abstractmethod
    def result(self, batch: TokenBatch, scores: Tensor, states: Tensor) -> Result:
        """The result, from those `scores` and the final `states` [n, width]."""

    def sample(self, model: Model, batch: TokenBatch) -> TokenBatch:
        decoder = {"decoder_input_ids": decoder_inputs(model, batch.labels)[:, :-1]} if batch.encoder_decoder else {}
        return replace(batch, inputs={**batch.inputs, **decoder})

    def accept(self, model: Model, batch: TokenBatch) -> None:
        if "shift_labels" in batch.inputs:
            raise ValueError("This trainer computes its loss from `labels`, so leave `shift_labels` out of the batch.")

    def from_tokens(self, packed: PackedPass | PaddedPass, batch: TokenBatch) -> Result:
        model, places = packed.call.model, via_host(select, packed.tokens.token_index, batch.has_target)
        head, token_ids = projection_of(model), select(batch.targets, batch.has_target)
        tiling, rule = Tiling(packed.call, len(places), batch.device), packed.call.logits or LogitRule()

        def labelled(states: Tensor) -> Tensor:
            return states.squeeze(0).index_select(0, places.to(states.device))

        def score(states: Tensor) -> Tensor:
            return self.scores(labelled(states), tiling.head, token_ids, rule, tiling.sized_for)

        def read(scores: Tensor, _output: ModelOutput) -> dict[str, Tensor]:
            return {"scores": scores, "states": labelled(packed.distinct(read_states()))}

        with last_hidden_state(unwrap_peft(model)) as read_states:
            output = packed.reading(on_host(places)).run(HeadPatch(head, score, read))
        return self.result(batch, output["scores"], output["states"])

    def from_padded(self, call: ModelCall, batch: TokenBatch) -> Result:
        if (tiled := self._tiled_pass(call, batch, moves_padding=True)) is not None:
            return self.from_tokens(tiled, batch)
        inputs, places, token_ids = (
            call.right_padded(batch),
            on_host(batch.has_target),
            select(batch.targets, batch.has_target),
        )
        if batch.encoder_decoder:
            inputs.setdefault("decoder_input_ids", decoder_inputs(call.model, batch.labels)[:, :-1])
        else:
            places = padding_last(places, batch.attention_mask)
        with last_hidden_state(unwrap_peft(call.model)) as read_states:
            logits = call.forward(**inputs, return_dict=True).logits
        # Prompt tuning puts its own tokens in front.
        logits, states = (select(each[:, -places.shape[1] :], places) for each in (logits, read_states()))
        return self.result(batch, self.scores(logits, torch.clone, token_ids, LogitRule(), 0), states)


@dataclass(frozen=True)
class LogProbs(LabelReadout[TokenOutputs]):
    """Reads the log-probability of each labelled token.

    Attributes:
        temperature: What the logits are divided by.
        entropy_gradient: If False, the entropy counts as a constant, which is cheaper.
        statistics: Whether to read `is_top1`, `mean_logits` and `log_sum_sq_probs` too.
    """

    temperature: float = 1.0
    entropy_gradient: bool = False
    statistics: bool = False

    def scores(self, hidden: Tensor, head: Head, targets: Tensor, rule: LogitRule, sized_for: int) -> Tensor:
        return token_scores(
            hidden,
            head,
            targets,
            rule=rule,
            temperature=self.temperature,
            entropy_gradient=self.entropy_gradient,
            statistics=self.statistics,
            sized_for=sized_for,
        )

    def result(self, batch: TokenBatch, scores: Tensor, states: Tensor) -> TokenOutputs:
        logprobs, entropy, *statistics = spread(scores.to(batch.device), batch.loss_mask)
        token_ids = select(batch.targets, batch.has_target)
        return TokenOutputs(batch.loss_mask, logprobs, entropy, token_ids, states, *map(Tensor.detach, statistics))

    def in_parts(
        self, batch: TokenBatch, parts: Sequence[Part], run: Callable[[TokenBatch, Self], TokenOutputs]
    ) -> TokenOutputs:
        outputs, places = [run(part.batch, self) for part in parts], label_places(batch, parts)
        scores = in_order([_token_scores(each) for each in outputs], places)
        return self.result(batch, scores.T, in_order([each.hidden_states for each in outputs], places))


class Tiling:
    """The model's vocabulary projection as the loss takes it, for that many `tokens`."""

    def __init__(self, call: ModelCall, tokens: int, device: torch.device) -> None:
        module = projection_of(call.model)
        # FSDP gives a module a subclass of its own.
        self._is_linear = type(module).forward is nn.Linear.forward and "forward" not in vars(module)
        self._module, self._forward = module, module.forward
        self.sized_for = 0 if self._is_linear else call.sized_for(module, tokens, device)

    @property
    def head(self) -> Head:
        """Read it inside the module's call, where a sharded weight is whole."""
        return LinearHead(self._module.weight, self._module.bias) if self._is_linear else self._forward


def label_places(batch: TokenBatch, parts: Sequence[Part]) -> list[list[int]]:
    """For each part, where its labelled tokens lie among those of the whole batch."""
    counts = on_host(batch.target_counts).tolist()
    tokens = cut(range(sum(counts)), counts)
    return [[token for example in part.examples for token in tokens[example]] for part in parts]


def _token_scores(outputs: TokenOutputs) -> Tensor:
    """[n, 2 or 5] the scores that `LogProbs.result` was given."""
    scores = (outputs.logprobs, outputs.entropy, outputs.is_top1, outputs.mean_logits, outputs.log_sum_sq_probs)
    return select(torch.stack([each for each in scores if each is not None], -1), outputs.loss_mask)


def projection_of(model: Model) -> Any:
    """The layer that gives the logits."""
    return unwrap_peft(model).get_output_embeddings()
