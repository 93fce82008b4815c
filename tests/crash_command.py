"""A command that is really killed, at each of its file operations in turn, and then run again."""

import gc
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import torch

from hf_rlhf_trainers.cli import train

from . import commands
from .crash_script import in_a_child

FLAGS = ["--resume_from_checkpoint", "auto", "--save_steps", 1, "--save_total_limit", 1, "--eval_data", "sft.jsonl"]


def run_and_die_at(number):
    """Die before that change to `out`. A file that was about to be written is left empty, as just after the change."""
    counter, folder = itertools.count(), Path("out").resolve()

    def is_inside(path):  # `rmtree` gives a bare name, and its folder's descriptor.
        return path.absolute().is_relative_to(folder) or (not path.parent.name and not path.exists())

    def watch(event, arguments):
        is_write = event == "open" and isinstance(arguments[0], str | Path) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        changes = is_write or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
        if changes and is_inside(Path(arguments[0])) and next(counter) == number:
            if is_write and arguments[2] & os.O_TRUNC:
                Path(arguments[0]).write_text("")
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    assert commands.train("sft", *FLAGS) == 0


if __name__ == "__main__":
    train.can_plot = lambda quiet: False
    assert commands.train("sft", *FLAGS, output_dir="whole") == 0
    expected = {each.name for each in Path("whole").iterdir()}
    gc.freeze()  # As in conftest.py.
    for number in itertools.count():
        shutil.rmtree("out", ignore_errors=True)
        if (status := in_a_child(lambda number=number: run_and_die_at(number))) != -signal.SIGKILL:
            break
        assert commands.train("sft", *FLAGS) == 0, number
        torch.testing.assert_close(commands.saved_weights("out"), commands.saved_weights("whole"), rtol=0, atol=0)
        # A kill at the very end leaves the lock's file, which blocks nothing, and a finished run is not touched.
        found = {each.name for each in Path("out").iterdir()} - {"_run.lock"}
        assert found == expected, (number, found ^ expected)
    assert (status, number > 50) == (0, True)
