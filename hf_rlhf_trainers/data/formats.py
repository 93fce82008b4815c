"""Recognising a row's dataset format from its columns, and reading it as a `Record`."""

from collections.abc import Mapping
from math import isfinite
from typing import Any

from .chat.messages import Message, message, read_messages, read_tools, spelt_messages
from .errors import DataError, short, unexpected
from .fields import Row, check_texts, is_blank, read_number, read_responses, read_structure, read_text, refuse_media
from .layouts import Layout, converted, find_layout
from .ranking import read_margin, read_scores
from .records import Content, Record
from .unused import is_left_out

_RANKING_COLUMNS = ("chosen", "rejected", "responses")
_SINGLE_COLUMNS = ("completion", "messages", "conversations", "output", "text")
RESPONSE_COLUMNS = (*_RANKING_COLUMNS, *_SINGLE_COLUMNS)
PROMPT_COLUMNS = ("prompt", "instruction")
_FORMAT_COLUMNS = frozenset({*RESPONSE_COLUMNS, *PROMPT_COLUMNS}) - {"output"}
OPTIONAL_COLUMNS = ("input", "system", "history", "scores", "margin", "reward", "tools", "chat_template_kwargs")

EXPECTED_FORMATS = (
    "text, messages, prompt + completion, chosen + rejected, prompt + responses, instruction + output, conversations, "
    "or prompt alone. For other names set `columns`, as in prompt=question,completion=answer"
)


def is_raw(row: object) -> bool:
    """Whether `row` has columns that `read_record` reads."""
    if not isinstance(row, Mapping):
        return False
    return _has_format(row) or _layout(row, True) is not None


def in_a_format(row: Row, ranking: bool) -> tuple[Row, Layout | None]:
    """The row with the formats' columns, and the published layout that it was converted from, if any."""
    layout = _layout(row, ranking) if isinstance(row, Mapping) else None
    return (row if layout is None else converted(row, layout)), layout


def read_record(row: Row, ranking: bool = True, sampled: bool = False) -> Record:
    """Read a row of any format. If it fits several, `ranking` prefers those that compare responses.

    `sampled` responses are what a model wrote, so a text stays a text even if it spells out messages.
    """
    row, layout = in_a_format(row, ranking)
    if not (isinstance(row, Mapping) and _has_format(row)):
        found = f"the columns {short(list(row))}" if isinstance(row, Mapping) else short(row)
        raise DataError(f"found {found}; expected {EXPECTED_FORMATS}")
    refuse_media(row)
    fields, column = _Fields(row), _response_column(row, ranking)
    responses = _responses(fields, column, sampled)
    lacks_question = column == "messages" and responses[0][0]["role"] == "assistant" and fields.has("prompt")
    prompt_column, prompt = _prompt(fields, "completion" if lacks_question else column)
    if prompt_column == "instruction" and len(responses) == 1:
        # Alpaca's history is part of what is learnt, as a conversation's earlier turns are.
        responses = [prompt + _as_reply(responses[0])]
        prompt = None
    prompt, responses = _in_one_form(prompt, responses)
    if prompt_column == "prompt" and not prompt and is_left_out(row["prompt"], responses):
        prompt_column = None  # It was taken for a copy of the conversations' start, and is none.
        del fields.read["prompt"]

    options: Row = {}
    if not isinstance(prompt, str):
        prompt, options = _system_message(fields, prompt or responses[0]) + prompt, _template_options(fields)
    scores, margin = _scores(fields, column, len(responses)), read_margin(fields) if len(responses) > 1 else 0.0
    check_texts(fields.read)
    format_name = _format_name(prompt_column, column, len(responses), scores is not None)
    others = {name: row[name] for name in row if name not in fields.read}
    name, warning = (format_name, "") if layout is None else (layout.name, layout.warning)
    return Record(prompt, tuple(responses), scores, margin, options, name, others, warning)


