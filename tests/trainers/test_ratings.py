"""A reward model that learns ratings, and rows with weights."""

import math
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from peft import AutoPeftModelForSequenceClassification
from torch.nn.functional import softplus
from transformers import AutoModelForSequenceClassification

from hf_rlhf_trainers import DataError, DPOTrainer, RewardTrainer, check_data
from hf_rlhf_trainers.models.export import export_model

from .. import commands, rated, tiny
from ..distributed import backends
from ..rated import HELPSTEER, MIXED, NAMES, ULTRAFEEDBACK, helpsteer, ultrafeedback
from ..simulated_device import recording_waits, simulated_device

NAN = math.nan
# `MIXED` by hand: each text's ratings, and each comparison, with the row's weight.
RATED = {
    " the cat sat": ([4, 1], 2),
    " the cat flew over": ([0, NAN], 0.5),
    " a hill good": ([3, NAN], 0),
    " a hill bad": ([1, 2], 0),
    " a tree on": ([1, 3], 1),
    " a tree very bad": ([2, NAN], 1),
    " not a mat": ([NAN, 2.5], 1),
    " the mat quite": ([2, NAN], 4),
    " the mat not": ([1, NAN], 4),
}
COMPARED = [
    (" a dog ran", " a dog flew today", 3),
    (" a bird flew", " a bird sat on", 1),
    (" a bird flew", " a bird ran", 1),
    (" a tree very bad", " a tree on", 1),  # By style, on which both are rated.
    (" the mat quite", " the mat not", 4),
]


def stock(model, text):
    return model(input_ids=torch.tensor([[*tiny.tokenizer().encode(text), tiny.EOS]])).logits[0]


def naive_loss(model, pairwise_weight):
    errors = [
        (weight, (stock(model, text)[index] - rating) ** 2)
        for text, (ratings, weight) in RATED.items()
        for index, rating in enumerate(ratings)
        if not math.isnan(rating)
    ]
    gaps = ((weight, stock(model, better) - stock(model, worse)) for better, worse, weight in COMPARED)
    pairs = [(weight, softplus(0.5 * gap[1] - 2 * gap[0])) for weight, gap in gaps]
    regression, pairwise = (sum(w * loss for w, loss in each) / sum(w for w, _ in each) for each in (errors, pairs))
    return regression + pairwise_weight * pairwise


def first_step(rows, model, batch_size=8, **settings):
    recorder, accumulation = tiny.GradientRecorder(), math.ceil(len(rows) / batch_size)
    settings |= {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
    (trainer := rated.trainer(rows, model, {"callbacks": [recorder]}, **settings)).train()
    return trainer, recorder.steps[0]


def read(rows, **settings):
    """The attributes, and the first batch."""
    trainer = rated.trainer(rows, **settings)
    return tuple(trainer.model.config.id2label.values()), next(iter(trainer.get_train_dataloader()))


def assert_ratings(batch, expected):
    torch.testing.assert_close(batch["responses_ratings"], torch.tensor(expected, dtype=torch.float32), equal_nan=True)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("llama", {"batch_size": 2, "pairwise_loss_weight": 0.3}),
        ("llama", {"batch_size": 3, "pairwise_loss_weight": 0, "fast_path": False}),
        pytest.param("llama", {"batch_size": 4, "max_tokens_per_forward": 16}, marks=pytest.mark.exhaustive),
        *(pytest.param(kind, {}, marks=pytest.mark.exhaustive) for kind in ("bert", "gpt2", "bloom", "qwen3_5_text")),
    ],
)
def test_a_step_is_the_weighted_mean_over_ratings_plus_that_over_comparisons(kind, settings):
    model = tiny.reward_model(kind, num_labels=2)
    loss = naive_loss(model, settings.get("pairwise_loss_weight", 1))
    expected = tiny.gradients(model, loss)
    model.zero_grad()
    trainer, found = first_step(MIXED, model, attribute_weights="style=2, facts=-0.5", **settings)
    assert tiny.relative_error(found, expected) < 1e-4
    assert tiny.logged(trainer) == pytest.approx([loss.item()], rel=1e-3)
    assert kind != "llama" or trainer.compute_path.fast == settings.get("fast_path", True)


