"""Group relative policy optimisation."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, TrainerCallback, TrainingArguments

from ..data.options import check_choice
from ..kernels.cross_entropy import IGNORE_INDEX
from ..losses.advantages import group_advantages
from ..losses.policy import clipped_policy_loss, kl_estimate
from ..rollouts.buffer import by_action
from ..rollouts.statistics import drift
from .arguments import GRPO_CHOICES, GRPOArguments
from .base import BaseTrainer
from .base.online import OnlineMixin
from .base.predictions import Rows
from .validation import check_ranges, complete_arguments, refuse_options


class GRPOTrainer(OnlineMixin, BaseTrainer):
    """A `Trainer` that samples a group of completions for each prompt, and makes the better ones of each likelier.

    It takes the stock arguments in the stock order, but no `data_collator` or `compute_loss_func`. Beyond them:

    Args:
        model: A causal or encoder-decoder language model, with or without an adapter or a value head; a name or a
            config. `trainer.model` wraps it, and runs, generates and saves as it does.
        args: `TrainingArguments` or `GRPOArguments`. Batch sizes count completions.
        train_dataset: Rows with a `prompt`, as text or messages. Their other columns reach the reward functions.
        compute_metrics: Gets the completions' tokens as `predictions`, filled with -100, and rewards as `label_ids`.
        reward_funcs: One or several of a function `f(prompts, completions, **columns)`, a `RewardScorer` or a reward
            model's path.
        ref_model: The reference, or its name, if `beta` is above 0. By default the model as it is now.
        peft_config: A `PeftConfig`, or a dict of one, to train an adapter instead of the whole model.
    """

    _arguments_class = GRPOArguments

    def __init__(
        self,
        model: nn.Module | PreTrainedConfig | str | os.PathLike[str] | None = None,
        args: TrainingArguments | None = None,
        data_collator: None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable[..., nn.Module] | None = None,
        compute_loss_func: None = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        reward_funcs: Any = None,
        ref_model: Any = None,
        peft_config: Any = None,
    ) -> None:
        args = complete_arguments(args, GRPOArguments, strict=True)
        _check_options(args, compute_loss_func)
        super().__init__(
            model=model,
            args=args,
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            model_init=model_init,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
            reward_funcs=reward_funcs,
            ref_model=ref_model,
            peft_config=peft_config,
        )

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The loss of a batch of episodes. With `return_outputs`, also its terms, with an entry for each action."""
        args, fast = self.args, self._path(model).fast

        def losses() -> dict[str, Tensor]:
            actions = self._runner.actions(inputs, fast, args.temperature)
            log_probs, weights = actions.log_probs, self._token_weights(inputs, actions.mask)
            old = log_probs.detach() if self._is_on_policy else inputs["log_probs"][actions.mask]
            advantages = inputs["advantages"][actions.mask]
            policy, is_clipped = clipped_policy_loss(log_probs, old, advantages, args.epsilon, args.epsilon_high)
            terms, loss = {"policy_loss": policy, "clip_fraction": is_clipped, **drift(log_probs, old)}, policy
            if args.beta:
                kl = kl_estimate(log_probs, inputs["reference_log_probs"][actions.mask])
                terms["kl_loss"] = kl * (log_probs - old).exp() if args.use_bias_correction_kl else kl
                loss = policy + args.beta * terms["kl_loss"]
            counted = {name: values.detach()[weights > 0] for name, values in terms.items()}
            return {"total": (weights * loss).sum(), **counted}

        terms = dict(model(within=losses))
        loss = self.normalize_loss(terms.pop("total"), self._count_items(inputs), num_items_in_batch)
        self._means.add(terms)
        return (loss, terms) if return_outputs else loss

    def _learning_signals(self, rows: Rows, mask: Tensor) -> tuple[dict[str, Tensor], dict[str, float]]:
        args = self.args
        rewards = torch.tensor([row["reward"] for row in rows], dtype=torch.float64).view(-1, args.num_generations)
        advantages = group_advantages(rewards, args.advantage_estimator == "rloo", _scaling(args))
        is_masked = torch.tensor([[args.mask_truncated_completions and not row["episode"].has_stopped] for row in rows])
        signals = {"advantages": advantages.view(-1, 1) * mask, "weights": (mask & ~is_masked).float()}
        signals |= {name: by_action(rows, name) for name in ("log_probs", "reference_log_probs") if name in rows[0]}
        return signals, {"frac_reward_zero_std": (rewards == rewards[:, :1]).all(1).double().mean().item()}

    def _token_weights(self, batch: Mapping[str, Tensor], mask: Tensor) -> Tensor:
        """[actions] each one's part in the loss, before that is divided by `_count_items`."""
        divisors = {"dapo": 1, "grpo": mask.sum(1, keepdim=True), "dr_grpo": self.args.max_completion_length}
        return (batch["weights"] / divisors[self.args.loss_type])[mask]

    def _count_items(self, batch: Mapping[str, Any]) -> Tensor:
        is_per_token = self.args.loss_type == "dapo"
        return (batch["weights"] > 0).sum() if is_per_token else (batch["labels"] != IGNORE_INDEX).any(1).sum()

    @property
    def _rollout_use(self) -> tuple[int, int]:
        return self.args.num_mini_batches, self.args.num_iterations

    @property
    def _group_size(self) -> int:
        return self.args.num_generations

    @property
    def _needs_reference(self) -> bool:
        return self.args.beta > 0

    @property
    def _reads_sampled_numbers(self) -> bool:
        return self._needs_reference or not self._is_on_policy

    @property
    def _is_on_policy(self) -> bool:
        """Whether every update is of the very policy that sampled, so that its ratios are 1."""
        return self._rollout_use == (1, 1)


def _scaling(args: Any) -> str:
    if args.scale_rewards is None:
        return "none" if args.advantage_estimator == "rloo" else "group"
    return {True: "group", False: "none"}.get(args.scale_rewards, args.scale_rewards)


def _check_options(args: Any, compute_loss_func: Any) -> None:
    refuse_options(args, "GRPOTrainer", compute_loss_func)
    check_ranges(
        args, positive=("num_iterations", "num_mini_batches", "epsilon", "epsilon_high"), not_negative=["beta"]
    )
    for name, choices in GRPO_CHOICES.items():
        check_choice(name, _scaling(args) if name == "scale_rewards" else getattr(args, name), choices)
    if args.num_generations < 2:
        raise ValueError(f"A group needs completions to compare, so num_generations={args.num_generations} is too few.")
    if args.auto_find_batch_size:
        raise ValueError("GRPOTrainer takes no auto_find_batch_size, which would leave a rollout with parts of groups.")
    episodes = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    episodes *= args.num_mini_batches
    if episodes % args.num_generations:
        raise ValueError(
            f"A rollout has {episodes} completions (batch size x accumulation x processes x num_mini_batches), which "
            f"must be a multiple of num_generations={args.num_generations}."
        )
