"""Files of tensors. Every error names the file, and a pickle is read for its tensors alone."""

import pickle
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..distributed.sharding import is_sharded


def tensor_shapes(file: Path) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor in `file`, without reading its numbers. A truncated file is an error."""
    if file.suffix != ".safetensors":
        return {name: tuple(tensor.shape) for name, tensor in _unpickle(file).items()}
    with _naming(file), safe_open(file, framework="pt") as opened:
        return {name: tuple(opened.get_slice(name).get_shape()) for name in opened.keys()}  # noqa: SIM118


def read_tensors(file: Path, names: Collection[str] | None = None) -> dict[str, Tensor]:
    """The tensors in `file`, or those of them that are among `names`, on the CPU."""
    if file.suffix != ".safetensors":
        return {name: tensor for name, tensor in _unpickle(file).items() if names is None or name in names}
    with _naming(file), safe_open(file, framework="pt") as opened:
        return {name: opened.get_tensor(name) for name in opened.keys() if names is None or name in names}  # noqa: SIM118


def read_first_rows(file: Path, names: Collection[str]) -> dict[str, Tensor]:
    """The first row of each of these tensors, without reading the rest."""
    if file.suffix != ".safetensors":  # It is mapped into memory.
        return {name: torch.atleast_1d(tensor)[:1] for name, tensor in read_tensors(file, names).items()}
    with _naming(file), safe_open(file, framework="pt") as opened:
        slices = {name: opened.get_slice(name) for name in names}
        return {name: each[:1] if each.get_shape() else opened.get_tensor(name)[None] for name, each in slices.items()}


def write_tensors(file: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write safetensors, unless a tensor is only what sharding or offloading left in its place."""
    if hollow := [name for name, tensor in tensors.items() if tensor.is_meta or is_shard(tensor)]:
        raise RuntimeError(f"{file.name} cannot be written: {hollow[:3]} are sharded or offloaded.")
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    save_file(copies, file, metadata={"format": "pt"})


def is_shard(tensor: Tensor) -> bool:
    """Whether a tensor of a `state_dict` is only this process's part of a weight, which under ZeRO-3 is nothing."""
    return tensor.shape == (0,) or is_sharded(tensor)


def check_shapes(file: Path, found: Mapping[str, tuple[int, ...]], expected: Mapping[str, Tensor]) -> None:
    """Raise if a tensor that `file` holds has another shape than the `expected` one of that name."""
    for name in sorted(found.keys() & expected.keys()):
        if tuple(found[name]) != tuple(expected[name].shape):
            raise ValueError(f"{file}: {name} has shape {list(found[name])}, not {list(expected[name].shape)}.")


def check_complete(file: Path, found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """Raise unless `file` gave every `expected` tensor, in its shape."""
    if missing := sorted(expected.keys() - found.keys()):
        raise ValueError(f"{file} lacks {missing[:5]}.")
    check_shapes(file, {name: tensor.shape for name, tensor in found.items()}, expected)


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _unpickle(file: Path) -> dict[str, Tensor]:
    with _naming(file):
        try:
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        except pickle.UnpicklingError:  # Its message advises loading the file unsafely.
            raise ValueError(f"{file} is damaged, or is a pickle of more than tensors, which is never run.") from None
    if not isinstance(content, Mapping):
        raise ValueError(f"{file} holds no named tensors.")
    return {name: value for name, value in content.items() if isinstance(value, Tensor)}


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    if not file.is_file():
        raise ValueError(f"{file} is missing.")
    try:
        yield
    except PermissionError:
        raise
    except (SafetensorError, RuntimeError, OSError, EOFError, LookupError) as error:
        raise ValueError(f"{file} is truncated or damaged: {error}") from error
