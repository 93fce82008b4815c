"""`hf-rlhf evaluate` on tiny models, and the files that it writes."""

import json
import logging
import warnings
from pathlib import Path
from unittest import mock

import pytest
from markdown_it import MarkdownIt

from hf_rlhf_trainers import RewardScorer, RewardTrainer, evaluate_rewards
from hf_rlhf_trainers.cli import main
from hf_rlhf_trainers.evaluation import pictures
from hf_rlhf_trainers.evaluation import report as report_module

from .. import tiny
from ..commands import jsonl, lines
from .test_statistics import BENCHMARK, pair, said, told

ROWS = [row | {"topic": "ab"[number % 2]} for number, row in enumerate(tiny.pairs(12))]


@pytest.fixture
def judge():
    return tiny.saved(tiny.reward_model(), "judge")


def test_the_report_agrees_with_the_stock_model_and_with_the_trainer(judge, capsys):
    other = tiny.saved(model := tiny.reward_model(), "other")
    flags = ["--data", jsonl(ROWS), "--group_by", "topic", "--output_dir", "report"]
    assert main(["evaluate", "--model", judge, other, *flags]) == 0
    found = json.loads(Path("report/results.json").read_text())["models"]["other"]

    ids = [[*tiny.tokenizer().encode(row["prompt"] + row[side]), tiny.EOS] for row in ROWS for side in list(row)[1:3]]
    chosen, rejected = tiny.scores_alone(model, ids).view(-1, 2).T
    wins = (chosen > rejected).float()
    assert [found["groups"][name]["accuracy"] for name in "ab"] == pytest.approx(wins.view(-1, 2).mean(0).tolist())
    mistakes = [row for row in lines(Path("report/mistakes.jsonl").read_text()) if row.pop("mistake")["model"] == other]
    assert mistakes == [ROWS[at] for at in (chosen - rejected).argsort() if not wins[at]] != []
    metrics = RewardTrainer(other, tiny.arguments(), eval_dataset=ROWS).evaluate()
    ours = (found["overall"]["accuracy"], found["overall"]["longer_accuracy"], found["calibration"]["log_loss"])
    assert ours == pytest.approx(
        [metrics[f"eval_{name}"] for name in ("accuracy", "longer_accuracy", "loss")], abs=1e-5
    )

    assert "other against judge" in capsys.readouterr().out
    drawn = {file.name for file in Path("report").glob("*.png")}
    assert drawn == {"accuracy.png", "reliability.png", "score_by_length.png"}
    assert all(f"({name})" in Path("report/report.md").read_text() for name in drawn)


def test_the_benchmarks_own_rows_go_through_the_chat_template(judge):
    scorer, row = RewardScorer.from_pretrained(judge), BENCHMARK[0]
    answers, question = row["chosen"] + row["rejected"], {"role": "user", "content": row["prompt"]}
    own = {name: row[name] for name in ("prompt", "chosen", "rejected")}
    as_chat, as_text = evaluate_rewards(scorer, [row, own]).scores["judge"]
    assert as_chat == pytest.approx(
        scorer([[question, {"role": "assistant", "content": a}] for a in answers]), abs=1e-5
    )
    assert as_text == pytest.approx(scorer([row["prompt"] + answer for answer in answers]), abs=1e-5)


def test_token_ids_are_judged_too(judge):
    scorer = RewardScorer.from_pretrained(judge)
    report = evaluate_rewards(scorer, [{"chosen_ids": [5, 6, 7], "rejected_ids": [5, 6, 8, 9]}] * 2)
    assert report.scores["judge"][1] == pytest.approx(
        tiny.scores_alone(scorer.model, [[5, 6, 7], [5, 6, 8, 9]]).tolist(), abs=1e-5
    )
    assert report.results["models"]["judge"]["overall"]["prompts"] == 1


