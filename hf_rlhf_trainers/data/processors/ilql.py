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
        if not is_blank(row.get("reward")):
            return encoded._replace(row={**encoded.row, "reward": read_fp32(row["reward"], "reward")})
        if self.training:
            raise DataError("it has no `reward`. If another column holds it, set `columns`, as in reward=score")
        return encoded._replace(row={**encoded.row, "reward": float("nan")})

    def features(self) -> dict[str, FeatureType]:
        """An SFT example's columns, and the reward."""
        return {**super().features(), "reward": Value("float64")}
