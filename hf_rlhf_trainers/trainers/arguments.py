"""The trainers' arguments. Each class only adds fields, which their `help` describes. A trainer works without it."""

import inspect
import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from transformers import Seq2SeqTrainingArguments, TrainingArguments

from ..data.options import MAX_LENGTH_STRATEGIES, TRAIN_ON
from ..losses.preference import PAIRWISE_LOSSES

DPO_LOSSES = (*PAIRWISE_LOSSES, "sft")
ESTIMATORS = ("group_mean", "rloo")
REWARD_SCALINGS = ("group", "batch", "none")
GRPO_LOSSES = ("dapo", "grpo", "dr_grpo")


def option(default: object, description: str, **metadata: object) -> Any:
    """A dataclass field with its line of help."""
    return field(default=default, metadata={"help": description, **metadata})


@dataclass
class BaseArguments(TrainingArguments):
    """`TrainingArguments` with the options that every trainer has. Subclass it for a method of your own."""

    max_length: int | None = option(None, "The most tokens in a row. By default the model's context.")
    max_length_strategy: str = option("truncate", "What to do with a longer row.", choices=MAX_LENGTH_STRATEGIES)
    fast_path: bool = option(True, "Compute each distinct token once, where that is exact.")
    max_tokens_per_forward: int | None = option(None, "Run batches in passes of at most this many tokens.")
    activation_offloading: bool = option(False, "Keep activations in the host's memory until the backward pass.")
    dataset_num_proc: int | None = option(None, "The number of processes that tokenise a dataset.")
    eval_split: float | None = option(None, "The share or number of training rows to hold out for evaluation.")
    columns: dict | str | None = option(None, "Other names for columns, as in prompt=question,completion=answer.")
    skip_bad_rows: bool = option(False, "Skip and count the rows that cannot be read, instead of stopping.")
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
    """

    margin: float = option(0.0, "How far ahead the better response should score. A row's `margin` is added.")
    center_rewards_coefficient: float | None = option(None, "Weight of a penalty that pulls the mean score to zero.")
    router_aux_loss_coef: float | None = option(None, "Weight of a mixture of experts' load-balancing loss.")
    normalize_reward: bool = option(False, "After training, measure the rewards' mean and deviation and apply them.")


@dataclass
class SFTArguments(BaseArguments, Seq2SeqTrainingArguments):
    """`Seq2SeqTrainingArguments` and `BaseArguments` for `SFTTrainer`."""

    train_on: str = option("answers", "Which tokens are learnt.", choices=TRAIN_ON)
    max_new_tokens: int | None = option(None, "The longest prediction under predict_with_generate.")


@dataclass
class OnlineArguments(BaseArguments):
    """`BaseArguments` for a trainer that samples. `max_length` covers a decoder's prompt and its completion."""

    max_completion_length: int = option(64, "The most tokens in a completion.")
    temperature: float = option(1.0, "What logits are divided by, in sampling and in every log-probability.")
    per_device_rollout_batch_size: int = option(32, "How many completions a process samples at a time.")
    reward_weights: list[float] | None = option(None, "One weight for each reward function. By default all are 1.")
    num_logged_completions: int = option(2, "How many of each rollout's episodes go to completions.jsonl.")


@dataclass
class PPOArguments(OnlineArguments):
    """`OnlineArguments` for `PPOTrainer`."""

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
    """`OnlineArguments` for `GRPOTrainer`. Batch sizes count completions."""

    num_generations: int = option(8, "The completions in a prompt's group.")
    num_iterations: int = option(1, "How often each rollout is trained on.")
    num_mini_batches: int = option(1, "How many optimizer steps' episodes a rollout holds.")
    advantage_estimator: str = option("group_mean", "What a reward is compared with.", choices=ESTIMATORS)
    scale_rewards: str | None = option(None, "Whose deviation divides the advantages.", choices=REWARD_SCALINGS)
    loss_type: str = option("dapo", "How the tokens' losses are averaged.", choices=GRPO_LOSSES)
    epsilon: float = option(0.2, "How far a probability ratio may move from 1 and still have a gradient.")
    epsilon_high: float | None = option(None, "The same upwards, if that is to differ.")
    beta: float = option(0.0, "The weight of the KL divergence from the reference. At 0 there is no reference.")
    use_bias_correction_kl: bool = option(True, "Weigh the KL term by the probability ratio.")
    mask_truncated_completions: bool = option(False, "Give no loss to a completion that reaches the length limit.")


@dataclass
class DPOArguments(BaseArguments):
    """`BaseArguments` for `DPOTrainer`."""

    loss_type: list[str] | None = option(None, "One or several losses. By default sigmoid.", choices=DPO_LOSSES)
    loss_weights: list[float] | None = option(None, "One weight for each loss. By default all are 1.")
    beta: float = option(0.1, "What a log-ratio is multiplied by to give a reward.")
    label_smoothing: float = option(0.0, "The probability that a preference is the wrong way round.")
    simpo_gamma: float = option(0.5, "How far ahead the better response's reward should be, for simpo.")
    precompute_ref_log_probs: bool = option(False, "Run the reference once beforehand, and keep no model for it.")


@dataclass
class ILQLArguments(SFTArguments):
    """`SFTArguments` for `ILQLTrainer`."""

    gamma: float = option(0.99, "The discount for each action.")
    tau: float = option(0.7, "The expectile of Q that V learns: at 0.5 the data's mean action, towards 1 its best.")
    cql_coef: float = option(0.1, "The weight of the loss that keeps the Q values of unseen actions low.")
    awac_coef: float = option(1.0, "The weight of the language model's own loss.")
    awac_beta: float = option(0.0, "How far that loss favours actions with an advantage. At 0 it is imitation.")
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
