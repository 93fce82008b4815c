"""TRL's `GRPOTrainer`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from peft import PeftConfig
from torch import Tensor
from torch.optim import Optimizer
from transformers import TrainerCallback, TrainingArguments
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..data.fields import Row
from ..data.options import check_choice
from ..forward.readouts.language import LogProbs, TokenOutputs
from ..losses.advantages import decoupled_rewards, group_advantages, standardized
from ..losses.policy import is_near_sampler, vespo_weights
from ..losses.terms import Loss
from ..rollouts.tools import EnvironmentFactory, Tool
from ..rollouts.types import Advantages, Rollout, RolloutBatch
from ..trainers import grpo
from ..trainers.components.model_setup import ModelSource
from .entropy_bonus import EntropyBonus
from .fp32_head import project_in_fp32
from .groups import GROUP_OPTIONS, TrlGroupTrainer, share_without_spread
from .online import extended
from .options import Setting
from .rollouts import correction_metrics

_MEANS_OVER_TOKENS = ("dapo", "cispo", "vespo")
_AGGREGATIONS = ("sum_then_normalize", "normalize_then_sum")
_OPTIONS = extended(
    GROUP_OPTIONS,
    honoured={
        *("loss_type", "delta", "importance_sampling_level", "scale_rewards", "multi_objective_aggregation"),
        *("sapo_temperature_pos", "sapo_temperature_neg", "off_policy_mask_threshold", "use_bias_correction_kl"),
        *("vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg", "top_entropy_quantile"),
        *(f"entropy_{name}" for name in ("coef", "coef_min", "coef_max", "coef_delta", "target")),
        *(f"vllm_importance_sampling_{name}" for name in ("correction", "mode", "clip_min", "clip_max", "cap")),
        *("use_adaptive_entropy", "cast_lm_head_to_fp32"),
    },
    refused={
        "log_completions_hub_repo": "log_completions=True writes the same files to output_dir/completions.",
    },
)


class GRPOTrainer(TrlGroupTrainer, grpo.GRPOTrainer):
    """Group relative policy optimisation with the arguments, samples, losses and logs of TRL's `GRPOTrainer`."""

    method, tag, options = "GRPO", "grpo", _OPTIONS
    loss_types = (*grpo.GRPOTrainer.loss_types, "luspo", "vespo")
    loss_type, scale_rewards, multi_objective_aggregation = Setting(), Setting(), Setting()
    importance_sampling_level, off_policy_mask_threshold, top_entropy_quantile = Setting(), Setting(), Setting()
    vllm_importance_sampling_correction, vllm_importance_sampling_mode = Setting(), Setting()
    vllm_importance_sampling_clip_min, vllm_importance_sampling_clip_max = Setting(), Setting()
    use_adaptive_entropy, loss_is_scaled_for_ga = Setting(), True

    def __init__(
        self,
        model: ModelSource,
        reward_funcs: object = None,
        args: TrainingArguments | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: object = None,
        reward_processing_classes: object = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, object] = (None, None),
        quantization_config: QuantizationConfigMixin | None = None,
        peft_config: PeftConfig | None = None,
        tools: Sequence[Tool] | None = None,
        rollout_func: Callable[..., Row] | None = None,
        environment_factory: EnvironmentFactory | Mapping[str, EnvironmentFactory] | None = None,
    ) -> None:
        self.tools, self.rollout_func = list(tools or ()), rollout_func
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
            tools=tools,
            rollout_func=rollout_func,
            environment_factory=environment_factory,
        )

    @property
    def entropy_coef(self) -> float:
        """The weight of the bonus for entropy, which `use_adaptive_entropy` moves after each step."""
        return self._bonus.coefficient

    @entropy_coef.setter
    def entropy_coef(self, coefficient: float) -> None:
        self._bonus.coefficient = coefficient

    @property
    def skips_equal_groups(self) -> bool:  # type: ignore[override]
        has_other_terms = self.beta or self._bonus.is_on or self.router_loss_weight or self.has_custom_loss
        return self.is_on_policy and not has_other_terms

    def configure_method(self) -> None:
        args = self.args
        check_choice("multi_objective_aggregation", args.multi_objective_aggregation, _AGGREGATIONS)
        is_corrected = args.use_vllm and args.vllm_importance_sampling_correction
        if args.loss_type == "vespo" and is_corrected and args.vllm_importance_sampling_mode.startswith("sequence"):
            raise ValueError("vespo needs vllm_importance_sampling_mode to be token_truncate or token_mask.")
        self._bonus = EntropyBonus(args)
        super().configure_method()

    def finish_setup(self) -> None:
        for model in filter(None, [self.model, self.ref_model]) if self.args.cast_lm_head_to_fp32 else ():
            project_in_fp32(model)
        super().finish_setup()

    def method_state(self) -> dict[str, object]:
        return {"entropy_coef": self.entropy_coef, "entropy_was_low": self._bonus.was_low}

    def load_method_state(self, state: Mapping[str, Any]) -> None:
        if self.args.use_adaptive_entropy and "entropy_coef" in state:
            self.entropy_coef, self._bonus.was_low = state["entropy_coef"], state["entropy_was_low"]

    def readout(self) -> LogProbs:
        return LogProbs(self.args.temperature, entropy_gradient=self._bonus.is_on or self.has_custom_loss)

    def advantages(self, rollout: Rollout) -> Advantages:
        rewards, weights = self.grouped_rewards(rollout), self.counted_tokens(rollout).float()
        if self.multi_objective_aggregation == "sum_then_normalize":
            advantages = group_advantages(rewards, leave_one_out=False, scaling=self.scale_rewards)
            compared = rewards.view(1, -1) if self.scale_rewards == "batch" else rewards
        else:
            given = [[torch.nan if each is None else each for each in episode.rewards] for episode in rollout.episodes]
            by_source = torch.tensor(given).T.unflatten(1, rewards.shape)
            compared = decoupled_rewards(by_source, torch.as_tensor(self.reward_weights).float().cpu()).view(1, -1)
            advantages = standardized(compared[0])
        if self.loss_type in _MEANS_OVER_TOKENS:  # All that were sampled together, and not only a step's.
            weights *= len(weights) / weights.sum().clamp(min=1)
        metrics = {"frac_reward_zero_std": share_without_spread(compared)}
        if self.args.use_vllm and self.args.vllm_importance_sampling_correction:
            metrics |= correction_metrics(rollout, self.args)
        return Advantages(advantages.view(-1, 1) * rollout.loss_mask, weights=weights, metrics=metrics)

    def loss(self, batch: RolloutBatch, policy: TokenOutputs, /) -> Loss:
        logprobs, counted = policy.logprobs, batch.counted
        old = logprobs.detach() if self.is_on_policy else batch.old_logprobs
        loss, is_kept = self._surrogate(batch, logprobs, old), self.high_entropy(batch, policy) & counted
        if (threshold := self.off_policy_mask_threshold) is not None:
            sampled = batch.sampler_logprobs.where(batch.sampler_logprobs != 0, old)  # A 0 is one that is unknown.
            loss = loss * is_near_sampler(logprobs - sampled, batch.advantages, counted, threshold)
        loss = loss * is_kept
        if self.reference is not None:
            kl = self.kl_loss(batch, logprobs, old)
            loss = loss + self.beta * kl
            self.record({"kl": self.batch_mean(kl, counted)})
        self.record({"entropy": self.batch_mean(policy.entropy, counted)})
        values = (self._token_weights(batch) * loss).where(counted, 0).sum(1)
        return Loss(self._with_bonus(values, policy.entropy, is_kept) if self._bonus.is_on else values)

    def _surrogate(self, batch: RolloutBatch, logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
        """Each token's loss for its advantage."""
        args, advantages = self.args, batch.advantages[:, :1]
        if self.loss_type == "vespo":
            correction = batch.corrected(batch.counted.float())
            log_ratio = (logprobs - old_logprobs + correction.log()).where(correction > 0, 0)
            power = torch.where(batch.advantages >= 0, args.vespo_k_pos, args.vespo_k_neg)
            decay = torch.where(batch.advantages >= 0, args.vespo_lambda_pos, args.vespo_lambda_neg)
            weights = vespo_weights(log_ratio, power, decay)
            self.record({"vespo/phi_seq_mean": self.batch_mean(weights[:, :1])})
            return -weights * batch.advantages * logprobs * (correction > 0)
        loss, is_clipped = self.policy_loss(batch, logprobs, old_logprobs, self.epsilon_low, self.epsilon_high)
        is_clipped, mask = is_clipped & batch.counted, batch.counted
        if self.importance_sampling_level == "sequence":
            is_clipped, mask = is_clipped[:, :1], batch.loss_mask[:, :1]
        if self.loss_type == "cispo":
            self.record({"cispo_clip_ratio": self.batch_mean(is_clipped, mask)})
        elif self.loss_type != "sapo":
            self.record_clipping(is_clipped, advantages, mask)
        return loss

    def _token_weights(self, batch: RolloutBatch) -> Tensor | float:
        """What a counted token's loss is multiplied by, before the mean over completions."""
        if self.loss_type in ("grpo", "sapo"):
            return 1 / batch.loss_mask.sum(1, keepdim=True)
        if self.loss_type == "bnpo":
            return len(batch.counted) / batch.counted.sum().clamp(min=1)
        assert batch.weights is not None
        return 1 / self.args.max_completion_length if self.loss_type == "dr_grpo" else batch.weights

    def _with_bonus(self, values: Tensor, entropy: Tensor, mask: Tensor) -> Tensor:
        """The completions' losses less the batch's bonus."""
        is_share = self.model.training and self.loss_type in _MEANS_OVER_TOKENS  # TRL logs its share of the step's.
        self.record({"policy_loss": values.mean() / (self.current_gradient_accumulation_steps if is_share else 1)})
        values = values - self._bonus(entropy, mask, self.model.training)
        if self.model.training and self.accelerator.sync_gradients:
            self._bonus.end_step(self.accelerator)
            self.record({"entropy_coef": torch.tensor(self.entropy_coef)})
        return values
