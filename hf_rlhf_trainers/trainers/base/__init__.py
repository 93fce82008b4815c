"""What the trainers share, as mixins of one concern each. Only this folder touches private `Trainer` hooks."""

from .accumulation import AccumulationMixin
from .chat_template import ChatTemplateMixin
from .checkpointing import CheckpointingMixin
from .fast_path import FastPathMixin
from .predictions import PredictionsMixin
from .saving import SavingMixin


class BaseTrainer(
    PredictionsMixin, AccumulationMixin, FastPathMixin, CheckpointingMixin, SavingMixin, ChatTemplateMixin
):
    """The mixins that every trainer has. Their constructors take keywords only."""
