"""Whole runs on a GPU, against the same runs on the CPU or on the plain path."""

import warnings
from functools import partial

import torch
from transformers.models.llama import modeling_llama

from hf_rlhf_trainers import RewardModel, RewardScorer

from .. import online, tiny
from ..gpu_checks import (
    DEVICE,
    ON_DEVICE,
    assert_close,
    assert_quiet,
    assert_relative_error,
    gpu_test,
    skip_without,
    skip_without_gpu,
)
from ..online import reward, sft


def predictions(model, options, **settings):
    options = {"compute_metrics": lambda _: {}, **options}  # ROUGE and BLEU need further libraries.
    return sft(model, options, predict_with_generate=True, max_new_tokens=5, **settings)


RUNS = {
    "sft": sft,
    "predictions": predictions,
    "reward": reward,
    "dpo": online.dpo,
    "precomputed": lambda *given, **settings: online.dpo(*given, precompute_ref_log_probs=True, **settings),
    "grpo": lambda *given, **settings: online.grpo(*given, beta=0.1, num_iterations=2, **settings),
    "ppo": online.ppo,
    "critic": lambda model, options, **settings: online.ppo(model, {"value_model": model, **options}, **settings),
    "ilql": online.ilql,
}
SGD = {"optim": "sgd", "learning_rate": 0.01}  # Adam would turn the rounding of a tiny gradient into a whole step.
MAIN_RUNS, TRAINED, HALF = ["sft", "reward", "dpo", "grpo"], ["full", "lora"], ["bf16", "fp16"]


def adapter(trained, **options):
    return {"peft_config": tiny.lora(**options) if trained == "lora" else None}


def losses_and_norms(trainer):
    trainer.train()
    return [*tiny.logged(trainer), *tiny.logged(trainer, "grad_norm")]


@gpu_test(option=["torch_compile", "use_liger_kernel"], run=["sft", "dpo"])
def test_a_compiled_or_a_liger_model_trains_alike_on_the_fast_path(option, run, notices):
    settings = {option: True, "tf32": False}  # `torch_compile` would turn TF32 on for the whole process.
    if option == "use_liger_kernel":
        skip_without_gpu()
        skip_without("liger_kernel")
    elif DEVICE == "cpu":
        settings["torch_compile_backend"] = "eager"  # A rehearsal need not wait for a C++ compiler.
    expected = losses_and_norms(RUNS[run](online.base(), **SGD, **ON_DEVICE))
    originals = dict(vars(modeling_llama))
    try:
        found = losses_and_norms(trainer := RUNS[run]("base", **settings, **SGD, **ON_DEVICE))
    finally:  # Liger replaces some names for good. Those that the compiler adds must stay.
        vars(modeling_llama).update(originals)
    assert trainer.compute_path.fast, trainer.compute_path
    assert_close(found, expected, rtol=5e-3)
    assert_quiet(notices)


@gpu_test(run=RUNS, kind=["llama", "t5"], trained=TRAINED)
def test_training_and_evaluation_equal_the_cpus(run, kind, trained):
    results = []
    for device in ({}, ON_DEVICE):
        trainer = RUNS[run](online.base(kind), adapter(trained), **SGD, **device)
        results.append([*losses_and_norms(trainer), trainer.evaluate()["eval_loss"]])
    assert next(trainer.model.parameters()).device.type == DEVICE
    assert_close(results[1], results[0], rtol=5e-3, atol=1e-4)


@gpu_test(run=["sft", "reward", "dpo", "ilql"], precision=HALF, trained=TRAINED)
def test_half_precision_gives_the_plain_paths_losses(run, precision, trained, notices):
    losses = []
    for fast in (False, True):
        settings = {precision: True, "fast_path": fast, "gradient_checkpointing": True, **SGD, **ON_DEVICE}
        (trainer := RUNS[run](online.base(), adapter(trained), **settings)).train()
        losses.append(tiny.logged(trainer))
    assert trainer.compute_path.fast, trainer.compute_path
    assert_close(losses[1], losses[0], rtol=0.02)
    assert not [notice for notice in notices() if "kernel" in notice], notices()


