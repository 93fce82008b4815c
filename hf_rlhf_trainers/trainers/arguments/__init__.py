"""The trainers' arguments. Each class only adds fields, which their `help` describes. A trainer works without it."""

from .base import BaseArguments, keywords, loading_options, option, own_options, own_value, placing_options
from .distillation import DistillationArguments
from .kto import KTO_LOSSES, KTOArguments
from .online import (
    ESTIMATORS,
    GRPO_LOSSES,
    RATIO_LEVELS,
    REWARD_SCALINGS,
    VLLM_MODES,
    GRPOArguments,
    OnlineArguments,
    PPOArguments,
)
from .preference import DPO_LOSSES, DPOArguments, RewardArguments
from .sft import ILQLArguments, SFTArguments
