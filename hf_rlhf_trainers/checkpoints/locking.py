"""One run at a time in an output folder."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..distributed.collectives import on_main_process
from ..errors import FolderInUseError, naming_failed_write

logger = logging.getLogger(__name__)

LOCK_NAME = "_run.lock"  # `Trainer` uploads nothing that starts with an underscore.


@contextmanager
def locked(folder: str | Path, processes: int) -> Iterator[None]:
    """Hold the folder's lock in the main process, or raise a `FolderInUseError` in all `processes`.

    The operating system frees the lock of a process that is killed. A thread that holds it may take it again.
    """
    with ExitStack() as stack:
        on_main_process(lambda: stack.enter_context(_holding(Path(folder))), processes)
        yield


@contextmanager
def _holding(folder: Path) -> Iterator[None]:
    file = folder.resolve() / LOCK_NAME
    # A soft lock outlives a killed run, and would block its restart on another machine.
    lock = FileLock(file, timeout=0, is_singleton=True, fallback_to_soft=False)
    with ExitStack() as stack:
        for created in reversed([each for each in file.parents if not each.exists()]):
            stack.callback(_remove_if_empty, created)  # A start that is refused leaves nothing behind.
        with naming_failed_write(folder):
            folder.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(lock)
        except Timeout:
            raise FolderInUseError(
                f"Another run is using the output_dir {folder}. Wait for it to end, stop it, or choose another "
                "output_dir."
            ) from None
        except (OSError, NotImplementedError) as error:
            logger.warning(f"{folder} cannot be locked, so a second run in it would not be noticed: {error}")
        if lock.lock_counter == 1:
            stack.callback(_remove_file, file)  # While it is still held, or it might be the next run's.
        yield


def _remove_file(file: Path) -> None:
    with suppress(OSError):  # Windows deletes no open file, and there filelock does it on release.
        file.unlink()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
