"""Reading tool calls out of what a model wrote. Their form is found by showing the chat template two calls."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..errors import DataError
from ..fields import Row
from ..ranking import common_start
from .messages import Message, message
from .rendering import ChatRenderer
from .replies import ReplyReader
from .turns import last_turn

_NAME, _KEYS = "fnQname", ("keyQone", "keyQtwo")
_NAME_PATTERN = r"[\w.-]+"
_NUMBERS, _TEXTS = (12345, 67890), ("valQone", "valQtwo")
_TRIAL = {
    "text": "a b, {c}: 7",
    "digits": "12",
    "number": -1.5,
    "flag": True,
    "items": [1, "x"],
    "table": {"k": [2]},
}
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_DECODER = json.JSONDecoder(strict=False)  # Models write line breaks inside strings.
_UNREADABLE = (ValueError, RecursionError)  # The latter is for a model that repeats a bracket.


class Call(NamedTuple):
    """A tool's `name` and `arguments`; or in `error`, why they cannot be read."""

    name: str
    arguments: Row
    error: str = ""

    def as_dict(self) -> Row:
        """As a message's `tool_calls` have it."""
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class CallReader:
    """Takes a turn apart into a message and its calls, by the tokenizer's `response_template` if it has one.

    Otherwise it follows the chat template, which may write a call as one JSON object, as a name and a JSON object, as
    Python, or as a name and delimited arguments. It raises a `ValueError` if it cannot read back a sample,
    or if the caller `needs_schemas` in the prompt and the template writes none.
    """

    def __init__(self, renderer: ChatRenderer, reader: ReplyReader, needs_schemas: bool = True) -> None:
        self._renderer, self._reader = renderer, reader
        if needs_schemas and not renderer.takes_tools:
            raise ValueError("The chat template does not support tools. Set chat_template_path to one that does.")
        self._takes_several = False
        with suppress(DataError):
            self._takes_several = bool(self._written(_TRIAL, _TRIAL))
        if getattr(renderer.tokenizer, "response_template", None):
            return
        try:
            self._learn()
            is_read = self._calls(self._written(_TRIAL), [_schema(_TRIAL)]) == [Call(_NAME, _TRIAL)]
        except (DataError, ValueError):
            is_read = False
        if not is_read:
            raise ValueError(
                "The tool calls that this chat template writes cannot be parsed. Set the tokenizer's "
                "response_template, or set chat_template_path to another template."
            )

    def __call__(
        self, ids: list[int], text: str, context: list[int], schemas: Sequence[Row]
    ) -> tuple[Message, list[Call]]:
        """The turn of these `ids`, whose `text` is without a terminator, after the tokens in `context`."""
        if getattr(self._renderer.tokenizer, "response_template", None):
            found, calls = self._by_response_template(ids, text, context, schemas)
        else:
            found, calls = self._by_chat_template(text, context, schemas)
        if len(calls) > 1 and not self._takes_several:  # The template could not write this turn.
            calls = [Call("unknown", {}, "Make only one tool call at a time.")]
        return found | ({"tool_calls": [call.as_dict() for call in calls]} if calls else {}), calls

    def _by_chat_template(self, text: str, context: list[int], schemas: Sequence[Row]) -> tuple[Message, list[Call]]:
        opener, closer = self._renderer.reasoning_tags
        start = text.find(closer) + len(closer) if closer in text else 0  # A call that is only thought of is none.
        first = self._opener.search(text, start)
        answer, reasoning = self._reader.reply(text[: first.start()].rstrip() if first else text, context)
        if first and closer in answer and self._renderer.takes_reasoning:  # The template will write this turn again.
            reasoning, _, answer = (each.strip() for each in answer.lstrip().removeprefix(opener).partition(closer))
        for token in re.findall("^<[^<>]+>", closer):  # A call may end the reasoning with only the start of its closer.
            reasoning = reasoning.partition(token)[0]
        return message("assistant", answer, reasoning), self._calls(text[start:], schemas)

    def _by_response_template(
        self, ids: list[int], text: str, context: list[int], schemas: Sequence[Row]
    ) -> tuple[Message, list[Call]]:
        try:
            parsed: Any = self._renderer.tokenizer.parse_response(ids, prefix=context, tools=list(map(dict, schemas)))
        except (*_UNREADABLE, KeyError) as error:
            return message("assistant", text), [_unreadable(error)]
        calls = [_from_object(each.get("function", each)) for each in parsed.pop("tool_calls", None) or ()]
        return {**parsed, **message("assistant", parsed.get("content") or "")}, calls

    def _written(self, *calls: Row) -> str:
        """The text that a model writes for these calls."""
        renderer, schemas = self._renderer, [_schema(calls[0])]
        answer = message("assistant", "") | {"tool_calls": [Call(_NAME, dict(each)).as_dict() for each in calls]}
        text = last_turn(renderer, *renderer.adapt([message("user", "?"), answer], {"tools": schemas})).answer
        text = next((text.removesuffix(each) for each in renderer.terminators if text.endswith(each)), text)
        text = self._reader.text(renderer.tokenizer.encode(text, add_special_tokens=False))
        return text.rpartition(renderer.reasoning_tags[1])[2]

    def _learn(self) -> None:
        numbers, texts = (dict(zip(_KEYS, each, strict=True)) for each in (_NUMBERS, _TEXTS))
        before, after_name, self._assign, between, _, end = _around(self._written(numbers), _NUMBERS)
        opener, in_object = before.strip(), re.search(r'\[?\s*\{[^{}]*"$', before)
        self._form = "object" if in_object else "json" if after_name.rstrip().endswith('{"') else "delimited"
        if in_object:
            opener = before[: in_object.start()].strip()
        elif after_name == "(":
            self._form, opener, self._end = "python", opener.removesuffix("["), end.lstrip(")]").strip()
        with suppress(DataError, ValueError):  # The first call may have more before it than a later one.
            later = self._written(numbers, numbers).split(str(_NUMBERS[1]))[1].partition(_NAME)[0]
            shared = before[len(before) - common_start(before[::-1], later[::-1]) :].strip()
            opener = shared if shared and self._form in ("json", "delimited") else opener
        self._opener = re.compile(_loosely(opener) if opener else r'(?=\[?\s*\{\s*"name"\s*:)')
        if not opener and not in_object:
            raise ValueError("nothing marks a call")
        if self._form == "delimited":
            _, _, assign, between_texts, _, _ = _around(self._written(texts), _TEXTS)
            self._quotes = assign.removeprefix(self._assign), between_texts.removesuffix(between)
            self._after_name, self._between, self._end = after_name, between, end.rstrip()

    def _calls(self, text: str, schemas: Sequence[Row]) -> list[Call]:
        calls, position = [], 0
        while opened := self._opener.search(text, position):
            position = max(opened.end(), opened.start() + 1)
            try:
                found, position = self._read(text, opened.end(), schemas)
                calls += found
            except _UNREADABLE as error:
                calls.append(_unreadable(error))
        return calls

    def _read(self, text: str, start: int, schemas: Sequence[Row]) -> tuple[list[Call], int]:
        """The calls after one opener, and where they end."""
        start = len(text) - len(text[start:].lstrip())
        if self._form == "object":
            value, end = _DECODER.raw_decode(text, start)
            return list(map(_from_object, value if value and isinstance(value, list) else [value])), end
        if self._form == "python":
            end = text.index(self._end, start) if self._end else len(text)
            return _from_python(text[start:end].strip()), end
        if not (name := re.compile(_NAME_PATTERN).match(text, start)):
            raise ValueError("it has no name")
        if self._form == "json":
            arguments, end = _DECODER.raw_decode(text, text.index("{", name.end()))
            return [Call(name[0], arguments)], end
        end = later.start() if (later := self._opener.search(text, name.end())) else len(text)
        functions = (each.get("function", each) for each in schemas)
        schema = next((each for each in functions if _entry(each, "name") == name[0]), None)
        types = _entry(_entry(schema, "parameters"), "properties")
        return [Call(name[0], self._arguments(text[name.end() : end], types))], end

    def _arguments(self, text: str, types: object) -> Row:
        """Each value reaches to the next delimiter that is followed by a key, and lies in no string or bracket."""
        if not (key := re.match(rf"\s*{_loosely(self._after_name)}\s*(\w+){_loosely(self._assign)}", text)):
            return {}
        if not (ends := list(re.finditer(_loosely(self._end), text))):
            raise ValueError("it is not closed")
        arguments, name, start = {}, key[1], key.end()
        for key in re.compile(rf"{_loosely(self._between)}\s*(\w+){_loosely(self._assign)}").finditer(text, start):
            if self._is_whole(text[start : key.start()]):
                arguments[name] = self._value(text[start : key.start()], _entry(types, name))
                name, start = key[1], key.end()
        return arguments | {name: self._value(text[start : ends[-1].start()], _entry(types, name))}

    def _is_whole(self, value: str) -> bool:
        opening, closing = self._quotes
        if not opening:
            return True  # Such a template has delimiters that no value holds.
        bare = re.sub(f"{re.escape(opening)}.*?{re.escape(closing)}", "", value, flags=re.DOTALL)
        return opening not in bare and sum(map(bare.count, "[{")) == sum(map(bare.count, "]}"))

    def _value(self, text: str, schema: object) -> object:
        (opening, closing), padding = self._quotes, self._assign[len(self._assign.rstrip()) :]
        text = text.removeprefix(padding).removesuffix(padding)
        if opening:  # As JSON, with quotes around its strings and keys.
            parts = re.split(f"{re.escape(opening)}(.*?){re.escape(closing)}", text, flags=re.DOTALL)
            parts[::2] = [re.sub(r"([A-Za-z_]\w*)\s*:", r'"\1":', each) for each in parts[::2]]
            parts[1::2] = map(json.dumps, parts[1::2])
            text = "".join(parts)
        return text if not opening and _entry(schema, "type") == "string" else _literal(text)


