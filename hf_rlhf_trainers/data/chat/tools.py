"""Tool schemas, calls and results in the form that chat templates are written for."""

import json
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from ..fields import Row
from .messages import Message


def wrapped_schema(tool: Any) -> Any:
    """A schema inside `{"type": "function", "function": ...}`, as a server passes it to the template."""
    if not isinstance(tool, Mapping) or "name" not in tool or tool.get("type", "function") != "function":
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def with_linked_results(messages: list[Message]) -> list[Message]:
    """Give each call the `function` wrapper and an id, and each result the name and id of its call.

    A result that names no call answers the first one that is still open.
    """
    linked: list[Message] = []
    ids = (f"call{number:05}" for number in count())  # Mistral's templates insist on nine characters.
    waiting: list[Row] = []
    for entry in messages:
        if "tool_calls" in entry:
            entry = {**entry, "tool_calls": [_wrapped_call(call, next(ids)) for call in entry["tool_calls"]]}
            waiting = (waiting if linked and "tool_calls" in linked[-1] else []) + entry["tool_calls"]
        elif entry["role"] == "tool" and (call := next((each for each in waiting if _answers(entry, each)), None)):
            waiting.remove(call)
            entry = {"name": call["function"]["name"], "tool_call_id": call["id"], **entry}
        linked.append(entry)
    return linked


def changing_calls(entry: Message, change: Callable[[Row], Row]) -> Message:
    """A message whose calls have had `change` applied to the dict that holds their `name` and `arguments`."""
    if "tool_calls" not in entry:
        return entry
    calls = [
        {**call, "function": change(call["function"])} if "function" in call else change(call)
        for call in entry["tool_calls"]
    ]
    return {**entry, "tool_calls": calls}


def arguments_as_json(function: Row) -> Row:
    """A call whose `arguments` are text."""
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {**function, "arguments": text}


def _answers(result: Message, call: Row) -> bool:
    if "tool_call_id" in result:
        return result["tool_call_id"] == call["id"]
    return result.get("name", call["function"]["name"]) == call["function"]["name"]


def _wrapped_call(call: Row, spare_id: str) -> Row:
    function = call.get("function") or {key: value for key, value in call.items() if key not in ("id", "type")}
    beside = call if "function" in call else {}
    return {"type": "function", **beside, "id": call.get("id") or spare_id, "function": function}