def _has_format(row: Row) -> bool:
    return any(column in _FORMAT_COLUMNS for column in row)


def _layout(row: Row, ranking: bool) -> Layout | None:
    column = _response_column(row, ranking)
    return find_layout(row, column is not None and row[column] is not None, ranking)


class _Fields(dict[str, object]):
    """A row that remembers which of its fields were asked for with `get`."""

    def __init__(self, row: Row) -> None:
        super().__init__(row)
        self.read: dict[str, object] = {}

    def get(self, column: str, default: object = None) -> object:
        self.read[column] = super().get(column, default)
        return self.read[column]

    def has(self, column: str) -> bool:
        return super().get(column) is not None


def _response_column(row: Row, ranking: bool) -> str | None:
    # Beside `chosen`, ShareGPT's conversation is only the prompt.
    ranking = ranking or (row["chosen"] is not None if "chosen" in row and "conversations" in row else False)
    preferred = _RANKING_COLUMNS + _SINGLE_COLUMNS if ranking else _SINGLE_COLUMNS + _RANKING_COLUMNS
    columns = [column for column in preferred if column in row and (column != "output" or "instruction" in row)]
    # Arrow fills the columns that a row lacks with None, so a column with a value goes before one without.
    return next((column for column in columns if row[column] is not None), columns[0] if columns else None)


def _responses(fields: _Fields, column: str | None, sampled: bool) -> list[Any]:
    def content(item: object, name: str) -> Content:
        return item if sampled and isinstance(item, str) else _content(item, name)

    if column is None:
        return []
    value = fields.get(column)
    if column in ("chosen", "rejected"):
        return [_content(fields.get(side), side) for side in ("chosen", "rejected")]
    if column in ("messages", "conversations"):
        return [read_messages(value, column)]
    if column == "responses" or (column == "output" and isinstance(value, list)):
        return [content(item, f"{column}[{index}]") for index, item in enumerate(read_responses(value, column))]
    if column == "text":
        return [value if isinstance(value, str) else _content(value, column)]
    is_number = type(value) is int or (type(value) is float and isfinite(value))
    return [str(value) if is_number else content(value, column)]


def _prompt(fields: _Fields, response_column: str | None) -> tuple[str | None, Any]:
    """The column that holds the prompt, and the prompt. Both are None if the responses are whole."""
    if response_column in ("messages", "conversations", "text"):
        return None, None
    if fields.has("prompt") and response_column != "output":
        return "prompt", _content(fields.get("prompt"), "prompt")
    if fields.has("instruction") or response_column == "output":
        return "instruction", _alpaca_prompt(fields)
    for column in filter(fields.has, ("conversations", "messages")):
        turns = read_messages(fields.get(column), column)
        if turns[-1]["role"] != "assistant":
            return column, turns
        if column == "conversations":
            raise DataError(
                "`conversations` ends with an answer; expected it to end with the message that `chosen` replies to"
            )
    # A pair may be whole; anything else that has the column has lost its prompt.
    if response_column not in _RANKING_COLUMNS and (lost := [name for name in PROMPT_COLUMNS if name in fields]):
        raise unexpected(lost[0], None, "text or a list of messages")
    return None, None


def _alpaca_prompt(fields: _Fields) -> list[Message]:
    turns, history, expected = [], fields.get("history"), "a list of [question, answer] pairs"
    history = [] if is_blank(history) else read_structure(history, "history", expected)
    if not isinstance(history, list | tuple):
        raise unexpected("history", history, expected)
    for pair in history:
        if not isinstance(pair, list | tuple) or [type(text) for text in pair] != [str, str]:
            raise unexpected("history", history, expected)
        turns += [message("user", pair[0]), message("assistant", pair[1])]
    parts = [read_text(fields.get("instruction"), "instruction")]
    if not is_blank(fields.get("input")):
        parts.append(read_text(fields.get("input"), "input"))
    return read_messages([*turns, message("user", "\n".join(filter(None, parts)))], "history")


