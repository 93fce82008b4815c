"""Episodes with tools, and a server that samples, on several ranks."""

from contextlib import nullcontext

import pytest
import torch
from accelerate.utils import broadcast_object_list

from hf_rlhf_trainers import GRPOArguments, GRPOTrainer

from .. import agents, tiny
from ..rollouts.server import Server
from . import backends


def rewards(completion_ids, level):
    """The second row's group has equal rewards, so that a rank may have nothing to compute."""
    return [len(ids) / 10 * (each != 1) for ids, each in zip(completion_ids, level, strict=True)]


def train(backend, base, ranks, adapter=None, tools=None, **settings):
    settings |= {"per_device_train_batch_size": 4 // ranks, "num_generations": 2, "max_steps": 3, "adam_epsilon": 1e-3}
    settings = {"learning_rate": 1e-2, "train_sampling_strategy": "sequential", "max_completion_length": 4, **settings}
    args = backends.arguments(backend, GRPOArguments, **settings)
    rows = [{"prompt": [{"role": "user", "content": "a " * level}], "level": level} for level in range(3)]
    trainer = GRPOTrainer(base, args, train_dataset=rows, reward_funcs=rewards, tools=tools, peft_config=adapter)
    trainer.train()
    return trainer


def logs_with_tools(backend, ranks=2):
    settings = {"max_completion_length": 150, "max_tool_calling_iterations": 2}
    trainer = train(backend, "babbler", ranks, tools=[agents.add], **settings)
    return [each for key in ("reward", "grad_norm", "tools/call_frequency") for each in tiny.logged(trainer, key)]


def logs_with_a_synced_reference(backend, ranks=2):
    trainer = train(backend, "babbler", ranks, beta=0.1, sync_ref_model=True, ref_model_sync_steps=2)
    return tiny.logged(trainer, "kl") + tiny.logged(trainer, "grad_norm")


def the_server_gets_the_gathered_weights(backend):
    with Server("babbler") if torch.distributed.get_rank() == 0 else nullcontext() as server:
        (url,) = broadcast_object_list([server and server.url])
        for adapter in (tiny.lora(), None):
            trainer = train(backend, "babbler", 2, adapter, use_vllm=True, vllm_mode="server", vllm_server_base_url=url)
            assert tiny.logged(trainer, "sampling/logprob_gap") == pytest.approx([0] * 3, abs=1e-4)
            assert backends.sharded_parts(trainer) == backends.SHARDED_PARTS[backend]
