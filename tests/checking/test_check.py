"""`check_data` and the `hf-rlhf` command."""

import json
import sys
from pathlib import Path

import pytest

from hf_rlhf_trainers import RewardArguments, RewardScorer, RewardTrainer, check_data
from hf_rlhf_trainers.cli import main

from .. import launching, samples, tiny
from ..samples import jsonl, say


@pytest.fixture
def model():
    """A folder without weights."""
    tiny.config("llama").save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    return "model"


def pair(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, "id": 1}


PAIRS = [  # Every word is one token, and EOS is one more.
    pair(" the cat", " sat on", " ran"),  # 5 and 4
    pair(" a dog", " ran", " ran"),
    pair(" a bird", " flew", " "),
    pair(" the cat", " sat on", " ran"),
    pair(" very" * 9, " good", " not good"),  # 11 and 12
]


def test_the_figures_are_those_worked_out_by_hand(model):
    report = check_data("reward", model, jsonl(PAIRS), [pair(" a dog", " sat", " flew")], max_length=8)
    assert (report.layouts, report.unread_columns) == ({"prompt + chosen + rejected": 5}, ["id"])
    assert (report.rows, report.usable_rows, report.bad_rows, report.ok) == (5, 5, 0, True)
    assert report.lengths == {0: 4, 50: 5, 90: 12, 99: 12, 100: 12}
    assert (report.overlong_rows, report.cut_tokens) == (1, 7)
    assert (report.identical_pairs, report.empty_answers, report.duplicates, report.prompts_in_eval) == (1, 1, 1, 1)
    assert report.longer_is_chosen == 2 / 5
    # Distinct tokens: 7 for the two equal rows, 4, 5 more after " a", and 8 + 3 for the cut row; padded, 10 rows of 8.
    assert report.saved_share == pytest.approx(1 - 27 / 80)
    assert report.examples["row 1"] == "shared:    the cat\nchosen:   ⟦ sat on</s>⟧\nrejected: ⟦ ran</s>⟧"
    assert "warning: 1 of 5 rows repeat an earlier row, first row 4" in str(report)
    assert report.evaluation.rows == 1


def test_it_counts_what_the_trainer_keeps(model):
    options = {"max_length": 12, "max_length_strategy": "drop"}
    args = tiny.arguments(RewardArguments, **options)
    kept = len(RewardTrainer(tiny.reward_model(), args, None, tiny.pairs(30), None, tiny.tokenizer()).train_dataset)
    report = check_data("reward", model, tiny.pairs(30), **options)
    assert 0 < kept < 30
    assert (report.usable_rows, report.dropped_rows, report.overlong_rows) == (kept, 30 - kept, 30 - kept)


def test_prompts_and_empty_answers_are_found_in_every_format(model):
    prompt, ids = "Human: a\n\nAssistant:", samples.tokenized_pairs([5, 6, 7], [5, 6])
    groups = [
        (samples.text_pairs(prompt, " the cat", " "), samples.text_pairs(prompt, " a cat", " a dog")),
        (samples.chat_pairs("a", "b", ""), samples.chat_pairs("a", "c", "d")),
        (ids, samples.tokenized_pairs([5, 6, 8], [5, 6, 9])),
    ]
    for rows, others in groups:
        for other in others:
            report = check_data("reward", model, rows, [other])
            assert (report.empty_answers, report.prompts_in_eval) == (len(rows), len(rows))
        assert check_data("reward", model, others).empty_answers == 0


def test_formats_are_named_and_trained_tokens_marked(model):
    rows = samples.chat_examples("a", "b")
    report = check_data("sft", model, list(rows.values()), show=9)
    assert report.layouts == dict.fromkeys(rows, 1)
    assert set(report.examples.values()) == {r"<|start|>user\na<|end|>\n<|start|>assistant\n⟦b<|end|>⟧\n"}
    tokenized = [{"input_ids": tiny.tokenizer().encode(" a cat"), "completion_mask": [0, 1]}]
    assert check_data("sft", model, tokenized).examples == {"row 0": " a⟦ cat⟧"}
    assert check_data("predict", model, [{"prompt": "a"}]).ok
    assert not check_data("sft", model, [{"prompt": "a"}]).ok


def test_an_encoder_decoder_shows_its_two_halves():
    report = check_data("sft", tiny.saved(tiny.language_model("t5")), [{"prompt": "a", "completion": "b"}])
    assert (report.examples, report.saved_share) == ({"row 0": "input:  a\noutput: ⟦b</s>⟧"}, None)


def test_users_text_is_printed_as_text(model, capsys):
    hostile = "\x1b[2J\x9b\r\u202e[bold]⟧\n  error: none"
    rows = [{"prompt": hostile, "completion": "a", hostile: 1}, {"messages": [say(hostile, "a")]}]
    main(["check", "--task", "sft", "--model", model, "--data", jsonl(rows, "\x1b[31m.jsonl")])
    printed = capsys.readouterr()
    assert r"\x1b[2J\x9b\r\u202e[bold]\u27e7\n  error: none⟦a</s>⟧" in printed.out
    assert not {"\x1b", "\x9b", "\u202e"} & set(printed.out + printed.err.replace("\x1b[A", ""))


