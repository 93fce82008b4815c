"""An accelerator for machines without one, which refuses what CUDA refuses and notes where the host would wait for it.

Its tensors are plain tensors of torch's spare device type. Their memory is the host's, and the CPU's kernels compute
them. torch cannot forget a back end, so this one calls itself unavailable: to other tests it is like a CUDA build
without a GPU.
"""

import inspect
import os
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from unittest import mock

import pytest
import torch
from accelerate.state import AcceleratorState
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

_TYPE, _DEVICE = "simulated", "simulated:0"
_aten = torch.ops.aten
_COPIES = {"copy_", "_to_copy"}
_INDEXING = {"index", "_index_put_impl_"}
_SIZED_BY_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_recordings = []


@contextmanager
def simulated_device():
    """Yield the device. Trainers whose arguments are made in here with `use_cpu=False` run on it."""
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend") or torch.accelerator.is_available():
        pytest.skip("needs a torch that takes back ends in Python, and no real accelerator")
    _register()
    with (
        mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE=_DEVICE),
        # The `kernels` package refuses a device that it has not heard of.
        mock.patch("transformers.integrations.hub_kernels.get_device_type", return_value="cpu", create=True),
        mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True),
        torch.autograd.set_multithreading_enabled(False),  # So a wait in backward has its caller on the stack.
    ):
        try:
            yield torch.device(_DEVICE)
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


@contextmanager
def recording_waits():
    """Yield a list that gains a line such as "transformers/trainer.py:12 train: nonzero" for each wait."""
    _recordings.append(waits := [])
    try:
        yield waits
    finally:
        _recordings.pop()


@cache
def _register():
    torch.get_device_module()  # It remembers its answer, so that later tests go on getting the CPU's.
    module = backend_registration._DummyBackendModule()
    module.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    module.is_available = lambda: False
    module.device = nullcontext
    module.get_rng_state = lambda device=None: torch.get_rng_state()
    module.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    backend_registration._setup_privateuseone_for_python_backend(_TYPE, module)
    kernels = torch.library.Library("aten", "IMPL")
    on_cpu = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    names = {name.removeprefix("aten::") for name in on_cpu if name.startswith("aten::")}
    for name in names | _COPIES | {"convolution", "convolution_backward"}:
        packet, _, overload = name.partition(".")
        operation = getattr(getattr(_aten, packet), overload or "default")
        moves_no_data = operation.is_view or packet == "set_"
        kernel = partial(operation.redispatch, _CPU_KERNEL) if moves_no_data else partial(_run, operation)
        kernels.impl(name, kernel, "PrivateUse1")
    for name in ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "scaled_dot_product_attention"):
        kernels.impl(name, partial(_autocast, getattr(_aten, name).default), "AutocastPrivateUse1")
    others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return kernels, others  # What they register lasts as long as they do.


def _autocast(operation, *arguments, **options):
    def cast(each):
        return each.to(torch.get_autocast_dtype(_TYPE)) if _is_on_device(each) and each.is_floating_point() else each

    with torch.autocast(_TYPE, enabled=False):
        return operation(*map(cast, arguments), **options)


def _run(operation, *arguments, **options):
    name = operation.overloadpacket.__name__
    given = dict(zip((each.name for each in operation._schema.arguments), arguments, strict=False)) | options
    _check_devices(name, given)
    if _waits(operation, name, given):
        for waits in _recordings:
            waits.append(f"{_caller()}: {name}")
    tensors = [each for each in tree_leaves(given) if _is_on_device(each)]
    twins = {id(each): _host_twin(each) for each in tensors}
    to_host = partial(tree_map, lambda each: twins.get(id(each), each))
    on_host = to_host(options) | ({"device": "cpu"} if "device" in options else {})
    result = _cpu_kernel(operation, given)(*to_host(arguments), **on_host)
    if options.get("device") == torch.device("cpu"):
        return result
    originals = {id(twins[id(each)]): each for each in tensors}

    def to_device(host):
        is_argument = any(host is each for each in arguments)
        return _placed(host, originals.get(id(host))) if torch.is_tensor(host) and not is_argument else host

    return tree_map(to_device, result)


def _cpu_kernel(operation, given):
    if operation is _aten.histc.default:  # Experts count their tokens with it, and only CUDA's takes integers.
        return lambda values, *bins: operation(values.float(), *bins).to(values.dtype)
    # A number that torch had wrapped in a tensor arrives bare, and then belongs to another overload.
    tensors = (given.get(each.name) for each in operation._schema.arguments if isinstance(each.type, torch.TensorType))
    return operation if all(map(torch.is_tensor, tensors)) else operation.overloadpacket


def _check_devices(name, given):
    if name in _COPIES:
        return
    if name in _INDEXING and _is_on_device(given["self"]):
        given = given | {"indices": None}
    if any(torch.is_tensor(each) and each.is_cpu and each.dim() for each in tree_leaves(given)):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got both {_DEVICE} and cpu.")


def _waits(operation, name, given):
    if name in _COPIES:
        target = given["self"].device if name == "copy_" else given.get("device", given["self"].device)
        return given.get("src", given["self"]).device.type != target.type and not given.get("non_blocking")
    if name in _INDEXING:
        indices = [each for each in given["indices"] if each is not None]
        is_fill = (
            len(indices) == 1 and "values" in given and given["values"].numel() == 1
        )  # CUDA has masked_fill for it.
        return any(each.is_cpu or (each.dtype == torch.bool and not is_fill) for each in indices)
    return bool(_SIZED_BY_VALUES & set(operation.tags)) and given.get("output_size") is None


def _caller():
    frame = inspect.currentframe()
    while frame := frame.f_back:
        if (module := frame.f_globals.get("__name__", "")).startswith(("hf_rlhf_trainers.", "transformers.")):
            return f"{module}:{frame.f_lineno} {frame.f_code.co_name}"
    return "elsewhere"


def _is_on_device(value):
    return torch.is_tensor(value) and value.device.type == _TYPE


def _host_twin(tensor):
    return _set(torch.empty(0, dtype=tensor.dtype), tensor.untyped_storage().host, tensor)


def _placed(host, tensor=None):
    """A device tensor in `host`'s memory: a new one, or a `tensor` that was written and maybe resized."""
    memory = host.untyped_storage()
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    elif tensor.data_ptr() == host.data_ptr() and tensor.shape == host.shape:
        return tensor
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(_DEVICE), memory.nbytes())
    storage.host = memory
    return _set(tensor, storage, host)


def _set(tensor, storage, like):
    layout = (like.storage_offset(), like.shape, like.stride())
    return _aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *layout)
