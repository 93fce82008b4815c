"""Rows to fine-tune on or to generate from."""

import json
from collections.abc import Mapping, Sized
from itertools import chain, compress
from typing import NotRequired, TypedDict

from datasets.features.features import FeatureType, List, Value
from transformers import PreTrainedTokenizerBase

from ...kernels.cross_entropy import IGNORE_INDEX
from ..branches import BRANCH_LENGTHS, split_branches
from ..chat.escaping import unescaped
from ..chat.tools import wrapped_schema
from ..errors import DataError
from ..fields import Row, is_blank, read_fp32, read_token_ids
from ..records import Record
from ..tokenizing import Branch, Draft, Written
from ..truncation import has_label, keep_answer, keep_end, keep_start, last_answer_only, split_at_answer
from ..unused import unused_warnings
from .base import TOKEN_IDS, Encoded, Limits, RowProcessor, joined_warnings, other_columns_hint

LABEL_MASKS = ("completion_mask", "assistant_masks")
SOURCE_COLUMN = "_hf_rlhf_source"
"""The column in which an evaluation row keeps its `Source`."""
EARLIER_TURNS = "_hf_rlhf_earlier_turns"
"""The column in which the row of a conversation's last turn keeps those of the others, until `split_turns`."""

_CUT_COLUMNS = ("input_ids", "labels", "attention_mask", *LABEL_MASKS)
_OTHER_MODEL_INPUTS = ("position_ids", "token_type_ids", "decoder_input_ids", "decoder_attention_mask")


class Source(TypedDict):
    """What generation starts from and is compared with, which cutting a row for the loss must not change.

    `prompt` and `label` are as the dataset has them, which decoding may not give back; they are None for tokenised
    rows. `stop` is the text that ends a reply in a conversation.

    Only a raw row has the rest: the number of its `turn`, whether that `is_earlier` than the conversation's last
    prediction, and if the conversation has anything to do with tools, their schemas in `tools`, as JSON.
    """

    prompt_ids: list[int]
    answer_ids: list[int]
    prompt: str | None
    label: str | None
    stop: str | None
    turn: NotRequired[int | None]
    is_earlier: NotRequired[bool | None]
    tools: NotRequired[str | None]


