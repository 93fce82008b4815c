"""What is read from a language model's vocabulary projection, which a packed pass runs only where a label is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.trainer_pt_utils import LabelSmoother
from transformers.utils import ModelOutput

from ...data.batches import TokenBatch
from ...introspection import Model, is_language_model, text_config, unwrap_peft
from ...kernels.cross_entropy import IGNORE_INDEX, chunked_cross_entropy, linear_cross_entropy, row_nll
from ...kernels.log_probs import chunked_log_probs
from ...packing.packed_batch import PackedBatch
from ...packing.padding import padding_last
from ...packing.ring_slice import RingSlice
from ..hooks import last_hidden_state
from ..patching import HeadPatch
from ..probe import Probe
from ..router_loss import packed_router_loss
from .base import ModelCall, PackedPass, Readout, Result, decoder_inputs


@dataclass(frozen=True)
class TokenOutputs:
    """What a language model makes of the n tokens of a batch that carry a loss.

    Each row has its own from column 0 on. Prompts and gaps have no column, and padding holds 0.

    Attributes:
        loss_mask: [rows, the most such tokens in a row] true where a row has one.
        logprobs: Like `loss_mask`, in fp32.
        entropy: Like `loss_mask`, of the distributions that predict the tokens, in fp32.
        token_ids: [n], row after row.
        hidden_states: [n, width] the final states that predict them.
    """

    loss_mask: Tensor
    logprobs: Tensor
    entropy: Tensor
    token_ids: Tensor
    hidden_states: Tensor

    def by_row(self, values: Tensor) -> Tensor:
        """`values` [..., n] as [..., rows, the most tokens], like `logprobs`."""
        return _by_row(values, self.loss_mask)


class SummedLoss(NamedTuple):
    """A batch's cross-entropy, as the model itself would compute it.

    Attributes:
        total: The loss summed over the labels.
        router_loss: A mixture of experts' weighted auxiliary loss, if that is not in `total`; or else 0.
        row_nll: [rows] each row's negative log-likelihood without gradient, from a packed pass.
        output: The model's output, from a padded pass.
    """

    total: Tensor
    router_loss: Tensor
    row_nll: Tensor | None = None
    output: ModelOutput | None = None


class _LanguageReadout(Readout[Result]):
    def head(self, model: Model) -> nn.Module | None:
        return _projection(model) if is_language_model(model) else None

    def fallback_reason(self, batch: TokenBatch) -> str | None:
        if batch.inputs.get("labels") is None or "shift_labels" in batch.inputs:
            return "the batch has no `labels`, or has `shift_labels`"
        return super().fallback_reason(batch) or batch.irregularity

    def check_head(self, probe: Probe) -> None:
        self._check_logits_and_loss(probe)
        probe.run_packed(self)

    def _check_logits_and_loss(self, probe: Probe) -> Tensor:
        """Make a padded pass, and return its router loss."""
        model, batch, planted = probe.call.model, probe.batch, []

        def plant_logits(_head: nn.Module, _inputs: object, logits: Tensor) -> Tensor:
            # An untrained model's own logits are too small to show a soft cap or an extra term in the loss.
            wave = 40 * torch.arange(logits.shape[-1], device=logits.device).sin()
            planted.append(wave.to(logits.dtype).expand_as(logits))
            return planted[0].clone()

        with _projection(model).register_forward_hook(plant_logits, prepend=True):
            output = probe.call.forward(**batch.inputs, use_cache=False, return_dict=True)
        logits = output.logits.float()
        expected, rounding = _finish(model, planted[0]).float().to(logits.device), torch.finfo(planted[0].dtype).eps
        is_same = logits.shape == expected.shape and torch.allclose(logits, expected, rtol=4 * rounding, atol=1e-4)
        probe.require(is_same, "it changes its logits after the vocabulary projection")

        router_loss = _router_loss(model, output, logits.device)
        loss = row_nll(logits, batch.targets).sum() / batch.loss_mask.sum() + router_loss
        is_same_loss = torch.isclose(output.loss.float(), loss, rtol=1e-5)
        probe.require(is_same_loss, "its loss is not the next-token cross-entropy")
        return router_loss


@dataclass(frozen=True)
class LogProbs(_LanguageReadout[TokenOutputs]):
    """Reads the log-probability of each labelled token.

    Attributes:
        temperature: What the logits are divided by.
        entropy_gradient: If False, the entropy counts as a constant, which is cheaper.
    """

    temperature: float = 1.0
    entropy_gradient: bool = False

    def accept(self, model: Model, batch: TokenBatch) -> None:
        if "shift_labels" in batch.inputs:
            raise ValueError("A loss on log-probabilities reads `labels`, so leave `shift_labels` out of the batch.")

    def from_packed(self, packed: PackedPass, batch: TokenBatch) -> TokenOutputs:
        model, places = packed.call.model, packed.tokens.token_index[batch.has_target]
        head, token_ids = _projection(model), batch.targets[batch.has_target]
        project, sized_for = head.forward, packed.call.sized_for(head, len(places), batch.device)

        def labelled(states: Tensor) -> Tensor:
            return states.squeeze(0).index_select(0, places.to(states.device))

        def score(states: Tensor) -> Tensor:
            settings = (token_ids, self.temperature, self.entropy_gradient, sized_for)
            return chunked_log_probs(labelled(states), lambda chunk: _finish(model, project(chunk)), *settings)

        with last_hidden_state(unwrap_peft(model)) as read_states:
            patch = HeadPatch(head, score, lambda scores, _: {"scores": scores, "states": labelled(read_states())})
            output = packed.run(patch)
        return _token_outputs(batch, output["scores"], token_ids, output["states"])

    def from_padded(self, call: ModelCall, batch: TokenBatch) -> TokenOutputs:
        inputs, places, token_ids = call.right_padded(batch), batch.has_target, batch.targets[batch.has_target]
        if batch.encoder_decoder:
            inputs.setdefault("decoder_input_ids", decoder_inputs(call.model, batch.labels)[:, :-1])
        else:
            places = padding_last(places, batch.attention_mask)
        with last_hidden_state(unwrap_peft(call.model)) as read_states:
            logits = call.forward(**inputs, return_dict=True).logits
        # Prompt tuning puts its own tokens in front.
        logits, states = (each[:, -places.shape[1] :][places.to(each.device)] for each in (logits, read_states()))
        scores = chunked_log_probs(logits, torch.clone, token_ids, self.temperature, self.entropy_gradient)
        return _token_outputs(batch, scores, token_ids, states)


@dataclass(frozen=True)
class CrossEntropy(_LanguageReadout[SummedLoss]):
    """Reads the model's own loss, whose gradient a packed pass forms in one go with it.

    Attributes:
        count: What the model's mean is a mean over. By default the labels that something predicts.
        label_smoother: As in `Trainer`, it takes the place of the model's whole loss, the router's term included.
        takes_count: Whether the model accepts `num_items_in_batch`.
    """

    count: Tensor | None = None
    label_smoother: LabelSmoother | None = None
    takes_count: bool = False
    needs_model_output: bool = False

    def from_packed(self, packed: PackedPass, batch: TokenBatch) -> SummedLoss:
        model, tokens, labels = packed.call.model, packed.tokens, batch.labels
        rows, columns = (labels[:, 1:] != IGNORE_INDEX).nonzero(as_tuple=True)
        # Rows that share a token and its label share that projection too.
        keys = tokens.token_index[rows, columns] << 32 | labels[rows, columns + 1]
        keys, label_to_key, counts = keys.unique(return_inverse=True, return_counts=True)
        is_held, places = tokens.held(keys >> 32)
        targets, counts = (keys & 0xFFFFFFFF)[is_held], counts[is_held]
        token_nll, head = torch.zeros(len(keys), device=batch.device), _projection(model)
        smoothing = 0.0 if self.label_smoother is None else self.label_smoother.epsilon

        # FSDP gives a module a subclass of its own.
        is_linear = type(head).forward is nn.Linear.forward and "forward" not in vars(head)
        is_bare, project = is_linear and _logit_settings(model) == (1.0, None), head.forward
        sized_for = 0 if is_bare else packed.call.sized_for(head, len(targets), batch.device)

        def logits(chunk: Tensor) -> Tensor:
            return _finish(model, project(chunk))

        def summed_loss(states: Tensor) -> Tensor:
            states = states.squeeze(0).index_select(0, places.to(states.device))
            settings = (targets.to(states.device), counts.to(states.device), smoothing)
            if is_bare:
                total, nll = linear_cross_entropy(states, head.weight, head.bias, *settings)
            else:
                total, nll = chunked_cross_entropy(states, logits, *settings, sized_for=sized_for)
            token_nll[is_held] = nll.to(batch.device)
            return total

        def read(total: Tensor, output: ModelOutput) -> dict[str, Tensor]:
            return {"total": total.to(batch.device), "router_loss": _router_loss(model, output, batch.device, tokens)}

        output = packed.run(HeadPatch(head, summed_loss, read))
        by_row = token_nll.new_zeros(len(labels)).index_add_(0, rows, tokens.summed(token_nll)[label_to_key])
        router_loss = torch.zeros_like(output["router_loss"]) if smoothing else output["router_loss"]
        return SummedLoss(tokens.summed(output["total"]), router_loss, by_row)

    def from_padded(self, call: ModelCall, batch: TokenBatch) -> SummedLoss:
        count = batch.has_target.sum() if self.count is None else self.count
        positions = {} if self.fallback_reason(batch) else call.left_padded_positions(batch)
        inputs, items = {**batch.inputs, **positions}, count.clamp(min=1)
        if self.label_smoother is not None:
            labels = inputs["labels"] if batch.encoder_decoder else inputs.pop("labels")
            output = call.forward(**inputs)
            logits = {"logits": output["logits"][:, -labels.shape[1] :]}  # Prompt tuning puts logits in front.
            mean = self.label_smoother(logits, labels, not batch.encoder_decoder, num_items_in_batch=items)
        else:
            # Given this batch's own count, a model returns its mean whether or not it reads the keyword.
            output = call.forward(**inputs, **({"num_items_in_batch": items} if self.takes_count else {}))
            mean = output["loss"] if isinstance(output, Mapping) else output[0]
        count = count.to(mean.device)
        return SummedLoss(torch.where(count > 0, mean, 0) * count, torch.zeros_like(mean), output=output)

    def check_head(self, probe: Probe) -> None:
        padded, packed = self._check_logits_and_loss(probe).float(), probe.run_packed(self).router_loss.float()
        is_same = torch.isclose(packed, padded, rtol=probe.tolerance)
        probe.require(is_same, "its load-balancing loss does not weigh tokens by the attention mask")


def _token_outputs(batch: TokenBatch, scores: Tensor, token_ids: Tensor, states: Tensor) -> TokenOutputs:
    logprobs, entropy = _by_row(scores.to(batch.device), batch.loss_mask)
    return TokenOutputs(batch.loss_mask, logprobs, entropy, token_ids, states)


def _by_row(values: Tensor, mask: Tensor) -> Tensor:
    return values.new_zeros(*values.shape[:-1], *mask.shape).masked_scatter(mask.to(values.device), values)


def _projection(model: Model) -> Any:
    return unwrap_peft(model).get_output_embeddings()


def _logit_settings(model: Model) -> tuple[float, float | None]:
    """The scale and soft cap that the config puts after the head. The test of the model confirms them."""
    config = text_config(model)
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    return scale, getattr(config, "final_logit_softcapping", None)


def _finish(model: Model, logits: Tensor) -> Tensor:
    scale, cap = _logit_settings(model)
    logits = logits if scale == 1.0 else logits * scale
    return logits if cap is None else torch.tanh(logits / cap) * cap


def _router_loss(model: Model, output: ModelOutput, device: torch.device, tokens: PackedBatch | None = None) -> Tensor:
    loss = getattr(output, "aux_loss", None)
    if not isinstance(loss, Tensor):
        return torch.zeros((), device=device)
    if isinstance(tokens, RingSlice):  # The model's own has seen only this rank's tokens.
        loss = packed_router_loss(model, output["router_logits"], tokens)
    model = unwrap_peft(model)
    owner: Any = model if hasattr(model, "router_aux_loss_coef") else text_config(model)
    return owner.router_aux_loss_coef * loss.to(device)
