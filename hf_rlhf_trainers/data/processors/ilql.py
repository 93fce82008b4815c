"""Rows for offline reinforcement learning: an SFT example, and the reward that it got."""

from datasets.features.features import FeatureType, Value

from ..errors import DataError
from ..stats import Encoded
from ..values import Row, is_blank, read_fp32
from .sft import SFTProcessor


class ILQLProcessor(SFTProcessor):
    """Encodes rows as for fine-tuning, and keeps their `reward`. Every labelled token is an action."""

    def __call__(self, row: Row) -> Encoded:
        encoded = super().__call__(row)
        if (is_missing := is_blank(row.get("reward"))) and self.training:
            raise DataError("it has no `reward`. If another column holds it, set `columns`, as in reward=score")
        reward = float("nan") if is_missing else read_fp32(row["reward"], "reward")
        return encoded._replace(row={**encoded.row, "reward": reward})

    def features(self) -> dict[str, FeatureType]:
        """An SFT example's columns, and the reward."""
        return {**super().features(), "reward": Value("float64")}
