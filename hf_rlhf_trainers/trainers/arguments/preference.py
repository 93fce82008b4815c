"""The options of the trainers that learn from pairs and rankings."""

from dataclasses import dataclass

from ...losses.log_ratios import F_DIVERGENCES
from ...losses.preference import PAIRWISE_LOSSES
from .base import BaseArguments, option

DPO_LOSSES = (*PAIRWISE_LOSSES, "sft")


@dataclass
class RewardArguments(BaseArguments):
    """`BaseArguments` for `RewardTrainer`.

    The inherited `label_smoothing_factor` is the probability that a preference is the wrong way round.
    """

    margin: float = option(0.0, "How far ahead the better response should score. A row's `margin` is added.")
    center_rewards_coefficient: float | None = option(None, "Weight of a penalty that pulls the mean score to zero.")
    router_aux_loss_coef: float | None = option(None, "Weight of a mixture of experts' load-balancing loss.")
    normalize_reward: bool = option(False, "After training, measure the rewards' mean and deviation and apply them.")
    eval_group_by: str | None = option(None, "A column. Evaluation also reports the accuracy for each of its values.")
    attributes: list[str] | None = option(None, "The ratings to learn. By default the model's, or else the data's.")
    attribute_weights: dict | str | list[float] | None = option(
        None, "Their weights in the reward, as in helpfulness=1,verbosity=-0.2. By default the reward is their mean."
    )
    pairwise_loss_weight: float = option(1.0, "Weight of the pairwise loss beside the ratings'. 0 is regression alone.")
    weight_column: str | None = option(None, "The column with each row's weight in the loss.")


@dataclass
class DPOArguments(BaseArguments):
    """`BaseArguments` for `DPOTrainer`."""

    loss_type: list[str] | None = option(None, "One or several losses. By default sigmoid.", choices=DPO_LOSSES)
    loss_weights: list[float] | None = option(None, "One weight for each loss. By default all are 1.")
    beta: float = option(0.1, "What a log-ratio is multiplied by to give a reward.")
    label_smoothing: float = option(0.0, "The probability that a preference is the wrong way round.")
    simpo_gamma: float = option(0.5, "How far ahead the better response's reward should be, for simpo.")
    precompute_ref_log_probs: bool = option(False, "Run the reference once beforehand, and keep no model for it.")
    f_divergence_type: str = option("reverse_kl", "What keeps the model near the reference.", choices=F_DIVERGENCES)
    f_alpha_divergence_coef: float = option(0.5, "For alpha_divergence: 0 is forward_kl, and 1 is reverse_kl.")
    ld_alpha: float | None = option(None, "The weight of the tokens by which a response is the longer of its pair.")
    use_weighting: bool = option(False, "Weigh each comparison by how likely the model is to give its responses.")
    discopop_tau: float = option(0.05, "Over how wide a gap discopop blends its two losses.")
    sync_ref_model: bool = option(False, "Move the reference towards the policy now and then.")
    ref_model_sync_steps: int = option(512, "The steps between two such moves.")
    ref_model_mixup_alpha: float = option(0.6, "The share of the way that the reference moves.")
    eval_group_by: str | None = option(None, "A column. Evaluation also reports the accuracy for each of its values.")
