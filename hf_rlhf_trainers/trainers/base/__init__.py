"""What the trainers share, as mixins of one concern each. Only this folder touches private `Trainer` hooks."""

from .chat_template import ChatTemplateMixin
from .companions import CompanionsMixin
from .engines import EnginesMixin
from .episodes import EpisodesMixin
from .online import OnlineMixin
from .predictions import PredictionsMixin
from .ring import RingMixin
from .unused import UnusedWeightsMixin


class BaseTrainer(PredictionsMixin, RingMixin, UnusedWeightsMixin, ChatTemplateMixin, EnginesMixin):
    """The mixins that every trainer has. Their constructors take keywords only."""


class OnlineTrainer(OnlineMixin, EpisodesMixin, CompanionsMixin, BaseTrainer):
    """Those of a trainer that samples what it trains on."""
