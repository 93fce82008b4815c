import json
import math
import statistics
from pathlib import Path

import evaluate
import pytest
import sacrebleu
import torch
from rouge_score.rouge_scorer import RougeScorer

from hf_rlhf_trainers.metrics.output_files import write_predictions
from hf_rlhf_trainers.metrics.ranking import RankingTally
from hf_rlhf_trainers.metrics.text import Bleu, Rouge


def test_ranking_metrics_by_hand_and_a_tie_is_not_a_win():
    tally = RankingTally()
    tally.add(torch.tensor([[3.0, 1.0], [2.0, 2.0]]), torch.tensor([[0, 1], [0, 1]]), torch.tensor([[9, 4], [5, 5]]))
    tally.add(torch.tensor([[0.0, 5.0, -100]]), torch.tensor([[1, 0, -100]]), torch.tensor([[8, 3, -100]]))
    assert tally.read() == pytest.approx(
        {
            "accuracy": 2 / 3,
            "longer_accuracy": 1 / 3,
            "margin": 7 / 3,
            "chosen_reward": 10 / 3,
            "rejected_reward": 1,
            "mean_reward": 13 / 6,
            "std_reward": statistics.pstdev([3, 1, 2, 2, 0, 5]),
            "min_reward": 0,
            "max_reward": 5,
        }
    )
    assert tally.read() == {}


def test_english_equals_the_reference_libraries():
    prediction, reference = "The cat, it's said, sat on 2 mats.", "A cat sat on the 2 old mats, it's said."
    texts = {"predictions": [prediction], "references": [reference]}
    expected = RougeScorer(["rouge1", "rouge2", "rougeL"]).score(reference, prediction)
    assert isinstance(Rouge(), evaluate.Metric)
    assert list(Rouge().compute(**texts).values()) == pytest.approx(
        [100 * score.fmeasure for score in expected.values()]
    )
    assert Bleu().compute(**texts)["bleu-4"] == pytest.approx(sacrebleu.corpus_bleu([prediction], [[reference]]).score)


def test_chinese_by_hand():
    texts = {"predictions": ["今天天气很好"], "references": ["今天天气很差"]}
    assert Rouge().compute(**texts) == pytest.approx({"rouge-1": 500 / 6, "rouge-2": 80, "rouge-l": 500 / 6})
    assert Bleu().compute(**texts)["bleu-4"] == pytest.approx(100 * (5 / 6 * 4 / 5 * 3 / 4 * 2 / 3) ** 0.25)


def test_an_empty_prediction_scores_zero():
    texts = {"predictions": [""], "references": ["a cat"]}
    assert set((Rouge().compute(**texts) | Bleu().compute(**texts)).values()) == {0}


def test_the_predictions_file_is_unescaped_json_lines_and_is_replaced_whole():
    path = Path("p.jsonl")
    write_predictions([{"predict": "你好\n\u2028"}, {"perplexity": math.inf}], path)
    with pytest.raises(TypeError):
        write_predictions([{"predict": "lost"}, {"predict": object()}], path)

    text = path.read_text(encoding="utf-8")
    assert "你好" in text
    assert text.endswith("\n")
    assert [json.loads(line) for line in text.splitlines()] == [{"predict": "你好\n\u2028"}, {"perplexity": None}]
    assert list(Path().iterdir()) == [path]
