"""Reward functions by name."""

import runpy
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path


def reward_source(name: str) -> str | Callable[..., object]:
    """The function that `module:function` or `file.py:function` names. Anything else is a reward model's name."""
    module, _, function = name.rpartition(":")
    if name.endswith(".py"):
        raise ValueError(f"Name the function too, as in {name}:my_reward.")
    if not module or not function.isidentifier() or Path(name).exists():
        return name
    if module.endswith(".py"):
        sys.path.append(str(Path(module).parent.absolute()))  # As a script does, it may import its neighbours.
        namespace = runpy.run_path(module)
    else:
        if "" not in sys.path:
            sys.path.append("")  # An installed command does not look in the current folder, as `python -m` does.
        namespace = vars(import_module(module))
    if not callable(namespace.get(function)):
        raise ValueError(f"{module} has no function {function}.")
    return namespace[function]
