"""What is read from a small head: scores for each row, or a value for each token."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedTokenizerBase

from ...data.batches import TokenBatch, decoder_mask
from ...host import on_host, via_host
from ...introspection import Model, check_token_ids, is_encoder_decoder, is_language_model, unwrap_peft, virtual_tokens
from ...packing.padding import at_last_token, in_place_of, padding_last
from ...wrapper import ModelWrapper
from ..modes import evaluating
from ..pad_token import PadKeeper
from ..patching import HeadPatch
from ..probe import Probe
from ..runner import ModelRunner
from ..splitting import Part
from ..strategies.padded import padded, row_by_row
from .base import ModelCall, PackedPass, Readout, decoder_inputs, in_order


@dataclass(frozen=True)
class _ScoreReadout(Readout[Tensor]):
    """`pad_keeper`, if given, keeps the pad token such that the stock classifier would give the same scores."""

    pad_keeper: PadKeeper | None = None
    needs_model_output: bool = False

    def accept(self, model: Model, batch: TokenBatch) -> None:
        input_ids, mask = on_host(batch.input_ids), on_host(batch.attention_mask)
        if not mask.any(1).all():
            raise ValueError("A row of the batch has no tokens, so it has no score.")
        check_token_ids(model, input_ids[mask])
        if self.pad_keeper is not None:
            self.pad_keeper.see(at_last_token(input_ids, mask).tolist())

    def in_parts(self, batch: TokenBatch, parts: Sequence[Part], run: Callable[[TokenBatch, Self], Tensor]) -> Tensor:
        return in_order([run(part.batch, self) for part in parts], [part.rows for part in parts])

    def sample(self, model: Model, batch: TokenBatch) -> TokenBatch:
        input_ids, mask = batch.input_ids, batch.inputs["attention_mask"]
        if batch.encoder_decoder and isinstance(eos := getattr(model.config, "eos_token_id", None), int):
            input_ids = input_ids.scatter(1, mask.sum(1, keepdim=True) - 1, eos)  # Stock classifiers need an EOS.
        return replace(batch, inputs={"input_ids": input_ids, "attention_mask": mask})

    def allows_padding(self, probe: Probe) -> bool:
        model, batch = probe.call.model, probe.batch
        with evaluating(model):
            together, alone = padded(probe.call, batch, self), row_by_row(probe.call, batch, self)
        # A new head gives all rows much the same score, and rounding follows the size of that score.
        scale = max((alone - alone.mean()).norm(), alone.norm() / 5)
        return probe.holds((together - alone).norm() <= probe.tolerance * scale)

    def _inputs(self, call: ModelCall, batch: TokenBatch) -> dict[str, object]:
        return call.right_padded(batch, 0 if self.pad_keeper is None else self.pad_keeper.pad_id)


class ClassifierScores(_ScoreReadout):
    """Reads a stock sequence classifier's scores at each row's last attended token: [rows], or [rows, outputs]."""

    def head(self, model: Model) -> nn.Module | None:
        return getattr(unwrap_peft(model), "score", None)

    def from_tokens(self, packed: PackedPass, batch: TokenBatch) -> Tensor:
        head = unwrap_peft(packed.call.model).get_submodule("score")
        last = via_host(at_last_token, packed.tokens.token_index, batch.attention_mask)

        def read(token_scores: Tensor, _output: object) -> dict[str, Tensor]:
            return {"scores": packed.tokens.joined(token_scores.to(last.device))[0, last].squeeze(1).float()}

        return packed.reading(on_host(last)).run(HeadPatch(head, head.forward, read))["scores"]

    def from_padded(self, call: ModelCall, batch: TokenBatch) -> Tensor:
        output = call.forward(**self._inputs(call, batch))
        return (output["logits"] if isinstance(output, Mapping) else output[0]).squeeze(1).float()

    def check_head(self, probe: Probe) -> None:
        head, mask, outputs = self.head(probe.call.model), probe.batch.attention_mask, []
        if head is None:
            return super().check_head(probe)
        with head.register_forward_hook(lambda _head, _inputs, output: outputs.append(output)):
            scores = self.from_padded(probe.call, probe.batch)
        token_scores, first = outputs[0][..., 0].float().to(scores.device), scores.view(len(scores), -1)[:, 0]
        is_same = token_scores.shape == mask.shape and torch.equal(first, at_last_token(token_scores, mask))
        probe.require(is_same, "its score is not its head's output at the last token")
        return None

    def allows_padding(self, probe: Probe) -> bool:
        if virtual_tokens(probe.call.model) and self.head(probe.call.model) is not None:
            return False  # Given embeddings instead of ids, a stock decoder reads the last position, padding or not.
        return super().allows_padding(probe)


class Values(_ScoreReadout):
    """Reads a head of ours at every token: [rows, width], in the input's places and 0 at padding.

    An encoder-decoder's values belong to `decoder_input_ids`. Without those its decoder reads the input too, shifted
    by its start token, as in the stock classifiers.
    """

    reads_every_token = True

    def head(self, model: Model) -> nn.Module | None:
        return getattr(model, "head", None)

    def in_parts(self, batch: TokenBatch, parts: Sequence[Part], run: Callable[[TokenBatch, Self], Tensor]) -> Tensor:
        results, width = [run(part.batch, self) for part in parts], valued_tokens(batch).shape[1]
        return in_order([pad(each, (0, width - each.shape[1])) for each in results], [part.rows for part in parts])

    def sample(self, model: Model, batch: TokenBatch) -> TokenBatch:
        inputs = dict(super().sample(model, batch).inputs)
        if batch.encoder_decoder:
            inputs["decoder_input_ids"] = decoder_inputs(model, batch.labels)[:, :-1]
            inputs["decoder_attention_mask"] = decoder_mask(batch.inputs).long()
        return replace(batch, inputs=inputs)

    def from_tokens(self, packed: PackedPass, batch: TokenBatch) -> Tensor:
        values = packed.tokens.joined(packed.run(values_only=True)["value"].to(batch.device))
        return values[0, packed.tokens.token_index].masked_fill(~batch.attention_mask, 0)

    def from_padded(self, call: ModelCall, batch: TokenBatch) -> Tensor:
        inputs, valued = self._inputs(call, batch), valued_tokens(batch)
        if "decoder_input_ids" in batch.extra_inputs:
            decoder_ids = batch.inputs["decoder_input_ids"].masked_fill(~valued, 0)
            inputs["decoder_input_ids"] = padding_last(decoder_ids, valued)
            inputs["decoder_attention_mask"] = padding_last(valued.long(), valued)
        elif is_encoder_decoder(call.model):
            inputs["decoder_input_ids"] = decoder_inputs(call.model, torch.as_tensor(inputs["input_ids"]))[:, :-1]
            inputs["decoder_attention_mask"] = inputs["attention_mask"]
        return in_place_of(valued, call.forward(**inputs, values_only=True)["value"].to(batch.device))


def valued_tokens(batch: TokenBatch) -> Tensor:
    """Where there are values: at the decoder's tokens if it has an input of its own, or else at the batch's."""
    if "decoder_input_ids" not in batch.extra_inputs:
        return batch.attention_mask
    mask = batch.inputs.get("decoder_attention_mask")
    return torch.ones_like(batch.inputs["decoder_input_ids"], dtype=torch.bool) if mask is None else mask != 0


def score_readout(model: Model, tokenizer: PreTrainedTokenizerBase | None) -> Readout[Tensor]:
    """The readout for a stock classifier, or for a model with a head of ours."""
    if not isinstance(model, ModelWrapper):
        return ClassifierScores(PadKeeper(model, tokenizer))
    # No classifier opens a language model's folder, and its pad token is `generate`'s business.
    return Values(None if is_language_model(model) else PadKeeper(model, tokenizer))


def row_scores(runner: ModelRunner, batch: TokenBatch) -> Tensor:
    """[rows] in fp32, or [rows, outputs] if there are several, from a runner with a `score_readout`.

    Padding may be on either side.
    """
    result = runner.forward(batch, runner.readout)
    return at_last_token(result, valued_tokens(batch)) if isinstance(runner.readout, Values) else result
