"""Importing this imports the trainers, also where the libraries that read data files are not installed.

A machine that is rented for its GPU may have neither them nor a network. The GPU check reads no file, so for the length
of the import an absent one is a module of empty classes, of which no row is an instance.
"""

import sys
from importlib.util import find_spec
from types import ModuleType

import transformers

import hf_rlhf_trainers

READERS = ("datasets", "datasets.features", "datasets.features.features", "datasets.fingerprint", "datasets.data_files")
READERS += ("pyarrow", "pyarrow.parquet", "chardet")


class Absent(ModuleType):
    """Has a class under every name."""

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {"__init__": lambda *_: None})


def import_trainers() -> None:
    """Afterwards no other library can take a stand-in for the real thing."""
    absent = [name for name in READERS if find_spec(name.partition(".")[0]) is None]
    _ = transformers.Trainer  # It looks once for which libraries there are.
    sys.modules.update({name: Absent(name) for name in absent})
    try:
        for name in hf_rlhf_trainers.__all__:
            getattr(hf_rlhf_trainers, name)
    finally:
        for name in absent:
            del sys.modules[name]


import_trainers()