def test_a_pairs_weight_is_so_many_copies_and_counts_only_if_it_is_asked_for():
    pairs = tiny.pairs(3)
    weighted = [row | {"weight": weight, "rating": 3} for row, weight in zip(pairs, (2, 0, None), strict=True)]
    runs = [(weighted, {"weight_column": "weight"}), ([pairs[0], pairs[0], pairs[2]], {}), (weighted, {}), (pairs, {})]
    asked, copied, unasked, plain = (first_step(rows, tiny.reward_model(), 2, **each)[1] for rows, each in runs)
    assert tiny.relative_error(asked, copied) < 1e-5
    assert tiny.relative_error(unasked, plain) == 0


def test_evaluation_reports_each_attribute_and_predictions_name_them():
    settings = {"attribute_weights": [2, -0.5], "per_device_eval_batch_size": 3, "max_tokens_per_forward": 12}
    trainer = rated.trainer(**settings)
    metrics, model = trainer.evaluate(MIXED), trainer.model
    outputs = torch.stack([stock(model, text) for text in RATED]).detach().numpy()
    ratings = np.array([each for each, _ in RATED.values()])
    assert metrics["eval_loss"] == pytest.approx(naive_loss(model, 1).item(), rel=1e-4)
    assert metrics["eval_rating_loss"] == pytest.approx(np.nanmean((outputs - ratings) ** 2), rel=1e-4)
    for name, found, given in zip(NAMES, outputs.T, ratings.T, strict=True):
        found, given = found[~np.isnan(given)], given[~np.isnan(given)]
        assert metrics[f"eval_{name}_mae"] == pytest.approx(np.abs(found - given).mean(), rel=1e-4)
        assert metrics[f"eval_{name}_correlation"] == pytest.approx(np.corrcoef(found, given)[0, 1], abs=1e-4)

    single, pair = (predictions := trainer.predict([{"text": " the cat sat"}, MIXED[2]])).rows
    assert single["attributes"] == pytest.approx(dict(zip(NAMES, outputs[0], strict=True)), abs=1e-5)
    assert single["score"] == pytest.approx(outputs[0] @ [2, -0.5], abs=1e-5)
    assert pair["attributes"][1]["facts"] == pytest.approx(stock(model, " a dog flew today")[1].item(), abs=1e-5)
    assert "test_style_mse" not in predictions.metrics
    assert "eval_loss" in trainer.evaluate(MIXED[:2])  # Which has no comparison.


@pytest.mark.parametrize("form", ["list", "csv", "arrow", "stream"])
def test_helpsteer_needs_no_option(form):
    rows = helpsteer(2)
    rows[0]["coherence"] = None
    table = datasets.Dataset.from_list(rows)
    table.to_csv("rows.csv")
    sources = {"list": rows, "csv": "rows.csv", "arrow": table, "stream": table.to_iterable_dataset()}
    names, batch = read(sources[form], max_steps=1)
    expected = dict(zip(HELPSTEER, ([0, 1], [1, 2], [NAN, 3], [3, 4], [4, 0]), strict=True))
    assert names == HELPSTEER
    assert_ratings(batch, np.array(list(expected.values())).T.tolist())


@pytest.mark.parametrize("form", ["jsonl", "arrow"])
def test_ultrafeedback_needs_no_option(form, notices):
    rows = [ultrafeedback("1-11", "5545", "3-33"), ultrafeedback(), ultrafeedback("2222", "----")]
    names, batch = read(commands.jsonl(rows) if form == "jsonl" else datasets.Dataset.from_list(rows))
    assert names == ULTRAFEEDBACK
    assert_ratings(batch, [[1, NAN, 1, 1], [2] * 4, [5, 5, 4, 5], [NAN] * 4, [3, NAN, 3, 3]])
    assert batch["ranks"].tolist() == [[2, 0, 1], [0, 0, -100]]
    chat = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "the"}]
    assert (
        tiny.tokenizer()
        .decode(batch["input_ids"][0])
        .startswith(tiny.tokenizer().apply_chat_template(chat, tokenize=False).strip())
    )
    assert "1 of 3 rows dropped because it has no completions" in "".join(notices())


def test_dpo_ranks_ultrafeedback_by_its_mean_rating():
    rows = [ultrafeedback(), ultrafeedback("2222", "1-51")]
    (row,) = DPOTrainer(tiny.saved(tiny.language_model()), tiny.arguments(), train_dataset=rows).train_dataset
    assert row["scores"] == [-1, 0]


