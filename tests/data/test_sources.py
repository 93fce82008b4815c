"""Trainers pointed at each kind of source, and the options that decide what becomes of a row."""

from pathlib import Path

import datasets
import pytest
import torch

from hf_rlhf_trainers import DataError, RewardArguments, RewardTrainer, SFTArguments, SFTTrainer

from .. import launching, samples, tiny
from ..samples import jsonl, labelled_texts, say

TASKS = {"sft": tiny.completions, "reward": tiny.pairs}


def trainer_for(task, train=None, evaluation=None, collator=None, **options):
    trainer_class, arguments_class, model = {
        "sft": (SFTTrainer, SFTArguments, tiny.language_model),
        "reward": (RewardTrainer, RewardArguments, tiny.reward_model),
    }[task]
    return trainer_class(
        model(), tiny.arguments(arguments_class, **options), collator, train, evaluation, tiny.tokenizer()
    )


class TorchRows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def written(rows, method, name):
    getattr(datasets.Dataset.from_list(rows), method)(name)
    return name


def repository(rows):
    """A folder laid out as a Hub repository, which `load_dataset` reads by the same route."""
    jsonl(rows[::-1], "repository/train.jsonl")
    jsonl([*rows, rows[0]], "repository/test.jsonl")
    return "repository:default:test[:-1]"


SOURCES = {
    "Dataset": datasets.Dataset.from_list,
    "stream": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    "torch": TorchRows,
    "JSON Lines": jsonl,
    "Path": lambda rows: Path(jsonl(rows)),
    "CSV": lambda rows: written(rows, "to_csv", "rows.csv"),
    "Parquet": lambda rows: written(rows, "to_parquet", "rows.parquet"),
    "saved": lambda rows: written(rows, "save_to_disk", "saved"),
    "name and split": repository,
}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_trains_and_predicts_as_a_list_does(task, kind):
    def run(source, **options):
        trainer = trainer_for(task, source, source, max_steps=2, train_sampling_strategy="sequential", **options)
        trainer.train()
        return tiny.logged(trainer), trainer.evaluate()["eval_loss"], trainer.predict(source).rows

    rows = TASKS[task]()
    renamed = [{"question" if name == "prompt" else name.title(): text for name, text in row.items()} for row in rows]
    assert run(SOURCES[kind](renamed), columns="prompt=question") == run(rows)


@pytest.mark.parametrize("task", TASKS)
def test_evaluation_sets_may_be_files_in_a_dict_or_in_the_call(task):
    first, second = TASKS[task](), TASKS[task](seed=1)
    trainer = trainer_for(task, evaluation={"first": jsonl(first), "second": second})
    metrics = trainer.evaluate()
    assert metrics["eval_first_loss"] == trainer.evaluate(first)["eval_loss"] == trainer.evaluate("first")["eval_loss"]
    assert metrics["eval_second_loss"] == trainer.evaluate(jsonl(second, "other.jsonl"))["eval_loss"]
    assert metrics["eval_first_loss"] != metrics["eval_second_loss"]


@pytest.mark.parametrize("container", [list, jsonl])
def test_worker_processes_give_the_same_rows_and_the_same_error(container):
    rows = tiny.pairs()
    assert list(trainer_for("reward", container(rows), dataset_num_proc=2).train_dataset) == list(
        trainer_for("reward", rows).train_dataset
    )
    with pytest.raises(DataError, match=f"row {8 + (container is jsonl)}: `rejected` holds None"):
        trainer_for("reward", container([*rows, {"chosen": "a"}]), dataset_num_proc=2)


def test_one_file_may_mix_formats_and_add_a_column_late():
    rows = [*samples.chat_pairs("a", "good", "bad"), *[{"chosen": "a", "rejected": "b"}] * 1000]
    rows += [{"instruction": "a", "output": ["b", "c", "d"]}, {"chosen": "a", "rejected": "b", "margin": 0.5}]
    from_file, from_list = (trainer_for("reward", source) for source in (jsonl(rows), rows))
    batches = (
        each.data_collator([each.train_dataset[i] for i in (0, 2, 5, 1007, 1008)]) for each in (from_file, from_list)
    )
    torch.testing.assert_close(*batches)


