"""Saves that are really killed, at each of their file operations in turn, or that really run out of room."""

import gc
import itertools
import os
import resource
import shutil
import signal
import sys
import traceback
from pathlib import Path

import torch
from transformers import TrainerCallback

from hf_rlhf_trainers import AutoModelForCausalLMWithValueHead, RewardTrainer
from tests import tiny


def policy(seed):
    model = AutoModelForCausalLMWithValueHead.from_pretrained(tiny.language_model(), num_layers_unfrozen=1)
    torch.manual_seed(seed)
    for weight in model.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    return model


def trainer(callbacks=()):
    args = tiny.arguments(save_strategy="steps", save_steps=1, max_steps=2, save_total_limit=1, logging_strategy="no")
    rows = [{"chosen_ids": [5, 6, token], "rejected_ids": [5, 7]} for token in range(8, 16)]
    return RewardTrainer(policy(0), args, train_dataset=rows, callbacks=list(callbacks))


def die_at(number):
    """Send this process SIGKILL when it is about to change a file for the `number`th time."""
    counter = itertools.count()

    def watch(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")) and next(counter) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def fill_disk_at(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def in_a_child(work):
    """The exit status of `work`: 0, 1 for an error about a file's size, or -9."""
    if (child := os.fork()) == 0:
        try:
            work()
        except Exception as error:
            is_expected = "too large" in str(error) or "unexpected pos" in str(error)  # The latter is `torch.save`'s.
            if not is_expected:
                traceback.print_exc()
            os._exit(1 if is_expected else 2)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def save_over_an_earlier_one(strike):
    old, new = policy(1), policy(2)
    shutil.rmtree("saved", ignore_errors=True)
    old.save_pretrained("saved", max_shard_size="100KB")
    status = in_a_child(lambda: (strike(), new.save_pretrained("saved")))
    found = tiny.weights(AutoModelForCausalLMWithValueHead.from_pretrained("saved"))
    (which,) = (
        name for name, each in (("old", old), ("new", new)) if tiny.relative_error(found, tiny.weights(each)) == 0
    )
    return status, which


def checkpoint_after_an_earlier_one(strike, expected):
    class Strike(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 2:
                strike()

    shutil.rmtree("out", ignore_errors=True)
    status = in_a_child(trainer([Strike()]).train)
    which = "new" if Path("out/checkpoint-2").exists() else "old"
    resumed = trainer()
    resumed.train(resume_from_checkpoint=True)
    assert resumed.state.global_step == 2
    torch.testing.assert_close(tiny.weights(resumed.model), expected, rtol=0, atol=0)
    return status, which


def outcomes_of_each_kill(attempt):
    outcomes = []
    while not outcomes or outcomes[-1][0] == -signal.SIGKILL:
        outcomes.append(attempt(lambda: die_at(len(outcomes))))
    return outcomes


if __name__ == "__main__":
    whole = trainer()
    whole.train()
    gc.freeze()  # As in conftest.py.
    attempts = [
        save_over_an_earlier_one,
        lambda strike: checkpoint_after_an_earlier_one(strike, tiny.weights(whole.model)),
    ]
    for attempt in attempts:
        outcomes = outcomes_of_each_kill(attempt)
        assert set(outcomes) == {(-9, "old"), (-9, "new"), (0, "new")}, outcomes
        for size in (100, 20_000, 100_000):
            assert attempt(lambda size=size: fill_disk_at(size)) == (1, "old")
    assert [*Path("saved").glob("_*"), *Path("out").iterdir()] == [Path("out/checkpoint-2")]
