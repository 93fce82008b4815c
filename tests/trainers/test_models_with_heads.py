"""The trainers with models that have a head of ours; normalisation; mixtures of experts."""

import json
import math
import statistics
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.functional import logsigmoid

from hf_rlhf_trainers import (
    AutoModelForCausalLMWithValueHead,
    AutoModelForSeq2SeqLMWithValueHead,
    CriticModel,
    PairwiseDataCollator,
    RewardArguments,
    RewardModel,
    RewardScorer,
    RewardTrainer,
    SFTArguments,
    SFTTrainer,
)
from hf_rlhf_trainers.losses.moe import router_aux_loss

from .. import tiny
from ..tiny import EOS

Causal, Seq2Seq = AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead
PAIRS = tiny.pairs(12)
TEXTS = [row["prompt"] + row[side] for row in PAIRS for side in ("chosen", "rejected")]
SCORING = {
    "reward_model": lambda: RewardModel.from_backbone(tiny.saved(tiny.language_model())),
    "reward_model_lora": lambda: RewardModel.from_backbone(tiny.saved(tiny.language_model()), peft_config=tiny.lora()),
    "reward_model_qlora": lambda: RewardModel.from_backbone(
        tiny.saved(tiny.language_model()), peft_config=tiny.lora(), load_in_4bit=True
    ),
    "encoder": lambda: RewardModel.from_backbone(tiny.config("bert")),
    "mixtral": lambda: RewardModel.from_backbone(tiny.config("mixtral")),
    "value_head": lambda: Causal.from_pretrained(tiny.language_model(), value_head_type="mlp"),
    "value_head_top": lambda: Causal.from_pretrained(tiny.language_model("gpt_neox"), num_layers_unfrozen=1),
    "value_head_t5": lambda: Seq2Seq.from_pretrained(tiny.language_model("t5")),
}


def reward_trainer(model, rows=PAIRS, adapter=None, **settings):
    args = tiny.arguments(RewardArguments, **{"optim": "sgd", "learning_rate": 0.1, **settings})
    options = {"train_dataset": rows, "eval_dataset": rows, "processing_class": tiny.tokenizer()}
    return RewardTrainer(model, args, **options, peft_config=adapter)


def sft_trainer(model, **settings):
    options = {"train_dataset": tiny.completions(), "processing_class": tiny.tokenizer()}
    return SFTTrainer(model, tiny.arguments(SFTArguments, **settings), **options)


def first_gradients(trainer):
    trainer.add_callback(recorder := tiny.GradientRecorder())
    trainer.train()
    return recorder.steps[0]


def built(name):
    torch.manual_seed(0)
    return SCORING[name]()


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("wrap", ["reward_model", "value_head"])
def test_a_head_of_ours_trains_as_the_stock_classifier_does(wrap, fast_path):
    stock = reward_trainer(tiny.reward_model(), fast_path=False)
    model = RewardModel.from_pretrained(stock.model) if wrap == "reward_model" else built_like(stock.model)
    ours = reward_trainer(model, fast_path=fast_path)
    for trainer in (stock, ours):
        trainer.train()
    assert ours.compute_path.fast == fast_path
    assert tiny.logged(ours) == pytest.approx(tiny.logged(stock), rel=1e-4)
    torch.testing.assert_close(model.head_layers.weight, stock.model.score.weight)


def built_like(classifier):
    model = Causal.from_pretrained(tiny.language_model())
    model.pretrained_model.model.load_state_dict(classifier.model.state_dict())
    model.v_head.summary.weight.data.copy_(classifier.score.weight)
    return model


@pytest.mark.parametrize("name", SCORING)
def test_accumulated_batches_give_the_gradients_of_one(name):
    whole, parts = (
        first_gradients(
            reward_trainer(built(name), per_device_train_batch_size=size, gradient_accumulation_steps=steps)
        )
        for size, steps in ((12, 1), (5, 3))
    )
    assert tiny.relative_error(parts, whole) < 1e-4


@pytest.mark.parametrize("name", SCORING)
def test_reward_training_resumes_exactly_and_reloads(name):
    settings = {
        "save_strategy": "steps",
        "save_steps": 2,
        "max_steps": 4,
        "optim": "adamw_torch",
        "learning_rate": 1e-2,
    }
    whole, resumed = (reward_trainer(built(name), output_dir=folder, **settings) for folder in ("out", "resumed"))
    whole.train()
    resumed.train(resume_from_checkpoint="out/checkpoint-2")
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), rtol=0, atol=0)

    expected = pytest.approx(whole.predict(PAIRS).predictions.flatten().tolist(), abs=1e-5)
    assert RewardScorer.from_pretrained("out/checkpoint-4")(TEXTS) == expected
    by_name = reward_trainer("out/checkpoint-4", output_dir="more")
    assert type(by_name.model) is type(whole.model)
    assert by_name.predict(PAIRS).predictions.flatten().tolist() == expected
    assert tiny.current_gradients(by_name.model).keys() == tiny.current_gradients(whole.model).keys()


