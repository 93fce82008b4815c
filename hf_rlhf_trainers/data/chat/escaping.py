"""Keeping a template's turn markers in users' text from becoming the tokens that they spell."""

import re
from collections.abc import Iterable
from typing import Any

ESCAPE = "\ufdd0\ufdd1"
"""No token reaches across it, and it has no token itself. Unicode reserves these characters for a program's own use."""


class Escaper:
    """Puts `ESCAPE` inside each of `markers`, so that neither a template nor the tokenizer recognises it."""

    def __init__(self, markers: Iterable[str]) -> None:
        starts = (f"{re.escape(marker[0])}(?={re.escape(marker[1:])})" for marker in markers if len(marker) > 1)
        self._starts = re.compile("|".join(starts) or "(?!)")

    def __call__(self, value: Any) -> Any:
        """A text, or nested lists and dicts of texts, with the markers escaped."""
        if isinstance(value, str):
            return self._starts.sub(lambda start: start[0] + ESCAPE, value)
        if isinstance(value, dict):
            return {self(key): self(entry) for key, entry in value.items()}
        return [self(entry) for entry in value] if isinstance(value, list) else value


def unescaped(text: str) -> str:
    """A text as the user wrote it."""
    return text.replace(ESCAPE, "")
