"""Scripts that are stopped and started again: `auto`, SIGTERM, finished runs, changed settings and the lock."""

import errno
import fcntl
import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import EarlyStoppingCallback, TrainerCallback

from hf_rlhf_trainers import SFTTrainer
from hf_rlhf_trainers.data.digest import content_digests
from hf_rlhf_trainers.data.rows import RowSource

from .. import commands, online, tiny
from ..commands import snapshot

EVERY_STEP = {"save_strategy": "steps", "save_steps": 1}
BEST = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "metric_for_best_model": "loss"}
BEST |= {"greater_is_better": True, "learning_rate": 1e-2}  # So the first step is the best, and no later one improves.
slow = pytest.mark.exhaustive


class At(TrainerCallback):
    """Does something in the middle of a step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        if state.global_step + 1 == self.step:
            self.action()


def sigterm():
    assert callable(signal.getsignal(signal.SIGTERM)), "It would end the tests."
    signal.raise_signal(signal.SIGTERM)


def fail():
    raise RuntimeError("The machine is gone.")


def assert_same_weights(found, expected):
    torch.testing.assert_close(tiny.weights(found.model), tiny.weights(expected.model), rtol=0, atol=0)


def history(trainer, key):
    return [(entry["step"], entry[key]) for entry in trainer.state.log_history if key in entry]


@pytest.fixture(autouse=True)
def _base():
    online.base(attention_dropout=0.1)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("sft", {"max_steps": -1, "num_train_epochs": 1.5, "eval_strategy": "epoch", "eval_on_start": True}),
        pytest.param("sft", {"gradient_accumulation_steps": 3, "enable_jit_checkpoint": True}, marks=slow),
        pytest.param("sft", {**BEST, **EVERY_STEP, "save_total_limit": 1}, marks=slow),
        pytest.param("sft", {**BEST, "save_strategy": "best", "report_to": "tensorboard"}, marks=slow),
        pytest.param("reward", {"normalize_reward": True, "save_strategy": "epoch"}, marks=slow),
        *(pytest.param(method, {}, marks=slow) for method in ("dpo", "ilql", "ppo", "grpo")),
    ],
    ids=str,
)
def test_the_same_script_ends_as_an_uninterrupted_run_after_a_sigterm_in_every_step(method, settings):
    def trainer(**more):
        return online.METHODS[method]("base", **settings, **more)

    (whole := trainer(output_dir="whole")).train()
    for step in range(1, whole.state.global_step + 1):
        (stopped := trainer()).add_callback(At(step, lambda: (sigterm(), sigterm())))
        with pytest.raises(SystemExit) as caught:
            stopped.train(resume_from_checkpoint="auto")
        assert (caught.value.code, stopped.state.global_step) == (143, step)
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    before = snapshot("out")
    output = (finished := trainer()).train(resume_from_checkpoint="auto")
    assert snapshot("out") == before
    assert_same_weights(finished, whole)
    assert history(finished, "eval_loss") == history(whole, "eval_loss")
    assert output.global_step == whole.state.global_step
    assert output.training_loss == pytest.approx(history(whole, "train_loss")[0][1], rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [{}, {**BEST, **EVERY_STEP, "save_total_limit": 1}, pytest.param({"save_strategy": "epoch"}, marks=slow)],
)
def test_auto_finds_a_run_finished_whatever_it_saves(settings):
    (first := online.sft(max_steps=2, **settings)).train("auto")
    before = snapshot("out")
    (second := online.sft(max_steps=2, options={"callbacks": [At(2, fail)]}, **settings)).train("auto")
    assert snapshot("out") == before
    assert_same_weights(second, first)


@pytest.mark.parametrize("is_moved", [True, False])
def test_a_run_keeps_its_best_checkpoint_under_another_path(is_moved):
    settings = {**BEST, **EVERY_STEP, "save_total_limit": 1, "max_steps": 2}
    (first := online.sft(**settings)).train("auto")
    folder = Path("out").rename("moved") if is_moved else Path("out").resolve()
    before = snapshot(folder)
    (second := online.sft(output_dir=str(folder), **settings)).train("auto")
    assert snapshot(folder) == before
    assert_same_weights(second, first)


def test_auto_does_not_train_over_a_model_whose_checkpoints_are_gone():
    online.sft().save_model()
    before = snapshot("out")
    with pytest.raises(ValueError, match="holds a saved model but no checkpoint"):
        online.sft().train("auto")
    assert snapshot("out") == before


def test_a_start_that_was_killed_before_its_first_checkpoint_leaves_no_completions_behind():
    online.grpo("base", max_steps=2, output_dir="whole").train()
    with pytest.raises(RuntimeError, match="gone"):
        online.grpo("base", {"callbacks": [At(2, fail)]}, max_steps=2).train("auto")
    online.grpo("base", max_steps=2).train("auto")
    assert Path("out/completions.jsonl").read_text() == Path("whole/completions.jsonl").read_text()


@pytest.mark.parametrize("asked", [True, "out/checkpoint-3"])
@pytest.mark.parametrize(
    ("method", "settings"), [("sft", {}), pytest.param("grpo", {"save_only_model": True, "beta": 0.1}, marks=slow)]
)
def test_a_run_that_finished_within_an_epoch_trains_nothing(asked, method, settings):
    settings = {"max_steps": 3, "lr_scheduler_type": "constant", **EVERY_STEP, **settings}
    (first := online.METHODS[method]("base", **settings)).train()
    second = online.METHODS[method]("base", **settings)
    assert second.train(asked).global_step == 3
    assert_same_weights(second, first)


def test_a_finished_run_can_be_made_longer_but_not_shorter_and_takes_no_other_settings():
    constant = {"lr_scheduler_type": "constant"}
    (whole := online.sft(max_steps=5, output_dir="whole", **constant)).train()
    online.sft(max_steps=3, **constant).train("auto")
    with pytest.raises(ValueError, match="is at step 3, but this run is to end at step 2"):
        online.sft(max_steps=2, **constant).train("auto")
    with pytest.raises(ValueError, match=r"no effect: max_grad_norm was 1\.0 and is now 2"):
        online.sft(max_steps=3, max_grad_norm=2, **constant).train("auto")
    (longer := online.sft(max_steps=5, **constant)).train("auto")
    assert_same_weights(longer, whole)


def test_early_stopping_keeps_its_count_and_finishes_the_run():
    def trainer(*callbacks, patience=2, **more):
        options = {"callbacks": [EarlyStoppingCallback(patience), *callbacks]}
        return online.sft(options=options, **BEST, **EVERY_STEP, max_steps=9, **more)

    (whole := trainer(output_dir="whole")).train()
    with pytest.raises(SystemExit):
        trainer(At(2, sigterm)).train("auto")
    for _ in range(2):
        resumed = trainer()
        assert resumed.train("auto").global_step == whole.state.global_step == 3
        assert_same_weights(resumed, whole)
    assert trainer(patience=3).train("auto").global_step == 4


def test_a_run_that_a_callback_has_paused_goes_on():
    class Pause(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = True

    assert [online.sft(options={"callbacks": [Pause]}).train("auto").global_step for _ in range(2)] == [1, 2]


def test_a_scripts_own_sigterm_handler_stays():
    calls = []
    previous = signal.signal(signal.SIGTERM, lambda *_: calls.append(1))
    try:
        assert online.sft(options={"callbacks": [At(1, sigterm)]}, max_steps=2).train("auto").global_step == 2
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert calls == [1]


def test_auto_refuses_what_it_could_not_resume_and_a_checkpoint_of_that_name():
    with pytest.raises(ValueError, match="save_only_model"):
        online.sft(save_only_model=True).train("auto")
    online.sft(max_steps=1).train("auto")
    shutil.copytree("out/checkpoint-1", "auto")
    with pytest.raises(ValueError, match=r'Write "\./auto"'):
        online.sft(max_steps=1).train("auto")
    assert online.sft(max_steps=1).train("./auto").global_step == 1

    shutil.rmtree("auto")
    Path("out/checkpoint-1/optimizer.pt").write_text("")
    with pytest.raises(ValueError, match=r"optimizer\.pt is truncated"):  # Rather than starting over it.
        online.sft(max_steps=1).train("auto")


def test_other_settings_are_refused_by_name_before_anything_changes():
    online.sft(**EVERY_STEP).train()
    before, edited = snapshot("out"), tiny.completions(16)
    edited[9]["completion"] += " cat"
    for options, settings, message in [
        ({"train_dataset": edited}, {}, "the training data has changed.*ignore_data_skip"),
        ({}, {"learning_rate": 0.5}, r"learning_rate was 0\.001 and is now 0\.5"),
        ({}, {"lr_scheduler_type": "cosine", "seed": 1}, "lr_scheduler_type was linear.*seed was 42"),
        ({}, {"per_device_train_batch_size": 2}, "per_device_train_batch_size was 4"),
        ({}, {"gradient_accumulation_steps": 2}, "gradient_accumulation_steps was 1"),
    ]:
        trainer = online.sft(options=options, **settings)
        start = tiny.weights(trainer.model)
        with pytest.raises(ValueError, match=message):
            trainer.train("out/checkpoint-2")
        torch.testing.assert_close(tiny.weights(trainer.model), start, rtol=0, atol=0)
    (trainer := online.sft()).train_dataset = edited
    with pytest.raises(ValueError, match="the training data"):
        trainer.train("out/checkpoint-2")
    assert snapshot("out") == before

    Path("out/checkpoint-2/run_record.json").unlink()  # As an earlier release wrote it.
    with pytest.raises(ValueError, match="learning_rate was"):
        online.sft(learning_rate=0.5).train("out/checkpoint-2")


@slow
def test_an_optimizer_an_adapter_or_a_rollout_of_another_kind_is_refused():
    def with_optimizer(rate):
        model = tiny.language_model()
        options = {"optimizers": (torch.optim.SGD(model.parameters(), rate), None)}
        return online.sft(model, options | {"processing_class": tiny.tokenizer()}, **EVERY_STEP)

    def with_optimizer_class(rate):
        return online.sft("base", {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": rate})}, **EVERY_STEP)

    def with_created_optimizer(rate):
        class Own(SFTTrainer):
            def create_optimizer(self, model=None):
                self.optimizer = torch.optim.SGD(self.model.parameters(), rate)
                return self.optimizer

        return Own("base", tiny.arguments(max_steps=3, **EVERY_STEP), train_dataset=tiny.completions(16))

    for build, earlier, other, message in [
        (with_optimizer, 0.1, 0.2, "optimizers was"),
        (with_created_optimizer, 0.1, 0.2, r"learning rates were \[0\.1\] and are now \[0\.2\]"),
        (with_optimizer_class, 0.1, 0.2, "optimizer_cls_and_kwargs was"),
        (lambda alpha: online.sft("base", {"peft_config": {"r": 2, "lora_alpha": alpha}}, **EVERY_STEP), 2, 4, "alpha"),
        (lambda size: online.grpo("base", num_generations=size, **EVERY_STEP), 4, 2, "num_generations was 4"),
    ]:
        shutil.rmtree("out", ignore_errors=True)
        build(earlier).train()
        with pytest.raises(ValueError, match=message):
            build(other).train("out/checkpoint-2")
        build(earlier).train("out/checkpoint-2")


def test_what_is_not_refused_is_honoured(notices):
    (whole := online.dpo("base", optim="sgd", save_strategy="steps", save_steps=2)).train()
    halved = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    (resumed := online.dpo("base", optim="sgd", output_dir="other", **halved, **EVERY_STEP)).train("out/checkpoint-2")
    assert tiny.logged(resumed) == pytest.approx(tiny.logged(whole), rel=1e-5)
    assert sorted(each.name for each in Path("other").iterdir()) == ["checkpoint-3", "checkpoint-4"]
    assert notices() == []

    other = online.dpo("base", {"train_dataset": tiny.pairs(12)}, optim="sgd", beta=5.0, ignore_data_skip=True)
    other.train("out/checkpoint-2")
    assert notices() == [
        "The run goes on from step 2 with other settings: beta was 0.1 and is now 5.0; the training data has changed."
    ]


def test_rows_that_the_script_changes_in_training_do_not_keep_it_from_resuming():
    def trainer():
        rows = tiny.completions(16)
        options = {"train_dataset": rows, "callbacks": [At(1, lambda: rows[0].update(seen=True))]}
        return online.sft(options=options, max_steps=2, **EVERY_STEP)

    trainer().train()
    assert trainer().train("out/checkpoint-1").global_step == 2


def test_without_flock_a_killed_run_does_not_block_the_next(monkeypatch, notices):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    trainer = online.sft(max_steps=1)
    Path("out/_run.lock").write_text("1234\nanother-machine\n")
    monkeypatch.setattr(fcntl, "flock", flock)
    assert trainer.train("auto").global_step == 1
    assert any("cannot be locked" in notice for notice in notices())


def test_a_digest_follows_the_content_alone():
    def digest(rows):
        return tuple(content_digests(RowSource("rows", rows)).values())

    rows = [{"ids": [index, 1], "chat": [{"role": "user", "content": str(index)}]} for index in range(1200)]
    in_parts = Dataset.from_list(rows[::-1]).map(lambda row: row, writer_batch_size=7).select(range(1199, -1, -1))
    assert digest(in_parts) == digest(Dataset.from_list(rows))
    assert digest(rows)[0] == digest(in_parts)[0] != digest(rows[::-1])[0]
    moved = [{**rows[0], "ids": [0]}, {**rows[1], "ids": [1, 1, 1]}, *rows[2:]]
    edits = [rows, rows[::-1], moved, json.loads(json.dumps(rows).replace('"1101"', '"1102"'))]
    assert len({digest(kind(each)) for each in edits for kind in (list, Dataset.from_list)}) == 8


def test_a_second_run_in_the_folder_is_refused_while_the_first_trains(capsys):
    def second_runs():
        before = snapshot("out")
        with ThreadPoolExecutor(1) as other:
            with pytest.raises(RuntimeError, match="Another run is using the output_dir out"):
                other.submit(online.sft(**EVERY_STEP).train).result()
            assert other.submit(commands.train, "sft", "--overwrite_output_dir").result() == 2
            other.submit(online.sft(max_steps=1).train).result()  # It saves nothing.
        assert snapshot("out") == before

    online.sft(options={"callbacks": [At(2, second_runs)]}, max_steps=2, **EVERY_STEP).train()
    assert "Another run is using" in capsys.readouterr().err
    assert sorted(each.name for each in Path("out").iterdir()) == ["checkpoint-1", "checkpoint-2"]


@slow
@pytest.mark.parametrize("method", ["SFT", "Reward", "DPO", "KTO", "GRPO", "RLOO"])
def test_trls_trainers_survive_a_sigterm_too(method):
    from hf_rlhf_trainers import trl as door

    from ..trl import parity

    def trainer(*callbacks, **settings):
        extras, model, rows = {"callbacks": list(callbacks)}, tiny.language_model, tiny.pairs(8)
        if method in ("GRPO", "RLOO"):
            extras["reward_funcs"], rows = online.letters, online.PROMPTS
            settings |= {"num_generations": 2, "max_completion_length": 4}
        model, rows = (
            (lambda: "base") if method == "Reward" else model,
            tiny.completions(8) if method == "SFT" else rows,
        )
        torch.manual_seed(0)
        return parity.trainer(door, method, rows, model, lambda: extras, max_steps=3, **settings)

    (whole := trainer(output_dir="whole")).train()
    with pytest.raises(SystemExit):
        trainer(At(1, sigterm)).train(resume_from_checkpoint="auto")
    trainer().train(resume_from_checkpoint="auto")
    before = snapshot("out")
    (finished := trainer()).train(resume_from_checkpoint="auto")
    assert snapshot("out") == before
    assert_same_weights(finished, whole)
    with pytest.raises(ValueError, match="learning_rate was"):
        trainer(learning_rate=0.5).train(resume_from_checkpoint="auto")
