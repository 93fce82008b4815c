"""Which rows share a prompt, and which of their responses is the better."""

import pytest
from pytest import approx  # noqa: PT013

from hf_rlhf_trainers import RewardArguments, RewardScorer, RewardTrainer, evaluate_rewards
from hf_rlhf_trainers.data.errors import DataError
from hf_rlhf_trainers.data.predictions import with_columns

from .. import tiny
from .test_statistics import pair, results, said, told

SKY = {"prompt": "The sky is", "responses": [" green.", " blue."]}


def chat(question, answer):
    return [
        {"role": role, "content": text} for role, text in [("system", "Hi"), ("user", question), ("assistant", answer)]
    ]


def overall(scorer, rows, **options):
    return next(iter(evaluate_rewards(scorer, rows, **options).results["models"].values()))["overall"]


@pytest.mark.parametrize(
    ("row", "prompts"),
    [
        (lambda n: {"chosen": f"Review:\nfilm {n} is great", "rejected": f"Review:\nmovie {n} bad"}, 6),
        (lambda n: {"chosen": f"Say:\nFilm {n} is good", "rejected": f"Say:\nFilm {n} is bad"}, 6),
        (lambda n: {"chosen": f"What of film {n % 2}? a{n}", "rejected": f"What of film {n % 2}? b{n}"}, 2),
        (lambda n: {"prompt": "Q", "chosen": f"a long answer, {n}", "rejected": f"the other one, {n}"}, 1),
        (lambda n: {"chosen": chat(f"a{n}", "x"), "rejected": chat(f"b{n}", "y")}, 6),
        (lambda n: {"chosen": chat("Q", f"a{n}"), "rejected": chat("Q", f"b{n}")}, 1),
        (lambda n: {"chosen_ids": [3, 10 + n], "rejected_ids": [3, 20 + n]}, 6),
        (lambda n: {"prompt_ids": [3], "chosen_ids": [5, 6, 10 + n], "rejected_ids": [20 + n, 7, 8]}, 1),
    ],
)
def test_only_a_given_prompt_or_a_long_common_start_joins_rows(row, prompts):
    scorer = RewardScorer(tiny.reward_model(), tiny.tokenizer())
    assert overall(scorer, [row(number) for number in range(6)] * 2)["prompts"] == prompts


@pytest.fixture
def rater():
    rows = [SKY | {"facts": [1, 5], "tone": [2, 2]}]
    arguments = tiny.arguments(RewardArguments, attributes=["facts", "tone"], attribute_weights="facts=1,tone=-2")
    RewardTrainer(tiny.saved(tiny.language_model()), arguments, train_dataset=rows).save_model("rater")
    return "rater"


def test_rated_responses_rank_as_in_training(rater):
    ids = {"responses_ids": [[5, 6], [5, 7]]}
    for row in (SKY | {"facts": [1, 5]}, SKY | {"ratings": [{"tone": 5}, {"tone": 1}]}, ids | {"facts": [1, 5]}):
        expected = RewardTrainer(rater, tiny.arguments(), eval_dataset=[row]).evaluate()["eval_accuracy"]
        report = evaluate_rewards(rater, [row])
        ((worse, better),) = report.scores[rater]
        assert report.results["models"][rater]["overall"]["accuracy"] == expected == (better > worse)

    rows = [{"prompt": "Q", "response": text, "facts": 1, "tone": tone} for tone, text in enumerate(said(1, 0))]
    assert overall([told, rater], rows)["accuracy"] == 1
    assert overall([told, rater], rows, attribute_weights="tone=1")["accuracy"] == 0
    with pytest.raises(DataError, match=r"row 0: the models weight its ratings differently.*`scores`"):
        evaluate_rewards([rater, RewardScorer.from_pretrained(rater, attribute_weights="tone=1")], rows)


