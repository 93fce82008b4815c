"""Direct preference optimisation, and its relatives."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..data.batches import PreferenceBatch, TokenBatch, by_example
from ..host import on_host, select, to_device, via_host
from ..losses.log_ratios import length_discounts, on_policy_weights
from ..losses.preference import PAIRWISE_LOSSES, Responses, comparisons
from ..losses.terms import Loss
from ..metrics.records import EvalRecord
from .arguments import DPOArguments
from .components.loss_mix import LossMix
from .components.reference import choose_reference
from .preference import PreferenceOutputs, PreferenceTrainer, recorded


class DPOTrainer(PreferenceTrainer[PreferenceOutputs]):
    """Direct preference optimisation: trains a language model to make chosen responses likelier than rejected ones.

    It takes the arguments of `Trainer` in the same order, and only those that differ are listed here.

    Args:
        model: A causal or encoder-decoder language model, with or without an adapter or a value head, or its name or
            config. `trainer.model` is a wrapper around it, which you can call, generate with and save in the same way.
        args: `TrainingArguments` or `DPOArguments`.
        data_collator: By default a `PairwiseDataCollator`. Your own must return the same keys and shapes. The loss
            covers the tokens that its `labels` or `completion_mask` mark, or without those, all tokens after the prefix
            that the responses share.
        train_dataset: Rows with `chosen` + `rejected` or with ranked `responses`, as text, messages or token ids.
        compute_loss_func: `f(outputs, labels, num_items_in_batch)`, which replaces the built-in losses. `outputs` is a
            `PreferenceOutputs`, `labels` [examples, K] has the responses' ranks, and `num_items_in_batch` is the number
            of comparisons in the whole optimizer step.
        compute_metrics: Gets the implicit rewards as `predictions` and the ranks as `label_ids`, both [examples, K].
        ref_model: The reference model, or its name. By default, the model as it is before training.
        peft_config: A `PeftConfig`, or its fields as a dict, to train an adapter instead of the whole model.
    """

    arguments_class = DPOArguments
    supported_options = ("compute_loss_func", "label smoothing")
    strict_arguments = True
    args: DPOArguments

    @property
    def needs_reference(self) -> bool:  # type: ignore[override]
        return self.loss_mix.needs_reference

    @property
    def needs_statistics(self) -> bool:  # type: ignore[override]
        return self.args.use_weighting

    def loss(self, batch: PreferenceBatch, outputs: PreferenceOutputs, /) -> Loss:
        sides = map(batch.pair, (outputs.log_probs, outputs.reference_log_probs, outputs.lengths.clamp(min=1)))
        chosen, rejected = (Responses(*side) for side in zip(*sides, strict=True))
        values, ranks = self.loss_mix(chosen, rejected, batch.margin), batch.ranks

        log_probs, lengths = by_example(outputs.token_log_probs.sum(1), ranks), self.response_lengths(batch)
        sft = self.loss_mix.sft_weight * -torch.where(ranks == 0, log_probs, 0).sum(1)
        if self.args.use_weighting:
            typical = on_policy_weights(outputs.token_log_probs, outputs.log_sum_sq_probs, lengths)
            weights = torch.mul(*batch.pair(typical))
            values, sft = values * weights, sft * weights.sum() / max(len(weights), 1)
        terms = {"chosen_tokens": sft} if self.loss_mix.sft_weight else {}
        return Loss(values, _likelihoods(log_probs, by_example(on_host(lengths), ranks), ranks), terms)

    def scored_tokens(self, batch: PreferenceBatch) -> TokenBatch:
        if (alpha := self.args.ld_alpha) is None:
            return batch.tokens
        if len(batch.owners) != 2 * len(batch.ranks) or batch.ranks.shape[1] != 2:
            raise ValueError(
                "ld_alpha compares the lengths of a pair's responses, so every row must have two responses."
            )
        discounts = via_host(partial(length_discounts, alpha=alpha), batch.tokens.target_counts)
        return replace(batch.tokens, token_weights=discounts)

    def denominators(self, batch: PreferenceBatch, /) -> dict[str, Tensor]:
        counts = super().denominators(batch)
        if self.loss_mix.sft_weight:  # That term is a mean over the best responses' tokens.
            lengths = by_example(self.response_lengths(batch), batch.ranks)
            counts["chosen_tokens"] = (lengths * (batch.ranks == 0)).sum(1)
        return counts

    def implicit_rewards(self, outputs: PreferenceOutputs) -> Tensor:
        return self.args.beta * super().implicit_rewards(outputs)

    def response_records(self, batch: PreferenceBatch, outputs: PreferenceOutputs) -> dict[str, Tensor]:
        own = {"log_probs": outputs.token_log_probs.sum(1), "lengths": self.response_lengths(batch)}
        return super().response_records(batch, outputs) | own

    def summarize(self, records: list[EvalRecord]) -> dict[str, float | None]:
        terms = _likelihoods(*(recorded(records, name) for name in ("log_probs", "lengths", "ranks")))
        return super().summarize(records) | {name: each.mean().item() for name, each in terms.items() if len(each)}

    def start_training(self) -> None:
        self.precompute_reference(self.scored_tokens)

    def choose_losses(self) -> LossMix:
        """The losses that the arguments ask for. An option that they would not read is an error."""
        args = self.args
        if len(smoothing := {args.label_smoothing, args.label_smoothing_factor} - {0}) > 1:
            raise ValueError(
                "label_smoothing and label_smoothing_factor mean the same here, so set only one; got "
                f"{sorted(smoothing)}."
            )
        mix = LossMix(args, PAIRWISE_LOSSES, sum(smoothing))
        if len({*mix.names}) < len(mix.names) or mix.names == ["sft"]:
            raise ValueError(f"loss_type must name each loss once, and needs a loss other than sft; got {mix.names}.")
        if unused := mix.unused_options():
            raise ValueError(" ".join(unused))
        is_plain = (mix.names, args.loss_weights or [1], args.f_divergence_type) == (["sigmoid"], [1], "reverse_kl")
        if self.compute_loss_func is not None and (smoothing or args.use_weighting or not is_plain):
            raise ValueError(
                "compute_loss_func replaces the built-in losses, so loss_type, loss_weights, label_smoothing, "
                "f_divergence_type and use_weighting would have no effect. Leave them out."
            )
        return mix

    def configure_method(self) -> None:
        super().configure_method()
        args, self.loss_mix = self.args, self.choose_losses()
        options = [name for name in ("precompute_ref_log_probs", "sync_ref_model") if getattr(args, name)]
        if options and not self.needs_reference:
            raise ValueError(f"The losses in loss_type use no reference model, so leave out {options[0]}.")
        self.reference_class = choose_reference(args, self.peft_config is not None, self.reference_class)

    def finish_setup(self) -> None:
        super().finish_setup()
        if (args := self.args).sync_ref_model and self.reference is not None:
            self.add_callback(self.reference.synced(args.ref_model_sync_steps, args.ref_model_mixup_alpha))


def _likelihoods(log_probs: Tensor, lengths: Tensor, ranks: Tensor) -> dict[str, Tensor]:
    """What the logs show means of, from [examples, K] each, with `lengths` on the host.

    `sft_loss` has an entry for each token.
    """
    log_probs, is_best = log_probs.detach(), on_host(ranks) == 0
    tokens = to_device(lengths[is_best], log_probs.device)
    chosen, rejected = comparisons(ranks).sides(log_probs)
    sft_loss = (-select(log_probs, is_best) / tokens).repeat_interleave(tokens, output_size=int(lengths[is_best].sum()))
    return {"chosen_log_prob": chosen, "rejected_log_prob": rejected, "sft_loss": sft_loss}
