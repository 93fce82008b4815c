"""PPO, GRPO and ILQL find shortest paths from random walks, and fine-tuning on those walks does not."""

from statistics import fmean

import pytest
import transformers

from hf_rlhf_trainers import (
    GRPOArguments,
    GRPOTrainer,
    ILQLArguments,
    ILQLTrainer,
    PPOArguments,
    PPOTrainer,
    SFTArguments,
    SFTTrainer,
)

from .. import tiny, walks

PLAIN = {"fast_path": False}  # On rows this short, one padded call of attention is quicker than one for each.
OFFLINE = PLAIN | {"per_device_train_batch_size": 64, "learning_rate": 5e-3, "predict_with_generate": True}
OFFLINE |= {"max_new_tokens": walks.LONGEST + 1, "per_device_eval_batch_size": 200, "logging_steps": 1000}
# At GRPO's learning rate, PPO's policy can collapse, and a CPU's rounding decides whether it does.
PPO = {"per_device_train_batch_size": 76, "max_steps": 400, "learning_rate": 5e-4, "kl_coef": 0.01}
GRPO = {"per_device_train_batch_size": 152, "max_steps": 150, "learning_rate": 2e-3, "num_iterations": 2}


@pytest.fixture
def graph():
    return walks.Graph()


def optimality(graph, trainer, **options):
    transformers.set_seed(0)
    rows = trainer.predict(graph.prompts * 10, **options).rows
    return fmean(graph.optimality(*([row[key] for row in rows] for key in ("prompt", "predict"))))


@pytest.mark.parametrize(
    ("trainer_class", "arguments_class", "settings"),
    [(PPOTrainer, PPOArguments, PPO), (GRPOTrainer, GRPOArguments, GRPO)],
    ids=["ppo", "grpo"],
)
def test_sampling_finds_shortest_paths_and_the_fine_tuned_model_that_it_starts_from_does_not(
    graph, trainer_class, arguments_class, settings
):
    args, tokenizer = tiny.arguments(SFTArguments, max_steps=150, **OFFLINE), walks.tokenizer()
    control = SFTTrainer(walks.config(), args, train_dataset=graph.random_walks(2000), processing_class=tokenizer)
    control.train()
    assert max(optimality(graph, control, do_sample=True), optimality(graph, control)) < 0.6

    settings = settings | {"per_device_rollout_batch_size": 152, "max_completion_length": walks.LONGEST + 1, **PLAIN}
    args = tiny.arguments(arguments_class, logging_steps=1000, per_device_eval_batch_size=200, **settings)
    options = {"train_dataset": graph.prompts * 4, "processing_class": tokenizer, "reward_funcs": graph.optimality}
    (trainer := trainer_class(control.model, args, **options)).train()
    assert optimality(graph, trainer) >= 0.9


def test_ilql_finds_shortest_paths_and_its_unsteered_language_model_does_not(graph):
    args = tiny.arguments(
        ILQLArguments, max_steps=400, target_update_rate=0.1, tau=0.9, gamma=0.9, cql_coef=0.01, **OFFLINE
    )
    (
        trainer := ILQLTrainer(
            walks.config(), args, train_dataset=graph.random_walks(2000), processing_class=walks.tokenizer()
        )
    ).train()
    assert optimality(graph, trainer, do_sample=True, beta=0.0) < 0.6
    assert optimality(graph, trainer, do_sample=True, beta=100.0) >= 0.9
