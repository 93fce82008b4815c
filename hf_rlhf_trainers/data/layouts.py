"""The layouts in which people publish data, each with a converter to the columns that `read_record` reads."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from .chat.messages import Message, message, read_messages
from .errors import DataError, unexpected
from .fields import Row, is_blank, plain_name, read_list, read_number, read_structure, read_text
from .ratings import read_rating

ULTRAFEEDBACK_ATTRIBUTES = ("helpfulness", "honesty", "instruction_following", "truthfulness")
_WINNERS = {"model_a": 1, "a": 1, "model_b": -1, "b": -1, "tie": 0, "tie (bothbad)": 0, "both_bad": 0}


class Layout(NamedTuple):
    """A published layout.

    Attributes:
        name: What `check` calls it.
        columns: Those by which it is recognised. They go to `convert`, in this order, and are replaced by its result.
        convert: Gives the columns of a format.
        warning: What of a row is not used, to follow "3 of 8 rows".
    """

    name: str
    columns: tuple[str, ...]
    convert: Callable[..., Row]
    warning: str = ""


def _pair(first: object, second: object, first_leads_by: float) -> Row:
    if first_leads_by == 0:
        return {"responses": [first, second], "scores": [0, 0]}
    return {"chosen": first, "rejected": second} if first_leads_by > 0 else {"chosen": second, "rejected": first}


def _choice(value: object, column: str, choices: Mapping[str, int]) -> int:
    if (key := str(value).strip().lower().removesuffix(".0")) not in choices:
        raise unexpected(column, value, f"one of {', '.join(choices)}")
    return choices[key]


def _openai(given: object, preferred: object, non_preferred: object) -> Row:
    request = read_structure(given, "input", "a dict with `messages`")
    if not isinstance(request, Mapping) or "messages" not in request:
        raise unexpected("input", given, "a dict with `messages`")
    tools = {"tools": request["tools"]} if request.get("tools") else {}
    return {
        "prompt": read_messages(request["messages"], "input.messages"),
        **_pair(preferred, non_preferred, 1),
        **tools,
    }


def _rewardbench(chosen: object, rejected: object) -> Row:
    better, worse = read_list(chosen, "chosen"), read_list(rejected, "rejected")
    return {"responses": better + worse, "scores": [1] * len(better) + [0] * len(worse)}


def _helpsteer(column: str, first: object, second: object, preference: object) -> Row:
    return _pair(first, second, -read_number(preference, column))


def _helpsteer3(context: object, *others: object) -> Row:
    return {"prompt": context, **_helpsteer("overall_preference", *others)}


def _safe_rlhf(first: object, second: object, better: object) -> Row:
    return _pair(first, second, _choice(better, "better_response_id", {"0": 1, "1": -1}))


def _shp(history: object, first: object, second: object, label: object) -> Row:
    return {"prompt": history, **_pair(first, second, _choice(label, "labels", {"1": 1, "0": -1}))}


def _arena(first: object, second: object, winner: object) -> Row:
    return _pair(first, second, _choice(winner, "winner", _WINNERS))


def _arena_table(prompt: object, first: object, second: object, first_wins: object, second_wins: object) -> Row:
    """Its prompt and responses are lists, with an entry for each round."""

    def rounds(value: object, column: str) -> list[str]:
        with suppress(DataError):
            value = read_list(value, column)
        return [read_text(text, column) for text in (value if isinstance(value, list) else [value])]

    def conversation(answers: list[str]) -> list[Message]:
        if len(answers) != len(questions):
            raise DataError(
                f"it has {len(questions)} prompts and {len(answers)} responses; expected one response for each prompt"
            )
        pairs = zip(questions, answers, strict=True)
        return [turn for asked, said in pairs for turn in (message("user", asked), message("assistant", said))]

    questions = rounds(prompt, "prompt")
    lead = read_number(first_wins, "winner_model_a") - read_number(second_wins, "winner_model_b")
    return _pair(conversation(rounds(first, "response_a")), conversation(rounds(second, "response_b")), lead)


def _swift(messages: object, rejected: object) -> Row:
    return _pair(read_messages(messages, "messages"), rejected, 1)


def _dolly(instruction: object, *others: object) -> Row:
    *context, response = others
    given = {"input": "\n".join(read_text(part, "context") for part in context if not is_blank(part))}
    return {"instruction": instruction, "output": response, **(given if context else {})}


def _ultrafeedback(instruction: object, given: object) -> Row:
    """Completions rank by their mean rating, or tie if one of them has no rating at all."""
    expected = "a list of dicts with `response` and `annotations`"
    if (completions := read_structure(given, "completions", expected)) == []:
        return {"instruction": instruction}
    responses, ratings, means = [], [], []
    for completion in read_list(completions, "completions", expected):
        if not isinstance(completion, Mapping) or not isinstance(notes := completion.get("annotations") or {}, Mapping):
            raise unexpected("completions", given, expected)
        rated = {name: _annotated_rating(notes.get(name), name) for name in ULTRAFEEDBACK_ATTRIBUTES}
        responses.append([message("assistant", read_text(completion.get("response"), "response"))])
        ratings.append(rated | {name: completion.get(name) for name in ("overall_score", "fine-grained_score")})
        means.append(fmean([each for each in rated.values() if not math.isnan(each)] or [math.nan]))
    scores = [0.0] * len(means) if any(map(math.isnan, means)) else means
    return {"instruction": instruction, "responses": responses, "scores": scores, "ratings": ratings}


def _annotated_rating(note: object, attribute: str) -> float:
    note = note[0] if isinstance(note, list) and len(note) == 1 else note  # As in its first release.
    return read_rating(note.get("Rating") if isinstance(note, Mapping) else note, attribute)


def _message_tree(*_: object) -> Row:
    raise DataError(
        "it is one message of a conversation tree, as in OpenAssistant's files, and not a whole example; convert "
        "each path through the tree to a row of `messages`"
    )


_STRENGTH = (
    "say how strong the preference is, but only its direction is used; to use the strength too, add a `margin` column"
)
_SWIFT = Layout("ms-swift pair", ("messages", "rejected_response"), _swift)
_REWARDBENCH = Layout("RewardBench 2", ("chosen", "rejected"), _rewardbench)
ULTRAFEEDBACK = Layout("UltraFeedback", ("instruction", "completions"), _ultrafeedback)
LAYOUTS = (
    Layout("OpenAI preference", ("input", "preferred_output", "non_preferred_output"), _openai),
    Layout("HelpSteer3", ("context", "response1", "response2", "overall_preference"), _helpsteer3, _STRENGTH),
    Layout(
        "HelpSteer2",
        ("response_1", "response_2", "preference_strength"),
        partial(_helpsteer, "preference_strength"),
        _STRENGTH,
    ),
    Layout("PKU-SafeRLHF", ("response_0", "response_1", "better_response_id"), _safe_rlhf),
    Layout("SHP", ("history", "human_ref_a", "human_ref_b", "labels"), _shp),
    Layout("arena vote", ("conversation_a", "conversation_b", "winner"), _arena),
    Layout("arena vote", ("response_a", "response_b", "winner"), _arena),
    Layout("arena vote", ("prompt", "response_a", "response_b", "winner_model_a", "winner_model_b"), _arena_table),
    Layout("Dolly", ("instruction", "context", "input", "response"), _dolly),
    Layout("Dolly", ("instruction", "context", "response"), _dolly),
    Layout("Dolly", ("instruction", "response"), _dolly),
    Layout("prompt + response", ("prompt", "response"), lambda asked, said: {"prompt": asked, "completion": said}),
)
LAYOUT_COLUMNS = frozenset(column for layout in (*LAYOUTS, _SWIFT, ULTRAFEEDBACK) for column in layout.columns)


def find_layout(row: Row, has_response: bool, ranking: bool) -> Layout | None:
    """The row's layout, unless it is in one of the formats. `has_response` is whether it has a format's response."""
    if has_response:
        if "text" in row and "role" in row and not {"parent_id", "message_tree_id", "replies"}.isdisjoint(row):
            return Layout("message tree", (), _message_tree)
        if ranking and row.get("chosen") is None and all(row.get(column) is not None for column in _SWIFT.columns):
            return _SWIFT
        # A table has these lists as text, and so has a response that is a list.
        is_listed = all(_is_texts(row.get(side), "num_correct" in row) for side in _REWARDBENCH.columns)
        return _REWARDBENCH if is_listed else None
    present = {plain_name(column) for column in row}
    filled = {plain_name(column) for column in row if row[column] is not None}
    layouts = (*LAYOUTS, ULTRAFEEDBACK) if ranking else LAYOUTS  # To sample for, its row is an Alpaca prompt.
    fitting = (layout for layout in layouts if present.issuperset(layout.columns))
    # Arrow fills the columns that a row lacks with None.
    return next((layout for layout in fitting if {layout.columns[0], layout.columns[-1]} <= filled), None)


def converted(row: Row, layout: Layout) -> Row:
    """A row of this layout, in one of the formats."""
    values = {plain_name(column): row[column] for column in row}
    others = {column: row[column] for column in row if plain_name(column) not in layout.columns}
    return others | dict(layout.convert(*(values[column] for column in layout.columns)))


def _is_texts(value: Any, may_be_printed: bool) -> bool:
    if may_be_printed and isinstance(value, str):
        with suppress(DataError):
            value = read_list(value, "")
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)
