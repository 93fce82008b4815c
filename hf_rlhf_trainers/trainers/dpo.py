"""Direct preference optimisation, and its relatives."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, TrainerCallback, TrainingArguments

from ..data.batches import batch_ranks, by_example, response_batch
from ..data.processors.preference import PreferenceProcessor, TrainingPreferenceProcessor
from ..introspection import is_encoder_decoder
from ..kernels.cross_entropy import IGNORE_INDEX
from ..losses.preference import bradley_terry_loss, comparisons, hinge_loss, ipo_loss, odds_ratio_loss
from .arguments import DPO_LOSSES, DPOArguments
from .base import BaseTrainer
from .base.datasets import Split
from .base.frozen_tokens import FrozenTokensMixin
from .base.precomputed import PrecomputedMixin
from .base.predictions import Rows
from .base.ranking import RankingMixin, recorded
from .base.terms import TermsMixin
from .validation import check_ranges, complete_arguments, refuse_options

_REFERENCE_FREE = {"simpo", "orpo", "sft"}
_STEP_TOKENS = "best_tokens_in_step"


class DPOOutputs(dict[str, Tensor]):
    """What a batch's responses come to. Each entry is also an attribute.

    Attributes:
        logits: [rows, 1] the implicit rewards.
        log_probs: [rows] summed over each response's tokens.
        reference_log_probs: [rows] the same under the reference, or 0 if no loss needs one.
        lengths: [rows] the number of those tokens.
    """

    def __getattr__(self, name: str) -> Tensor:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class DPOTrainer(FrozenTokensMixin, TermsMixin, PrecomputedMixin, RankingMixin, BaseTrainer):
    """A `Trainer` that teaches a language model to make better responses likelier than worse ones.

    It takes the stock arguments in the stock order, and the data of `RewardTrainer`. These differ:

    Args:
        model: A causal or encoder-decoder language model, with or without an adapter or a value head; a name or a
            config. `trainer.model` wraps it, and runs, generates and saves as it does.
        args: `TrainingArguments` or `DPOArguments`.
        data_collator: Must return what `PairwiseDataCollator`, the default, returns. The tokens that are scored are
            those of its `labels`, or of its `completion_mask`, or else all after the responses' shared start.
        compute_loss_func: `f(outputs, labels, num_items_in_batch)`, to replace the built-in losses. `outputs` has the
            implicit rewards as `logits` [rows, 1], and `log_probs`, `reference_log_probs` and `lengths` [rows]. The
            others are as for `RewardTrainer`.
        compute_metrics: Gets implicit rewards as `predictions` and ranks as `label_ids`, both [examples, K].
        ref_model: The reference, or its name. By default the model as it is now.
        peft_config: A `PeftConfig`, or a dict of one, to train an adapter instead of the whole model.
    """

    _arguments_class = DPOArguments

    def __init__(
        self,
        model: nn.Module | PreTrainedConfig | str | os.PathLike[str] | None = None,
        args: TrainingArguments | None = None,
        data_collator: Callable[..., Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable[..., nn.Module] | None = None,
        compute_loss_func: Callable[..., Tensor] | None = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        ref_model: Any = None,
        peft_config: Any = None,
    ) -> None:
        if isinstance(data_collator, TrainingArguments):
            raise TypeError(
                "The second argument is args, as in Trainer, and not TRL's ref_model. Pass them by keyword."
            )
        args = complete_arguments(args, DPOArguments, strict=True)
        self._loss_weights = _loss_weights(args)
        _check_options(args, self._loss_weights, compute_loss_func)
        super().__init__(
            model=model,
            args=args,
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            model_init=model_init,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
            ref_model=ref_model,
            peft_config=peft_config,
        )
        if self._may_tokenize_training_rows and type(data_collator).__module__.startswith("trl."):
            raise ValueError("TRL's collator takes only rows that are tokenised for it. Leave out data_collator.")

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The batch's loss. With `return_outputs`, also the `outputs` that `compute_loss_func` would get."""
        inputs = dict(inputs)
        step_tokens, ranks = inputs.pop(_STEP_TOKENS, None), batch_ranks(inputs)
        outputs = self._outputs(model, inputs)
        loss = self._ranking_loss(outputs, inputs, num_items_in_batch)
        log_probs, lengths = (by_example(outputs[name], ranks) for name in ("log_probs", "lengths"))
        if self._sft_weight:
            nll, tokens = -log_probs[ranks == 0].sum(), lengths[ranks == 0].sum()
            loss = loss + self._sft_weight * self.normalize_loss(nll, tokens, step_tokens)
        if self.model.training:
            self._means.add(_likelihoods(log_probs, lengths, ranks))
        return (loss, outputs) if return_outputs else loss

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> tuple[list[Any], Any]:
        """The batches of one optimizer step, and their number of comparisons."""
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        if batches and self._sft_weight:  # That term is a mean over tokens, so it has a count of its own.
            ranks = map(batch_ranks, batches)
            tokens = [by_example(self._lengths(a), b)[b == 0].sum() for a, b in zip(batches, ranks, strict=True)]
            total = self._step_total(tokens, device)
            batches = [{**batch, _STEP_TOKENS: total} for batch in batches]
        return batches, count

    def _outputs(self, model: nn.Module, inputs: Mapping[str, Any]) -> DPOOutputs:
        batch, fast = self._responses(model, inputs)
        known = self._known_log_probs(batch)

        def summed() -> dict[str, Tensor]:
            if self._needs_reference and known is None:
                actions, by_token = self._with_reference(batch, fast)
                reference = actions.by_row(by_token).sum(1)
            else:
                actions = self._runner.actions(batch, fast)
                reference = actions.log_probs.new_zeros(len(actions.mask)) if known is None else known
            log_probs = actions.by_row(actions.log_probs).sum(1)
            return {"log_probs": log_probs, "reference_log_probs": reference, "lengths": actions.mask.sum(1)}

        outputs = DPOOutputs(model(within=summed))
        log_ratios = outputs.log_probs - outputs.reference_log_probs
        rewards = log_ratios if self._needs_reference else log_ratios / outputs.lengths.clamp(min=1)
        return DPOOutputs(logits=self.args.beta * rewards[:, None], **outputs)

    def _comparison_losses(self, outputs: Mapping[str, Tensor], inputs: Mapping[str, Any]) -> Tensor:
        args, ranks = self.args, batch_ranks(inputs)
        pairs, lengths, beta = comparisons(ranks), outputs["lengths"].clamp(min=1), args.beta
        margin = inputs["margin"].float().flatten()[pairs.example] if "margin" in inputs else 0.0
        if "margin" in inputs and self._loss_weights.keys() & {"ipo", "orpo"} and inputs["margin"].any():
            raise ValueError("The ipo and orpo losses have no place for a row's `margin`. Remove that column.")
        smoothing = args.label_smoothing or args.label_smoothing_factor

        def sides(values: Tensor) -> tuple[Tensor, Tensor]:
            return pairs.sides(by_example(values, ranks))

        log_ratios, mean_log_probs = (
            outputs["log_probs"] - outputs["reference_log_probs"],
            outputs["log_probs"] / lengths,
        )
        losses = {
            "sigmoid": lambda: bradley_terry_loss(*sides(beta * log_ratios), margin, smoothing),
            "hinge": lambda: hinge_loss(*sides(beta * log_ratios), margin),
            "ipo": lambda: ipo_loss(*sides(log_ratios / lengths), beta),
            "simpo": lambda: bradley_terry_loss(*sides(beta * mean_log_probs), margin + args.simpo_gamma, smoothing),
            "orpo": lambda: beta * odds_ratio_loss(*sides(mean_log_probs)),
        }
        chosen = (weight * losses[name]() for name, weight in self._loss_weights.items() if name != "sft")
        return torch.stack(list(chosen)).sum(0)

    @property
    def _sft_weight(self) -> float:
        return self._loss_weights.get("sft", 0.0) + self._loss_weights.get("orpo", 0.0)

    @property
    def _needs_reference(self) -> bool:
        return not self._loss_weights.keys() <= _REFERENCE_FREE

    @property
    def _uses_our_loss(self) -> bool:
        return self.compute_loss_func is None and type(self).compute_loss is DPOTrainer.compute_loss

    def _lengths(self, inputs: Mapping[str, Any]) -> Tensor:
        return (response_batch(inputs, is_encoder_decoder(self.model))["labels"] != IGNORE_INDEX).sum(1)

    def _row_measures(self, outputs: Mapping[str, Tensor], inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        return super()._row_measures(outputs, inputs) | {
            "log_probs": outputs["log_probs"],
            "lengths": self._lengths(inputs),
        }

    def _summarize(self, rows: Rows) -> dict[str, float | None]:
        terms = _likelihoods(*(recorded(rows, name) for name in ("log_probs", "lengths", "ranks")))
        means = {name: values.mean().item() for name, values in terms.items() if len(values)}
        metrics = super()._summarize(rows)
        if metrics["loss"] is not None and self._uses_our_loss:
            metrics["loss"] += self._sft_weight * means.get("sft_loss", 0.0)
        return {**metrics, **means}

    def _encoder(self, split: Split, is_file: bool) -> PreferenceProcessor:
        encoder_class = TrainingPreferenceProcessor if split == "train" else PreferenceProcessor
        return encoder_class(self._tokenizer, self._limits(), is_encoder_decoder(self.model))


def _likelihoods(log_probs: Tensor, lengths: Tensor, ranks: Tensor) -> dict[str, Tensor]:
    """What the logs show means of, from [examples, K] each. `sft_loss` has an entry for each token."""
    log_probs, tokens = log_probs.detach(), lengths[ranks == 0]
    chosen, rejected = comparisons(ranks).sides(log_probs)
    sft_loss = (-log_probs[ranks == 0] / tokens).repeat_interleave(tokens)
    return {"chosen_log_prob": chosen, "rejected_log_prob": rejected, "sft_loss": sft_loss}


def _loss_weights(args: Any) -> dict[str, float]:
    names = [args.loss_type] if isinstance(args.loss_type, str) else list(args.loss_type or ["sigmoid"])
    weights = [1.0] * len(names) if args.loss_weights is None else args.loss_weights
    if len({*names} & {*DPO_LOSSES}) < len(names) or names == ["sft"]:
        raise ValueError(
            f"loss_type takes one or several of {', '.join(DPO_LOSSES)}, each once and sft not alone; got {names}."
        )
    if len(weights) != len(names) or not all(0 <= weight < torch.inf for weight in weights):
        raise ValueError(f"loss_weights must be {len(names)} numbers of 0 or more, as loss_type is; got {weights}.")
    return dict(zip(names, weights, strict=True))


def _check_options(args: Any, losses: Mapping[str, float], compute_loss_func: Any) -> None:
    refuse_options(args, "DPOTrainer", allowed=["label smoothing"])
    check_ranges(args, positive=("beta",), not_negative=("simpo_gamma",))
    smoothing = {args.label_smoothing, args.label_smoothing_factor} - {0}
    if len(smoothing) > 1 or not all(0 < each < 0.5 for each in smoothing):
        raise ValueError(f"label_smoothing must be one value of at least 0 and below 0.5; got {sorted(smoothing)}.")
    if smoothing and losses.keys().isdisjoint({"sigmoid", "simpo"}):
        raise ValueError("label_smoothing is for the sigmoid and simpo losses.")
    if args.simpo_gamma != DPOArguments.simpo_gamma and "simpo" not in losses:
        raise ValueError("simpo_gamma is for the simpo loss.")
    if args.precompute_ref_log_probs and losses.keys() <= _REFERENCE_FREE:
        raise ValueError("These losses use no reference, so leave out precompute_ref_log_probs.")
    if compute_loss_func is not None and (smoothing or losses != {"sigmoid": 1.0}):
        raise ValueError("compute_loss_func replaces the built-in losses, so their options would have no effect.")
