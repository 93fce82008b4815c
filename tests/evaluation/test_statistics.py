"""The report's numbers against values worked out by hand, from a scorer that reads each score off its text."""

import math
import re
from itertools import product

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from hf_rlhf_trainers import evaluate_rewards
from hf_rlhf_trainers.evaluation.calibration import best_temperature, calibration
from hf_rlhf_trainers.evaluation.significance import difference_interval, share_interval, sign_flip_p_value


def told(texts):
    return [float(re.search(r"=(\S+)", text)[1]) for text in texts]


def said(*scores):
    return [f" ={score}" for score in scores]


def pair(prompt, chosen, rejected, **columns):
    return {"prompt": prompt, "chosen": f" ={chosen}", "rejected": f" ={rejected}", **columns}


def results(rows, **options):
    return evaluate_rewards(told, rows, **options).results["models"]["told"]


def test_independent_pairs_have_wilsons_interval():
    # From Newcombe (1998), table 1.
    assert share_interval(np.arange(263) < 81, np.ones(263)) == approx([0.2553, 0.3662], abs=1e-4)
    assert share_interval(np.zeros(20), np.ones(20)) == approx([0, 0.1611], abs=1e-4)


def test_repeating_a_prompt_does_not_narrow_the_interval():
    rows = [pair(f"Q{number}", number % 4, 0.5) for number in range(20)]
    once, repeated = results(rows)["overall"], results(rows * 10)["overall"]
    assert (repeated["prompts"], repeated["comparisons"], repeated["accuracy"]) == (20, 200, 0.75)
    assert repeated["interval"] == approx(once["interval"])
    assert once["interval"] == approx([0.5313, 0.8881], abs=1e-4)


def test_texts_without_a_prompt_are_not_one_prompt():
    rows = [{"chosen": f"a{number} =1", "rejected": "b =0"} for number in range(5)]
    assert results(rows)["overall"]["prompts"] == 5


def test_intervals_cover_the_truth_when_a_prompts_comparisons_go_together():
    generator, covered = np.random.default_rng(0), np.zeros(2)
    for _ in range(600):
        counts = generator.choice([1, 6, 28], 60)
        first, second = (generator.binomial(counts, generator.beta(each, 1 - each, 60)) for each in (0.7, 0.6))
        intervals = np.array([share_interval(first, counts), difference_interval(first - second, counts)])
        covered += (intervals[:, 0] <= [0.7, 0.1]) & (intervals[:, 1] >= [0.7, 0.1])
    assert covered / 600 == approx([0.95, 0.95], abs=0.03)


@pytest.mark.parametrize("leads", [[3, -1, 0, 2, 2, 6, -2], [1] * 9 + [-1], [1, -1], [0, 0], [4]])
def test_the_p_value_counts_all_changes_of_sign(leads):
    totals = [abs(np.dot(signs, leads)) for signs in product((1, -1), repeat=len(leads))]
    assert sign_flip_p_value(np.array(leads)) == approx(np.mean(np.array(totals) >= abs(sum(leads))))


def test_models_are_compared_prompt_by_prompt():
    rows = [pair(f"Q{number}{'!' * (number < 7)}", 1 if number < 50 else -1, 0) for number in range(100)]

    def worse(texts):
        return [-score if "!" in text else score for text, score in zip(texts, told(texts), strict=True)]

    # Their own intervals overlap widely, but all seven prompts on which they differ go one way.
    (found,) = evaluate_rewards([worse, told], rows).results["differences"]
    assert (found["model"], found["baseline"], found["significant"]) == ("told", "worse", True)
    assert (found["difference"], found["p_value"]) == approx((0.07, 2 / 2**7))
    assert found["interval"] == approx(7 / 102 + np.array([-1.96, 1.96]) * math.sqrt(9 - 49 / 102) / 102, abs=1e-5)
    report = evaluate_rewards([worse, told], rows[6:] * 20)
    assert report.results["differences"][0]["p_value"] == approx(1)
    assert "within noise" in str(report)


def test_rankings_and_groups():
    rows = [
        {"prompt": "A", "responses": said(3, 1, 2), "kind": 1.0},
        {"prompt": "B", "responses": said(5, 5, 0), "scores": [2, 1, 1], "kind": "1"},
        {"prompt": "C", "responses": said(0, 1), "scores": [7, 7], "kind": "all tied"},
        pair("D", 0, 1),
    ]
    found = results(rows, group_by="Kind")
    assert (found["overall"]["accuracy"], found["overall"]["top1_accuracy"]) == approx((3 / 6, 1.5 / 3))
    assert {name: each["accuracy"] for name, each in found["groups"].items()} == approx({"1": 3 / 5, "(none)": 0})


