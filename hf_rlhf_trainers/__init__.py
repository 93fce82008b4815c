"""Drop-in `transformers.Trainer` subclasses for RLHF that compute each token once."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

_ARGUMENT_KINDS = ("Base", "Online", "SFT", "Reward", "DPO", "KTO", "GRPO", "PPO", "ILQL", "Distillation")
# Names load on first use, so that importing the package does not import torch.
_NAMES = {
    ".checking.check": ["check_data"],
    ".checking.report": ["DataReport"],
    ".data.batches": ["PreferenceBatch", "TokenBatch"],
    ".data.collators": ["PairwiseDataCollator", "SFTDataCollator"],
    ".data.errors": ["DataError"],
    ".evaluation.evaluate": ["evaluate_rewards"],
    ".evaluation.report": ["RewardReport"],
    ".forward.readouts.language": ["TokenOutputs"],
    ".losses.terms": ["Loss"],
    ".models.heads.ilql": ["AutoModelForCausalLMWithILQLHeads", "AutoModelForSeq2SeqLMWithILQLHeads"],
    ".models.heads.policy": ["AutoModelForCausalLMWithValueHead", "AutoModelForSeq2SeqLMWithValueHead"],
    ".models.heads.reward_critic": ["CriticModel", "RewardModel"],
    ".models.heads.value": ["ValueHead"],
    ".models.scorer": ["RewardScorer"],
    ".rollouts.accuracy": ["accuracy_reward"],
    ".rollouts.engines.base": ["RolloutEngine"],
    ".rollouts.types": ["Advantages", "Rollout", "RolloutBatch", "RolloutRequest", "RolloutShape", "Trajectory"],
    ".trainers.arguments": [f"{kind}Arguments" for kind in _ARGUMENT_KINDS],
    ".trainers.base": ["BaseTrainer"],
    ".trainers.distillation": ["DistillationTrainer"],
    ".trainers.dpo": ["DPOTrainer"],
    ".trainers.grpo": ["GRPOTrainer"],
    ".trainers.ilql": ["ILQLTrainer"],
    ".trainers.kto": ["KTOTrainer"],
    ".trainers.online": ["OnlineTrainer"],
    ".trainers.ppo": ["PPOTrainer"],
    ".trainers.preference": ["PreferenceOutputs", "PreferenceTrainer"],
    ".trainers.reward": ["RewardTrainer"],
    ".trainers.sft": ["SFTTrainer"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}

if TYPE_CHECKING:
    from .checking.check import check_data
    from .checking.report import DataReport
    from .data.batches import PreferenceBatch, TokenBatch
    from .data.collators import PairwiseDataCollator, SFTDataCollator
    from .data.errors import DataError
    from .evaluation.evaluate import evaluate_rewards
    from .evaluation.report import RewardReport
    from .forward.readouts.language import TokenOutputs
    from .losses.terms import Loss
    from .models.heads.ilql import AutoModelForCausalLMWithILQLHeads, AutoModelForSeq2SeqLMWithILQLHeads
    from .models.heads.policy import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead
    from .models.heads.reward_critic import CriticModel, RewardModel
    from .models.heads.value import ValueHead
    from .models.scorer import RewardScorer
    from .rollouts.accuracy import accuracy_reward
    from .rollouts.engines.base import RolloutEngine
    from .rollouts.types import Advantages, Rollout, RolloutBatch, RolloutRequest, RolloutShape, Trajectory
    from .trainers.arguments import (
        BaseArguments,
        DistillationArguments,
        DPOArguments,
        GRPOArguments,
        ILQLArguments,
        KTOArguments,
        OnlineArguments,
        PPOArguments,
        RewardArguments,
        SFTArguments,
    )
    from .trainers.base import BaseTrainer
    from .trainers.distillation import DistillationTrainer
    from .trainers.dpo import DPOTrainer
    from .trainers.grpo import GRPOTrainer
    from .trainers.ilql import ILQLTrainer
    from .trainers.kto import KTOTrainer
    from .trainers.online import OnlineTrainer
    from .trainers.ppo import PPOTrainer
    from .trainers.preference import PreferenceOutputs, PreferenceTrainer
    from .trainers.reward import RewardTrainer
    from .trainers.sft import SFTTrainer
else:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name], __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