class SFTProcessor(RowProcessor):
    """Encodes raw and tokenised rows as `input_ids` and `labels`.

    Args:
        encoder_decoder: Whether the prompt and the answer go to different halves of the model.
        training: If False, rows keep their text and may be bare prompts.
        cut_tokenized: If False, rows that are already tokenised pass unchanged, as they do in a stock `Trainer`.
        train_on: Which tokens get a label: the `answers`, the `last_answer` or `all`.
        every_turn: Whether each answer of a conversation is to be generated, and scored on its own tokens.
    """

    imitates_answers = True

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None,
        limits: Limits,
        *,
        encoder_decoder: bool = False,
        training: bool = True,
        cut_tokenized: bool = True,
        train_on: str = "answers",
        every_turn: bool = False,
    ) -> None:
        if encoder_decoder and train_on == "all":
            raise ValueError(
                "train_on='all' is for decoder-only models: an encoder-decoder does not predict its prompt."
            )
        super().__init__(tokenizer, limits, encoder_decoder)
        self.training, self.cut_tokenized, self.train_on = training, cut_tokenized, train_on
        self.every_turn = every_turn

    def write(self, record: Record) -> list[Written]:
        """The text to score. Unless that will do, it is followed by the one to generate from.

        With `every_turn`, a conversation has a text for each turn instead.
        """
        question = record if self.training else record.awaiting_reply()
        if self.every_turn and record.is_conversation:
            answers = self.records.write_each_answer(record)
            return answers if answers and question is record else [*answers, self.records.write_answers(question)]
        # A decoder is still scored on the earlier answers of a conversation that awaits a reply.
        records = [question] if question is record or self.encoder_decoder else [record, question]
        return [self.records.write_answers(each, only_last=self.train_on == "last_answer") for each in records]

    def encode(self, row: Row, draft: Draft | None) -> Encoded:
        if draft is None:
            if not self.cut_tokenized:
                return Encoded(dict(row))
            return self._joined([self._from_token_ids(each) for each in split_branches(row)])
        if self.every_turn and draft.record.is_conversation:
            return self._encode_turns(draft)
        record, scored, asked = draft.record, draft.texts[0], draft.texts[-1]
        branches, warnings = self.records.branches(scored), [*unused_warnings(draft.record), *scored.warnings]
        if self.training and not has_label(branches[-1].labels) and not _is_switched_off(record):
            raise DataError(f"it has no completion or assistant turn to learn from{other_columns_hint(record)}")
        if self.train_on == "all" and len(branches) > 1:
            branches = branches[-1:]
            warnings.append(
                "have earlier answers that are trained on in the form that the chat template rewrites them to, since "
                "train_on is 'all'"
            )
        encoded = self._joined([self._fit(*branch, self.train_on) for branch in branches])
        if not self.training:
            last = branches[-1] if asked is scored else self.records.branches(asked)[-1]
            encoded = encoded._replace(row={**encoded.row, SOURCE_COLUMN: self._raw_source(record, asked, last)})
        return self._described(encoded, record, warnings)

    def read_tokenized(self, row: Row) -> tuple[list[int], list[int]]:
        """A tokenised row's prompt and last answer, uncut and without padding."""
        return self._prompt_and_answer(*self.read_labelled(split_branches(row)[-1]))

    def read_labelled(self, row: Row) -> tuple[list[int], list[int]]:
        """A tokenised row's ids and labels, uncut and without padding."""
        return self._unpadded(_token_lists(row))[:2]

    def features(self) -> dict[str, FeatureType]:
        """Lists of ids, and the `Source`."""
        text = Value("large_string")
        source = {"prompt_ids": TOKEN_IDS, "answer_ids": TOKEN_IDS, "prompt": text, "label": text, "stop": text}
        source |= {"turn": Value("int32"), "is_earlier": Value("bool"), "tools": text}
        turns = List({"input_ids": TOKEN_IDS, "labels": TOKEN_IDS, SOURCE_COLUMN: source})
        columns = dict.fromkeys((*_CUT_COLUMNS, *_OTHER_MODEL_INPUTS, BRANCH_LENGTHS), TOKEN_IDS)
        return columns if self.training else {**columns, SOURCE_COLUMN: source, EARLIER_TURNS: turns}

    def _encode_turns(self, draft: Draft) -> Encoded:
        parts, rows = [], []
        for text in draft.texts:
            parts.append(part := self._fit(*(branch := self.records.branches(text)[-1]), "answers"))
            source = self._raw_source(draft.record, text, branch, is_earlier=text is not draft.texts[-1])
            rows.append({**part.row, SOURCE_COLUMN: source})
        lengths, cut = max(part.lengths for part in parts), max(part.cut_tokens for part in parts)
        encoded = Encoded({**rows[-1], EARLIER_TURNS: rows[:-1]}, lengths, cut)
        return self._described(encoded, draft.record, [*unused_warnings(draft.record), *draft.texts[0].warnings])

    def _joined(self, parts: list[Encoded]) -> Encoded:
        """The branches of one conversation as one row."""
        if len(parts) == 1:
            return parts[0]
        branches = [Branch(part.row["input_ids"], part.row["labels"]) for part in parts]
        ids, labels = (list(chain.from_iterable(column)) for column in zip(*branches, strict=True))
        row = {**parts[-1].row, "input_ids": ids, "labels": labels}
        row[BRANCH_LENGTHS] = [len(branch.input_ids) for branch in branches]
        lengths, cut = max(part.lengths for part in parts), sum(part.cut_tokens for part in parts)
        return self._with_cost(Encoded(row, lengths, cut, parts[-1].drop_reason), branches)

    def _described(self, encoded: Encoded, record: Record, warnings: list[str]) -> Encoded:
        teaches_chat = record.is_conversation and self.training and not self.encoder_decoder
        if teaches_chat and not self.records.chat.terminator.strip():
            warnings.append("cannot teach the model to stop, since the chat template writes nothing after an answer")
        if _is_false(record.other_columns.get("label")):
            warnings.append(
                "have `label` false, which marks an undesirable answer in KTO data, but are trained on like all others"
            )
        if (_is_false(tag := record.other_columns.get("kto_tag")) or str(tag) == "0") and self.imitates_answers:
            encoded = encoded._replace(drop_reason="its `kto_tag` marks the answer as undesirable")
        return encoded._replace(warning=joined_warnings(warnings), is_chat=record.is_conversation)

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

    def _raw_source(self, record: Record, asked: Written, branch: Branch, is_earlier: bool = False) -> Source:
        stop = self.records.chat.terminator.rstrip() if record.is_conversation and not self.encoder_decoder else None
        source = self._source(*branch)
        source |= {"prompt": self.records.prompt_text(asked), "label": unescaped(asked.label_text), "stop": stop}
        source |= {"turn": asked.turn, "is_earlier": is_earlier, "tools": _tools_of(record)}
        return source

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

        encoded = self._fit(ids, labels, self.train_on)
        width = len(values["input_ids"])
        if encoded.row == {"input_ids": ids, "labels": labels} and width <= (self.limits.max_length or width):
            return encoded._replace(row=kept)
        lists = [name for name, value in row.items() if isinstance(value, Sized) and not isinstance(value, str)]
        per_token = [name for name in lists if name not in _CUT_COLUMNS and len(row[name]) == width]
        if per_token and len(encoded.row["input_ids"]) != width:
            raise DataError(
                f"it must be cut to max_length or have its padding removed, but its per-token column `{per_token[0]}` "
                "cannot be cut with it; shorten the row yourself"
            )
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

    def _fit(self, ids: list[int], labels: list[int], train_on: str) -> Encoded:
        max_length = self.limits.max_length
        if self.encoder_decoder:
            kept = keep_start(ids, max_length, self._closing_ids)
            kept_labels = predicted = keep_start(labels, max_length)
            cut = len(ids) - len(kept) + len(labels) - len(kept_labels)
        else:
            labels = last_answer_only(labels) if train_on == "last_answer" else labels
            kept, kept_labels = keep_answer(ids, labels, max_length, self._opening_ids)
            # After the cut, which spares the answer in this case too.
            kept_labels = kept if train_on == "all" and has_label(labels) else kept_labels
            predicted, cut = kept_labels[1:], len(ids) - len(kept)
        drop_reason = "it has no token to predict" if self.training and not has_label(predicted) else ""
        row = {"input_ids": self.limits.check(kept), "labels": kept_labels}
        return Encoded(row, (len(ids), len(labels)), cut, drop_reason)