def test_tokenised_rows_in_a_file_are_checked_and_then_train_as_they_are():
    rows = tiny.tokenized()
    assert list(trainer_for("sft", jsonl(rows)).train_dataset) == rows
    with pytest.raises(DataError, match=r"rows\.jsonl, row 9: `labels` has 1 entries; expected one for each of 2"):
        trainer_for("sft", jsonl([*rows, {"input_ids": [5, 6], "labels": [6]}]))


def test_a_collator_that_reads_text_gets_a_files_rows_untouched():
    rows = [{"Text": "007", "weight": 1}]
    assert (
        trainer_for("sft", jsonl(rows), collator=lambda batch: batch, remove_unused_columns=False).train_dataset[0]
        == rows[0]
    )
    with pytest.raises(ValueError, match="skip_bad_rows cannot be applied"):
        trainer_for("sft", rows, collator=lambda batch: batch, remove_unused_columns=False, skip_bad_rows=True)


def test_arrow_does_not_leak_one_tool_calls_arguments_into_anothers():
    def row(**arguments):
        return {
            "messages": [say("user", "a"), say("assistant", "", tool_calls=[{"name": "f", "arguments": arguments}])]
        }

    rows, tokenizer = [row(cat=1), row(dog=2)], tiny.tokenizer(chat_template=None)
    trainer = SFTTrainer(
        tiny.language_model(), tiny.arguments(), None, datasets.Dataset.from_list(rows), None, tokenizer
    )
    assert labelled_texts(trainer.train_dataset[0], tokenizer) == [' {"name": "f", "arguments": {"cat": 1}}</s>']


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.jsonl", "There is no file missing.jsonl"),
        ("owner/name:train", "owner/name:train cannot be loaded"),
        ("repository:dev", "Unknown split"),
        (iter([]), "is a list_iterator; expected a dataset"),
        (["a.jsonl"], "There is no file a.jsonl"),
    ],
)
def test_a_source_that_cannot_be_opened_says_why(source, message):
    repository(tiny.pairs())
    with pytest.raises(DataError, match=message):
        trainer_for("reward", source)


class TestBadRows:
    ROWS = ("{not json", {"prompt": "a", "completion": "b"}, {"prompt": "a", "completion": True}, {"text": "c"})

    def test_the_first_stops_the_trainer_from_being_built(self):
        with pytest.raises(
            DataError, match=r"^rows\.jsonl, row 2: `completion` holds True; expected text or a list of"
        ):
            trainer_for("sft", tiny.completions(), jsonl(self.ROWS[1:]))

    def test_bytes_in_another_encoding_spoil_only_their_row(self):
        Path("a.jsonl").write_bytes('{"text": "é ü"}\n'.encode() + '{"text": "é"}'.encode("cp1252"))
        with pytest.raises(DataError, match=r"row 2: `text` holds '\\udce9'; expected valid text"):
            trainer_for("sft", "a.jsonl")

    @pytest.mark.parametrize("container", [list, jsonl])
    def test_they_can_be_skipped_and_are_counted_also_from_the_cache(self, container, notices):
        for _ in range(2):
            trainer = trainer_for("sft", container(self.ROWS), skip_bad_rows=True)
            assert [labelled_texts(row, tiny.tokenizer()) for row in trainer.train_dataset] == [["b</s>"], ["c</s>"]]
        assert ["2 of 4 rows skipped as bad, first" in notice for notice in notices()] == [True, True]

    def test_skipping_all_or_skipping_in_predict_is_an_error(self):
        with pytest.raises(DataError, match=r"No row of rows\.jsonl is left: 1 of 1 rows skipped"):
            trainer_for("sft", jsonl(self.ROWS[:1]), skip_bad_rows=True)
        with pytest.raises(DataError, match="every row must get a result"):
            trainer_for("sft", skip_bad_rows=True).predict(jsonl(self.ROWS))


def test_a_prompt_in_a_column_that_is_not_read_is_reported(notices):
    trainer_for(
        "reward",
        [{"question": "why", "chosen": "a", "rejected": "b"}, {"question": "c", "chosen": "c a", "rejected": "c b"}],
    )
    assert notices() == [
        "train_dataset: 1 of 2 rows have text in `question` that is left out; to use it, merge it into another column "
        "or set `columns`."
    ]


