"""A model that has learnt ratings, wherever a reward model is used."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from hf_rlhf_trainers import RewardScorer
from hf_rlhf_trainers.cli import main

from .. import commands, online, rated, tiny

TEXTS = [" the cat sat", " a dog", " the cat ran", " a dog"]


@pytest.fixture
def outputs():
    """Saves a model whose reward is 2 * style - facts, and gives the stock class's outputs for the `TEXTS`."""
    rated.trainer(attribute_weights=[2, -1]).save_model("rated")
    stock, encode = AutoModelForSequenceClassification.from_pretrained("rated"), tiny.tokenizer().encode
    return torch.cat([stock(torch.tensor([[*encode(text), tiny.EOS]])).logits for text in TEXTS]).tolist()


def named(outputs):
    return [pytest.approx({"style": style, "facts": facts}, abs=1e-5) for style, facts in outputs]


def test_the_scorer_gives_the_attributes_or_their_weighted_sum(outputs):
    scorer = RewardScorer.from_pretrained("rated", batch_size=2)
    assert scorer.attribute_weights == {"style": 2, "facts": -1}
    assert scorer(TEXTS, return_attributes=True) == named(outputs)
    assert scorer(TEXTS) == pytest.approx([2 * style - facts for style, facts in outputs], abs=1e-5)
    assert scorer([]) == scorer([], return_attributes=True) == []
    other = RewardScorer(scorer.model, scorer.tokenizer, attribute_weights={"facts": 1})
    assert other(TEXTS) == pytest.approx([facts for _, facts in outputs], abs=1e-5)

    scorer.model.config.update({"normalize_reward": True, "mean": 1.0, "std": 2.0})
    assert scorer(TEXTS) == pytest.approx([(2 * style - facts - 1) / 2 for style, facts in outputs], abs=1e-5)
    with pytest.raises(ValueError, match="normalize_reward=False"):
        RewardScorer(scorer.model, scorer.tokenizer, attribute_weights=[1, 1])


def test_the_command_writes_both(outputs, capfd):
    data = commands.jsonl([{"text": TEXTS[0]}, {"chosen": TEXTS[1], "rejected": TEXTS[2]}])
    capfd.readouterr()
    assert main(["score", "--model", "rated", "--data", data, "--attribute_weights", "style=3"]) == 0
    single, pair = commands.lines(capfd.readouterr().out)
    assert [single["attributes"], *pair["attributes"]] == named(outputs[:3])
    assert [single["score"], pair["chosen"]] == pytest.approx([3 * style for style, _ in outputs[:2]], abs=1e-5)


def test_an_ordinary_classifier_is_still_no_reward_model():
    model = tiny.reward_model(num_labels=2, id2label={0: "style", 1: "facts"}, problem_type="regression")
    with pytest.raises(ValueError, match="must have one output, but this one has 2"):
        RewardScorer(model, tiny.tokenizer())
    with pytest.raises(ValueError, match="no trained reward head with one output"):
        RewardScorer.from_pretrained(tiny.saved(model))
    with pytest.raises(ValueError, match="no attributes"):
        RewardScorer(tiny.reward_model(), tiny.tokenizer())(TEXTS, return_attributes=True)


@pytest.mark.parametrize("method", ["grpo", pytest.param("ppo", marks=pytest.mark.exhaustive)])
def test_as_a_reward_function_it_is_a_head_with_the_summed_weights(method, outputs):
    model = AutoModelForSequenceClassification.from_pretrained("rated")
    summed = tiny.reward_model()
    summed.load_state_dict(model.state_dict() | {"score.weight": torch.tensor([[2.0, -1.0]]) @ model.score.weight})
    base, rewards = online.base(), []
    for name in ("rated", tiny.saved(summed, "summed")):
        (trainer := online.METHODS[method](base, {"reward_funcs": name}, max_steps=1)).train()
        rewards.append(tiny.logged(trainer, "reward"))
    assert len(rewards[0]) == 1
    assert rewards[0] == pytest.approx(rewards[1], abs=1e-4)


def test_weights_make_a_reward_of_an_ordinary_classifiers_labels():
    model = tiny.reward_model(num_labels=2, id2label={0: "NEGATIVE", 1: "POSITIVE"}).eval()
    logits = torch.cat([model(torch.tensor([[*tiny.tokenizer().encode(text), tiny.EOS]])).logits for text in TEXTS])
    scorer = RewardScorer.from_pretrained(tiny.saved(model), attribute_weights="POSITIVE=1,NEGATIVE=-1")
    assert scorer(TEXTS) == pytest.approx((logits[:, 1] - logits[:, 0]).tolist(), abs=1e-5)
