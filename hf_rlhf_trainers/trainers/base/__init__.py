"""What the trainers share, as mixins of one concern each. Only this folder touches private `Trainer` hooks."""

from .accumulation import AccumulationMixin
from .datasets import DatasetMixin
from .fast_path import FastPathMixin
from .model_setup import ModelSetupMixin
from .predictions import PredictionsMixin
from .saving import SavingMixin


class BaseTrainer(PredictionsMixin, AccumulationMixin, FastPathMixin, SavingMixin, DatasetMixin, ModelSetupMixin):
    """The mixins that every trainer has. Their constructors take keywords only."""
