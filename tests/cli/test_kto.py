"""`hf-rlhf kto`, and the check of its data."""

import json
from pathlib import Path

from hf_rlhf_trainers import check_data

from .. import commands, online, tiny
from ..trainers.test_kto import feedback


def test_it_trains_evaluates_and_predicts():
    assert commands.train("kto", "--eval_split", 3, "--do_predict", "--beta", 0.2, rows=feedback()) == 0
    assert json.loads(Path("out/eval_results.json").read_text())["eval_loss"] != 0.5
    assert [list(row) for row in commands.lines(Path("out/generated_predictions.jsonl").read_text())] == [["score"]] * 3


def test_the_check_reads_labels_pairs_and_token_ids():
    rows = [{"prompt": " a", "completion": " cat", "up": up} for up in ("no", "maybe")]
    rows += [{"prompt_ids": [5], "completion_ids": [6], "up": 1}]
    report = check_data("kto", online.base(), rows, columns="label=up")
    assert (report.layouts, report.unread_columns) == ({"prompt + completion + label": 1, "tokenised": 1}, [])
    assert ["row 1: `label` holds 'maybe'" in error for error in report.errors] == [True]
    assert report.examples["row 0"] == "bad:       a⟦ cat</s>⟧"
    assert check_data("kto", "base", tiny.pairs(4)).usable_rows == 4
