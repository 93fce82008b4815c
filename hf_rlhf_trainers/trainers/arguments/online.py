"""The options of the trainers that sample."""

from dataclasses import dataclass

from ...losses.policy import IMPORTANCE_SAMPLING_MODES
from .base import BaseArguments, option

ESTIMATORS = ("group_mean", "rloo")
REWARD_SCALINGS = ("group", "batch", "none")
GRPO_LOSSES = ("dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo")
RATIO_LEVELS = ("token", "sequence")
VLLM_MODES = ("colocate", "server")


@dataclass
class OnlineArguments(BaseArguments):
    """The options of every trainer that samples completions while it trains: GRPO, PPO and distillation.

    The model that is trained is called the policy. The completions that are sampled together are a rollout, and one
    completion with all its turns and tool results is an episode. For a causal model, `max_length` covers the prompt
    and the completion together.
    """

    max_completion_length: int = option(
        64, "The maximum number of tokens in a completion. With tools, this counts all turns and tool results together."
    )
    temperature: float = option(
        1.0, "The sampling temperature. Logits are also divided by it wherever a log-probability is computed."
    )
    per_device_rollout_batch_size: int = option(
        32, "How many completions each process generates at a time. Lower it if memory runs out during sampling."
    )
    reward_weights: list[float] | None = option(
        None, "One weight for each reward function. The reward is the weighted sum. By default, all are 1."
    )
    num_logged_completions: int = option(
        2, "How many completions of each rollout are written to completions.jsonl in output_dir."
    )
    log_completions: bool = option(
        False, "Whenever metrics are logged, print a table of the first completions of the latest rollout."
    )
    num_completions_to_print: int | None = option(
        None, "The number of rows in the table that log_completions prints. By default, 4."
    )
    reward_timeout: float | None = option(
        None,
        "Stop with an error if a reward function takes longer than this many seconds. By default there is no limit.",
    )

    top_p: float = option(
        1.0,
        "Sample only from the most likely tokens whose probabilities add up to this. At 1, it is off. Like the other "
        "filters, it biases the gradient towards the tokens that it keeps.",
    )
    top_k: int = option(0, "Sample only from this many of the most likely tokens. At 0, it is off.")
    min_p: float | None = option(
        None, "Sample only from tokens whose probability is at least this fraction of the highest one."
    )
    repetition_penalty: float = option(
        1.0, "Above 1, tokens that are already in the prompt or the completion are sampled less often."
    )
    stop_strings: list[str] | None = option(
        None, "Strings that end a completion. The token that completes the string stays in the completion."
    )
    generation_kwargs: dict | str | None = option(
        None,
        "A dict of any of top_p, top_k, min_p, repetition_penalty and stop_strings, as TRL takes them. It overrides "
        "the options of the same names.",
    )
    chat_template_kwargs: dict | str | None = option(
        None,
        "Keyword arguments for the chat template, such as enable_thinking. A row's own chat_template_kwargs override "
        "them.",
    )
    use_transformers_continuous_batching: bool | None = option(
        None,
        "Sample with transformers' continuous batching, which starts a waiting completion as soon as another ends. "
        "By default, it is used where the model supports it and it should be faster. With True, a model that does "
        "not support it raises an error.",
    )

    max_tool_calling_iterations: int | None = option(
        None, "The maximum number of turns in an episode whose tool calls are run. By default there is no limit."
    )
    tool_timeout: float | None = option(
        300.0, "The number of seconds that a tool call may take. After that, the model gets an error as the result."
    )
    max_concurrent_tool_calls: int = option(
        64, "How many episodes of each process may run a tool call at the same time."
    )

    sync_ref_model: bool = option(
        False,
        "Move the reference model towards the policy every ref_model_sync_steps steps. This does not work with an "
        "adapter or with a ref_model that you pass.",
    )
    ref_model_sync_steps: int = option(
        512, "With sync_ref_model, the number of steps between updates of the reference."
    )
    ref_model_mixup_alpha: float = option(
        0.6,
        "With sync_ref_model, the fraction by which each update moves the reference towards the policy. At 1, it "
        "becomes a copy.",
    )

    use_vllm: bool = option(False, "Generate completions with vLLM instead of with the model that is being trained.")
    vllm_mode: str = option(
        "colocate",
        "Where vLLM runs: inside each training process (colocate), or in a `vllm serve` that you start (server).",
        choices=VLLM_MODES,
    )
    vllm_gpu_memory_utilization: float = option(
        0.3, "In colocate mode, the fraction of the GPU's memory that vLLM takes while it samples."
    )
    vllm_enable_sleep_mode: bool = option(
        True, "In colocate mode, put vLLM to sleep between rollouts, so that training can use its memory."
    )
    vllm_max_model_length: int | None = option(None, "In colocate mode, vLLM's context length. By default, max_length.")
    vllm_engine_kwargs: dict | str | None = option(
        None, "In colocate mode, more keyword arguments for `vllm.LLM`, such as enforce_eager."
    )
    vllm_server_base_url: str | None = option(
        None, "The URL of the vLLM server. It overrides vllm_server_host and vllm_server_port."
    )
    vllm_server_host: str = option("127.0.0.1", "The host of the vLLM server.")
    vllm_server_port: int = option(8000, "The port of the vLLM server.")
    vllm_server_timeout: float = option(
        240.0,
        "The number of seconds to wait for the vLLM server to come up, and for one completion. The wait for a "
        "completion doubles after a timeout.",
    )
    vllm_weights_dir: str | None = option(
        None,
        "The folder through which new weights are passed to the vLLM server, which must see it under the same path. "
        "By default, output_dir.",
    )
    vllm_max_logprob_gap: float | None = option(
        None,
        "The largest mean difference per token between vLLM's log-probabilities and the trainer's. Above it, the "
        "weights are sent again, and if that does not help, the run stops. By default, 0.002 if both compute in "
        "fp32, and otherwise 0.1.",
    )
    vllm_importance_sampling_correction: bool = option(
        True,
        "Weight the loss by the ratio of the trainer's probabilities to vLLM's, which corrects for small numerical "
        "differences between them.",
    )
    vllm_importance_sampling_mode: str = option(
        "sequence_mask",
        "Whether that importance ratio is computed for each token or for the whole sequence, and whether a ratio "
        "outside its bounds is set to 0 (mask) or to the bound (truncate).",
        choices=IMPORTANCE_SAMPLING_MODES,
    )
    vllm_importance_sampling_clip_min: float | None = option(
        None, "The lower bound of vLLM's importance ratio. By default there is none."
    )
    vllm_importance_sampling_clip_max: float | None = option(3.0, "The upper bound of vLLM's importance ratio.")


