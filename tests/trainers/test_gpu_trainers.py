"""Whole runs on a GPU, against the same runs on the CPU or on the plain path."""

import copy
import warnings

import pytest
import torch
from transformers.models.llama import modeling_llama

from hf_rlhf_trainers import RewardModel, RewardScorer

from .. import online, tiny
from ..online import reward, sft

ON_GPU = {"use_cpu": False}
pytestmark = pytest.mark.skipif(torch.cuda.device_count() != 1, reason="needs exactly one visible GPU")


RUNS = {
    "sft": sft,
    "predictions": lambda *given, **settings: sft(*given, predict_with_generate=True, max_new_tokens=5, **settings),
    "reward": reward,
    "dpo": online.dpo,
    "precomputed": lambda *given, **settings: online.dpo(*given, precompute_ref_log_probs=True, **settings),
    "grpo": lambda *given, **settings: online.grpo(*given, beta=0.1, num_iterations=2, **settings),
    "ppo": online.ppo,
    "critic": lambda model, options, **settings: online.ppo(model, {"value_model": model, **options}, **settings),
    "ilql": online.ilql,
}
SGD = {"optim": "sgd", "learning_rate": 0.01}  # Adam would turn the rounding of a tiny gradient into a whole step.


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize("adapter", [None, tiny.lora()], ids=["full", "lora"])
def test_training_and_evaluation_equal_the_cpus(run, kind, adapter):
    results = []
    for device in ({}, ON_GPU):
        trainer = RUNS[run](online.base(kind), {"peft_config": copy.deepcopy(adapter)}, **SGD, **device)
        trainer.train()
        results.append([*tiny.logged(trainer), *tiny.logged(trainer, "grad_norm"), trainer.evaluate()["eval_loss"]])
    assert next(trainer.model.parameters()).device.type == trainer.args.device.type
    assert results[1] == pytest.approx(results[0], rel=5e-3, abs=1e-4)


@pytest.mark.parametrize("run", ["sft", "reward", "dpo", "ilql"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("adapter", [None, tiny.lora()], ids=["full", "lora"])
def test_half_precision_gives_the_plain_paths_losses(run, precision, adapter, notices):
    losses = []
    for fast in (False, True):
        settings = {precision: True, "fast_path": fast, "gradient_checkpointing": True, **SGD, **ON_GPU}
        (trainer := RUNS[run](online.base(), {"peft_config": copy.deepcopy(adapter)}, **settings)).train()
        losses.append(tiny.logged(trainer))
    assert trainer.compute_path.fast
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
    assert not [notice for notice in notices() if "kernel" in notice]


@pytest.mark.parametrize("run", ["grpo", "ppo", "critic"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("adapter", [None, {"r": 2, "target_modules": "all-linear"}], ids=["full", "lora"])
def test_in_half_precision_a_first_update_is_of_the_policy_that_sampled(run, precision, adapter):
    (trainer := RUNS[run](online.base(), {"peft_config": adapter}, **{precision: True}, **ON_GPU)).train()
    first = trainer.state.log_history[0]
    assert trainer.compute_path.fast
    assert (first["clip_fraction"], first["update_kl"], first["kl"]) == pytest.approx((0, 0, 0), abs=1e-4)


@pytest.mark.parametrize("run", RUNS)
def test_a_resumed_run_equals_an_uninterrupted_one(run):
    settings = {"bf16": True, "save_strategy": "steps", "save_steps": 3, **SGD, **ON_GPU}
    (whole := RUNS[run](online.base(), {}, **settings)).train()
    (resumed := RUNS[run]("base", {}, **settings)).train("out/checkpoint-3")
    assert tiny.relative_error(tiny.weights(resumed.model), tiny.weights(whole.model)) < 1e-5


@pytest.mark.parametrize("bits", [None, 4, 8])
def test_a_saved_reward_model_scores_as_it_did_in_training(bits):
    pytest.importorskip("bitsandbytes")
    model = RewardModel.from_backbone(online.base(), lora_rank=2, **({f"load_in_{bits}bit": True} if bits else {}))
    (trainer := reward(model, learning_rate=1e-2, **ON_GPU)).train()
    trainer.save_model()
    texts = [row["prompt"] + row["chosen"] for row in tiny.pairs(4)]
    expected = [row["score"] for row in trainer.predict([{"text": text} for text in texts]).rows]
    scorer = RewardScorer.from_pretrained("out")
    assert scorer.model.device.type == trainer.args.device.type
    assert scorer(texts) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("option", ["torch_compile", "use_liger_kernel"])
def test_a_compiled_or_a_liger_model_trains_alike_and_says_why_it_is_not_packed(option, notices, monkeypatch):
    if option == "use_liger_kernel":
        pytest.importorskip("liger_kernel")
        for name, value in vars(modeling_llama).items():  # Liger replaces some of them for good.
            monkeypatch.setattr(modeling_llama, name, value)
    (expected := sft(online.base(), max_steps=2, **ON_GPU)).train()
    (trainer := sft("base", max_steps=2, **{option: True}, **ON_GPU)).train()
    assert tiny.logged(trainer) == pytest.approx(tiny.logged(expected), rel=5e-3)
    assert [option in notice for notice in notices()] == [True]


@pytest.mark.parametrize("run", ["sft", "reward", "dpo"])
def test_a_larger_batch_waits_for_the_device_no_more_often(run):
    def waits(rows):
        trainer = RUNS[run](online.base(), per_device_train_batch_size=rows, bf16=True, **ON_GPU)
        batch, model = next(iter(trainer.get_train_dataloader())), trainer.model.train()
        with torch.autocast("cuda", torch.bfloat16), warnings.catch_warnings(record=True) as caught:
            trainer.compute_loss(model, batch)  # The test of the model.
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                trainer.compute_loss(model, batch).backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(warning.message) for warning in caught)

    assert 0 < waits(12) <= waits(3)
