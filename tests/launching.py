"""Starting scripts in other processes, on loopback only and with a time limit."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent


def environment():
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": os.pathsep.join(paths)}
    settings["HF_DATASETS_CACHE"] = str(Path("datasets-cache").absolute())
    return os.environ | settings


def run(*arguments, timeout=600):
    command, pipes = [sys.executable, *map(str, arguments)], {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), text=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:  # Ranks outlive a launcher.
                each.kill()
            output, errors = process.communicate()
    assert process.returncode == 0, output[-3000:] + errors[-30000:]
    return output


def ranks(count=2, config=None):
    """The arguments that make `run` an `accelerate launch` of CPU processes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [
        "-m",
        "accelerate.commands.launch",
        *(["--config_file", config, "--mixed_precision", "no"] if config else ["--multi_gpu"]),
    ]
    launch += ["--num_processes", count, "--num_machines", 1]
    return [*launch, "--main_process_ip", "127.0.0.1", "--main_process_port", port, "-m", "tests.rank"]
