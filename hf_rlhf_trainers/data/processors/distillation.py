"""Rows that a student is distilled on: by their own text, or by its samples for their prompts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from ...kernels.cross_entropy import IGNORE_INDEX
from ..batches import TOKEN_INPUTS
from ..branches import split_branches
from ..collators import SFTDataCollator
from ..fields import Row
from ..records import Record
from ..tokenizing import Branch, Draft, Written
from .base import Encoded
from .prompt import PromptProcessor
from .sft import LABEL_MASKS, SFTProcessor

_TOKEN_COLUMNS = (*TOKEN_INPUTS, *LABEL_MASKS)


class DistillationProcessor(PromptProcessor):
    """Encodes a row as a prompt that has the row's `branches`, as they would be fine-tuned on.

    Args:
        text: Encodes those.
        lmbda: With 0 a row needs only its text, and above that a prompt too. With None, a bare prompt will also do.
        room: The tokens that a prompt must leave for a sample.
        template_options: Keywords for the chat template, unless a row has its own under the same names.
    """

    def __init__(self, text: SFTProcessor, lmbda: float | None, room: int, template_options: Row | None = None) -> None:
        super().__init__(text.tokenizer, text.limits, text.encoder_decoder, template_options)
        self._text, self._lmbda, self._room = text, lmbda, room

    def read(self, row: Row) -> Record:
        record = self._text.read(row)
        return super().read(row) if self._lmbda is None and not record.awaiting_reply().responses else record

    def write(self, record: Record) -> list[Written]:
        return self._text.write(replace(record, template_options=self._options(record)))

    def prefetch(self, drafts: Sequence[Draft]) -> None:
        self._text.prefetch([each for each in drafts if each.record.responses])

    def encode(self, row: Row, draft: Draft | None) -> Encoded:
        has_labels = any(row.get(name) is not None for name in ("labels", *LABEL_MASKS))
        if self._lmbda is None and not (has_labels if draft is None else draft.record.responses):
            asked = self._prompts(row)
            return asked._replace(row={**asked.row, "branches": []})
        if (text := self._text.encode(row, draft)).drop_reason:
            return text
        branches = list(map(self._branch, split_branches(text.row)))
        columns = {name: value for name, value in row.items() if name not in (*_TOKEN_COLUMNS, "prompt")}
        if not self._lmbda:
            content = "" if draft is None else draft.record.split()[0]
            prompt = {"input_ids": branches[-1].input_ids, "content": content, "columns": columns}
            return text._replace(row=prompt | {"template_options": {}, "branches": branches})
        asked = self._prompts(columns | {"input_ids": self._text.read_tokenized(row)[0]} if draft is None else row)
        return text._replace(row={**asked.row, "branches": branches}, cut_tokens=max(text.cut_tokens, asked.cut_tokens))

    @cached_property
    def _prompts(self) -> PromptProcessor:
        """Made only once a row may be sampled for, since given text needs no `room`."""
        limits = self.limits if self.encoder_decoder else self.limits.leaving(self._room)
        return PromptProcessor(self.tokenizer, limits, self.encoder_decoder, self._template_options)

    def _branch(self, row: Row) -> Branch:
        """A row without its padding, and with labels in place of any masks."""
        batch = SFTDataCollator()([{name: row[name] for name in _TOKEN_COLUMNS if name in row}])
        ids, mask, labels = (batch[name][0] for name in TOKEN_INPUTS)
        if self.encoder_decoder:
            return Branch(ids[mask != 0].tolist(), labels[labels != IGNORE_INDEX].tolist())
        return Branch(ids[mask != 0].tolist(), [IGNORE_INDEX, *labels[mask != 0][1:].tolist()])
