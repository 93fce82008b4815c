"""Reading out a language model's own loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from transformers.trainer_pt_utils import LabelSmoother
from transformers.utils import ModelOutput

from ...data.batches import TokenBatch
from ...host import on_host, select, spread, to_device
from ...introspection import Model, text_config, unwrap_peft
from ...kernels.cross_entropy import row_nll
from ...kernels.vocabulary import LogitRule, summed_cross_entropy, token_scores
from ...packing.packed_batch import PackedBatch
from ...packing.ring_slice import RingSlice
from ..patching import HeadPatch
from ..probe import Probe
from ..router_loss import packed_router_loss
from ..splitting import Part
from .base import ModelCall, PackedPass, PaddedPass, in_order
from .language import LanguageReadout, Tiling, projection_of


@dataclass(frozen=True)
class SummedLoss:
    """A batch's cross-entropy, as the model itself would compute it.

    Attributes:
        total: The loss summed over the labels.
        router_loss: A mixture of experts' weighted auxiliary loss, if that is not in `total`; or else 0.
        row_nll: [rows] each row's negative log-likelihood without gradient, unless there is an `output`.
        output: The model's output, if it computed the loss itself.
        row_top1: [rows] how many of a row's labels are the likeliest token, unless the `output` has no logits.
        row_entropy: [rows] likewise, the entropy summed over each row's labels, if `statistics` were asked for.
    """

    total: Tensor
    router_loss: Tensor
    row_nll: Tensor | None = None
    output: ModelOutput | None = None
    row_top1: Tensor | None = None
    row_entropy: Tensor | None = None


@dataclass(frozen=True)
class CrossEntropy(LanguageReadout[SummedLoss]):
    """Reads the model's own loss, whose gradient is formed in one go with it.

    Attributes:
        count: What the model's mean is a mean over. By default the labels that something predicts.
        label_smoother: As in `Trainer`, it takes the place of the model's whole loss, the router's term included.
        takes_count: Whether the model accepts `num_items_in_batch`.
        statistics: Whether to read `row_entropy` too.
    """

    count: Tensor | None = None
    label_smoother: LabelSmoother | None = None
    takes_count: bool = False
    needs_model_output: bool = False
    statistics: bool = False

    def fallback_reason(self, batch: TokenBatch) -> str | None:
        reason = super().fallback_reason(batch)
        if reason is None and batch.encoder_decoder and not on_host(batch.attention_mask)[:, 0].all():
            return "the encoder's input is padded on the left"  # Its positions count that padding, in `generate` too.
        return reason

    def from_tokens(self, packed: PackedPass | PaddedPass, batch: TokenBatch) -> SummedLoss:
        model, tokens, rule = packed.call.model, packed.tokens, packed.call.logits or LogitRule()
        rows, columns = on_host(batch.has_target).nonzero(as_tuple=True)
        # Rows that share a token and its label share that projection too.
        keys = on_host(tokens.token_index)[rows, columns] << 32 | on_host(batch.targets)[rows, columns]
        keys, label_to_key, counts = keys.unique(return_inverse=True, return_counts=True)
        is_held, places = tokens.held(keys >> 32)
        targets, counts = (keys & 0xFFFFFFFF)[is_held], counts[is_held]
        head, held_scores = projection_of(model), []
        smoothing = 0.0 if self.label_smoother is None else self.label_smoother.epsilon
        tiling = Tiling(packed.call, len(targets), batch.device)

        def summed_loss(states: Tensor) -> Tensor:
            states = states.squeeze(0).index_select(0, to_device(places, states.device))
            given = (states, tiling.head, to_device(targets, states.device), to_device(counts, states.device))
            total, *scores = summed_cross_entropy(
                *given,
                rule=rule,
                label_smoothing=smoothing,
                top1=True,
                entropy=self.statistics,
                sized_for=tiling.sized_for,
            )
            held_scores.append(torch.stack(scores).to(batch.device))
            return total

        def read(total: Tensor, output: ModelOutput) -> dict[str, Tensor]:
            return {"total": total.to(batch.device), "router_loss": _router_loss(model, output, batch.device, tokens)}

        output = packed.reading(places).run(HeadPatch(head, summed_loss, read))
        by_key = tokens.summed(spread(held_scores[0], is_held))
        nll, *statistics = _row_sums(by_key.index_select(1, to_device(label_to_key, batch.device)), batch)
        router_loss = torch.zeros_like(output["router_loss"]) if smoothing else output["router_loss"]
        return SummedLoss(tokens.summed(output["total"]), router_loss, nll, None, *statistics)

    def from_padded(self, call: ModelCall, batch: TokenBatch) -> SummedLoss:
        if (tiled := self._tiled_pass(call, batch, call.pads_right)) is not None:
            return self.from_tokens(tiled, batch)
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
        statistics = statistics_of(output, batch)[::-1] if self.statistics else [top1_of(output, batch)]
        return SummedLoss(torch.where(count > 0, mean, 0) * count, torch.zeros_like(mean), None, output, *statistics)

    def in_parts(
        self, batch: TokenBatch, parts: Sequence[Part], run: Callable[[TokenBatch, Self], SummedLoss]
    ) -> SummedLoss:
        def summed(part: TokenBatch) -> list[Tensor]:
            loss = run(part, replace(self, count=None))
            if (nll := loss.row_nll) is None:
                assert loss.output is not None
                nll = row_nll(loss.output["logits"][:, -part.labels.shape[1] :], part.targets)
            statistics = [each for each in (loss.row_top1, loss.row_entropy) if each is not None]
            return [loss.total, loss.router_loss, nll, *statistics]

        totals, router_losses, *by_row = zip(*(summed(part.batch) for part in parts), strict=True)
        nll, *statistics = (in_order(each, [part.rows for part in parts]) for each in by_row)
        return SummedLoss(torch.stack(totals).sum(), torch.stack(router_losses).mean(), nll, None, *statistics)

    def check_head(self, probe: Probe) -> None:
        (rule, output), batch = self._measure_head(probe), probe.batch
        logits, own_loss = output["logits"][:, -batch.labels.shape[1] :].float(), output["loss"].float()
        probe.router_loss = _router_loss(probe.call.model, output, logits.device).float()
        probe.needs_padding = not probe.holds(own_loss.abs() < 1e6)  # It has read the huge logit.
        loss = row_nll(logits, batch.targets).sum() / batch.has_target.sum() + probe.router_loss
        probe.require(torch.isclose(own_loss, loss, rtol=1e-5), "its loss is not the next-token cross-entropy")
        probe.require(rule is not None, "it changes its logits after the vocabulary projection")
        probe.call = replace(probe.call, logits=rule)

    def check_result(self, probe: Probe, run: Callable[[], SummedLoss]) -> None:
        if probe.call.logits is not None:
            is_same = torch.isclose(run().router_loss.float(), probe.router_loss, rtol=probe.tolerance)
            probe.require(is_same, "its load-balancing loss does not weigh tokens by the attention mask")
        else:
            expected = self.from_padded(probe.call, probe.batch).total
            is_same = torch.isclose(run().total, expected, rtol=probe.tolerance / 100)
            probe.require(is_same, "its loss depends on padding")


def _row_sums(by_label: Tensor, batch: TokenBatch) -> tuple[Tensor, ...]:
    """k tensors [rows] from [k, n], which has a column for each label."""
    return spread(by_label, batch.has_target).sum(-1).unbind()


def statistics_of(output: object, batch: TokenBatch) -> tuple[Tensor, ...]:
    """`row_entropy` and `row_top1` from a model's output; or nothing, if a fused loss has left its logits out."""
    if (logits := _logits_at_labels(output, batch)) is None:
        return ()
    labelled = select(logits, batch.has_target)
    scores = token_scores(labelled, torch.clone, select(batch.targets, batch.has_target), statistics=True)
    return _row_sums(scores[1:3].to(batch.device), batch)


