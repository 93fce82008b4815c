"""The trainers' arguments. Each class only adds fields, and a trainer works without it."""

import inspect
import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from transformers import Seq2SeqTrainingArguments, TrainingArguments

from ..data.options import MAX_LENGTH_STRATEGIES, TRAIN_ON
from ..losses.preference import PAIRWISE_LOSSES

DPO_LOSSES = (*PAIRWISE_LOSSES, "sft")
GRPO_CHOICES = {
    "advantage_estimator": ("group_mean", "rloo"),
    "scale_rewards": ("group", "batch", "none"),
    "loss_type": ("dapo", "grpo", "dr_grpo"),
}


def option(default: object, description: str, **metadata: object) -> Any:
    """A dataclass field with its line of help."""
    return field(default=default, metadata={"help": description, **metadata})


@dataclass
class BaseArguments(TrainingArguments):
    """`TrainingArguments` with the options that every trainer has. Subclass it for a method of your own.

    Args:
        max_length: The most tokens in a row. By default the model's context.
        max_length_strategy: Whether to `truncate` or `drop` a longer row, or to `raise`.
        fast_path: Compute each distinct token once, where that is exact.
        dataset_num_proc: The number of processes that tokenise a dataset.
        columns: Other names for a layout's columns, as `"prompt=question,completion=answer"` or as a dict.
        skip_bad_rows: Skip and count the rows that cannot be read, instead of stopping at the first.
        data_encoding: The encoding of files that are not Unicode. By default it is guessed, or is an error.
        chat_template_path: A `.jinja` file or a tokenizer whose chat template and special tokens to use.
        save_only_trainable: Leave a partly frozen model's frozen weights out of its checkpoints, and name their base.
        ring_attention_size: How many processes share each batch, each computing a slice of its tokens.
        model_init_kwargs: Keywords for loading a model that is given by its name, as a dict or as JSON.
    """

    max_length: int | None = option(None, "The most tokens in a row. By default the model's context.")
    max_length_strategy: str = option("truncate", "What to do with a longer row.", choices=MAX_LENGTH_STRATEGIES)
    fast_path: bool = option(True, "Compute each distinct token once, where that is exact.")
    dataset_num_proc: int | None = option(None, "The number of processes that tokenise a dataset.")
    columns: dict | str | None = option(None, "Other names for columns, as in prompt=question,completion=answer.")
    skip_bad_rows: bool = option(False, "Skip and count the rows that cannot be read.")
    data_encoding: str | None = option(None, "The encoding of files that are not Unicode, such as cp1251.")
    chat_template_path: str | None = option(None, "A .jinja file, or a tokenizer whose chat template to use.")
    save_only_trainable: bool = option(False, "Leave frozen weights out of checkpoints, and name their base.")
    ring_attention_size: int = option(1, "How many processes share each batch, each computing a slice of its tokens.")
    model_init_kwargs: dict | str | None = option(None, "Keywords for loading a model that is given by its name.")

    if TYPE_CHECKING:
        output_dir: str = ""  # `__post_init__` leaves no None.


@dataclass
class RewardArguments(BaseArguments):
    """`BaseArguments` for `RewardTrainer`.

    The inherited `label_smoothing_factor` is the probability that a preference is the wrong way round.

    Args:
        margin: How far ahead the better response should score. A row's own `margin` is added to it.
        center_rewards_coefficient: The weight of a penalty that pulls the mean score to zero.
        router_aux_loss_coef: The weight of a mixture of experts' load-balancing loss. By default the config's, if
            that sets `output_router_logits`.
        normalize_reward: After training, `measure_rewards` and have scores normalised from then on.
    """

    margin: float = option(0.0, "How far ahead the better response should score.")
    center_rewards_coefficient: float | None = option(None, "Weight of a penalty that pulls the mean score to zero.")
    router_aux_loss_coef: float | None = option(None, "Weight of a mixture of experts' load-balancing loss.")
    normalize_reward: bool = option(False, "After training, measure the rewards' mean and deviation and apply them.")


@dataclass
class SFTArguments(BaseArguments, Seq2SeqTrainingArguments):
    """`Seq2SeqTrainingArguments` and `BaseArguments` for `SFTTrainer`.

    Args:
        train_on: Which tokens are learnt: those of the `answers`, of the `last_answer` only, or `all`.
        max_new_tokens: The longest prediction under `predict_with_generate`, whatever the prompt's length.
    """

    train_on: str = option("answers", "Which tokens are learnt.", choices=TRAIN_ON)
    max_new_tokens: int | None = option(None, "The longest prediction under predict_with_generate.")


