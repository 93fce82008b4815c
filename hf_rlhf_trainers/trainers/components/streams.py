"""Resuming a stream where it stopped."""

import math
import sys

from transformers import TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from ...checkpoints.folder import SavedFolder


def stream_position(
    checkpoint: str, state: TrainerState, args: TrainingArguments, epochs: int, batches_in_epoch: int
) -> tuple[int, int]:
    """The pass to go on in, and the batches to skip in it.

    `Trainer` works those out from the step, which needs a pass's true length. The saved `epoch` says it.
    """
    if state.global_step >= state.max_steps:
        return epochs, 0
    position = state.epoch or 0.0
    epoch, length = int(position), batches_in_epoch
    if epochs == sys.maxsize:  # Without a length, a pass counts as long as the whole run that was saved.
        saved_steps = SavedFolder(checkpoint).json(TRAINER_STATE_NAME)["max_steps"]
        epoch, length = max(math.ceil(position) - 1, 0), saved_steps * args.gradient_accumulation_steps
    return epoch, 0 if args.ignore_data_skip else round((position - epoch) * length)
