"""The host's copy of a batch, and how rarely the host therefore waits for the device."""

import pytest
import torch

from hf_rlhf_trainers.host import fetch, on_host, select, spread, to_device
from hf_rlhf_trainers.packing.packed_batch import PackedBatch

from . import online, tiny
from .simulated_device import recording_waits, simulated_device


@pytest.fixture
def device():
    with simulated_device() as device:
        yield device


@pytest.mark.parametrize("changed", ["on the device", "through a view", "on the host"])
def test_the_hosts_copy_is_never_stale(changed, device):
    moved = to_device(original := torch.arange(3), device)
    with recording_waits() as waits:
        assert on_host(moved) is original
    assert waits == []
    {"on the device": moved, "through a view": moved[1:], "on the host": original}[changed].add_(1)
    assert on_host(moved).tolist() == moved.tolist()


def test_a_batch_that_is_on_the_device_already_is_fetched_in_one_wait(device):
    batch = [torch.arange(6, device=device).view(2, 3), torch.ones(2, dtype=torch.bool, device=device), "text"]
    with recording_waits() as waits:
        fetch(batch)
        found = [on_host(each).tolist() for each in batch[:2]]
    assert (found, len(waits)) == ([[[0, 1, 2], [3, 4, 5]], [True, True]], 1)


def test_selecting_and_spreading_are_indexing_by_a_mask():
    values, mask = torch.randn(3, 4, 2), torch.rand(3, 4) > 0.5
    assert torch.equal(select(values, mask), values[mask])
    assert torch.equal(spread(values[mask].T, mask, -1), values.permute(2, 0, 1).where(mask, -1))


@pytest.mark.parametrize(
    ("method", "kind", "options", "settings"),
    [
        *((method, "llama", {}, {}) for method in online.METHODS),
        ("dpo", "mistral", {"peft_config": tiny.lora()}, {"loss_type": ["sigmoid", "sft"]}),
        ("dpo", "llama", {}, {"precompute_ref_log_probs": True}),
        ("dpo", "qwen3_5_text", {}, {"gradient_checkpointing": True}),
        ("grpo", "llama", {}, {"beta": 0.1, "max_tokens_per_forward": 1000}),
        ("ppo", "llama", {"value_model": "base"}, {}),
        ("sft", "llama", {}, {"neftune_noise_alpha": 5.0, "label_smoothing_factor": 0.1}),
        ("sft", "bloom", {}, {}),
    ],
)
def test_a_batch_does_not_make_the_host_wait(method, kind, options, settings, device):
    trainer = online.METHODS[method](online.base(kind), options, max_steps=3, use_cpu=False, **settings)
    counted, step = [], trainer.training_step

    def counted_step(*given):
        with recording_waits() as waits:
            loss = step(*given)
        counted.append(waits)
        return loss

    trainer.training_step = counted_step
    trainer.train()
    assert trainer.compute_path.fast
    assert [wait for waits in counted[1:] for wait in waits if wait.startswith("hf_rlhf_trainers")] == []
    assert len(counted[-1]) <= 2, counted[-1]  # A model's own code may wait.


@pytest.mark.parametrize("method", ["sft", "reward", "dpo"])
def test_the_loop_keeps_the_loaders_copy_and_a_scripts_batch_costs_one_wait(method, device):
    trainer = online.METHODS[method](online.base(), use_cpu=False)
    trainer.compute_loss(trainer.model.train(), next(batches := iter(trainer.get_train_dataloader())))
    with recording_waits() as waits:
        trainer.get_batch_samples(batches, 1, device)
    assert waits == []
    batch = next(batches)
    assert batch["input_ids"].device == device
    with recording_waits() as waits:
        trainer.compute_loss(trainer.model, batch).backward()
    assert len(waits) == 1, waits


def test_a_policy_and_its_reference_share_one_layout(monkeypatch):
    trainer, layouts, build = online.dpo(), [], PackedBatch.__init__
    trainer.compute_loss(trainer.model, batch := next(iter(trainer.get_train_dataloader())))
    monkeypatch.setattr(PackedBatch, "__init__", lambda *given: layouts.append(build(*given)))
    trainer.compute_loss(trainer.model, batch)
    assert len(layouts) == 1
