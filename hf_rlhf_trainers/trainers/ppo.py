"""Proximal policy optimisation."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from statistics import fmean
from typing import Any

from torch import Tensor

from ..forward.readouts.language import LogProbs, TokenOutputs
from ..losses.advantages import (
    RunningMoments,
    adapted_kl_coefficient,
    at_last_action,
    explained_variance,
    generalized_advantages,
    whitened,
)
from ..losses.policy import clipped_policy_loss, clipped_value_loss, update_metrics
from ..losses.terms import Loss
from ..rollouts.types import Advantages, Rollout, RolloutBatch, RolloutShape
from .arguments import PPOArguments
from .online import OnlineTrainer
from .validation import check_ranges


class PPOTrainer(OnlineTrainer):
    """Proximal policy optimisation: samples completions for prompts, and reinforces those with high rewards.

    It takes the arguments of `Trainer` in the same order. `reward_funcs`, `value_model`, `tools` and its other keyword
    arguments are described under `OnlineTrainer`.

    Args:
        model: A language model, or its name or config. If it has no value head, `trainer.model` gets one.
        args: `TrainingArguments` or `PPOArguments`.
        ref_model: The reference model, or its name. By default, the model with its adapter off or with its original top
            layers, or else a frozen copy of the whole model.

    Attributes:
        kl_coef: The weight of the KL penalty in the next rollout.
        reward_moments: The mean and variance of the rewards so far.
    """

    arguments_class = PPOArguments
    needs_reference = needs_values = True
    args: PPOArguments
    kl_coef: float

    @property
    def rollout_shape(self) -> RolloutShape:  # type: ignore[override]
        return RolloutShape(1, self.args.num_mini_batches, self.args.num_ppo_epochs)

    def advantages(self, rollout: Rollout) -> Advantages:
        args, mask, values, reference = self.args, rollout.loss_mask, rollout.values, rollout.reference_logprobs
        assert values is not None and reference is not None
        rewards = at_last_action(self._scores(rollout), mask) - self.kl_coef * (rollout.logprobs - reference)
        advantages = generalized_advantages(rewards, values, mask, args.gamma, args.lam)
        returns = advantages + values

        explained = explained_variance(values[mask], returns[mask]).item()
        metrics = {"kl_coef": self.kl_coef, "explained_variance": explained}
        if args.kl_target is not None and math.isfinite(kl := fmean(each.kl for each in rollout.episodes)):
            self.kl_coef = adapted_kl_coefficient(self.kl_coef, kl, args.kl_target, len(mask), args.kl_horizon)
        return Advantages(whitened(advantages, mask), returns, metrics=metrics)

    def loss(self, batch: RolloutBatch, policy: TokenOutputs, /) -> Loss:
        assert batch.values is not None and batch.returns is not None
        args, logprobs, values = self.args, policy.logprobs, self.values(batch, policy)
        policy_loss, is_clipped = clipped_policy_loss(logprobs - batch.old_logprobs, batch.advantages, args.cliprange)
        policy_loss = batch.corrected(policy_loss)
        value_loss, value_is_clipped = clipped_value_loss(values, batch.values, batch.returns, args.cliprange_value)
        metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "clip_fraction": is_clipped}
        metrics |= {"value_clip_fraction": value_is_clipped, **update_metrics(logprobs, batch.old_logprobs)}
        return Loss(policy_loss + args.vf_coef * value_loss - args.entropy_coef * policy.entropy, metrics)

    def readout(self) -> LogProbs:
        return LogProbs(self.args.temperature, entropy_gradient=self.args.entropy_coef > 0 or self.has_custom_loss)

    def method_state(self) -> dict[str, object]:
        return {"kl_coef": self.kl_coef, "reward_moments": asdict(self.reward_moments)}

    def load_method_state(self, state: Mapping[str, Any]) -> None:
        self.kl_coef = state["kl_coef"] if state and self.args.kl_target is not None else self.args.kl_coef
        self.reward_moments = RunningMoments(**state.get("reward_moments", {}))

    def configure_method(self) -> None:
        args = self.args
        check_ranges(args, positive=("num_ppo_epochs", "num_mini_batches", "kl_target", "kl_horizon"))
        check_ranges(args, positive=("cliprange", "cliprange_value", "cliprange_reward"), shares=("gamma", "lam"))
        check_ranges(args, not_negative=("kl_coef", "vf_coef", "entropy_coef", "missing_eos_penalty"))
        super().configure_method()

    def _scores(self, rollout: Rollout) -> Tensor:
        """[episodes] the rewards as they are trained on: penalised, then scaled, then clipped."""
        args = self.args
        scores = rollout.rewards - (args.missing_eos_penalty or 0.0) * (~rollout.stopped).double()
        if rollout.scored.any():
            self.reward_moments.add(scores[rollout.scored])
        scores = scores / self.reward_moments.divisor if args.scale_rewards else scores
        return scores if args.cliprange_reward is None else scores.clamp(-args.cliprange_reward, args.cliprange_reward)
