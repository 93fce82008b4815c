"""Messages in anyone's spelling as the `role` and `content` dicts that chat templates take."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..errors import DataError, unexpected
from ..fields import Row, read_list, read_number, read_structure, refuse_media

Message = dict[str, Any]

MAX_MESSAGES = 2_000
"""The most messages in a conversation."""

ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool", "function": "tool"},
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""Datasets and templates know a message's reasoning by any of these. A message that was read has it under the first."""

_KEYS = {"role": "role", "from": "role", "content": "content", "value": "content", "tool_calls": "tool_calls"}
_WEIGHT_KEYS = ("weight", "loss", "loss_mask", "loss_weight", "train", "training")
_USUAL = ("system", "user", "assistant")
_BLOCK_VALUES = ("text", "value", "content", *REASONING_KEYS)
_TEXT_BLOCKS = ("text", "input_text", "output_text")
_MESSAGES_START = re.compile(r"""\s*\[?\s*\{\s*["']\w+["']\s*:""")


def message(role: str, content: str, reasoning: str = "") -> Message:
    """One message."""
    return {"role": role, "content": content, **({"reasoning_content": reasoning} if reasoning else {})}


def read_messages(value: object, column: str) -> list[Message]:
    """A list of messages, or a single one, with `role` + `content` or ShareGPT's `from` + `value`."""
    items = [value] if isinstance(value, Mapping) else read_list(value, column, "a list of messages")
    if len(items) > MAX_MESSAGES:
        raise DataError(f"`{column}` holds {len(items):,} messages; the limit is {MAX_MESSAGES:,}")
    return [entry for turn, item in enumerate(items) for entry in _read_message(item, f"{column}[{turn}]")]


def spelt_messages(text: str) -> list[Message] | Message | None:
    """The messages that a text spells out, in JSON or as pandas and `datasets` write them; or None."""
    if not _MESSAGES_START.match(text):
        return None
    with suppress(DataError):
        value = read_structure(text, "", "")
        items = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]
        roles = (item.get("role") if {"content", "tool_calls"} & item.keys() else item.get("from") for item in items)
        return value if any(str(role).lower() in ROLES for role in roles) else None
    return None


def read_tools(value: object, column: str) -> list[Any]:
    """Tool schemas, with Anthropic's `input_schema` as `parameters`."""
    tools = [value] if isinstance(value, Mapping) else read_list(value, column, "a list of schemas")
    return [_renamed(tool, "input_schema", "parameters") if isinstance(tool, Mapping) else tool for tool in tools]


def _renamed(fields: Row, old: str, new: str) -> Row:
    return {new if key == old else key: value for key, value in fields.items()}


def _read_message(item: object, field: str) -> list[Message]:
    """The message, after any tool results that it holds."""
    if isinstance(item, dict) and len(item) == 2 and item.get("role") in _USUAL and type(item.get("content")) is str:
        return [dict(item)]  # By far the most common case.
    # Templates test for keys such as `tool_calls`, so one without a value has to go.
    entries = item.items() if isinstance(item, Mapping) else ()
    present = {_KEYS.get(str(key).strip().lower(), str(key)): entry for key, entry in entries if entry is not None}
    calls = [each for key in ("tool_calls", "function_call") if (each := present.pop(key, "")) not in ([], "")]
    if not isinstance(present.get("role"), str) or not (calls or "content" in present):
        raise unexpected(field, item, "a message with `role` and `content`, or with `from` and `value`")
    refuse_media(present)

    role = present["role"].strip().lower()
    if role == "function_call" and not calls:
        calls = [[_wrapped(call) for call in _read_tool_calls(present.pop("content"), field)]]
    blocks = _Blocks(present.get("content", ""), f"{field}.content")
    if blocks.results and ROLES.get(role) == "assistant":
        raise DataError(f"`{field}` holds a tool's result inside an answer; expected it in a message of its own")
    present |= message(ROLES.get(role, role), blocks.text)
    if calls := [*(call for each in calls for call in _read_tool_calls(each, field)), *blocks.calls]:
        present["tool_calls"] = calls
    given = dict.fromkeys(present[key] for key in REASONING_KEYS if isinstance(present.get(key), str))
    if reasoning := "\n\n".join(filter(None, [*given, *blocks.reasoning])):
        present["reasoning_content"] = reasoning
    if weights := [_read_weight(present[key], f"{field}.{key}") for key in _WEIGHT_KEYS if key in present]:
        present["weight"] = min(weights)
    return [*blocks.results, present] if blocks.text or not blocks.results else blocks.results


def _read_weight(value: object, field: str) -> float:
    spelt = {"true": 1, "false": 0}.get(value.strip().lower(), value) if isinstance(value, str) else value
    return read_number(spelt, field)


class _Blocks:
    """A message's content, which may be a list of blocks as OpenAI, Anthropic and LLaMA-Factory write them."""

    def __init__(self, content: object, field: str) -> None:
        self.text = ""
        self.reasoning: list[str] = []
        self.calls: list[Row] = []
        self.results: list[Message] = []
        for block in content if isinstance(content, list) else [content]:
            if isinstance(block, str):
                self.text += block
            elif not (isinstance(content, list) and isinstance(block, Mapping) and self._add(block, field)):
                raise unexpected(field, block, "text, or blocks of text, reasoning, tool calls and tool results")

    def _add(self, block: Row, field: str) -> bool:
        kind = block.get("type") or "text"
        value = next((block[key] for key in _BLOCK_VALUES if block.get(key) is not None), None)
        if kind in _TEXT_BLOCKS and isinstance(value, str):
            self.text += value
        elif kind in REASONING_KEYS and value is not None:
            self.reasoning.append(_Blocks(value, field).text)
        elif kind == "tool_call":
            self.calls += map(_wrapped, _read_tool_calls(value, field))
        elif kind == "tool_use":
            (call,) = _read_tool_calls({"name": block.get("name"), "arguments": block.get("input") or {}}, field)
            self.calls.append(_wrapped(call) | ({"id": block["id"]} if block.get("id") else {}))
        elif kind == "tool_result":
            source = {"tool_call_id": block["tool_use_id"]} if block.get("tool_use_id") else {}
            self.results.append(message("tool", _Blocks(value or "", field).text) | source)
        else:
            return False
        return True


def _wrapped(call: Row) -> dict[str, Any]:
    return {"type": "function", "function": call.get("function", call)}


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
