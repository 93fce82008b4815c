"""Which strategy a batch runs on, and why."""

from dataclasses import dataclass
from enum import StrEnum

SWITCHED_OFF = "fast_path=False"


class Strategy(StrEnum):
    """From the one that saves most to the one that assumes least. A model gets the first that is exact for it."""

    PACKED = "packed"
    SHARED_STATES = "shared_states"
    UNPACKED_MIXERS = "unpacked_mixers"
    SHARED_PROJECTIONS = "shared_projections"
    UNPADDED_PROJECTIONS = "unpadded_projections"
    PADDED = "padded"
    ROW_BY_ROW = "row_by_row"

    @property
    def caution(self) -> int:
        """Its place in that order."""
        return list(Strategy).index(self)


_GIVEN_UP = {
    Strategy.UNPACKED_MIXERS: "each token once, except in the layers that mix tokens, which run on padded rows",
    Strategy.SHARED_PROJECTIONS: "the linear layers once for each token, but attention on padded rows",
    Strategy.UNPADDED_PROJECTIONS: "the linear layers without padding, but a shared prefix again for each row",
}


@dataclass(frozen=True)
class ComputePath:
    """How a model's batches are computed.

    Attributes:
        strategy: A string, such as `packed`.
        reason: Why no better strategy is used. Empty if nothing is given up.
    """

    strategy: Strategy
    reason: str = ""

    @property
    def fast(self) -> bool:
        """Whether the model's projections compute each distinct token once."""
        return self.strategy.caution <= Strategy.SHARED_PROJECTIONS.caution

    @property
    def row_by_row(self) -> bool:
        """Whether rows run one at a time, because padding changes this model's results."""
        return self.strategy == Strategy.ROW_BY_ROW

    @property
    def notice(self) -> str:
        """The line that is logged if something is given up, or an empty string."""
        return self.notice_starting("Computing")

    def notice_starting(self, subject: str) -> str:
        """`notice` with other first words, such as "The teacher computes"."""
        what = _GIVEN_UP.get(self.strategy, "padded batches instead of each token once")
        is_news = self.reason and not self.reason.startswith(SWITCHED_OFF)
        return f"{subject} {what}, because {self.reason}." if is_news else ""
