import random

import numpy as np
import pytest

from hf_rlhf_trainers.packing.budget import PackedPlanner, PaddedPlanner


def as_units(units):
    return [[np.array(row) for row in unit] for unit in units]


def distinct_tokens(rows):
    return len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})


COUNTS = {
    "distinct": (PackedPlanner, distinct_tokens),
    "real": (lambda units: PackedPlanner(units, share_prefixes=False), lambda rows: sum(map(len, rows))),
    "padded": (PaddedPlanner, lambda rows: len(rows) * max(map(len, rows))),
}


def groups(prompts, size, prompt_length, answer_length, start=()):
    """Each row is a unit, and the groups are shuffled into each other."""
    rows = [
        [*start, *[prompt] * prompt_length, *[answer] * answer_length]
        for answer in range(size)
        for prompt in range(100, 100 + prompts)
    ]
    return [[row] for row in rows]


@pytest.mark.parametrize("counting", COUNTS)
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_unit_is_in_one_pass_that_fits_unless_it_is_alone(counting, ranks):
    planner_for, count = COUNTS[counting]
    for seed in range(30):
        draw = random.Random(seed)
        units = [
            [draw.choices([7, 8, 300], k=draw.randint(1, 12)) for _ in range(draw.randint(1, 3))]
            for _ in range(ranks * draw.randint(1, 8))
        ]
        budget = draw.randint(5, 60)
        plans = planner_for(as_units(units)).for_ranks(ranks, budget)
        passes = [each for plan in plans for each in plan]
        assert sorted(unit for each in passes for unit in each) == list(range(len(units)))
        assert (len(plans), len({*map(len, plans)}), all(passes)) == (ranks, 1, True)
        assert all(len(each) == 1 or count([row for unit in each for row in units[unit]]) <= budget for each in passes)


@pytest.mark.parametrize("start", [(), (1,) * 30], ids=["bare", "system prompt"])
def test_groups_stay_whole_where_they_fit(start):
    units = groups(6, 4, prompt_length=50, answer_length=10, start=start)  # 90 tokens a group.
    passes = PackedPlanner(as_units(units)).fewest(len(start) + 260)  # Room for most of a third group.
    assert sorted(map(len, passes)) == [8, 8, 8]
    assert [len({unit % 6 for unit in each}) for each in passes] == [2, 2, 2]


def test_a_group_over_the_budget_repeats_its_prompt_as_rarely_as_it_can():
    passes = PackedPlanner(as_units(groups(1, 8, prompt_length=50, answer_length=10))).fewest(90)
    assert list(map(len, passes)) == [4, 4]


def test_rows_are_fitted_into_the_fewest_passes_whatever_their_order():
    units = [[[number] * length] for number, length in enumerate([3, 3, 3, 7, 7, 7])]
    assert len(PackedPlanner(as_units(units)).fewest(10)) == 3  # Taken in order they would need four.


def test_padded_rows_go_with_those_of_their_length():
    units = [[[5] * length] for length in (2, 10, 2, 10, 2, 2)]
    assert PaddedPlanner(as_units(units)).fewest(20) == [[1, 3], [0, 2, 4, 5]]


@pytest.mark.parametrize("budget", [1000, 4000, 10**6])
def test_ranks_get_about_equal_tokens(budget):
    lengths = np.random.default_rng(0).lognormal(5, 0.7, 128).clip(1, 1000).astype(int)
    units = [[[number] * length] for number, length in enumerate(lengths)]
    plans = PackedPlanner(as_units(units)).for_ranks(4, budget)
    totals = [sum(lengths[each].sum() for each in plan) for plan in plans]
    assert max(totals) <= 1.03 * np.mean(totals)
    assert len(plans[0]) == -(-lengths.sum() // (4 * budget))
