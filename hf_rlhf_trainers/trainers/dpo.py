"""Direct preference optimisation, and its relatives."""

from collections.abc import Iterator, Sized

import torch
from accelerate.utils import tqdm
from torch import Tensor

from ..data.batches import PreferenceBatch, TokenBatch, by_example
from ..host import on_host, select, to_device
from ..losses.preference import PAIRWISE_LOSSES, PairwiseOptions, Responses, comparisons
from ..losses.terms import Loss
from ..metrics.records import EvalRecord
from .arguments import DPO_LOSSES, DPOArguments
from .components.reference import PrecomputedReference
from .preference import PreferenceOutputs, PreferenceTrainer, recorded
from .validation import check_ranges


class DPOTrainer(PreferenceTrainer[PreferenceOutputs]):
    """A `Trainer` that teaches a language model to make better responses likelier than worse ones.

    It takes the stock arguments in the stock order, and the data of `RewardTrainer`. These differ:

    Args:
        model: A causal or encoder-decoder language model, with or without an adapter or a value head; a name or a
            config. `trainer.model` wraps it, and runs, generates and saves as it does.
        args: `TrainingArguments` or `DPOArguments`.
        data_collator: Must return what `PairwiseDataCollator`, the default, returns. The tokens that are scored are
            those of its `labels`, or of its `completion_mask`, or else all after the responses' shared start.
        compute_loss_func: `f(outputs, labels, num_items_in_batch)`, to replace the built-in losses. `outputs` are
            `PreferenceOutputs`, and the others are as for `RewardTrainer`.
        compute_metrics: Gets implicit rewards as `predictions` and ranks as `label_ids`, both [examples, K].
        ref_model: The reference, or its name. By default the model as it is now.
        peft_config: A `PeftConfig`, or a dict of one, to train an adapter instead of the whole model.
    """

    arguments_class = DPOArguments
    supported_options = ("compute_loss_func", "label smoothing")
    strict_arguments = True
    args: DPOArguments

    @property
    def needs_reference(self) -> bool:  # type: ignore[override]
        return any(loss.needs_reference for loss, _ in self._losses)

    def loss(self, batch: PreferenceBatch, outputs: PreferenceOutputs, /) -> Loss:
        args, ranks = self.args, batch.ranks
        if not all(loss.takes_margin for loss, _ in self._losses) and torch.as_tensor(batch.margin).any():
            raise ValueError("The ipo and orpo losses have no place for a row's `margin`. Remove that column.")
        sides = map(batch.pair, (outputs.log_probs, outputs.reference_log_probs, outputs.lengths.clamp(min=1)))
        chosen, rejected = (Responses(*side) for side in zip(*sides, strict=True))
        smoothing = args.label_smoothing or args.label_smoothing_factor
        options = PairwiseOptions(args.beta, batch.margin, smoothing, args.simpo_gamma)
        values = torch.stack([weight * loss.function(chosen, rejected, options) for loss, weight in self._losses])

        log_probs, lengths = by_example(outputs.log_probs, ranks), by_example(on_host(outputs.lengths), ranks)
        nll = -torch.where(ranks == 0, log_probs, 0).sum(1)
        terms = {"chosen_tokens": self._sft_weight * nll} if self._sft_weight else {}
        return Loss(values.sum(0), _likelihoods(log_probs, lengths, ranks), terms)

    def denominators(self, batch: PreferenceBatch, /) -> dict[str, Tensor]:
        counts = super().denominators(batch)
        if self._sft_weight:  # That term is a mean over the best responses' tokens.
            lengths = by_example(self.response_lengths(batch), batch.ranks)
            counts["chosen_tokens"] = (lengths * (batch.ranks == 0)).sum(1)
        return counts

    def implicit_rewards(self, outputs: PreferenceOutputs) -> Tensor:
        return self.args.beta * super().implicit_rewards(outputs)

    def response_records(self, batch: PreferenceBatch, outputs: PreferenceOutputs) -> dict[str, Tensor]:
        own = {"log_probs": outputs["log_probs"], "lengths": self.response_lengths(batch)}
        return super().response_records(batch, outputs) | own

    def summarize(self, records: list[EvalRecord]) -> dict[str, float | None]:
        terms = _likelihoods(*(recorded(records, name) for name in ("log_probs", "lengths", "ranks")))
        return super().summarize(records) | {name: each.mean().item() for name, each in terms.items() if len(each)}

    def start_training(self) -> None:
        """With `precompute_ref_log_probs`, run the reference. On resuming, that finds any new rows."""
        if not isinstance(self.reference, PrecomputedReference):
            return
        evaluation = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        datasets = [dataset for dataset in (self.train_dataset, *evaluation) if dataset is not None]
        if not all(isinstance(dataset, Sized) for dataset in datasets):
            raise ValueError("precompute_ref_log_probs goes through all the data first, so it cannot take a stream.")

        def batches(dataset: object) -> Iterator[TokenBatch]:
            loader = self.get_test_dataloader(self.prepare_dataset(dataset, "eval"))
            for inputs in tqdm(loader, desc="Reference", disable=self.args.disable_tqdm):
                yield self.read_batch(self.prepare_inputs(inputs)).tokens

        with self.compute_loss_context_manager():
            runner = self.runner_for(self.model_wrapped)
            self.reference.precompute(runner, map(batches, datasets), keep_given=self.model_init is not None)

    def configure_method(self) -> None:
        super().configure_method()
        args, weights = self.args, _loss_weights(self.args)
        self._losses = [(PAIRWISE_LOSSES[name], weight) for name, weight in weights.items() if name != "sft"]
        self._sft_weight = weights.get("sft", 0.0) + weights.get("orpo", 0.0)

        check_ranges(args, positive=("beta",), not_negative=("simpo_gamma",))
        smoothing = {args.label_smoothing, args.label_smoothing_factor} - {0}
        if len(smoothing) > 1 or not all(0 < each < 0.5 for each in smoothing):
            raise ValueError(f"label_smoothing must be one value of at least 0 and below 0.5; got {sorted(smoothing)}.")
        if smoothing and not any(loss.takes_smoothing for loss, _ in self._losses):
            raise ValueError("label_smoothing is for the sigmoid and simpo losses.")
        if args.simpo_gamma != DPOArguments.simpo_gamma and "simpo" not in weights:
            raise ValueError("simpo_gamma is for the simpo loss.")
        if self.compute_loss_func is not None and (smoothing or weights != {"sigmoid": 1.0}):
            raise ValueError("compute_loss_func replaces the built-in losses, so their options would have no effect.")
        if args.precompute_ref_log_probs:
            if not self.needs_reference:
                raise ValueError("These losses use no reference, so leave out precompute_ref_log_probs.")
            self.reference_class = PrecomputedReference


