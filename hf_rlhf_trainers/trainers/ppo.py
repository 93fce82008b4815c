"""Proximal policy optimisation."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedConfig, TrainerCallback, TrainingArguments

from ..forward.actions import TokenOutputs, decoder_input
from ..introspection import is_encoder_decoder
from ..kernels.cross_entropy import IGNORE_INDEX
from ..losses.advantages import at_last_action, explained_variance, generalized_advantages, whitened
from ..losses.policy import clipped_policy_loss
from ..losses.value import clipped_value_loss
from ..rollouts.buffer import by_action
from ..rollouts.statistics import RunningMoments, adapted_kl_coefficient, drift
from .arguments import PPOArguments
from .base import BaseTrainer
from .base.critic import CriticMixin
from .base.episodes import episode_kl
from .base.online import OnlineMixin
from .base.predictions import Rows
from .validation import check_ranges, complete_arguments, refuse_options


class PPOTrainer(OnlineMixin, CriticMixin, BaseTrainer):
    """A `Trainer` that samples completions for prompts, and makes those with high rewards likelier.

    It takes the stock arguments in the stock order, but no `data_collator` or `compute_loss_func`. Beyond them:

    Args:
        model: A language model with or without a value head, a name or a config. `trainer.model` always has the head.
        args: `TrainingArguments` or `PPOArguments`.
        train_dataset: Rows with a `prompt`, as text or messages. Their other columns reach the reward functions.
        compute_metrics: Gets the completions' tokens as `predictions`, filled with -100, and rewards as `label_ids`.
        reward_funcs: One or several of a function `f(prompts, completions, **columns)`, a `RewardScorer` or a reward
            model's path.
        ref_model: The reference, or its name. By default the model's own, or else a frozen copy of the model.
        value_model: A `CriticModel`, a reward model or a name, to give the values in place of the model's head.
        peft_config: A `PeftConfig`, or a dict of one, to train an adapter instead of the whole policy.

    Attributes:
        kl_coef: The weight of the KL penalty in the next rollout.
        reward_moments: The mean and variance of the rewards so far.
    """

    _arguments_class = PPOArguments
    kl_coef: float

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
        value_model: Any = None,
        peft_config: Any = None,
    ) -> None:
        args = complete_arguments(args, PPOArguments)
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
            value_model=value_model,
            peft_config=peft_config,
        )
        self._set_online_state({})

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The loss of a batch of episodes. With `return_outputs`, also its terms, with an entry for each action."""
        args, fast = self.args, self._path(model).fast

        def losses() -> dict[str, Tensor]:
            actions = self._runner.actions(inputs, fast, args.temperature, entropy_gradient=args.entropy_coef > 0)
            old = {name: inputs[name][actions.mask] for name in ("log_probs", "values", "advantages", "returns")}
            policy, is_clipped = clipped_policy_loss(
                actions.log_probs, old["log_probs"], old["advantages"], args.cliprange
            )
            value, value_is_clipped = clipped_value_loss(
                self._values(inputs, actions), old["values"], old["returns"], args.cliprange_value
            )
            return {
                "total": (policy + args.vf_coef * value - args.entropy_coef * actions.entropy).sum(),
                "policy_loss": policy.detach(),
                "value_loss": value.detach(),
                "clip_fraction": is_clipped,
                "value_clip_fraction": value_is_clipped,
                **drift(actions.log_probs, old["log_probs"]),
            }

        terms = dict(model(within=losses))
        loss = self.normalize_loss(terms.pop("total"), self._count_items(inputs), num_items_in_batch)
        self._means.add(terms)
        return (loss, terms) if return_outputs else loss

    def _other_measures(self, batch: Mapping[str, Tensor], actions: TokenOutputs) -> dict[str, Tensor]:
        return {"values": self._values(batch, actions)}

    def _values(self, batch: Mapping[str, Tensor], actions: TokenOutputs) -> Tensor:
        """[n] the value of the state in which each action was chosen."""
        if self._critic is None:
            return self.model.head(actions.states).squeeze(-1).to(actions.mask.device)
        inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}
        if is_encoder_decoder(self.model):
            inputs["decoder_input_ids"] = decoder_input(self.model, batch["labels"])
            inputs["decoder_attention_mask"] = pad(batch["labels"] != IGNORE_INDEX, (1, 0), value=True)
        return self._critic(**inputs, num_actions=actions.mask.sum(1))[actions.mask]

    def _learning_signals(self, rows: Rows, mask: Tensor) -> tuple[dict[str, Tensor], dict[str, float]]:
        args = self.args
        log_probs, reference, values = (
            by_action(rows, name) for name in ("log_probs", "reference_log_probs", "values")
        )
        rewards = at_last_action(self._scores(rows), mask) - self.kl_coef * (log_probs - reference)
        advantages = generalized_advantages(rewards, values, mask, args.gamma, args.lam)
        returns = advantages + values

        metrics = {
            "kl_coef": self.kl_coef,
            "explained_variance": explained_variance(values[mask], returns[mask]).item(),
        }
        if args.kl_target is not None and math.isfinite(kl := fmean(map(episode_kl, rows))):
            self.kl_coef = adapted_kl_coefficient(self.kl_coef, kl, args.kl_target, len(rows), args.kl_horizon)
        signals = {"log_probs": log_probs, "values": values, "returns": returns}
        return signals | {"advantages": whitened(advantages, mask)}, metrics

    def _scores(self, rows: Rows) -> Tensor:
        """[episodes] the rewards as they are trained on: penalised, then scaled, then clipped."""
        args, penalty = self.args, self.args.missing_eos_penalty or 0.0
        scores = torch.tensor(
            [row["reward"] - penalty * (not row["episode"].has_stopped) for row in rows], dtype=torch.float64
        )
        self.reward_moments.add(scores)
        scores = scores / self.reward_moments.divisor if args.scale_rewards else scores
        return scores if args.cliprange_reward is None else scores.clamp(-args.cliprange_reward, args.cliprange_reward)

    @property
    def _rollout_use(self) -> tuple[int, int]:
        return self.args.num_mini_batches, self.args.num_ppo_epochs

    @property
    def _reads_sampled_states(self) -> bool:
        return self._critic is None

    def _online_state(self) -> dict[str, Any]:
        return super()._online_state() | {"kl_coef": self.kl_coef, "reward_moments": asdict(self.reward_moments)}

    def _set_online_state(self, state: dict[str, Any]) -> None:
        super()._set_online_state(state)
        self.kl_coef = state["kl_coef"] if state and self.args.kl_target is not None else self.args.kl_coef
        self.reward_moments = RunningMoments(**state.get("reward_moments", {}))

    def _count_items(self, batch: Mapping[str, Any]) -> Tensor:
        return (batch["labels"] != IGNORE_INDEX).sum()


def _check_options(args: Any, compute_loss_func: Any) -> None:
    refuse_options(args, "PPOTrainer", compute_loss_func)
    check_ranges(
        args, positive=("num_ppo_epochs", "num_mini_batches", "cliprange", "cliprange_value", "cliprange_reward")
    )
    check_ranges(args, positive=("kl_target", "kl_horizon"), shares=("gamma", "lam"))
    check_ranges(args, not_negative=("kl_coef", "vf_coef", "entropy_coef", "missing_eos_penalty"))