@pytest.mark.parametrize("name", SCORING)
def test_the_best_model_comes_back_with_its_head(name):
    settings = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 2, "eval_steps": 2, "max_steps": 4}
    trainer = reward_trainer(built(name), load_best_model_at_end=True, metric_for_best_model="earliness", **settings)
    trainer.add_callback(snapshots := tiny.EarliestIsBest())
    trainer.train()
    head = f"{trainer.model.head_name}."
    assert any(
        not torch.equal(*(each[key] for each in snapshots.weights)) for key in snapshots.weights[0] if head in key
    )
    torch.testing.assert_close(tiny.weights(trainer.model), snapshots.weights[0], rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "model_class"), [("llama", Causal), ("bloom", Causal), ("t5", Seq2Seq)])
def test_fine_tuning_under_a_value_head_is_fine_tuning(kind, model_class):
    settings = {"label_smoothing_factor": 0.1, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 3}
    settings |= {"neftune_noise_alpha": 5.0, "predict_with_generate": True, "max_new_tokens": 3}
    plain = sft_trainer(tiny.language_model(kind), **settings)
    headed = sft_trainer(model_class.from_pretrained(tiny.language_model(kind)), **settings)
    head = tiny.weights(headed.model.v_head)
    for trainer in (plain, headed):
        transformers.set_seed(0)
        trainer.train()
    assert headed.compute_path == plain.compute_path
    assert tiny.logged(headed) == pytest.approx(tiny.logged(plain), rel=1e-5)
    torch.testing.assert_close(tiny.weights(headed.model.v_head), head)
    rows = tiny.completions(3)
    assert headed.predict(rows).rows == [tiny.approximately(row) for row in plain.predict(rows).rows]


def test_metrics_get_the_logits_without_the_values():
    models = (tiny.language_model(), Causal.from_pretrained(tiny.language_model()))
    plain, headed = (sft_trainer(model).predict(tiny.completions(3)).predictions for model in models)
    torch.testing.assert_close(headed, plain)


def test_noise_reaches_top_layers_over_a_frozen_trunk():
    def loss(alpha):
        model = Causal.from_pretrained(tiny.language_model(), num_layers_unfrozen=1)
        return sft_trainer(model, neftune_noise_alpha=alpha, max_steps=1).train().training_loss

    assert loss(20.0) != pytest.approx(loss(None), rel=1e-4)


@pytest.mark.parametrize("adapter", [None, {"r": 2, "target_modules": ["q_proj"]}])
@pytest.mark.parametrize(("trainer_class", "rows"), [(RewardTrainer, PAIRS), (SFTTrainer, tiny.completions())])
def test_a_trainer_builds_its_model_from_a_config(trainer_class, rows, adapter):
    options = {"train_dataset": rows, "processing_class": tiny.tokenizer(), "peft_config": adapter}
    trainer = trainer_class(tiny.config("llama"), tiny.arguments(), **options)
    trainer.train()
    trainer.save_model()
    assert any("lora_" in name for name in tiny.current_gradients(trainer.model)) == (adapter is not None)
    reopened = trainer_class("out", tiny.arguments(seed=7))
    assert reopened.evaluate(rows)["eval_loss"] == pytest.approx(trainer.evaluate(rows)["eval_loss"], rel=1e-6)


NORMALISED = {
    "stock": tiny.reward_model,
    "stock_lora": lambda: RewardTrainer(tiny.saved(tiny.reward_model()), peft_config=tiny.lora()).model,
    **{name: SCORING[name] for name in ("reward_model", "reward_model_lora", "value_head")},
}


@pytest.mark.parametrize("applies", [True, False])
@pytest.mark.parametrize("name", NORMALISED)
def test_the_mean_the_deviation_and_whether_to_apply_them_survive_a_reload(name, applies):
    trainer = reward_trainer(NORMALISED[name]())
    raw = RewardScorer(trainer.model, tiny.tokenizer())(TEXTS)
    mean, std = statistics.fmean(raw), statistics.pstdev(raw)
    assert trainer.measure_rewards(normalize_reward=applies) == pytest.approx((mean, std), abs=1e-5)
    trainer.save_model()

    normalised = [(score - mean) / std for score in raw]
    expected = pytest.approx(normalised if applies else raw, abs=1e-4)
    assert trainer.predict(PAIRS).predictions.flatten().tolist() == expected
    assert RewardScorer.from_pretrained("out")(TEXTS) == expected
    assert RewardScorer.from_pretrained("out", normalize_reward=not applies)(TEXTS) == pytest.approx(
        raw if applies else normalised, abs=1e-4
    )
    rows = [[*tiny.tokenizer().encode(text), EOS] for text in TEXTS]
    assert RewardModel.from_pretrained("out")(**tiny.padded(rows)).tolist() == expected
    critic = CriticModel.from_pretrained("out").train()
    assert critic(**tiny.padded([[*row, 7] for row in rows]), num_actions=1)[:, 0].tolist() == expected