@pytest.mark.parametrize(
    ("rows", "flags", "status", "message"),
    [
        ([*ROWS, {"prompt": "Q", "chosen": "a", "rejected": None}], [], 1, "rows.jsonl, row 13: `rejected` holds None"),
        ([*ROWS, "{broken"], [], 1, "row 13"),
        (ROWS, ["--group_by", "topics"], 1, "no column 'topics' to group by; it has ['prompt', "),
        (tiny.completions(3), [], 1, "nothing to compare"),
        (ROWS, ["--model", "base"], 2, "base has no trained reward head"),
        (ROWS, ["--output_dir", "rows.jsonl/report"], 2, "cannot be written"),
    ],
)
def test_a_mistake_gets_one_line_before_any_score(judge, rows, flags, status, message, capsys, monkeypatch):
    tiny.saved(tiny.language_model())
    monkeypatch.setattr(RewardScorer, "score_ids", lambda *_: pytest.fail("It has begun to score."))
    assert main(["evaluate", "--model", judge, "--data", jsonl(rows), *flags]) == status
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("hf-rlhf evaluate: error: ") and message in last


def test_a_score_that_is_not_finite_names_its_row():
    with pytest.raises(ValueError, match="data, row 200: the score of told is not finite"):
        evaluate_rewards(told, [pair("Q", 1, 0)] * 200 + [pair("Q", "nan", 0)])


def test_users_text_stays_text():
    text = "_a_ | <b>x</b> ![i](u) `c` $\\frac{$ &amp; \\| \x1b[2J\n# h\n```\n<script>"
    rows = [{"prompt": text, "responses": [f"{each} {text}" for each in said(0, 1, 2)], text: text}]
    with warnings.catch_warnings(action="error", category=UserWarning):  # Such as for a glyph that the font lacks.
        report = evaluate_rewards({text: told, "模型": told}, rows, group_by=text, output_dir="out")
    written = Path("out/report.md").read_text(encoding="utf-8")
    tokens = MarkdownIt().enable("table").parse(written)
    inline = [child for token in tokens for child in token.children or ()]
    assert {token.type for token in inline} == {"text", "code_inline", "image"}
    assert {token.attrs["src"] for token in inline if token.type == "image"} == {
        f.name for f in Path("out").glob("*.png")
    }
    assert [token.tag for token in tokens if token.type == "heading_open"].count("h1") == 1
    assert "html_block" not in {token.type for token in tokens}
    assert text.replace("\x1b", "\\x1b").replace("\n", "\\n") in {token.content for token in inline}
    assert "\x1b" not in written + str(report)


def test_without_matplotlib_the_rest_is_written(monkeypatch, notices):
    monkeypatch.setattr(report_module, "find_spec", lambda _: None)
    evaluate_rewards(told, BENCHMARK, output_dir="out")
    assert sorted(file.name for file in Path("out").iterdir()) == ["mistakes.jsonl", "report.md", "results.json"]
    assert ".png" not in Path("out/report.md").read_text()
    assert ["matplotlib" in notice for notice in notices()] == [True]


def test_a_second_report_leaves_none_of_the_firsts_pictures():
    Path("out").mkdir()
    for name in ("accuracy", "reliability", "mine"):
        Path(f"out/{name}.png").touch()
    evaluate_rewards(told, [{"prompt": "Q", "completion": each} for each in said(0, 1)], output_dir="out")
    assert {file.stem for file in Path("out").glob("*.png")} == {"best_of_n", "score_by_length", "mine"}


def test_a_group_named_all_is_not_the_overall_line():
    found = evaluate_rewards(told, [pair("Q", 1, 0, kind="all")], group_by="kind").results
    assert [each.get_text() for each in pictures._accuracy(found).axes[0].get_yticklabels()] == ["all", '"all"']


def test_a_model_that_loads_twice_gives_its_notices_once(notices):
    names = [tiny.saved(tiny.reward_model(), name) for name in "ab"]
    load = RewardScorer.from_pretrained

    def with_notice(name):
        logging.getLogger("hf_rlhf_trainers.models").warning(f"Loaded {name}")
        return load(name)

    with mock.patch.object(RewardScorer, "from_pretrained", with_notice):
        evaluate_rewards(names, ROWS)
    assert sorted(notices()) == ["Loaded a", "Loaded b"]
    assert logging.root.manager.disable == logging.NOTSET
