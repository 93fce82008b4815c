"""The options of distillation."""

from dataclasses import dataclass

from ...data.options import TRAIN_ON
from .base import option
from .online import OnlineArguments


@dataclass
class DistillationArguments(OnlineArguments):
    """The options of `DistillationTrainer`. Both models' logits are divided by `temperature`."""

    lmbda: float | None = option(
        None,
        "The probability that a row is trained on a completion that the student samples, instead of on the row's own "
        "text. By default, the student samples only where a row has no answer.",
    )
    beta: float = option(
        1.0,
        "Which divergence from the teacher is minimised: 0 is the forward KL, 1 is the reverse KL, and a value in "
        "between is the generalised Jensen-Shannon divergence.",
    )
    train_on: str = option(
        "answers",
        "Which tokens of a row's own text the loss is computed on: the completion or every assistant turn (answers), "
        "only the last of those (last_answer), or every token (all).",
        choices=TRAIN_ON,
    )
    teacher_model_init_kwargs: dict | str | None = option(
        None,
        "Keyword arguments for loading the teacher when you pass its name, such as dtype. With a dict of teachers, "
        "give a dict with the same keys.",
    )
    vllm_importance_sampling_correction: bool = option(
        False,
        "Weight the loss by the ratio of the trainer's probabilities to vLLM's. It is off by default here, since the "
        "loss at a token is right whichever model sampled the tokens before it.",
    )
