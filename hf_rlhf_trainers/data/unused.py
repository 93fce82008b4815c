"""Noticing what a row holds that does not reach its record."""

import difflib
import re
from collections.abc import Mapping
from functools import lru_cache

from .errors import short
from .fields import plain_name, texts_in
from .records import Record

CONTEXT_COLUMNS = ("system", "system_prompt", "history")
_PROMPT_LIKE = (*CONTEXT_COLUMNS, "prompt", "instruction", "question", "query", "context", "input")
_ANSWER_LIKE = ("answer", "response", "output")
_FOR_TEMPLATES = ("tools", "functions", "chat_template_kwargs")
_EMPTY: tuple[object, ...] = ("", "[]", "{}", [], {})
_PROSE = re.compile(r"\S\s+\S+\s+\S|[^\x00-\u2e7f]{4}")  # Three words, or a few characters of a script without spaces.
_LIST_OF_TEXTS = re.compile(r"""\[(["']).*\1\]""", re.DOTALL)


def unused_warnings(record: Record, only: tuple[str, ...] | None = None) -> list[str]:
    """Signs that the row's text did not all reach its record, each to follow "3 of 8 rows".

    A column counts if its name is like a prompt's or if it holds prose; or else if it is among `only`.
    """
    warnings = [record.warning]
    for column, value in record.other_columns.items():
        if column in _FOR_TEMPLATES and isinstance(value, str | list | dict) and value not in _EMPTY:
            warnings.append(f"have `{column}`, which is ignored because they are plain text and not conversations")
        elif (column in only if only else _is_suspect(column, value, record)) and is_left_out(value, record.wholes()):
            name = short(column)[1:-1] if isinstance(column, str) else short(column)
            advice = "to use it, merge it into another column or set `columns`"
            warnings.append(f"have text in `{name}` that is left out; {advice}")
    if record.responses and not any(record.responses):
        warnings.append("have no text in any response")
    if (
        len(record.responses) == 2
        and not record.is_conversation
        and all(map(_LIST_OF_TEXTS.fullmatch, record.responses))
    ):
        warnings.append(
            "have responses that look like lists but are read as text; to rank the items of a list, use `responses`"
        )
    return warnings


def is_left_out(value: object, content: object) -> bool:
    """Whether `value` holds a text that `content` lacks."""
    if isinstance(value, list) and all(isinstance(item, Mapping) for item in value):
        value = [item.get("content", item.get("value")) for item in value]
    kept = "\0".join(texts_in(content))
    return any(text.strip() not in kept for text in texts_in(value))


def _is_suspect(column: str, value: object, record: Record) -> bool:
    if column == "text":  # Beside a prompt or a conversation, it is usually the whole example once more.
        return record.prompt == ""
    if _is_like_a_prompt(column) or (column in _ANSWER_LIKE and not record.responses):
        return True
    return any(_PROSE.search(text, 0, 200) for text in texts_in(value))


@lru_cache(maxsize=4096)
def _is_like_a_prompt(column: str) -> bool:
    return bool(difflib.get_close_matches(plain_name(column), _PROMPT_LIKE, n=1, cutoff=0.8))
