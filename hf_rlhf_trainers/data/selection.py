"""Scored responses as a row to train on: the best one, the best and the worst, or all of them ranked."""

from collections.abc import Sequence
from dataclasses import replace

from .predictions import prompt_columns
from .records import Record


def best_first(scores: Sequence[float]) -> list[int]:
    """The indices of `scores` from the highest to the lowest. Ties keep their order."""
    return sorted(range(len(scores)), key=lambda index: -scores[index])


def training_row(record: Record, scores: Sequence[float], keep: str) -> dict[str, object] | None:
    """The row that `keep` names: `best`, `pair` or `all`. There is no pair if all responses tie."""
    order = best_first(scores)
    best, worst = order[0], order[-1]
    if keep == "best":
        record = _with_prompt_apart(record)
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


def _with_prompt_apart(record: Record) -> Record:
    """Whole responses without the start that they share, which fine-tuning would otherwise learn too."""
    if record.prompt or len(record.responses) == 1:
        return record
    prompt, _ = record.split()
    responses = tuple(whole[len(prompt) :] for whole in record.responses)
    return replace(record, prompt=prompt, responses=responses) if all(responses) else record
