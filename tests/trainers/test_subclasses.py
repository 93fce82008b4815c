"""Scripts that override `compute_loss`, bring a collator or change a trainer, as they would with the stock class."""

import copy
import functools
import gc
import math
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.functional import logsigmoid

from hf_rlhf_trainers import (
    DPOArguments,
    DPOTrainer,
    ILQLTrainer,
    PairwiseDataCollator,
    RewardTrainer,
    SFTDataCollator,
    SFTTrainer,
)

from .. import online, tiny
from ..online import base, gradients


class Direct(SFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


class Doubling(SFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return 2 * super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)


class Both(SFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return super().compute_loss(model, inputs) + model(**inputs).logits.square().mean()


@pytest.mark.parametrize(("trainer_class", "before", "after"), [(Direct, 0, 0), (Doubling, 1, 1), (Both, 1, 0)])
def test_compute_path_says_when_compute_loss_calls_the_model_itself(trainer_class, before, after, notices):
    trainer = trainer_class(base(), tiny.arguments(), train_dataset=tiny.completions())
    assert trainer.compute_path.fast == before
    trainer.train()
    assert trainer.compute_path.fast == after
    assert trainer.compute_path.reason == ("" if after else "compute_loss calls the model itself")
    assert sum("compute_loss calls the model itself" in each for each in notices()) == (not after)


def test_asking_for_all_the_logits_shows_in_compute_path_in_training_alone():
    class Reading(SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            return loss + outputs.logits.square().mean()

    rows = tiny.completions()
    (reading := Reading(base(), tiny.arguments(), train_dataset=rows)).train()
    assert reading.compute_path.reason == "the model's full output is needed"
    (plain := SFTTrainer("base", tiny.arguments())).predict(rows)
    assert plain.compute_path.fast


class WithHelper(SFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return self.loss(model(**inputs))

    def loss(self, outputs):
        return outputs["loss"]


@pytest.mark.parametrize("subclass", [Direct, WithHelper])
def test_such_a_subclass_gets_the_numbers_that_it_would_on_the_stock_class(subclass):
    stock_class = type("Stock", (transformers.Trainer,), {"compute_loss": subclass.compute_loss, "loss": subclass.loss})
    runs = [
        each(
            tiny.language_model(), tiny.arguments(gradient_accumulation_steps=2), SFTDataCollator(), tiny.tokenized(16)
        )
        for each in (subclass, stock_class)
    ]
    found, expected = map(gradients, runs)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("parent", "collator", "rows", "args"),
    [
        (DPOTrainer, PairwiseDataCollator(), tiny.pairs(4), {"loss_type": ["sigmoid", "sft"]}),
        (ILQLTrainer, SFTDataCollator(), online.EPISODES[:4], {}),
    ],
)
def test_an_override_may_copy_its_tensors_and_take_out_its_own(parent, collator, rows, args):
    class Scaling(parent):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            scale, inputs = inputs.pop("scale"), {name: each.clone() for name, each in inputs.items()}
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            return (scale * loss, outputs) if return_outputs else scale * loss

    def results(trainer_class, data_collator):
        arguments = tiny.arguments(parent.arguments_class, learning_rate=0.0, **args)
        (trainer := trainer_class(base(), arguments, data_collator, rows)).train()
        return [*tiny.logged(trainer), trainer.evaluate(rows)["eval_loss"]]

    scaled = results(Scaling, lambda features: collator(features) | {"scale": torch.tensor(2.0)})
    assert scaled == pytest.approx([2 * each for each in results(parent, None)], rel=1e-5)


def test_an_override_is_recognised_behind_a_decorator():
    class Wrapped(RewardTrainer):
        @functools.wraps(RewardTrainer.compute_loss)
        def compute_loss(self, *args, **kwargs):
            loss, outputs = super().compute_loss(*args, **kwargs)
            return 2 * loss, outputs

    found, own = (each(base(), tiny.arguments()).evaluate(tiny.pairs()) for each in (Wrapped, RewardTrainer))
    assert found["eval_loss"] == pytest.approx(2 * own["eval_loss"])


def test_a_collators_own_reward_is_the_one_that_counts():
    def collate(features):
        return (batch := SFTDataCollator()(features)) | {"reward": 10 * batch["reward"]}

    (found := online.ilql(None, {"data_collator": collate})).train()
    larger = [{**row, "reward": 10 * row["reward"]} for row in online.EPISODES]
    (expected := online.ilql(None, {"train_dataset": larger})).train()
    assert tiny.logged(found) == pytest.approx(tiny.logged(expected))


def test_a_batch_without_a_comparison_adds_nothing_to_the_evaluation_loss():
    def mean(outputs, ranks, num_items_in_batch):
        return -logsigmoid(outputs.logits).sum() / num_items_in_batch

    tie = {"prompt": "a", "responses": [" cat", " dog"], "scores": [1, 1]}
    trainer = RewardTrainer(base(), tiny.arguments(), compute_loss_func=mean)
    expected = trainer.evaluate(tiny.pairs(4))["eval_loss"]
    assert math.isfinite(expected)
    assert trainer.evaluate([*tiny.pairs(4), tie])["eval_loss"] == pytest.approx(expected)
    orpo = DPOTrainer("base", tiny.arguments(DPOArguments, loss_type=["orpo"]))
    assert "test_loss" not in orpo.predict([tie]).metrics


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_arguments_that_are_replaced_afterwards_count(method):
    trainer = online.METHODS[method](base(), save_strategy="steps", save_steps=2)
    trainer.args = copy.copy(trainer.args)
    trainer.args.output_dir = "other"
    trainer.train()
    trainer.train(resume_from_checkpoint=True)
    assert not [*Path("out").glob("*")]


@pytest.mark.parametrize("method", ["sft", "reward", "dpo"])
def test_deleting_a_trainer_frees_its_model_at_once(method):
    (trainer := online.METHODS[method](base(), max_steps=1)).train()
    model = weakref.ref(trainer.model)
    gc.disable()
    try:
        del trainer
        assert model() is None
    finally:
        gc.enable()
