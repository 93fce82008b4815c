"""What the trainers share, as mixins of one concern each. Only this folder touches private `Trainer` hooks."""

from ...wrapper import Model
from ..arguments import BaseArguments
from .chat_template import ChatTemplateMixin
from .divergence import DivergenceMixin
from .engines import EnginesMixin
from .predictions import PredictionsMixin
from .ring import RingMixin
from .streams import StreamsMixin
from .towers import TowersMixin


class BaseTrainer(
    PredictionsMixin, DivergenceMixin, StreamsMixin, RingMixin, TowersMixin, ChatTemplateMixin, EnginesMixin
):
    """The mixins that every trainer has. Their constructors take keywords only."""

    args: BaseArguments
    model: Model
