"""Each command is killed 20 times, is always restarted by the same line, and ends as if it had never been killed."""

import json
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from .. import commands, distilling, launching, online, soak, tiny

pytestmark = [pytest.mark.exhaustive, pytest.mark.launch]

# Dropout, several epochs with a short last batch, and checkpoints that fall inside accumulations of state: a rollout
# that is half used, a reference or target network that has moved, an adaptive KL coefficient.
COMMON = (
    f"--model base --train_data train.jsonl --eval_data eval.jsonl --output_dir out --resume_from_checkpoint auto "
    f"--max_steps {soak.STEPS} --save_steps {soak.SAVE_STEPS} --save_total_limit 1 --logging_steps 1 "
    "--eval_strategy steps --eval_steps 12 --per_device_train_batch_size 2 --gradient_accumulation_steps 2 "
    "--learning_rate 1e-3 --warmup_steps 4 --use_cpu --disable_tqdm true"
)
SAMPLING = "--reward_funcs tests.online:letters --max_completion_length 4"
SYNCED = "--sync_ref_model --ref_model_sync_steps 5"
PAIRS = tiny.pairs(22)
PROMPTS = [{"prompt": row["prompt"]} for row in PAIRS]
RUNS = {
    "sft": (tiny.completions(22), "--neftune_noise_alpha 5"),
    "reward": (PAIRS, "--lora_rank 2 --lora_dropout 0.1"),
    "dpo": (PAIRS, SYNCED),
    "kto": (PAIRS, "--lora_rank 2"),
    "grpo": (PROMPTS, f"{SAMPLING} {SYNCED} --num_generations 2 --num_iterations 2 --beta 0.1"),
    "ppo": (PROMPTS, f"{SAMPLING} --kl_target 0.1"),
    "ilql": (online.EPISODES, "--target_update_rate 0.3"),
    "distill": (tiny.completions(22), "--teacher_model teacher --lmbda 0.5 --max_completion_length 4"),
}
MEASURED = ("runtime", "per_second", "memory")


def soaked(command, processes, *flags):
    """The 20 killed launches, the one that finishes the run, and one more."""
    rows, options = RUNS[command]
    (
        online.base(num_hidden_layers=1, attention_dropout=0.1),
        tiny.saved(distilling.teacher(num_hidden_layers=1), "teacher"),
    )
    commands.jsonl(rows, "train.jsonl"), commands.jsonl(rows[:4], "eval.jsonl")
    line = [command, *COMMON.split(), *options.split(), *flags]
    # Drawing takes longer than all the rest, and is the same for every command.
    job = {"line": line, "processes": processes, "seed": f"{command} {processes}", "draws_curves": command == "sft"}
    launching.run("-m", "tests.soak", json.dumps(job), timeout=3600)
    return json.loads(Path("launches.json").read_text())


def tensors(folder):
    """The final model, and the last checkpoint's model, reference, rollout and optimizer."""
    last = Path(folder, f"checkpoint-{soak.STEPS}")
    found = {str(file.relative_to(folder)): load_file(file) for file in Path(folder).rglob("*.safetensors")}
    return found | {"optimizer": torch.load(last / "optimizer.pt", weights_only=True)["state"]}


def logs(folder):
    """What was logged for each step and each evaluation, and for the final model."""
    history = json.loads(Path(folder, f"checkpoint-{soak.STEPS}", "trainer_state.json").read_text())["log_history"]
    history.append(json.loads(Path(folder, "eval_results.json").read_text()))
    return [{name: each[name] for name in each if not any(part in name for part in MEASURED)} for each in history]


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))


def check_kills(killed):
    assert len(killed) == 20
    for launch in killed:
        kill, statuses = launch["kill"], launch["statuses"]
        story = "\n".join([f"{kill} ended with {statuses}", *launch["logs"]])
        assert launch["is_struck"], story
        assert statuses[kill["rank"]] in (-kill["signal"], 128 + kill["signal"]), story
        if kill["signal"] == signal.SIGTERM and kill["stage"] == "step":
            assert f"out/checkpoint-{kill['step']}/trainer_state.json" in launch["files"], story


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("command", RUNS)
def test_a_run_that_is_killed_20_times_ends_bit_equal_to_an_uninterrupted_one(command, processes):
    *killed, finishing, again = soaked(command, processes)
    check_kills(killed)
    assert finishing["statuses"] == again["statuses"] == [0] * processes, finishing["logs"] + again["logs"]
    # A finished run changes nothing, so even the last kill hit one that was not finished.
    assert killed[-1]["files"] != finishing["files"] == again["files"]
    torch.testing.assert_close(tensors("out"), tensors("uninterrupted"), rtol=0, atol=0)
    assert logs("out") == logs("uninterrupted")
    assert names("out") == names("uninterrupted")


def test_a_run_that_forgets_its_place_in_the_data_ends_elsewhere():
    *killed, finishing, _ = soaked("reward", 1, "--ignore_data_skip")
    check_kills(killed)
    assert finishing["statuses"] == [0]
    with pytest.raises(AssertionError, match="Tensor-likes are not equal"):
        torch.testing.assert_close(tensors("out"), tensors("uninterrupted"), rtol=0, atol=0)
    assert logs("out") != logs("uninterrupted")
