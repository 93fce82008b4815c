"""Resuming streams, falling back from incomplete checkpoints, and saves that fail."""

import errno
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from datasets import Dataset

from hf_rlhf_trainers.checkpoints.atomic import discard, publish

from .. import commands, online, tiny

EVERY_STEP = {"save_strategy": "steps", "save_steps": 1}


def shuffled(rows):
    return Dataset.from_list(rows).to_iterable_dataset().shuffle(seed=0, buffer_size=4)


@pytest.mark.parametrize(
    ("method", "stream", "settings"),
    [
        ("sft", shuffled, {}),
        ("sft", shuffled, {"gradient_accumulation_steps": 2, "neftune_noise_alpha": 5.0}),
        ("sft", tiny.SizedStream, {"max_length": 17, "max_length_strategy": "drop"}),  # Shorter than its length says.
        ("reward", shuffled, {}),
        ("dpo", tiny.SizedStream, {}),
        ("ilql", shuffled, {}),
        ("ppo", shuffled, {"num_ppo_epochs": 1}),
    ],
)
def test_a_stream_resumes_at_any_step_of_any_pass(method, stream, settings):
    def trainer(**more):
        options = {"train_dataset": stream(commands.ROWS[method][:9])}
        return online.METHODS[method]("base", options, max_steps=7, per_device_train_batch_size=3, **settings, **more)

    online.base()
    (whole := trainer(**EVERY_STEP)).train()
    for step in range(1, whole.state.global_step + 1):
        (resumed := trainer()).train(f"out/checkpoint-{step}")
        torch.testing.assert_close(
            tiny.weights(resumed.model), tiny.weights(whole.model), rtol=0, atol=0, msg=str(step)
        )


@pytest.mark.parametrize(
    ("method", "options", "settings", "lost"),
    [
        ("grpo", {}, {}, "rollout.safetensors"),
        ("ppo", {}, {}, "rollout.json"),
        ("dpo", {}, {}, "frozen_copy.safetensors"),
        ("grpo", {"peft_config": {"r": 2}}, {"beta": 0.1}, "frozen_copy.safetensors"),
        ("dpo", {}, {"precompute_ref_log_probs": True}, "reference_log_probs.safetensors"),
        ("ppo", {"value_model": "base"}, {}, "critic/value_head.safetensors"),
        ("ppo", {"value_model": "base"}, {}, "critic/hf_rlhf_trainers.json"),
    ],
)
@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_text("{")], ids=["missing", "truncated"])
def test_resuming_falls_back_from_a_checkpoint_without_its_methods_files(
    method, options, settings, lost, damage, notices
):
    def trainer():
        return online.METHODS[method](online.base(), options, max_steps=2, **settings, **EVERY_STEP)

    (whole := trainer()).train()
    damage(Path("out/checkpoint-2", lost))
    (resumed := trainer()).train(resume_from_checkpoint=True)
    assert [("checkpoint-1" in notice, lost in notice) for notice in notices()] == [(True, True)]
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), rtol=0, atol=0)


def test_the_command_falls_back_too(notices):
    assert commands.train("grpo", "--save_steps", "1") == 0
    Path("out/checkpoint-2/rollout.json").unlink()
    assert commands.train("grpo", "--save_steps", "1", "--resume_from_checkpoint") == 0
    assert sum("Resuming from out/checkpoint-1" in notice for notice in notices()) == 1


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("adapter", "name"),
    [(None, "config.json"), (None, "model.safetensors"), (None, "optimizer.pt"), ({"r": 1}, "tokenizer.json")],
)
def test_a_failed_write_names_its_file(adapter, name, capsys):
    def trainer(folder):
        return online.sft(online.base(), {"peft_config": adapter}, output_dir=folder, max_steps=1, **EVERY_STEP)

    trainer("sizes").train()
    failing, size = trainer("out"), Path("sizes/checkpoint-1", name).stat().st_size
    with (
        pytest.raises(OSError, match=rf"checkpoint-1/(_saving\.\w+/)?{name} could not be written"),
        files_of_at_most(size - 9),
    ):
        failing.train()
    assert list(Path("out").iterdir()) == []


def test_a_failed_write_of_predictions_names_its_file():
    predictions = (trainer := online.reward(online.base())).predict(tiny.pairs())
    with pytest.raises(OSError, match=r"predictions\.jsonl could not be written") as caught, files_of_at_most(9):
        trainer.save_predictions(predictions)
    assert caught.value.errno == errno.EFBIG


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("name", ["trainer_state.json", "train_results.json", "README.md"])
def test_a_commands_failed_write_gets_one_line_with_its_file(name, capsys, monkeypatch):
    monkeypatch.setattr("hf_rlhf_trainers.cli.train.can_plot", lambda quiet: False)
    Path("out").mkdir()
    Path("out", name.replace("README", ".README")).symlink_to("/dev/full")  # The card is written as a draft.
    assert commands.train("sft") == 1
    assert f"out/{name} could not be written" in capsys.readouterr().err.splitlines()[-1]


def written_checkpoint():
    (written := Path("_unfinished/checkpoint-1")).mkdir(parents=True)
    (written / "model.safetensors").write_text("weights")
    return written


@pytest.mark.parametrize("error", [errno.ENOENT, errno.ESTALE])
def test_a_machine_that_still_sees_a_published_folder_under_its_old_name_leaves_it_alone(error, monkeypatch):
    def rename(source, target):  # The server knows better than the cache.
        raise OSError(error, "gone")

    publish(written := written_checkpoint(), Path("checkpoint-1"))
    shutil.copytree("checkpoint-1", written)  # What the other machine's cache shows. On a real one, the same files.
    monkeypatch.setattr(Path, "rename", rename)
    publish(written, Path("checkpoint-1"), rank=8)
    discard(written.parent, rank=8)
    assert [(folder / "model.safetensors").read_text() for folder in (written, Path("checkpoint-1"))] == ["weights"] * 2


def test_a_machine_with_a_file_system_of_its_own_publishes_its_part():
    publish(written_checkpoint(), Path("checkpoint-1"), rank=8)
    assert [str(each) for each in sorted(Path().rglob("*"))] == ["checkpoint-1", "checkpoint-1/model.safetensors"]
