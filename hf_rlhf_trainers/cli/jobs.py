"""Long jobs over rows, which write their output as they go and can be resumed after a kill.

A hidden journal beside the output records the progress. Its first line holds the job's settings. Each later line
describes a chunk of rows, with a checksum for each line of the chunk's output. A chunk is recorded before it is
written, so an output line that is missing from the journal was added by someone else. An incomplete chunk is redone.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import torch.distributed as dist
from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from ..data.errors import DataError
from ..distributed.collectives import all_gather_objects
from ..errors import ScoreError, WriteError, naming_failed_write
from ..metrics.output_files import PREDICTIONS_NAME, json_line
from .usage import UsageError

_Value = TypeVar("_Value")


class Result(NamedTuple):
    """What one row gives: any number of output `lines`, and a small `note` for the summary, of JSON's types."""

    lines: Sequence[Mapping[str, object]]
    note: Any = None


class Job:
    """Writes JSON Lines for some rows, in their order. Every process creates one, after the process group is set up.

    Creating it writes nothing. It raises a `UsageError` if the file exists and was not written by the same job.

    Args:
        output: A file, or a stream, which cannot be resumed.
        rows: The input. It is read once, to count it and to recognise it.
        settings: Whatever else decides the output, by the names that the user knows.

    Attributes:
        total: The number of rows.
        done: How many of them have been written.
    """

    def __init__(self, output: Path | BinaryIO, rows: Iterable[object], settings: Mapping[str, object]) -> None:
        self.output, self.total, digest = output, 0, hashlib.sha256()
        for row in rows:
            digest.update(json.dumps(row, default=str).encode())
            self.total += 1
        data = {"rows": self.total, "sha256": digest.hexdigest()}
        self._settings = json.loads(json.dumps({**settings, "data": data}, default=str))
        self._rank, self._processes = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.done = self._on_main(lambda: _rows_in(self._written_chunks()))

    def run(
        self, work: Callable[[range], Iterable[Result]], chunk_size: int, description: str, divide: bool = True
    ) -> list[Any]:
        """Do the remaining rows. The main process gets every row's note, those of earlier runs too.

        Args:
            work: Gives a result for each of these indices. If it raises for a row, those before are still written.
                Every process calls it equally often, so the last range may be empty.
            chunk_size: The rows in one call. After a kill the chunks are the same, so each can have its own seed.
            description: What the progress bar says.
            divide: Each process gets its own chunks. If not, all get the same, and the main one's results count.
        """
        rank, processes = (self._rank, self._processes) if divide else (0, 1)
        with self._locked():
            notes: list[Any] = []
            self.done = self._on_main(lambda: self._go_back(notes))
            bar = tqdm(
                desc=description,
                total=self.total,
                initial=self.done,
                unit=" rows",
                leave=False,
                # A job that writes a file shows progress in a batch system's log too.
                disable=True if self._rank else False if isinstance(self.output, Path) else None,
            )
            with bar:
                for start in range(self.done, self.total, chunk_size * processes):
                    own = range(self.total)[start + rank * chunk_size :][:chunk_size]
                    for results, error in self._gathered(_until_error(work, own))[:processes]:
                        if results and not self._rank:
                            with bar.external_write_mode():
                                self._append(results)
                            notes += [result.note for result in results]
                        self.done += len(results)
                        bar.update(len(results))
                        if error is not None:
                            raise error
        return notes

    def _written_chunks(self) -> list[dict[str, Any]]:
        """The journal's entries whose output is all there."""
        path = self.output
        if not isinstance(path, Path) or not path.exists() or (path.is_file() and not path.stat().st_size):
            return []
        remedy = "Delete it to start again, or choose another output."
        if not (entries := _journal(path)):
            raise UsageError(f"{path} exists, and is not the output of a job that can be resumed. Choose another.")
        settings, *chunks = entries
        if names := [name for name in settings | self._settings if settings.get(name) != self._settings.get(name)]:
            raise UsageError(f"{path} was written by a job that differs in: {', '.join(names)}. {remedy}")
        if (complete := _complete_chunks(path, chunks)) is None:
            raise UsageError(f"{path} has been changed since the job wrote it. {remedy}")
        return complete

    def _go_back(self, notes: list[Any]) -> int:
        """Cut both files after the last complete chunk, collect the `notes` up to there, and count them."""
        chunks = self._written_chunks()
        if isinstance(self.output, Path):
            with naming_failed_write(self.output):
                with self.output.open("ab") as file:  # First, or a kill would leave lines that the journal lacks.
                    file.truncate(sum(chunk["bytes"] for chunk in chunks))
                draft = _beside(self.output, "draft")
                draft.write_text("".join(json.dumps(line) + "\n" for line in (self._settings, *chunks)))
                draft.replace(_beside(self.output, "job"))
        notes += [note for chunk in chunks for note in chunk["notes"]]
        return len(notes)

    def _append(self, results: list[Result]) -> None:
        text = "".join(json_line(line, default=str) for result in results for line in result.lines)
        written = text.encode(errors="backslashreplace")  # UTF-8, whatever the terminal's encoding.
        if not isinstance(self.output, Path):
            self.output.write(written)
            self.output.flush()
            return
        checksums = [*map(zlib.crc32, written.splitlines(keepends=True))]
        entry = {"bytes": len(written), "lines": checksums, "notes": [result.note for result in results]}
        for path, content in ((_beside(self.output, "job"), f"{json.dumps(entry)}\n".encode()), (self.output, written)):
            with naming_failed_write(path), path.open("ab") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # So that their order also holds after a power cut.

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Lock the output. The workers of a killed launcher may still be writing when the job is started again."""
        if not isinstance(path := self.output, Path):
            yield
            return
        lock = FileLock(_beside(path, "lock"), timeout=0)

        def acquire() -> None:
            with naming_failed_write(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    lock.acquire()
                except Timeout:
                    raise UsageError(f"Another job is writing {path}.") from None

        self._on_main(acquire)
        try:
            yield
        finally:
            if lock.is_locked:
                lock.release()
                Path(lock.lock_file).unlink(missing_ok=True)

    def _on_main(self, action: Callable[[], _Value]) -> _Value:
        """Only the main process needs to see the files. Every process gets its result, or its error."""
        values, error = self._gathered(_until_error(lambda _: [] if self._rank else [action()], range(0)))[0]
        if error is not None:
            raise error
        return values[0]

    def _gathered(self, value: _Value) -> list[_Value]:
        return all_gather_objects(value) if self._processes > 1 else [value]


def check_finished(name: str) -> None:
    """Raise if `name` is the output of a job that has rows left."""
    if not (entries := _journal(path := Path(os.path.realpath(os.path.expanduser(name))))):  # noqa: PTH111
        return
    settings, *chunks = entries
    complete = _complete_chunks(path, chunks)  # The output of a finished job may well have been edited.
    if (done := _rows_in(chunks if complete is None else complete)) < (total := settings["data"]["rows"]):
        command = "predict" if path.name == PREDICTIONS_NAME else "score"
        raise DataError(
            f"{name} is unfinished, with {done:,} of {total:,} rows. Run the same hf-rlhf {command} again to finish "
            "it, or copy the file to use it as it is."
        )


def model_stamp(name: str) -> object:
    """A model as a job's setting. A folder counts as another model once its weights have been rewritten."""
    if not (folder := Path(name)).is_dir():
        return name
    weights = sorted(file for file in folder.iterdir() if file.suffix in (".safetensors", ".bin"))
    return [str(folder.resolve()), *(file.stat().st_mtime_ns for file in weights)]


def _journal(path: Path) -> list[dict[str, Any]]:
    """The entries in the journal of the output at `path`. Without one that can be read, there are none."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        entries = [*map(json.loads, _beside(path, "job").read_bytes().split(b"\n")[:-1])]
        if path.is_file() and "rows" in entries[0]["data"]:
            return entries
    return []


def _complete_chunks(path: Path, chunks: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
    """The first `chunks`, as far as the file has all their lines; or None if it has a line that they lack."""
    with path.open("rb") as file:
        for index, chunk in enumerate(chunks):
            for checksum in chunk["lines"]:
                if not (line := file.readline()).endswith(b"\n"):
                    return chunks[:index]
                if zlib.crc32(line) != checksum:
                    return None
        return None if file.read(1) else chunks


def _rows_in(chunks: list[dict[str, Any]]) -> int:
    return sum(len(chunk["notes"]) for chunk in chunks)


def _until_error(work: Callable[[range], Iterable[_Value]], indices: range) -> tuple[list[_Value], Exception | None]:
    """What `work` gives, and the error that ended it, with which every process must stop."""
    values = []
    try:
        for value in work(indices):
            values.append(value)
    except (DataError, ScoreError, UsageError, WriteError) as error:
        return values, error
    return values, None


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")
