import pytest

from hf_rlhf_trainers.data.chat.calls import Call
from hf_rlhf_trainers.metrics.tool_calls import tool_call_metrics

NAMES = ("tool_name_accuracy", "tool_call_accuracy", "tool_call_precision")
A, B, OTHER, BROKEN = Call("f", {"x": 1}), Call("f", {"x": 2}), Call("g", {"x": 1}), Call("unknown", {}, "Unreadable.")


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([([B, A], [A, B])], (1, 1, 1)),
        ([([A], [A, B])], (1 / 2, 1 / 2, 1)),
        ([([A, A, OTHER], [A])], (1, 1, 1 / 3)),
        ([([A, A], [A, B])], (1, 1 / 2, 1 / 2)),
        ([([OTHER], [A])], (0, 0, 0)),
        ([([BROKEN, A], [Call("unknown", {}), A])], (1 / 2, 1 / 2, 1 / 2)),
        ([([], [A])], (0, 0, 0)),
        ([([], [A]), ([A], []), ([B, OTHER], [B, OTHER]), ([], [])], (2 / 3, 2 / 3, 2 / 3)),
    ],
    ids=["reordered", "missing", "extra", "repeated", "other name", "malformed", "none", "in another turn"],
)
def test_calls_are_matched_one_to_one_within_a_turn(turns, expected):
    assert tool_call_metrics(turns) == dict(zip(NAMES, expected, strict=True))


def test_there_is_no_accuracy_without_an_expected_call():
    assert (tool_call_metrics([([], [])]), tool_call_metrics([([A], [])])) == ({}, {"tool_call_precision": 0})


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ({"a": 1, "b": [{"c": None, "d": 2}]}, {"b": [{"d": 2.0, "c": None}], "a": 1}, True),
        (1, True, False),
        ([0], [False], False),
        (1, "1", False),
        ([1, 2], [2, 1], False),
        ({"a": 1}, {"a": 1, "b": None}, False),
        ({}, [], False),
    ],
)
def test_arguments_are_compared_as_json_values(first, second, is_same):
    assert tool_call_metrics([([Call("f", {"x": first})], [Call("f", {"x": second})])])["tool_call_accuracy"] == is_same
