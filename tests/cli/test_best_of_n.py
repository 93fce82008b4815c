"""`hf-rlhf score` on several samples to a prompt, and `RewardScorer.rank`."""

import io
import signal
import subprocess
import sys
from functools import partial
from itertools import combinations, permutations
from pathlib import Path
from statistics import fmean
from unittest.mock import ANY

import pytest

from hf_rlhf_trainers import DPOTrainer, RewardScorer, RewardTrainer, SFTTrainer
from hf_rlhf_trainers.cli import main
from hf_rlhf_trainers.cli.jobs import Job, Result
from hf_rlhf_trainers.data.answer_columns import AnswerColumns
from hf_rlhf_trainers.data.formats import read_record
from hf_rlhf_trainers.data.ratings import read_ratings

from .. import agents, launching, tiny
from ..commands import jsonl, lines

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
SAMPLES = [[" sat", " ran on", " flew", " ran on"], [" good"] * 4, [" bad", "", " not quite", " today"]]


def tokenizer():
    return tiny.tokenizer(chat_template=agents.template())


@pytest.fixture
def judge():
    return tiny.saved(tiny.reward_model(max_position_embeddings=512), "judge", tokenizer())


def prediction(samples, is_chat=False):
    """A line of `predict`, with columns of the input that a trainer must not take for the answer."""
    line = {"prompt": "the cat", "predict": samples[0], "label": "", "responses": samples}
    line |= {"stopped": [len(each) < 6 for each in samples], "id": samples[0], "chosen": " a"}
    if not is_chat:
        return line
    calls = [{"tool_calls": [CALL]} if each == " flew" else {} for each in samples]
    replies = [[{"role": "assistant", "content": each, **call}] for each, call in zip(samples, calls, strict=True)]
    return line | {"prompt": "<rendered>", "messages": agents.QUESTION, "tools": TOOLS, "responses": replies}


def stock_scores(line):
    text_tokenizer = tokenizer()
    if "messages" in line:
        wholes = [line["messages"] + reply for reply in line["responses"]]
        texts = text_tokenizer.apply_chat_template(wholes, tools=TOOLS, tokenize=False)
    else:
        texts = [line["prompt"] + reply + "</s>" for reply in line["responses"]]
    model = tiny.reward_model(max_position_embeddings=512)
    return tiny.scores_alone(model, [text_tokenizer.encode(text) for text in texts]).tolist()


def score(capsys, *flags, status=0):
    capsys.readouterr()
    assert main(["score", "--model", "judge", *flags]) == status
    printed = capsys.readouterr()
    return lines(printed.out), printed.err


@pytest.mark.parametrize("is_chat", [False, True])
def test_kept_rows_follow_the_stock_classifier_and_the_trainers_read_them(is_chat, judge, capsys, notices):
    rows = [prediction(samples, is_chat) for samples in SAMPLES]
    data, expected = jsonl(rows), {"best": [], "pair": [], "all": []}
    for row in rows:
        ranked = sorted(zip(stock_scores(row), row["responses"], strict=True), key=lambda each: -each[0])
        scores, responses = [pytest.approx(each, abs=1e-4) for each, _ in ranked], [each for _, each in ranked]
        shared = {"id": row["id"]} | ({"prompt": agents.QUESTION, "tools": TOOLS} if is_chat else {"prompt": "the cat"})
        expected["best"].append(shared | {"completion": responses[0], "score": scores[0]})
        expected["all"].append(shared | {"responses": responses, "scores": scores})
        pair = {"chosen": responses[0], "rejected": responses[-1], "score_chosen": scores[0]}
        expected["pair"] += [shared | pair | {"score_rejected": scores[-1]}] * (responses[0] != responses[-1])

    policy = tiny.saved(tiny.language_model(max_position_embeddings=512), "policy", tokenizer())
    for keep, trainer_class, usable in (("best", SFTTrainer, 3), ("pair", DPOTrainer, 2), ("all", RewardTrainer, 2)):
        _, report = score(capsys, "--data", data, "--keep", keep, "--batch_size", "3", "--output", f"{keep}.jsonl")
        assert lines(Path(f"{keep}.jsonl").read_text()) == expected[keep]
        assert ("Left out 1 of 3 rows" in report) == (keep == "pair")
        trainer = trainer_class(policy, tiny.arguments(max_steps=1), train_dataset=f"{keep}.jsonl")
        assert trainer.train().training_loss > 0
        assert len(trainer.get_train_dataloader().dataset) == usable
    assert not [notice for notice in notices() if "left out" in notice]


