"""Rows to sample completions for."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..errors import DataError
from ..fields import Row
from ..formats import PROMPT_COLUMNS, RESPONSE_COLUMNS, overlooked_warning, read_record
from ..ranking import unpadded
from ..records import Content, Record
from ..truncation import keep_end, keep_start
from .base import Encoded, Limits, RowProcessor

_RESERVED = ("prompts", "completions", "completion_ids")
_CONTEXT = ("system", "system_prompt", "history")  # Any other column may be meant for the reward functions alone.


@dataclass(frozen=True)  # No tuple, so that loaders, which convert what lies in one, leave the columns alone.
class Prompt:
    """What a completion is sampled for.

    Attributes:
        ids: The tokens that the model reads, cut to fit.
        content: The whole prompt as the dataset has it: text, or messages.
        columns: The row's other fields.
    """

    ids: list[int]
    content: Content
    columns: Row


class PromptProcessor(RowProcessor):
    """Encodes the prompt of a row of any format, and keeps all its other fields for the reward functions.

    `limits.max_length` is the prompt's own.
    """

    fits_table = False

    def __call__(self, row: Row) -> Encoded:
        if self.is_tokenized(row):
            ids, warning = unpadded(row, "input_ids"), ""
            Limits(embeddings=self.limits.embeddings).check(ids)
            content = row.get("prompt") or self.records.tokenizer.decode(ids, skip_special_tokens=True)
        else:
            record = self.read(row)
            example, content = self.records.example(record), record.prompt
            ids, warning = example.input_ids, overlooked_warning(record, _CONTEXT) or example.warning
        columns = {name: value for name, value in row.items() if name not in ("prompt", "input_ids", "attention_mask")}
        if taken := [name for name in _RESERVED if name in columns]:
            raise DataError(f"it has a column `{taken[0]}`, which is an argument of the reward functions; rename it")

        if self.encoder_decoder:
            kept = keep_start(ids, self.limits.max_length, self._closing_ids)
        else:
            kept = keep_end(ids, self.limits.max_length, self._opening_ids)
        encoded = {"input_ids": self.limits.check(kept), "content": content, "columns": columns}
        is_chat = not isinstance(content, str)
        return Encoded(encoded, (len(ids),), len(ids) - len(kept), warning=warning, is_chat=is_chat)

    def read(self, row: Row) -> Record:
        """A raw row's record without its responses. A conversation's prompt is all before its last answer."""
        if isinstance(row, Mapping) and any(row.get(column) is not None for column in PROMPT_COLUMNS):
            return read_record({name: value for name, value in row.items() if name not in RESPONSE_COLUMNS})
        record = read_record(row, ranking=False)
        turns = record.prompt or record.responses[0] if record.is_conversation and record.responses else []
        while turns and turns[-1]["role"] == "assistant":
            turns = turns[:-1]
        if not turns:
            raise DataError("it has no prompt. If another column holds it, set `columns`, as in prompt=text")
        return replace(record, prompt=turns, responses=())


def collate_prompts(rows: Sequence[Row]) -> dict[str, list[Prompt]]:
    """Encoded rows as a batch. Nothing is padded, since prompts are sampled for in batches of their own."""
    return {"prompts": [Prompt(list(row["input_ids"]), copy.deepcopy(row["content"]), row["columns"]) for row in rows]}
