"""The simulated accelerator is strict where CUDA is, and every trainer runs on it."""

import pytest
import torch

from . import online, tiny
from .simulated_device import recording_waits, simulated_device


@pytest.fixture
def device():
    with simulated_device() as device:
        yield device


@pytest.mark.parametrize(
    "mix",
    [
        lambda here, there: here + there,
        lambda here, there: torch.cat([there, here]),
        lambda here, there: here[there],
        lambda here, there: there.index_select(0, here),
        lambda here, there: here.add_(there[0]),
    ],
)
def test_host_and_device_tensors_do_not_mix(mix, device):
    with pytest.raises(RuntimeError, match="same device"):
        mix(torch.arange(3), torch.arange(3, device=device))


@pytest.mark.parametrize(
    ("count", "compute"),
    [
        (0, lambda x: (x * torch.tensor(2.0)).sum().backward()),
        (0, lambda x: torch.ones(3).to(x.device, non_blocking=True)),
        (0, lambda x: x[x.long()]),
        (0, lambda x: x.clone().__setitem__(x > 0, 1.0)),
        (0, lambda x: x.repeat_interleave(x.long(), output_size=3)),
        (1, lambda x: x.repeat_interleave(x.long())),
        (1, lambda x: bool(x[0])),
        (1, lambda x: x.tolist()),
        (1, lambda x: torch.ones(3).copy_(x)),
        (1, lambda x: torch.ones(3).to(x.device)),
        (1, lambda x: torch.tensor([1], device=x.device)),
        (1, lambda x: x[torch.tensor([0, 1])]),
        (1, lambda x: x[[0, 1]]),
        (1, lambda x: x.nonzero()),
        (1, lambda x: x.unique()),
        (1, lambda x: x.long().bincount()),
        (1, lambda x: torch.equal(x, x)),
        (1, lambda x: torch.zeros_like(x).masked_scatter(x > 0, x).sum().backward()),
        (2, lambda x: x[x > 0].sum().backward()),
    ],
)
def test_waits_are_counted(count, compute, device):
    values = torch.arange(3.0, device=device, requires_grad=True)
    with recording_waits() as waits:
        compute(values)
    assert len(waits) == count, waits


@pytest.mark.parametrize(
    ("method", "variant"),
    [*((name, "llama") for name in online.METHODS), ("dpo", "lora"), ("sft", "mixtral"), ("sft", "bf16")],
)
def test_a_trainer_has_the_losses_that_it_has_on_the_cpu(method, variant):
    def run(use_cpu):
        model = online.base(variant if variant in tiny.CONFIGS else "llama")
        options = {"peft_config": tiny.lora()} if variant == "lora" else {}
        trainer = online.METHODS[method](model, options, max_steps=2, use_cpu=use_cpu, bf16=variant == "bf16")
        trainer.train()
        trainer.evaluate()
        assert {each.device.type == "cpu" for each in trainer.model.parameters()} == {use_cpu}
        return trainer.compute_path, tiny.logged(trainer) + tiny.logged(trainer, "eval_loss")

    path, losses = run(use_cpu=True)
    with simulated_device():
        assert run(use_cpu=False) == (path, pytest.approx(losses, rel=5e-3 if variant == "bf16" else 1e-4, abs=1e-5))
