"""Group relative policy optimisation."""

from torch import Tensor

from ..data.options import check_choice
from ..forward.readouts.language import TokenOutputs
from ..host import on_host, select
from ..losses.advantages import group_advantages
from ..losses.policy import clipped_policy_loss, kl_estimate, update_metrics
from ..losses.terms import Loss
from ..rollouts.types import Advantages, Rollout, RolloutBatch, RolloutShape
from .arguments import ESTIMATORS, GRPO_LOSSES, REWARD_SCALINGS, GRPOArguments
from .online import OnlineTrainer
from .validation import check_ranges


class GRPOTrainer(OnlineTrainer):
    """A `Trainer` that samples a group of completions for each prompt, and makes the better ones of each likelier.

    It takes the arguments of `OnlineTrainer`, which are the stock ones in the stock order and `reward_funcs`.

    Args:
        model: A causal or encoder-decoder language model, with or without an adapter or a value head; a name or a
            config. `trainer.model` wraps it, and runs, generates and saves as it does.
        args: `TrainingArguments` or `GRPOArguments`. Batch sizes count completions.
        ref_model: The reference, or its name, if `beta` is above 0. By default the model as it is now.
    """

    arguments_class = GRPOArguments
    strict_arguments = True
    args: GRPOArguments

    @property
    def needs_reference(self) -> bool:  # type: ignore[override]
        return self.args.beta > 0

    @property
    def rollout_shape(self) -> RolloutShape:  # type: ignore[override]
        return RolloutShape(self.args.num_generations, self.args.num_mini_batches, self.args.num_iterations)

    def advantages(self, rollout: Rollout) -> Advantages:
        args, mask = self.args, rollout.loss_mask
        rewards = rollout.rewards.view(-1, args.num_generations)
        advantages = group_advantages(rewards, args.advantage_estimator == "rloo", _scaling(args))
        weights = mask & rollout.stopped[:, None] if args.mask_truncated_completions else mask
        metrics = {"frac_reward_zero_std": (rewards == rewards[:, :1]).all(1).double().mean().item()}
        return Advantages(advantages.view(-1, 1) * mask, weights=weights, metrics=metrics)

    def loss(self, batch: RolloutBatch, policy: TokenOutputs, /) -> Loss:
        args, logprobs, weights = self.args, policy.logprobs, _weights(batch)
        old = logprobs.detach() if self.rollout_shape.is_on_policy else batch.old_logprobs
        loss, is_clipped = clipped_policy_loss(logprobs, old, batch.advantages, args.epsilon, args.epsilon_high)
        metrics = {"policy_loss": loss, "clip_fraction": is_clipped, **update_metrics(logprobs, old)}
        if args.beta:
            assert batch.reference_logprobs is not None
            kl = kl_estimate(logprobs, batch.reference_logprobs)
            metrics["kl_loss"] = kl * (logprobs - old).exp() if args.use_bias_correction_kl else kl
            loss = loss + args.beta * metrics["kl_loss"]
        if args.loss_type == "grpo":
            weights = weights / policy.loss_mask.sum(1, keepdim=True)
        elif args.loss_type == "dr_grpo":
            weights = weights / args.max_completion_length
        counts = on_host(batch.loss_mask if batch.weights is None else batch.weights) > 0
        return Loss(weights * loss, {name: select(values, counts) for name, values in metrics.items()})

    def denominators(self, batch: RolloutBatch, /) -> dict[str, Tensor]:
        is_per_token = self.args.loss_type == "dapo"
        return {"tokens": (_weights(batch) > 0).sum(1)} if is_per_token else {"completions": batch.has_target.any(1)}

    def configure_method(self) -> None:
        args = self.args
        check_ranges(args, positive=("num_iterations", "num_mini_batches", "epsilon", "epsilon_high"))
        check_ranges(args, not_negative=["beta"])
        check_choice("advantage_estimator", args.advantage_estimator, ESTIMATORS)
        check_choice("scale_rewards", _scaling(args), REWARD_SCALINGS)
        check_choice("loss_type", args.loss_type, GRPO_LOSSES)
        if (size := args.num_generations) < 2:
            raise ValueError(f"A group needs completions to compare, so num_generations={size} is too few.")
        super().configure_method()


def _weights(batch: RolloutBatch) -> Tensor:
    return batch.loss_mask.float() if batch.weights is None else batch.weights


def _scaling(args: GRPOArguments) -> str:
    if args.scale_rewards is None:
        return "none" if args.advantage_estimator == "rloo" else "group"
    spellings: dict[object, str] = {True: "group", False: "none"}
    return spellings.get(args.scale_rewards, args.scale_rewards)
