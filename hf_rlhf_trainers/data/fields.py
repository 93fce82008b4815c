"""A row's fields as text, numbers and lists. In a table every cell is text, so numbers and lists may come as text."""

import ast
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any
from warnings import catch_warnings

from .errors import DataError, short, unexpected

Row = Mapping[str, Any]

MAX_ROW_SIZE = 10_000_000
"""The most characters in a row, or token ids in one of its fields: over twice a context of a million tokens."""

MAX_COLUMNS = 4_096
MAX_RESPONSES = 1_024

LARGEST_FP32 = 3.4028234e38

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_MEDIA_COLUMNS = frozenset({"image", "images", "video", "videos", "audio", "audios"})
# A quoted text, the two ends of NumPy's array(...), a number or a name, and any other character.
_LITERAL_TOKEN = re.compile(r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|,\s*dtype=[^)]*\)|array\(|[\w.+-]+|\S""")


def by_row(columns: Mapping[str, Sequence[object]]) -> Iterator[dict[str, Any]]:
    """The rows of a batch that `datasets` gives by column."""
    return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


def plain_name(column: object) -> str:
    """A column's name in lower case, with underscores between its words."""
    return "_".join(str(column).lower().replace("-", " ").split())


def is_blank(value: object) -> bool:
    """Whether an optional field was left out, as None or as an empty cell."""
    return value is None or (isinstance(value, str) and not value.strip())


def read_text(value: object, column: str) -> str:
    """Text, exactly as it is."""
    if not isinstance(value, str):
        raise unexpected(column, value, "text")
    return value


def read_number(value: object, column: str) -> float:
    """A finite number, or its text with a decimal point or comma."""
    number = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(number, str) and _NUMBER.fullmatch(text := number.strip().replace("\N{MINUS SIGN}", "-")):
        if _MAYBE_THOUSANDS.fullmatch(text):
            raise unexpected(column, value, "a decimal point, since the comma could also be a thousands separator")
        number = float(text.replace(",", "."))
    with suppress(OverflowError):
        if isinstance(number, Real | Decimal) and math.isfinite(number):
            return float(number)
    raise unexpected(column, value, "a finite number")


def read_fp32(value: object, column: str) -> float:
    """A number that goes into a loss."""
    if abs(number := read_number(value, column)) > LARGEST_FP32:
        raise unexpected(column, value, "a number that is finite in fp32")
    return number


def read_structure(value: object, column: str, expected: str) -> Any:
    """A field that is never text, from an array, a tensor or its JSON."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    tokens = _LITERAL_TOKEN.findall(value) if value.lstrip().startswith(("[", "{")) else []
    if "..." in tokens:
        raise DataError(
            f"`{column}` holds {short(value)}, a list whose middle was replaced with '...', as to_csv() does to long "
            "arrays; save the data as JSON Lines or Parquet"
        )
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), catch_warnings(action="ignore"):
        return json.loads(json.dumps(ast.literal_eval(_as_python(tokens))), object_hook=_without_none)
    raise unexpected(column, value, f"{expected}, or its JSON")


def _without_none(fields: Row) -> Row:
    """Arrow gives nested dicts each other's keys, as None, and `to_csv` prints those."""
    return {key: value for key, value in fields.items() if value is not None}


def _as_python(tokens: list[str]) -> str:
    """A list as pandas and `datasets` print it. NumPy writes no commas, and Python would read ['a' 'b'] as ['ab']."""
    plain = [")" if token.startswith(",") and len(token) > 1 else token.removeprefix("array") for token in tokens]
    pairs = zip(["[", *plain], plain, strict=False)
    return "".join("," * (last not in "[{(:," and token not in "]}):,") + token for last, token in pairs)


def read_list(value: object, column: str, expected: str = "a list that is not empty") -> list[Any]:
    """A list with at least one item."""
    items = read_structure(value, column, expected)
    if not isinstance(items, list | tuple) or not items:
        raise unexpected(column, value, expected)
    return list(items)


def read_responses(value: object, column: str) -> list[Any]:
    """A list of responses, all of which will be compared with each other."""
    if len(responses := read_list(value, column)) > MAX_RESPONSES:
        raise DataError(f"`{column}` holds {len(responses):,} responses; the limit is {MAX_RESPONSES:,}")
    return responses


def read_token_ids(value: object, column: str) -> list[int]:
    """A list, array or tensor of token ids as a list."""
    ids = read_list(value, column, "a list of token ids")
    if len(ids) > MAX_ROW_SIZE:
        raise DataError(f"`{column}` holds {len(ids):,} token ids; the limit is {MAX_ROW_SIZE:,}")
    if not all(isinstance(token, int) for token in ids):
        raise unexpected(column, value, "a list of token ids")
    return ids


def texts_in(value: object) -> list[str]:
    """Every string in nested lists and dicts."""
    found, pending = [], [value]
    for each in pending:
        if isinstance(each, str):
            found.append(each)
        elif isinstance(each, dict):
            pending += each.values()
        elif isinstance(each, (list, tuple)):
            pending += each
    return found


def check_width(columns: int) -> None:
    """Raise if a row or a table has too many columns."""
    if columns > MAX_COLUMNS:
        raise DataError(f"it has {columns:,} columns; the limit is {MAX_COLUMNS:,}")


def refuse_media(fields: Row) -> None:
    """Raise if a row or a message has pictures or sounds, without which its text would be learnt out of context."""
    for column in fields:
        value = fields[column] if str(column).lower() in _MEDIA_COLUMNS else None
        if not is_blank(value) and not (isinstance(value, list | str) and value in ([], "[]")):
            raise DataError(
                f"`{column}` holds {short(value)}, and only text can be read; remove that column to train on the text "
                "alone, or pass a data_collator that prepares it"
            )


def check_texts(fields: Row) -> None:
    """Raise if the fields are too large together, or hold something that no tokenizer takes."""
    size = 0
    for column, value in fields.items():
        for text in texts_in(value):
            if (size := size + len(text)) > MAX_ROW_SIZE:
                raise DataError(f"`{column}` takes the row past the limit of {MAX_ROW_SIZE:,} characters")
            try:
                text.encode()
            except UnicodeEncodeError as error:
                found = short(text[max(error.start - 20, 0) : error.end + 20])
                raise DataError(
                    f"`{column}` holds {found}; expected valid text, not bytes in another encoding or half of a "
                    "surrogate pair"
                ) from None