def test_the_report_has_the_mean_of_the_best_of_every_subset(judge, capsys):
    rows = [prediction(samples) for samples in SAMPLES]
    scores = [stock_scores(row) for row in rows]
    found, report = score(capsys, "--data", jsonl(rows))
    for line, row, own in zip(found, rows, scores, strict=True):
        assert (line.pop("score"), *line.pop("scores")) == pytest.approx((own[0], *own), abs=1e-4)
        assert line == row
    curve = dict(map(float, line.split()) for line in report.splitlines()[-4:-1])
    best = {n: fmean(max(subset) for own in scores for subset in combinations(own, n)) for n in (1, 2, 4)}
    assert curve == pytest.approx(best, abs=2e-4)


def test_standard_input_is_read_and_columns_are_kept(judge, capsys, monkeypatch):
    def piped(text, *flags, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
        return score(capsys, *flags, status=status)

    rows = [{"id": 1, "text": "a cat", "score": 5}, {"id": 2, "prompt": "a", "chosen": " cat", "rejected": " dog"}]
    rows.append({"prompt": "a", "responses": [" cat", " dog"]})
    text = Path(jsonl(rows)).read_bytes()
    cat, dog = (pytest.approx(each, abs=1e-5) for each in RewardScorer.from_pretrained(judge)(["a cat", "a dog"]))
    assert piped(text, "--keep_columns")[0] == [
        {"id": 1, "text": "a cat", "input_score": 5, "score": cat},
        {**rows[1], "score_chosen": cat, "score_rejected": dog},
        {**rows[2], "scores": [cat, dog]},
    ]
    assert piped(text, "--data", "-", "--keep_columns", "id")[0][0] == {"id": 1, "score": cat}
    assert "no column 'idx' to keep. Did you mean id?" in piped(text, "--keep_columns", "idx", status=2)[1]
    assert "Standard input, row 4" in piped(text + b"{oops\n", status=1)[1]
    assert "Standard input: it" in piped(b"", status=1)[1]


def test_whole_conversations_are_split_so_that_only_the_best_answer_is_learnt(judge, capsys):
    start = [*agents.QUESTION, {"role": "assistant", "content": "sat"}, *agents.QUESTION]
    answers = [[{"role": "assistant", "content": each}] for each in ("good", "bad")]
    row = {"chosen": start + answers[0], "rejected": start + answers[1], "messages": start + answers[0]}
    ((scores,), _), ((best,), _) = (score(capsys, "--data", jsonl([row]), *keep) for keep in ([], ["--keep", "best"]))
    winner = answers[scores["rejected"] > scores["chosen"]]
    assert best == {"prompt": start, "completion": winner, "score": max(scores.values())}


def test_a_job_is_refused_before_any_row_is_scored(judge, capsys):
    data, output = jsonl([*[{"text": "a"}] * 9, {"text": 1}]), ["--output", "scores.jsonl", "--batch_size", "1"]
    assert "row 10: `text` holds 1" in score(capsys, "--data", data, *output, status=1)[1]
    assert not Path("scores.jsonl").exists()
    data = jsonl([prediction([" a"])])
    assert "--num_return_sequences" in score(capsys, "--data", data, "--keep", "pair", status=2)[1]
    score(capsys, "--data", data, *output)
    assert "differs in: keep." in score(capsys, "--data", data, *output, "--keep", "best", status=2)[1]


def test_ratings_stay_with_their_answers_as_a_trainer_reads_them(judge, capsys):
    rated = {" sat": 1, " ran on": 3, " flew": 2}
    rows = [
        {"prompt": "a", "responses": [*each], "helpfulness": [*map(rated.get, each)]} for each in permutations(rated)
    ]
    data = jsonl([row | {"id": 7, "tags": ["x", "y", "z"]} for row in rows])
    for keep, columns in (("best", ["completion"]), ("pair", ["chosen", "rejected"]), ("all", ["responses"])):
        _, report = score(capsys, "--data", data, "--keep", keep, "--output", f"{keep}.jsonl")
        assert report.count("other answers than those kept: tags.") == 1
        for line in lines(Path(f"{keep}.jsonl").read_text()):
            record = read_record(line)
            assert {*record.other_columns} - {"score", "score_chosen", "score_rejected"} == {"id", "helpfulness"}
            assert {*columns} < {*line}
            assert read_ratings(line, ["helpfulness"], len(record.responses))[0] == [
                [rated[r]] for r in record.responses
            ]
    (line, *_), report = score(capsys, "--data", data, "--keep", "best", "--keep_columns", "tags")
    assert (line["input_tags"], "tags" in line, "Left out" in report) == (["x", "y", "z"], False, False)


def test_a_pairs_columns_change_sides_with_it_and_never_reach_new_samples(judge, capsys):
    def pair(first, second):
        row = {"prompt": "a", "chosen": first, "rejected": second, "chosen_by": "Ann"}
        for side, text in (("chosen", first), ("rejected", second)):
            row |= {f"{side}_helpfulness": len(text), f"ref_{side}_logps": -len(text), f"{side}_model": text}
        return row

    rows = [pair(" sat", " ran on"), pair(" ran on", " sat")]
    (first, second), report = score(capsys, "--data", jsonl(rows), "--keep", "pair")
    expected = pair(first["chosen"], first["rejected"]) | {"score_chosen": ANY, "score_rejected": ANY}
    del expected["chosen_by"]
    assert [first, second] == [expected] * 2
    assert "kept: chosen_by." in report
    for line in score(capsys, "--data", jsonl(rows), "--keep", "all")[0]:
        assert line == {"prompt": "a", "responses": ANY, "scores": ANY, "helpfulness": [*map(len, line["responses"])]}
    sampled = rows[0] | {"verbosity": 2, "tone": [1, 2], "ratings": {"tone": [1, 2, 3, 4]}} | prediction(SAMPLES[0])
    (line,), report = score(capsys, "--data", jsonl([sampled]), "--keep", "pair")
    assert {*line} == {"id", "prompt", "chosen", "rejected", "score_chosen", "score_rejected"}
    assert "ref_chosen_logps" in report


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"Tone": "[1, 2]"}, {"Tone": [2, 1]}),
        ({"ratings": {"facts": [1, 2], "style": None}}, {"ratings": {"facts": [2, 1], "style": None}}),
        ({"ratings": [{"facts": 1}, {"facts": 2}]}, {"ratings": [{"facts": 2}, {"facts": 1}]}),
        ({"weight": 2, "tags": ["x"]}, {"weight": 2, "tags": ["x"]}),
        ({"tone": 1, "label": 0, "chosen_tone": 1, "model_a": "x", "meta": {"lengths": [1, 2]}}, {}),
    ],
)
def test_a_column_moves_only_where_that_is_certain(columns, expected):
    row = {"prompt": "a", "responses": [" b", " c"], **columns}
    answers = AnswerColumns(row, read_record(row), [1, 0], "all", ["tone"])
    assert {name: value for column in columns for name, value in (answers.moved(column) or {}).items()} == expected


