"""What the trainers share, as mixins of one concern each. Only this folder touches private `Trainer` hooks."""

from .chat_template import ChatTemplateMixin
from .engines import EnginesMixin
from .predictions import PredictionsMixin
from .ring import RingMixin
from .unused import UnusedWeightsMixin


class BaseTrainer(PredictionsMixin, RingMixin, UnusedWeightsMixin, ChatTemplateMixin, EnginesMixin):
    """The mixins that every trainer has. Their constructors take keywords only."""
