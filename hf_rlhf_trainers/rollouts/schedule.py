"""Which episodes each batch of training takes. Every process works this out alike, so none has to be told."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

import numpy as np
from torch.utils.data import IterableDataset

from ..data.processors.prompt import Prompt


class BatchPlan(NamedTuple):
    """One batch of one process, planned before any completion exists.

    Attributes:
        prompts: One for each episode of the whole rollout, for all processes.
        starts_rollout: Whether no earlier batch uses that rollout.
        episodes: The indices of the batch's episodes. There may be none, in a short last rollout.
    """

    prompts: list[Prompt]
    starts_rollout: bool
    episodes: list[int]


@dataclass
class Schedule(IterableDataset):
    """The plans of one pass over the prompts. They cost nothing, so a run that resumes can skip them.

    Attributes:
        rollouts: Gives a pass's prompts, one rollout's at a time.
        group_size: How many episodes in a row have the same prompt. They stay together as far as the sizes allow.
        step_size: The episodes in one optimizer step, over all processes.
        reuses: How often each rollout is gone through.
        accumulation: The batches in one step, in each process.
        rank: This process's number.
        ranks: The number of processes.
        seed: For the order of episodes.
    """

    rollouts: Callable[[], Iterable[list[Prompt]]]
    group_size: int
    step_size: int
    reuses: int
    accumulation: int
    rank: int
    ranks: int
    seed: int

    def __iter__(self) -> Iterator[BatchPlan]:
        batch_size = self.step_size // (self.ranks * self.accumulation)
        for number, prompts in enumerate(self.rollouts()):
            groups = np.arange(len(prompts)).reshape(-1, gcd(self.group_size, self.step_size))
            for reuse in range(self.reuses):
                order = groups[np.random.default_rng([self.seed, number, reuse]).permutation(len(groups))].flatten()
                for start in range(0, len(prompts), self.step_size):
                    step = np.sort(order[start : start + self.step_size]).reshape(-1, gcd(self.group_size, batch_size))
                    own = np.array_split(step, self.ranks)[self.rank]
                    for batch, episodes in enumerate(np.array_split(own, self.accumulation)):
                        yield BatchPlan(prompts, (reuse, start, batch) == (0, 0, 0), episodes.flatten().tolist())


@dataclass
class SizedSchedule(Schedule):
    """A schedule over a known `number` of episodes, which lets a `Trainer` count epochs."""

    number: int

    def __len__(self) -> int:
        return -(-self.number // self.step_size) * self.reuses * self.accumulation
