from itertools import combinations
from statistics import mean

import pytest

from hf_rlhf_trainers.metrics.best_of_n import best_of_n, expected_best


def test_it_is_the_mean_over_all_subsets():
    scores = [0.3, -1.0, 2.5, 0.3, 1.0, -0.2]
    assert expected_best(scores) == pytest.approx([mean(map(max, combinations(scores, n))) for n in range(1, 7)])


def test_values_are_those_of_the_pick_and_a_tie_is_split():
    # The pairs pick 10, 20 and either of them.
    assert expected_best([0, 1, 1], [90, 10, 20]) == pytest.approx([40, 15, 15])


def test_many_responses_do_not_overflow():
    # The highest of n different numbers from 1 ... K has the mean n (K + 1) / (n + 1).
    assert expected_best(range(1, 1025)) == pytest.approx([n * 1025 / (n + 1) for n in range(1, 1025)])


def test_every_n_has_the_same_prompts():
    rows = [[0, 3, 6], [1, 1, 1], [100, 200], [50], [0, 0, 0, 4]]
    assert best_of_n(rows) == pytest.approx({1: (3 + 1 + 1) / 3, 2: (5 + 1 + 2) / 3, 3: (6 + 1 + 3) / 3})
    assert best_of_n([[1.0], [2.0]]) == {}
