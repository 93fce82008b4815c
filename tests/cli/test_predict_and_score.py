"""`hf-rlhf predict` and `hf-rlhf score`."""

import json
import sys
from pathlib import Path

import pytest
import torch

from hf_rlhf_trainers import AutoModelForCausalLMWithILQLHeads, AutoModelForCausalLMWithValueHead, RewardScorer
from hf_rlhf_trainers.cli import main
from hf_rlhf_trainers.data.chat.rendering import ensure_template

from .. import commands, launching, online, tiny
from ..commands import jsonl, lines


@pytest.fixture
def judge():
    return tiny.saved(tiny.reward_model(), "judge")


def predict(model, rows, *flags, output_dir="out"):
    common = ["--data", jsonl(rows), "--output_dir", output_dir, "--use_cpu", "--max_new_tokens", "6"]
    status = main(["predict", "--model", model, *common, *flags])
    return status or lines(Path(output_dir, "generated_predictions.jsonl").read_text(encoding="utf-8"))


def score(capsys, data, *flags):
    capsys.readouterr()
    assert main(["score", "--model", "judge", "--data", data, *flags]) == 0
    printed = capsys.readouterr()
    return lines(printed.out), printed.err.splitlines()[-1]


def generated(model, prompt):
    ids = torch.tensor([tiny.tokenizer().encode(prompt)])
    stops = tiny.tokenizer().convert_tokens_to_ids(["</s>", "<|end|>"])
    new = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, eos_token_id=stops)[
        0, ids.shape[1] :
    ]
    return tiny.tokenizer().decode(new, skip_special_tokens=True)


def test_predict_writes_what_generate_gives_and_its_metrics(capsys):
    model, rows = tiny.language_model(), tiny.completions(5)
    renamed = [{"question": row["prompt"], "answer": row["completion"]} for row in rows]
    found = predict(tiny.saved(model), renamed, "--columns", "prompt=question,completion=answer")
    expected = [(row["prompt"], generated(model, row["prompt"]), row["completion"]) for row in rows]
    assert [(row["prompt"], row["predict"], row["label"]) for row in found] == expected
    metrics = json.loads(Path("out/predict_results.json").read_text())
    assert {"predict_rouge-l", "predict_bleu-4", "predict_perplexity"} <= metrics.keys()

    assert predict("base", rows) == 2
    assert "holds earlier predictions" in capsys.readouterr().err
    assert main(["predict", "out/predict_config.yaml", "--data", jsonl(renamed), "--output_dir", "again"]) == 0
    assert lines(Path("again/generated_predictions.jsonl").read_text(encoding="utf-8")) == found


def test_predict_runs_a_quantised_model():
    found = predict(tiny.saved(tiny.language_model()), online.PROMPTS[:2], "--load_in_4bit")
    model = AutoModelForCausalLMWithValueHead.from_pretrained("base", load_in_4bit=True)
    assert [row["predict"] for row in found] == [generated(model, row["prompt"]) for row in online.PROMPTS[:2]]


def test_a_policys_values_are_not_silently_taken_for_rewards(notices):
    (trainer := online.ppo(max_steps=1)).train()
    trainer.save_model()
    RewardScorer.from_pretrained("out")
    assert ["is a policy" in notice for notice in notices()] == [True]


def test_predict_samples_by_its_seed():
    model, runs = tiny.saved(tiny.language_model()), enumerate(["1", "1", "2"])
    a, b, c = (predict(model, online.PROMPTS, "--top_p", "0.9", "--seed", seed, output_dir=str(n)) for n, seed in runs)
    assert a == b != c


def test_predict_lets_q_heads_steer():
    model = AutoModelForCausalLMWithILQLHeads.from_pretrained(tiny.saved(tiny.language_model())).eval()
    model.beta = 50.0
    found = [row["predict"] for row in predict(tiny.saved(model, "steered"), online.PROMPTS[:3])]
    assert found == [generated(model, row["prompt"]) for row in online.PROMPTS[:3]]
    assert found != [generated(model.pretrained_model, row["prompt"]) for row in online.PROMPTS[:3]]


