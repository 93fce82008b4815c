"""Generated text beside its label: a record for each prediction, their metrics, and their lines in the file."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, takewhile
from statistics import fmean

from transformers import PreTrainedTokenizerBase

from ..data.chat.calls import Call, CallReader
from ..data.chat.messages import Message, message
from ..data.chat.rendering import ChatRenderer
from ..data.chat.replies import Reply, ReplyReader
from ..data.fields import Row
from ..data.processors.sft import Source
from ..data.tokenizing import stop_token_ids
from .records import EvalRecord
from .tool_calls import tool_call_metrics

_CALL_FIELDS = ("predict_tool_calls", "label_tool_calls")


class PredictionReader:
    """Reads a prediction and its label in the same way, so that a model that writes the label's tokens is right."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, warn: Callable[[str], None]) -> None:
        self._tokenizer, self._reader, self._warn = tokenizer, ReplyReader(tokenizer), warn

    def __call__(self, source: Source, ids: list[int]) -> EvalRecord:
        """The record of the tokens `ids`, which were generated from `source`. It is plain JSON.

        Its `message` is the prediction as an assistant's turn, with `tool_calls` if all of them can be read.
        """
        prompt, label, reply = source["prompt"], source["label"], self._reply(source, ids)
        label = self._reader.text(source["answer_ids"]) if label is None else label
        if source["stop"] is None:
            is_exact = reply.answer.strip() == label.strip()
        else:
            is_exact = self._answer(source, ids) == self._answer(source, source["answer_ids"])
        (parsed, calls), (_, expected) = self._calls(source, ids), self._calls(source, source["answer_ids"])
        is_calling = calls and not any(call.error for call in calls)
        return {
            "prompt": self._reader.text(source["prompt_ids"]) if prompt is None else prompt,
            "predict": reply.answer,
            "reasoning": reply.reasoning,
            "message": parsed if is_calling else message("assistant", *reply),
            "label": label,
            "is_exact": is_exact,
            "turn": source.get("turn"),
            "is_earlier": bool(source.get("is_earlier")),
            "predict_tool_calls": calls and list(map(_as_written, calls)),
            "label_tool_calls": expected and list(map(_as_written, expected)),
        }

    def _text(self, source: Source, ids: list[int]) -> str:
        return self._reader.text(ids).partition(stop)[0] if (stop := source["stop"]) else self._reader.text(ids)

    def _reply(self, source: Source, ids: list[int]) -> Reply:
        text = self._text(source, ids)
        return Reply(text) if source["stop"] is None else self._reader.reply(text, source["prompt_ids"])

    def _answer(self, source: Source, ids: list[int]) -> str:
        """A turn without its reasoning, which a `Reply` still has if ordinary text marks it."""
        answer = self._reply(source, ids).answer.split(self._chat.reasoning_tags[1], 1)[-1]
        return answer.strip() or self._text(source, ids).strip()  # Reasoning that a call ends is never closed.

    def _calls(self, source: Source, ids: list[int]) -> tuple[Message, list[Call] | None]:
        if (tools := source.get("tools")) is None or self._read_calls is None:
            return {}, None
        length = len(list(takewhile(lambda token: token not in self._stop_ids, ids)))  # Padding follows the stop.
        return self._read_calls(ids[: length + 1], self._text(source, ids), source["prompt_ids"], json.loads(tools))

    @cached_property
    def _chat(self) -> ChatRenderer:
        return ChatRenderer(self._tokenizer)

    @cached_property
    def _stop_ids(self) -> list[int]:
        return stop_token_ids(self._tokenizer)

    @cached_property
    def _read_calls(self) -> CallReader | None:
        try:
            return CallReader(self._chat, self._reader, needs_schemas=False)
        except ValueError as error:
            self._warn(f"Tool calls are not evaluated. {error}")
            return None


def generation_metrics(records: Sequence[EvalRecord], overlap: bool, warn: Callable[[str], None]) -> dict[str, float]:
    """Exact match, the tool calls' metrics, and with `overlap` ROUGE and BLEU, over the predictions with a label."""
    if not (answered := [record for record in records if record.get("label")]):
        return {}
    metrics = {"exact_match": fmean(record["is_exact"] for record in answered)}
    turns = [[list(map(_as_call, each[name] or ())) for name in _CALL_FIELDS] for each in answered]
    readable = [(predicted, expected) for predicted, expected in turns if not any(call.error for call in expected)]
    if left_out := len(turns) - len(readable):
        warn(
            f"{left_out} of {len(turns)} labels have a tool call that cannot be parsed. They are left out of the tool "
            "metrics."
        )
    metrics |= tool_call_metrics(readable)
    if overlap:
        from .text import Bleu, Rouge  # Importing `evaluate` takes seconds.

        texts = {"predictions": [each["predict"] for each in answered]}
        texts["references"] = [each["label"] for each in answered]
        metrics |= Rouge().compute(**texts) | Bleu().compute(**texts)
    return metrics


def tool_call_fields(record: EvalRecord) -> dict[str, object]:
    """For a line of the predictions file, the calls that were read, if its conversation has tools."""
    return {name: record[name] for name in _CALL_FIELDS if record.get(name) is not None}


def turn_numbers(records: Sequence[EvalRecord]) -> list[dict[str, int | None]]:
    """For each of a dataset's records in order, the index of its `row`, and its `turn` there."""
    rows = accumulate((not record.get("is_earlier") for record in records), initial=0)
    return [{"row": row, "turn": record.get("turn")} for record, row in zip(records, rows, strict=False)]


def _as_written(call: Call) -> dict[str, object]:
    return {"error": call.error} if call.error else {"name": call.name, "arguments": call.arguments}


def _as_call(written: Row) -> Call:
    return Call(**{"name": "", "arguments": {}, **written})
