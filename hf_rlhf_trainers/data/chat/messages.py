"""Messages in anyone's spelling as the `role` and `content` dicts that chat templates take."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..errors import DataError, unexpected
from ..fields import Row, read_list, read_structure

Message = dict[str, Any]

MAX_MESSAGES = 2_000
"""The most messages in a conversation. Finding its turns takes time that grows as the square of their number."""

ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"},
}
_KEYS = {"role": "role", "from": "role", "content": "content", "value": "content", "tool_calls": "tool_calls"}


def message(role: str, content: str) -> Message:
    """One message."""
    return {"role": role, "content": content}


def read_messages(value: object, column: str) -> list[Message]:
    """A list of messages, or a single one, with `role` + `content` or ShareGPT's `from` + `value`."""
    items = [value] if isinstance(value, Mapping) else read_list(value, column, "a list of messages")
    if len(items) > MAX_MESSAGES:
        raise DataError(f"`{column}` holds {len(items):,} messages; the limit is {MAX_MESSAGES:,}")
    return [_read_message(item, f"{column}[{turn}]") for turn, item in enumerate(items)]


def _read_message(item: object, field: str) -> Message:
    # Templates test for keys such as `tool_calls`, so one without a value has to go.
    entries = item.items() if isinstance(item, Mapping) else ()
    present = {_KEYS.get(str(key).strip().lower(), str(key)): entry for key, entry in entries if entry is not None}
    if present.get("tool_calls") in ([], ""):
        del present["tool_calls"]
    if not isinstance(present.get("role"), str) or not {"content", "tool_calls"} & present.keys():
        raise unexpected(field, item, "a message with `role` and `content`, or with `from` and `value`")

    role = present["role"].strip().lower()
    if "tool_calls" in present:
        present["tool_calls"] = _read_tool_calls(present["tool_calls"], field)
    elif role == "function_call":
        calls = _read_tool_calls(present.pop("content"), field)
        present["tool_calls"] = [{"type": "function", "function": call.get("function", call)} for call in calls]
    return {**present, **message(ROLES.get(role, role), _read_content(present.get("content", ""), field))}


def _read_content(content: object, field: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        return "".join(part["text"] for part in content)
    raise unexpected(f"{field}.content", content, "text, or a list of text parts")


def _read_tool_calls(value: object, field: str) -> Sequence[Row]:
    """Calls, each with its `arguments` as the dict that templates expect, not as that dict's JSON."""
    expected = "a tool call with `name` and `arguments`"
    parsed, calls = read_structure(value, field, expected), []
    for call in parsed if isinstance(parsed, list) else [parsed]:
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise unexpected(field, value, expected)
        if "arguments" in function:
            with suppress(DataError):  # Arguments that are not JSON are in the tool's own language.
                function = {**function, "arguments": read_structure(function["arguments"], field, expected)}
        calls.append({**call, "function": function} if "function" in call else dict(function))
    return calls
