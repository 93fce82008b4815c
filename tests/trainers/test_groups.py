"""Evaluation by group, during training."""

import pytest

from hf_rlhf_trainers import DataError, DPOArguments, DPOTrainer, RewardArguments, RewardTrainer

from .. import tiny
from ..commands import jsonl

NAMES = ["math", "chat", 3, None]
ROWS = [row | {"subset": NAMES[number % 7 % 4]} for number, row in enumerate(tiny.pairs(22))]


def trainer_for(method, eval_dataset, **options):
    if method == "reward":
        args, trainer_class, model = tiny.arguments(RewardArguments, **options), RewardTrainer, tiny.reward_model()
    else:
        args = tiny.arguments(DPOArguments, precompute_ref_log_probs=True, **options)
        trainer_class, model = DPOTrainer, tiny.language_model()
    return trainer_class(model, args, None, tiny.pairs(4, seed=1), eval_dataset, tiny.tokenizer())


@pytest.mark.parametrize(("method", "in_file"), [("reward", False), ("dpo", True)])
def test_a_groups_accuracy_is_that_of_its_rows_alone(method, in_file):
    dropped = {"prompt": " good" * 200, "chosen": " good", "rejected": " bad", "subset": "long"}
    rows, options = [dropped, *ROWS], {"max_length": 60, "max_length_strategy": "drop", "eval_strategy": "epoch"}
    options |= {"eval_group_by": "subset", "metric_for_best_model": "accuracy/math"}
    trainer = trainer_for(method, jsonl(rows) if in_file else rows, **options)
    trainer.train()
    logged = {name: value for entry in trainer.state.log_history for name, value in entry.items() if "y/" in name}
    alone = {name: trainer.evaluate([row for row in ROWS if row["subset"] == name]) for name in NAMES}
    assert logged == pytest.approx(
        {f"eval_accuracy/{name or '(none)'}": alone[name]["eval_accuracy"] for name in NAMES}
    )
    assert len(set(logged.values())) > 1


def test_an_unknown_column_is_refused_and_a_later_set_without_it_is_reported(notices):
    with pytest.raises(DataError, match=r"no column 'subsets' to group by.*Did you mean 'subset'"):
        trainer_for("reward", ROWS, eval_group_by="subsets")
    metrics = trainer_for("reward", ROWS, eval_group_by="subset").evaluate(tiny.pairs(2))
    assert not [name for name in metrics if "/" in name]
    assert notices() == ["The evaluated rows have no 'subset', so accuracy is not given by group."]
