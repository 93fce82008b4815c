"""Rows whose own text a student may be distilled on."""

from collections.abc import Sequence
from dataclasses import replace

from ...kernels.cross_entropy import IGNORE_INDEX
from ..batches import TOKEN_INPUTS
from ..branches import split_branches
from ..collators import SFTDataCollator
from ..fields import Row
from ..tokenizing import Branch, Draft
from .base import Encoded, Limits
from .prompt import PromptProcessor
from .sft import LABEL_MASKS, SFTProcessor

_TOKEN_COLUMNS = (*TOKEN_INPUTS, *LABEL_MASKS)


class GivenTextProcessor(PromptProcessor):
    """Encodes a row as a prompt that has the row's `branches`, as they would be fine-tuned on.

    Args:
        text: Encodes those.
        prompt_limits: What a prompt must fit, if the row may also be sampled for. If None, it needs no prompt.
        template_options: Keywords for the chat template, unless a row has its own under the same names.
    """

    def __init__(self, text: SFTProcessor, prompt_limits: Limits | None, template_options: Row | None = None) -> None:
        super().__init__(text.tokenizer, text.limits, text.encoder_decoder, template_options)
        self._text, self._prompts = text, None
        if prompt_limits is not None:
            self._prompts = PromptProcessor(text.tokenizer, prompt_limits, text.encoder_decoder, template_options)

    def draft(self, row: Row) -> Draft | None:
        if self.is_tokenized(row):
            return None
        record = self._text.read(row)
        record = replace(record, template_options=self._options(record))
        return Draft(record, self._text.write(record))

    def prefetch(self, drafts: Sequence[Draft]) -> None:
        self._text.prefetch(drafts)

    def encode(self, row: Row, draft: Draft | None) -> Encoded:
        text = self._text.encode(row, draft)
        if text.drop_reason:
            return text
        branches = list(map(self._branch, split_branches(text.row)))
        columns = {name: value for name, value in row.items() if name not in _TOKEN_COLUMNS}
        if self._prompts is None:
            content = "" if draft is None else draft.record.split()[0]
            prompt = {"input_ids": branches[-1].input_ids, "content": content, "columns": columns}
            return text._replace(row=prompt | {"template_options": {}, "branches": branches})
        asked = self._prompts(columns | {"input_ids": self._text.read_tokenized(row)[0]} if draft is None else row)
        return text._replace(row={**asked.row, "branches": branches}, cut_tokens=max(text.cut_tokens, asked.cut_tokens))

    def _branch(self, row: Row) -> Branch:
        """A row without its padding, and with labels in place of any masks."""
        batch = SFTDataCollator()([{name: row[name] for name in _TOKEN_COLUMNS if name in row}])
        ids, mask, labels = (batch[name][0] for name in TOKEN_INPUTS)
        if self.encoder_decoder:
            return Branch(ids[mask != 0].tolist(), labels[labels != IGNORE_INDEX].tolist())
        return Branch(ids[mask != 0].tolist(), [IGNORE_INDEX, *labels[mask != 0][1:].tolist()])
