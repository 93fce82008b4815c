"""Scores and metrics that must not depend on who asks, or how."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from hf_rlhf_trainers import CriticModel, RewardModel, RewardScorer, RewardTrainer, check_data

from .. import commands, online, tiny

BATCHES = [[row["prompt"] + row["chosen"] for row in tiny.pairs(1 + seed % 5, seed)] for seed in range(60)]


@pytest.mark.parametrize("kind", ["classifier", "reward_model", "padded"])
def test_scorers_of_one_model_give_threads_what_they_give_serial_calls(kind):
    model = RewardModel.from_backbone(tiny.config("llama")) if kind == "reward_model" else tiny.reward_model()
    scorers = [RewardScorer(model, tiny.tokenizer(), fast_path=fast) for fast in (True, kind != "padded")]

    def score(number):
        return scorers[number % 2](BATCHES[number])

    expected = list(map(score, range(len(BATCHES))))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(score, range(len(BATCHES)))) == expected


@pytest.mark.parametrize("model_class", [RewardModel, CriticModel])
def test_a_model_gives_threads_what_it_gives_serial_calls(model_class):
    @torch.no_grad()
    def score(texts):
        return model(**tiny.padded(tokenizer(texts)["input_ids"])).tolist()

    model, tokenizer = model_class.from_backbone(tiny.config("llama")).eval(), tiny.tokenizer()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(score, BATCHES)) == list(map(score, BATCHES))


@pytest.mark.parametrize("command", ["reward", "dpo", "sft"])
def test_evaluating_a_saved_model_uses_its_max_length(command):
    def loss(name, *flags):
        flags = ["--do_train", "false", "--eval_data", f"{command}.jsonl", *flags]
        reference = ["--ref_model", "base"] * (command == "dpo")
        assert commands.train(command, *flags, *reference, model="out", output_dir=name) == 0
        return json.loads(Path(name, "eval_results.json").read_text())["eval_loss"]

    assert commands.train(command, "--max_length", "8") == 0
    assert loss("saved") == loss("short", "--max_length", "8") != loss("long", "--max_length", "99")


def test_a_trainer_that_only_evaluates_scores_as_the_scorer_does():
    online.reward(online.base(), max_length=6).save_model()
    found = RewardTrainer("out", tiny.arguments()).predict([{"text": text} for text in BATCHES[4]]).rows
    assert [row["score"] for row in found] == pytest.approx(RewardScorer.from_pretrained("out")(BATCHES[4]), abs=1e-5)


@pytest.mark.parametrize(("method", "kind"), [("reward", "llama"), ("dpo", "llama"), ("dpo", "t5")])
@pytest.mark.parametrize("as_file", [False, True])
def test_longer_accuracy_is_measured_before_any_cut(method, kind, as_file):
    rows = [
        {"prompt": " the cat" * 5, "chosen": " good" * (6 + number), "rejected": " bad" * 9} for number in range(7)
    ] + [{"prompt": " a", "chosen": " very good", "rejected": " bad"}]
    data = commands.jsonl(rows) if as_file else rows
    options = {"train_dataset": data, "eval_dataset": data}
    (trainer := online.METHODS[method](online.base(kind), options, max_length=5, max_steps=2, logging_steps=2)).train()
    assert check_data(task=method, model="base", data=data, max_length=5).longer_is_chosen == 4 / 8
    assert [*tiny.logged(trainer, "longer_accuracy"), trainer.evaluate()["eval_longer_accuracy"]] == [4 / 8] * 2
