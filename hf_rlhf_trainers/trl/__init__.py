"""TRL's trainers, with its signatures, defaults and log names, on this package's parts. The configs are TRL's own."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

_METHODS = ("SFT", "Reward", "DPO", "KTO", "GRPO", "RLOO", "Distillation")
# Names load on first use, since the top-level trainers read TRL's configs through this folder too.
_MODULES = {f"{method}Trainer": f".{method.lower()}" for method in _METHODS}
_MODULES |= {f"{method}Config": "trl" for method in _METHODS}

if TYPE_CHECKING:
    from trl import DistillationConfig, DPOConfig, GRPOConfig, KTOConfig, RewardConfig, RLOOConfig, SFTConfig

    from .distillation import DistillationTrainer
    from .dpo import DPOTrainer
    from .grpo import GRPOTrainer
    from .kto import KTOTrainer
    from .reward import RewardTrainer
    from .rloo import RLOOTrainer
    from .sft import SFTTrainer
else:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        # A script's import line may also name TRL's helpers. Any other trainer would not be ours.
        is_helper = not name.endswith("Trainer") and find_spec("trl") and name in import_module("trl").__all__
        if name not in _MODULES and not is_helper:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if find_spec("trl") is None:
            raise ImportError(f"{__name__} takes its configs from TRL. Install it: pip install 'hf-rlhf-trainers[trl]'")
        return getattr(import_module(_MODULES.get(name, "trl"), __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
