"""One script under both libraries."""

from functools import partial

import pytest
import torch
import trl
from datasets import Dataset

from hf_rlhf_trainers import trl as door

from .. import tiny

# Plain SGD at a high rate, so that the weights' change is the gradient, and its scale shows.
SETTINGS = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0, "bf16": False}
SETTINGS |= {"gradient_checkpointing": False, "lr_scheduler_type": "constant"}
TIMED = ("runtime", "per_second", "_time", "total_flos")

rarely = partial(pytest.param, marks=pytest.mark.exhaustive)


def grid(row_kinds):
    """Each kind of rows, dense and with experts, full and with an adapter. A quarter of them run by default."""
    return [
        (pytest.param if (at + (kind == "mixtral") + 2 * has_adapter) % 4 == 0 else rarely)(rows, kind, has_adapter)
        for at, rows in enumerate(row_kinds)
        for kind in ("llama", "mixtral")
        for has_adapter in (False, True)
    ]


def config(method, library=door, **options):
    return tiny.arguments(getattr(library, f"{method}Config"), **SETTINGS | options)


def trainer(library, method, rows, model=tiny.language_model, extras=dict, **options):
    """`model()` and `extras()` are called for each library, so the two share nothing. `options` are the config's."""
    keywords = {"processing_class": tiny.tokenizer(), **extras()}
    train_dataset = Dataset.from_list(rows) if isinstance(rows, list) else rows
    trainer_class, args, given = getattr(library, f"{method}Trainer"), config(method, library, **options), model()
    torch.manual_seed(0)
    return trainer_class(model=given, args=args, train_dataset=train_dataset, **keywords)


def with_lora(**options):
    return lambda: {"peft_config": tiny.lora(**options)}


def chat(row):
    """A row of texts as one of messages."""
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant", "completion": "assistant"}
    return {name: [{"role": roles[name], "content": each}] if name in roles else each for name, each in row.items()}


def assert_same_run(method, rows, *args, unlike=(), tolerance=1e-4, **options):
    """Train under both, and compare the weights and all that TRL logs but `unlike`. Returns TRL's and ours."""
    trainers, changes = [], []
    for library in (trl, door):
        trainers.append(each := trainer(library, method, rows, *args, **options))
        before = tiny.weights(each.model)
        each.train()
        after = tiny.weights(each.model)
        changes.append({name: after[name] - before[name] for name in after if ".ref" not in name})
    assert tiny.relative_error(changes[1], changes[0]) < tolerance
    theirs, ours = (each.state.log_history for each in trainers)
    assert len(ours) == len(theirs)
    for expected, found in zip(theirs, ours, strict=True):
        assert_same_logs(found, expected, unlike, tolerance)
    return trainers


def assert_same_logs(found, expected, unlike=(), tolerance=1e-4):
    names = [name for name in expected if not name.endswith(TIMED) and name.removeprefix("eval_") not in unlike]
    close = {name: pytest.approx(expected[name], rel=10 * tolerance, abs=tolerance, nan_ok=True) for name in names}
    assert {name: found.get(name) for name in names} == close