def _content(value: object, column: str) -> Content:
    if isinstance(value, str):
        return _spelt(value, column) or value
    value = read_structure(value, column, "")
    if isinstance(value, Mapping) and "0" in value:
        raise unexpected(column, value, "one row's text; from pandas, save with to_json(orient='records')")
    if not value or not isinstance(value, list | tuple | Mapping):
        raise unexpected(column, value, "text or a list of messages")
    return read_messages(value, column)


def _spelt(text: str, column: str) -> list[Message] | None:
    """The messages in a text, unless they are what a prompt asks about, or what an answer was asked to write."""
    if column.startswith("output") or (spelt := spelt_messages(text)) is None:
        return None
    messages = read_messages(spelt, column)
    is_quoted = {"prompt": messages[-1]["role"] == "assistant", "completion": messages[0]["role"] != "assistant"}
    return None if is_quoted.get(column) else messages


def _as_reply(response: Content) -> list[Message]:
    return [message("assistant", response)] if isinstance(response, str) else response


def _in_one_form(prompt: Content | None, responses: list[Any]) -> tuple[Any, list[Any]]:
    if all(isinstance(part, str) for part in (prompt or "", *responses)):
        return prompt or "", responses
    responses = [_as_reply(response) for response in responses]
    # Without a prompt, a conversation that the assistant opens is whole too.
    wholes = [
        each
        for each in responses
        if each[0]["role"] != "assistant" or (not prompt and any(turn["role"] == "user" for turn in each))
    ]
    if not isinstance(prompt, list) and wholes:
        # Many preference sets repeat the prompt at the start of both conversations, and some at the start of one.
        context = before_last_answer(wholes[0])
        return [], [response if response in wholes else context + response for response in responses]
    if not isinstance(prompt, list):
        return [message("user", prompt)] if prompt else [], responses
    return prompt, [each[len(prompt) :] if each[: len(prompt)] == prompt else each for each in responses]


def before_last_answer(messages: list[Message]) -> list[Message]:
    """A conversation without the assistant's turns at its end."""
    return messages[: max((turn + 1 for turn, entry in enumerate(messages) if entry["role"] != "assistant"), default=0)]


def _system_message(fields: _Fields, opening: list[Message]) -> list[Message]:
    if opening[0]["role"] == "system" or is_blank(fields.get("system")):
        return []
    return [message("system", read_text(fields.get("system"), "system"))]


def _template_options(fields: _Fields) -> Row:
    options: dict[str, Any] = {}
    if not is_blank(keywords := fields.get("chat_template_kwargs")):
        if not isinstance(keywords := read_structure(keywords, "chat_template_kwargs", "a dict"), Mapping):
            raise unexpected("chat_template_kwargs", keywords, "a dict")
        options = {key: value for key, value in keywords.items() if value is not None}
    for column in filter(fields.has, ("tools", "functions")):
        if not is_blank(tools := fields.get(column)) and (tools := read_structure(tools, column, "a list of schemas")):
            options["tools"] = [*options.get("tools", ()), *read_tools(tools, column)]
    return options


def _scores(fields: _Fields, column: str | None, responses: int) -> tuple[float, ...] | None:
    if column == "responses":
        return read_scores(fields, responses)
    if responses == 1 and not is_blank(fields.get("reward")):
        return (read_number(fields.get("reward"), "reward"),)
    return None


def _format_name(prompt_column: str | None, column: str | None, responses: int, scored: bool) -> str:
    if prompt_column == "instruction" or "conversations" in (prompt_column, column):
        family = "Alpaca" if prompt_column == "instruction" else "ShareGPT"
        return family + {0: " prompts", 1: ""}.get(responses, " ranking")
    columns = [prompt_column, *(("chosen", "rejected") if column in ("chosen", "rejected") else (column,))]
    if scored:
        columns.append("scores" if column == "responses" else "reward")
    return " + ".join(filter(None, columns))
