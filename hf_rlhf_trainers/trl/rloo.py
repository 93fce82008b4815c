"""TRL's `RLOOTrainer`."""

import torch
from peft import PeftConfig
from torch.optim import Optimizer
from transformers import TrainerCallback, TrainingArguments
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..forward.readouts.language import TokenOutputs
from ..losses.advantages import group_advantages, standardized
from ..losses.policy import clipped_policy_loss
from ..losses.terms import Loss
from ..rollouts.types import Advantages, Rollout, RolloutBatch
from ..trainers.components.model_setup import ModelSource
from ..trainers.validation import check_ranges
from .groups import GROUP_OPTIONS, TrlGroupTrainer, share_without_spread
from .online import extended
from .options import Setting


class RLOOTrainer(TrlGroupTrainer):
    """REINFORCE with a leave-one-out baseline (Ahmadian et al. 2024, arXiv 2402.14740), as in TRL's `RLOOTrainer`.

    A whole completion counts as one action. Its KL divergence is subtracted from its reward, and it has a single
    probability ratio, which is clipped.
    """

    method, tag = "RLOO", "rloo"
    options = extended(GROUP_OPTIONS, honoured=("normalize_advantages", "reward_clip_range"))
    normalize_advantages, reward_clip_range = Setting(), Setting()

    def __init__(
        self,
        model: ModelSource,
        reward_funcs: object,
        args: TrainingArguments | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: object = None,
        reward_processing_classes: object = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, object] = (None, None),
        quantization_config: QuantizationConfigMixin | None = None,
        peft_config: PeftConfig | None = None,
    ) -> None:
        super().__init__(
            model,
            args,
            quantization_config,
            reward_funcs=reward_funcs,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            reward_processing_classes=reward_processing_classes,
            callbacks=callbacks,
            optimizers=optimizers,
            peft_config=peft_config,
        )

    @property
    def skips_equal_groups(self) -> bool:  # type: ignore[override]
        return self.is_on_policy and not (self.has_custom_loss or self.router_loss_weight)

    def configure_method(self) -> None:
        check_ranges(self.args, positive=["num_iterations"], not_negative=("epsilon", "epsilon_high"))
        if (bounds := self.reward_clip_range) and (len(bounds) != 2 or bounds[0] > bounds[1]):
            raise ValueError(f"reward_clip_range must be the lowest and the highest reward; got {bounds}.")
        self.args.vllm_importance_sampling_correction = False  # TRL has that for GRPO alone.
        super().configure_method()

    def advantages(self, rollout: Rollout) -> Advantages:
        rewards, counted, metrics = self.grouped_rewards(rollout), self.counted_tokens(rollout), {}
        if self.reward_clip_range:
            rewards = rewards.clamp(*self.reward_clip_range)
        if rollout.reference_logprobs is not None:
            kl = (rollout.logprobs - rollout.reference_logprobs).where(counted, 0).sum(1)
            rewards = rewards - self.beta * kl.view_as(rewards)
            metrics["kl"] = (kl.sum() / counted.sum().clamp(min=1)).item()
        advantages = group_advantages(rewards, leave_one_out=True, scaling="none")
        if self.normalize_advantages:
            is_compared = ~rewards.isnan() & ((~rewards.isnan()).sum(1, keepdim=True) > 1)
            advantages = standardized(advantages.where(is_compared, torch.nan).flatten())
        metrics["frac_reward_zero_std"] = share_without_spread(rewards)
        return Advantages(advantages.view(-1, 1) * rollout.loss_mask, weights=counted.float(), metrics=metrics)

    def loss(self, batch: RolloutBatch, policy: TokenOutputs, /) -> Loss:
        old = policy.logprobs.detach() if self.is_on_policy else batch.old_logprobs
        log_ratio = (policy.logprobs - old).where(batch.counted, 0).sum(1, keepdim=True)
        advantages = batch.advantages[:, :1]
        loss, is_clipped = clipped_policy_loss(log_ratio, advantages, self.epsilon_low, self.epsilon_high)
        self.record({"entropy": self.batch_mean(policy.entropy, batch.counted)})
        self.record_clipping(is_clipped, advantages)
        return Loss(loss[:, 0])