def _around(text: str, values: Sequence[object]) -> tuple[str, ...]:
    """What a template wrote before, between and after the name, the keys and the values."""
    parts = (_NAME, _KEYS[0], values[0], _KEYS[1], values[1])
    if not (found := re.fullmatch("(.*?)" + "".join(f"{each}(.*?)" for each in parts), text, re.DOTALL)):
        raise ValueError("the template leaves out a part of the call")
    return found.groups()


def _entry(schema: object, key: str) -> object:
    """A dataset's schemas may lack any part."""
    return schema.get(key) if isinstance(schema, Mapping) else None


def _loosely(literal: str) -> str:
    """A pattern for it, with any white space or none between its words."""
    return r"\s*".join(map(re.escape, literal.split())).replace(_NAME, _NAME_PATTERN)


def _schema(arguments: Row) -> Row:
    properties = {key: {"type": _TYPES[type(value)], "description": "?"} for key, value in arguments.items()}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    return {"type": "function", "function": {"name": _NAME, "description": "?", "parameters": parameters}}


def _from_object(call: object) -> Call:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return _unreadable("it has no name")
    arguments = call.get("arguments", call.get("parameters")) or {}
    with suppress(*_UNREADABLE):
        arguments = _DECODER.decode(arguments) if isinstance(arguments, str) else arguments
    return Call(call["name"], arguments) if isinstance(arguments, dict) else _unreadable("its arguments have no names")


def _from_python(text: str) -> list[Call]:
    """Calls with keywords, in a list or on lines of their own. Nothing is run."""
    try:
        nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)]
    except (SyntaxError, MemoryError) as error:
        raise ValueError(str(error)) from error
    if not nodes or any(node.args or not isinstance(node.func, ast.Name) for node in nodes):
        raise ValueError("expected name(keyword=value)")
    sources = [
        {str(each.arg): ast.get_source_segment(text, each.value) or "" for each in node.keywords} for node in nodes
    ]
    return [
        Call(ast.unparse(node.func), {key: _literal(source) for key, source in each.items()})
        for node, each in zip(nodes, sources, strict=True)
    ]


def _literal(text: str) -> object:
    """The value that a text spells in JSON or in Python, or else the text."""
    with suppress(*_UNREADABLE):
        return _DECODER.decode(text)
    with suppress(*_UNREADABLE, SyntaxError, TypeError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(text.strip())))
    return text


def _unreadable(cause: object) -> Call:
    return Call("unknown", {}, f"The tool call cannot be read: {cause}.")
