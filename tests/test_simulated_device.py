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
    ("method", "has_adapter"),
    [*((name, False) for name in ("sft", "reward", "dpo", "grpo", "ppo", "ilql")), ("dpo", True)],
)
def test_a_trainer_has_the_losses_that_it_has_on_the_cpu(method, has_adapter):
    def run(**settings):
        options = {"peft_config": tiny.lora()} if has_adapter else {}
        trainer = online.METHODS[method](online.base(), options, max_steps=2, **settings)
        trainer.train()
        trainer.evaluate()
        assert trainer.compute_path.fast
        return {each.device for each in trainer.model.parameters()}, tiny.logged(trainer) + tiny.logged(
            trainer, "eval_loss"
        )

    _, expected = run()
    with simulated_device() as device:
        assert run(use_cpu=False) == ({device}, pytest.approx(expected, rel=1e-4, abs=1e-5))
