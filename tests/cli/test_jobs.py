"""Jobs that write as they go, and go on after a kill."""

import json
import os
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest

from hf_rlhf_trainers.cli.jobs import Job, Result, check_finished, model_stamp
from hf_rlhf_trainers.cli.usage import UsageError
from hf_rlhf_trainers.data.errors import DataError

from ..commands import lines

ROWS = [{"count": count} for count in (1, 2, 0, 0, 0, 3, 1)]
OUTPUT, JOURNAL = Path("out/rows.jsonl"), Path("out/.rows.jsonl.job")
EXPECTED = [{"row": index, "text": "é"} for index in (0, 1, 1, 5, 5, 5, 6)]


def run(rows=ROWS, seed=1, before=lambda index: None):
    def work(indices):
        for index in indices:
            before(index)
            yield Result([{"row": index, "text": "é"}] * rows[index]["count"], index)

    return Job(OUTPUT, rows, {"seed": seed}).run(work, 2, "Testing")


def test_a_job_goes_on_from_every_state_that_a_kill_can_leave():
    assert run() == [*range(7)]
    output, journal = OUTPUT.read_bytes(), JOURNAL.read_bytes()
    assert lines(output) == EXPECTED
    # The journal is written first, so it may be ahead of the output and is never behind.
    states = [(output[:end], journal) for end in range(0, len(output), 5)]
    for end in range(journal.index(b"\n") + 1, len(journal), 9):
        recorded = sum(json.loads(entry)["bytes"] for entry in journal[:end].split(b"\n")[1:-1])
        states.append((output[:recorded], journal[:end]))
    for written, recorded in states:
        OUTPUT.write_bytes(written)
        JOURNAL.write_bytes(recorded)
        assert run() == [*range(7)]
        assert (OUTPUT.read_bytes(), JOURNAL.read_bytes()) == (output, journal)
    assert {*OUTPUT.parent.iterdir()} == {OUTPUT, JOURNAL}


@pytest.mark.parametrize(("error", "again"), [(KeyboardInterrupt(), [4, 5, 6]), (DataError("x"), [5, 6])])
def test_finished_rows_are_on_disk_and_are_not_done_again(error, again):
    def stop(index):
        if index == 5:
            raise error

    with pytest.raises(type(error)):
        run(before=stop)
    assert lines(OUTPUT.read_text()) == EXPECTED[:3]
    assert run(before=(seen := []).append) == [*range(7)]
    assert (seen, lines(OUTPUT.read_text())) == (again, EXPECTED)


def test_a_job_leaves_other_work_alone():
    def refused(message, **options):
        before = OUTPUT.read_bytes()
        with pytest.raises(UsageError, match=message):
            run(**options)
        assert OUTPUT.read_bytes() == before

    run()
    refused("differs in: seed", seed=2)
    refused("differs in: data", rows=ROWS[::-1])
    OUTPUT.write_bytes(OUTPUT.read_bytes().replace(b"5", b"4"))
    refused("has been changed")
    JOURNAL.unlink()
    refused("is not the output of a job that can be resumed")
    OUTPUT.unlink()
    run(seed=2, before=lambda _: refused("Another job is writing", seed=2))
    assert lines(OUTPUT.read_text()) == EXPECTED


@pytest.mark.parametrize("is_finished", [True, False])
def test_lines_that_someone_else_wrote_are_never_lost(is_finished):
    def stop(index):
        if index == 6 and not is_finished:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        run(before=stop)
    written = OUTPUT.read_bytes()
    shortened = b"".join(written.splitlines(keepends=True)[:-1]) + b"{}\n"
    for edited in (written + b'{"mine": 1}\n', written + b'{"mine": 1}', shortened):
        OUTPUT.write_bytes(edited)
        with pytest.raises(UsageError, match="has been changed"):
            run()
        assert OUTPUT.read_bytes() == edited
        with nullcontext() if is_finished else pytest.raises(DataError, match="unfinished, with 6 of 7 rows"):
            check_finished(str(OUTPUT))


def test_a_folder_with_new_weights_is_another_model():
    (weights := Path("model.safetensors")).touch()
    stamp = model_stamp(".")
    Path("README.md").touch()
    assert model_stamp(str(Path.cwd())) == stamp
    os.utime(weights, (1, 1))
    assert model_stamp(".") != stamp