def top1_of(output: object, batch: TokenBatch) -> Tensor | None:
    """`row_top1` alone, which takes no copy of the logits."""
    logits = _logits_at_labels(output, batch)
    return None if logits is None else (logits.argmax(-1).to(batch.device) == batch.targets).sum(1).float()


def _logits_at_labels(output: object, batch: TokenBatch) -> Tensor | None:
    """[rows, length, vocabulary], like the labels. A script's own loss may take labels of any other shape."""
    logits, labels = output.get("logits") if isinstance(output, Mapping) else None, batch.inputs.get("labels")
    if logits is None or not isinstance(labels, Tensor) or labels.dim() != 2:
        return None
    logits = logits.detach()[:, -labels.shape[1] :]  # Prompt tuning puts logits in front.
    return logits if logits.shape[:-1] == labels.shape else None


def _router_loss(model: Model, output: ModelOutput, device: torch.device, tokens: PackedBatch | None = None) -> Tensor:
    loss = getattr(output, "aux_loss", None)
    if not isinstance(loss, Tensor):
        return torch.zeros((), device=device)
    if isinstance(tokens, RingSlice):  # The model's own has seen only this rank's tokens.
        loss = packed_router_loss(model, output["router_logits"], tokens)
    model = unwrap_peft(model)
    owner: Any = model if hasattr(model, "router_aux_loss_coef") else text_config(model)
    return owner.router_aux_loss_coef * loss.to(device)
