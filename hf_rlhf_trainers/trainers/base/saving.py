"""Standard checkpoints that come back whole."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, ProcessorMixin
from transformers.trainer import TRAINING_ARGS_NAME

from ...checkpoints.atomic import replacing
from ...checkpoints.folder import SavedFolder, is_name
from ...checkpoints.names import ARGUMENTS_NAME
from ...checkpoints.trainable import check_base
from ...introspection import is_peft_model, unwrap_head
from ...models.base import SavableWrapper
from ...models.heads.base import ModelWithHead
from ...models.loading import load_processor_files
from ...models.options import Loading
from ...models.peft.files import resized_tables, write_adapter
from ...models.pretrained import restore_normalization
from ...models.processor_files import write_processor
from ...models.saving import complete_adapter, describe, restore_model, write_model
from .loaders import LoadersMixin

_MODEL_CARD_NAME = "README.md"


class SavingMixin(LoadersMixin):
    """Saves heads and JSON settings beside the stock files, and restores the weights that stock loading skips."""

    def __init__(self, **arguments: Any) -> None:
        source = arguments["model"]
        super().__init__(**arguments)
        # Now, because the folder that has them may be a checkpoint that is deleted later.
        saved = Loading.parse(self._loading_options).folder(source) if is_name(source) else None
        is_live = isinstance(self.processing_class, ProcessorMixin)
        self._processor_files = {} if is_live else load_processor_files(self.model, self._tokenizer, saved)
        if self._saves_only_trainable:  # Now, and not at the first checkpoint.
            check_base(unwrap_head(self.model), self.args.output_dir)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if not self.args.should_save:
            return super()._save(output_dir, state_dict)
        folder = Path(output_dir or self.args.output_dir)
        if self._saves_only_trainable:
            check_base(unwrap_head(self.model), folder)
        with replacing(folder) as staging:
            if is_peft_model(self.model) and (folder / _MODEL_CARD_NAME).is_file():  # peft adds to the one it finds.
                shutil.copy(folder / _MODEL_CARD_NAME, staging)
            self._write(staging, state_dict)
            write_processor(self._processor_files, staging)
            arguments = json.dumps(self._saved_arguments(), indent=2, default=str)
            (staging / ARGUMENTS_NAME).write_text(arguments + "\n", encoding="utf-8")
        return None

    def _write(self, folder: Path, state_dict: dict[str, Any] | None) -> None:
        model, max_length = self.model, self._limits().max_length
        state = model.state_dict() if state_dict is None else state_dict
        if state and not isinstance(model, SavableWrapper) and not self._saves_only_trainable:
            super()._save(str(folder), None if state_dict is None else dict(state_dict))
            if is_peft_model(model):
                if resized_tables(model):
                    write_adapter(model, state, folder)
                complete_adapter(model, state, folder)
            describe(model, max_length).save(folder)
            return

        if not state:  # The weights are in the engine's own files alone.
            describe(model, max_length).save(folder)
        elif isinstance(model, SavableWrapper):
            model.max_length = max_length
            model.write_files(folder, state, self._saves_only_trainable)
        else:
            write_model(model, state, folder, describe(model, max_length), only_trainable=True)
        if (processor := self.processing_class or getattr(self.data_collator, "tokenizer", None)) is not None:
            processor.save_pretrained(folder)
        torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def _saved_arguments(self) -> dict[str, Any]:
        return self.args.to_dict()

    @property
    def _saves_only_trainable(self) -> bool:
        return bool(self._own_option("save_only_trainable")) and not is_peft_model(self.model)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not self._restore(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not self._restore(self.state.best_model_checkpoint):
            super()._load_best_model()

    def _restore(self, folder: str) -> bool:
        """Stock loading goes by name, and only warns about tensors that are stored under another or not at all."""
        if not Path(folder).is_dir():
            return False  # On a node without the folder, stock loading says so.
        model, saved = self.model, SavedFolder(folder)
        has_one_adapter = is_peft_model(model) and list(model.peft_config) == ["default"]
        if saved.metadata.head is not None and not isinstance(model, ModelWithHead):
            raise ValueError(f"{folder} holds a {saved.metadata.head.model}, whose head this model has no place for.")
        if isinstance(model, SavableWrapper):
            model.restore(saved)
        elif has_one_adapter or (isinstance(model, PreTrainedModel) and (saved.stored or saved.metadata.base_model)):
            restore_model(model, saved)
        else:
            return False
        restore_normalization(model, saved)
        return True
