"""The options of the trainers that learn from pairs and rankings."""

from dataclasses import dataclass

from ...losses.log_ratios import F_DIVERGENCES
from ...losses.preference import PAIRWISE_LOSSES
from .base import BaseArguments, option

DPO_LOSSES = (*PAIRWISE_LOSSES, "sft")


@dataclass
class RewardArguments(BaseArguments):
    """The options of `RewardTrainer`.

    Here, the inherited `label_smoothing_factor` is the probability that a preference label is wrong.
    """

    margin: float = option(
        0.0,
        "How much higher the chosen response should score than the rejected one. It is added to a row's own `margin` "
        "column, if there is one.",
    )
    center_rewards_coefficient: float | None = option(
        None, "The weight of a penalty that keeps the scores centred on zero. By default there is no penalty."
    )
    router_aux_loss_coef: float | None = option(
        None,
        "The weight of the router's load-balancing loss in a mixture of experts. By default, the value in the "
        "model's config if that sets output_router_logits, and otherwise 0.",
    )
    normalize_reward: bool = option(
        False,
        "At the end of training, measure the mean and standard deviation of the rewards and save them with the "
        "model, so that scoring gives normalised rewards.",
    )
    eval_group_by: str | None = option(
        None, "The name of a column. Evaluation then also reports the accuracy for each value in that column."
    )
    attributes: list[str] | None = option(
        None,
        "The names of the ratings to learn, such as helpfulness. By default, those that the model already has, or "
        "else those in the data.",
    )
    attribute_weights: dict | str | list[float] | None = option(
        None,
        "How the predicted ratings are combined into one reward: a dict, a list with one weight for each attribute, "
        "or text such as helpfulness=1,verbosity=-0.2. By default, the reward is their mean.",
    )
    pairwise_loss_weight: float = option(
        1.0,
        "When learning ratings, the weight of the pairwise loss that is added to the regression loss. At 0, only the "
        "ratings are learnt.",
    )
    weight_column: str | None = option(None, "The name of a column that holds each row's weight in the loss.")


@dataclass
class DPOArguments(BaseArguments):
    """The options of `DPOTrainer`."""

    loss_type: list[str] | None = option(
        None,
        "The loss, or several losses to add up. By default, sigmoid, which is the original DPO loss.",
        choices=DPO_LOSSES,
    )
    loss_weights: list[float] | None = option(None, "One weight for each entry of loss_type. By default, all are 1.")
    beta: float = option(
        0.1,
        "The factor that turns a response's log-ratio into its implicit reward. A higher value keeps the model "
        "closer to the reference. For simpo, the paper uses 2 or more.",
    )
    label_smoothing: float = option(
        0.0, "The probability that a preference label is wrong, so that the rejected response is the better one."
    )
    simpo_gamma: float = option(
        0.5, "The target margin of the simpo loss: how much higher the chosen response's reward should be."
    )
    precompute_ref_log_probs: bool = option(
        False,
        "Compute the reference log-probabilities once before training, so that no reference model stays in memory. "
        "This does not work with streaming, and you cannot evaluate on new data once the reference is freed.",
    )
    f_divergence_type: str = option(
        "reverse_kl",
        "The divergence that keeps the model near the reference. The original DPO uses reverse_kl.",
        choices=F_DIVERGENCES,
    )
    f_alpha_divergence_coef: float = option(
        0.5, "The alpha of alpha_divergence. At 0 it equals forward_kl, and at 1 reverse_kl."
    )
    ld_alpha: float | None = option(
        None,
        "Discount length, as in LD-DPO: the log-probabilities of the tokens by which one response is longer than the "
        "other are multiplied by this number, from 0 to 1. Every row must have two responses.",
    )
    use_weighting: bool = option(
        False, "Give a comparison less weight if the model is unlikely to generate its responses, as in WPO."
    )
    discopop_tau: float = option(
        0.05, "The temperature with which the discopop loss blends its logistic and exponential terms."
    )
    sync_ref_model: bool = option(
        False,
        "Move the reference model towards the trained model every ref_model_sync_steps steps. This does not work "
        "with an adapter or with precompute_ref_log_probs.",
    )
    ref_model_sync_steps: int = option(
        512, "With sync_ref_model, the number of steps between updates of the reference."
    )
    ref_model_mixup_alpha: float = option(
        0.6,
        "With sync_ref_model, the fraction by which each update moves the reference towards the trained model. At 1, "
        "it becomes a copy.",
    )
    eval_group_by: str | None = option(
        None, "The name of a column. Evaluation then also reports the accuracy for each value in that column."
    )
