"""How many of the tool calls in the labels a model made too."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from ..data.chat.calls import Call


def tool_call_metrics(turns: Iterable[tuple[Sequence[Call], Sequence[Call]]]) -> dict[str, float]:
    """Shares from 0 to 1, given the predicted and the expected calls of each turn; or nothing, if there is no call.

    Calls are matched one to one within a turn, in any order. A predicted call with an `error` matches none.

    Returns:
        tool_name_accuracy: The share of the expected calls that were made with the right name.
        tool_call_accuracy: The share of them that were made with the right name and arguments.
        tool_call_precision: The share of the predicted calls that are such a match, or 0 if none was predicted.
    """
    named = right = made = wanted = 0
    for predicted, expected in turns:
        sides = ([call for call in predicted if not call.error], expected)
        named += _shared(*([call.name for call in side] for side in sides))
        right += _shared(*([(call.name, _comparable(call.arguments)) for call in side] for side in sides))
        made, wanted = made + len(predicted), wanted + len(expected)
    accuracies = {"tool_name_accuracy": named / wanted, "tool_call_accuracy": right / wanted} if wanted else {}
    return accuracies | {"tool_call_precision": right / max(made, 1)} if made or wanted else {}


def _shared(first: Iterable[Hashable], second: Iterable[Hashable]) -> int:
    return (Counter(first) & Counter(second)).total()


def _comparable(value: object) -> Hashable:
    """Equal for equal JSON: the order of keys does not matter and 1 is 1.0, but true is not 1."""
    if isinstance(value, dict):
        return frozenset((key, _comparable(entry)) for key, entry in value.items())
    if isinstance(value, list):
        return (list, *map(_comparable, value))
    return (bool, value) if isinstance(value, bool) else value
