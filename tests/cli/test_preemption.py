"""One command line that is stopped and started again, and `--overwrite_output_dir`."""

import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import transformers

from hf_rlhf_trainers import SFTTrainer
from hf_rlhf_trainers.cli import main

from .. import commands, online
from ..commands import ROWS, saved_weights, snapshot, train

AUTO = ["--resume_from_checkpoint", "auto"]


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    monkeypatch.setattr("hf_rlhf_trainers.cli.train.can_plot", lambda quiet: False)


def with_sigterm_in(owner, method, monkeypatch, *flags, command="sft"):
    def signalled(*args, **kwargs):
        assert callable(signal.getsignal(signal.SIGTERM)), "It would end the tests."
        signal.raise_signal(signal.SIGTERM)
        return stock(*args, **kwargs)

    stock = getattr(owner, method)
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, signalled)
        return train(command, *flags)


def test_one_line_starts_resumes_and_finds_the_run_finished(monkeypatch, capsys):
    flags = [*AUTO, "--eval_data", "sft.jsonl", "--enable_jit_checkpoint"]
    assert train("sft", *flags, output_dir="whole") == 0
    capsys.readouterr()
    for method, saved in [
        ("prepare_model", 0),
        ("training_step", 1),
        ("training_step", 2),
        ("save_state", 2),
        ("evaluate", 2),
    ]:
        assert with_sigterm_in(SFTTrainer, method, monkeypatch, *flags) == 143
        printed = capsys.readouterr()
        advice = f"To go on from out/checkpoint-{saved}, run the same command" if saved else "No checkpoint"
        assert f"terminated. {advice}" in printed.err
        assert "The model is in" not in printed.out
        assert not Path("out/README.md").exists()
    assert train("sft", *flags) == 0
    printed = capsys.readouterr()
    assert "Resuming from the checkpoint of step 2 of 2." in printed.out
    assert "The model is in out" in printed.out
    torch.testing.assert_close(saved_weights("out"), saved_weights("whole"), rtol=0, atol=0)
    assert {each.name for each in Path("out").iterdir()} == {
        "checkpoint-1",
        *(each.name for each in Path("whole").iterdir()),
    }

    shutil.rmtree("out/checkpoint-2")  # People free the room.
    Path("out/README.md").write_text("My own card.")
    before = snapshot("out"), Path("out").stat().st_mtime_ns
    assert train("sft", *flags) == train("sft", "--resume_from_checkpoint") == 0
    assert capsys.readouterr().out.count("has already finished") == 2
    assert (snapshot("out"), Path("out").stat().st_mtime_ns) == before


@pytest.mark.parametrize("is_finished", [False, True])
def test_a_start_with_other_settings_is_refused_and_changes_no_file(is_finished, monkeypatch, capsys):
    stopped = train("sft", *AUTO) if is_finished else with_sigterm_in(SFTTrainer, "training_step", monkeypatch, *AUTO)
    assert stopped == (0 if is_finished else 143)
    before, other = snapshot("out"), transformers.AutoModelForCausalLM.from_pretrained("base")
    shutil.copytree("base", "moved")
    shutil.copytree("base", "other")
    other.get_input_embeddings().weight.data += 1
    other.save_pretrained("other")
    for flags, inputs, message in [
        (["--learning_rate", 0.5], {}, "learning_rate was 0.01 and is now 0.5"),
        ([], {"rows": ROWS["sft"][::-1]}, "the training data has changed"),
        ([], {"model": "other"}, "--model has changed"),
        (["--revision", "v2"], {}, "--revision was None and is now v2"),
        *[(["--dtype", "bfloat16"], {}, "--dtype was None")] * is_finished,
        (["--overwrite_output_dir"], {}, "Pass one of the two"),
        *[(["--train_on", "all"], {}, "train_on was answers")] * is_finished,
    ]:
        assert train("sft", *AUTO, *flags, **inputs) == 2
        assert message in capsys.readouterr().err.splitlines()[-1]
    assert snapshot("out") == before

    data = commands.jsonl(ROWS["sft"], "moved.jsonl")
    assert (
        main(["sft", "out/run_config.yaml", *AUTO, "--model", "moved", "--train_data", data, "--max_steps", "3"]) == 0
    )
    assert Path("out/checkpoint-3").is_dir()
    assert "max_steps: 3" in Path("out/README.md").read_text()


