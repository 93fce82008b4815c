"""Standard checkpoints that come back whole."""

import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ...checkpoints.metadata import Metadata
from ...checkpoints.weights import loads_by_name, restore_converted, stored_tensors
from ...models.anatomy import is_peft_model, text_config, without_peft
from .datasets import DatasetMixin
from .notices import NoticesMixin

ARGUMENTS_NAME = "training_args.json"


class SavingMixin(NoticesMixin, DatasetMixin):
    """Adds JSON settings to the stock checkpoint, and restores the weights that stock loading skips."""

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        super()._save(output_dir, state_dict)
        if not self.args.should_save:
            return
        folder, model = Path(output_dir or self.args.output_dir), without_peft(self.model)
        arguments = json.dumps(self._saved_arguments(), indent=2, default=str)
        (folder / ARGUMENTS_NAME).write_text(arguments + "\n", encoding="utf-8")
        # An adapter's own weights may be wider than the frozen base, which is what a reload has to match.
        weights = sorted(model.parameters(), key=lambda weight: weight.requires_grad or not weight.is_floating_point())
        dtype = str(weights[0].dtype).removeprefix("torch.")
        Metadata(self._limits().max_length, dtype, getattr(text_config(model), "pad_token_id", None)).save(folder)
        if is_peft_model(self.model) and not model.name_or_path:
            self._say_once("A checkpoint holds only the adapter, and its base was never saved. Save the base too.")

    def _saved_arguments(self) -> dict[str, Any]:
        return self.args.to_dict()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not self._restore_converted(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not self._restore_converted(self.state.best_model_checkpoint):
            super()._load_best_model()

    def _restore_converted(self, folder: str) -> bool:
        """Stock loading goes by name, and only warns about tensors that are stored under another or not at all."""
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or not isinstance(self.model, PreTrainedModel):
            return False
        stored = stored_tensors(folder)
        if stored is None or loads_by_name(self.model, stored):
            return False
        restore_converted(self.model, folder, stored)
        return True
