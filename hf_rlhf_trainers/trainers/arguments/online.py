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
    """`BaseArguments` for a trainer that samples. `max_length` covers a decoder's prompt and its completion."""

    max_completion_length: int = option(64, "The most tokens in a completion.")
    temperature: float = option(1.0, "What logits are divided by, in sampling and in every log-probability.")
    per_device_rollout_batch_size: int = option(32, "How many completions a process samples at a time.")
    reward_weights: list[float] | None = option(None, "One weight for each reward function. By default all are 1.")
    num_logged_completions: int = option(2, "How many of each rollout's episodes go to completions.jsonl.")
    log_completions: bool = option(False, "Print a table of the latest rollout's first episodes with each log.")
    num_completions_to_print: int | None = option(None, "The rows of that table. By default 4.")
    reward_timeout: float | None = option(None, "The seconds after which a reward function counts as hung.")

    top_p: float = option(1.0, "Draw from the likeliest tokens that hold this share of the probability.")
    top_k: int = option(0, "Draw from this many of the likeliest tokens. At 0, from all.")
    min_p: float | None = option(None, "Draw from tokens with at least this share of the likeliest one's probability.")
    repetition_penalty: float = option(1.0, "Above 1, a token that the context already holds is drawn less often.")
    stop_strings: list[str] | None = option(None, "Each of these ends a completion, and stays in it.")
    generation_kwargs: dict | str | None = option(None, "The five options above as a dict, which takes precedence.")
    chat_template_kwargs: dict | str | None = option(None, "Keywords for the chat template, such as enable_thinking.")
    use_transformers_continuous_batching: bool | None = option(None, "Give a finished row's place to a waiting one.")

    max_tool_calling_iterations: int | None = option(None, "How many of an episode's turns may have calls answered.")
    tool_timeout: float | None = option(300.0, "The seconds after which a tool call is answered with an error.")
    max_concurrent_tool_calls: int = option(64, "How many episodes of a process wait for a tool at the same time.")

    sync_ref_model: bool = option(False, "Move the reference towards the policy now and then.")
    ref_model_sync_steps: int = option(512, "The steps between two such moves.")
    ref_model_mixup_alpha: float = option(0.6, "The share of the way that the reference moves.")

    use_vllm: bool = option(False, "Sample with vLLM.")
    vllm_mode: str = option("colocate", "In the training process, or through `vllm serve`.", choices=VLLM_MODES)
    vllm_gpu_memory_utilization: float = option(0.3, "The share of a GPU's memory that a colocated vLLM takes.")
    vllm_enable_sleep_mode: bool = option(True, "Have a colocated vLLM free that memory between rollouts.")
    vllm_max_model_length: int | None = option(None, "A colocated vLLM's context. By default max_length.")
    vllm_engine_kwargs: dict | str | None = option(None, "More keywords for a colocated vllm.LLM.")
    vllm_server_base_url: str | None = option(None, "The server's address, in place of its host and port.")
    vllm_server_host: str = option("127.0.0.1", "The server's host.")
    vllm_server_port: int = option(8000, "The server's port.")
    vllm_server_timeout: float = option(240.0, "The seconds to wait for the server. Each retry waits twice as long.")
    vllm_weights_dir: str | None = option(None, "Where the server can read new weights. By default in output_dir.")
    vllm_max_logprob_gap: float | None = option(None, "The mean gap for each token at which an engine counts as stale.")
    vllm_importance_sampling_correction: bool = option(True, "Weigh the loss to correct a smaller gap.")
    vllm_importance_sampling_mode: str = option(
        "sequence_mask",
        "Whose ratio that weight is, and what it is beyond its bounds.",
        choices=IMPORTANCE_SAMPLING_MODES,
    )
    vllm_importance_sampling_clip_min: float | None = option(None, "That ratio's lower bound.")
    vllm_importance_sampling_clip_max: float | None = option(3.0, "That ratio's upper bound.")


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
    generation_batch_size: int | None = option(None, "A rollout's size in completions, in place of num_mini_batches.")
    steps_per_generation: int | None = option(None, "The same in batches of each process, before accumulation.")
    advantage_estimator: str = option("group_mean", "What a reward is compared with.", choices=ESTIMATORS)
    scale_rewards: str | None = option(None, "Whose deviation divides the advantages.", choices=REWARD_SCALINGS)
    loss_type: str = option("dapo", "How the tokens' losses are averaged.", choices=GRPO_LOSSES)
    epsilon: float = option(0.2, "How far a probability ratio may move from 1 and still have a gradient.")
    epsilon_high: float | None = option(None, "The same upwards, if that is to differ. For cispo, the cap, of 5.")
    delta: float | None = option(None, "The largest ratio at which a bad token still has a gradient.")
    importance_sampling_level: str = option(
        "token", "Whose ratio is clipped. GSPO's is sequence.", choices=RATIO_LEVELS
    )
    sapo_temperature_pos: float = option(1.0, "How steeply sapo's gate closes for a positive advantage.")
    sapo_temperature_neg: float = option(1.05, "The same for any other.")
    top_entropy_quantile: float = option(1.0, "The share of a batch's tokens, by entropy, that have a policy loss.")
    beta: float = option(0.0, "The weight of the KL divergence from the reference. At 0 there is no reference.")
    use_bias_correction_kl: bool = option(True, "Weigh the KL term by the probability ratio.")
    mask_truncated_completions: bool = option(False, "Give no loss to a completion that reaches the length limit.")
