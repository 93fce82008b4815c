"""Drop-in `transformers.Trainer` subclasses for RLHF that compute each token once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .checking.check import check_data
    from .checking.report import DataReport
    from .data.collators import PairwiseDataCollator, SFTDataCollator
    from .data.errors import DataError
    from .models.headed.heads import ValueHead
    from .models.headed.ilql import AutoModelForCausalLMWithILQLHeads, AutoModelForSeq2SeqLMWithILQLHeads
    from .models.headed.policy import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead
    from .models.headed.scoring import CriticModel, RewardModel
    from .models.reward_scorer import RewardScorer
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
    "AutoModelForCausalLMWithILQLHeads": ".models.headed.ilql",
    "AutoModelForCausalLMWithValueHead": ".models.headed.policy",
    "AutoModelForSeq2SeqLMWithILQLHeads": ".models.headed.ilql",
    "AutoModelForSeq2SeqLMWithValueHead": ".models.headed.policy",
    "CriticModel": ".models.headed.scoring",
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
    "RewardModel": ".models.headed.scoring",
    "RewardScorer": ".models.reward_scorer",
    "RewardTrainer": ".trainers.reward",
    "SFTArguments": ".trainers.arguments",
    "SFTDataCollator": ".data.collators",
    "SFTTrainer": ".trainers.sft",
    "ValueHead": ".models.headed.heads",
    "check_data": ".checking.check",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
