"""Flags, YAML files, and the mistakes that people make in them."""

import sys
from dataclasses import fields
from pathlib import Path

import pytest
import transformers
import yaml
from transformers import HfArgumentParser

import hf_rlhf_trainers
from hf_rlhf_trainers import GRPOArguments, SFTArguments
from hf_rlhf_trainers.cli import main
from hf_rlhf_trainers.cli.inputs import TrainingInputs
from hf_rlhf_trainers.cli.settings import Settings
from hf_rlhf_trainers.cli.usage import UsageError

from .. import commands, launching, tiny

REQUIRED = ["--model", "m", "--train_data", "d"]
COMMANDS = ["sft", "reward", "dpo", "kto", "grpo", "ppo", "ilql", "distill", "predict", "score", "check", "export"]


def parse(*flags, text=None, arguments=SFTArguments):
    if text is not None:
        Path("run.yaml").write_text(text, encoding="utf-8")
    return Settings.parse("sft", "", [*["run.yaml"] * (text is not None), *REQUIRED, *flags], TrainingInputs, arguments)


def test_flags_override_the_file_which_overrides_the_defaults():
    text = "model: other\nlearning_rate: 1e-4\nseed: 7\nbf16: yes\nfast-path: true\nmax_length: 9\nuse_cpu: true"
    settings = parse("--seed", "8", "--bf16", "false", "--no_fast_path", "--max-steps=3", text=text)
    args = settings.build(SFTArguments)
    assert (args.learning_rate, args.seed, args.bf16, args.fast_path) == (1e-4, 8, False, False)
    assert (args.max_length, args.max_steps, args.weight_decay) == (9, 3, 0)
    assert settings.build(TrainingInputs).model == "m"
    assert parse("--config", "run.yaml").given["seed"] == parse("--bf16", "0", "run.yaml").given["seed"] == 7


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("save_strategy: no", "no"),
        ("run_name: 1.10", "1.10"),
        ("output_dir: 2026-01-02", "2026-01-02"),
        ("max_length: null", None),
        ("report_to:", "none"),
        ("report_to: [tensorboard, wandb]", ["tensorboard", "wandb"]),
        ("label_names: labels", ["labels"]),
        ("lr_scheduler_kwargs: {min_lr: 1e-6}", {"min_lr": 1e-6}),
        ("columns: {prompt: question}", {"prompt": "question"}),
        ("include_num_input_tokens_seen: non_padding", "non_padding"),
        ("resume_from_checkpoint: true", True),
    ],
)
def test_a_files_value_is_read_as_its_option_needs(line, expected):
    assert parse(text=line).given[line.partition(":")[0]] == expected


@pytest.mark.parametrize(
    ("written", "meant"), [("q, v", ["q", "v"]), ("[q]", ["q"]), ("all", "all-linear"), (".*q", ".*q")]
)
def test_target_modules_are_read_in_every_usual_form(written, meant):
    text = f"lora_rank: 2\nlora_alpha: 4\ntarget_modules: {written}"
    assert parse(text=text).build(TrainingInputs).adapter["target_modules"] == meant
    assert parse("--lora_rank", "0", text=text).build(TrainingInputs).adapter is None


def test_anchors_and_merge_keys_are_read_and_a_files_own_keys_win():
    text = """
seed: 1
base: &base {seed: 2, learning-rate: 1e-4, save_strategy: no, max_steps: 3}
x-presets:
  lora: &lora {<<: *base, lora_rank: 4, max_steps: 5}
name: &name a.jsonl
<<: [*lora, {lora_rank: 6, warmup_steps: 7}]
learning_rate: 2e-4
eval_data: [&source {path: *name, weight: 2}, {<<: *source, weight: 3}]
"""
    settings = parse(text=text)
    assert settings.given == {
        **{"model": "m", "train_data": "d", "seed": 1, "learning_rate": 2e-4, "save_strategy": "no", "max_steps": 5},
        **{"lora_rank": 4, "warmup_steps": 7, "eval_data": [{"path": "a.jsonl", "weight": each} for each in (2, 3)]},
    }


@pytest.mark.parametrize("form", ["[{0}, {0}]", "{{a: {0}, b: {0}}}", "{{<<: [{0}, {0}]}}"])
def test_aliases_that_double_at_each_line_are_refused(form):
    lines = ["n0: &n0 {seed: 1}", *(f"n{n + 1}: &n{n + 1} " + form.format(f"*n{n}") for n in range(60))]
    with pytest.raises(UsageError, match="aliases expand to more than"):
        parse(text="\n".join([*lines, "eval_data: *n60"]))


