"""`max_tokens_per_forward` changes how much a pass holds, and no result."""

from contextlib import contextmanager

import pytest
import torch
import transformers

from hf_rlhf_trainers import (
    AutoModelForCausalLMWithValueHead,
    RewardScorer,
    RewardTrainer,
    SFTArguments,
    SFTTrainer,
)

from .. import methods, online, tiny

BUDGET = 60
SGD = {"optim": "sgd", "learning_rate": 0.02, "max_steps": 2}


@contextmanager
def pass_sizes(model):
    """The tokens of each pass through the model."""
    sizes = []
    embedding = (model.get_encoder() if model.config.is_encoder_decoder else model).get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, given: sizes.append(given[0].numel())):
        yield sizes


def results(trainer):
    with pass_sizes(trainer.model) as sizes:
        assert trainer.compute_path
        sizes.clear()
        gradients = online.gradients(trainer)
        evaluated = {
            name: each for name, each in trainer.evaluate().items() if "_per_" not in name and "time" not in name
        }
    return gradients, [*tiny.logged(trainer), *evaluated.values()], sizes


def assert_same(build, budget=BUDGET, **settings):
    """Return the sizes of the passes without the budget and with it."""
    (expected, numbers, whole), (found, own, sizes) = (
        results(build(**SGD | settings, max_tokens_per_forward=each)) for each in (None, budget)
    )
    assert max(map(tiny.relative_error, found, expected)) < 1e-4
    assert own == pytest.approx(numbers, rel=1e-3, abs=1e-4)
    assert len(sizes) > len(whole)
    return whole, sizes


@pytest.mark.parametrize(
    ("method", "kind", "fast"),
    [
        *((method, "llama", True) for method in online.METHODS),
        *((method, "llama", False) for method in ("sft", "reward", "ppo")),
        *((method, "t5", True) for method in ("sft", "dpo", "grpo")),
    ],
)
def test_gradients_losses_and_evaluation_are_those_of_whole_batches(method, kind, fast):
    def build(**settings):
        return online.METHODS[method](online.base(kind), fast_path=fast, **settings)

    own = {"dpo": {"loss_type": ["sigmoid", "sft"]}, "grpo": {"beta": 0.1}}.get(method, {})
    assert_same(build, 40, gradient_accumulation_steps=2, **own)


@pytest.mark.parametrize(("method", "kind"), [("sft", "llama"), ("reward", "qwen3_5_text"), ("dpo", "llama")])
def test_no_pass_is_over_the_budget(method, kind):
    sizes = {"per_device_train_batch_size": 12, "per_device_eval_batch_size": 5}
    whole, parts = assert_same(lambda **settings: online.METHODS[method](online.base(kind), **settings), **sizes)
    assert max(parts) <= BUDGET < min(whole)


@pytest.mark.parametrize("name", methods.METHODS)
def test_a_users_own_method_gets_it(name):
    online.base()
    assert_same(lambda **settings: methods.build(name, **settings), 30)


def test_a_reference_of_frozen_layers_and_a_critic_of_its_own_follow():
    def build(**settings):
        model = AutoModelForCausalLMWithValueHead.from_pretrained(online.base(), num_layers_unfrozen=1)
        return online.ppo(model, {"value_model": "base"}, **settings)

    assert_same(build, 30)


def test_a_conversations_branches_stay_together():
    def row(start):
        ids = [start, 6, 7, 8, start, 6, 9, 10, 11]
        return {"input_ids": ids, "labels": [-100, -100, 7, 8, -100, -100, -100, 10, 11], "branch_lengths": [4, 5]}

    def build(**settings):
        rows = [row(start) for start in range(20, 28)]
        return methods.ConfidentTrainer(
            tiny.language_model(), tiny.arguments(SFTArguments, **settings), None, rows, rows
        )

    assert set(assert_same(build, 15)[1]) == {14}


def test_a_comparison_over_the_budget_runs_alone_and_whole():
    rows = [{"chosen_input_ids": [start, 6, 7, 8], "rejected_input_ids": [start, 6, 9]} for start in range(20, 28)]

    def build(**settings):
        return online.reward(tiny.reward_model(), {"train_dataset": rows, "eval_dataset": rows}, **settings)

    assert assert_same(build, 2)[1] == [5] * 16


def test_a_steps_batches_share_a_pass_if_they_fit():
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, **SGD}
    (expected, _, apart), (found, _, together) = (
        results(online.sft(online.base(), max_tokens_per_forward=each, **settings)) for each in (None, 1000)
    )
    assert (len(apart), len(together)) == (16 + 2, 2 + 2)
    assert max(map(tiny.relative_error, found, expected)) < 1e-4


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_stock_collator_and_a_stream_get_it(side):
    def build(**settings):
        collator = transformers.DataCollatorForSeq2Seq(tiny.tokenizer(padding_side=side))
        rows = tiny.SizedStream(tiny.tokenized(8)), tiny.tokenized(4)
        return SFTTrainer(tiny.language_model(), tiny.arguments(SFTArguments, **settings), collator, *rows)

    assert max(assert_same(build, 40)[1]) <= 40


def test_a_resumed_run_equals_an_uninterrupted_one():
    settings = {
        "max_tokens_per_forward": 40,
        "gradient_accumulation_steps": 2,
        "save_strategy": "steps",
        "save_steps": 1,
    }
    (whole := online.sft(online.base(), **settings)).train()
    (resumed := online.sft("base", **settings)).train("out/checkpoint-3")
    assert tiny.relative_error(tiny.weights(resumed.model), tiny.weights(whole.model)) == 0


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_scores_are_the_same(kind):
    texts, model = [row["prompt"] + row["chosen"] for row in tiny.pairs(12)], tiny.reward_model(kind)
    expected, scorer = (RewardScorer(model, tiny.tokenizer(), max_tokens_per_forward=each) for each in (None, BUDGET))
    with pass_sizes(model) as sizes:
        found = scorer(texts)
    assert found == pytest.approx(expected(texts), abs=1e-5)
    assert max(sizes) <= BUDGET


def test_a_batch_whose_logits_are_wanted_says_that_it_runs_whole(notices):
    online.sft(online.base(), {"compute_metrics": lambda _: {}}, max_tokens_per_forward=20).evaluate()
    assert ["in spite of max_tokens_per_forward" in notice for notice in notices()] == [True]


def test_what_could_not_give_the_whole_batchs_gradient_is_refused():
    class Mean(RewardTrainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).logits.mean()

    with pytest.raises(ValueError, match="overrides compute_loss"):
        Mean(tiny.reward_model(), tiny.arguments(RewardTrainer.arguments_class, max_tokens_per_forward=10))
    with pytest.raises(ValueError, match="max_tokens_per_forward must be above 0"):
        online.sft(online.base(), max_tokens_per_forward=0)
    rows = [{"input_ids": [5, 6], "labels": torch.tensor(0.5)}]
    args = tiny.arguments(SFTArguments, max_tokens_per_forward=10)
    with pytest.raises(ValueError, match="a mean over a step"):
        SFTTrainer(tiny.reward_model("bert"), args, train_dataset=rows).train()
