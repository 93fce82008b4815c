"""Text training of a model that is published with vision or audio towers."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ...checkpoints.folder import SavedFolder
from ...checkpoints.names import FROZEN_TOWERS_NAME
from ...checkpoints.resuming import has_optimizer
from ...introspection import forward_parameters
from ...models.migration import match_checkpoint
from ...models.towers import TEXT_INPUTS, tower_names, tower_weights
from .unused import UnusedWeightsMixin


class TowersMixin(UnusedWeightsMixin):
    """Keeps the towers out of the optimizer, unless the batches may reach them or a resumed optimizer has them."""

    _resumed: SavedFolder | None = None
    _frozen_towers: tuple[str, ...] = ()

    def call_model_init(self, trial: Any = None) -> Any:
        """Call `model_init`, and fit its result to the checkpoint that is resumed."""
        return self._matching_checkpoint(super().call_model_init(trial))

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """Take a stock step."""
        for name in inputs.keys() & forward_parameters(self.model) - TEXT_INPUTS if self._frozen_towers else ():
            if isinstance(inputs[name], Tensor) and inputs[name].is_floating_point():
                self.warning_once(
                    f"A batch holds {name}, but {', '.join(self._frozen_towers)} will not train, because the first "
                    f"training row is text alone. To train that too, put a row with {name} first."
                )
        return super().training_step(model, inputs, num_items_in_batch)

    def _before_training(self, checkpoint: str | None) -> None:
        super()._before_training(checkpoint)
        self._resumed = None if checkpoint is None else SavedFolder(checkpoint)
        if self.model_init is None:
            self._matching_checkpoint(self.model)

    def _matching_checkpoint(self, model: Any) -> Any:
        if self._resumed is not None and tower_names(model):
            match_checkpoint(model, self._resumed, by_name=self._has_engine)
        return model

    def _idle_weights(self) -> list[nn.Parameter]:
        saved = self._resumed
        were_optimized = saved is not None and has_optimizer(saved.name) and not saved.file(FROZEN_TOWERS_NAME)
        models = [self.model, *getattr(self.model, "companions", {}).values()]
        models = models if self._trains_on_text_alone(self.model) and not were_optimized else []
        self._frozen_towers = tuple(dict.fromkeys(name for model in models for name in tower_names(model)))
        return [*super()._idle_weights(), *(weight for model in models for weight in tower_weights(model))]

    def _save_checkpoint_extras(self, folder: Path) -> None:
        super()._save_checkpoint_extras(folder)
        if self._frozen_towers and self.args.should_save:
            (folder / FROZEN_TOWERS_NAME).write_text(json.dumps(self._frozen_towers) + "\n", encoding="utf-8")
