"""The cluster guide's batch script, run by bash with stand-ins for SLURM's two commands and with real launchers."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

from . import commands, launching
from .test_docs import blocks

pytestmark = [pytest.mark.launch, pytest.mark.exhaustive]

# One task on each of two "nodes". Like the real one, it waits for all and returns the highest status.
SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
for node in 0 1; do SLURM_NODEID=$node "$@" & tasks+=($!); done
echo "${tasks[@]}" > tasks
highest=0
for task in "${tasks[@]}"; do wait "$task"; highest=$(($? > highest ? $? : highest)); done
exit "$highest"
"""
SCONTROL = """#!/bin/bash
if [ "$1" = show ]; then printf '127.0.0.1\\nsecond-node\\n'; else echo "$@" >> requests; fi
"""
SLOW_REWARD = """
import time
from pathlib import Path

def reward(completions, trainer_state):
    while trainer_state.global_step == 1 and not Path("go-on").exists():
        Path("in-second-step").touch()
        time.sleep(0.1)
    return [len(each) / 10 for each in completions]
"""


@pytest.fixture(autouse=True)
def _cluster():
    Path("examples").symlink_to(launching.ROOT / "examples")
    Path("slow.py").write_text(SLOW_REWARD)
    Path("bin").mkdir()
    for name, text in {"srun": SRUN, "scontrol": SCONTROL}.items():
        Path("bin", name).write_text(text)
        Path("bin", name).chmod(0o755)


@contextmanager
def job(flags):
    (script,) = [code for kind, code in blocks("docs/guides/cluster.md") if kind == "bash"]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        script = script.replace("29500", str(probe.getsockname()[1]))
    script = script.replace("-m hf_rlhf_trainers", "-m tests.rank -m hf_rlhf_trainers")
    slurm = {"JOB_ID": "7", "JOB_NODELIST": "node[1-2]", "JOB_NUM_NODES": "2", "GPUS_ON_NODE": "1"}
    settings = launching.environment() | {f"SLURM_{name}": value for name, value in slurm.items()}
    settings["PATH"] = os.pathsep.join([str(Path("bin").absolute()), str(Path(sys.executable).parent), os.defpath])
    process = psutil.Popen(["bash", "-c", script, "train.sbatch", *flags], env=settings, stdin=subprocess.DEVNULL)
    try:
        yield process
    finally:
        if process.poll() is None:
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()


def run_job(flags):
    with job(flags) as process:
        return process.wait(timeout=600)


def reach_the_time_limit():
    """SLURM signals every process of the step, but neither the batch script nor `srun`."""
    tasks = [psutil.Process(int(each)) for each in Path("tasks").read_text().split()]
    for each in [each for task in tasks for each in [task, *task.children(recursive=True)]]:
        with suppress(psutil.NoSuchProcess):
            each.send_signal(signal.SIGTERM)


def training_flags(output_dir):
    """Nothing is saved before the end, unless the signal asks for it."""
    flags = commands.training_flags("grpo", output_dir=output_dir)
    flags[flags.index("--reward_funcs") + 1] = "slow.py:reward"
    return [*flags, "--max_steps", "4", "--save_steps", "1000"]


def test_a_job_that_runs_out_of_time_saves_requeues_and_ends_as_if_it_had_not():
    flags = training_flags("out")
    with job(flags) as process:
        while not Path("in-second-step").exists():
            assert process.poll() is None
            time.sleep(0.1)
        reach_the_time_limit()
        time.sleep(35)  # By default a launcher kills its processes after 30 seconds.
        Path("go-on").touch()
        assert process.wait(timeout=600) == 143
    assert [each.name for each in Path("out").glob("checkpoint-*")] == ["checkpoint-2"]
    assert Path("requests").read_text() == "requeue 7\n"

    assert run_job(flags) == 0
    assert Path("requests").read_text() == "requeue 7\n"
    assert run_job(training_flags("uninterrupted")) == 0
    weights = commands.saved_weights("out")
    assert weights
    torch.testing.assert_close(weights, commands.saved_weights("uninterrupted"), rtol=0, atol=0)


def test_a_job_that_fails_is_not_requeued(capfd):
    assert run_job([*training_flags("out"), "--eval_data", "absent.jsonl"]) == 1
    assert "absent.jsonl" in capfd.readouterr().err
    assert not Path("requests").exists()