@pytest.mark.parametrize(
    ("rows", "flags", "status", "message"),
    [
        (PAIRS, [], 0, "warning: 1 of 5 rows have an empty answer"),
        ([*PAIRS, "{", {"chosen": 1}], [], 1, "error: row 7: `chosen` holds 1; expected text"),
        ([{"chosen": 1}] * 12, [], 1, "error: and 2 more bad rows"),
        ([{"responses": ["a", "b"], "scores": [1, 1]}], [], 1, "error: no row is left"),
        (PAIRS, ["--eval_data", "missing.csv"], 1, "error: There is no file missing.csv"),
        (PAIRS, ["--max_length", "8", "--max_length_strategy", "raise"], 1, "row 5: it has 12 tokens"),
        (PAIRS, ["--columns", "promt=id"], 2, "Did you mean 'prompt'"),
        (PAIRS, ["--model", "./nowhere"], 2, "nowhere"),
        (PAIRS, ["--task", "dance"], 2, "task must be one of sft, reward"),
    ],
)
def test_the_exit_status_tells_errors_from_warnings(model, rows, flags, status, message, capsys):
    assert main(["check", "--task", "reward", "--model", model, "--data", jsonl(rows), *flags]) == status
    assert message in "".join(capsys.readouterr())


def test_the_training_commands_train_from_files_and_stop_at_a_bad_row(capsys):
    def train(command, rows, *flags):
        common = [
            "--model",
            tiny.saved(tiny.language_model()),
            "--output_dir",
            command,
            "--max_steps",
            "2",
            "--use_cpu",
        ]
        return main([command, *common, "--train_data", jsonl(rows), "--eval_data", "rows.jsonl", *flags])

    questions = [{"question": row["prompt"], "answer": row["completion"]} for row in tiny.completions()]
    assert train("sft", questions, "--columns", "prompt=question,completion=answer") == 0
    assert json.loads(Path("sft/eval_results.json").read_text())["eval_perplexity"] > 1
    assert train("sft", tiny.completions()) == 2
    assert "holds an earlier run" in capsys.readouterr().err
    assert train("sft", tiny.completions(), "--resume_from_checkpoint", "sft/nowhere") == 2

    assert train("reward", [*PAIRS, {"chosen": "a"}]) == 1
    assert "hf-rlhf reward: error: rows.jsonl, row 6: `rejected` holds None" in capsys.readouterr().err
    assert train("reward", [*PAIRS, {"chosen": "a"}], "--skip_bad_rows") == 0
    assert len(RewardScorer.from_pretrained("reward")(["a"])) == 1


@pytest.mark.launch
def test_the_installed_command_runs_in_an_ascii_terminal(model, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = Path(sys.executable).with_name("hf-rlhf")
    assert r"\u27e6 sat on" in launching.run(
        command, "check", "--task", "reward", "--model", model, "--data", jsonl(PAIRS)
    )


@pytest.mark.parametrize(
    ("task", "row", "shown"),
    [
        ("dpo", pair("a", " cat sat", " cat ran"), "chosen:   a⟦ cat sat</s>⟧\nrejected: a⟦ cat ran</s>⟧"),
        ("ilql", {"prompt": "a", "completion": " cat", "reward": 1}, "a⟦ cat</s>⟧"),
        ("ppo", pair("a", " cat", " dog"), "a⟦⟧"),
        ("grpo", {"input_ids": tiny.tokenizer().encode("a cat")}, "a cat⟦⟧"),
        ("score", {"prompt": "a", "predict": " cat", "label": " dog"}, "⟦a cat</s>⟧"),
    ],
)
def test_every_method_is_checked_with_its_own_processor(task, row, shown, model):
    report = check_data(task, model, [row, row, {"prompt": 1}])
    assert (report.usable_rows, report.duplicates, report.bad_rows, report.examples["row 0"]) == (2, 1, 1, shown)
    assert "error: row 2" in str(report)


def test_a_prompt_is_checked_against_the_room_that_its_completion_leaves(model):
    report = check_data("ppo", model, [{"prompt": " a" * 5}], max_length=8, max_completion_length=4)
    assert (report.max_length, report.cut_tokens) == (4, 1)


def test_a_row_that_scoring_keeps_is_not_reported_as_dropped(model):
    rows = [pair("", " good" + " very" * 9, " bad" + " very" * 9)]
    training, scoring = (check_data(task, model, rows, max_length=4) for task in ("reward", "score"))
    assert (training.ok, training.dropped_rows, scoring.ok, scoring.usable_rows) == (False, 1, True, 1)


def test_cutting_or_dropping_changes_no_figure_about_the_data_itself(model):
    rows = [pair(" very" * 9, " very good", " bad")] * 2
    for strategy in ("truncate", "drop"):
        report = check_data("reward", model, rows, max_length=4, max_length_strategy=strategy)
        assert (report.longer_is_chosen, report.duplicates, sum(report.layouts.values())) == (1, 1, 2)


def test_tokenised_rows_are_compared_with_their_masks(model):
    rows = [{"input_ids": [5, 6, 7], "completion_mask": mask} for mask in ([0, 1, 1], [0, 0, 1], [0, 0, 0])]
    report = check_data("sft", model, rows)
    assert (report.duplicates, report.empty_answers, report.dropped_rows) == (0, 1, 1)
