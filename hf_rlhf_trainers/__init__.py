"""Drop-in `transformers.Trainer` subclasses for RLHF that compute each token once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .checking.check import check_data
    from .checking.report import DataReport
    from .data.collators import PairwiseDataCollator, SFTDataCollator
    from .data.errors import DataError
    from .models.heads.ilql import AutoModelForCausalLMWithILQLHeads, AutoModelForSeq2SeqLMWithILQLHeads
    from .models.heads.policy import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead
    from .models.heads.reward_critic import CriticModel, RewardModel
    from .models.heads.value import ValueHead
    from .models.scorer import RewardScorer
    from .trainers.arguments import (
        DPOArguments,
        GRPOArguments,
        ILQLArguments,
        PPOArguments,
        RewardArguments,
        SFTArguments,
    )
    from .trainers.dpo import DPOTrainer
    from .trainers.grpo import GRPOTrainer
    from .trainers.ilql import ILQLTrainer
    from .trainers.ppo import PPOTrainer
    from .trainers.reward import RewardTrainer
    from .trainers.sft import SFTTrainer

__version__ = "0.1.0"
__all__ = [
    "AutoModelForCausalLMWithILQLHeads",
    "AutoModelForCausalLMWithValueHead",
    "AutoModelForSeq2SeqLMWithILQLHeads",
    "AutoModelForSeq2SeqLMWithValueHead",
    "CriticModel",
    "DPOArguments",
    "DPOTrainer",
    "DataError",
    "DataReport",
    "GRPOArguments",
    "GRPOTrainer",
    "ILQLArguments",
    "ILQLTrainer",
    "PPOArguments",
    "PPOTrainer",
    "PairwiseDataCollator",
    "RewardArguments",
    "RewardModel",
    "RewardScorer",
    "RewardTrainer",
    "SFTArguments",
    "SFTDataCollator",
    "SFTTrainer",
    "ValueHead",
    "check_data",
]

# Names load on first use, so that importing the package does not import torch.
_MODULES = {
    "AutoModelForCausalLMWithILQLHeads": ".models.heads.ilql",
    "AutoModelForCausalLMWithValueHead": ".models.heads.policy",
    "AutoModelForSeq2SeqLMWithILQLHeads": ".models.heads.ilql",
    "AutoModelForSeq2SeqLMWithValueHead": ".models.heads.policy",
    "CriticModel": ".models.heads.reward_critic",
    "DPOArguments": ".trainers.arguments",
    "DPOTrainer": ".trainers.dpo",
    "DataError": ".data.errors",
    "DataReport": ".checking.report",
    "GRPOArguments": ".trainers.arguments",
    "GRPOTrainer": ".trainers.grpo",
    "ILQLArguments": ".trainers.arguments",
    "ILQLTrainer": ".trainers.ilql",
    "PPOArguments": ".trainers.arguments",
    "PPOTrainer": ".trainers.ppo",
    "PairwiseDataCollator": ".data.collators",
    "RewardArguments": ".trainers.arguments",
    "RewardModel": ".models.heads.reward_critic",
    "RewardScorer": ".models.scorer",
    "RewardTrainer": ".trainers.reward",
    "SFTArguments": ".trainers.arguments",
    "SFTDataCollator": ".data.collators",
    "SFTTrainer": ".trainers.sft",
    "ValueHead": ".models.heads.value",
    "check_data": ".checking.check",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
