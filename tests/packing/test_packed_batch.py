import pytest

from hf_rlhf_trainers.packing.packed_batch import PackedBatch

from .. import tiny


def test_a_hand_worked_packed_batch():
    packed = PackedBatch(**tiny.padded([[5, 6, 7, 8], [9, 4], [5, 6, 9]]))
    assert packed.input_ids.tolist() == [[5, 6, 7, 8, 9, 9, 4]]
    assert packed.position_ids.tolist() == [[0, 1, 2, 3, 2, 0, 1]]
    assert packed.multiplicity.tolist() == [[2, 2, 1, 1, 1, 1, 1]]
    assert packed.token_index.tolist() == [[0, 1, 2, 3], [5, 6, 0, 0], [0, 1, 4, 0]]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_packed_batch_holds_each_distinct_prefix_once(side):
    for seed in range(100):
        rows = tiny.random_rows(seed)
        batch = tiny.padded(rows, side)
        packed = PackedBatch(**batch)
        assert packed.input_ids.shape[1] == len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
        for row, index, real in zip(rows, packed.token_index, batch["attention_mask"].bool(), strict=True):
            assert packed.input_ids[0, index[real]].tolist() == row
            assert packed.position_ids[0, index[real]].tolist() == list(range(len(row)))


def test_without_sharing_rows_keep_their_order():
    assert PackedBatch(**tiny.padded([[9, 4], [9, 4], [5]]), share_prefixes=False).input_ids.tolist() == [
        [9, 4, 9, 4, 5]
    ]