@pytest.mark.parametrize(
    ("task", "short", "long"),
    [
        ("sft", {"text": " a cat"}, {"text": " cat" * 9}),
        ("sft", {"input_ids": [5, 6, 7]}, {"input_ids": [5] * 10}),
        ("reward", {"chosen": " a cat", "rejected": " a"}, {"chosen": " cat" * 9, "rejected": " a"}),
    ],
)
def test_a_long_row_is_truncated_dropped_or_refused(task, short, long, notices):
    def lengths(strategy, **options):
        trainer = trainer_for(task, jsonl([short, long]), max_length=6, max_length_strategy=strategy, **options)
        return [len(row.get("input_ids") or row["chosen_ids"]) for row in trainer.train_dataset]

    assert (lengths("truncate"), lengths("drop")) == ([3, 6], [3])
    assert notices() == [
        "rows.jsonl: 1 of 2 rows cut to max_length=6, by 4 tokens.",
        "rows.jsonl: 1 of 2 rows dropped because it is longer than max_length=6.",
    ]
    with pytest.raises(DataError, match="row 2: it has 10 tokens; expected at most max_length=6"):
        lengths("raise", skip_bad_rows=True)
    with pytest.raises(ValueError, match="max_length_strategy must be one of truncate, drop, raise"):
        lengths("cut")
    trainer = trainer_for(task, max_length=6, max_length_strategy="drop")
    assert len(trainer.predict([short, long]).predictions) == 2


@pytest.mark.launch
def test_two_ranks_tokenise_each_source_once():
    script = """
import datasets, torch
from transformers import PreTrainedTokenizerFast
from hf_rlhf_trainers import SFTArguments, SFTTrainer
from tests import tiny

class Counting(PreTrainedTokenizerFast):
    def __call__(self, text, **options):
        with open("calls.txt", "a") as calls:
            print(text, file=calls)
        return super().__call__(text, **options)

def rows(name):
    return [{"text": f"{name} {index}"} for index in range(4)]

args = tiny.arguments(SFTArguments)
sets = {"list": rows("list"), "memory": datasets.Dataset.from_list(rows("memory"))}
trainer = SFTTrainer(tiny.language_model(), args, None, "rows.jsonl", sets, Counting.from_pretrained("tokenizer"))
assert args.world_size == 2
assert [len(each) for each in (trainer.train_dataset, *trainer.eval_dataset.values())] == [4] * 3
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""
    Path("script.py").write_text(script)
    tiny.tokenizer().save_pretrained("tokenizer")
    jsonl([{"text": f"file {index}"} for index in range(4)])
    launching.run(*launching.ranks(), "script.py")
    calls = Path("calls.txt").read_text().splitlines()
    assert [calls.count(f"{name} 3") for name in ("file", "list", "memory")] == [1, 1, 1]


@pytest.mark.parametrize(
    ("row", "columns", "notice"),
    [
        ({"prompt": "q", "text": "a"}, None, "text in `prompt`"),
        ({"text": "q", "completion": "a"}, None, "text in `text`"),
        ({"prompt": "q", "completion": "a", "history": [["h", "i"]]}, None, "text in `history`"),
        ({"prompt": "context", "completion": [say("user", "q"), say("assistant", "a")]}, None, "text in `prompt`"),
        ({"prompt": "q", "completion": "a", "better": "b"}, "completion=beter", "no column 'beter'"),
        ({"prompt": "q", "completion": "a", "label": False}, None, "`label` false"),
        ({"prompt": "Total", "completion": ""}, None, "no text in any response"),
        ({"prompt": "q", "messages": [say("user", "q"), say("assistant", "a")]}, None, None),
        ({"prompt": "q", "messages": [say("assistant", "a")]}, None, None),
        ({"instruction": "q", "output": "a", "text": "### q ### a"}, None, None),
    ],
)
def test_text_is_not_left_out_in_silence(row, columns, notice, notices):
    trainer_for("sft", [row], columns=columns)
    assert [notice in line for line in notices()] == [True] * bool(notice)


def test_a_scripts_own_loader_and_collator_get_its_raw_rows():
    class OwnLoader(SFTTrainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, collate_fn=self.data_collator)

    rows = tiny.completions()
    trainer = OwnLoader(tiny.language_model(), tiny.arguments(), lambda batch: batch, rows, None, tiny.tokenizer())
    assert next(iter(trainer.get_train_dataloader())) == rows[:1]
