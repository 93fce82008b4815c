"""The options of distillation."""

from dataclasses import dataclass

from ...data.options import TRAIN_ON
from .base import option
from .online import OnlineArguments


@dataclass
class DistillationArguments(OnlineArguments):
    """`OnlineArguments` for `DistillationTrainer`. The `temperature` divides the teacher's logits too."""

    lmbda: float | None = option(None, "The share of rows that the student samples for. By default the bare prompts.")
    beta: float = option(1.0, "The divergence: 0 is forward KL, 1 is reverse KL, and between them generalised JS.")
    train_on: str = option("answers", "Which tokens of given text are learnt.", choices=TRAIN_ON)
    teacher_model_init_kwargs: dict | str | None = option(None, "Keywords for loading a teacher by its name.")
    vllm_importance_sampling_correction: bool = option(False, "Weigh the loss to correct a smaller gap.")