def test_best_says_how_many_rows_leave_no_choice(judge, capsys):
    rows = [{"prompt": "a", "completion": " cat", "rating": 3}, prediction(SAMPLES[0])]
    (line, _), report = score(capsys, "--data", jsonl(rows), "--keep", "best")
    assert line == rows[0] | {"score": ANY}
    assert "1 of 2 rows have only one response" in report


def test_a_sample_that_spells_out_messages_stays_text(judge, capsys):
    row = prediction([f'[{{"role": "assistant", "content": "{each}"}}]' for each in ("good", "bad")])
    wholes = {row["prompt"] + each for each in row["responses"]}
    assert score(capsys, "--data", jsonl([row]))[0][0]["scores"] == pytest.approx(stock_scores(row), abs=1e-4)
    for keep in ("best", "pair", "all"):
        record = read_record(score(capsys, "--data", jsonl([row]), "--keep", keep)[0][0])
        assert not record.is_conversation
        assert {*record.wholes()} <= wholes


def test_unfinished_predictions_are_refused(judge, capsys):
    def work(indices, stop):
        if indices.start == stop:
            raise KeyboardInterrupt
        return [Result([prediction(SAMPLES[at])]) for at in indices]

    path = Path("out/generated_predictions.jsonl")
    for stop, data in ((0, "out"), (1, str(path)), (2, "out/*.jsonl")):
        with pytest.raises(KeyboardInterrupt):
            Job(path, SAMPLES, {}).run(partial(work, stop=stop), 1, "")
        error = score(capsys, "--data", data, status=1)[1].splitlines()[-1]
        assert f"unfinished, with {stop} of 3 rows. Run the same hf-rlhf predict again" in error
    assert main(["evaluate", "--model", judge, "--data", "out"]) == 1
    assert "is unfinished" in capsys.readouterr().err
    Job(path, SAMPLES, {}).run(partial(work, stop=None), 1, "")
    assert len(score(capsys, "--data", "out")[0]) == 3


