"""The predictions file."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

PREDICTIONS_NAME = "generated_predictions.jsonl"

# Legal in JSON strings, but line breaks to `str.splitlines` and to some editors.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def write_predictions(rows: Iterable[Mapping[str, Any]], path: Path) -> None:
    """Write `rows` as JSON Lines in unescaped UTF-8. An earlier file is replaced only by a complete one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(map(_line, rows))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def append_lines(rows: Iterable[Mapping[str, Any]], path: Path) -> None:
    """Add `rows` to a file in the same form."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8", newline="\n") as file:
        file.writelines(map(_line, rows))


def _line(row: Mapping[str, Any]) -> str:
    line = json.dumps({key: _finite(value) for key, value in row.items()}, ensure_ascii=False)
    return line.translate(_LINE_BREAKS) + "\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, list):
        return [_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
