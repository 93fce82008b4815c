"""A cluster that runs one command line undisturbed, and then runs it again while killing it 20 times.

A moment is not a time, which would depend on the machine's load. The hooks of `TrainerCallback` divide a run into
stages, and a process signals itself at the n-th Python call of a stage, or at its n-th change to a file.
Every process is forked from the one that calls `soak`, so the slow imports are done once.
"""

import gc
import json
import multiprocessing
import os
import random
import shutil
import socket
import sys
from importlib import import_module
from itertools import product
from multiprocessing.connection import wait
from pathlib import Path
from signal import SIGKILL, SIGTERM, raise_signal
from typing import NamedTuple

import numpy as np
import torch
from transformers import TrainerCallback, trainer

from hf_rlhf_trainers.cli import main

STEPS, SAVE_STEPS = 36, 3
HANG_SECONDS = 900
SLOW_IMPORTS = ["hf_rlhf_trainers.cli.train", "transformers.models.llama.modeling_llama", "tests.online"]
SLOW_IMPORTS += ["bitsandbytes", "datasets.io.generator"]


class Moments(NamedTuple):
    """The events of one kind, "call" or "write", in a stage of one process. Outside the loop, `step` is 0."""

    stage: str
    step: int
    event: str
    rank: int


class Kill(NamedTuple):
    """A signal that is sent when this `share` of the `moments` has passed."""

    moments: Moments
    share: float
    signal: int


def plan(seed, processes):
    """A kill near each of the 12 checkpoints, 4 kills in the final save, and between those 4 while starting."""
    draw, kills = random.Random(seed), []

    def kill(stage, step, event, sent):
        rank = 0 if event == "write" else draw.randrange(processes)  # The others write only their random state.
        return Kill(Moments(stage, step, event, rank), draw.random(), sent)

    in_loop = [("step", "call", sent) for sent in (SIGKILL, SIGKILL, SIGTERM, SIGTERM)]
    in_loop += [("after step", "call", sent) for sent in (SIGKILL, SIGKILL, SIGTERM)]
    in_loop += [("after step", "write", sent) for sent in (SIGKILL, SIGKILL, SIGKILL, SIGKILL, SIGTERM)]
    draw.shuffle(in_loop)
    for step, (stage, event, sent) in zip(range(SAVE_STEPS, STEPS + 1, SAVE_STEPS), in_loop, strict=True):
        kills.append(kill(stage, step if event == "write" else step - draw.randrange(2), event, sent))
    kills += [kill("ending", 0, "write", sent) for sent in (SIGKILL, SIGTERM, SIGKILL, SIGKILL)]
    for stage, sent in product(("loading", "restoring"), (SIGKILL, SIGTERM)):
        kills.insert(draw.randrange(len(kills)), kill(stage, 0, "call", sent))
    return kills


