"""Resuming a stream where it stopped."""

import math
import sys
from typing import Any

from torch.utils.data import IterableDataset
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME

from ...checkpoints.folder import SavedFolder


class StreamsMixin(Trainer):
    """`Trainer` works out the pass from the step, which needs a pass's true length. The saved `epoch` says it."""

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """As in `Trainer`."""
        values = super().set_initial_training_values(args, dataloader)
        self._batches_in_epoch = values[5]
        return values

    def _init_training_state(
        self, max_steps: int, steps_in_epoch: int, epochs: int, resume_from_checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        start = super()._init_training_state(max_steps, steps_in_epoch, epochs, resume_from_checkpoint, trial)
        if resume_from_checkpoint is None or not isinstance(self.train_dataset, IterableDataset):
            return start
        if self.state.global_step >= max_steps:
            return epochs, 0
        position = self.state.epoch or 0.0
        epoch, length = int(position), self._batches_in_epoch
        if epochs == sys.maxsize:  # Without a length, a pass counts as long as the whole run that was saved.
            saved_steps = SavedFolder(resume_from_checkpoint).json(TRAINER_STATE_NAME)["max_steps"]
            epoch, length = max(math.ceil(position) - 1, 0), saved_steps * self.args.gradient_accumulation_steps
        return epoch, 0 if self.args.ignore_data_skip else round((position - epoch) * length)
