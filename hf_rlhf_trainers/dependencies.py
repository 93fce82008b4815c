"""Optional libraries, which are imported only where they are used."""

import sys
from importlib import import_module
from types import ModuleType


def require(module: str, purpose: str) -> ModuleType:
    """Import `module`, or raise a `ModuleNotFoundError` that says what needs it and what to install."""
    package = module.partition(".")[0]
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        message = f"{purpose} needs {package}. Install it with: pip install {package.replace('_', '-')}"
        raise ModuleNotFoundError(message, name=package) from error


def is_instance(value: object, module: str, class_name: str) -> bool:
    """`isinstance` that imports nothing: no value can belong to a library that was never imported."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, getattr(library, class_name))
