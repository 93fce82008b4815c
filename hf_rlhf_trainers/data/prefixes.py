"""What texts, conversations or lists of ids start with alike."""

from collections.abc import Sequence


def common_start(first: Sequence[object], *others: Sequence[object]) -> int:
    """The length of the start that texts or lists share."""
    low, high = 0, min(map(len, (first, *others)))
    while low < high:  # By halves, since comparing slices is far quicker than comparing items.
        middle = (low + high + 1) // 2
        is_shared = all(other[low:middle] == first[low:middle] for other in others)
        low, high = (middle, high) if is_shared else (low, middle - 1)
    return low


def shared_start(sequences: Sequence[Sequence[object]]) -> int:
    """How many items all the sequences start with, leaving each at least one. A single sequence shares none."""
    return common_start(*(each[:-1] for each in sequences)) if len(sequences) > 1 else 0
