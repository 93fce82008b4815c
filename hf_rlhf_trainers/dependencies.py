"""Optional libraries, which are imported only where they are used."""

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
