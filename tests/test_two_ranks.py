import importlib.util
import json
from pathlib import Path

import pytest

from . import launching, tiny, two_rank_script

pytestmark = pytest.mark.launch
needs_deepspeed = pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs deepspeed")


@pytest.mark.parametrize("engine", ["ddp", pytest.param("zero3", marks=needs_deepspeed)])
def test_two_ranks_find_the_same_path_and_train_as_one_process_does(engine):
    two_rank_script.save_models()
    launching.run(*launching.two_ranks(), two_rank_script.__file__, engine)
    ranks = [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2)]

    for scenario in two_rank_script.SCENARIOS:
        losses = two_rank_script.train(scenario, batch_size=8, accumulation=1)["losses"]
        expected = {"ranks": 2, "sharded": engine == "zero3", "fast": scenario.endswith("llama")}
        assert [rank[scenario] for rank in ranks] == [{**expected, "losses": pytest.approx(losses, rel=1e-4)}] * 2
        if engine == "ddp":
            one, two = (Path(f"{scenario} on {size}.jsonl").read_text().splitlines() for size in (1, 2))
            assert len(two) == 3
            assert list(map(json.loads, two)) == [tiny.approximately(json.loads(line)) for line in one]