@dataclass
class PPOArguments(OnlineArguments):
    """The options of `PPOTrainer`."""

    num_ppo_epochs: int = option(4, "How many times each rollout is trained on.")
    num_mini_batches: int = option(
        1,
        "The number of optimizer steps in one pass over a rollout. A rollout has batch size x accumulation x "
        "processes x num_mini_batches completions.",
    )
    gamma: float = option(1.0, "The discount factor, applied once for each token.")
    lam: float = option(0.95, "The lambda of generalised advantage estimation (GAE).")
    cliprange: float = option(
        0.2, "The policy loss clips each token's probability ratio to between 1 - cliprange and 1 + cliprange."
    )
    cliprange_value: float = option(
        0.2, "The value loss clips each value to within this distance of what it was during the rollout."
    )
    vf_coef: float = option(0.1, "The weight of the value loss.")
    entropy_coef: float = option(0.0, "The weight of the entropy bonus.")
    kl_coef: float = option(
        0.05,
        "The weight of the penalty for KL divergence from the reference. With kl_target, this is its initial value.",
    )
    kl_target: float | None = option(
        None,
        "Adapt kl_coef during training so that the KL divergence of a completion approaches this many nats. By "
        "default, kl_coef stays fixed.",
    )
    kl_horizon: int = option(
        10_000,
        "With kl_target, how slowly kl_coef adapts: it changes by at most about a fifth over this many completions.",
    )
    missing_eos_penalty: float | None = option(
        None, "Subtract this from the reward of a completion that reaches the length limit without ending."
    )
    scale_rewards: bool = option(False, "Divide rewards by the standard deviation of all rewards so far.")
    cliprange_reward: float | None = option(
        None, "Clip rewards to between minus this and plus this, after any scaling."
    )


