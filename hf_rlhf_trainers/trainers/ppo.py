"""Proximal policy optimisation."""

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, TrainerCallback, TrainingArguments

from ..data.prompts import Prompt
from ..losses.advantages import at_last_action, explained_variance, generalized_advantages, whitened
from ..losses.clipped import clipped_policy_loss, clipped_value_loss
from ..losses.cross_entropy import IGNORE
from ..metrics.means import Means
from ..models.action_runner import Actions, decoder_input
from ..models.adapters import language_task
from ..models.anatomy import is_encoder_decoder
from ..models.loading import VALUE_HEAD_CLASSES, with_heads
from ..rollouts.buffer import Buffer, episode_batch
from ..rollouts.statistics import RunningMoments, adapted_kl_coefficient
from .arguments import PPOArguments, check_ranges, complete_arguments, refuse_options
from .base import OnlineTrainer
from .base.predictions import Rows


class PPOTrainer(OnlineTrainer):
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
        self.model_accepts_loss_kwargs = False
        self._set_online_state(None)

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
            log_ratio = actions.log_probs.detach() - old["log_probs"]
            return {
                "total": (policy + args.vf_coef * value - args.entropy_coef * actions.entropy).sum(),
                "policy_loss": policy.detach(),
                "value_loss": value.detach(),
                "clip_fraction": is_clipped,
                "value_clip_fraction": value_is_clipped,
                "ratio": log_ratio.exp(),
                "update_kl": log_ratio.expm1() - log_ratio,
            }

        terms = dict(model(within=losses))
        loss = self._share_of_step(terms.pop("total"), self._count_items(inputs), num_items_in_batch)
        self._means.add(terms)
        return (loss, terms) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log as `Trainer` does, adding means over the steps since the last training log, and over their rollouts."""
        if "loss" in logs:
            logs.update(self._means.read(self.accelerator.gather, self.args.device))
        super().log(logs, start_time)

    def _measure(self, model: nn.Module, batch: dict[str, Tensor], sampled: Actions) -> dict[str, Tensor]:
        fast = self._path(model).fast

        def measures() -> dict[str, Tensor]:
            actions, reference = self._with_reference(batch, fast, self.args.temperature, sampled)
            found = {"log_probs": actions.log_probs, "reference_log_probs": reference, "entropy": actions.entropy}
            return {
                name: actions.by_row(each) for name, each in (found | {"values": self._values(batch, actions)}).items()
            }

        return model(within=measures)

    def _values(self, batch: Mapping[str, Tensor], actions: Actions) -> Tensor:
        """[n] the value of the state in which each action was chosen."""
        if self._critic is None:
            return self.model.head(actions.states).squeeze(-1).to(actions.mask.device)
        inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}
        if is_encoder_decoder(self.model):
            inputs["decoder_input_ids"] = decoder_input(self.model, batch["labels"])
            inputs["decoder_attention_mask"] = pad(batch["labels"] != IGNORE, (1, 0), value=True)
        return self._critic(**inputs, num_actions=actions.mask.sum(1))[actions.mask]

    def _roll_out(self, prompts: list[Prompt]) -> Buffer:
        args, rows = self.args, self._rollout_rows(prompts)

        def column(name: str) -> Tensor:
            return pad_sequence([torch.tensor(row[name]) for row in rows], batch_first=True)

        log_probs, values = column("log_probs"), column("values")
        mask = torch.arange(values.shape[1]) < torch.tensor([[len(row["values"])] for row in rows])
        rewards = at_last_action(self._scores(rows), mask) - self.kl_coef * (log_probs - column("reference_log_probs"))
        advantages = generalized_advantages(rewards, values, mask, args.gamma, args.lam)
        returns = advantages + values

        metrics = self._episode_metrics(rows) | {"kl_coef": self.kl_coef}
        metrics["explained_variance"] = explained_variance(values[mask], returns[mask]).item()
        self._rollout_metrics = metrics
        if args.kl_target is not None:
            self.kl_coef = adapted_kl_coefficient(
                self.kl_coef, metrics["kl"], args.kl_target, len(rows), args.kl_horizon
            )
        numbers = {
            "log_probs": log_probs,
            "values": values,
            "advantages": whitened(advantages, mask),
            "returns": returns,
        }
        return Buffer(episode_batch([row["episode"] for row in rows], is_encoder_decoder(self.model)) | numbers)

    def _scores(self, rows: Rows) -> Tensor:
        """[episodes] the rewards as they are trained on: penalised, then scaled, then clipped."""
        args, penalty = self.args, self.args.missing_eos_penalty or 0.0
        scores = torch.tensor(
            [row["reward"] - penalty * (not row["episode"].has_stopped) for row in rows], dtype=torch.float64
        )
        self.reward_moments.add(scores)
        scores = scores / self.reward_moments.divisor if args.scale_rewards else scores
        return scores if args.cliprange_reward is None else scores.clamp(-args.cliprange_reward, args.cliprange_reward)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        """The batches of one optimizer step, whose rollout's metrics count in the next log."""
        samples = super().get_batch_samples(*args, **kwargs)
        self._means.add({name: torch.tensor(value) for name, value in self._rollout_metrics.items()})
        return samples

    @property
    def _rollout_use(self) -> tuple[int, int]:
        return self.args.num_mini_batches, self.args.num_ppo_epochs

    def _online_state(self) -> dict[str, Any]:
        return {
            "kl_coef": self.kl_coef,
            "reward_moments": asdict(self.reward_moments),
            "metrics": self._rollout_metrics,
        }

    def _set_online_state(self, state: dict[str, Any] | None) -> None:
        state = state or {}
        is_adaptive = self.args.kl_target is not None
        self.kl_coef = state["kl_coef"] if state and is_adaptive else self.args.kl_coef
        self.reward_moments = RunningMoments(**state.get("reward_moments", {}))
        self._rollout_metrics, self._means = state.get("metrics", {}), Means()

    def _count_items(self, batch: Mapping[str, Any]) -> Tensor:
        return (batch["labels"] != IGNORE).sum()

    def _unused_weights(self) -> list[Any]:
        return [] if self._critic is None else [*self.model.head.parameters(), *self._critic.weights_beside_head()]

    def _load_model(self, name: str, dtype: torch.dtype) -> Any:
        return with_heads(VALUE_HEAD_CLASSES, name, dtype=dtype)

    def _build_model(self, config: Any, dtype: torch.dtype) -> Any:
        return with_heads(VALUE_HEAD_CLASSES, config, dtype=dtype)

    def _with_own_heads(self, model: Any) -> Any:
        return with_heads(VALUE_HEAD_CLASSES, model)

    def _finish_setup(self, model: Any) -> None:
        # A random head's values can be ten times a reward, and advantages would be mostly their noise.
        model.companions._modules.get("critic", model).silence_new_head()

    def _peft_task(self, model: Any) -> str:
        return language_task(model)


def _check_options(args: Any, compute_loss_func: Any) -> None:
    refuse_options(args, "PPOTrainer", compute_loss_func)
    check_ranges(
        args, positive=("num_ppo_epochs", "num_mini_batches", "cliprange", "cliprange_value", "cliprange_reward")
    )
    check_ranges(args, positive=("kl_target", "kl_horizon"), shares=("gamma", "lam"))
    check_ranges(args, not_negative=("kl_coef", "vf_coef", "entropy_coef", "missing_eos_penalty"))
