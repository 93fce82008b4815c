"""Training and evaluation on ranked responses."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..data.batches import TOKEN_INPUTS, PreferenceBatch, TokenBatch, by_example
from ..data.branches import BRANCH_COUNTS
from ..data.carriers import split_columns
from ..data.groups import GROUP_COLUMN, NO_GROUP
from ..data.ranking import CUT_COLUMN
from ..forward.readouts.language import LogProbs
from ..host import via_host
from ..introspection import is_encoder_decoder
from ..losses.preference import ABSENT
from ..losses.terms import Loss
from ..metrics.output_files import scores_row
from ..metrics.ranking import RankingTally, accuracy_by_group
from ..metrics.records import EvalRecord
from .base import BaseTrainer, Inputs, StepResult
from .components.data_kinds import PreferencePipeline
from .components.model_setup import ModelKind, PolicyKind
from .components.pipeline import DataPipeline

Scores = TypeVar("Scores", bound=Mapping[str, Tensor])
_STATISTICS = ("entropy", "is_top1", "mean_logits", "log_sum_sq_probs")


class PreferenceOutputs(dict[str, Tensor]):
    """The model's results for each response of a `PreferenceBatch`. Read them as attributes or as dict entries.

    Attributes:
        logits: [rows, 1] the implicit rewards.
        log_probs: [rows] the sum of each response's token log-probabilities, times any `token_weights`.
        reference_log_probs: [rows] the same sum under the reference model, or 0 if `needs_reference` is False.
        lengths: [rows] the number of tokens in that sum.
        token_log_probs: [rows, tokens] the log-probability of each of those tokens, left-aligned and padded with 0.
        entropy: [rows, tokens] the entropy of the distribution that predicts each token. This and the next three have
            no gradient, and are present only if the trainer sets `needs_statistics`.
        is_top1: [rows, tokens] 1.0 where the token is the most likely one.
        mean_logits: [rows, tokens] the mean of the logits over the vocabulary.
        log_sum_sq_probs: [rows, tokens] the log of the sum of the squared probabilities.
    """

    logits: Tensor
    log_probs: Tensor
    reference_log_probs: Tensor
    lengths: Tensor
    token_log_probs: Tensor
    entropy: Tensor
    is_top1: Tensor
    mean_logits: Tensor
    log_sum_sq_probs: Tensor

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Tensor:
            if name not in self:
                raise AttributeError(name)
            return self[name]


class PreferenceTrainer(BaseTrainer[PreferenceBatch, Scores]):
    """The base class for a method that learns from pairs or ranked responses.

    Subclass it and define `loss(batch, outputs)`, which gets a `PreferenceBatch` and `PreferenceOutputs`, and returns a
    `Loss` with one value for each comparison. By default the trainer runs a language model and its reference model.
    `compute_metrics` gets the scores as `predictions` and the ranks as `label_ids`, both [examples, K].

    Attributes:
        needs_statistics: Set it to True if `loss` reads `entropy`, `is_top1`, `mean_logits` or `log_sum_sq_probs` from
            the outputs.
    """

    supported_options: tuple[str, ...] = ("compute_loss_func",)
    pipeline_class: type[DataPipeline] = PreferencePipeline
    model_kind: ModelKind = PolicyKind()
    needs_reference = True
    needs_statistics = False

    def configure_method(self) -> None:
        if "inputs" in self.args.include_for_metrics:
            raise ValueError("include_for_metrics cannot hold 'inputs': a batch has several rows for each example.")

    def denominators(self, batch: PreferenceBatch, /) -> dict[str, Tensor]:
        return {"comparisons": batch.comparison_counts}

    def score(self, batch: PreferenceBatch) -> Scores:
        """Run the model. The result has each response's score as `logits` [rows, 1], and is what `loss` gets."""
        read = {*TOKEN_INPUTS, "completion_mask", "ranks", "margin", CUT_COLUMN, BRANCH_COUNTS}
        if unknown := sorted(batch.inputs.keys() - read):
            raise ValueError(
                f"The batch holds {', '.join(unknown)}, which the trainer would not read. Remove that from what the "
                "data_collator returns, or pop it in your compute_loss."
            )
        tokens, runner, reference = self.scored_tokens(batch), self.runner, self.reference
        cached = None if reference is None else reference.cached(tokens, self.model)
        readout = LogProbs(statistics=self.needs_statistics)

        def summed() -> dict[str, Tensor]:
            if reference is not None and cached is None:
                policy, by_token = reference.with_policy(runner, tokens, readout)
                sums = tokens.summed(by_token)
            else:
                policy = runner.forward(tokens, readout)
                sums = policy.logprobs.new_zeros(len(policy.logprobs)) if cached is None else cached
            found = {name: getattr(policy, name).detach() for name in _STATISTICS if readout.statistics}
            found |= {"token_log_probs": policy.logprobs, "log_probs": tokens.summed(policy.logprobs)}
            return found | {"reference_log_probs": sums}

        outputs = PreferenceOutputs(runner.redirect(summed), lengths=self.response_lengths(batch))
        return cast(Scores, PreferenceOutputs(logits=self.implicit_rewards(outputs)[:, None], **outputs))

    def scored_tokens(self, batch: PreferenceBatch) -> TokenBatch:
        """Return the batch that the model and its reference run on.

        To weight the tokens in each response's summed log-probability, override this and set `token_weights` on the
        result.
        """
        return batch.tokens

    def implicit_rewards(self, outputs: PreferenceOutputs) -> Tensor:
        """Return each response's score for the metrics, [rows].

        By default it is the log-ratio to the reference, or without a reference the mean log-probability per token.
        """
        log_ratios = outputs.log_probs - outputs.reference_log_probs
        return log_ratios if self.needs_reference else log_ratios / outputs.lengths.clamp(min=1)

    def response_lengths(self, batch: PreferenceBatch) -> Tensor:
        """[rows] the tokens that are scored."""
        return batch.tokens.target_counts

    def response_records(self, batch: PreferenceBatch, outputs: Scores) -> dict[str, Tensor]:
        """What evaluation records for each response, [rows] each."""
        return {"scores": outputs["logits"][:, 0], "whole_lengths": self._uncut_lengths(batch)}

    def read_batch(self, inputs: Mapping[str, Any]) -> PreferenceBatch:
        inputs, columns = split_columns(inputs, self.loss_columns)
        inputs.pop(GROUP_COLUMN, None)
        return PreferenceBatch(inputs, is_encoder_decoder(self.model), columns)

    def forward_batch(self, batch: PreferenceBatch) -> tuple[Loss, Scores]:
        outputs, ranks = self.score(batch), batch.ranks
        if self.model.training:
            lengths = by_example(self._uncut_lengths(batch), ranks)
            self.metric_tracker.ranking.add(by_example(outputs["logits"][:, 0], ranks), ranks, lengths)
        each_comparison = via_host(lambda example: example[:, None] >= 0, batch.comparisons.example)
        loss = Loss.checked(self.loss(batch, outputs), each_comparison)
        values = loss.values if self.compute_loss_func is None else torch.zeros_like(loss.values)
        sums = values.new_zeros(len(ranks)).index_add(0, batch.comparisons.example, values)
        return Loss(sums, loss.metrics, loss.terms), outputs

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The batch's loss, in which `compute_loss_func` replaces the `values`. `outputs` are those of `score`."""
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if self.compute_loss_func is not None:
            batch, count, scale = self.read_batch(inputs), num_items_in_batch, self.parallel.averaged_processes
            if count is None:
                count, scale = torch.tensor(len(batch.comparisons.example)), 1
            loss = loss + self.compute_loss_func(outputs, batch.ranks, num_items_in_batch=count) * scale
        return (loss, outputs) if return_outputs else loss

    def evaluate_batch(
        self, model: nn.Module, inputs: Inputs, loss_only: bool, ignore_keys: list[str] | None = None
    ) -> StepResult:
        if GROUP_COLUMN in inputs:
            self.eval_records.add(group=inputs.pop(GROUP_COLUMN))
        return super().evaluate_batch(model, inputs, loss_only, ignore_keys)

    def predict_batch(
        self, batch: PreferenceBatch, outputs: Scores, loss_only: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """The batch's scores and ranks [examples, K], which are -100 where a response is absent."""
        fields = {name: by_example(each, batch.ranks) for name, each in self.response_records(batch, outputs).items()}
        self.eval_records.add(ranks=batch.ranks, **fields)
        return (None, None) if loss_only else (fields["scores"], batch.ranks)

    def summarize(self, records: list[EvalRecord]) -> dict[str, float | None]:
        tally, scores, ranks = RankingTally(), recorded(records, "scores"), recorded(records, "ranks")
        tally.add(scores, ranks, recorded(records, "whole_lengths"))
        groups = [record.get("group", NO_GROUP) for record in records]
        if (column := self.data_pipeline.group_by) is not None and set(groups) == {NO_GROUP}:
            self.warning_once(f"The evaluated rows have no {column!r}, so accuracy is not given by group.")
        return {**super().summarize(records), **tally.read(), **accuracy_by_group(scores, ranks, groups)}

    def prediction_row(self, record: EvalRecord) -> Mapping[str, object]:
        present = [pair for pair in zip(record["scores"], record["ranks"], strict=True) if pair[1] != ABSENT]
        return scores_row([score for score, _ in present], [rank for _, rank in present])

    def _uncut_lengths(self, batch: PreferenceBatch) -> Tensor:
        """[rows] by which one response counts as longer than another."""
        return self.response_lengths(batch) + batch.inputs.get(CUT_COLUMN, 0)


def recorded(records: list[EvalRecord], name: str) -> Tensor:
    """[examples, K] one field of the records of an evaluation, with -100 for absent responses."""
    return pad_sequence([torch.tensor(record[name]) for record in records], batch_first=True, padding_value=ABSENT)
