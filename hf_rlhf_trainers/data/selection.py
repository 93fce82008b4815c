"""Scored responses as a row to train on: the best one, the best and the worst, or all of them ranked."""

from collections.abc import Sequence
from dataclasses import replace

from .chat.messages import spelt_messages
from .predictions import prompt_columns
from .records import Record


def best_first(scores: Sequence[float]) -> list[int]:
    """The indices of `scores` from the highest to the lowest. Ties keep their order."""
    return sorted(range(len(scores)), key=lambda index: -scores[index])


def kept_order(scores: Sequence[float], keep: str) -> list[int]:
    """The indices of the responses in the row that `keep` names, in their order there."""
    order = best_first(scores)
    return {"best": order[:1], "pair": [order[0], order[-1]], "all": order}[keep]


def training_row(record: Record, scores: Sequence[float], keep: str) -> dict[str, object] | None:
    """The row that `keep` names: `best`, `pair` or `all`. There is no pair if all responses tie."""
    order = kept_order(scores, keep)
    best, worst = order[0], order[-1]
    record = _staying_text(_with_prompt_apart(record) if keep == "best" else record, order)
    if keep == "best":
        column = "completion" if record.prompt else "messages" if record.is_conversation else "text"
        columns = {column: record.responses[best], "score": scores[best]}
    elif keep == "all":
        columns = {"responses": [record.responses[at] for at in order], "scores": [scores[at] for at in order]}
    elif scores[best] > scores[worst]:
        columns = {"chosen": record.responses[best], "rejected": record.responses[worst]}
        columns |= {"score_chosen": scores[best], "score_rejected": scores[worst]}
    else:
        return None
    return {name: value for name, value in prompt_columns(record).items() if value} | columns


def _staying_text(record: Record, kept: Sequence[int]) -> Record:
    """A trainer reads a text that spells out messages as messages, unless it starts with the prompt's last sign."""
    if record.is_conversation or all(spelt_messages(record.responses[at]) is None for at in kept):
        return record
    prompt = record.prompt.rstrip()[:-1]
    return replace(record, prompt=prompt, responses=tuple(whole[len(prompt) :] for whole in record.wholes()))


def _with_prompt_apart(record: Record) -> Record:
    """Whole responses without the start that they share, which fine-tuning would otherwise learn too."""
    if record.prompt or len(record.responses) == 1:
        return record
    prompt, _ = record.split()
    responses = tuple(whole[len(prompt) :] for whole in record.responses)
    return replace(record, prompt=prompt, responses=responses) if all(responses) else record