@gpu_test(run=["grpo", "ppo", "critic"], precision=HALF, trained=TRAINED)
def test_in_half_precision_a_first_update_is_of_the_policy_that_sampled(run, precision, trained):
    options = adapter(trained, init_lora_weights=True)
    (trainer := RUNS[run](online.base(), options, **{precision: True}, **ON_DEVICE)).train()
    first = trainer.state.log_history[0]
    assert trainer.compute_path.fast, trainer.compute_path
    assert_close([first["clip_fraction"], first["update_kl"], first["kl"]], [0, 0, 0], atol=1e-4)


@gpu_test(run=RUNS)
def test_a_resumed_run_equals_an_uninterrupted_one(run):
    settings = {"bf16": True, "save_strategy": "steps", "save_steps": 3, **SGD, **ON_DEVICE}
    (whole := RUNS[run](online.base(), {}, **settings)).train()
    (resumed := RUNS[run]("base", {}, **settings)).train("out/checkpoint-3")
    assert_relative_error(tiny.weights(resumed.model), tiny.weights(whole.model), below=1e-5)


@gpu_test(bits=[None, 4, 8])
def test_a_saved_reward_model_scores_as_it_did_in_training(bits):
    if bits:
        skip_without("bitsandbytes")
    model = RewardModel.from_backbone(online.base(), lora_rank=2, **({f"load_in_{bits}bit": True} if bits else {}))
    (trainer := reward(model, learning_rate=1e-2, **ON_DEVICE)).train()
    trainer.save_model()
    texts = [row["prompt"] + row["chosen"] for row in tiny.pairs(4)]
    expected = [row["score"] for row in trainer.predict([{"text": text} for text in texts]).rows]
    scorer = RewardScorer.from_pretrained("out")
    assert scorer.model.device.type == DEVICE
    assert_close(scorer(texts), expected, atol=0.03)


@gpu_test(option=["max_tokens_per_forward", "activation_offloading"], run=MAIN_RUNS)
def test_saving_memory_changes_no_loss(option, run):
    setting = {option: 32 if option == "max_tokens_per_forward" else True}  # Less than any batch has.
    expected = losses_and_norms(RUNS[run](online.base(), **SGD, **ON_DEVICE))
    found = losses_and_norms(trainer := RUNS[run]("base", **setting, **SGD, **ON_DEVICE))
    assert trainer.compute_path.fast, trainer.compute_path
    assert_close(found, expected, rtol=5e-3, atol=1e-4)


@gpu_test(run=MAIN_RUNS)
def test_logs_give_the_speed_the_saving_and_the_memory(run):
    (trainer := RUNS[run](online.base(), bf16=True, **ON_DEVICE)).train()
    for name in ["tokens_per_second", "tokens_saved", *["peak_memory_gb"] * (DEVICE == "cuda")]:
        values = tiny.logged(trainer, name)
        assert len(values) == len(tiny.logged(trainer)) and min(values) > 0, (name, values)


@gpu_test(bf16=[False, True])
def test_fp32_on_a_gpu_that_has_bf16_gets_one_warning(bf16, notices):
    sft(online.base(), bf16=bf16, **ON_DEVICE).train()
    has_bf16 = DEVICE == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    assert sum("bf16=True" in notice for notice in notices()) == (has_bf16 and not bf16), notices()


def waits_for_the_device(function):
    """The place of each wait."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]


@gpu_test(run=MAIN_RUNS, rows=[4, 12])
def test_a_micro_batch_waits_for_the_device_at_most_twice(run, rows):
    def micro_batch():
        (batch,), count = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 1, trainer.args.device)
        return partial(trainer.training_step, trainer.model_wrapped, batch, count)

    trainer = RUNS[run](online.base(), per_device_train_batch_size=rows, bf16=True, **ON_DEVICE)
    trainer.train()  # Its first step tests the model and the kernels.
    micro_batch()()
    skip_without_gpu()
    assert len(waits_for_the_device(torch.ones((), device=DEVICE).item)) == 1, "waits are not being counted"
    waits = waits_for_the_device(micro_batch())  # A new batch, of which nothing is known yet.
    assert len(waits) <= 2, waits
