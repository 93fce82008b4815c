"""Errors, and how their causes are named. Nothing heavy is imported, so that the command can catch them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from traceback import walk_tb
from types import ModuleType


class ScoreError(ValueError):
    """A reward model gave a score that is not finite."""


class DivergenceError(RuntimeError):
    """Losses, gradients or weights are no longer finite."""


class RewardError(ValueError):
    """A reward function cannot be called, or returned something that is no reward for each completion."""


class EngineError(RuntimeError):
    """A rollout engine cannot be reached, refuses a request, or samples from another model than the trainer's."""


class TrajectoryError(EngineError, ValueError):
    """A rollout engine returns something else than a usable trajectory for each request."""


class WriteError(OSError):
    """A file could not be written, as on a full disk."""


class FolderInUseError(RuntimeError):
    """Another run is writing into the same `output_dir`."""


class Terminated(SystemExit):
    """SIGTERM has stopped a run. Unless it is caught, Python exits with 143, as a shell reports for that signal."""

    def __init__(self, advice: str = "") -> None:
        super().__init__(advice)
        self.code = 143


@contextmanager
def naming_failed_write(place: Path) -> Iterator[None]:
    """Turn a failure to write `place`, a file or a folder, into a `WriteError` with the file's name.

    Python, torch, safetensors and tokenizers all leave that out, so it is read from the call that failed.
    """
    try:
        yield
    except WriteError:
        raise
    except Exception as error:
        frames = [frame for frame, _ in walk_tb(error.__traceback__)]
        in_torch = isinstance(error, RuntimeError) and frames[-1].f_globals["__name__"] == "torch.serialization"
        if not (isinstance(error, OSError) or in_torch or "os error" in str(error)):  # The last is Rust's wording.
            raise
        values = [*(value for frame in frames for value in frame.f_locals.values()), getattr(error, "filename", None)]
        paths = (os.fspath(value) for value in values if isinstance(value, str | os.PathLike))
        files = [path for path in paths if path.startswith(f"{place}{os.sep}") and not Path(path).is_dir()]
        failure = WriteError(f"{files[-1] if files else place} could not be written: {error}")
        failure.errno = getattr(error, "errno", None)
        raise failure from error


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
