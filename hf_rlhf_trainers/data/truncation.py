"""Fitting rows into `max_length` without losing what they are there for."""

from collections.abc import Collection, Sequence

from ..kernels.cross_entropy import IGNORE_INDEX


def keep_end(ids: list[int], max_length: int | None, opening_ids: Collection[int] = ()) -> list[int]:
    """Cut from the start, where a prompt is, sparing a first token that is in `opening_ids`."""
    if max_length is None or len(ids) <= max_length:
        return ids
    spared = int(ids[0] in opening_ids)
    return ids[:spared] + ids[len(ids) - max_length + spared :]


def keep_start(ids: list[int], max_length: int | None, closing_ids: Collection[int] = ()) -> list[int]:
    """Cut from the end, sparing a last token that is in `closing_ids`."""
    if max_length is None or len(ids) <= max_length:
        return ids
    spared = int(ids[-1] in closing_ids)
    return ids[: max_length - spared] + ids[len(ids) - spared :]


def keep_answer(
    ids: list[int], labels: list[int], max_length: int | None, opening_ids: Collection[int] = ()
) -> tuple[list[int], list[int]]:
    """Cut the prompt from its start, down to a quarter of `max_length`, and only then the last answer's end."""
    if max_length is None or len(ids) <= max_length:
        return ids, labels
    start, end = _last_answer(labels)
    return _cut_around(start, end - start, ids, labels, max_length, opening_ids)


def keep_answers(
    sequences: list[list[int]], labels: list[list[int]], max_length: int | None, opening_ids: Collection[int] = ()
) -> tuple[list[list[int]], list[list[int]]]:
    """`keep_answer` for answers to one prompt, which ends at their first label. Each keeps as much as the longest."""
    longest = max(map(len, sequences))
    if max_length is None or longest <= max_length:
        return sequences, labels
    start = min(next((at for at, label in enumerate(each) if label != IGNORE_INDEX), len(each)) for each in labels)
    rows = zip(sequences, labels, strict=True)
    kept = [_cut_around(start, longest - start, *row, max_length, opening_ids) for row in rows]
    return [ids for ids, _ in kept], [each for _, each in kept]


def split_at_answer(ids: list[int], labels: Sequence[int]) -> tuple[list[int], list[int]]:
    """The tokens before the last run of labels, and those of that run."""
    start, end = _last_answer(labels)
    return ids[:start], ids[start:end]


def has_label(labels: Sequence[int]) -> bool:
    """Whether anything is to be learnt. An answer lies at the end, so the search starts there."""
    return any(label != IGNORE_INDEX for label in reversed(labels))


def last_answer_only(labels: list[int]) -> list[int]:
    """`labels` without any before their last run."""
    start, _ = _last_answer(labels)
    return [IGNORE_INDEX] * start + labels[start:]


def _cut_around(
    start: int, answer_length: int, ids: list[int], labels: list[int], max_length: int, opening_ids: Collection[int]
) -> tuple[list[int], list[int]]:
    prompt_length = min(start, max(max_length - answer_length, max_length // 4, 1))
    kept_prompt = keep_end(ids[:start], prompt_length, opening_ids) if start else []
    # A spared first token is never predicted, so its label does not matter.
    first = start - prompt_length
    return (kept_prompt + ids[start:])[:max_length], labels[first : first + max_length]


def _last_answer(labels: Sequence[int]) -> tuple[int, int]:
    """The start and end of the last run of labels. Both are the row's length if it has no label."""
    end = len(labels)
    while end and labels[end - 1] == IGNORE_INDEX:
        end -= 1
    start = end
    while start and labels[start - 1] != IGNORE_INDEX:
        start -= 1
    return (start, end) if end else (len(labels), len(labels))