@pytest.mark.parametrize(
    ("model", "rows", "flags", "status", "message"),
    [
        ("judge", online.PROMPTS, [], 2, "is a reward model"),
        ("base", [{"prompt": "a"}, {"prompt": 1}], [], 1, "row 2: `prompt` holds 1"),
        ("base", tiny.pairs(1), [], 1, "completion=chosen"),
        ("base", online.PROMPTS, ["--temperature", "0"], 2, "must be above 0"),
        ("base", online.PROMPTS, ["--top_k", "3", "--do_sample", "false"], 2, "--top_k is for sampling"),
        ("base", online.PROMPTS, ["--train_data", "x"], 2, "Did you mean --data?"),
    ],
)
def test_predict_refuses_in_one_line(model, rows, flags, status, message, judge, capsys):
    online.base()
    assert predict(model, rows, *flags) == status
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_score_gives_each_row_what_the_stock_classifier_gives(judge, capsys):
    def alone(*texts):
        ids = [[*tiny.tokenizer().encode(text), tiny.EOS] for text in texts]
        return [pytest.approx(each, abs=1e-4) for each in tiny.scores_alone(tiny.reward_model(), ids).tolist()]

    pairs = tiny.pairs(11)
    rows, summary = score(capsys, jsonl(pairs), "--batch_size", "1")
    sides = [alone(row["prompt"] + row["chosen"], row["prompt"] + row["rejected"]) for row in pairs]
    assert rows == [{"chosen": chosen, "rejected": rejected} for chosen, rejected in sides]
    assert f"wins {sum(row['chosen'] > row['rejected'] for row in rows) / 11:.1%}" in summary

    mixed = [{"text": "a cat"}, {"prompt": "a", "completion": " dog"}, {"prompt": "a", "responses": [" b", " c", " d"]}]
    cat, dog, *ranked = alone("a cat", "a dog", "a b", "a c", "a d")
    assert score(capsys, jsonl(mixed))[0] == [{"score": cat}, {"score": dog}, {"scores": ranked}]
    Path("texts.csv").write_text("review\na cat\n")
    assert score(capsys, "texts.csv", "--columns", "text=review")[0] == [{"score": cat}]


@pytest.mark.parametrize("form", ["text", "chat", "plain_chat", "rollout"])
def test_score_judges_predictions_as_the_texts_or_conversations_that_they_are(form, capsys):
    tokenizer = tiny.tokenizer("<s> $A", chat_template=None if form == "plain_chat" else tiny.CHATML)
    ensure_template(tokenizer)
    policy = tiny.saved(tiny.language_model(), "policy", tokenizer)
    scorer = RewardScorer.from_pretrained(tiny.saved(tiny.reward_model(), "judge", tokenizer))
    prompts = [row["prompt"] for row in online.PROMPTS[:4]]
    prompts = prompts if form == "text" else [[{"role": "user", "content": prompt}] for prompt in prompts]
    if form == "rollout":
        trainer = online.ppo(policy)
        predicted = lines(trainer.save_predictions(trainer.predict([{"prompt": each} for each in prompts])).read_text())
    else:
        predicted = predict(policy, [{"prompt": each} for each in prompts])

    replies = [
        row["predict"] if form == "text" else [{"role": "assistant", "content": row["predict"]}] for row in predicted
    ]
    expected = scorer([prompt + reply for prompt, reply in zip(prompts, replies, strict=True)])
    rows, summary = score(capsys, "out/generated_predictions.jsonl")
    assert rows == [
        {**row, "score": pytest.approx(each, abs=1e-5)} for row, each in zip(predicted, expected, strict=True)
    ]
    assert float(summary.split()[-1].rstrip(".")) == pytest.approx(sum(expected) / 4, abs=1e-3)


def test_score_prints_rows_before_it_has_tokenised_them_all(judge, capsys):
    data = jsonl([*[{"text": "a"}] * 9, {"text": 1}])
    assert main(["score", "--model", judge, "--data", data, "--batch_size", "1"]) == 1
    printed = capsys.readouterr()
    assert len(lines(printed.out)) == 9
    assert "rows.jsonl, row 10: `text` holds 1" in printed.err


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--model", "base"], 2, "no trained reward head"),
        (["--data", "missing.jsonl"], 1, "There is no file"),
        (["--device", "gpu"], 2, "--device gpu cannot be used"),
        (["--columns", "text=body"], 1, "has no column 'body'"),
    ],
)
def test_score_refuses_in_one_line(flags, status, message, judge, capsys):
    online.base()
    assert main(["score", "--model", judge, "--data", jsonl([{"review": "a"}]), *flags]) == status
    printed = capsys.readouterr()
    assert (printed.out, message in printed.err.splitlines()[-1]) == ("", True)


@pytest.mark.launch
def test_the_output_of_score_is_json_in_utf_8_and_nothing_else(judge, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    row = {"prompt": "é", "predict": " 日本\x1b\x9b\u202e", "label": "\ud800"}
    command = Path(sys.executable).with_name("hf-rlhf")
    output = launching.run(command, "score", "--model", judge, "--data", commands.jsonl([row]))
    assert r"日本\u001b\u009b\u202e" in output
    assert [{**each, "score": 0} for each in lines(output)] == [{**row, "score": 0}]
