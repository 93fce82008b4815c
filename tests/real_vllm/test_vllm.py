"""Training with a real vLLM, which `make test-vllm` runs. Each engine starts in a process of its own."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean

import psutil
import pytest
import torch

from hf_rlhf_trainers import GRPOArguments, GRPOTrainer, PPOArguments, PPOTrainer
from hf_rlhf_trainers.errors import EngineError

from .. import agents, launching, online, tiny
from ..distributed import backends

ON_CPU = not torch.cuda.is_available()
WIDTHS = {
    "hidden_size": 128,
    "head_dim": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}  # vLLM's kernels take no less.
WIDTHS |= {"intermediate_size": 128, "initializer_range": 0.1, "max_position_embeddings": 512}
ENGINE = {"enforce_eager": True, "kv_cache_memory_bytes": 100 << 20, "max_num_seqs": 32}
STEPS = 16


@pytest.fixture(autouse=True)
def _on_this_machine_alone(monkeypatch):
    settings = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    if ON_CPU:
        settings |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def base(**config):
    return tiny.saved(
        tiny.language_model("qwen3", **WIDTHS | config),
        text_tokenizer=tiny.tokenizer(chat_template=agents.template("t", "")),
    )


def low_tokens(completion_ids):
    return [fmean(token < 100 for token in ids) for ids in completion_ids]


def train(backend=None, lora=False, ppo=False, options=None, **settings):
    """The rewards and the gaps of a run."""
    ranks = 1 if backend is None else 2
    defaults = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 32 // ranks,
        "max_completion_length": 8,
        "use_cpu": ON_CPU,
    }
    defaults |= {"learning_rate": 2e-2 if lora else 3e-3, "lr_scheduler_type": "constant", "use_vllm": True}
    defaults |= {
        "vllm_engine_kwargs": ENGINE,
        "vllm_gpu_memory_utilization": 0.1,
        **({"num_ppo_epochs": 1, "kl_coef": 0.0} if ppo else {}),
    }
    args = backends.arguments(backend, PPOArguments if ppo else GRPOArguments, **defaults | settings)
    options = {"train_dataset": online.PROMPTS, "reward_funcs": low_tokens, **(options or {})}
    adapter = {"r": 8, "target_modules": "all-linear"} if lora else None
    (trainer := (PPOTrainer if ppo else GRPOTrainer)("base", args, peft_config=adapter, **options)).train()
    assert backend is None or backends.sharded_parts(trainer) == backends.SHARDED_PARTS[backend]
    return tiny.logged(trainer, "reward"), tiny.logged(trainer, "sampling/logprob_gap")


def check(name, run, limit=1e-3):
    rewards, gaps = run
    print(
        f"RESULT {name}: reward {rewards[0]:.2f} to {rewards[-1]:.2f}, largest gap {max(gaps):.1e} in {len(gaps)} syncs"
    )
    assert (len(gaps), max(gaps) < limit, rewards[-1] > rewards[0] + 0.15) == (STEPS, True, True)


def in_a_process(**settings):
    code = f"from {__name__} import train; import pathlib; pathlib.Path('run').write_text(repr(train(**{settings})))"
    launching.run("-c", code)
    return eval(Path("run").read_text())


@pytest.mark.parametrize(
    ("tied", "settings"),
    [
        (True, {"temperature": 0.8}),
        (False, {"ppo": True, "top_p": 0.95, "temperature": 0.8}),
        (True, {"lora": True, "temperature": 0.8}),
        (True, {"bf16": True}),
    ],
    ids=str,
)
def test_colocated(tied, settings):
    base(tie_word_embeddings=tied)
    check(f"colocate, tied={tied}, {settings}", in_a_process(**settings), 0.05 if "bf16" in settings else 1e-3)


@pytest.mark.skipif(not ON_CPU, reason="the ranks are CPU processes")
@pytest.mark.parametrize(("backend", "lora"), [("ddp", False), ("zero3", True), ("zero3", False), ("fsdp2", False)])
def test_colocated_on_two_ranks(backend, lora):
    base(tie_word_embeddings=backend != "fsdp2")
    ((first, second),) = backends.on_ranks(backend, [partial(train, lora=lora, temperature=0.8)])
    assert first == second
    check(f"colocate, {backend}, lora={lora}", first)


@contextmanager
def serving(port, *flags):
    """What `vllm serve` runs. The CPU's build has no such command."""
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.launchers.api_server.entry",
        "--model",
        "base",
        "--dtype",
        "float32",
    ]
    command += ["--host", "127.0.0.1", "--port", str(port), "--enforce-eager", "--gpu-memory-utilization", "0.1"]
    command += ["--kv-cache-memory-bytes", str(100 << 20), "--max-num-seqs", "32", *flags]
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with (
        Path("server.log").open("a") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            yield {"vllm_mode": "server", "vllm_server_base_url": f"http://127.0.0.1:{port}"}
        finally:
            for each in [*psutil.Process(server.pid).children(recursive=True), server]:
                each.kill()


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_a_server_under_lora(port):
    base(tie_word_embeddings=True)
    with serving(port, "--enable-lora", "--logprobs-mode", "processed_logprobs") as server:
        check("server, lora", train(lora=True, temperature=0.8, **server))
        base(tie_word_embeddings=True, initializer_range=0.12)
        with pytest.raises(EngineError, match="differ from the trainer's"):
            train(lora=True, **server)


def test_a_server_with_all_weights(port):
    base(tie_word_embeddings=True)
    with serving(port) as server:
        check("server, tied", train(temperature=0.8, top_k=200, **server))
        options = {"tools": [agents.add], "train_dataset": [{"prompt": agents.QUESTION}] * 4}
        settings = {
            "max_steps": 2,
            "max_completion_length": 200,
            "per_device_train_batch_size": 8,
            "stop_strings": ["a", "e"],
        }
        _, gaps = train(options=options, num_logged_completions=8, **settings, **server)
        assert max(gaps) < 1e-3 and '"role": "tool"' in Path("out/completions.jsonl").read_text()
        for backend in ("zero3",) * ON_CPU:
            check(f"server, {backend}", backends.on_ranks(backend, [partial(train, **server)])[0][0])
