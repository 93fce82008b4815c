"""Tests that need a GPU, in a form that both pytest and `make gpu-check` run. The latter has no pytest.

Such a test takes no fixture but `notices`. Only a rehearsal runs it on the CPU.
"""

import inspect
import logging
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir
from importlib.util import find_spec
from itertools import product
from logging.handlers import BufferingHandler
from typing import NamedTuple
from unittest import SkipTest, mock

import torch

from . import tiny

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_DEVICE = {"use_cpu": DEVICE == "cpu"}


class Case(NamedTuple):
    test: Callable[..., None]
    arguments: dict[str, object]

    @property
    def name(self):
        return f"{self.test.__name__}[{'-'.join(map(str, self.arguments.values()))}]"

    def __call__(self):
        """Run with what `conftest.py` gives a test: a seed, one thread, a scratch folder and `notices`."""
        torch.manual_seed(0)
        torch.set_num_threads(1)
        log, fixtures = BufferingHandler(sys.maxsize), {}
        if "notices" in inspect.signature(self.test).parameters:
            fixtures["notices"] = lambda: [each.getMessage() for each in log.buffer if each.levelno >= logging.WARNING]
        logging_here = mock.patch.object(logging.getLogger("hf_rlhf_trainers"), "handlers", [log])
        with tempfile.TemporaryDirectory() as folder, chdir(folder), logging_here:
            self.test(**self.arguments, **fixtures)


def gpu_test(**axes):
    """Give a test a case for each combination of these arguments' values."""

    def decorate(test):
        test.cases = [Case(test, dict(zip(axes, values, strict=True))) for values in product(*axes.values())]
        if pytest := sys.modules.get("pytest"):
            pytest.mark.skipif(torch.cuda.device_count() != 1, reason="needs exactly one visible GPU")(test)
            for name, values in axes.items():
                pytest.mark.parametrize(name, values, ids=str)(test)
        return test

    return decorate


def skip_without_gpu():
    if DEVICE == "cpu":
        raise SkipTest("needs a GPU")


def skip_without(module):
    if find_spec(module) is None:
        raise SkipTest(f"needs {module}")


def assert_close(found, expected, rtol=0.0, atol=0.0):
    torch.testing.assert_close(
        *(torch.tensor(each, dtype=torch.float64) for each in (found, expected)), rtol=rtol, atol=atol
    )


def assert_relative_error(found, expected, below):
    """For two tensors, or two dicts of them."""
    error = tiny.relative_error(*(each if isinstance(each, dict) else {"": each} for each in (found, expected)))
    assert error < below, f"the relative error is {error:.1e}, and should be below {below:.0e}"


def assert_quiet(notices):
    """Nothing was given up. The advice to leave fp32 does not count."""
    unexpected = [notice for notice in notices() if "bf16=True" not in notice]
    assert not unexpected, unexpected