def _is_switched_off(record: Record) -> bool:
    turns = record.responses[0] if record.is_conversation and record.responses else []
    return {turn.get("weight") for turn in turns if turn["role"] == "assistant"} == {0}


def _tools_of(record: Record) -> str | None:
    tools, messages = record.template_options.get("tools") or (), record.wholes()[0] if record.is_conversation else ()
    if not (messages and tools) and not any("tool_calls" in entry or entry["role"] == "tool" for entry in messages):
        return None
    return json.dumps([wrapped_schema(tool) for tool in tools if isinstance(tool, Mapping)], default=str)


def _is_false(flag: object) -> bool:
    return flag is False or (isinstance(flag, str) and flag.strip().lower() == "false")


def _token_lists(row: Row) -> dict[str, list[int]]:
    given = [column for column in (*_CUT_COLUMNS[1:], *_OTHER_MODEL_INPUTS) if row.get(column) is not None]
    return {column: read_token_ids(row[column], column) for column in ("input_ids", *given)}


class ILQLProcessor(SFTProcessor):
    """Encodes rows as for fine-tuning, and keeps their `reward`. Every labelled token is an action."""

    imitates_answers = False

    def encode(self, row: Row, draft: Draft | None) -> Encoded:
        encoded = super().encode(row, draft)
        if (is_missing := is_blank(row.get("reward"))) and self.training:
            raise DataError("it has no `reward`. If another column holds it, set `columns`, as in reward=score")
        reward = float("nan") if is_missing else read_fp32(row["reward"], "reward")
        return encoded._replace(row={**encoded.row, "reward": reward})

    def features(self) -> dict[str, FeatureType]:
        return {**super().features(), "reward": Value("float64")}