@pytest.mark.parametrize(
    "ratings",
    [{"ratings": [{"a": None}, {"a": 5}]}, {"ratings": {"a": [1, 5]}}, {"helpfulness": [1, 5]}, {"Rating": "[1, 5]"}],
)
def test_ratings_that_no_model_weights_need_scores(ratings):
    row = {"prompt": "Q", "responses": said(0, 1), **ratings}
    with pytest.raises(DataError, match=r"row 0: .* add `scores`"):
        results([row])
    assert results([row | {"scores": [1, 5]}])["overall"]["accuracy"] == 1


def test_numbers_that_may_be_ratings_are_passed_over_aloud(notices):
    row = {"prompt": "[1]", "responses": said(0, 1), "facts": [1, 5], "models": ["a", "b"], "id": 3}
    assert results([row])["overall"]["accuracy"] == 0
    assert ["best first, ignoring `facts`" in notice for notice in notices()] == [True]


def test_single_rated_rows_are_compared_within_their_prompt(notices):
    given = [("A", 2, 4, "x"), ("B", 0, 3, "y"), ("A", 1, 0, "x"), ("B", 1, 1, "y"), ("A", 3, 2, "y"), ("C", 0, 0, "x")]
    rows = [
        {"prompt": prompt, "response": f" ={score}", "helpfulness": rating, "verbosity": 2, "kind": kind}
        for prompt, score, rating, kind in [*given, ("B", 9, None, "y")]
    ]
    rows[-1]["verbosity"] = None
    report = evaluate_rewards(told, rows, group_by="kind", output_dir="out")
    found = report.results["models"]["told"]
    assert [found["overall"][name] for name in ("comparisons", "prompts", "accuracy", "top1_accuracy")] == [
        4,
        2,
        0.5,
        0,
    ]
    assert {name: (each["accuracy"], each["top1_accuracy"]) for name, each in found["groups"].items()} == {
        "x": (1, 1),
        "y": (0, 0),
    }
    mistakes = [
        (row["mistake"]["row"], row["mistake"]["rejected_row"], row["mistake"]["rejected"]) for row in report.mistakes
    ]
    assert mistakes == [("data, row 0", "data, row 4", " =3"), ("data, row 1", "data, row 3", " =1")]
    (notice,) = notices()
    assert "helpfulness=0.5, verbosity=0.5" in notice and "2 of 4 comparisons" in notice


def test_a_row_without_completions_is_left_out_aloud(notices):
    completions = [{"response": f"={n}", "annotations": {"honesty": {"Rating": str(n)}}} for n in (1, 2)]
    rows = [{"instruction": "A", "completions": []}, {"instruction": "B", "completions": completions}]
    report = evaluate_rewards(lambda chats: told(each[-1]["content"] for each in chats), rows)
    assert list(report.scores.values()) == [[[], [1, 2]]]
    assert ["1 of 2 rows have no completions" in notice for notice in notices()] == [True]


def test_only_a_users_own_scores_label_predictions():
    line = {"prompt": "Q", "predict": " =0", "responses": said(0, 6, 3)}
    report = evaluate_rewards(told, [line | {"scores": [9, 0, 3]}])
    assert [each["label"] for each in report.results["models"]["told"]["best_of_n"]] == approx([4, 1, 0])
    assert str(report).splitlines()[-1].split()[-3:] == ["4.000", "1.000", "0.000"]
    of_the_input = with_columns(
        line, {"prompt": "Q", "responses": list("abc"), "scores": [1, 2, 3], "rating": [1, 2, 3]}
    )
    for other in (line | {"score": 9, "scores": [9, 0, 3]}, of_the_input):
        assert results([other])["overall"] is None


def test_top1_is_shown_for_rankings_and_not_for_a_tie():
    rows = [pair("A", 1, 0), pair("B", 1, 1)]
    assert "Top-1" not in str(evaluate_rewards(told, rows))
    assert "Top-1" in str(evaluate_rewards(told, [*rows, {"prompt": "C", "responses": said(2, 1, 0)}]))
