"""A row's fields as text, numbers and lists. In a table every cell is text, so numbers and lists may come as text."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

from .errors import DataError, short, unexpected

Row = Mapping[str, Any]

MAX_ROW_SIZE = 10_000_000
"""The most characters in a row, or token ids in one of its fields: over twice a context of a million tokens."""

LARGEST_FP32 = 3.4028234e38

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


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
            raise unexpected(column, value, "a decimal point, since that comma could also mark thousands")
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
    with suppress(ValueError):
        # As pandas writes a list. Only exactly so, since Python would read NumPy's ['a' 'b'] as ['ab'].
        if repr(structure := read_python_literal(value)) == value:
            return structure
    raise unexpected(column, value, f"{expected}, or its JSON")


def read_python_literal(text: str) -> object:
    """Lists, dicts, text and numbers as Python prints them. Nothing is executed; anything else is a `ValueError`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(text)))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(str(error)) from error


def read_list(value: object, column: str, expected: str = "a list that is not empty") -> list[Any]:
    """A list with at least one item."""
    items = read_structure(value, column, expected)
    if not isinstance(items, list | tuple) or not items:
        raise unexpected(column, value, expected)
    return list(items)


def read_token_ids(value: object, column: str) -> list[int]:
    """A list, array or tensor of token ids as a list."""
    ids = read_list(value, column, "a list of token ids")
    if len(ids) > MAX_ROW_SIZE:
        raise DataError(f"`{column}` holds {len(ids):,} token ids; the limit is {MAX_ROW_SIZE:,}")
    if not all(isinstance(token, int) for token in ids):
        raise unexpected(column, value, "a list of token ids")
    return ids


def texts_in(value: object) -> Iterator[str]:
    """Every string in nested lists and dicts."""
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), str):
            yield value
        elif isinstance(value, list | tuple | dict):
            pending += value.values() if isinstance(value, dict) else value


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
