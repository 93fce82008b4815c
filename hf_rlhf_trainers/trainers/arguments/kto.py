"""The options of the trainer that learns from a thumbs-up or thumbs-down for each response."""

from dataclasses import dataclass

from .base import BaseArguments, option

KTO_LOSSES = ("kto", "apo_zero_unpaired")


@dataclass
class KTOArguments(BaseArguments):
    """The options of `KTOTrainer`."""

    loss_type: str = option(
        "kto",
        "The loss. apo_zero_unpaired is the KTO loss without its estimate of the KL divergence.",
        choices=KTO_LOSSES,
    )
    beta: float = option(
        0.1,
        "The factor that turns a response's log-ratio into its implicit reward. A higher value keeps the model "
        "closer to the reference.",
    )
    desirable_weight: float = option(
        1.0, "The weight of the loss of desirable responses. Raise it if they are the rarer kind."
    )
    undesirable_weight: float = option(
        1.0, "The weight of the loss of undesirable responses. Raise it if they are the rarer kind."
    )
    precompute_ref_log_probs: bool = option(
        False,
        "Compute the reference log-probabilities once before training, so that no reference model stays in memory. "
        "This does not work with streaming, and you cannot evaluate on new data once the reference is freed.",
    )
    sync_ref_model: bool = option(
        False,
        "Move the reference model towards the trained model every ref_model_sync_steps steps. This does not work "
        "with an adapter or with precompute_ref_log_probs.",
    )
    ref_model_mixup_alpha: float = option(
        0.6,
        "With sync_ref_model, the fraction by which each update moves the reference towards the trained model. At 1, "
        "it becomes a copy.",
    )
    ref_model_sync_steps: int = option(
        512, "With sync_ref_model, the number of steps between updates of the reference."
    )
