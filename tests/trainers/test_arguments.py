"""Arguments that are not quite ours: plain ones that several trainers share, and TRL's."""

import inspect

import pytest
import trl
from transformers import HfArgumentParser

import hf_rlhf_trainers as ours
from hf_rlhf_trainers import (
    DPOTrainer,
    GRPOTrainer,
    ILQLArguments,
    ILQLTrainer,
    PPOTrainer,
    RewardArguments,
    RewardTrainer,
    SFTTrainer,
)

from .. import online, tiny


def test_trainers_that_share_plain_arguments_each_have_their_own_defaults():
    args, model, rewards = (
        tiny.arguments(per_device_train_batch_size=8),
        online.base(),
        {"reward_funcs": online.letters},
    )
    dpo, ppo = DPOTrainer(model, args), PPOTrainer(model, args, **rewards)
    grpo, ilql = GRPOTrainer(model, args, **rewards), ILQLTrainer(model, args)
    assert dpo.args is ppo.args is args
    assert (dpo.args.beta, dpo.args.loss_type, ppo.args.gamma, ppo.args.scale_rewards) == (0.1, None, 1.0, False)
    assert (grpo.args.beta, grpo.args.loss_type, grpo.args.scale_rewards) == (0.0, "dapo", None)
    assert (ilql.args.gamma, ilql.model.beta) == (0.99, 1.0)
    args.beta = 0.3
    assert GRPOTrainer(model, args, **rewards).args.beta == 0.3


def test_trls_configs_mean_what_they_mean_there(notices):
    settings = {"bf16": False, "gradient_checkpointing": False}
    trainer = GRPOTrainer(
        online.base(), tiny.arguments(trl.RLOOConfig, max_completion_length=8, **settings), reward_funcs=online.letters
    )
    assert trainer.args.advantage_estimator == "rloo"
    SFTTrainer("base", tiny.arguments(trl.SFTConfig, assistant_only_loss=True, **settings))
    assert [each.rpartition(" ")[2] for each in notices()] == ["RLOOTrainer`.", "SFTTrainer`."]  # Only the import.
    with pytest.raises(TypeError, match="not TRL's ref_model"):
        DPOTrainer("base", None, tiny.arguments())


def test_bad_options_are_refused_before_a_model_is_looked_for():
    with pytest.raises(ValueError, match="tau must be between"):
        ILQLTrainer("nowhere", tiny.arguments(ILQLArguments, tau=2))
    with pytest.raises(ValueError, match="center_rewards_coefficient must be 0 or more; got nan"):
        RewardTrainer("nowhere", tiny.arguments(RewardArguments, center_rewards_coefficient=float("nan")))


def test_ilql_shows_the_signature_that_it_has():
    assert inspect.signature(ILQLTrainer) == inspect.signature(SFTTrainer)


@pytest.mark.parametrize("name", [name for name in ours.__all__ if name.endswith("Arguments")])
def test_transformers_parser_reads_every_class_of_arguments(name):
    (args,) = HfArgumentParser(getattr(ours, name)).parse_args_into_dataclasses(["--max_length", "7"])
    assert args.max_length == 7