@dataclass
class GRPOArguments(OnlineArguments):
    """The options of `GRPOTrainer`. Batch sizes count completions, not prompts."""

    num_generations: int = option(
        8,
        "The number of completions to sample for each prompt, which form its group. Batch size x accumulation x "
        "processes x num_mini_batches must be divisible by it.",
    )
    num_iterations: int = option(1, "How many times each rollout is trained on.")
    num_mini_batches: int = option(
        1,
        "The number of optimizer steps in one pass over a rollout. A rollout has batch size x accumulation x "
        "processes x num_mini_batches completions.",
    )
    generation_batch_size: int | None = option(
        None,
        "The number of completions in a rollout, as in TRL. Use it instead of num_mini_batches. It must be a "
        "multiple of batch size x accumulation x processes, or with num_iterations=1 a divisor of that.",
    )
    steps_per_generation: int | None = option(
        None,
        "The size of a rollout as a number of batches per process, before accumulation, as in TRL. Use it instead of "
        "num_mini_batches or generation_batch_size.",
    )
    advantage_estimator: str = option(
        "group_mean",
        "The baseline that is subtracted from a completion's reward: the mean of its group (group_mean), or the mean "
        "of the other completions in its group (rloo).",
        choices=ESTIMATORS,
    )
    scale_rewards: str | None = option(
        None,
        "Divide advantages by the standard deviation of the rewards in the group (group), by that in the whole "
        "rollout (batch), or not at all (none). By default, group for group_mean and none for rloo.",
        choices=REWARD_SCALINGS,
    )
    loss_type: str = option(
        "dapo",
        "The variant of the loss. dapo, grpo, dr_grpo and bnpo differ only in how they average over tokens. cispo "
        "and sapo also replace the clipping.",
        choices=GRPO_LOSSES,
    )
    epsilon: float = option(0.2, "The loss clips each probability ratio to between 1 - epsilon and 1 + epsilon_high.")
    epsilon_high: float | None = option(
        None,
        "The upper clipping range. By default, the same as epsilon. For cispo, it is the largest weight that a token "
        "can get, by default 5.",
    )
    delta: float | None = option(
        None,
        "An upper bound on the probability ratio of tokens with a negative advantage. Above it, they have no "
        "gradient. By default there is none.",
    )
    importance_sampling_level: str = option(
        "token",
        "Whether each token has its own probability ratio (token), or all tokens of a completion get the geometric "
        "mean of their ratios, as in GSPO (sequence).",
        choices=RATIO_LEVELS,
    )
    sapo_temperature_pos: float = option(
        1.0, "The steepness of the sigmoid that replaces clipping in sapo, for positive advantages."
    )
    sapo_temperature_neg: float = option(
        1.05, "The steepness of the sigmoid that replaces clipping in sapo, for all other advantages."
    )
    top_entropy_quantile: float = option(
        1.0, "Compute the policy loss only on this fraction of a batch's tokens, those with the highest entropy."
    )
    beta: float = option(
        0.0, "The weight of the KL divergence from the reference model. At 0, no reference model is kept."
    )
    use_bias_correction_kl: bool = option(
        True, "Multiply the KL term by the probability ratio, which makes its gradient unbiased."
    )
    mask_truncated_completions: bool = option(
        False,
        "Leave completions that reach the length limit out of the loss. Their rewards still count in their group's "
        "mean.",
    )
