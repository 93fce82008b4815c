"""The door on two real ranks."""

from functools import partial

import pytest
import trl
from datasets import Dataset

from hf_rlhf_trainers import trl as door

from .. import online, tiny
from ..distributed import backends
from . import parity, scripts

pytestmark = pytest.mark.launch


def same_as_trl(_backend):
    experts = partial(tiny.language_model, "mixtral", router_aux_loss_coef=0.5)
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    parity.assert_same_run("SFT", tiny.completions(16), experts, **settings)
    parity.assert_same_run("Reward", tiny.pairs(16), tiny.reward_model, **settings)
    for method in ("DPO", "KTO"):
        parity.assert_same_run(method, tiny.pairs(16), experts, lambda: {"ref_model": experts()}, **settings)

    def stopping():  # So that the ranks' tokens differ in number.
        return online.stopping(tiny.language_model())

    settings |= {"max_completion_length": 16, "average_tokens_across_devices": False}
    prompts = [{"prompt": row["prompt"]} for row in tiny.pairs(16)]
    parity.assert_same_run("Distillation", prompts, stopping, partial(scripts.needs, "Distillation"), **settings)


def dpo_runs(backend, ranks=2):
    """For a full model and an adapter: the losses of a run that loads its best model, and of its resumed end."""
    rows, losses = Dataset.from_list(tiny.pairs()), []
    settings = {"per_device_train_batch_size": 4 // ranks, "per_device_eval_batch_size": 4 // ranks, "bf16": False}
    settings |= {
        "max_steps": 3,
        "save_strategy": "steps",
        "eval_strategy": "steps",
        "save_steps": 1,
        "adam_epsilon": 1e-3,
    }
    settings |= {
        "load_best_model_at_end": True,
        "metric_for_best_model": "rewards/margins",
        "gradient_checkpointing": False,
    }
    for adapter, folder in ((None, f"full{ranks}"), (tiny.lora(), f"lora{ranks}")):
        for checkpoint in (None, f"{folder}/checkpoint-2"):
            args = backends.arguments(backend, trl.DPOConfig, output_dir=folder, **settings)
            trainer = door.DPOTrainer("base", None, args, None, rows, rows, peft_config=adapter)
            model = trainer.model
            trainer.train(checkpoint)
            assert trainer.model is model and not any("reference" in name for name, _ in model.named_parameters())
            losses += [*tiny.logged(trainer), trainer.evaluate()["eval_loss"]]
    return losses


@pytest.mark.exhaustive
def test_two_ranks_get_trls_numbers():
    assert backends.on_ranks("ddp", [same_as_trl]) == [(None, None)]


@pytest.mark.parametrize(
    "backend", ["fsdp2", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("ddp", "zero2", "zero3"))]
)
def test_a_backend_trains_saves_and_resumes_behind_the_scripts_own_model(backend):
    tiny.saved(scripts.model_for("DPO"))
    (ranks,) = backends.on_ranks(backend, [dpo_runs])
    assert list(ranks) == [pytest.approx(dpo_runs(None, 1), rel=1e-3)] * 2
