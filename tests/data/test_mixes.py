"""Several sources at once, folders, and rows that are held out."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import datasets
import pytest
import torch

from hf_rlhf_trainers import DataError, KTOArguments, KTOTrainer, check_data
from hf_rlhf_trainers.cli import main

from .. import tiny
from ..samples import jsonl, labelled_texts, say
from .test_sources import trainer_for


def rows(name, count, answers=1):
    return [{"prompt": f"{name}{number // answers} ", "completion": f"{name}{number}"} for number in range(count)]


def answers_in(dataset):
    return [labelled_texts(row, tiny.tokenizer())[-1].removesuffix("</s>").removesuffix("<|end|>") for row in dataset]


def read(source, **options):
    return answers_in(trainer_for("sft", source, **options).train_dataset)


@pytest.fixture
def folder():
    jsonl(rows("a", 3), "data/a.jsonl")
    Path("data/b.csv").write_text("instruction,output\nq,007\nr,1.0\n")
    Path("data/README.md").write_text("About the data.")
    return ["a0", "a1", "a2", "007", "1.0"]


@pytest.mark.parametrize(
    "source",
    [["data/a.jsonl", Path("data/b.csv")], "data", "data:train", "data/?.*", ["data/*.jsonl", "**/*.csv"], "data.zip"],
)
def test_files_in_a_list_a_pattern_a_folder_or_an_archive_are_all_read_and_counted(source, folder, notices):
    shutil.make_archive("data", "zip", "data")
    assert read(source) == folder
    (line,) = notices()
    assert re.search(r"has 5 rows: 3 from data.*a\.jsonl, 2 from data.*b\.csv\.$", line)


def test_a_folders_other_splits_and_files_are_left_out_aloud(notices):
    for name in ("train-1", "train-2", "test", "extra"):
        jsonl(rows(name, 2), f"data/{name}.jsonl")
    Path("data/notes.docx").write_text("")
    assert read("data") == ["train-10", "train-11", "train-20", "train-21"]
    assert all(name in "".join(notices()) for name in ("notes.docx", "extra.jsonl", "'test'"))
    assert read("data:test+train[1:3]") == ["test0", "test1", "train-11", "train-20"]


def test_a_folders_evaluation_file_is_never_its_training_data():
    for name in ("rows", "Eval"):
        jsonl(rows(name, 1), f"data/{name}.jsonl")
    assert (read("data"), read("data:test")) == (["rows0"], ["Eval0"])


def test_rows_with_a_path_column_are_no_sources():
    assert read([{"path": "a.py", "content": "print"}], columns="text=content") == ["print"]


def test_a_folders_card_names_its_configs():
    jsonl(rows("a", 1), "data/a.jsonl")
    jsonl(rows("b", 1), "data/b.jsonl")
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.jsonl\n" for name in "ab")
    Path("data/README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    assert read("data:b:train") == ["b0"]


def test_a_saved_dataset_dict_gives_its_training_split_or_the_one_that_is_named():
    splits = {name: datasets.Dataset.from_list(rows(name, 2)) for name in ("test", "train")}
    datasets.DatasetDict(splits).save_to_disk("saved")
    assert (read("saved"), read("saved:test[:1]")) == (["train0", "train1"], ["test0"])


def test_a_hub_name_without_a_split_means_train(monkeypatch):
    asked = []
    monkeypatch.setattr(datasets, "load_dataset", lambda *name, split: asked.append((*name, split)) or rows("a", 1))
    assert (read("owner/name"), asked) == (["a0"], [("owner/name", None, "train")])


def test_weights_repeat_rows_and_a_cap_samples_them_by_the_seed():
    mix = [
        {"path": jsonl(rows("a", 2), "a.jsonl"), "weight": 2.5},
        {"path": jsonl(rows("b", 50), "b.jsonl"), "max_rows": 4},
    ]
    mix += [datasets.Dataset.from_list(rows("c", 1)), {"path": rows("d", 10), "weight": 0.3}]
    counts = Counter(read(mix))
    assert Counter(name[0] for name in counts.elements()) == {"a": 5, "b": 4, "c": 1, "d": 3}
    assert (sorted([counts["a0"], counts["a1"]]), len(counts)) == ([2, 3], 10)
    assert read(mix) == read(mix, seed=1, data_seed=42) != read(mix, seed=1)


def test_a_mix_trains_and_predicts_as_its_rows_in_one_list():
    def run(source):
        trainer = trainer_for("reward", source, source, max_steps=2)
        return trainer.train().training_loss, trainer.evaluate()["eval_loss"], trainer.predict(source).rows

    pairs, ranked = tiny.pairs(), [{"instruction": "a", "output": ["b", "c", "d"]}]
    assert run([jsonl(pairs), ranked]) == run(pairs + ranked)


def test_columns_apply_to_the_sources_that_have_them_or_to_one_alone():
    chats = jsonl([{"messages": [say("user", "q"), say("assistant", "chat")]}], "chats.jsonl")
    asked, other = jsonl([{"q": "q", "a": "asked"}], "asked.jsonl"), jsonl([{"x": "q", "y": "other"}], "other.jsonl")
    mix = [chats, asked, {"path": other, "columns": "prompt=x,completion=y"}]
    assert read(mix, columns="prompt=q,completion=a") == ["chat", "asked", "other"]
    with pytest.raises(DataError, match="has no column 'question'"):
        read([chats, chats], columns="prompt=question")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"path": "rows.jsonl", "wieght": 2}, "has the keys .*wieght.*; a source may have only path, weight"),
        ({"path": "rows.jsonl", "weight": -1}, "the weight -1; expected a number above 0"),
        ({"path": "rows.jsonl", "max_rows": 0.5}, "max_rows 0.5; expected a whole number"),
        (datasets.Dataset.from_list(rows("a", 1)).to_iterable_dataset(), "is a streaming dataset"),
        ("*.csv", r"There is no file \*\.csv"),
        ({"path": "bad.jsonl:train"}, "it is one file"),
        ({"path": "bad.jsonl", "max_rows": 2}, r"bad\.jsonl, row [23]: `completion` holds None"),
    ],
)
def test_a_source_of_a_mix_that_cannot_be_used_says_why(entry, message):
    jsonl([*rows("a", 1), *[{"prompt": "q", "completion": None}] * 2], "bad.jsonl")
    with pytest.raises(DataError, match=message):
        read([jsonl(rows("a", 1)), entry])


def test_a_list_of_texts_for_ones_own_collator_is_no_list_of_sources():
    assert trainer_for("sft", ["a cat", "a dog"], collator=lambda batch: batch).train_dataset == ["a cat", "a dog"]


class TestEvalSplit:
    @staticmethod
    def split(source, size, **options):
        trainer = trainer_for("sft", source, eval_split=size, **options)
        return answers_in(trainer.train_dataset), answers_in(trainer.eval_dataset)

    @pytest.mark.parametrize("container", [list, jsonl, datasets.Dataset.from_list])
    @pytest.mark.parametrize("size", [0.2, 12])
    def test_every_row_is_on_one_side_with_the_others_of_its_prompt(self, container, size):
        train, held = self.split(container(rows("a", 60, answers=3)), size)
        assert (sorted(train + held), len(held)) == (sorted(f"a{number}" for number in range(60)), 12)
        assert {int(name[1:]) // 3 for name in train}.isdisjoint(int(name[1:]) // 3 for name in held)

    def test_the_seed_decides_and_the_order_does_not(self):
        held = [
            set(self.split(each, 0.2, seed=seed)[1])
            for each, seed in ((rows("a", 40), 1), (rows("a", 40)[::-1], 1), (rows("a", 40), 2))
        ]
        assert held[0] == held[1] != held[2]

    def test_a_prompt_stays_together_across_layouts_and_weights_repeat_only_training_rows(self):
        chats = [{"instruction": row["prompt"], "output": row["completion"]} for row in rows("a", 10)]
        train, held = self.split([{"path": rows("a", 10), "weight": 3}, chats], 4)
        assert (set(Counter(held).values()), set(Counter(train).values()), {*train} & {*held}) == ({2}, {4}, set())

    @pytest.mark.parametrize("seed", range(3))
    def test_whole_pairs_and_tokenised_rows_are_grouped_by_their_prompts(self, seed):
        pairs = [{"chosen": f"Human: {n // 2}\nAI: yes {n}", "rejected": f"Human: {n // 2}\nAI: no"} for n in range(12)]
        first, second = trainer_for("reward", pairs, eval_split=2, seed=seed).eval_dataset
        assert first["rejected_ids"] == second["rejected_ids"]
        tokens = [{"input_ids": [5 + n // 2, 30 + n], "labels": [-100, 30 + n]} for n in range(12)]
        first, second = trainer_for("sft", tokens, eval_split=2, seed=seed).eval_dataset
        assert first["input_ids"][0] == second["input_ids"][0]

    @pytest.mark.parametrize("column", ["completion_ids", "input_ids"])
    def test_single_tokenised_responses_are_grouped_by_their_prompt_ids(self, column):
        def row(prompt, token):
            return {"prompt_ids": prompt, column: [*prompt, token] if column == "input_ids" else [token], "label": True}

        feedback = [row([5, 10 + n // 4], 30 + n) for n in range(40)]
        trainer = KTOTrainer(tiny.language_model(), tiny.arguments(KTOArguments, eval_split=8), None, feedback)
        train, held = (
            {each["input_ids"][1] for each in side} for side in (trainer.train_dataset, trainer.eval_dataset)
        )
        assert (len(held), train & held) == (2, set())

    @pytest.mark.parametrize("opening", ["{}", "hello"])
    def test_a_conversation_is_on_one_side_in_any_layout(self, opening):
        chats = [
            [say("user", opening.format(n)), say("assistant", "a"), say("user", f"{n}"), say("assistant", f"{n}")]
            for n in range(9)
        ]
        train, held = self.split(
            [[{"messages": each} for each in chats], [{"prompt": each[:3], "completion": each[3:]} for each in chats]],
            6,
        )
        assert (len(held), {*train} & {*held}) == (6, set())

    def test_a_resumed_run_is_the_uninterrupted_one(self):
        def run(checkpoint=None):
            mix = [{"path": jsonl(rows("a", 20)), "weight": 1.5}, {"path": rows("b", 9), "max_rows": 5}]
            trainer = trainer_for("sft", mix, eval_split=0.2, max_steps=4, save_strategy="steps", save_steps=2)
            trainer.train(checkpoint)
            return trainer.model.state_dict(), trainer.evaluate()["eval_loss"]

        torch.testing.assert_close(run(), run("out/checkpoint-2"))

    @pytest.mark.parametrize(
        ("source", "size", "message"),
        [
            (rows("a", 4), 1.5, "a fraction between 0 and 1, or a whole number of rows"),
            (rows("a", 4), 4, "leaves none of the 4 rows"),
            (rows("a", 4, answers=4), 1, "all its rows have the same prompt"),
            (
                datasets.Dataset.from_list(rows("a", 4)).to_iterable_dataset(),
                1,
                "does not work with a streaming dataset",
            ),
        ],
    )
    def test_what_cannot_be_divided_says_why(self, source, size, message):
        with pytest.raises(ValueError, match=message):
            self.split(source, size, max_steps=1)

    def test_it_takes_no_other_evaluation_data(self):
        with pytest.raises(ValueError, match="either eval_split or eval_dataset"):
            trainer_for("sft", rows("a", 4), rows("b", 4), eval_split=1)


def test_the_check_counts_each_source_and_names_a_bad_rows_file(folder):
    bad = jsonl([*rows("c", 1), {"prompt": "q", "completion": None}], "c.jsonl")
    report = check_data("sft", tiny.saved(tiny.language_model()), ["data", {"path": bad, "weight": 2}])
    assert report.sources == [("data/a.jsonl", 3, 3, 1), ("data/b.csv", 2, 2, 1), ("c.jsonl", 2, 1, 2)]
    assert report.errors[0].startswith("c.jsonl, row 2: `completion` holds None")
    assert "c.jsonl: 2 rows, 1 usable, with weight 2" in str(report)


def test_the_command_takes_mixes_and_named_evaluation_sets_from_flags_and_yaml(folder, capsys):
    def steps(name, *flags):
        common = [
            "--model",
            model,
            "--output_dir",
            name,
            "--per_device_train_batch_size",
            "1",
            "--num_train_epochs",
            "1",
        ]
        assert main(["sft", *common, *flags]) == 0
        return json.loads(Path(name, "trainer_state.json").read_text())["global_step"]

    model = tiny.saved(tiny.language_model())
    assert steps("repeated", "--train_data", "data/a.jsonl", "--train_data", "data/b.csv") == 5
    assert (
        steps("held", "--train_data", '{"path": "data/a.jsonl", "max_rows": 2}', "data/b.csv", "--eval_split", "1") == 3
    )
    assert "eval_loss" in json.loads(Path("held/eval_results.json").read_text())
    Path("run.yaml").write_text(
        "train_data:\n- data/a.jsonl\n- {path: data/b.csv, weight: 2}\neval_data:\n  one: data/a.jsonl\n  all: [data]\n"
        "do_predict: true\npredict_with_generate: true\nmax_new_tokens: 2\n"
    )
    assert steps("named", "run.yaml") == steps("again", "named/run_config.yaml") == 7
    assert {"eval_one_loss", "eval_all_loss"} < json.loads(Path("named/eval_results.json").read_text()).keys()
    assert len(Path("named/generated_predictions_all.jsonl").read_text().splitlines()) == 5
    assert steps("overridden", "--train_data", "data/b.csv", "run.yaml") == 2
    assert main(["check", "--task", "sft", "--model", model, "--data", "data/a.jsonl", "--data", "data/b.csv"]) == 0
    assert "data/b.csv: 2 rows, 2 usable" in capsys.readouterr().out
