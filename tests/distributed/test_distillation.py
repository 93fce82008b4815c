"""Distillation on two ranks equals that in one process, and resumes."""

import importlib.util
from functools import partial
from pathlib import Path

import pytest
from safetensors.torch import load_file

from hf_rlhf_trainers import DistillationArguments, DistillationTrainer

from .. import distilling, online, tiny
from . import backends

pytestmark = [
    pytest.mark.launch,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed"),
]

# One row has two chunks of labels, so its rank calls both heads more often than the other needs to.
ROWS = [{**row, "teacher_id": "ab"[number == 2]} for number, row in enumerate(tiny.completions(7))]
ROWS[0]["completion"] = " the cat" * 70
RUNS = {
    "given": ("a", None, {"lmbda": 0.0, "beta": 0.5}),
    "mixed": ({"a": "a", "b": "b"}, tiny.lora(target_modules=["q_proj", "lm_head"]), {"lmbda": 0.5}),
    "budget": ("b", None, {"lmbda": 0.0, "beta": 0.0, "max_tokens_per_forward": 30, "gradient_checkpointing": True}),
}


def logs(name, backend, checkpoint=None):
    teacher, adapter, settings = RUNS[name]
    ranks, folder = 2 if backend else 1, f"{name}-{backend}"
    sizes = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), 4 // ranks)
    settings = settings | sizes | {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "max_completion_length": 4}
    settings |= {"train_sampling_strategy": "sequential", "save_strategy": "no" if checkpoint else "steps"}
    args = backends.arguments(backend, DistillationArguments, output_dir=folder, save_steps=1, **settings)
    trainer = DistillationTrainer("base", args, train_dataset=ROWS, teacher_model=teacher, peft_config=adapter)
    trainer.train(checkpoint and f"{folder}/{checkpoint}")
    assert backend is None or backends.sharded_parts(trainer) == backends.SHARDED_PARTS[backend]
    trainer.save_model()
    return [*tiny.logged(trainer), *tiny.logged(trainer, "grad_norm"), trainer.evaluate(ROWS[:5])["eval_loss"]]


@pytest.mark.parametrize(
    ("backend", "names"),
    [
        pytest.param("zero3", ["given"], id="some"),
        *(
            pytest.param(each, RUNS, id=each, marks=pytest.mark.exhaustive)
            for each in ("ddp", "zero2", "zero3", "fsdp2")
        ),
    ],
)
def test_two_ranks_equal_one_process(backend, names):
    online.base(max_position_embeddings=256)
    tiny.saved(distilling.teacher(), "a")
    tiny.saved(distilling.teacher("gemma3_text"), "b")
    jobs = [partial(logs, name, checkpoint=checkpoint) for name in names for checkpoint in (None, "checkpoint-1")]
    found = iter(backends.on_ranks(backend, jobs))
    for name, whole, resumed in zip(names, found, found, strict=True):
        assert [*whole, *resumed] == [pytest.approx(logs(name, None), rel=1e-4)] * 4
        ours, expected = (next(Path(f"{name}-{each}").glob("*model.safetensors")) for each in (backend, None))
        assert tiny.relative_error(load_file(ours), load_file(expected)) < 1e-5