def test_ratings_that_are_not_learnt_are_named(notices):
    model = rated.trainer(helpsteer(), attributes=["verbosity", "helpfulness", "coherence"]).model
    rated.trainer(helpsteer(), model)
    assert "have correctness, complexity, which the model does not learn" in notices()[-1]
    assert rated.trainer(MIXED[5:6]).model.config.num_labels == 1  # As before there were attributes.
    assert "have ratings, which the model does not learn" in notices()[-1]


def test_a_mix_has_the_attributes_of_all_its_sources():
    names, batch = read([commands.jsonl(helpsteer(1), "a.jsonl"), commands.jsonl([ultrafeedback("1234")], "b.jsonl")])
    assert names == (*HELPSTEER, *ULTRAFEEDBACK[1:])
    assert_ratings(batch, [[0, 1, 2, 3, 4, NAN, NAN, NAN], [1, NAN, NAN, NAN, NAN, 2, 3, 4]])


@pytest.mark.parametrize(
    ("rows", "attributes", "names", "expected"),
    [
        ([{"text": "a", "Rating": "4,5"}, {"text": "b", "Rating": NAN}], None, ("rating",), [[4.5]]),
        (
            [{"text": "a", "ratings": {"x": 1}}, {"text": "b", "ratings": '{"y": 2}'}],
            None,
            ("x", "y"),
            [[1, NAN], [NAN, 2]],
        ),
        ([{"input_ids": [5, 6], "reward": 2}], ["reward"], ("reward",), [[2]]),
        ([{"chosen": "a", "rejected": "b", "score_chosen": 8, "score_rejected": 3}], "score", ("score",), [[8], [3]]),
        ([ultrafeedback("1234")], ["overall_score,honesty"], ("overall_score", "honesty"), [[7.5, 2]]),
    ],
)
def test_other_ways_to_write_ratings(rows, attributes, names, expected):
    found, batch = read(rows, attributes=attributes)
    assert found == names
    assert_ratings(batch, expected)


def test_rows_that_one_trainer_has_tokenised_serve_another():
    encoded = list(rated.trainer().train_dataset)
    _, batch = read(encoded, attributes=NAMES, weight_column="w")
    torch.testing.assert_close(batch, read(MIXED)[1], equal_nan=True)


@pytest.mark.parametrize(
    ("kind", "way"),
    [
        ("llama", "full"),
        ("llama", "adapter"),
        *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in [("bert", "adapter"), ("llama", "trainable")]),
    ],
)
def test_resuming_changes_nothing_and_the_save_is_a_stock_classifier_with_named_labels(kind, way):
    base = tiny.saved(tiny.language_model(kind))

    def build(model=base, **settings):
        options = {"peft_config": tiny.lora()} if way == "adapter" and model == base else {}
        return rated.trainer(MIXED, model, options, save_only_trainable=way == "trainable", **settings)

    settings = {"attribute_weights": {"facts": 3}, "save_strategy": "steps", "save_steps": 1}
    (whole := build(**settings)).train()
    (resumed := build(**settings, output_dir="again")).train("out/checkpoint-1")
    assert tiny.relative_error(tiny.weights(resumed.model), tiny.weights(whole.model)) == 0
    with pytest.raises(ValueError, match="predicts style, facts"):
        build(attributes=NAMES[::-1]).train("out/checkpoint-1")
    whole.save_model("saved")
    expected = stock(whole.model.eval(), " the cat")
    if way == "adapter":
        adapter = AutoPeftModelForSequenceClassification.from_pretrained("saved", num_labels=2)
        torch.testing.assert_close(stock(adapter, " the cat"), expected)
    if way != "full":
        export_model("saved", "plain")
    model = AutoModelForSequenceClassification.from_pretrained("saved" if way == "full" else "plain")
    assert (model.config.id2label, model.config.problem_type) == (dict(enumerate(NAMES)), "regression")
    torch.testing.assert_close(stock(model, " the cat"), expected)

    (row,) = RewardTrainer("saved", tiny.arguments()).predict([{"text": " the cat"}]).rows
    assert row["score"] == pytest.approx(3 * expected[1].item(), abs=1e-5)


