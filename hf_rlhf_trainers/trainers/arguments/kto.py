"""The options of the trainer that learns from a thumbs-up or thumbs-down for each response."""

from dataclasses import dataclass

from .base import BaseArguments, option

KTO_LOSSES = ("kto", "apo_zero_unpaired")


@dataclass
class KTOArguments(BaseArguments):
    """`BaseArguments` for `KTOTrainer`."""

    loss_type: str = option("kto", "apo_zero_unpaired is kto without the estimate of the KL.", choices=KTO_LOSSES)
    beta: float = option(0.1, "What a log-ratio is multiplied by to give a reward.")
    desirable_weight: float = option(1.0, "The weight of a desirable response's loss.")
    undesirable_weight: float = option(1.0, "The weight of an undesirable response's loss.")
    precompute_ref_log_probs: bool = option(False, "Run the reference once beforehand, and keep no model for it.")
    sync_ref_model: bool = option(False, "Move the reference towards the model at intervals.")
    ref_model_mixup_alpha: float = option(0.6, "The share of the way that the reference then moves.")
    ref_model_sync_steps: int = option(512, "The steps between two such moves.")
