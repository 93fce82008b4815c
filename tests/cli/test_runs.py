"""What a training command does and leaves."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hf_rlhf_trainers
from hf_rlhf_trainers import RewardScorer, SFTTrainer
from hf_rlhf_trainers.cli import main, plots

from .. import commands, launching, online, tiny
from ..commands import ROWS, saved_weights, train

LORA = ["--lora_rank", "2"]


def run_snippet(folder="out"):
    namespace, card = {}, Path(folder, "README.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], namespace)
    return namespace


@pytest.mark.usefixtures("_no_plots")
@pytest.mark.parametrize("command", ROWS)
@pytest.mark.parametrize("flags", [[], LORA, [*LORA, "--load_in_4bit"]], ids=["full", "lora", "qlora"])
def test_a_command_trains_as_its_trainer_does_and_its_card_loads_the_result(command, flags):
    assert train(command, *flags) == 0
    name = {"reward": "Reward"}.get(command, command.upper())
    settings = {"max_steps": 2, "learning_rate": 1e-2, "use_cpu": True}
    settings |= {"model_init_kwargs": {"load_in_4bit": True}} if "--load_in_4bit" in flags else {}
    options = {"peft_config": {"r": 2, "lora_alpha": 16, "target_modules": "all-linear"} if flags else None}
    if command in ("ppo", "grpo"):
        settings["max_completion_length"], options["reward_funcs"] = 6, online.letters
    args = getattr(hf_rlhf_trainers, f"{name}Arguments")("library", **settings)
    trainer = getattr(hf_rlhf_trainers, f"{name}Trainer")("base", args, train_dataset=ROWS[command], **options)
    trainer.train()
    trainer.save_model()
    torch.testing.assert_close(saved_weights("out"), saved_weights("library"), rtol=0, atol=0)
    assert ("quantization" in json.loads(Path("out/hf_rlhf_trainers.json").read_text())) == (len(flags) == 3)

    loaded, batch = run_snippet(), tiny.padded([[5, 6, 7, 8]])
    model = loaded["scorer"].model if command == "reward" else loaded["model"]
    with torch.no_grad():
        torch.testing.assert_close(model(**batch).logits, trainer.model.eval()(**batch).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("_no_plots")
@pytest.mark.parametrize("case", ["t5", "t5_ilql", "text", "new_tokens", "trainable"])
def test_the_cards_snippet_runs_for_other_kinds_of_model(case):
    tokenizer = tiny.tokenizer(chat_template=None) if case == "text" else None
    model = tiny.saved(tiny.language_model("t5" if "t5" in case else "llama"), text_tokenizer=tokenizer)
    Path("new.jinja").write_text(tiny.CHATML.replace("<|end|>", "<|finished|>"))
    flags = {"new_tokens": [*LORA, "--chat_template_path", "new.jinja"], "trainable": ["--save_only_trainable"]}
    assert train("ilql" if "ilql" in case else "sft", *flags.get(case, []), model=model) == 0
    assert run_snippet()["tokens"].numel() > 1


def test_a_run_leaves_a_record_from_which_it_can_be_repeated():
    flags = ["--eval_data", "reward.jsonl", "--report_to", "tensorboard", "--logging_steps", 1, "--do_predict"]
    assert train("reward", *flags, "--lora_rank", 2, "--target_modules", "q_proj,v_proj", "--seed", 3) == 0
    assert {name.split(".")[-3] for name in saved_weights("out") if "lora" in name} == {"q_proj", "v_proj"}
    metrics = json.loads(Path("out/all_results.json").read_text())
    predicted = commands.lines(Path("out/generated_predictions.jsonl").read_text())
    assert metrics["eval_accuracy"] == pytest.approx(sum(row["chosen"] > row["rejected"] for row in predicted) / 12)

    card = ModelCard.load("out/README.md")
    assert (card.data.library_name, card.data.base_model) == ("peft", None)  # A folder is no model on the Hub.
    assert f"| `eval_accuracy` | {metrics['eval_accuracy']:.4g} |" in card.text
    pictures = re.findall(r"!\[.*\]\((.*)\)", card.text)
    assert pictures == ["curves.png", "scores.png", "score_by_length.png"]
    assert all(Path("out", name).read_bytes().startswith(b"\x89PNG") for name in pictures)

    logs = json.loads(Path("out/trainer_state.json").read_text())["log_history"]
    events = EventAccumulator(str(next(Path("out/runs").iterdir()))).Reload()
    assert [each.value for each in events.Scalars("train/margin")] == pytest.approx([row["margin"] for row in logs[:2]])
    assert events.Scalars("eval/accuracy")[-1].value == pytest.approx(metrics["eval_accuracy"])

    assert main(["reward", "out/run_config.yaml", "--output_dir", "again"]) == 0
    torch.testing.assert_close(saved_weights("again"), saved_weights("out"), rtol=0, atol=0)


def test_without_evaluation_data_a_reward_models_pictures_are_of_training_rows(monkeypatch):
    seen, draw = [], plots.score_by_length
    monkeypatch.setattr(plots, "score_by_length", lambda *given: seen.append(draw(*given)) or seen[0])
    rows = [{"q": row["prompt"], **{side: row[side] for side in ("chosen", "rejected")}} for row in ROWS["reward"]]
    assert train("reward", "--columns", "prompt=q", rows=rows) == 0
    (axes,) = seen[0].axes
    assert "training rows" in axes.get_title()
    for side, points in zip(("chosen", "rejected"), axes.collections, strict=True):
        texts = [row["q"] + row[side] for row in rows]
        assert points.get_offsets()[:, 0].tolist() == [len(tiny.tokenizer().encode(text)) + 1 for text in texts]
        assert points.get_offsets()[:, 1].tolist() == pytest.approx(
            RewardScorer.from_pretrained("out")(texts), abs=1e-4
        )


def test_curves_show_what_was_logged():
    logs = [{"step": step, "loss": 1 / step, "reward": float("nan") if step == 9 else step} for step in range(1, 61)]
    figure = plots.curves([*logs, {"step": 60, "eval_loss": -3.0, "eval_reward": 3.0}])
    reward, loss = figure.axes
    assert (loss.get_title(), reward.get_title()) == ("loss", "reward")
    assert loss.lines[0].get_xydata().tolist() == [[step, 1 / step] for step in range(1, 61)]
    assert len(loss.lines) == 2  # An online run's evaluation loss is no such loss.
    assert reward.lines[1].get_ydata()[[8, 30]].tolist() == pytest.approx([9, 31])
    assert reward.lines[2].get_xydata().tolist() == [[60, 3]]
    assert plots.curves([{"step": 2, "train_loss": 0.5}]).axes[0].lines[0].get_xydata().tolist() == [[2, 0.5]]


@pytest.mark.usefixtures("_no_plots")
def test_nothing_of_an_earlier_run_or_of_the_users_is_silently_overwritten(capsys, notices):
    Path("out").mkdir()
    Path("out/README.md").write_text("My notes")
    assert train("sft", "--save_steps", 1) == 0
    assert Path("out/README.md").read_text() == "My notes"
    assert "## Loading" in Path("out/MODEL_CARD.md").read_text()
    before = saved_weights("out")
    assert train("sft", "--seed", 1) == train("sft", output_dir="base") == 2
    assert capsys.readouterr().err.count("holds an earlier run") == 2
    torch.testing.assert_close(saved_weights("out"), before)

    assert train("sft", "--resume_from_checkpoint", "out/checkpoint-1", output_dir="other") == 0
    assert notices() == []
    assert train("sft", "--resume_from_checkpoint", "out/checkpoint-1", output_dir="other") == 0
    assert ["will overwrite" in notice for notice in notices()] == [True]


@pytest.mark.usefixtures("_no_plots")
def test_a_name_stays_text_in_the_card():
    data = commands.jsonl(ROWS["sft"], "a`<b>```.jsonl")
    assert train("sft", "--train_data", data, output_dir='it\'s "mine"') == 0
    assert f"```` {data} ````" in Path('it\'s "mine"/README.md').read_text()
    assert run_snippet('it\'s "mine"')["tokens"].numel() > 1


@pytest.mark.usefixtures("_no_plots")
@pytest.mark.parametrize("command", ["sft", "ppo"])
@pytest.mark.parametrize(("presses", "checkpoint"), [(1, 3), (2, 2)])
def test_after_ctrl_c_a_run_goes_on_as_if_uninterrupted(command, presses, checkpoint, monkeypatch, capsys):
    flags, step = ["--max_steps", 5, "--save_steps", 2], transformers.Trainer.training_step
    flags += ["--num_ppo_epochs", 1] if command == "ppo" else []
    assert train(command, *flags, output_dir="whole") == 0

    def interrupted_step(trainer, *given):
        for _ in range(presses * (trainer.state.global_step == 2)):
            signal.raise_signal(signal.SIGINT)
        return step(trainer, *given)

    with monkeypatch.context() as patch:
        patch.setattr(transformers.Trainer, "training_step", interrupted_step)
        assert train(command, *flags) == 130
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert f"To go on from out/checkpoint-{checkpoint}, add --resume_from_checkpoint." in capsys.readouterr().err

    assert main([command, "out/run_config.yaml", "--resume_from_checkpoint"]) == 0
    torch.testing.assert_close(saved_weights("out"), saved_weights("whole"), rtol=0, atol=0)
    if command == "ppo":
        assert Path("out/completions.jsonl").read_text() == Path("whole/completions.jsonl").read_text()


@pytest.mark.usefixtures("_no_plots")
def test_an_adapter_is_trained_on_but_gets_no_second_one(capsys):
    assert train("sft", *LORA, output_dir="first") == 0
    assert train("dpo", *LORA, model="first") == 2
    assert "first is an adapter" in capsys.readouterr().err
    assert train("dpo", model="first") == 0
    assert isinstance(SFTTrainer("out", tiny.arguments()).model.peft_config["default"].r, int)


@pytest.mark.usefixtures("_no_plots")
@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_an_encoders_whole_head_trains_over_a_quantised_base(kind):
    model = tiny.saved(transformers.AutoModelForMaskedLM.from_config(tiny.config(kind)))
    assert train("reward", *LORA, "--load_in_4bit", "--eval_data", "reward.jsonl", "--do_predict", model=model) == 0
    expected = [row["chosen"] for row in commands.lines(Path("out/generated_predictions.jsonl").read_text())]
    texts = [row["prompt"] + row["chosen"] for row in ROWS["reward"]]
    assert RewardScorer.from_pretrained("out")(texts) == pytest.approx(expected, abs=1e-4)


@pytest.mark.usefixtures("_no_plots")
def test_a_resume_that_fails_or_has_nothing_to_do_keeps_the_runs_record(capsys):
    assert train("sft", *LORA) == 0
    record = {name: Path("out", name).read_text() for name in ("run_config.yaml", "train_results.json", "README.md")}
    for command, flags, message in [
        ("sft", ["--lora_rank", 4], "the adapter's r was 2 and is now 4"),
        ("sft", [*LORA, "--lora_alpha", 4], "the adapter's lora_alpha was 16"),
        ("sft", [*LORA, "--target_modules", "q_proj"], "the adapter's target_modules was"),
        ("dpo", LORA, "was trained by hf-rlhf sft"),
    ]:
        assert train(command, "--resume_from_checkpoint", *flags) == 2
        assert message in capsys.readouterr().err.splitlines()[-1]
    assert train("sft", "--resume_from_checkpoint", *LORA) == 0
    assert {name: Path("out", name).read_text() for name in record} == record


@pytest.mark.usefixtures("_no_plots")
def test_a_mistake_that_shows_only_in_training_still_gets_one_line(capsys):
    Path("rewards").mkdir()
    Path("rewards/a_neighbour.py").write_text("ONE = [1]")
    Path("rewards/mine.py").write_text("import a_neighbour\ndef few(completions): return a_neighbour.ONE")
    assert train("grpo", "--reward_funcs", "rewards/mine.py:few") == 2
    assert "few returned shape [1] for 8 completions" in capsys.readouterr().err.splitlines()[-1]
    flags = ["--eval_data", "sft.jsonl", "--eval_strategy", "steps", "--eval_steps", 1]
    assert train("sft", *flags, "--metric_for_best_model", "acuracy") == 2
    assert "eval_perplexity" in capsys.readouterr().err.splitlines()[-1]


def test_without_do_train_a_command_only_evaluates():
    assert train("sft", "--do_train", "false", "--eval_data", "sft.jsonl") == 0
    expected = SFTTrainer("base", tiny.arguments(output_dir="library")).evaluate(ROWS["sft"])["eval_perplexity"]
    assert json.loads(Path("out/eval_results.json").read_text())["eval_perplexity"] == pytest.approx(expected, rel=1e-5)
    assert not saved_weights("out")


@pytest.mark.launch
def test_ctrl_c_saves_even_if_it_also_ends_the_reader_of_the_logs():
    script = "import sys; from hf_rlhf_trainers.cli import main; main(sys.argv[1:])"
    flags = [*commands.training_flags("sft"), "--max_steps", "400", "--logging_steps", "1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-u", "-c", script, *flags], **pipes) as process:
        next(line for line in process.stdout if b"grad_norm" in line)
        os.kill(process.pid, signal.SIGINT)
        next(line for line in process.stdout if b"Saving a checkpoint" in line)
        process.stdout.close()
    (checkpoint,) = Path("out").glob("checkpoint-*")
    assert checkpoint.name != "checkpoint-400"


@pytest.mark.launch
def test_under_accelerate_launch_two_processes_train_as_one_does():
    Path("run.yaml").write_text("per_device_train_batch_size: 2\neval_data: reward.jsonl\noptim: sgd\n")
    command, *flags = commands.training_flags("reward")
    launching.run(*launching.ranks(), "-m", "hf_rlhf_trainers", command, "run.yaml", *flags)
    assert main([command, "run.yaml", *flags, "--per_device_train_batch_size", "4", "--output_dir", "one"]) == 0
    torch.testing.assert_close(saved_weights("out"), saved_weights("one"))
    assert {file.name for file in Path("out").iterdir()} == {file.name for file in Path("one").iterdir()}
