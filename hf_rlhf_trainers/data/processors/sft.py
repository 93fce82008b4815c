"""Rows to fine-tune on or to generate from."""

from collections.abc import Sized
from itertools import compress
from typing import TypedDict

from datasets.features.features import FeatureType, Value
from transformers import PreTrainedTokenizerBase

from ...kernels.cross_entropy import IGNORE_INDEX
from ..errors import DataError
from ..fields import Row, is_blank, read_fp32, read_token_ids
from ..formats import overlooked_warning
from ..records import Record
from ..truncation import keep_answer, keep_end, keep_start, last_answer_only, split_at_answer
from .base import TOKEN_IDS, Encoded, Limits, RowProcessor, other_columns_hint

LABEL_MASKS = ("completion_mask", "assistant_masks")
SOURCE_COLUMN = "_hf_rlhf_source"
"""The column in which an evaluation row keeps its `Source`."""

_CUT_COLUMNS = ("input_ids", "labels", "attention_mask", *LABEL_MASKS)
_OTHER_MODEL_INPUTS = ("position_ids", "token_type_ids", "decoder_input_ids", "decoder_attention_mask")


class Source(TypedDict):
    """What generation starts from and is compared with, which cutting a row for the loss must not change.

    `prompt` and `label` are as the dataset has them, which decoding may not give back; they are None for tokenised
    rows. `stop` is the text that ends a reply in a conversation.
    """

    prompt_ids: list[int]
    answer_ids: list[int]
    prompt: str | None
    label: str | None
    stop: str | None


