"""Starting scripts in other processes, on loopback only and with a time limit."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run(*arguments):
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": os.pathsep.join(paths)}
    settings["HF_DATASETS_CACHE"] = str(Path("datasets-cache").absolute())
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result.stdout


def two_ranks():
    """The arguments that make `run` an `accelerate launch` of two CPU processes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2, "--num_machines", 1]
    return [*launch, "--main_process_ip", "127.0.0.1", "--main_process_port", port]