class Watch(TrainerCallback):
    """Counts the events of the `watched` moments in one process, and sends a `kill`'s signal when it is `due`."""

    def __init__(self, rank, watched, reports, kill=None, due=None):
        self.rank, self.watched, self.reports, self.kill, self.due = rank, watched, reports, kill, due
        self.moments, self.count = None, 0

    def on_init_end(self, args, state, control, **_):
        self.enter("restoring")

    def on_step_begin(self, args, state, control, **_):
        self.enter("step", state.global_step + 1)

    def on_step_end(self, args, state, control, **_):
        self.enter("after step", state.global_step)  # The logging, the evaluation and the checkpoint.

    def on_train_end(self, args, state, control, **_):
        self.enter("ending")

    def enter(self, stage, step=0):
        sys.settrace(None)
        if self.moments and self.kill:  # The stage was shorter than in the undisturbed run.
            self.strike()
        elif self.moments:
            self.reports.put((self.moments, self.count))
        here = (each for each in self.watched if (each.stage, each.step, each.rank) == (stage, step, self.rank))
        self.moments, self.count = next(here, None), 0
        if self.moments and self.moments.event == "call":
            sys.settrace(self.tick)

    def audit(self, event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        is_change = is_write or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
        if is_change and self.moments and self.moments.event == "write":
            self.tick()
            if is_write and self.moments:
                sys.settrace(self.tick_once)  # The file has been emptied, and is not yet written.
        if event == "os.remove" and Path(os.fsdecode(arguments[0])).name == "_in_progress":
            self.enter(None)  # Once that file is gone, a kill would hit a finished run.

    def tick_once(self, *_):
        sys.settrace(None)
        self.tick()

    def tick(self, *_):
        self.count += 1
        if self.count == self.due:
            self.strike()

    def strike(self):
        sys.settrace(None)
        self.moments, self.watched = None, []
        self.reports.put((self.kill.moments, self.count))
        raise_signal(self.kill.signal)


def work(line, watch, processes, port):
    """One process of a launch."""
    with Path(f"rank-{watch.rank}.log").open("w") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
    if processes > 1:
        place = {"RANK": watch.rank, "LOCAL_RANK": watch.rank, "WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes}
        os.environ |= {name: str(value) for name, value in (place | {"MASTER_PORT": port}).items()}
        os.environ["MASTER_ADDR"] = "127.0.0.1"
    np.random.seed(), torch.seed()  # A new process would not inherit these.
    sys.addaudithook(watch.audit)
    trainer.DEFAULT_CALLBACKS.append(watch)
    watch.enter("loading")
    sys.exit(main(line))


def launch(line, processes, watched=(), kill=None, due=None):
    """Run the line once. Returns how it ended, and how many of each of the `watched` moments it saw."""
    context = multiprocessing.get_context("fork")
    reports, counts = context.SimpleQueue(), {}
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    watches = [Watch(rank, watched, reports, kill, due) for rank in range(processes)]
    ranks = [context.Process(target=work, args=(line, watch, processes, port)) for watch in watches]
    for rank in ranks:
        rank.start()
    running = {rank.sentinel: rank for rank in ranks}
    while running:
        ended = wait(running, HANG_SECONDS)
        for rank in [running.pop(each) for each in ended]:
            rank.join()
        for rank in running.values():
            if not ended:
                rank.kill()
            elif any(each.exitcode for each in ranks):
                rank.terminate()  # As `torchrun` does.
    while not reports.empty():
        counts.update([reports.get()])
    ending = {
        "kill": kill and {**kill.moments._asdict(), "share": kill.share, "signal": kill.signal},
        "is_struck": bool(kill and counts),
        "statuses": [rank.exitcode for rank in ranks],
        "files": {str(file): file.stat().st_mtime_ns for file in Path("out").rglob("*") if file.is_file()},
        "logs": [Path(f"rank-{rank}.log").read_text()[-3000:] for rank in range(processes)],
    }
    return ending, counts


def soak(line, processes, seed, draws_curves):
    """Leaves `uninterrupted`, `out`, and in `launches.json` how the 20 killed launches and two more ended."""
    if not draws_curves:
        sys.modules["matplotlib"] = None
    for name in SLOW_IMPORTS + ["hf_rlhf_trainers.cli.plots"] * draws_curves:
        import_module(name)
    gc.freeze()  # As in conftest.py.
    kills = plan(seed, processes)
    undisturbed, lengths = launch(line, processes, [kill.moments for kill in kills])
    assert not any(undisturbed["statuses"]), undisturbed["logs"]
    Path("out").rename("uninterrupted")
    shutil.rmtree(os.environ["HF_DATASETS_CACHE"], ignore_errors=True)
    launches = [
        launch(line, processes, [kill.moments], kill, due=int(kill.share * lengths[kill.moments]) + 1)[0]
        for kill in kills
    ]
    launches += [launch(line, processes)[0] for _ in range(2)]
    Path("launches.json").write_text(json.dumps(launches))


if __name__ == "__main__":
    soak(**json.loads(sys.argv[1]))