class SFTProcessor(RowProcessor):
    """Encodes raw and tokenised rows as `input_ids` and `labels`.

    Args:
        encoder_decoder: Whether the prompt and the answer go to different halves of the model.
        training: If False, rows keep their text and may be bare prompts.
        cut_tokenized: If False, rows that are already tokenised pass unchanged, as they do in a stock `Trainer`.
        train_on: Which tokens get a label: the `answers`, the `last_answer` or `all`.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None,
        limits: Limits,
        *,
        encoder_decoder: bool = False,
        training: bool = True,
        cut_tokenized: bool = True,
        train_on: str = "answers",
    ) -> None:
        if encoder_decoder and train_on == "all":
            raise ValueError(
                "train_on='all' is for decoder-only models: an encoder-decoder does not predict its prompt."
            )
        super().__init__(tokenizer, limits, encoder_decoder)
        self.training, self.cut_tokenized, self.train_on = training, cut_tokenized, train_on

    def __call__(self, row: Row) -> Encoded:
        if self.is_tokenized(row):
            return self._from_token_ids(row) if self.cut_tokenized else Encoded(dict(row))
        record = self.read(row)
        if self.training:
            example = self.records.example(record)
            if set(example.labels) <= {IGNORE_INDEX}:
                raise DataError(f"it has no completion or assistant turn to learn from{other_columns_hint(record)}")
            return self._described(self._fit(example.input_ids, example.labels), record, example.warning)

        question = record.awaiting_reply()
        asked = self.records.example(question)
        # A decoder is still scored on the earlier answers of a conversation that awaits a reply.
        example = asked if question is record or self.encoder_decoder else self.records.example(record)
        encoded, source = self._fit(example.input_ids, example.labels), self._source(asked.input_ids, asked.labels)
        stop = self.records.chat.terminator.rstrip() if record.is_conversation and not self.encoder_decoder else None
        source |= {"prompt": asked.prompt_text, "label": asked.label_text, "stop": stop}
        return self._described(encoded._replace(row={**encoded.row, SOURCE_COLUMN: source}), record, example.warning)

    def read_tokenized(self, row: Row) -> tuple[list[int], list[int]]:
        """A tokenised row's prompt and last answer, uncut and without padding."""
        ids, labels, _ = self._unpadded(_token_lists(row))
        return self._prompt_and_answer(ids, labels)

    def features(self) -> dict[str, FeatureType]:
        """Lists of ids, and the `Source`."""
        text = Value("large_string")
        source = {"prompt_ids": TOKEN_IDS, "answer_ids": TOKEN_IDS, "prompt": text, "label": text, "stop": text}
        columns = dict.fromkeys((*_CUT_COLUMNS, *_OTHER_MODEL_INPUTS), TOKEN_IDS)
        return columns if self.training else {**columns, SOURCE_COLUMN: source}

    def _described(self, encoded: Encoded, record: Record, warning: str) -> Encoded:
        teaches_chat = record.is_conversation and self.training and not self.encoder_decoder
        if teaches_chat and not self.records.chat.terminator.strip():
            warning = "cannot teach the model to stop after their last answer, where the chat template writes nothing"
        if record.other_columns.get("label") is False:
            warning = "have `label` false, as undesirable answers do in KTO data, and are used like the others"
        return encoded._replace(warning=overlooked_warning(record) or warning, is_chat=record.is_conversation)

    def _prompt_and_answer(self, ids: list[int], labels: list[int]) -> tuple[list[int], list[int]]:
        if self.encoder_decoder or len(ids) != len(labels):
            return ids, [token for token in labels if token != IGNORE_INDEX]
        return split_at_answer(ids, labels)

    def _source(self, ids: list[int], labels: list[int]) -> Source:
        prompt_ids, answer_ids = self._prompt_and_answer(ids, labels)
        limit = self.limits.max_length
        if limit is not None and len(prompt_ids) >= limit:
            # Room to answer in, and the same room whatever the label's length.
            prompt_ids = keep_end(prompt_ids, limit - max(limit // 4, 1), self._opening_ids)
        return Source(prompt_ids=prompt_ids, answer_ids=answer_ids, prompt=None, label=None, stop=None)

    def _from_token_ids(self, row: Row) -> Encoded:
        values = _token_lists(row)
        ids, labels, is_labelled = self._unpadded(values)
        kept = {**row, **values}
        if not self.training:
            kept[SOURCE_COLUMN] = self._source(ids, labels if is_labelled else [IGNORE_INDEX] * len(ids))
        if len(ids) != len(labels) and not self.encoder_decoder:  # A prompt, and apart from it the answer.
            if self.training or max(len(ids), len(labels)) > (self.limits.max_length or len(ids) + len(labels)):
                raise DataError(f"`labels` has {len(labels)} entries; expected one for each of {len(ids)} `input_ids`")
            return Encoded(kept, (len(self.limits.check(ids)), len(labels)))

        encoded = self._fit(ids, labels)
        width = len(values["input_ids"])
        if encoded.row == {"input_ids": ids, "labels": labels} and width <= (self.limits.max_length or width):
            return encoded._replace(row=kept)
        lists = [name for name, value in row.items() if isinstance(value, Sized) and not isinstance(value, str)]
        per_token = [name for name in lists if name not in _CUT_COLUMNS and len(row[name]) == width]
        if per_token and len(encoded.row["input_ids"]) != width:
            raise DataError(f"it has to lose tokens or padding, and max_length cannot cut `{per_token[0]}`; shorten it")
        fitted = {**encoded.row, "attention_mask": [1] * len(encoded.row["input_ids"])}
        columns = {"input_ids", *(["labels"] if is_labelled else []), *({"attention_mask"} & values.keys())}
        kept = {name: value for name, value in kept.items() if name not in LABEL_MASKS}
        return encoded._replace(row=kept | {column: fitted[column] for column in columns})

    def _unpadded(self, values: dict[str, list[int]]) -> tuple[list[int], list[int], bool]:
        """The row's unpadded tokens, its labels, and whether those are given rather than simply all the tokens."""
        ids, masks = values["input_ids"], [name for name in ("attention_mask", *LABEL_MASKS) if name in values]
        if uneven := [name for name in masks if len(values[name]) != len(ids)]:
            raise DataError(
                f"`{uneven[0]}` has {len(values[uneven[0]])} entries; expected {len(ids)}, as `input_ids` has"
            )
        labels, label_masks = values.get("labels", ids), [values[name] for name in LABEL_MASKS if name in values]
        for mask in label_masks if "labels" not in values else ():
            labels = [label if learnt else IGNORE_INDEX for label, learnt in zip(labels, mask, strict=True)]
        if attention_mask := values.get("attention_mask"):
            aligned = len(labels) == len(ids) and not self.encoder_decoder
            ids = list(compress(ids, attention_mask))
            labels = list(compress(labels, attention_mask)) if aligned else labels
        if not self.encoder_decoder and (targets := [label for label in labels if label != IGNORE_INDEX]):
            Limits(embeddings=self.limits.embeddings).check(targets)
        return ids, labels, "labels" in values or bool(label_masks)

    def _fit(self, ids: list[int], labels: list[int]) -> Encoded:
        max_length = self.limits.max_length
        if self.encoder_decoder:
            kept = keep_start(ids, max_length, self._closing_ids)
            kept_labels = predicted = keep_start(labels, max_length)
            cut = len(ids) - len(kept) + len(labels) - len(kept_labels)
        else:
            labels = last_answer_only(labels) if self.train_on == "last_answer" else labels
            kept, kept_labels = keep_answer(ids, labels, max_length, self._opening_ids)
            # After the cut, which spares the answer in this case too.
            kept_labels = kept if self.train_on == "all" and not set(labels) <= {IGNORE_INDEX} else kept_labels
            predicted, cut = kept_labels[1:], len(ids) - len(kept)
        drop_reason = "it has no token to predict" if self.training and set(predicted) <= {IGNORE_INDEX} else ""
        row = {"input_ids": self.limits.check(kept), "labels": kept_labels}
        return Encoded(row, (len(ids), len(labels)), cut, drop_reason)


def _token_lists(row: Row) -> dict[str, list[int]]:
    given = [column for column in (*_CUT_COLUMNS[1:], *_OTHER_MODEL_INPUTS) if row.get(column) is not None]
    return {column: read_token_ids(row[column], column) for column in ("input_ids", *given)}


class ILQLProcessor(SFTProcessor):
    """Encodes rows as for fine-tuning, and keeps their `reward`. Every labelled token is an action."""

    def __call__(self, row: Row) -> Encoded:
        encoded = super().__call__(row)
        if (is_missing := is_blank(row.get("reward"))) and self.training:
            raise DataError("it has no `reward`. If another column holds it, set `columns`, as in reward=score")
        reward = float("nan") if is_missing else read_fp32(row["reward"], "reward")
        return encoded._replace(row={**encoded.row, "reward": reward})

    def features(self) -> dict[str, FeatureType]:
        return {**super().features(), "reward": Value("float64")}
