"""A line of `hf-rlhf predict`: a prompt, its sampled responses, and the columns of the row that they are for."""

from collections.abc import Mapping
from dataclasses import replace

from .columns import KNOWN_COLUMNS
from .fields import Row, plain_name
from .formats import read_record
from .ranking import read_scores
from .records import Content, Record

_TEMPLATE_KEYS = ("tools", "chat_template_kwargs")
_KEYS = {"prompt", "predict", "label", "reasoning", "perplexity", "predict_tool_calls", "label_tool_calls"}
_KEYS |= {"responses", "scores", "stopped", "messages", *_TEMPLATE_KEYS}


def prompt_columns(record: Record) -> dict[str, object]:
    """The columns of a row with this record's prompt, and with what its chat template gets."""
    return {"prompt": record.prompt} | _template_columns(record.template_options)


def prompt_keys(prompt: Content, template_options: Row) -> dict[str, object]:
    """What a line has of a conversation, besides the text that the template made of it."""
    return {} if isinstance(prompt, str) else {"messages": prompt} | _template_columns(template_options)


def before_turn(record: Record, turn: int | None) -> Record:
    """The prompt of a record of at most one response. A conversation's ends before the answer of this number."""
    if not record.is_conversation:
        return replace(record, responses=())
    whole = record.wholes()[0]
    answers = [at for at, entry in enumerate(whole) if entry["role"] == "assistant"]
    return replace(record, prompt=whole[: [*answers, len(whole)][turn or 0]], responses=())


def with_columns(prediction: Row, row: Row) -> dict[str, object]:
    """`prediction` with the columns of its input `row`. One that has a prediction's key is kept as `input_<name>`."""
    line = dict(prediction)
    for name, value in row.items():
        if name not in _KEYS and name not in line:
            line[name] = value
        elif value not in (prediction.get(name), prediction.get("messages")):
            while name in line or name in row:
                name = f"input_{name}"
            line[name] = value
    return line


def has_responses(row: object) -> bool:
    """Whether `read_prediction` reads this row. What a trainer's `save_predictions` writes has only `predict`."""
    return isinstance(row, Mapping) and "predict" in row and row.get("responses") is not None


def read_prediction(row: Row) -> Record:
    """A line's prompt and responses. Its `other_columns` are those of the input that no dataset format would read."""
    columns = {name: row.get(name) for name in ("responses", *_TEMPLATE_KEYS)}
    record = read_record({"prompt": row.get("messages") or row.get("prompt"), **columns}, sampled=True)
    taken = {*_KEYS, *KNOWN_COLUMNS, "functions", *(f"input_{name}" for name in KNOWN_COLUMNS.intersection(_KEYS))}
    return replace(record, other_columns={name: row[name] for name in row if plain_name(name) not in taken})


def given_scores(row: Row, responses: int) -> tuple[float, ...] | None:
    """The `scores` that a user added to a line. Those of `hf-rlhf score` are a model's, and come with a `score`."""
    return read_scores(row, responses) if row.get("score") is None else None


def _template_columns(template_options: Row) -> dict[str, object]:
    keywords = dict(template_options)
    columns = {"tools": keywords.pop("tools", None), "chat_template_kwargs": keywords}
    return {name: value for name, value in columns.items() if value}