def test_peft_config_combines_with_the_flags_under_any_of_their_names():
    text = "peft_config: {use_rslora: true, rank_pattern: {q_proj: 4}}\nlora_modules_to_save: [norm, lm_head]"
    flags = ["--lora_rank", "2", "--use_dora", "--lora_target_parameters", "a,b", "--lora-target-modules", "q"]
    assert parse(*flags, text=text).build(TrainingInputs).adapter == {
        **{"r": 2, "lora_alpha": 16, "lora_dropout": 0, "target_modules": ["q"], "target_parameters": ["a", "b"]},
        **{"use_dora": True, "use_rslora": True, "rank_pattern": {"q_proj": 4}, "modules_to_save": ["norm", "lm_head"]},
    }
    assert parse("--lora_rank", "0", text=text).build(TrainingInputs).adapter is None
    assert parse("--peft_config", '{"peft_type": "ia3"}').build(TrainingInputs).adapter == {"peft_type": "IA3"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_a_windows_editor_is_read(encoding):
    Path("run.yaml").write_text("# é\r\nrun_name: café\r\n", encoding=encoding)
    assert parse("run.yaml").given["run_name"] == "café"


def test_a_mapping_becomes_the_config_object_that_a_field_takes():
    args = parse("--generation_config", '{"num_beams": 2}', "--use_cpu").build(SFTArguments)
    assert args.generation_config.num_beams == 2
    settings = parse(text="parallelism_config: {dp_shard_size: 1}\nliger_kernel_config: {rope: false}\nuse_cpu: true")
    assert settings.build(SFTArguments).parallelism_config.dp_shard_size == 1


def test_flags_mean_what_they_mean_to_hf_argument_parser():
    flags = "--use_cpu --output_dir o --learning-rate 3e-4 --no_remove_unused_columns --optim sgd --tf32 false "
    flags += "--reward_weights 1 -2 --eval_strategy steps --warmup_steps 0.1 --report_to none --scale_rewards batch "
    flags += '--lr_scheduler_kwargs {"power":"2"} --gradient_accum 2 --include_for_metrics loss'
    flags = flags.split()
    (expected,) = HfArgumentParser(GRPOArguments).parse_args_into_dataclasses(flags)
    assert parse(*flags, arguments=GRPOArguments).build(GRPOArguments).to_dict() == expected.to_dict()


@pytest.mark.parametrize("name", ["SFT", "Reward", "DPO", "KTO", "GRPO", "PPO", "ILQL", "Distillation"])
def test_the_saved_settings_have_every_field_but_no_secret_and_read_back(name):
    arguments = getattr(hf_rlhf_trainers, f"{name}Arguments")
    settings = parse("--use_cpu", "--hub_token", "secret", "--run_name", "no", arguments=arguments)
    settings.save(Path("saved.yaml"))
    assert "secret" not in Path("saved.yaml").read_text()
    absent = {each.name for each in fields(arguments) if each.init} - yaml.safe_load(
        Path("saved.yaml").read_text()
    ).keys()
    assert absent == {"hub_token", "do_train", "local_rank", "resume_from_checkpoint"}
    again = Settings.parse("sft", "", ["saved.yaml"], TrainingInputs, arguments)
    assert again.build(arguments).to_dict() == settings.build(arguments).to_dict()
    assert again.build(TrainingInputs) == settings.build(TrainingInputs)


@pytest.mark.parametrize(
    ("flags", "text", "status", "message"),
    [
        (["--lerning_rate", "1"], None, 2, "no option --lerning_rate. Did you mean --learning_rate?"),
        (["--lora-rnk=1"], None, 2, "Did you mean --lora_rank?"),
        (["--model_name_or_path", "a"], None, 2, "Did you mean --model?"),
        (["--optim", "adamw_troch"], None, 2, "Did you mean adamw_torch?"),
        (["--seed", "1.5"], None, 2, "--seed must be a whole number; got '1.5'"),
        (["--seed"], None, 2, "--seed: expected one argument"),
        (["--bf16", "maybe"], None, 2, "--bf16 must be true or false"),
        (["--deepspeed", "{oops"], None, 2, "not valid JSON"),
        (["--parallelism_config", '{"size": 2}'], None, 2, "size"),
        (["missing.yaml"], None, 2, "There is no config file missing.yaml"),
        ([], "seed: 1\nlora_r: 8", 2, "run.yaml, line 2: there is no option lora_r. Did you mean lora_rank?"),
        ([], "seed: 1\nseed: 2", 2, "line 2: seed is set a second time"),
        ([], "seed: [1]", 2, "line 1: seed must be a whole number"),
        ([], "seed:", 2, "got nothing"),
        ([], "seed: 1\n  bf16: true", 2, "line 2: this is not valid YAML"),
        ([], "- seed", 2, "must hold lines of `option: value`"),
        ([], "seed: !!python/name:os.getcwd", 2, "not valid YAML"),
        (["--train_data", "missing.jsonl"], None, 1, "There is no file missing.jsonl"),
        (["--eval_data", "missing.jsonl"], None, 1, "There is no file missing.jsonl"),
        (["--model", "no/such-model"], None, 2, "There is no model no/such-model"),
        (["--model", "./out/sft"], None, 2, "There is no model ./out/sft"),
        (["--model", "."], None, 2, ". holds no model"),
        (["--ref_model", "nowhere"], None, 2, "There is no model nowhere"),
        (["--reward_funcs", "nowhere"], None, 2, "There is no model nowhere"),
        (["--reward_funcs", "nowhere.py:f"], None, 2, "nowhere.py"),
        (["--load_in_4bit"], None, 2, "Add --lora_rank"),
        (["--load_in_4bit", "--load_in_8bit", "--lora_rank", "2"], None, 2, "only one of"),
        (["--lora_alpha", "8"], None, 2, "need a lora_rank"),
        (["--use_dora"], None, 2, "(--use_dora) need a lora_rank"),
        (["--peft_config", '{"use_dorra": true}'], None, 2, "no option use_dorra. Did you mean use_dora?"),
        (["--peft_config", '{"use_dora": "false"}'], None, 2, "use_dora in peft_config must be true or false"),
        ([], "peft_config: {modules_to_save: lm_head}", 2, "modules_to_save in peft_config must be a list"),
        ([], "peft_config: {peft_type: LORRA}", 2, "Did you mean LORA?"),
        ([], "peft_config: {r: 0}", 2, "rank must be a whole number above 0"),
        ([], "peft_config: {use_dora: true, lora_bias: true}", 2, "peft refuses this LoraConfig"),
        (["--lora_rank", "2"], "peft_config: {r: 4}", 2, "lora_rank is 2, but peft_config has r: 4"),
        (["--lora_alpha", "2"], "peft_config: {peft_type: IA3}", 2, "IA3Config has no option lora_alpha"),
        ([], "eval_data: &a [*a]", 2, "line 1: *a is used inside its own definition"),
        ([], "lerning_rate: &rate 1", 2, "no option lerning_rate. Did you mean learning_rate?"),
        ([], "base: &base {sede: 1}\n<<: *base", 2, "line 1: there is no option sede"),
        ([], "seed: &one 1\nsteps: *one", 2, "line 2: there is no option steps"),
        ([], "<<: 3", 2, "not valid YAML"),
        (["--lora_rank", "-1"], None, 2, "must not be negative"),
        (["--eval_strategy", "steps"], None, 2, "Evaluation needs --eval_data"),
        (["--bf16", "--fp16"], None, 2, "fp16"),
        (["--num_ppo_epochs", "0"], None, 2, "num_ppo_epochs must be above 0"),
        (["--output_dir", "ppo.jsonl/out"], None, 2, "cannot be written"),
        (["--report_to", "tensorbord"], None, 2, "Did you mean tensorboard?"),
        (["--data", "x"], None, 2, "Did you mean --train_data?"),
        (["--per_device_eval_batch_size", "0"], None, 2, "must be above 0"),
        (["--max_steps", "-1", "--num_train_epochs", "0"], None, 2, "num_train_epochs must be above 0"),
        (["--lr_scheduler_type", "cosine_with_min_lr"], None, 2, "do not fit cosine_with_min_lr"),
        (["--lr_scheduler_kwargs", "power=2"], None, 2, "must be a mapping"),
        (["--optim", "galore_adamw"], None, 2, "galore"),
        (["--dataloader_persistent_workers"], None, 2, "needs --dataloader_num_workers"),
        (["--reward_funcs", "rewards.py"], None, 2, "rewards.py:my_reward"),
        (["--do_train", "false"], None, 2, "Evaluation needs --eval_data"),
        (["--report_to", "clearml"], None, 2, "pip install clearml"),
        (["--resume_from_checkpoint"], None, 2, "No valid checkpoint"),
        (["--resume_from_checkpoint", "base"], None, 2, "trainer_state.json is missing"),
    ],
)
def test_a_mistake_gets_one_line_before_any_weights_load(flags, text, status, message, capsys):
    command, *usual = commands.training_flags("ppo")
    Path("base/model.safetensors").write_bytes(b"")  # Loading would fail with another message.
    if text is not None:
        Path("run.yaml").write_text(text)
    capsys.readouterr()
    given = [*flags, *usual] if flags == ["missing.yaml"] else [*usual, *flags]
    assert main([command, *["run.yaml"] * (text is not None), *given]) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("hf-rlhf ppo: error: ")
    assert message in line
    assert not Path("out").exists()


def test_a_missing_liger_is_named_before_anything_loads(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "liger_kernel", None)
    Path("rows.jsonl").write_text('{"text": "a cat"}\n')
    flags = ["--model", tiny.saved(tiny.language_model()), "--train_data", "rows.jsonl", "--output_dir", "out"]
    assert main(["sft", *flags, "--use_cpu", "--use_liger_kernel"]) == 2
    assert "pip install liger-kernel" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["rewrd"], "Did you mean reward?"),
        ([], "required: command"),
        (["sft"], "Pass --model and --train_data"),
        (["score", "--modle", "m", "--data", "d"], "Did you mean --model?"),
        (["export", "--model", "m", "--output-dir", "o", "--dtype", "bf16"], "Did you mean bfloat16?"),
        (["check", "--task", "sft", "--model", "nowhere", "--data", "d"], "There is no model nowhere"),
        (["export", "--model", "nowhere", "--output_dir", "o"], "There is no model nowhere"),
    ],
)
def test_every_command_names_a_mistake_in_one_line(flags, message, capsys):
    assert main(flags) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_a_commands_own_options_first(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help" if command in ("score", "check", "export") else "--help_all"])
    flags = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("  --")]
    assert "--model" in flags[:3]
    if command not in ("score", "check", "export"):
        stock = {f"--{each.name}" for each in fields(transformers.TrainingArguments) if each.init}
        assert stock <= {*flags}
        assert flags.index("--max_length") < flags.index("--learning_rate")
    if command == "ppo":
        assert flags.index("--reward_funcs") < flags.index("--kl_coef") < flags.index("--max_length")


