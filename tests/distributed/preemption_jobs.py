"""Jobs of several processes that are stopped and started again."""

import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from transformers import TrainerCallback

from hf_rlhf_trainers import DPOArguments, DPOTrainer

from .. import tiny
from ..commands import saved_weights, snapshot
from . import backends


class SigtermInOneRank(TrainerCallback):
    def __init__(self, rank, step):
        self.rank, self.step = rank, step

    def on_step_begin(self, args, state, control, **kwargs):
        if (args.process_index, state.global_step + 1) == (self.rank, self.step):
            signal.raise_signal(signal.SIGTERM)


def trainer(backend, folder, *callbacks, **settings):
    settings = {"output_dir": folder, "max_steps": 3, "per_device_train_batch_size": 2, **settings}
    args = backends.arguments(backend, DPOArguments, **settings)
    return DPOTrainer("base", args, train_dataset=tiny.pairs(16), callbacks=list(callbacks))


def a_sigterm_in_any_rank_stops_all_at_one_step(backend):
    (whole := trainer(backend, "whole")).train()
    whole.save_model()
    for rank, step in [(1, 1), (0, 3)]:
        stopped = trainer(backend, "stopped", SigtermInOneRank(rank, step), enable_jit_checkpoint=True)
        with pytest.raises(SystemExit) as caught:
            stopped.train("auto")
        assert (caught.value.code, stopped.state.global_step) == (143, step)

    torch.distributed.barrier()
    before = snapshot("stopped")
    (finished := trainer(backend, "stopped")).train("auto")
    torch.distributed.barrier()
    assert snapshot("stopped") == before
    finished.save_model("finished")
    torch.distributed.barrier()
    torch.testing.assert_close(saved_weights("finished"), saved_weights("whole"), rtol=0, atol=0)


def all_ranks_are_refused_together(backend):
    with pytest.raises(ValueError, match="learning_rate was"):
        trainer(backend, "stopped", learning_rate=0.5).train("auto")
    with ExitStack() as stack:
        second = trainer(backend, "locked")
        torch.distributed.barrier()
        if second.args.process_index == 1:  # For the main process, this is as good as another run.
            stack.enter_context(FileLock(Path("locked/_run.lock")))
        torch.distributed.barrier()
        with pytest.raises(RuntimeError, match="Another run is using"):
            second.train("auto")
