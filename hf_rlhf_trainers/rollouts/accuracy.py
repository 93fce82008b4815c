"""A reward for the right answer to a maths problem."""

import re
import threading
from collections.abc import Sequence
from decimal import Decimal
from functools import partial

from ..data.records import Content
from ..errors import RewardError, require

_SECONDS = 5
_MARKED_OR_PROSE = re.compile(r"\$|\\boxed|\\\[|\\\(|(?<![\\{\w])[A-Za-z]{2,} [A-Za-z]{2,}")


def accuracy_reward(
    completions: Sequence[Content], solution: Sequence[object] | None = None, answer: Sequence[object] | None = None
) -> list[float | None]:
    """A reward function that gives 1 if a completion's final answer is mathematically right, and otherwise 0.

    It needs the `math` extra. In a conversation it reads the last message, after any `</think>`. The right answer comes
    from the column `answer`, or else `solution`. It may be a number, LaTeX, or a worked solution that ends in
    `\\boxed{...}` or `#### ...`. If a row's right answer cannot be parsed, its reward is None.
    """
    math_verify = require("math_verify", "accuracy_reward")
    if solution is None and answer is None:
        raise RewardError(
            "accuracy_reward needs the column `answer` or `solution`. If yours has another name, set `columns`, as "
            "in answer=result."
        )
    # Its time limits are signals, which only the main thread gets.
    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
    parse = partial(math_verify.parse, parsing_timeout=seconds)
    nothing = [None] * len(completions)
    rewards: list[float | None] = []
    for completion, *given in zip(completions, answer or nothing, solution or nothing, strict=True):
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        # An answer that was only tried in the reasoning does not count, even if the reasoning never ends.
        text = text.rpartition("</think>")[2].partition("<think>")[0]
        gold = next((each for each in given if each not in (None, "")), "")
        gold = f"{Decimal(str(gold)):f}" if isinstance(gold, float) else str(gold).rpartition("####")[2].strip()
        if gold.isalpha() and len(gold) > 1:  # As mathematics, "no" would equal "on".
            words = re.findall(r"\w+", text.rpartition("\\boxed")[2].partition("}")[0] if "\\boxed" in text else text)
            rewards.append(float([word.casefold() for word in words[-1:]] == [gold.casefold()]))
        elif expected := gold and parse(gold if _MARKED_OR_PROSE.search(gold) else f"${gold}$"):
            rewards.append(float(math_verify.verify(expected, parse(text), timeout_seconds=seconds)))
        else:
            rewards.append(None)
    return rewards
