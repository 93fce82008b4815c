"""Group relative policy optimisation."""

from functools import partial

import torch
from accelerate.utils import gather_object
from torch import Tensor

from ..data.options import check_choice
from ..forward.readouts.language import TokenOutputs
from ..host import select
from ..losses.advantages import differ, group_advantages
from ..losses.policy import cispo_loss, clipped_policy_loss, kl_estimate, sapo_loss, sequence_log_ratio, update_metrics
from ..losses.terms import Loss
from ..rollouts.types import Advantages, Rollout, RolloutBatch, RolloutShape
from .arguments import ESTIMATORS, GRPO_LOSSES, RATIO_LEVELS, REWARD_SCALINGS, GRPOArguments
from .online import OnlineTrainer
from .validation import check_ranges

_PER_TOKEN = ("dapo", "cispo")
_CISPO_CAP = 5.0


class GRPOTrainer(OnlineTrainer):
    """Group relative policy optimisation: samples several completions for each prompt, and reinforces the better ones.

    It takes the arguments of `Trainer` in the same order. `reward_funcs`, `tools` and its other keyword arguments are
    described under `OnlineTrainer`.

    Args:
        model: A causal or encoder-decoder language model, with or without an adapter or a value head, or its name or
            config. `trainer.model` is a wrapper around it, which you can call, generate with and save in the same way.
        args: `TrainingArguments` or `GRPOArguments`. Batch sizes count completions, not prompts.
        ref_model: The reference model, or its name, which is used if `beta` is above 0. By default, the model as it is
            before training.
    """

    arguments_class = GRPOArguments
    strict_arguments = True
    loss_types: tuple[str, ...] = GRPO_LOSSES
    args: GRPOArguments

    @property
    def needs_reference(self) -> bool:  # type: ignore[override]
        return self.args.beta > 0

    @property
    def rollout_shape(self) -> RolloutShape:  # type: ignore[override]
        args = self.args
        mini_batches = max(args.num_mini_batches, _generation_size(args) // _step_size(args))
        return RolloutShape(args.num_generations, mini_batches, args.num_iterations)

    @property
    def skips_equal_groups(self) -> bool:  # type: ignore[override]
        is_stock = type(self).advantages is GRPOTrainer.advantages and not self.has_custom_loss
        return is_stock and not self.args.beta and self.args.top_entropy_quantile == 1

    def advantages(self, rollout: Rollout) -> Advantages:
        args, mask, size = self.args, rollout.loss_mask, _generation_size(self.args)
        rewards = rollout.rewards.where(rollout.scored, torch.nan).view(-1, args.num_generations)
        estimate = partial(group_advantages, leave_one_out=args.advantage_estimator == "rloo", scaling=_scaling(args))
        advantages = torch.cat(list(map(estimate, rewards.split(size // args.num_generations))))
        weights = (mask & rollout.stopped[:, None] if args.mask_truncated_completions else mask).float()
        if self._divides_by_generation:
            weights = torch.cat([each * len(each) / each.sum().clamp(min=1) for each in weights.split(size)])
        metrics = {"frac_reward_zero_std": 1 - differ(rewards).double().mean().item()}
        return Advantages(advantages.view(-1, 1) * mask, weights=weights, metrics=metrics)

    def loss(self, batch: RolloutBatch, policy: TokenOutputs, /) -> Loss:
        logprobs, counted = policy.logprobs, batch.counted
        old = logprobs.detach() if self.is_on_policy else batch.old_logprobs
        loss, is_clipped = self.policy_loss(batch, logprobs, old, self.args.epsilon, self.args.epsilon_high)
        loss = loss * self.high_entropy(batch, policy)
        metrics = {"policy_loss": loss, "clip_fraction": is_clipped, **update_metrics(logprobs, old)}
        if self.args.beta:
            metrics["kl_loss"] = self.kl_loss(batch, logprobs, old)
            loss = loss + self.args.beta * metrics["kl_loss"]
        return Loss(self._weights(batch) * loss, {name: select(values, counted) for name, values in metrics.items()})

    def policy_loss(
        self, batch: RolloutBatch, logprobs: Tensor, old_logprobs: Tensor, epsilon: float, epsilon_high: float | None
    ) -> tuple[Tensor, Tensor]:
        """Each token's loss for its advantage, and whether its ratio was clipped. All are like `loss_mask`."""
        args, log_ratio, advantages = self.args, logprobs - old_logprobs, batch.advantages
        if args.importance_sampling_level == "sequence":
            log_ratio = sequence_log_ratio(log_ratio, batch.loss_mask)
        if args.loss_type == "cispo":
            loss, is_clipped = cispo_loss(logprobs, log_ratio, advantages, epsilon_high or _CISPO_CAP)
        elif args.loss_type == "sapo":
            loss = sapo_loss(log_ratio, advantages, args.sapo_temperature_pos, args.sapo_temperature_neg)
            is_clipped = torch.zeros_like(batch.loss_mask)
        else:
            loss, is_clipped = clipped_policy_loss(log_ratio, advantages, epsilon, epsilon_high, args.delta)
        return batch.corrected(loss), is_clipped

    def kl_loss(self, batch: RolloutBatch, logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
        """Each token's estimate of the KL divergence from the reference, before `beta`."""
        assert batch.reference_logprobs is not None
        kl = kl_estimate(logprobs, batch.reference_logprobs)
        return kl * (logprobs - old_logprobs).exp() if self.args.use_bias_correction_kl else kl

    def high_entropy(self, batch: RolloutBatch, policy: TokenOutputs) -> Tensor:
        """The tokens within `top_entropy_quantile` of all processes' batches, which alone have a policy loss."""
        if self.args.top_entropy_quantile == 1:
            return batch.loss_mask
        entropies = torch.cat(gather_object([select(policy.entropy.detach(), batch.counted).cpu()]))
        return policy.entropy >= (entropies.quantile(1 - self.args.top_entropy_quantile) if len(entropies) else 0)

    def denominators(self, batch: RolloutBatch, /) -> dict[str, Tensor]:
        has_tokens = batch.target_counts > 0
        if self.args.loss_type == "bnpo":
            return {"batches": has_tokens & (has_tokens.cumsum(0) == 1)}
        is_per_token = self.args.loss_type in _PER_TOKEN and not self._divides_by_generation
        return {"tokens": batch.counted.sum(1)} if is_per_token else {"completions": has_tokens}

    def configure_method(self) -> None:
        args = self.args
        check_ranges(args, positive=("num_iterations", "num_mini_batches", "epsilon", "epsilon_high", "delta"))
        check_ranges(args, positive=("sapo_temperature_pos", "sapo_temperature_neg"), shares=["top_entropy_quantile"])
        check_ranges(args, positive=("generation_batch_size", "steps_per_generation"), not_negative=["beta"])
        check_choice("advantage_estimator", args.advantage_estimator, ESTIMATORS)
        check_choice("scale_rewards", _scaling(args), REWARD_SCALINGS)
        check_choice("loss_type", args.loss_type, self.loss_types)
        check_choice("importance_sampling_level", args.importance_sampling_level, RATIO_LEVELS)
        if (size := args.num_generations) < 2:
            raise ValueError(
                f"num_generations={size} is too few. It must be 2 or more, since a prompt's completions are compared "
                "with each other."
            )
        if args.delta is not None and args.loss_type in ("cispo", "sapo"):
            raise ValueError(
                f"delta has no effect with loss_type={args.loss_type}, which does not use the clipped loss. Leave it "
                "out."
            )
        if args.max_tokens_per_forward and (args.loss_type == "bnpo" or args.top_entropy_quantile < 1):
            raise ValueError(
                "max_tokens_per_forward cannot be used with loss_type='bnpo' or top_entropy_quantile, which depend "
                "on which completions share a batch. Lower the batch size instead."
            )
        super().configure_method()

    def check_rollout_size(self) -> None:
        args, size, step_size = self.args, _generation_size(self.args), _step_size(self.args)
        in_steps = args.num_mini_batches * step_size
        if _size_in_batches(args) not in (0, size) or (args.num_mini_batches > 1 and in_steps != size):
            raise ValueError("Set only one of generation_batch_size, steps_per_generation and num_mini_batches.")
        is_misaligned = size % step_size and (step_size % size or args.num_iterations > 1)
        if (args.generation_batch_size or args.steps_per_generation) and (size % args.num_generations or is_misaligned):
            raise ValueError(
                f"generation_batch_size or steps_per_generation gives {size} completions per rollout. That must be a "
                f"multiple of num_generations={args.num_generations}, and of the {step_size} completions in an "
                "optimizer step (batch size x accumulation x processes). With num_iterations=1, it may also be a "
                f"divisor of {step_size}."
            )
        super().check_rollout_size()

    @property
    def _divides_by_generation(self) -> bool:
        """Whether a mean over tokens is one over all that were sampled together, as in TRL, and not over a step's."""
        return self.args.num_mini_batches == 1 and _generation_size(self.args) != _step_size(self.args)

    def _weights(self, batch: RolloutBatch) -> Tensor:
        """What each token's loss is multiplied by, before the step's sum is divided by its denominator."""
        weights, kind = batch.loss_mask.float() if batch.weights is None else batch.weights, self.args.loss_type
        if kind in _PER_TOKEN:
            return weights
        weights = (weights > 0).float() if self._divides_by_generation else weights
        if kind == "bnpo":
            return weights / (weights > 0).sum().clamp(min=1)
        return weights / (
            self.args.max_completion_length if kind == "dr_grpo" else batch.loss_mask.sum(1, keepdim=True)
        )


def _step_size(args: GRPOArguments) -> int:
    return args.per_device_train_batch_size * args.world_size * args.gradient_accumulation_steps


def _size_in_batches(args: GRPOArguments) -> int:
    """The completions that `steps_per_generation` asks for, or 0."""
    return (args.steps_per_generation or 0) * args.per_device_train_batch_size * args.world_size


def _generation_size(args: GRPOArguments) -> int:
    """The completions that count as sampled together. A step that holds several such sets is still one rollout."""
    return args.generation_batch_size or _size_in_batches(args) or args.num_mini_batches * _step_size(args)


def _scaling(args: GRPOArguments) -> str:
    if args.scale_rewards is None:
        return "none" if args.advantage_estimator == "rloo" else "group"
    spellings: dict[object, str] = {True: "group", False: "none"}
    return spellings.get(args.scale_rewards, args.scale_rewards)