def test_the_short_help_describes_our_options_and_names_the_rare_ones_of_transformers(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["grpo", "--help"])
    described, _, named = capsys.readouterr().out.partition("other options of transformers")
    flags = {line.split()[0][2:] for line in described.splitlines() if line.startswith("  --")}
    rest = {each.name for each in (*fields(GRPOArguments), *fields(TrainingInputs)) if each.init} - flags
    assert "learning_rate" in flags
    assert "adam_beta2" in rest <= {each.name for each in fields(transformers.Seq2SeqTrainingArguments)}
    assert rest == set(named.partition(":")[2].partition("--help_all")[0].replace(",", " ").split())


@pytest.mark.launch
@pytest.mark.parametrize("flags", [["--help"], ["check", "--help"], ["score", "--help"], ["export", "--help"]])
def test_help_imports_neither_torch_nor_transformers(flags):
    script = "import sys, atexit; atexit.register(lambda: print(bool({'torch', 'transformers'} & {*sys.modules})))"
    output = launching.run("-c", f"{script}; from hf_rlhf_trainers.cli import main; main({flags})")
    assert output.endswith("False\n")


def test_a_feature_whose_extra_is_missing_says_so(monkeypatch, capsys, notices):
    for library in ("bitsandbytes", "matplotlib"):
        monkeypatch.setitem(sys.modules, library, None)
    assert commands.train("sft", "--load_in_4bit", "--lora_rank", 2) == 2
    assert "pip install bitsandbytes" in capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "deepspeed", None)
        assert commands.train("sft", "--deepspeed", "zero2.json") == 2
    assert "pip install deepspeed" in capsys.readouterr().err
    assert commands.train("sft") == 0
    assert ["hf-rlhf-trainers[plots]" in notice for notice in notices()] == [True]
    assert not list(Path("out").glob("*.png"))


def test_model_init_kwargs_load_a_named_model_and_are_refused_for_a_live_one():
    args = tiny.arguments(SFTArguments, model_init_kwargs='{"dtype": "bfloat16", "attn_implementation": "eager"}')
    model = hf_rlhf_trainers.SFTTrainer(tiny.saved(tiny.language_model()), args).model
    assert (str(model.dtype), model.config._attn_implementation) == ("torch.bfloat16", "eager")
    with pytest.raises(ValueError, match="given by its name"):
        hf_rlhf_trainers.SFTTrainer(model, args)
    with pytest.raises(ValueError, match="must not hold a token"):
        hf_rlhf_trainers.SFTTrainer("base", tiny.arguments(SFTArguments, model_init_kwargs={"token": "secret"}))