@dataclass
class OnlineArguments(BaseArguments):
    """`BaseArguments` for a trainer that samples. `max_length` covers a decoder's prompt and its completion.

    Args:
        max_completion_length: The most tokens in a completion.
        temperature: What logits are divided by, in sampling and in every log-probability.
        per_device_rollout_batch_size: How many completions a process samples at a time. It changes no result.
        reward_weights: One for each of `reward_funcs`. By default all are 1.
        num_logged_completions: How many of each rollout's episodes go to `completions.jsonl`.
    """

    max_completion_length: int = option(64, "The most tokens in a completion.")
    temperature: float = option(1.0, "What logits are divided by, in sampling and in every log-probability.")
    per_device_rollout_batch_size: int = option(32, "How many completions a process samples at a time.")
    reward_weights: list[float] | None = option(None, "One weight for each reward function.")
    num_logged_completions: int = option(2, "How many of each rollout's episodes go to completions.jsonl.")


@dataclass
class PPOArguments(OnlineArguments):
    """`OnlineArguments` for `PPOTrainer`.

    Args:
        num_ppo_epochs: How often each rollout is trained on.
        num_mini_batches: How many optimizer steps' episodes a rollout holds.
        gamma: The discount for each token.
        lam: GAE's lambda.
        cliprange: How far a probability ratio may move from 1 and still have a gradient.
        cliprange_value: The same for a value, from what it was in the rollout.
        vf_coef: The weight of the value loss.
        entropy_coef: The weight of a bonus for entropy.
        kl_coef: The weight of each token's log-ratio to the reference, as a penalty. With `kl_target`, its first value.
        kl_target: The KL of a completion, in nats, towards which `kl_coef` is adapted.
        kl_horizon: Over this many episodes, `kl_coef` changes by at most about 20%.
        missing_eos_penalty: Subtracted from the reward of a completion that reaches the length limit.
        scale_rewards: Divide rewards by the deviation of all rewards so far.
        cliprange_reward: Then clip them to this size.
    """

    num_ppo_epochs: int = option(4, "How often each rollout is trained on.")
    num_mini_batches: int = option(1, "How many optimizer steps' episodes a rollout holds.")
    gamma: float = option(1.0, "The discount for each token.")
    lam: float = option(0.95, "GAE's lambda.")
    cliprange: float = option(0.2, "How far a probability ratio may move from 1 and still have a gradient.")
    cliprange_value: float = option(0.2, "The same for a value, from what it was in the rollout.")
    vf_coef: float = option(0.1, "The weight of the value loss.")
    entropy_coef: float = option(0.0, "The weight of a bonus for entropy.")
    kl_coef: float = option(0.05, "The weight of the KL penalty; with kl_target, its first value.")
    kl_target: float | None = option(None, "The KL of a completion, in nats, towards which kl_coef is adapted.")
    kl_horizon: int = option(10_000, "Over this many episodes, kl_coef changes by at most about a fifth.")
    missing_eos_penalty: float | None = option(None, "Subtracted from the reward of a completion that does not stop.")
    scale_rewards: bool = option(False, "Divide rewards by the deviation of all rewards so far.")
    cliprange_reward: float | None = option(None, "Clip rewards to this size, after scaling.")


@dataclass
class GRPOArguments(OnlineArguments):
    """`OnlineArguments` for `GRPOTrainer`. Batch sizes count completions.

    Args:
        num_generations: The completions in a prompt's group.
        num_iterations: How often each rollout is trained on.
        num_mini_batches: How many optimizer steps' episodes a rollout holds.
        advantage_estimator: A reward is compared with the `group_mean`, or under `rloo` with the mean of the others.
        scale_rewards: Advantages are divided by the deviation of the rewards in the `group` or in the whole rollout
            (`batch`), or by `none`. By default `group`, and under `rloo` `none`.
        loss_type: The loss is a mean over all tokens (`dapo`), a mean of the completions' means (`grpo`), or a mean of
            their sums over `max_completion_length` (`dr_grpo`).
        epsilon: How far a probability ratio may move from 1 and still have a gradient.
        epsilon_high: The same upwards, if that is to differ.
        beta: The weight of the KL divergence from the reference. At 0 there is no reference.
        use_bias_correction_kl: Weigh that term by the probability ratio, which makes its gradient the divergence's.
        mask_truncated_completions: A completion that reaches the length limit counts only in its group's mean.
    """

    num_generations: int = option(8, "The completions in a prompt's group.")
    num_iterations: int = option(1, "How often each rollout is trained on.")
    num_mini_batches: int = option(1, "How many optimizer steps' episodes a rollout holds.")
    advantage_estimator: str = option(
        "group_mean", "What a reward is compared with.", choices=GRPO_CHOICES["advantage_estimator"]
    )
    scale_rewards: str | None = option(
        None, "Whose deviation divides the advantages.", choices=GRPO_CHOICES["scale_rewards"]
    )
    loss_type: str = option("dapo", "How the tokens' losses are averaged.", choices=GRPO_CHOICES["loss_type"])
    epsilon: float = option(0.2, "How far a probability ratio may move from 1 and still have a gradient.")
    epsilon_high: float | None = option(None, "The same upwards, if that is to differ.")
    beta: float = option(0.0, "The weight of the KL divergence from the reference.")
    use_bias_correction_kl: bool = option(True, "Weigh the KL term by the probability ratio.")
    mask_truncated_completions: bool = option(False, "Give no loss to a completion that reaches the length limit.")