def test_rank_gives_the_stock_scores_best_first(judge):
    scorer = RewardScorer.from_pretrained(judge)
    for row in (prediction(SAMPLES[0]), prediction(SAMPLES[0], is_chat=True)):
        scores, responses = stock_scores(row), row["responses"]
        order = sorted(range(4), key=lambda index: -scores[index])
        assert scorer.rank(row.get("messages", row["prompt"]), responses, tools=row.get("tools")) == [
            {"index": at, "score": pytest.approx(scores[at], abs=1e-4), "response": responses[at]} for at in order
        ]
    assert scorer.rank("a", []) == []
    with pytest.raises(TypeError, match="list of responses"):
        scorer.rank("a", " cat")


def test_a_prompt_is_computed_once():
    model, prompts, tokens = tiny.reward_model(), ["the cat sat" * 12, "a dog ran" * 12], []
    responses = [f" {word}" for word in tiny.WORDS[:6]]
    small, large = (RewardScorer(model, tiny.tokenizer(), batch_size=size) for size in (2, 8))
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: tokens.append(inputs[0].numel()))

    def distinct(prompt):
        rows = [(*tiny.tokenizer().encode(prompt + response), tiny.EOS) for response in responses]
        return len({row[: end + 1] for row in rows for end in range(len(row))})

    small.rank(prompts[0], responses)
    large([prompt + response for prompt in prompts for response in responses])
    assert sorted(tokens) == sorted(map(distinct, [prompts[0], *prompts]))


@pytest.mark.launch
@pytest.mark.exhaustive
def test_a_job_that_was_killed_goes_on_under_accelerate(judge, capsys):
    rows = [prediction([row["chosen"], row["rejected"]]) | {"id": at} for at, row in enumerate(tiny.pairs(45))]
    flags = ["--data", jsonl(rows), "--keep", "pair", "--batch_size", "1"]
    expected, report = score(capsys, *flags)
    command = ["score", "--model", judge, *flags, "--output", "pairs.jsonl"]
    script = """
import os, signal, sys
from hf_rlhf_trainers.cli import main
def kill(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".job") and os.path.exists("pairs.jsonl"):
        if open("pairs.jsonl").read().count("\\n") > 8:
            os.truncate("pairs.jsonl", os.path.getsize("pairs.jsonl") - 20)
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill)
main(sys.argv[1:])
"""
    assert subprocess.run([sys.executable, "-c", script, *command], timeout=600).returncode == -signal.SIGKILL
    assert not Path("pairs.jsonl").read_text().endswith("\n")
    launching.run(*launching.ranks(), "-m", "hf_rlhf_trainers", *command)
    assert lines(Path("pairs.jsonl").read_text()) == list(map(tiny.approximately, expected))  # Threads round.
    again = score(capsys, *command[3:])[1]
    assert "already has 45 of the 45 rows" in again
    assert again.splitlines()[-1] == report.splitlines()[-1]
