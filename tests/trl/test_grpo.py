from functools import partial

import pytest

from ..online import PROMPTS
from .sampling import CHATS, EXPERTS, LONG, LORA, REUSED, assert_same_run, is_short, sometimes, vowels

slow = partial(pytest.param, marks=pytest.mark.exhaustive)
# In a batch that is one token wide, TRL counts the masked completions in its mean entropy, with 0.
MASKED = {"mask_truncated_completions": True, "unlike": ("entropy",)}


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (PROMPTS, {"gradient_accumulation_steps": 2, "rewards": is_short, "num_generations": 2}),
        (CHATS, {"peft_config": LORA, "beta": 0.2, "temperature": 0.7, "top_k": 50, "loss_type": "grpo"}),
        (LONG, {"model": EXPERTS, "beta": 0.2, "gradient_accumulation_steps": 2, "loss_type": "bnpo"}),
        slow(PROMPTS, {"model": EXPERTS, "peft_config": LORA, "router_aux_loss_coef": 0.5}),
        slow(CHATS, {"model": EXPERTS, "router_aux_loss_coef": 0.0}),
        slow(LONG, {"peft_config": LORA}),
        slow(PROMPTS, {"gradient_checkpointing": True, "beta": 0.1, "top_p": 0.8, "min_p": 0.05}),
    ],
)
def test_a_script_samples_trains_and_evaluates_as_under_trl(rows, options):
    assert_same_run("GRPO", rows, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "vespo", "off_policy_mask_threshold": 0.01, "steps_per_generation": 3, "max_steps": 3}
        | {"gradient_accumulation_steps": 2, "rewards": [vowels, sometimes], "reward_weights": [0.5, 2.0]},
        {"loss_type": "luspo", "importance_sampling_level": "sequence", "entropy_coef": 0.3, **REUSED}
        | {"multi_objective_aggregation": "normalize_then_sum", "rewards": [vowels, sometimes]},
        slow({"loss_type": "dapo", "epsilon_high": 0.1, "delta": 1.2, "beta": 0.1, **REUSED}),
        slow({"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True, **REUSED}),
        slow({"loss_type": "cispo", "epsilon_high": 1.05, "scale_rewards": "batch", **REUSED}),
        slow({"loss_type": "cispo", "epsilon_high": 1.01, "importance_sampling_level": "sequence", **REUSED}),
        slow({"loss_type": "sapo", "sapo_temperature_neg": 3.0, "beta": 0.1, "use_bias_correction_kl": False} | REUSED),
        slow({"loss_type": "vespo", "vespo_k_pos": 1.0, "vespo_lambda_neg": 0.5, **REUSED}),
        slow({"loss_type": "bnpo", "gradient_accumulation_steps": 4, **MASKED}),
        slow({"top_entropy_quantile": 0.4, "gradient_accumulation_steps": 2, "entropy_coef": 0.2}),
        slow({"top_entropy_quantile": 0.4, "rewards": is_short, "num_generations": 2}),
        slow({"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.3, "max_steps": 3}),
        slow({"use_adaptive_entropy": True, "entropy_coef": 0.1, "gradient_accumulation_steps": 2}),
        slow({"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 1, "max_steps": 3}),
        slow({"steps_per_generation": 1, "gradient_accumulation_steps": 3, "scale_rewards": "batch"}),
        slow(
            {"generation_batch_size": 20, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}
            | {"num_iterations": 2, "max_steps": 12, "learning_rate": 0.01}
        ),
        slow({"num_generations_eval": 1, "shuffle_dataset": False, "seed": 3, "logging_steps": 5}),
        slow({"num_generations_eval": 2, "multi_objective_aggregation": "normalize_then_sum"}),
        slow(
            {
                **MASKED,
                "max_completion_length": 1,
                "per_device_train_batch_size": 4,
                "max_steps": 6,
            }
        ),
        slow({"generation_kwargs": {"num_beams": 2, "length_penalty": -0.1, "top_k": 50}, "entropy_coef": 1.0}),
        slow({"generation_kwargs": {"min_new_tokens": 3, "max_new_tokens": 5, "temperature": 0.5}}),
        slow({"cache_implementation": "static"}),
    ],
    ids=str,
)
def test_each_option_means_what_it_means_in_trl(options):
    assert_same_run("GRPO", PROMPTS, **options)
