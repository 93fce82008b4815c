"""The one record that every dataset layout becomes: a prompt, K responses and optional scores."""

import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

Message = dict[str, Any]
Content = str | list[Message]
Row = Mapping[str, Any]

_LAYOUTS = "text; messages; prompt + completion; chosen + rejected; prompt + responses; or prompt alone"
_RANKING_COLUMNS = ("chosen", "rejected", "responses")
_SINGLE_COLUMNS = ("completion", "messages", "text")


class DataError(ValueError):
    """A row or a dataset cannot be used. The message says which, and why."""


@dataclass(frozen=True)
class Record:
    """A prompt and its responses, either all text or all messages. A whole example is `prompt + response`.

    Attributes:
        prompt: What is given. Empty when each response is a whole text or conversation.
        responses: One for fine-tuning or scoring, several for ranking, none for a bare prompt.
        scores: One for each response, higher is better. Without them the responses are best first.
        margin: How far ahead a better response should score.
        template_options: Keywords for the chat template, such as `tools`.
    """

    prompt: Any
    responses: tuple[Any, ...]
    scores: tuple[float, ...] | None = None
    margin: float = 0.0
    template_options: dict[str, Any] = field(default_factory=dict)

    @property
    def is_conversation(self) -> bool:
        """Whether the prompt and responses are messages."""
        return not isinstance(self.prompt, str)

    def awaiting_reply(self) -> "Record":
        """A conversation that the assistant does not end as a bare prompt; any other record as it is."""
        if not self.is_conversation or len(self.responses) != 1:
            return self
        whole = self.prompt + self.responses[0]
        return self if whole[-1]["role"] == "assistant" else replace(self, prompt=whole, responses=())


def is_raw(row: Any) -> bool:
    """Whether `row` has columns that `read_record` reads."""
    return isinstance(row, Mapping) and any(column in row for column in ("prompt", *_RANKING_COLUMNS, *_SINGLE_COLUMNS))


def read_record(row: Row, ranking: bool = True) -> Record:
    """Recognise the row's layout from its columns. Of several layouts, `ranking` prefers those that compare."""
    if not is_raw(row):
        found = f"the columns {sorted(row)}" if isinstance(row, Mapping) else reprlib.repr(row)
        raise DataError(f"found {found}; expected {_LAYOUTS}")

    # Arrow fills the columns that a row lacks with None, so a column with a value goes before one without.
    preferred = _RANKING_COLUMNS + _SINGLE_COLUMNS if ranking else _SINGLE_COLUMNS + _RANKING_COLUMNS
    columns = [column for column in preferred if column in row]
    column = next((column for column in columns if row[column] is not None), columns[0] if columns else None)
    prompt = row.get("prompt")
    if column in ("chosen", "rejected"):
        responses = [_content(row.get(side), side) for side in ("chosen", "rejected")]
    elif column == "responses":
        responses = [_content(response, column) for response in _items(row[column], column)]
    elif column is not None:
        responses = [_content(row[column], column)]
        prompt = prompt if column == "completion" else None
    else:
        responses = []
    prompt = None if prompt is None and responses else _content(prompt, "prompt")

    prompt, responses = _in_one_form(prompt, responses)
    scores = read_scores(row, len(responses)) if column == "responses" else None
    return Record(prompt, tuple(responses), scores, read_margin(row), _template_options(row))


def read_scores(row: Row, responses: int) -> tuple[float, ...] | None:
    """The row's `scores`, one for each response, if it has any."""
    if row.get("scores") is None:
        return None
    scores = tuple(_number(score, "scores") for score in _items(row["scores"], "scores"))
    if len(scores) != responses:
        raise DataError(f"`scores` has {len(scores)} entries; expected one for each of the {responses} responses")
    return scores


def read_margin(row: Row) -> float:
    """The row's `margin`, or 0."""
    return 0.0 if row.get("margin") is None else _number(row["margin"], "margin")


def read_token_ids(value: Any, column: str) -> list[int]:
    """A list, array or tensor of token ids as a list."""
    ids = _items(value, column)
    if not all(isinstance(token, int) for token in ids):
        raise _unexpected(column, value, "a list of token ids")
    return ids


def _in_one_form(prompt: Content | None, responses: list[Any]) -> tuple[Any, list[Any]]:
    if all(isinstance(part, str) for part in (prompt or "", *responses)):
        return prompt or "", responses
    responses = [[{"role": "assistant", "content": text}] if isinstance(text, str) else text for text in responses]
    # Many preference sets repeat the prompt at the start of both conversations.
    if isinstance(prompt, str):
        repeated = not prompt or all(response[0]["role"] != "assistant" for response in responses)
        return [] if repeated else [{"role": "user", "content": prompt}], responses
    if prompt and responses and all(response[: len(prompt)] == prompt for response in responses):
        return prompt, [response[len(prompt) :] for response in responses]
    return prompt or [], responses


def _content(value: Any, column: str) -> Content:
    if isinstance(value, str):
        return value
    if not isinstance(value, Sequence) or not value or not all(isinstance(message, Mapping) for message in value):
        raise _unexpected(column, value, "text or a list of messages")
    messages = []
    for message in value:
        # Templates test for keys such as `tool_calls`, which Arrow gives to every message.
        present = {key: entry for key, entry in message.items() if entry is not None}
        if not isinstance(present.get("role"), str) or not {"content", "tool_calls"} & present.keys():
            raise _unexpected(column, message, "a message with `role` and `content`")
        messages.append({"content": "", **present})
    return messages


def _template_options(row: Row) -> dict[str, Any]:
    options = {key: value for key, value in (row.get("chat_template_kwargs") or {}).items() if value is not None}
    if tools := row.get("tools"):
        try:
            options["tools"] = json.loads(tools) if isinstance(tools, str) else tools
        except json.JSONDecodeError:
            raise _unexpected("tools", tools, "a list of tool schemas, or its JSON") from None
    return options


def _items(value: Any, column: str) -> list[Any]:
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, list | tuple) or not items:
        raise _unexpected(column, value, "a list that is not empty")
    return list(items)


def _number(value: Any, column: str) -> float:
    number = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(number, Real) or not math.isfinite(number):
        raise _unexpected(column, value, "a finite number")
    return float(number)


def _unexpected(column: str, value: Any, expected: str) -> DataError:
    return DataError(f"`{column}` holds {reprlib.repr(value)}; expected {expected}")