def _likelihoods(log_probs: Tensor, lengths: Tensor, ranks: Tensor) -> dict[str, Tensor]:
    """What the logs show means of, from [examples, K] each, with `lengths` on the host.

    `sft_loss` has an entry for each token.
    """
    log_probs, is_best = log_probs.detach(), on_host(ranks) == 0
    tokens = to_device(lengths[is_best], log_probs.device)
    chosen, rejected = comparisons(ranks).sides(log_probs)
    sft_loss = (-select(log_probs, is_best) / tokens).repeat_interleave(tokens, output_size=int(lengths[is_best].sum()))
    return {"chosen_log_prob": chosen, "rejected_log_prob": rejected, "sft_loss": sft_loss}


def _loss_weights(args: DPOArguments) -> dict[str, float]:
    names = [args.loss_type] if isinstance(args.loss_type, str) else list(args.loss_type or ["sigmoid"])
    weights = [1.0] * len(names) if args.loss_weights is None else args.loss_weights
    if len({*names} & {*DPO_LOSSES}) < len(names) or names == ["sft"]:
        raise ValueError(
            f"loss_type takes one or several of {', '.join(DPO_LOSSES)}, each once and sft not alone; got {names}."
        )
    if len(weights) != len(names) or not all(0 <= weight < torch.inf for weight in weights):
        raise ValueError(f"loss_weights must be {len(names)} numbers of 0 or more, as loss_type is; got {weights}.")
    return dict(zip(names, weights, strict=True))
