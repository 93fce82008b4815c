"""NEFTune in place of the stock one."""

from typing import Any

from torch import Tensor, nn
from transformers import Trainer

from ...models.neftune import neftune


class NeftuneMixin(Trainer):
    """Adds the noise for the length of each training step, so none is left in evaluation or after a failure."""

    neftune_noise_alpha: float | None
    _noise_alpha: float | None = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train as the stock class does."""
        # `Trainer.train` installs its own noise if it sees this attribute set.
        alpha = self.neftune_noise_alpha
        self._noise_alpha, self.neftune_noise_alpha = alpha, None
        try:
            return super().train(*args, **kwargs)
        finally:
            self._noise_alpha, self.neftune_noise_alpha = None, alpha

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """Take a stock step, with noise if it was asked for."""
        if not self._noise_alpha:
            return super().training_step(model, inputs, num_items_in_batch)
        with neftune(self.model, self._noise_alpha):
            return super().training_step(model, inputs, num_items_in_batch)

    def _saved_arguments(self) -> dict[str, Any]:
        return {**super()._saved_arguments(), "neftune_noise_alpha": self._noise_alpha or self.neftune_noise_alpha}
