"""What texts, conversations or lists of ids start with alike."""

from collections.abc import Sequence
from typing import Any


def common_start(first: Any, second: Any) -> int:
    """The length of the start that two texts or lists share."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # By halves, since comparing slices is far quicker than comparing items.
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def shared_start(sequences: Sequence[list[Any]]) -> int:
    """How many items all the sequences start with, leaving each at least one. A single sequence shares none."""
    return common_start_of_all([each[:-1] for each in sequences]) if len(sequences) > 1 else 0


def common_start_of_all(sequences: Sequence[Any]) -> int:
    """How many items all the sequences start with."""
    return min(common_start(sequences[0], each) for each in sequences)
