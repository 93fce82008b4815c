"""DDP, DeepSpeed and FSDP2 on CPU processes."""

import faulthandler
import gc
import os
import pickle
import sys
from pathlib import Path

import torch
from accelerate import DistributedType, PartialState

from .. import launching, tiny

BACKENDS = ["ddp", "zero1", "zero2", "zero3", "fsdp2"]
LAUNCHED_WITH = set(os.environ)


def deepspeed_config(stage, **zero):
    # Nothing is small enough to stay whole, as all of a tiny model would.
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 10_000, **zero}
    automatic = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
    buckets = {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    return {"zero_optimization": zero | buckets, "bf16": {"enabled": "auto"}, **dict.fromkeys(automatic, "auto")}


def arguments(backend, arguments_class, backend_options=None, **settings):
    """Arguments for one of `BACKENDS`, or for one process if that is None. They come before the model is loaded."""
    if "ACCELERATE_USE_DEEPSPEED" in LAUNCHED_WITH or "ACCELERATE_USE_FSDP" in LAUNCHED_WITH:
        pass  # A config file has set the backend up.
    elif backend in ("zero0", "zero1", "zero2", "zero3"):
        settings["deepspeed"] = deepspeed_config(int(backend[-1]), **backend_options or {})
    elif backend == "fsdp2":
        settings |= {"fsdp": True, "fsdp_config": {"version": 2, **(backend_options or {})}}
    args = tiny.arguments(arguments_class, ddp_timeout=120, **settings)
    if backend == "fsdp2":  # accelerate shards only on what it takes for GPUs.
        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
    return args


def holds_shards(model):
    weights = list(model.state_dict(keep_vars=True).values())
    held = sum(getattr(each, "ds_tensor", getattr(each, "_local_tensor", each)).numel() for each in weights)
    return held < 0.6 * sum(getattr(each, "ds_numel", each.numel()) for each in weights)


def sharded_parts(trainer):
    """The most that this process holds only a share of, as its tensors show."""
    if holds_shards(trainer.model):
        return "weights"
    optimizer = getattr(trainer.deepspeed, "optimizer", trainer.optimizer)
    held = sum(each.numel() for group in optimizer.param_groups for each in group["params"])
    if trainer.deepspeed is None or held > 0.6 * sum(
        each.numel() for each in trainer.model.parameters() if each.requires_grad
    ):
        return "nothing"
    return "gradients" if optimizer.partition_gradients else "optimizer"


SHARDED_PARTS = dict(zip(BACKENDS, ["nothing", "optimizer", "gradients", "weights", "weights"], strict=True))


def on_ranks(backend, jobs, count=2, timeout=600, config=None):
    """Run each of `jobs`, functions of the backend that pickle can name, in one launch; return [job][rank] results."""
    Path("jobs.pickle").write_bytes(pickle.dumps(jobs))
    launching.run(*launching.ranks(count, config), "-m", __name__, backend, timeout=timeout)
    ranks = [pickle.loads(Path(f"rank{rank}.pickle").read_bytes()) for rank in range(count)]
    return list(zip(*ranks, strict=True))


def start(backend):
    if backend.startswith("zero"):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes a minute to compile.
        deepspeed.init_distributed("gloo")
    else:
        torch.distributed.init_process_group("gloo")


if __name__ == "__main__":
    faulthandler.enable()
    start(sys.argv[1])
    results = []
    for job in pickle.loads(Path("jobs.pickle").read_bytes()):
        print(f"Starting {job}", file=sys.stderr, flush=True)
        gc.freeze()  # As in conftest.py.
        results.append(job(sys.argv[1]))
    Path(f"rank{torch.distributed.get_rank()}.pickle").write_bytes(pickle.dumps(results))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
