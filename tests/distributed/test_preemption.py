"""Real processes under real signals."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

from .. import commands, launching, online
from ..commands import saved_weights
from . import backends, preemption_jobs

pytestmark = [pytest.mark.launch, pytest.mark.exhaustive]

# The run waits in its second step until it is let go, so that a test need not race it.
WAITING = """
import os, sys, time
from pathlib import Path
from hf_rlhf_trainers import SFTTrainer
from hf_rlhf_trainers.cli import main

def training_step(trainer, *given, step=SFTTrainer.training_step):
    if trainer.state.global_step == 1:
        print("Waiting", flush=True)
        while not Path("go").exists():
            time.sleep(0.05)
    return step(trainer, *given)

SFTTrainer.training_step = training_step
status = main(sys.argv[1:])
Path(f"status{os.environ.get('RANK', 0)}").write_text(str(status))
sys.exit(status)
"""
FLAGS = ["--resume_from_checkpoint", "auto", "--max_steps", "5", "--per_device_train_batch_size", "1", "--optim", "sgd"]
FLAGS += ["--dataloader_num_workers", "1", "--dataloader_persistent_workers"]


@contextmanager
def waiting_run(*launcher, flags=()):
    Path("waiting.py").write_text(WAITING)
    command = [sys.executable, *map(str, launcher), "waiting.py", *commands.training_flags("sft"), *FLAGS, *flags]
    settings = {"PYTHONPATH": str(launching.ROOT), "OMP_NUM_THREADS": "1"}
    settings["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | settings, start_new_session=True, **pipes) as process:
        family = []
        try:
            wait_for(process, "Waiting", 1 + bool(launcher))
            family = psutil.Process(process.pid).children(recursive=True)
            yield process
        finally:
            for each in [*family, process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()


def wait_for(process, text, times=1):
    seen = ""
    while seen.count(text) < times:
        assert (line := process.stdout.readline()), seen  # noqa: RUF018
        seen += line


@pytest.mark.skipif(not hasattr(signal, "sigwaitinfo"), reason="only there do a loader's workers outlive SIGTERM")
def test_sigterm_to_a_whole_job_saves_and_exits_143():
    with waiting_run() as process:
        for _ in range(2):
            os.killpg(process.pid, signal.SIGTERM)  # As a scheduler does: the loader's worker gets it too.
        Path("go").touch()
        printed = process.communicate(timeout=300)[0]
    assert process.returncode == 143, printed
    assert "To go on from out/checkpoint-2, run the same command again." in printed
    assert commands.train("sft", *FLAGS) == commands.train("sft", *FLAGS, output_dir="whole") == 0
    torch.testing.assert_close(saved_weights("out"), saved_weights("whole"), rtol=0, atol=0)


def test_a_live_run_keeps_a_second_out_and_a_killed_one_does_not(capsys):
    with waiting_run(flags=["--save_steps", "1"]) as process:
        before = commands.snapshot("out")
        assert commands.train("sft", *FLAGS) == 2
        assert "Another run is using the output_dir out" in capsys.readouterr().err
        assert commands.snapshot("out") == before
        for worker in psutil.Process(process.pid).children():
            worker.suspend()  # It has inherited the lock's file, and outlives its parent.
        process.kill()
        process.wait()
        assert commands.train("sft", *FLAGS) == 0


@pytest.mark.skipif(not hasattr(signal, "sigwaitinfo"), reason="only there do a loader's workers outlive SIGTERM")
def test_sigterm_to_the_launcher_saves_and_the_run_goes_on_with_another_number_of_processes(capsys):
    with waiting_run(*launching.ranks()) as process:
        process.terminate()
        wait_for(process, "Received SIGTERM", 2)
        Path("go").touch()
        printed = process.communicate(timeout=300)[0]
    assert [Path(f"status{rank}").read_text() for rank in range(2)] == ["143", "143"], printed
    assert [each.name for each in Path("out").glob("checkpoint-*")] == ["checkpoint-2"]

    assert commands.train("sft", *FLAGS) == 2
    assert "the number of processes was 2 and is now 1" in capsys.readouterr().err
    doubled = [*FLAGS, "--per_device_train_batch_size", 2]
    assert commands.train("sft", *doubled) == commands.train("sft", *doubled, output_dir="whole") == 0
    torch.testing.assert_close(saved_weights("out"), saved_weights("whole"))


@pytest.mark.parametrize("backend", ["ddp", "zero2", "zero3", "fsdp2"])
def test_ranks_stop_and_are_refused_together(backend):
    if backend.startswith("zero"):
        pytest.importorskip("deepspeed")
    online.base()
    jobs = [preemption_jobs.a_sigterm_in_any_rank_stops_all_at_one_step, preemption_jobs.all_ranks_are_refused_together]
    backends.on_ranks(backend, jobs)


def test_the_same_line_finishes_a_run_that_was_killed_at_any_file_operation():
    online.base()
    launching.run("-m", "tests.crash_command", timeout=1500)
