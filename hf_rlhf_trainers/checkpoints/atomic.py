"""Replacing a folder's files so that a crash leaves the old save or the new one, never a mixture.

A save is written to `_saving.<id>/` inside its folder. A manifest, written last, commits it; only then do its files
move into place. Whoever finds a manifest finishes the moving, and a staging folder without one is rubbish. The id keeps
a process that is slow to finish one save from touching the files of the next.
"""

import errno
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex

from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME

from ..errors import naming_failed_write
from .names import EXTRA_WEIGHTS, PICKLED_HEAD_NAME

# `Trainer` uploads nothing that starts with an underscore. Earlier releases added no id.
STAGING = re.compile(r"_saving(\.[0-9a-f]{12})?")
_MANIFEST_NAME = "_manifest.json"
_FULL_WEIGHTS = re.compile(r"(model|pytorch_model)(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?")
_ADAPTER_FILES = (ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME)
_OTHER_WEIGHTS = {*_ADAPTER_FILES, PICKLED_HEAD_NAME, *EXTRA_WEIGHTS}


@contextmanager
def replacing(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a place to write a save, whose files replace those of `folder` if the block ends without an error."""
    folder = Path(folder)
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file, so nothing can be saved into it.")
    finish_interrupted_save(folder)
    for rubbish in _staging_folders(folder.glob("*")):
        shutil.rmtree(rubbish, ignore_errors=True)
    staging = folder / f"_saving.{token_hex(6)}"
    staging.mkdir(parents=True)
    try:
        with naming_failed_write(staging):
            yield staging
            _commit(staging)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)  # On a full disk, the room is wanted back.
        raise
    finish_interrupted_save(folder)


def publish(written: Path, folder: Path, rank: int = 0) -> None:
    """Make the finished save `written` appear as `folder`, which may hold an earlier one.

    One process of each machine calls this, the first before the others. On a shared file system those find it done.
    """
    if (claimed := _claim(written, rank)) is None:
        return
    if folder.exists():
        with replacing(folder) as staging:
            staging.rmdir()
            claimed.rename(staging)
    else:
        with naming_failed_write(claimed):
            _flush(_files(claimed))
        claimed.rename(folder)
    with suppress(OSError):
        written.parent.rmdir()


def discard(folder: Path, rank: int = 0) -> None:
    """Delete `folder`, unless another machine has already moved it or deleted it."""
    if (claimed := _claim(folder, rank)) is not None:
        shutil.rmtree(claimed, ignore_errors=True)


def finish_interrupted_save(folder: str | os.PathLike[str]) -> None:
    """Move a committed save's remaining files into place. Several processes may do so at once."""
    present = list(Path(folder).glob("*"))  # Before the manifest is read, so that it has no file of a later save.
    for staging in _staging_folders(present):
        try:
            names = json.loads((staging / _MANIFEST_NAME).read_text(encoding="utf-8"))
        except (FileNotFoundError, NotADirectoryError):
            continue
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
            raise ValueError(f"{staging / _MANIFEST_NAME} is damaged: it names a file outside its folder.")
        for file in present:
            if file.name not in names and _is_outdated(file.name, names):
                file.unlink(missing_ok=True)
        for name in names:
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                (staging / name).replace(Path(folder, name))
        shutil.rmtree(staging, ignore_errors=True)


def holds_weights(name: str) -> bool:
    """Whether a file of this name has a saved model's weights, or says where they are."""
    return name in _OTHER_WEIGHTS or bool(_FULL_WEIGHTS.fullmatch(name))


def _staging_folders(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if STAGING.fullmatch(path.name)]


def _claim(folder: Path, rank: int) -> Path | None:
    """Rename a folder for this process, or return None if it is gone.

    A network file system may go on showing a folder that another machine has renamed, and even lead into it under its
    old name. Only a rename is answered by the server.
    """
    claimed = folder.with_name(f"{folder.name}.{rank}")
    shutil.rmtree(claimed, ignore_errors=True)
    try:
        return folder.rename(claimed)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return None
        raise


def _commit(staging: Path) -> None:
    files, draft = _files(staging), staging / f"{_MANIFEST_NAME}.draft"
    draft.write_text(json.dumps([file.relative_to(staging).as_posix() for file in files]), encoding="utf-8")
    _flush([*files, draft])
    draft.replace(staging / _MANIFEST_NAME)


def _is_outdated(name: str, saved: Collection[str]) -> bool:
    """Whether a file of an earlier save would be read as a part of the new one."""
    if not any(map(holds_weights, saved)):
        return False
    # A full model beside a new adapter may be that adapter's base.
    return name in _OTHER_WEIGHTS or (bool(_FULL_WEIGHTS.fullmatch(name)) and ADAPTER_CONFIG_NAME not in saved)


def _files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("*") if file.is_file())


def _flush(files: list[Path]) -> None:
    """Some file systems report a full disk only now."""
    for file in files:
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())