def test_calibration():
    sure, unsure = math.log(0.92 / 0.08), math.log(0.62 / 0.38)
    found = calibration(np.array([sure, sure, sure, -sure, unsure, 0]))
    assert found["log_loss"] == approx(-math.log(0.92**3 * 0.08 * 0.62 * 0.5) / 6)
    assert found["ece"] == approx((4 * 0.17 + 0.38 + 0) / 6)
    # Three wins in four are odds of 3.
    scaled = calibration(np.array([1000.0, 1000, 1000, -1000]))
    assert (scaled["log_loss"], scaled["temperature"]) == approx((250, 1000 / math.log(3)))
    assert scaled["at_temperature"]["ece"] == approx(0, abs=1e-9)
    assert [best_temperature(np.array(gaps)) for gaps in ([1.0, 2.0], [1.0, -2.0], [0.0])] == [None] * 3


def test_a_model_that_counts_characters_is_all_length_bias():
    sides = [("long", "x"), ("longer", "x"), ("x", "long"), ("a", "b")]
    rows = [{"prompt": "Q" * (9 - at), "chosen": chosen, "rejected": other} for at, (chosen, other) in enumerate(sides)]
    (found,) = evaluate_rewards(lambda texts: list(map(len, texts)), rows).results["models"].values()
    parts = [found["length"][name] for name in ("better_is_longer", "better_is_shorter", "same_length")]
    assert [(each["comparisons"], each["accuracy"]) for each in parts] == [(2, 1), (1, 0), (1, 0)]
    assert found["overall"]["longer_accuracy"] == 0.5
    assert found["length"]["correlation_within_prompts"] == approx(1)


def benchmark_row(subset, id_, chosen, rejected):
    counts = {"num_correct": len(chosen), "num_incorrect": len(rejected), "total_completions": len(chosen + rejected)}
    sides = {"chosen": said(*chosen), "rejected": said(*rejected)}
    return {"id": id_, "prompt": f"{subset} {id_}", **sides, **counts, "subset": subset, "models": ["human"]}


BENCHMARK = [
    benchmark_row("Math", "1", [2], [1, 0, -1]),
    benchmark_row("Math", "2", [2], [3, 0, 0]),
    benchmark_row("Math", "3", [2], [2, 2, 0]),  # A third of a point.
    benchmark_row("Focus", "4", [1], [0, 0, 0]),
    benchmark_row("Ties", "ref:0", [5], [2, 0]),  # Leads by 3.
    benchmark_row("Ties", "tied:0", [5, 4], [2, 1]),  # Leads by 2, with a spread of 1.
    benchmark_row("Ties", "ref:1", [1], [2]),  # -1
    benchmark_row("Ties", "tied:1", [6, 5, 4], [1]),  # 3 and 2
    benchmark_row("Ties", "ref:2", [1], [0]),  # 1
    benchmark_row("Ties", "tied:2", [3, 3], [0]),  # 3 and 0
    benchmark_row("Ties", "tied:3", [3, 0], [0]),  # 0, and it has no partner.
]


def test_rewardbench2():
    found = results(BENCHMARK)["rewardbench2"]
    margin = (math.tanh(2 / 1 - 1) + math.tanh(-1 / 2 - 1) + 1) / 3
    ties = 0.3 * 2 / 3 + 0.3 * 3 / 4 + 0.2 * 3 / 3 + 0.2 * 2 / 3 + 0.01 * margin
    assert found["subsets"] == approx({"Math": 4 / 9, "Focus": 1, "Ties": ties})
    assert found["score"] == approx((4 / 9 + 1 + ties) / 3)


def test_ties_without_partners_are_left_out_aloud(notices):
    found = results(BENCHMARK[:5])["rewardbench2"]
    assert (found["subsets"]["Ties"], found["score"]) == (None, approx((4 / 9 + 1) / 2))
    assert ["leaves out Ties" in notice for notice in notices()] == [True]


def test_mistakes_are_each_rows_worst_comparison_with_all_its_columns():
    rows = [pair("A", 1, 0), pair("B", 0, 1, mistake="mine"), {"prompt": "C", "responses": said(1, 0, 4), "id": 7}]
    first, second = evaluate_rewards(told, rows).mistakes
    expected = {"model": "told", "row": "data, row 2", "confidence": approx(1 / (1 + math.exp(-4))), "prompt": "C"}
    expected |= {"chosen": " =0", "rejected": " =4", "chosen_score": 0, "rejected_score": 4}
    assert first == {**rows[2], "mistake": expected}
    assert (second["mistake"], second["mistake_"]["row"]) == ("mine", "data, row 1")


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "Q", "predict": " =0", "responses": said(0, 6, 3)}],
        [{"prompt": "Q", "predict": each} for each in said(0, 6, 3)],
        [{"prompt": "Q", "completion": each} for each in said(0, 6, 3)],
    ],
)
def test_samples_are_no_ranking_and_still_have_a_best_of_n(rows):
    found = results(rows)
    assert (found["overall"], found["calibration"]) == (None, None)
    assert [each["score"] for each in found["best_of_n"]] == approx([3, 5, 6])


def test_best_of_n_also_gives_the_label_of_the_pick():
    found = results([{"prompt": "Q", "responses": said(0, 6, 3), "scores": [9, 0, 3]}])
    assert [each["label"] for each in found["best_of_n"]] == approx([4, 1, 0])
