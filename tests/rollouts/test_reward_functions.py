"""What reward functions are given, and the sampler behind them."""

import asyncio
import datetime
import decimal
import json
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset

from hf_rlhf_trainers import RewardScorer, accuracy_reward
from hf_rlhf_trainers.rollouts.engines.draws import inverse_cdf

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
    drawn = inverse_cdf((logits / 0.7).softmax(-1), torch.full((64, 1), uniform))
    assert (logits / 0.7).softmax(-1).gather(1, drawn).min() > 0


def test_async_functions_wait_side_by_side_on_one_loop():
    loops, arrived = set(), asyncio.Barrier(2)

    async def first(completions, **kwargs):
        loops.add(asyncio.get_running_loop())
        await arrived.wait()  # It would wait for ever if the other ran only afterwards.
        return [1.0] * len(completions)

    class Second:
        async def __call__(self, answer):
            await arrived.wait()
            return answer

    assert rewards([first, Second()], reward_timeout=20, per_device_eval_batch_size=2) == [
        1 + row["answer"] for row in ROWS
    ]
    assert len(loops) == 1


def test_none_leaves_a_function_out_of_a_rows_sum_and_of_its_own_mean():
    def odd(answer):
        return [None if number % 2 == 0 else 10.0 for number, _ in enumerate(answer)]

    def not_first(answer):
        return [None, *[1.0] * (len(answer) - 1)]

    output = online.grpo(None, {"reward_funcs": [odd, not_first]}, reward_weights=[0.5, 2]).predict(ROWS)
    assert [row["reward"] for row in output.rows] == [None, 7, 2, 7]
    assert output.rows[2]["rewards"] == {"odd": None, "not_first": 1}
    assert [output.metrics[f"test_{key}"] for key in ("reward", "rewards/odd")] == [pytest.approx(16 / 3), 10]


@pytest.mark.parametrize("method", [online.ppo, online.grpo])
def test_a_run_goes_on_when_nothing_is_scored_and_says_so(method, notices):
    (trainer := method(None, {"reward_funcs": lambda prompts: [None] * len(prompts)}, max_steps=2)).train()
    assert tiny.logged(trainer, "policy_loss") == [0, 0]
    assert sum("gave None" in each for each in notices()) == 1


def test_a_function_sees_the_state_and_logs_metrics_and_columns():
    def watchful(completions, **kwargs):
        for value in (1, 2):
            kwargs["log_metric"]("seen/step", value * kwargs["trainer_state"].global_step)
        kwargs["log_extra"]("size", list(map(len, completions)))
        return list(map(len, completions))

    (trainer := online.grpo(None, {"reward_funcs": watchful}, max_steps=3)).train()
    assert tiny.logged(trainer, "seen/step") == [0, 1.5, 3]
    lines = list(map(json.loads, Path("out/completions.jsonl").read_text().splitlines()))
    assert [line["extra"] for line in lines] == [{"size": len(line["predict"])} for line in lines]


def test_what_asks_for_columns_gets_only_lists():
    assert (
        rewards(lambda prompts, completions, **columns: [len(row) for row in zip(*columns.values(), strict=True)])
        == [2] * 4
    )


def test_a_column_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match="passed 1 values of 'x' to log_extra; expected one for each of the 4"):
        rewards(lambda answer, log_extra: log_extra("x", [1]) or answer)


def test_a_metric_cannot_replace_one_of_the_trainers():
    output = online.grpo(None, {"reward_funcs": lambda answer, log_metric: log_metric("reward", 7) or [1] * 4}).predict(
        ROWS
    )
    assert (output.metrics["test_reward"], output.metrics["test_custom/reward"]) == (1, 7)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_timeout_names_the_function_that_hung(is_async):
    released = threading.Event()

    async def async_sandbox(completions):
        await asyncio.Event().wait()

    def sandbox(completions):
        released.wait()

    with pytest.raises(ValueError, match=r"sandbox hung.* 0\.2 seconds"):
        rewards([online.letters, async_sandbox if is_async else sandbox], reward_timeout=0.2)
    released.set()


def test_a_live_classifier_scores_as_its_scorer_does():
    model, tokenizer = tiny.reward_model(), tiny.tokenizer(frame="<s> $A")
    options = {"reward_funcs": [online.letters, model], "reward_processing_classes": [None, tokenizer]}
    rows = online.grpo(None, options).predict(ROWS).rows
    expected = RewardScorer(model, tokenizer)([row["prompt"] + row["predict"] for row in rows])
    assert [row["rewards"]["LlamaForSequenceClassification"] for row in rows] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="needs its tokenizer in reward_processing_classes"):
        online.grpo(None, {"reward_funcs": model})


@pytest.mark.launch  # TRL grades in a process of its own.
def test_trls_own_functions_run_unchanged():
    trl = pytest.importorskip("trl.rewards")
    functions = [trl.accuracy_reward, trl.think_format_reward, trl.get_soft_overlong_punishment(8, 4)]
    functions += [trl.get_repetition_penalty_reward(1), trl.reasoning_accuracy_reward, trl.get_cosine_scaled_reward(8)]
    rows = [{"prompt": [{"role": "user", "content": "2 + 2"}], "solution": each} for each in ("$4$", "none")]
    (
        trainer := online.grpo(
            None, {"reward_funcs": functions, "train_dataset": rows}, max_steps=1, num_logged_completions=8
        )
    ).train()
    lines = list(map(json.loads, Path("out/completions.jsonl").read_text().splitlines()))
    assert {line["columns"]["solution"]: line["rewards"]["accuracy_reward"] for line in lines} == {
        "$4$": 0,
        "none": None,
    }
    assert len([name for name in trainer.state.log_history[0] if name.startswith("rewards/")]) == 6


@pytest.mark.parametrize(
    ("gold", "text", "expected"),
    [
        (18, "She makes 9 * 2 = 18", 1),
        ("16 - 7 = <<16-7=9>>9 eggs\n#### 1,800", "The answer is $1800$.", 1),
        ("\\frac{1}{2}", "So \\boxed{0.5}", 1),
        ("We add them up, and get $\\boxed{2\\sqrt{2}}$.", "\\boxed{\\sqrt{8}}", 1),
        ("x^2 + 2x + 1", "\\boxed{(x+1)^2}", 1),
        (1e-5, "\\boxed{10^{-5}}", 1),
        ("no", "\\boxed{on}", 0),
        ("Yes", "So \\boxed{\\text{yes}}, I think", 1),
        (0, "\\boxed{0}", 1),
        ("4", "<think>\\boxed{4}</think> \\boxed{5}", 0),
        ("4", "<think>It may be \\boxed{4}", 0),
        ("4", "", 0),
        ("", "4", None),
    ],
)
def test_a_maths_answer_is_compared_as_mathematics(gold, text, expected):
    pytest.importorskip("math_verify")
    turns = [{"role": "tool", "content": "\\boxed{4}"}, {"role": "assistant", "content": text}]
    assert accuracy_reward([text, turns], answer=[gold] * 2) == [expected] * 2
    assert rewards(lambda prompts: accuracy_reward([text] * 4, [gold] * 4), reward_timeout=60) == [expected] * 4