def test_a_run_that_went_back_to_an_earlier_checkpoint_is_told_to_go_on_from_its_own(monkeypatch, capsys):
    flags = ["--save_steps", 1, "--max_steps", 3]
    assert train("sft", *flags) == 0
    flags += ["--resume_from_checkpoint", "out/checkpoint-1"]
    assert with_sigterm_in(SFTTrainer, "training_step", monkeypatch, *flags) == 143
    assert "To go on from out/checkpoint-2, pass it as" in capsys.readouterr().err


def test_auto_starts_over_no_model_that_it_cannot_resume(capsys):
    online.base()
    before = snapshot("base")
    assert train("sft", *AUTO, output_dir="base") == 2
    assert "has no checkpoint to go on from" in capsys.readouterr().err
    assert train("sft", "--overwrite_output_dir", output_dir="base") == 2
    assert "base/model.safetensors was not saved by hf-rlhf" in capsys.readouterr().err
    assert snapshot("base") == before

    shutil.copytree("base", "out/checkpoint-5")  # As `Trainer` would have saved it.
    assert train("sft", "--overwrite_output_dir") == 2
    assert "out/checkpoint-5 was not saved by hf-rlhf" in capsys.readouterr().err


def test_overwriting_spares_an_adapters_base_but_takes_no_word_for_a_path(capsys):
    assert train("sft", output_dir="all") == train("sft", "--lora_rank", 2, model="all", output_dir="adapter") == 0
    assert train("sft", "--overwrite_output_dir", model="adapter", output_dir="all") == 2
    assert "reads as --model" in capsys.readouterr().err
    assert train("sft", "--overwrite_output_dir", "--train_on", "all", output_dir="all") == 0


def test_overwriting_removes_the_earlier_run_and_nothing_else(capsys):
    Path("out/base").mkdir(parents=True)
    mine = ["out/README.md", "out/notes.json", "out/base/config.json", "out/checkpoint-notes.txt", "out/my.safetensors"]
    assert train("grpo", "--save_steps", 1, "--eval_data", "grpo.jsonl", "--do_predict", "--lora_rank", 2) == 0
    for name in mine:
        Path(name).write_text("mine")
    before = snapshot("out")
    for flags, message in [
        (["--model", "out"], "reads as --model"),
        (["--model", "out/checkpoint-1"], "reads as --model"),
        (["--train_data", "out/generated_predictions.jsonl"], "reads as --train_data"),
        (["--train_data", "out/generated_*.jsonl"], "reads as --train_data"),
        (["--do_train", "false", "--eval_data", "sft.jsonl"], "this evaluation would replace"),
        (["--max_length", 1], "max_length"),
    ]:
        assert train("sft", "--overwrite_output_dir", *flags) == 2
        assert message in capsys.readouterr().err.splitlines()[-1]
    assert snapshot("out") == before

    flags = ["--overwrite_output_dir", "--max_steps", 1]
    assert train("sft", *flags) == train("sft", *flags, output_dir="fresh") == 0
    after = snapshot("out")
    assert [after[name] for name in mine] == [before[name] for name in mine]
    fresh = {name.replace("fresh", "out", 1) for name in snapshot("fresh")}
    assert after.keys() == {*fresh, *mine, "out/MODEL_CARD.md"}


@pytest.mark.exhaustive
def test_a_run_that_ended_in_a_lost_step_does_not_end_well_at_its_next_start(monkeypatch, capsys):
    def compute_loss(trainer, *args, **kwargs):
        return stock(trainer, *args, **kwargs) * (torch.nan if trainer.state.global_step else 1)

    stock = SFTTrainer.compute_loss
    monkeypatch.setattr(SFTTrainer, "compute_loss", compute_loss)
    assert train("sft", *AUTO) == train("sft", *AUTO) == 1
    assert capsys.readouterr().err.count("may have diverged") == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl_c", "sigterm"])
def test_a_signal_that_a_library_swallows_while_the_data_is_read_still_stops_the_run(number, monkeypatch):
    original = SFTTrainer.finish_setup

    def swallowing(self):
        with suppress(BaseException):  # As `datasets` does when it takes a fingerprint.
            signal.raise_signal(number)
        original(self)

    monkeypatch.setattr(SFTTrainer, "finish_setup", swallowing)
    assert train("sft", *AUTO) == 128 + number
    assert not Path("out").exists()
