"""The predictions file."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

PREDICTIONS_NAME = "generated_predictions.jsonl"

# Legal in JSON strings, but line breaks to `str.splitlines` and to some editors, commands to a terminal, or no UTF-8.
_ESCAPED = (range(0x7F, 0xA0), range(0x2028, 0x202F), range(0x2066, 0x206A), range(0xD800, 0xE000))
_ESCAPES = {code: f"\\u{code:04x}" for codes in _ESCAPED for code in codes}


def scores_row(scores: list[float], ranks: list[int]) -> dict[str, float | list[float]]:
    """The row for the scores of a single text, of a pair, or of ranked responses."""
    if len(scores) == 1:
        return {"score": scores[0]}
    return {"chosen": scores[0], "rejected": scores[1]} if ranks == [0, 1] else {"scores": scores}


def write_predictions(rows: Iterable[Mapping[str, object]], path: Path) -> None:
    """Write `rows` as JSON Lines in unescaped UTF-8. An earlier file is replaced only by a complete one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(map(json_line, rows))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def append_lines(rows: Iterable[Mapping[str, object]], path: Path) -> None:
    """Add `rows` to a file in the same form."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(map(json_line, rows))


def drop_steps_from(step: int, path: Path) -> None:
    """Remove the lines from this `step` on, which a resumed run writes again, and any line that a crash cut short."""
    if path.is_file():
        lines = path.read_bytes().splitlines(keepends=True)
        rows = (json.loads(line) for line in lines if line.endswith(b"}\n"))
        if len(kept := [row for row in rows if row["step"] < step]) < len(lines):
            write_predictions(kept, path)


def json_line(row: Mapping[str, object], default: Callable[[object], object] | None = None) -> str:
    """One row as a line of such a file. `default` converts what JSON has no type for."""
    return json.dumps(_finite(row), ensure_ascii=False, default=default).translate(_ESCAPES) + "\n"


def as_json(value: object) -> object:
    """Any value as one that JSON has a type for, which in the end is its text."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): as_json(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    return value if isinstance(value, str | int | float | None) else str(value)


def _finite(value: object) -> object:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