@pytest.mark.parametrize("name", ["stock", "reward_model"])
def test_normalisation_never_enters_the_loss(name, notices):
    trainers = []
    for normalise in (False, True):
        torch.manual_seed(0)
        trainers.append(trainer := reward_trainer(NORMALISED[name](), center_rewards_coefficient=0.1))
        trainer.measure_rewards(normalize_reward=normalise)
        trainer.train()
    assert tiny.logged(trainers[0]) == tiny.logged(trainers[1])
    assert trainers[0].evaluate()["eval_loss"] == trainers[1].evaluate()["eval_loss"]
    assert len([notice for notice in notices() if "date from before this training" in notice]) == 1


@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_a_zero_deviation_divides_nothing(weight):
    model = built("reward_model")
    model.head.weight.data *= weight
    trainer = reward_trainer(model)
    mean, std = trainer.measure_rewards([{"text": " the cat"}] * 3)
    assert std == pytest.approx(0, abs=1e-7)
    trainer.save_model()
    raw = RewardScorer.from_pretrained("out", normalize_reward=False)(TEXTS)
    assert RewardScorer.from_pretrained("out")(TEXTS) == pytest.approx([score - mean for score in raw], abs=1e-6)


def test_the_argument_measures_after_training():
    trainer = reward_trainer(tiny.reward_model(), normalize_reward=True)
    trainer.train()
    trainer.save_model()
    scores = RewardScorer.from_pretrained("out")(TEXTS)
    assert (statistics.fmean(scores), statistics.pstdev(scores)) == pytest.approx((0, 1), abs=1e-5)
    assert json.loads(Path("out/config.json").read_text())["normalize_reward"] is True


def test_normalising_without_having_measured_is_an_error():
    with pytest.raises(ValueError, match="measure_rewards"):
        RewardScorer.from_pretrained(tiny.saved(tiny.reward_model()), normalize_reward=True)


def test_the_balancing_loss_by_hand():
    # Probabilities (3/4, 1/4), counted three times, and (1/3, 2/3) once. The third token is padding.
    logits = torch.tensor([[math.log(3), 0], [0, math.log(2)], [9, 0]])
    load, importance = (3 / 4, 1 / 4), ((9 / 4 + 1 / 3) / 4, (3 / 4 + 2 / 3) / 4)
    expected = 2 * (load[0] * importance[0] + load[1] * importance[1])
    assert router_aux_loss([logits], 1, torch.tensor([3, 1, 0])).item() == pytest.approx(expected)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("wrap", [lambda model: model, RewardModel.from_pretrained])
def test_reward_training_adds_the_balancing_loss_that_the_language_model_would(wrap, fast_path, checkpointing):
    rows = [{"chosen_ids": a, "rejected_ids": b} for a, b in zip(*[iter(tiny.branching_rows()[:6])] * 2, strict=True)]
    batch, classifier, language_model = (
        PairwiseDataCollator()(rows),
        tiny.reward_model("mixtral"),
        tiny.language_model("mixtral"),
    )
    language_model.model = classifier.model
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    chosen, rejected = classifier(**inputs).logits.view(2, -1)
    loss = -logsigmoid(chosen - rejected).mean() + 0.5 * language_model(**inputs, output_router_logits=True).aux_loss
    expected = tiny.gradients(classifier, loss)["model.layers.0.mlp.gate.weight"]

    settings = {"fast_path": fast_path, "gradient_checkpointing": checkpointing, "max_grad_norm": 0.0}
    trainer = reward_trainer(wrap(tiny.reward_model("mixtral")), rows, router_aux_loss_coef=0.5, **settings)
    found = next(value for name, value in first_gradients(trainer).items() if name.endswith("0.mlp.gate.weight"))
    assert (tiny.logged(trainer), trainer.compute_path.fast) == (pytest.approx([loss.item()], rel=1e-5), fast_path)
    torch.testing.assert_close(found, expected)


def test_the_coefficient_is_the_configs_if_that_asks_for_the_loss():
    def loss(model, **settings):
        return reward_trainer(model, max_steps=1, **settings).train().training_loss

    asking = tiny.reward_model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    assert loss(asking) == loss(tiny.reward_model("mixtral"), router_aux_loss_coef=0.5)
    assert loss(tiny.reward_model("mixtral")) == loss(tiny.reward_model("mixtral"), router_aux_loss_coef=0.0) < 1
    with pytest.raises(ValueError, match="not a mixture of experts"):
        loss(tiny.reward_model(), router_aux_loss_coef=0.5)


def test_checkpointing_that_would_drop_the_balancing_gradient_is_refused():
    settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    with pytest.raises(ValueError, match="use_reentrant=False"):
        reward_trainer(tiny.reward_model("mixtral"), router_aux_loss_coef=0.5, **settings).train()
