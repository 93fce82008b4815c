import gc
import logging
import os
import random
import shutil
import signal
import tempfile
from collections import defaultdict

os.environ["HF_HUB_OFFLINE"] = "1"  # Every model here is built from a config.
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["HF_DATASETS_CACHE"] = tempfile.mkdtemp()

import pytest
import torch

torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell has its background jobs ignore Ctrl-C.
pytest.register_assert_rewrite("tests.distributed.runs", "tests.trl.parity")


def pytest_addoption(parser):
    parser.addoption("--one-case", action="store_true", help="Run one case of each test, the same one every time.")


@pytest.hookimpl(trylast=True)  # After `-m` has chosen.
def pytest_collection_modifyitems(config, items):
    if config.getoption("--one-case"):
        tests = defaultdict(list)
        for item in items:
            tests[item.nodeid.partition("[")[0]].append(item)
        chosen = [random.Random(name).choice(cases) for name, cases in tests.items()]
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = chosen


def pytest_unconfigure():
    shutil.rmtree(os.environ["HF_DATASETS_CACHE"], ignore_errors=True)


@pytest.fixture(autouse=True)
def _seeded_and_in_a_scratch_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")  # Tables and help texts wrap at the width of the terminal.
    gc.collect()
    gc.freeze()  # Each `train()` collects garbage, and would spend most of its time looking at imported modules.


@pytest.fixture
def notices(caplog):
    """Returns what this library has logged so far."""
    caplog.set_level(logging.WARNING)
    return lambda: [record.getMessage() for record in caplog.records if record.name.startswith("hf_rlhf_trainers")]
