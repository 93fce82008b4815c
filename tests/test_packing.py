import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from hf_rlhf_trainers.packing import attention
from hf_rlhf_trainers.packing.layout import Layout

from . import tiny


def random_rows(seed):
    """Three symbols, so that prefixes, duplicates and empty rows all occur."""
    generator = random.Random(seed)
    return [[7], *(generator.choices([7, 8, 300], k=generator.randint(0, 7)) for _ in range(generator.randint(1, 9)))]


def test_a_hand_worked_layout():
    layout = Layout(**tiny.padded([[5, 6, 7, 8], [9, 4], [5, 6, 9]]))
    assert layout.input_ids.tolist() == [[5, 6, 7, 8, 9, 9, 4]]
    assert layout.position_ids.tolist() == [[0, 1, 2, 3, 2, 0, 1]]
    assert layout.multiplicity.tolist() == [[2, 2, 1, 1, 1, 1, 1]]
    assert layout.token_index.tolist() == [[0, 1, 2, 3], [5, 6, 0, 0], [0, 1, 4, 0]]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_layout_holds_each_distinct_prefix_once(side):
    for seed in range(100):
        rows = random_rows(seed)
        batch = tiny.padded(rows, side)
        layout = Layout(**batch)
        assert layout.input_ids.shape[1] == len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
        for row, index, real in zip(rows, layout.token_index, batch["attention_mask"].bool(), strict=True):
            assert layout.input_ids[0, index[real]].tolist() == row
            assert layout.position_ids[0, index[real]].tolist() == list(range(len(row)))


def test_without_sharing_rows_keep_their_order():
    assert Layout(**tiny.padded([[9, 4], [9, 4], [5]]), share_prefixes=False).input_ids.tolist() == [[9, 4, 9, 4, 5]]


@pytest.mark.parametrize("backend", [attention.per_segment, attention.regathered])
@pytest.mark.parametrize("window", [None, 3])
def test_attention_equals_one_row_at_a_time(backend, window, monkeypatch):
    monkeypatch.setattr(attention, "backend_for", lambda device: backend)
    for seed in range(20):
        batch = tiny.padded(random_rows(seed))
        layout = Layout(**batch)
        query, key, value = (torch.randn(layout.input_ids.shape[1], heads, 8) for heads in (4, 2, 2))
        output = attention.attend(query, key, value, layout, window)
        for index, real in zip(layout.token_index, batch["attention_mask"].bool(), strict=True):
            if length := int(real.sum()):
                q, k, v = (tensor[index[real]].transpose(0, 1) for tensor in (query, key, value))
                mask = torch.ones(length, length).tril().triu(1 - (window or length)).bool()
                expected = scaled_dot_product_attention(q, k.repeat_interleave(2, 0), v.repeat_interleave(2, 0), mask)
                torch.testing.assert_close(output[index[real]], expected.transpose(0, 1))
