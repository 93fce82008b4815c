"""The Triton kernels: on a GPU if there is one, and in any case interpreted, compiled and made to fail."""

import importlib.util
import math
import os
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from hf_rlhf_trainers.kernels import any_head, devices, linear_head, softmax

from .. import launching
from .test_vocabulary import HEADS, TASKS, Problem, assert_statistics_are_right, error

pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cuda" if torch.cuda.is_available() and not IS_INTERPRETED else "cpu")
runs_kernels = pytest.mark.skipif(DEVICE.type == "cpu" and not IS_INTERPRETED, reason="needs a GPU or the interpreter")


@pytest.fixture(autouse=True)
def _as_on_cuda(monkeypatch):
    """Have the loss test and use CUDA's kernels, on tiles of 16 columns."""
    monkeypatch.setattr(devices, "ACCELERATOR_SIZES", devices.Sizes(1, 16, block_tokens=2, chunk_tokens=2))
    if DEVICE.type == "cpu":
        monkeypatch.setattr(devices, "fused_add_product_", devices.add_product_)
        for module in (any_head, linear_head):
            monkeypatch.setattr(module, "backend_for", lambda tensor: devices.tested_backend(DEVICE, tensor.dtype))
    devices.tested_backend.cache_clear()
    yield
    devices.tested_backend.cache_clear()


@pytest.fixture
def kernels():
    return importlib.import_module("hf_rlhf_trainers.kernels.softmax_triton")


def assert_equals_torchs(problem, tolerance=1e-5):
    for found, expected in zip(problem.results(problem.ours()), problem.results(problem.naive()), strict=True):
        assert torch.equal(found, expected) or error(found, expected) < tolerance


@runs_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_running_kernels_pass_their_own_test_and_equal_torchs(dtype, notices):
    with DEVICE:
        for task, head in zip(TASKS, 2 * HEADS, strict=False):
            assert_equals_torchs(Problem(task, head, 3, dtype), max(4 * torch.finfo(dtype).eps, 1e-5))
        assert_equals_torchs(Problem("sum", "trained", 0, dtype))
    assert notices() == []


@runs_kernels
def test_running_kernels_take_blocks_that_are_ruled_out_and_logits_near_1000(kernels, monkeypatch, notices):
    with DEVICE:
        devices.tested_backend(torch.empty(0).device, torch.float32)
        monkeypatch.setattr(kernels, "BLOCK", 4)
        problem = Problem("scores and entropy", "trained", 3)
        problem.targets = torch.tensor([5, 8, 11])
        for each in (problem.hidden, problem.weight):
            each.data = each.data.mul(4).round() / 4
        problem.bias.data = torch.tensor([-math.inf] * 5 + [1000.0] * 7 + [-math.inf] * 7)
    assert_equals_torchs(problem)
    assert notices() == []


@runs_kernels
def test_running_kernels_give_the_statistics(kernels, monkeypatch, notices):
    with DEVICE:
        devices.tested_backend(torch.empty(0).device, torch.float32)
        monkeypatch.setattr(kernels, "BLOCK", 4)
        assert_statistics_are_right("trained")
    assert notices() == []


@pytest.mark.skipif(IS_INTERPRETED, reason="is the run in the interpreter")
@pytest.mark.launch
def test_the_interpreter_runs_them(monkeypatch):
    """Triton reads the setting when it is imported. This has no `launch` mark, so that the oldest Triton gets it."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    assert "5 passed" in launching.run(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "running_kernels"
    )


@pytest.mark.skipif(IS_INTERPRETED, reason="needs the compiler")
@pytest.mark.parametrize(("capability", "dtype", "cap"), [(80, torch.float16, 30.0), (90, torch.bfloat16, None)])
def test_they_compile_once_for_ampere_and_hopper_with_wide_loads(capability, dtype, cap, kernels, monkeypatch):
    from triton.backends.compiler import GPUTarget

    gpu = SimpleNamespace(get_current_device=lambda: capability, get_current_stream=lambda _: 0)
    gpu.get_current_target = lambda: GPUTarget("cuda", capability, 32)
    monkeypatch.setattr("triton.runtime.jit.driver", SimpleNamespace(active=gpu))
    monkeypatch.setenv("TRITON_CACHE_DIR", "compiled")
    built = {}

    def compile_only(run, *arguments, warmup, **options):
        kernel = run(*arguments, warmup=True, **options)
        built[kernel.hash] = kernel

    for kernel in (kernels.statistics_kernel, kernels.gradient_kernel):
        monkeypatch.setattr(kernel, "run", partial(compile_only, kernel.run))
        monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
    for tokens, columns in [(1, 4096), (7, 8192), (32, 128)]:
        logits, targets = torch.zeros(tokens, columns, dtype=dtype), torch.zeros(tokens, dtype=torch.long)
        kernels.update_statistics_(softmax.Softmax(cap=cap), torch.zeros(tokens, 5), logits, targets)
        kernels.write_gradient_(softmax.Softmax(cap=cap), torch.zeros(tokens, 5), logits, targets, logits)
    assert [bool(each.asm["cubin"]) and "ld.global.v4" in each.asm["ptx"] for each in built.values()] == [True, True]


def forgets_the_targets(settings, statistics, logits, targets):
    softmax.update_statistics_(settings, statistics, logits, torch.full_like(targets, -1))


def forgets_the_entropy(settings, coefficients, logits, targets, out):
    softmax.write_gradient_(settings, coefficients * torch.tensor([1, 1, 0, 1, 1]), logits, targets, out)


def finds_no_compiler(*_):
    raise OSError("no compiler")


@pytest.mark.parametrize(
    ("name", "kernel", "notice"),
    [
        ("update_statistics_", forgets_the_targets, "without Triton, which is slower, because its result is off by"),
        ("write_gradient_", forgets_the_entropy, "without Triton, which is slower, because its result is off by"),
        ("write_gradient_", lambda *arguments: arguments[-1].fill_(math.nan), "its result is off by nan"),
        ("update_statistics_", finds_no_compiler, "because it fails (OSError('no compiler'))"),
        (
            "fused_add_product_",
            lambda total, left, right, _: total.copy_(left @ right),
            "without fused matrix products",
        ),
    ],
)
def test_a_kernel_that_is_wrong_or_fails_is_not_used(name, kernel, notice, kernels, monkeypatch, notices):
    for each in ("update_statistics_", "write_gradient_"):
        monkeypatch.setattr(kernels, each, getattr(softmax, each))
    monkeypatch.setattr(devices if name == "fused_add_product_" else kernels, name, kernel)
    with DEVICE:
        problem, state = Problem("scores and entropy", "called", dtype=torch.bfloat16), torch.get_rng_state()
        with torch.inference_mode():
            problem.ours()
        assert_equals_torchs(problem, tolerance=0.02)
    assert [notice in each for each in notices()] == [True]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.launch
def test_importing_the_loss_does_not_import_triton():
    launching.run("-c", "import sys, hf_rlhf_trainers.kernels.vocabulary; assert 'triton' not in sys.modules")
