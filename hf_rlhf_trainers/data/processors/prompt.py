"""Rows to sample completions for."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from transformers import PreTrainedTokenizerBase

from ..chat.messages import message
from ..errors import DataError
from ..fields import Row
from ..formats import PROMPT_COLUMNS, RESPONSE_COLUMNS, before_last_answer, in_a_format, read_record
from ..ranking import unpadded
from ..records import Content, Record
from ..tokenizing import Branch, Draft, Written
from ..truncation import keep_end, keep_start
from ..unused import CONTEXT_COLUMNS, is_left_out, unused_warnings
from .base import Encoded, Limits, RowProcessor, joined_warnings

_RESERVED = ("prompts", "completions", "completion_ids")


@dataclass(frozen=True)  # No tuple, so that loaders, which convert what lies in one, leave the columns alone.
class Prompt:
    """What a completion is sampled for.

    Attributes:
        ids: The tokens that the model reads, cut to fit.
        content: The whole prompt as the dataset has it: text, or messages.
        columns: The row's other fields.
        template_options: The keywords that the chat template got for it.
        branches: The row with its own answers, if an episode is to train on those in place of a sample.
    """

    ids: list[int]
    content: Content
    columns: Row
    template_options: Row = field(default_factory=dict)
    branches: Sequence[Branch] = ()


class PromptProcessor(RowProcessor):
    """Encodes the prompt of a row of any format, and keeps all its other fields for the reward functions.

    Args:
        limits: Their `max_length` is the prompt's own.
        template_options: Keywords for the chat template, unless a row has its own under the same names.
        needs_prompt: If False, a row without one gets an empty message from the user.
    """

    fits_table = False

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None,
        limits: Limits,
        encoder_decoder: bool = False,
        template_options: Row | None = None,
        needs_prompt: bool = True,
    ) -> None:
        super().__init__(tokenizer, limits, encoder_decoder)
        self._template_options, self._needs_prompt = template_options or {}, needs_prompt

    def write(self, record: Record) -> list[Written]:
        return [self.records.write_answers(replace(record, template_options=self._options(record)))]

    def _options(self, record: Record) -> Row:
        return {**self._template_options, **record.template_options}

    def encode(self, row: Row, draft: Draft | None) -> Encoded:
        if draft is None:
            ids, warning = unpadded(row, "input_ids"), ""
            Limits(embeddings=self.limits.embeddings).check(ids)
            content = row.get("prompt") or self.records.tokenizer.decode(ids, skip_special_tokens=True)
        else:
            ids, content = self.records.branches(draft.texts[0])[-1].input_ids, draft.record.prompt
            # Any other column may be meant for the reward functions alone.
            warning = joined_warnings(unused_warnings(draft.record, CONTEXT_COLUMNS), draft.texts[0].warnings)
        columns = {name: value for name, value in row.items() if name not in ("prompt", "input_ids", "attention_mask")}
        if taken := [name for name in _RESERVED if name in columns]:
            raise DataError(
                f"it has a column `{taken[0]}`, but that name is reserved for an argument of the reward functions; "
                "rename it"
            )

        if self.encoder_decoder:
            kept = keep_start(ids, self.limits.max_length, self._closing_ids)
        else:
            kept = keep_end(ids, self.limits.max_length, self._opening_ids)
        encoded = {"input_ids": self.limits.check(kept), "content": content, "columns": columns}
        encoded["template_options"] = self._template_options if draft is None else self._options(draft.record)
        is_chat = not isinstance(content, str)
        return Encoded(encoded, (len(ids),), len(ids) - len(kept), warning=warning, is_chat=is_chat)

    def read(self, row: Row) -> Record:
        """A raw row's record without its responses. A conversation's prompt is all before its last answer."""
        with suppress(DataError):  # The columns of a layout may also be meant for the reward functions.
            row, _ = in_a_format(row, ranking=False)
        if not self._needs_prompt and isinstance(row, Mapping) and row.get("prompt") is row.get("messages") is None:
            return Record([message("user", "")], ())
        if isinstance(row, Mapping) and any(row.get(column) is not None for column in PROMPT_COLUMNS):
            bare = read_record({name: value for name, value in row.items() if name not in RESPONSE_COLUMNS})
            # A text is the user's turn if the responses beside it are messages.
            with suppress(DataError):
                if not bare.is_conversation:
                    return _without_responses(read_record(row, ranking=False), bare.prompt)
            return bare
        return _without_responses(read_record(row, ranking=False))


def _without_responses(record: Record, question: str = "") -> Record:
    turns = (
        before_last_answer(record.prompt or record.responses[0]) if record.is_conversation and record.responses else []
    )
    if not turns or is_left_out(question, turns):
        raise DataError("it has no prompt. If another column holds it, set `columns`, as in prompt=text")
    return replace(record, prompt=turns, responses=())


def collate_prompts(rows: Sequence[Row]) -> dict[str, list[Prompt]]:
    """Encoded rows as a batch. Nothing is padded, since prompts are sampled for in batches of their own."""
    return {"prompts": list(map(_prompt, rows))}


def _prompt(row: Row) -> Prompt:
    ids, content = list(row["input_ids"]), copy.deepcopy(row["content"])
    return Prompt(ids, content, row["columns"], row["template_options"], row.get("branches", ()))
