"""Drop-in `transformers.Trainer` subclasses for RLHF that compute each token once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .checking.check import check_data
    from .checking.report import DataReport
    from .data.collators import PairwiseDataCollator, SFTDataCollator
    from .data.errors import DataError
    from .models.reward_scorer import RewardScorer
    from .trainers.arguments import RewardArguments, SFTArguments
    from .trainers.reward import RewardTrainer
    from .trainers.sft import SFTTrainer

__version__ = "0.1.0"
__all__ = [
    "DataError",
    "DataReport",
    "PairwiseDataCollator",
    "RewardArguments",
    "RewardScorer",
    "RewardTrainer",
    "SFTArguments",
    "SFTDataCollator",
    "SFTTrainer",
    "check_data",
]

# Names load on first use, so that importing the package does not import torch.
_MODULES = {
    "DataError": ".data.errors",
    "DataReport": ".checking.report",
    "PairwiseDataCollator": ".data.collators",
    "RewardArguments": ".trainers.arguments",
    "RewardScorer": ".models.reward_scorer",
    "RewardTrainer": ".trainers.reward",
    "SFTArguments": ".trainers.arguments",
    "SFTDataCollator": ".data.collators",
    "SFTTrainer": ".trainers.sft",
    "check_data": ".checking.check",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
