"""What reward functions are given, and the sampler behind them."""

import datetime
import decimal
from functools import partial

import numpy as np
import pytest
import torch
from datasets import Dataset

from hf_rlhf_trainers.rollouts.engines import local

from .. import online, tiny

ROWS = [{**row, "answer": len(row["prompt"])} for row in online.PROMPTS[:4]]


def rewards(function, rows=ROWS, **settings):
    trainer = online.grpo(online.base(), {"reward_funcs": function, "train_dataset": rows}, **settings)
    return [row["reward"] for row in trainer.predict(rows).rows]


@pytest.mark.parametrize(
    "function",
    [
        lambda completion_ids, **kwargs: [
            len(ids) + each for ids, each in zip(completion_ids, kwargs["answer"], strict=True)
        ],
        lambda answer, completion_ids: np.add(answer, list(map(len, completion_ids))),
        lambda **kwargs: np.add(kwargs["answer"], list(map(len, kwargs["completion_ids"]))),
        lambda prompts, *, completion_ids: np.add(list(map(len, prompts)), list(map(len, completion_ids))),
        lambda prompts, completions, /, completion_ids: np.add(list(map(len, prompts)), list(map(len, completion_ids))),
        lambda first, second, completion_ids: np.add(list(map(len, first)), list(map(len, completion_ids))),
        partial(lambda completion_ids, answer, size: np.add(answer, list(map(size, completion_ids))), size=len),
    ],
)
def test_a_function_takes_what_it_needs_in_any_order(function):
    calls = []
    rewards(online.recording(calls))
    assert rewards(function) == [row["answer"] + len(ids) for row, ids in zip(ROWS, calls[0]["ids"], strict=True)]


def test_a_parameter_that_no_column_fills_is_named():
    with pytest.raises(ValueError, match="missing a required argument: 'solution'"):
        rewards(lambda completion_ids, solution: [])


VALUES = [{"yes"}, {1: "a"}, (1, (2, 3)), b"\xff", decimal.Decimal("1.10"), datetime.date(2026, 1, 2), range(3)]
VALUES += [np.arange(3), torch.ones(2), frozenset({(1, 2)}), None, [{"a": None}]]


@pytest.mark.parametrize("settings", [{}, {"dataset_num_proc": 1}], ids=["in memory", "through a table"])
def test_columns_arrive_as_they_were_given(settings):
    rows, calls = [{**row, "value": value} for row, value in zip(online.PROMPTS, VALUES, strict=True)], []
    trainer = online.grpo(online.base(), {"reward_funcs": online.recording(calls), "train_dataset": rows}, **settings)
    trainer.train()
    trainer.predict(rows)
    given = {row["prompt"]: repr(row["value"]) for row in rows}
    for call in calls:
        assert list(map(repr, call["value"])) == [given[prompt] for prompt in call["prompts"]]


@pytest.mark.parametrize("source", [lambda table: table, Dataset.to_iterable_dataset])
def test_a_tables_own_types_arrive_and_stay_beside_their_prompts_when_rows_are_dropped(source):
    rows = [{**row, "day": datetime.date(2026, 1, 1 + n), "raw": bytes([n])} for n, row in enumerate(online.PROMPTS)]
    options = {"reward_funcs": online.recording(calls := []), "train_dataset": source(Dataset.from_list(rows))}
    online.ppo(online.base(), options, max_length=16, max_length_strategy="drop", num_ppo_epochs=1).train()
    seen = {each for call in calls for each in zip(call["prompts"], call["day"], call["raw"], strict=True)}
    assert set() < seen < {tuple(row.values()) for row in rows}


def test_a_function_that_changes_its_columns_changes_neither_the_dataset_nor_another_completions():
    rows = [{**row, "tests": [{"cases": [1, 2, 3]}]} for row in ROWS]

    def last_case(tests, **_):
        return [each[0]["cases"].pop() for each in tests]

    (trainer := online.grpo(online.base(), {"reward_funcs": last_case, "train_dataset": rows})).train()
    assert (tiny.logged(trainer, "reward"), rows[0]["tests"]) == ([3] * 4, [{"cases": [1, 2, 3]}])


def test_a_reward_tensor_leaves_its_device_before_it_is_widened():
    class WithoutFp64(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.Tensor.cpu:
                return args[0].as_subclass(torch.Tensor)
            assert function is torch.Tensor.detach, function
            return super().__torch_function__(function, types, args, kwargs)

    assert rewards(lambda completions: torch.ones(len(completions)).as_subclass(WithoutFp64)) == [1.0] * 4


@pytest.mark.parametrize("uniform", [0.0, 0.5, 1 - 2**-24, 1.0])
def test_a_token_of_probability_zero_is_never_drawn(uniform):
    logits = torch.randn(64, 1000) * 8
    logits[:, :100] = logits[:, 400:600] = logits[:, -100:] = -torch.inf
    drawn = local._Draw(torch.full((64, 1), uniform), 0.7)(None, logits.clone()).argmax(-1, keepdim=True)
    assert (logits / 0.7).softmax(-1).gather(1, drawn).min() > 0
