"""What each rank checks of runs that go wrong on one of them, of models with towers, and of half precision."""

import itertools

import pytest
import torch
import transformers
from torch import distributed
from torch.distributed.fsdp import MixedPrecisionPolicy

import hf_rlhf_trainers as ours
from hf_rlhf_trainers.distributed.sharding import full_state_dict, local_part

from .. import commands, online, published, tiny
from ..spoiling import Spoiling, spoil_loss
from . import backends, sharding_jobs


def prepare():
    for kind in ("gemma4", "qwen3_5"):
        tiny.saved(online.stopping(published.model(kind)), kind)
    online.base(folder="stopping")


def build(backend, method, model="base", options=None, **settings):
    args = backends.arguments(backend, getattr(ours, f"{method}Arguments"), per_device_train_batch_size=2, **settings)
    options = {"train_dataset": commands.ROWS[method.lower()], **(options or {})}
    options |= {"reward_funcs": online.letters} if method in ("PPO", "GRPO") else {}
    return getattr(ours, f"{method}Trainer")(model, args, **options)


def one_ranks_bad_step_is_applied_on_none(backend, **settings):
    is_second = distributed.get_rank() == 1
    trainer = build(backend, "SFT", max_steps=9, weight_decay=0.1, gradient_accumulation_steps=2, **settings)
    trainer.add_callback(steps := Spoiling({2, 6, 7, 8} if is_second else ()))
    spoil_loss(trainer, {4} if is_second else ())
    with pytest.raises(RuntimeError, match="from step 6 to step 8"):
        trainer.train()
    assert steps.changed == [True, False, True, False, True, False, False]


def the_same_in_bf16(backend):
    one_ranks_bad_step_is_applied_on_none(backend, bf16=True, learning_rate=0.01)


def the_same_without_zero(backend):
    one_ranks_bad_step_is_applied_on_none("zero0")


def one_ranks_bad_shard_is_saved_by_none(backend):
    (trainer := build(backend, "SFT", max_steps=1)).train()
    if distributed.get_rank() == 1:
        local_part(trainer.model.lm_head.weight).view(-1)[0] = torch.nan
    with pytest.raises(RuntimeError, match=r"not finite: lm_head\.weight"):
        trainer.save_model("never")


def ranks_agree_on_the_models_test(backend):
    def leak(_norm, _inputs, states):
        return states + 0 * states.sum()  # It changes no number, but carries a NaN into every row.

    losses = []
    for method, leaks in itertools.product(["Reward", "DPO"], [False, True]):
        trainer = build(backend, method, "base" if method == "DPO" else "reward", max_steps=2)
        if leaks and distributed.get_rank() == 1:
            next(each for name, each in trainer.model.named_modules() if name.endswith(".norm")).register_forward_hook(
                leak
            )
        trainer.train()
        assert trainer.compute_path.strategy == ("shared_projections" if leaks else "packed")
        losses.append(tiny.logged(trainer))
    assert losses[1::2] == [pytest.approx(each, rel=1e-4) for each in losses[::2]]


def one_rank_may_compute_a_loss_alone(backend):
    trainer = build(backend, "SFT", max_steps=1)
    if distributed.get_rank() == 0:
        assert trainer.compute_loss(trainer.model, trainer.data_collator(tiny.tokenized(2))) > 0
    assert trainer.train().training_loss > 0


def towers_stay_as_they_are_and_the_run_resumes(backend, cells=(("gemma4", "SFT"), ("qwen3_5", "Reward"))):
    for kind, method in cells:
        settings = {"gradient_checkpointing": True, "weight_decay": 0.5, "learning_rate": 1e-2, "max_steps": 2}
        settings |= {"save_strategy": "steps", "save_steps": 1, "output_dir": f"towers-{kind}-{method}"}
        (whole := build(backend, method, kind, **settings)).train()
        (resumed := build(backend, method, kind, **settings)).train(f"{whole.args.output_dir}/checkpoint-1")
        torch.testing.assert_close(full_state_dict(resumed.model), full_state_dict(whole.model))
        load = transformers.AutoModelForImageTextToText.from_pretrained
        before, after = (
            sharding_jobs.unsharded(load, each) for each in (kind, f"{whole.args.output_dir}/checkpoint-2")
        )
        for (name, old), new in zip(before.model.named_parameters(), after.model.parameters(), strict=True):
            assert old.equal(new) == published.is_in_tower(name), name
        distributed.barrier()


def so_they_do_in_every_method(backend):
    cells = itertools.product(["gemma4", "qwen3_5"], ["SFT", "Reward", "DPO", "PPO", "ILQL"])
    towers_stay_as_they_are_and_the_run_resumes(backend, cells)


def numbers_for_the_loss_are_not_rounded_to_bf16(backend):
    sampling = {"bf16": True, "max_steps": 1, "max_completion_length": 5}
    for method, settings in (("PPO", {}), ("GRPO", {"num_generations": 2, "num_iterations": 2, "beta": 0.1})):
        (trainer := build(backend, method, "stopping", **sampling, **settings)).train()
        first = trainer.state.log_history[0]
        assert (first["ratio"], first["update_kl"], first["policy_loss"] * (method == "PPO")) == pytest.approx(
            (1, 0, 0), abs=1e-6
        )
    trainer = build(backend, "ILQL", bf16=True)
    batch = {"input_ids": torch.ones(1, 2, dtype=torch.long), "reward": torch.tensor([1.001])}
    assert trainer._prepare_inputs(batch)["reward"].item() == pytest.approx(1.001, abs=1e-6)


def fsdp_leaves_outputs_in_fp32_or_is_refused(backend):
    def record(outputs, labels, num_items_in_batch):
        assert outputs.log_probs.dtype == torch.float32
        assert not outputs.log_probs.equal(outputs.log_probs.bfloat16().float())
        return -outputs.logits.sum()

    build(backend, "DPO", options={"compute_loss_func": record}, bf16=True, max_steps=1).train()
    args = backends.arguments(backend, ours.DPOArguments, bf16=True)
    args.fsdp_plugin_args["mixed_precision_policy"] = MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=r"output_dtype is torch\.bfloat16"):
        ours.DPOTrainer("base", args)


_EVERYWHERE = [one_ranks_bad_step_is_applied_on_none, towers_stay_as_they_are_and_the_run_resumes]
_SHARDED = [*_EVERYWHERE, one_ranks_bad_shard_is_saved_by_none, ranks_agree_on_the_models_test]
JOBS = {
    "ddp": [*_EVERYWHERE, one_rank_may_compute_a_loss_alone, ranks_agree_on_the_models_test],
    "zero1": [the_same_in_bf16, the_same_without_zero],
    "zero2": [*_EVERYWHERE, numbers_for_the_loss_are_not_rounded_to_bf16],
    "zero3": [*_SHARDED, the_same_in_bf16],
    "fsdp2": [*_SHARDED, fsdp_leaves_outputs_in_fp32_or_is_refused],
}
