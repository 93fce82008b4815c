"""TRL's `DPOTrainer`."""

from collections.abc import Callable, Mapping

import torch
from peft import PeftConfig
from torch import Tensor
from torch.optim import Optimizer
from transformers import TrainerCallback, TrainingArguments
from transformers.data.data_collator import DataCollator
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..data.batches import PreferenceBatch
from ..losses.preference import PAIRWISE_LOSSES
from ..losses.terms import Loss
from ..trainers import dpo
from ..trainers.components.critic import GivenModel
from ..trainers.components.loss_mix import LossMix
from ..trainers.components.model_setup import ModelSource
from ..trainers.preference import PreferenceOutputs
from .dpo_data import PairPipeline
from .feedback import TrlFeedbackTrainer
from .options import Options, Setting

_LOSSES = {name: loss for name, loss in PAIRWISE_LOSSES.items() if loss.needs_reference}
_LOSSES["sigmoid"] = _LOSSES["sigmoid"]._replace(takes_smoothing=False)


class DPOTrainer(TrlFeedbackTrainer, dpo.DPOTrainer):
    """Direct preference optimisation with the arguments, the data and the logs of TRL's `DPOTrainer`."""

    method, tag = "DPO", "dpo"
    options = Options(
        honoured=(
            *("max_length", "truncation_mode", "precompute_ref_log_probs"),
            *("loss_type", "loss_weights", "beta", "label_smoothing", "discopop_tau"),
            *("ld_alpha", "use_weighting", "f_divergence_type", "f_alpha_divergence_coef"),
            *("sync_ref_model", "ref_model_sync_steps", "ref_model_mixup_alpha"),
        ),
        harmless=("padding_free", "precompute_ref_batch_size"),
    )
    needs_statistics = True
    needs_reference = True  # Rewards are logged even if the loss is sft alone.
    pipeline_class = PairPipeline
    label_smoothing, loss_weights, loss_types = Setting(), Setting(), Setting("loss_type")
    ld_alpha, use_weighting, f_divergence_type, f_alpha_divergence_coef = Setting(), Setting(), Setting(), Setting()

    def __init__(
        self,
        model: ModelSource,
        ref_model: GivenModel | None = None,
        args: TrainingArguments | None = None,
        data_collator: DataCollator | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: object = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, object] = (None, None),
        quantization_config: QuantizationConfigMixin | None = None,
        peft_config: PeftConfig | None = None,
    ) -> None:
        super().__init__(
            model,
            args,
            quantization_config,
            ref_model=ref_model,
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            peft_config=peft_config,
        )

    def choose_losses(self) -> LossMix:
        """TRL passes over an option that no loss reads, so here that is a warning."""
        mix = LossMix(self.args, _LOSSES, self.args.label_smoothing)
        factor = ["label_smoothing_factor is not for DPO, which uses label_smoothing."] * bool(
            self.args.label_smoothing_factor
        )
        for notice in (*mix.unused_options(), *factor):
            self.warning_once(f"{notice} It has no effect here, as in TRL.")
        return mix

    def configure_method(self) -> None:
        super().configure_method()
        if (mode := self.args.truncation_mode) not in ("keep_start", "keep_end"):
            raise ValueError(f"truncation_mode must be keep_start or keep_end; got {mode!r}.")

    def read_batch(self, inputs: Mapping[str, Tensor]) -> PreferenceBatch:
        self.loss_mix = self.choose_losses()  # A callback may have changed the settings.
        return super().read_batch(inputs)

    def score(self, batch: PreferenceBatch) -> PreferenceOutputs:
        """As in TRL, `lengths` count a response's first token even if no prompt is left to predict it from."""
        outputs = super().score(batch)
        if (mask := batch.inputs.get("completion_mask")) is not None:
            outputs["lengths"] = mask.sum(1)
        return outputs

    def loss(self, batch: PreferenceBatch, outputs: PreferenceOutputs, /) -> Loss:
        rewards, log_probs = batch.pair(outputs.logits[:, 0].detach()), batch.pair(outputs.log_probs.detach())
        means = {"rewards/accuracies": torch.gt(*rewards).float(), "rewards/margins": torch.sub(*rewards)}
        for side, name in enumerate(("chosen", "rejected")):
            means |= {f"rewards/{name}": rewards[side], f"logps/{name}": log_probs[side]}
        self.record({name: each.mean() for name, each in means.items()} | self._token_means(batch, outputs))
        loss = super().loss(batch, outputs)
        return Loss(loss.values, terms=loss.terms)

    def _token_means(self, batch: PreferenceBatch, outputs: PreferenceOutputs) -> dict[str, Tensor]:
        """Means over the responses' tokens in this batch of every process."""
        by_token = (batch.tokens.loss_mask.float(), outputs.entropy, outputs.mean_logits, outputs.is_top1)
        sums = torch.stack([torch.stack(batch.pair(each.sum(1))).sum(1) for each in by_token])
        tokens, entropy, logits, hits = self.accelerator.reduce(sums, "sum")  # [2] each, chosen first.
        chosen, rejected = logits / tokens.clamp(min=1)
        return {
            "entropy": entropy.sum() / tokens.sum().clamp(min=1),
            "logits/chosen": chosen,
            "logits/rejected": rejected,
            "mean_token_accuracy": hits[0] / tokens[0].clamp(min=1),
        }