@dataclass
class DPOArguments(BaseArguments):
    """`BaseArguments` for `DPOTrainer`.

    Args:
        loss_type: One or a list of `sigmoid`, the default, `ipo`, `hinge`, `simpo`, `orpo` and `sft`.
        loss_weights: One for each of those. By default all are 1.
        beta: What a log-ratio is multiplied by to give a reward. For `orpo`, the weight of the odds ratio's loss.
        label_smoothing: The probability that a preference is the wrong way round, as `label_smoothing_factor` is.
        simpo_gamma: How far ahead the better response's reward should be, for `simpo`.
        precompute_ref_log_probs: Run the reference over the datasets before training, and keep no model for it.
    """

    loss_type: list[str] | None = option(None, "One or several losses. By default sigmoid.", choices=DPO_LOSSES)
    loss_weights: list[float] | None = option(None, "One weight for each loss.")
    beta: float = option(0.1, "What a log-ratio is multiplied by to give a reward.")
    label_smoothing: float = option(0.0, "The probability that a preference is the wrong way round.")
    simpo_gamma: float = option(0.5, "How far ahead the better response's reward should be, for simpo.")
    precompute_ref_log_probs: bool = option(False, "Run the reference once beforehand, and keep no model for it.")


@dataclass
class ILQLArguments(SFTArguments):
    """`SFTArguments` for `ILQLTrainer`.

    Args:
        gamma: The discount for each action.
        tau: The expectile of Q that V learns. Towards 1 it is the best action in the data, and at 0.5 their mean.
        cql_coef: The weight of the loss that keeps the Q values of unseen actions low.
        awac_coef: The weight of the language model's own loss.
        awac_beta: How far that loss favours actions with an advantage. At 0 it is plain imitation.
        target_update_rate: The share of the way that the targets move to the Q heads after each step.
        beta: How far generation follows the advantages. By default the model's, which starts at 1.
    """

    gamma: float = option(0.99, "The discount for each action.")
    tau: float = option(0.7, "The expectile of Q that V learns.")
    cql_coef: float = option(0.1, "The weight of the loss that keeps the Q values of unseen actions low.")
    awac_coef: float = option(1.0, "The weight of the language model's own loss.")
    awac_beta: float = option(0.0, "How far that loss favours actions with an advantage.")
    target_update_rate: float = option(0.005, "The share of the way that the targets move after each step.")
    beta: float | None = option(None, "How far generation follows the advantages. By default the model's.")


def own_options(args: TrainingArguments) -> dict[str, object]:
    """The defaults of the fields that `args` has from the classes here, by name."""
    classes = [each for each in reversed(type(args).__mro__) if each.__module__ == __name__]
    return {name: getattr(each, name) for each in classes for name in inspect.get_annotations(each)}


def own_value(args: TrainingArguments, name: str) -> Any:
    """One of our options, or None: a field of that name in a script's own class is that script's business."""
    return getattr(args, name) if name in own_options(args) else None


def loading_options(args: BaseArguments) -> dict[str, Any]:
    """The keywords for loading a model that is given by its name."""
    options = args.model_init_kwargs or {}
    options = dict(json.loads(options) if isinstance(options, str) else options)
    if isinstance(options.get("token"), str):
        raise ValueError("model_init_kwargs is saved and logged, so it takes no token. Log in, or set HF_TOKEN.")
    return options
