"""What TRL's GRPO and RLOO share: groups of rewarded completions, and a clipped ratio."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor

from ..forward.hooks import overriding
from ..host import via_host
from ..introspection import Model
from ..losses.advantages import deviation
from ..rollouts.types import Episode, Rollout, RolloutBatch
from ..trainers.base import Inputs
from ..trainers.components.model_setup import ModelSource
from .online import SAMPLING_OPTIONS, TrlOnlineTrainer, extended
from .options import Setting

_REWARDS = "rollout_manager.rewards"
GROUP_OPTIONS = extended(
    SAMPLING_OPTIONS,
    honoured={
        *("num_generations", "num_generations_eval", "generation_batch_size", "steps_per_generation"),
        *("num_iterations", "beta", "epsilon", "epsilon_high", "reward_weights", "mask_truncated_completions"),
        *("sync_ref_model", "ref_model_mixup_alpha", "ref_model_sync_steps"),
    },
)


class TrlGroupTrainer(TrlOnlineTrainer):
    """A step's loss is the mean over its completions, of which every batch has equally many.

    Attributes:
        epsilon_low: How far a ratio may fall and still have a gradient. `epsilon_high` is the same upwards.
        reward_funcs: The functions and the loaded reward models.
        reward_func_names: Their names in the logs.
        reward_weights: [sources] their weights. Like the other attributes, they may be changed during training.
        reward_processing_classes: The reward models' tokenizers, with None for each function.
    """

    beta, mask_truncated_completions, num_iterations = Setting(), Setting(), Setting()
    num_generations = Setting()
    reward_funcs, reward_func_names = Setting("sources", _REWARDS), Setting("names", _REWARDS)
    reward_processing_classes, reward_weights = Setting("tokenizers", _REWARDS), Setting("weights", _REWARDS)

    @property
    def needs_reference(self) -> bool:  # type: ignore[override]
        return self.args.beta != 0

    def configure_method(self) -> None:
        args = self.args
        if args.sync_ref_model and not args.beta:
            raise ValueError(
                "sync_ref_model needs a reference model, and with beta=0.0 there is no reference. Set beta above 0."
            )
        self.epsilon_low = args.epsilon
        self.epsilon_high = args.epsilon if args.epsilon_high is None else args.epsilon_high
        super().configure_method()

    def prepare_model(self, source: ModelSource) -> Model:
        if self.args.sync_ref_model and (self.peft_config is not None or isinstance(source, PeftModel)):
            raise NotImplementedError(
                "sync_ref_model does not work with a PEFT model, which has no separate reference model to update."
            )
        return super().prepare_model(source)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Inputs], Tensor | int | None]:
        if self.beta and self.reference is None:
            raise ValueError("The trainer was created with beta=0, so it has no reference. Start with a beta above 0.")
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        return list(map(self._by_completion, batches)), count

    def evaluation_inputs(self, episodes: list[Episode]) -> tuple[Inputs, dict[str, float]]:
        with overriding(self, num_generations=self.num_generations_eval):
            inputs, metrics = super().evaluation_inputs(episodes)
        return self._by_completion(inputs), metrics

    def read_batch(self, inputs: Mapping[str, Any]) -> RolloutBatch:
        batch = super().read_batch(inputs)
        advantages = via_host(lambda each, mask: each.reshape(len(mask), -1) * mask, batch.advantages, batch.loss_mask)
        return replace(batch, advantages=advantages)

    def denominators(self, batch: RolloutBatch, /) -> dict[str, Tensor]:
        return {"completions": batch.target_counts > 0}

    def grouped_rewards(self, rollout: Rollout) -> Tensor:
        """[groups, completions], with NaN where no source gave a reward."""
        return rollout.rewards.where(rollout.scored, torch.nan).view(-1, self.num_generations)

    def counted_tokens(self, rollout: Rollout) -> Tensor:
        """The rollout's `loss_mask`, under `mask_truncated_completions` without those."""
        return rollout.loss_mask & rollout.stopped[:, None] if self.mask_truncated_completions else rollout.loss_mask

    def record_clipping(self, is_clipped: Tensor, advantages: Tensor, mask: Tensor | None = None) -> None:
        """Log the shares of clipped ratios. The tensors are [completions, ratios], and a row has one or a token's."""
        mask = torch.ones_like(is_clipped) if mask is None else mask
        low, high = is_clipped & mask & (advantages < 0), is_clipped & mask & (advantages > 0)
        sides = {"low": low, "high": high, "region": low | high}
        self.record({f"clip_ratio/{name}_mean": self.batch_mean(each, mask) for name, each in sides.items()})
        shares = self.accelerator.gather(torch.stack([low.sum(1), high.sum(1)], 1) / mask.sum(1, keepdim=True))
        lowest = shares[:, 0].nan_to_num(torch.inf).min().nan_to_num(posinf=0)  # A masked completion has no share.
        self.record({"clip_ratio/low_min": lowest, "clip_ratio/high_max": shares[:, 1].nan_to_num(0).max()})

    def _by_completion(self, inputs: Inputs) -> Inputs:
        """Give `compute_loss` one advantage for each completion as TRL does, unless a subclass has written them."""
        if not type(self).advantages.__module__.startswith(f"{__package__}."):
            return inputs
        return inputs | {"advantages": via_host(lambda each: each[:, 0], inputs["advantages"])}


def share_without_spread(rewards: Tensor) -> float:
    """`frac_reward_zero_std` of `rewards` [groups, completions]. A group of one has no spread."""
    return (deviation(rewards.double()) <= 1e-8).double().mean().item() if rewards.shape[1] > 1 else 1.0