def test_ratings_do_not_make_the_host_wait():
    with simulated_device():
        trainer, counted = rated.trainer(use_cpu=False), []
        step = trainer.training_step

        def counted_step(*given):
            with recording_waits() as waits:
                loss = step(*given)
            counted.append(waits)
            return loss

        trainer.training_step = counted_step
        trainer.train()
        assert "eval_style_mse" in trainer.evaluate(MIXED)
    assert [wait for wait in counted[1] if wait.startswith("hf_rlhf_trainers")] == []


def test_the_router_loss_counts_in_a_step_without_comparisons():
    losses = [
        tiny.logged(first_step(helpsteer(4), tiny.config("mixtral"), router_aux_loss_coef=each)[0])[0]
        for each in (0, 1)
    ]
    assert losses[1] - losses[0] > 1.9  # Each token has two experts, so that loss is at least 2.


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (helpsteer(), {"attributes": ["helpfulnes"]}, "No row of train_dataset has 'helpfulnes', which attributes"),
        (tiny.pairs(), {"weight_column": "w"}, "No row of train_dataset has 'w', which weight_column"),
        (helpsteer(), {"attributes": ["coherence"] * 2}, "different names"),
        (helpsteer(), {"attribute_weights": [1, 2]}, "a number for each of helpfulness, "),
        (helpsteer(), {"attribute_weights": "tone=1"}, "names 'tone', but the attributes are helpfulness"),
        (tiny.pairs(), {"attribute_weights": [1]}, "has no attributes"),
        (tiny.pairs(), {"pairwise_loss_weight": 0}, "there are no attributes"),
        (helpsteer(), {"pairwise_loss_weight": 0, "margin": 1}, "margin would have no effect"),
        (helpsteer(), {"options": {"compute_loss_func": max}}, "cannot be used with ratings"),
        (MIXED, {"options": {"data_collator": list}}, "default collator"),
        (helpsteer(), {"model": tiny.reward_model()}, "num_labels=5; this one has num_labels=1"),
        (helpsteer(), {"model": tiny.config("lfm2")}, "on ratings needs an AutoModelForSequenceClassification"),
        ([*helpsteer(1), {"text": "a", "verbosity": "high"}], {}, "row 1: `verbosity` holds 'high'"),
        ([{"chosen": "a", "rejected": "b", "x": 3}], {"attributes": ["x"]}, "a rating for each of the 2 responses"),
        ([{"chosen": "a", "rejected": "b", "w": -1}], {"weight_column": "w"}, "a weight of 0 or more"),
        ([{"instruction": "a", "completions": ["b"]}], {}, "dicts with `response` and `annotations`"),
    ],
)
def test_what_cannot_work_is_refused(rows, settings, message):
    with pytest.raises((ValueError, DataError), match=message):
        rated.trainer(rows, **settings)


def test_check_counts_the_ratings():
    base, rows = tiny.saved(tiny.language_model()), [ultrafeedback("1-11", "5545", "3-33"), ultrafeedback()]
    report = check_data("reward", base, rows)
    assert (report.ok, report.usable_rows, report.layouts) == (True, 1, {"UltraFeedback": 1})
    assert (report.ratings["helpfulness"], report.ratings["honesty"]) == ((3, 0, 1, 5, 3), (1, 2, 5, 5, 5))
    assert "honesty: 1 rated, 2 missing, from 5 to 5" in str(report)
    assert check_data("reward", base, MIXED, attributes=NAMES, weight_column="w").unread_columns == []


def test_the_command_trains_on_ratings():
    flags = ["--eval_split", 4, "--attributes", "verbosity", "coherence", "--attribute_weights", "-0.5", "1"]
    assert commands.train("reward", *flags, rows=helpsteer(12)) == 0
    config = AutoModelForSequenceClassification.from_pretrained("out").config
    assert config.attribute_weights == {"verbosity": -0.5, "coherence": 1}
    assert "eval_verbosity_correlation" in Path("out/eval_results.json").read_text(encoding="utf-8")


@pytest.mark.launch
@pytest.mark.parametrize(
    "backend", ["ddp", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("zero3", "fsdp2"))]
)
def test_two_ranks_equal_one_process(backend):
    tiny.saved(tiny.reward_model(num_labels=2))
    ((first, second),) = backends.on_ranks(backend, [rated.results])
    assert first == second == pytest.approx(rated.results(None), rel=1e-3)
