"""Columns of numbers that a loss reads, kept beside a row's tokens."""

import csv
import math
from pathlib import Path

import datasets
import pytest

from hf_rlhf_trainers import DataError
from hf_rlhf_trainers.data.columns import ColumnMapping
from hf_rlhf_trainers.data.options import DataOptions
from hf_rlhf_trainers.data.preprocess import Preprocessor
from hf_rlhf_trainers.data.processors.base import Limits
from hf_rlhf_trainers.data.processors.prompt import PromptProcessor
from hf_rlhf_trainers.data.processors.reward import RewardProcessor
from hf_rlhf_trainers.data.processors.sft import SFTProcessor
from hf_rlhf_trainers.data.sources import open_source

from .. import tiny
from ..samples import jsonl

TEXT = {"prompt": "a", "completion": " cat"}
KINDS = {
    "text": (SFTProcessor, TEXT),
    "tokens": (SFTProcessor, {"input_ids": [5, 6, 7]}),
    "pair": (RewardProcessor, {"chosen": "a", "rejected": "b"}),
    "tokenised pair": (RewardProcessor, {"chosen_ids": [5, 6], "rejected_ids": [5, 7]}),
    "prompt": (PromptProcessor, {"prompt": "a"}),
}


def as_csv(rows):
    with Path("rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return "rows.csv"


CONTAINERS = {
    "list": list,
    "table": datasets.Dataset.from_list,
    "JSON Lines": jsonl,
    "CSV": as_csv,
    "stream": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
}


def encoded(data, processor=SFTProcessor, names=("weight",), options=None, keep_every_row=False, **applying):
    options = options or DataOptions()
    preprocessor = Preprocessor(processor(tiny.tokenizer(), Limits()), options, keep_every_row, number_columns=names)
    return list(preprocessor.apply(open_source(data, "data", options), **applying))


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_number_is_kept_and_a_row_without_it_is_bad_unless_every_row_is_kept(kind, container):
    processor, row = KINDS[kind]
    data = CONTAINERS[container]([row | {"weight": 0.1}, row, row | {"weight": 2}])
    with pytest.raises(DataError, match=r"row \d( \(line 3\))?: it has no `weight`, which the loss reads"):
        encoded(data, processor)

    weights = [each["weight"] for each in encoded(data, processor, options=DataOptions(skip_bad_rows=True))]
    assert weights == [0.1, 2.0]
    assert all(type(weight) is float for weight in weights)
    first, missing, last = (each["weight"] for each in encoded(data, processor, keep_every_row=True))
    assert (first, math.isnan(missing), last) == (0.1, True, 2.0)


@pytest.mark.parametrize("applying", [{"num_proc": 2}, {"shared": True}])
def test_workers_keep_it_and_the_cache_tells_which_columns_were_asked_for(applying):
    rows = [TEXT | {"weight": 1}, TEXT | {"weight": 0.5}]
    for data in (rows, jsonl(rows)):
        assert "weight" not in encoded(data, names=(), **applying)[0]
        for _ in range(2):
            assert [row["weight"] for row in encoded(data, **applying)] == [1.0, 0.5]


@pytest.mark.parametrize("value", ["heavy", 1e39, math.inf, [1.0]])
def test_anything_but_a_finite_number_is_a_bad_row(value):
    with pytest.raises(DataError, match="row 0: `weight` holds"):
        encoded([TEXT | {"weight": value}])


def test_it_is_read_after_the_columns_mapping():
    options = DataOptions(ColumnMapping.parse("reward=stars"))
    assert encoded([TEXT | {"stars": "4"}], names=("reward",), options=options)[0]["reward"] == 4.0


@pytest.mark.parametrize("container", [list, jsonl])
def test_a_column_that_the_processor_makes_stays_its_own(container):
    row = {"responses": ["a", "b"], "scores": [0.5, 3.0], "margin": ""}
    (result,) = encoded(container([row]), RewardProcessor, names=("scores", "margin"))
    assert (result["scores"], result["margin"]) == ([-1, 0], 0.0)
