import pytest

from hf_rlhf_trainers import trl as door

from ..online import PROMPTS
from .parity import rarely
from .sampling import CHATS, EXPERTS, LONG, LORA, REUSED, assert_same_run, is_short, sometimes, trainer, vowels


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (PROMPTS, {"beta": 0.5, "gradient_accumulation_steps": 2, "mask_truncated_completions": True, **REUSED}),
        (CHATS, {"model": EXPERTS, "peft_config": LORA, "reward_clip_range": (0.0, 1.0), "normalize_advantages": True}),
        rarely(LONG, {"beta": 0.0, "rewards": is_short, "num_generations": 2}),
        rarely(LONG, {"model": EXPERTS, "gradient_accumulation_steps": 2, "temperature": 1.3}),
        rarely(PROMPTS, {"rewards": sometimes, "num_generations": 2, "normalize_advantages": True}),
        rarely(PROMPTS, {"rewards": [vowels, sometimes], "reward_weights": [0.1, 2.0], "num_generations_eval": 1}),
        rarely(PROMPTS, {"steps_per_generation": 3, "gradient_accumulation_steps": 2, "epsilon_high": 0.5, **REUSED}),
        rarely(PROMPTS, {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 1, "max_steps": 3}),
    ],
)
def test_a_script_samples_trains_and_evaluates_as_under_trl(rows, options):
    assert_same_run("RLOO", rows, **{"learning_rate": 0.02} | options)


def test_a_range_that_is_the_wrong_way_round_raises_before_the_model_loads():
    with pytest.raises(ValueError, match="the lowest and the highest"):
        trainer(door, "RLOO", model=lambda: "no-such-folder", reward_clip_range=(1.0, -1.0))
