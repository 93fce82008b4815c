"""What each rank checks of sharded models, beyond a whole run. The reference is the same model, unsharded."""

import pytest
import torch
import transformers
from accelerate import ParallelismConfig
from accelerate.utils import DeepSpeedSequenceParallelConfig
from datasets import Dataset
from peft import PromptTuningConfig
from torch import distributed
from transformers.integrations import is_deepspeed_zero3_enabled

from hf_rlhf_trainers import (
    AutoModelForCausalLMWithValueHead,
    CriticModel,
    RewardArguments,
    RewardModel,
    RewardScorer,
    RewardTrainer,
    SFTArguments,
    SFTTrainer,
)
from hf_rlhf_trainers.distributed.sharding import loading_with
from hf_rlhf_trainers.models.loading import load_language_model

from .. import tiny
from . import backends

Causal = AutoModelForCausalLMWithValueHead
IDS = torch.tensor([[5, 6, 7, 8]])


def prepare():
    tiny.saved(tiny.language_model())
    tiny.saved(tiny.language_model("gpt2", n_positions=24), "short")
    tiny.saved(Causal.from_pretrained("base", peft_config=tiny.lora(modules_to_save=["norm"])), "policy")
    Causal.from_pretrained("base", num_layers_unfrozen=1).save_pretrained("top", only_trainable=True)
    tiny.tokenizer().save_pretrained("top")
    tiny.saved(RewardModel.from_backbone("base", peft_config=tiny.lora()), "reward")
    SFTTrainer("base", tiny.arguments(max_steps=1, save_strategy="epoch"), train_dataset=tiny.completions()).train()
    template = tiny.CHATML.replace("<|end|>", "<|stop|>")
    tiny.tokenizer(chat_template=template, extra_special_tokens=["<|stop|>"]).save_pretrained("template")


def unsharded(load, *arguments, **options):
    with loading_with(None), pytest.MonkeyPatch.context() as patch:
        patch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "false")
        return load(*arguments, **options)


def in_an_engine(model):
    import deepspeed

    config = {
        "zero_optimization": backends.deepspeed_config(3)["zero_optimization"],
        "train_micro_batch_size_per_gpu": 1,
    }
    assert all(weight.numel() == 0 for weight in model.get_input_embeddings().parameters())
    return deepspeed.initialize(model=model.eval(), config=config)[0]


@torch.no_grad()
def models_load_sharded_outside_a_trainer(_backend):
    config = {
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
        "train_micro_batch_size_per_gpu": 1,
    }
    with loading_with(None):
        for model_class, folder in (
            (RewardModel, "reward"),
            (CriticModel, "policy"),
            (Causal, "policy"),
            (Causal, "top"),
        ):
            model = model_class.from_pretrained(folder, deepspeed=config)
            assert not is_deepspeed_zero3_enabled()
            options = {"with_reference": True, "use_cache": False} if model_class is Causal else {}
            expected = model_class.from_pretrained(folder)(IDS, **options)
            torch.testing.assert_close(in_an_engine(model)(IDS, **options), expected)

        torch.manual_seed(distributed.get_rank())
        model = RewardModel.from_backbone("base", deepspeed=config, peft_config=tiny.lora())
        both = [{}, {}]
        distributed.all_gather_object(both, {name: each for name, each in tiny.weights(model).items() if each.numel()})
        first, second = both
        assert "score.weight" in first
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        engine = in_an_engine(model)
        model.save_pretrained("new")
        distributed.barrier()
        torch.testing.assert_close(RewardModel.from_pretrained("new")(IDS), engine(IDS))


def generation_keeps_ranks_in_step(backend):
    """The first rank's prompts nearly fill the context, so it generates row by row, and is the first to finish."""
    rows = [{"input_ids": list(range(5, 5 + length))} for length in (22, 3, 4, 4, 2)]
    for adapter in (None, tiny.lora()):
        args = backends.arguments(
            backend, SFTArguments, predict_with_generate=True, max_new_tokens=12, per_device_eval_batch_size=2
        )
        trainer = SFTTrainer("short", args, peft_config=adapter)
        found = trainer.predict(rows).predictions
        assert backends.holds_shards(trainer.model)
        trainer.save_model("generating")
        distributed.barrier()
        model = unsharded(load_language_model, "generating").eval()
        for row, tokens in zip(rows, found, strict=True):
            prompt, budget = torch.tensor([row["input_ids"]]), min(12, 24 - len(row["input_ids"]))
            expected = model.generate(input_ids=prompt, max_new_tokens=budget, synced_gpus=False)[0, prompt.shape[1] :]
            assert tokens[: len(expected)].tolist() == expected.tolist()
        distributed.barrier()


def only_one_rank_has_answers(backend):
    rows = [{"prompt": " the cat"}, {"prompt": " a dog", "completion": " ran"}, {"prompt": " a bird"}]
    args = backends.arguments(
        backend, SFTArguments, predict_with_generate=True, max_new_tokens=2, per_device_eval_batch_size=1
    )
    found = SFTTrainer("base", args).predict(rows).rows
    assert [(row["prompt"], row["perplexity"] is None) for row in found] == [
        (" the cat", True),
        (" a dog", False),
        (" a bird", True),
    ]


def only_one_rank_has_a_prompt(backend):
    args = backends.arguments(
        backend, SFTArguments, predict_with_generate=True, max_new_tokens=2, per_device_eval_batch_size=1
    )
    metrics = SFTTrainer("base", args).evaluate([{"text": " the cat sat"}, {"prompt": " a dog", "completion": " ran"}])
    assert {"eval_perplexity", "eval_rouge-1"} <= metrics.keys()


def streams_and_uneven_batches_give_every_row_once(backend, **settings):
    settings |= {"per_device_eval_batch_size": 2, "accelerator_config": {"even_batches": False}}
    rows, generating = tiny.pairs(5), {"predict_with_generate": True, "max_new_tokens": 2}
    rewards = RewardTrainer("reward", backends.arguments(backend, RewardArguments, **settings))
    language = SFTTrainer("base", backends.arguments(backend, SFTArguments, **settings, **generating))
    for trainer, given in ((rewards, rows), (language, tiny.completions(5))):
        found = trainer.predict(Dataset.from_list(given).to_iterable_dataset()).rows
        assert (len(found), found) == (5, trainer.predict(given).rows)
    assert language.accelerator.gather_for_metrics(["a"]) == ["a"] * (
        language.args.world_size // language.args.ring_attention_size
    )


def what_deepspeed_cannot_do_is_refused(backend):
    trainer = SFTTrainer("base", backends.arguments(backend, SFTArguments), train_dataset=tiny.completions())
    with pytest.raises(ValueError, match="saved without DeepSpeed or FSDP"):
        trainer.train(resume_from_checkpoint="out/checkpoint-1")
    trainer.evaluate(tiny.completions())
    with pytest.raises(RuntimeError, match="eval_on_start"):
        trainer.train()


def only_one_rank_needs_the_plain_path(backend):
    rows = [{"input_ids": [5, 6, 7, 8], "attention_mask": mask} for mask in ([1, 1, 1, 1], [1, 1, 0, 1])]
    args = backends.arguments(backend, SFTArguments, per_device_train_batch_size=1)
    trainer = SFTTrainer("base", args, train_dataset=rows, peft_config=tiny.lora(target_modules=["lm_head", "q_proj"]))
    assert trainer.train().training_loss > 1
    assert not trainer.compute_path.fast


def a_new_head_and_new_tokens_are_learnt_and_saved(backend):
    messages = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog"}]
    rows = [{"prompt": messages[:1], "chosen": messages[1:], "rejected": [{"role": "assistant", "content": "mat"}]}] * 4
    for adapter in (None, tiny.lora()):
        args = backends.arguments(backend, RewardArguments, chat_template_path="template", learning_rate=1e-2)
        trainer = RewardTrainer("base", args, train_dataset=rows, peft_config=adapter)
        trainer.train()
        trainer.save_model("grown")
        expected = trainer.predict(rows).predictions[0, 0]
        assert unsharded(RewardScorer.from_pretrained, "grown")([messages]) == pytest.approx([expected], abs=1e-5)
        distributed.barrier()


def trainable_parameters_go_on_training(backend):
    a_saved_adapter_goes_on_training_with_its_reference(backend, "top")


def a_saved_adapter_goes_on_training_with_its_reference(backend, source="policy"):
    args = backends.arguments(backend, SFTArguments, max_steps=1, learning_rate=0.1)
    (trainer := SFTTrainer(source, args, train_dataset=tiny.completions())).train()
    trainer.save_model("continued")
    distributed.barrier()
    before, after = (unsharded(Causal.from_pretrained, folder) for folder in (source, "continued"))
    assert not torch.allclose(before(IDS).logits, after(IDS).logits, atol=1e-3)
    torch.testing.assert_close(after.forward_hydra(IDS).logits, before.forward_hydra(IDS).logits)
    distributed.barrier()


def a_learnt_prompt_is_refused(backend):
    with pytest.raises(ValueError, match="prompt-learning adapter from sharded weights"):
        SFTTrainer(
            "base", backends.arguments(backend, SFTArguments), peft_config=PromptTuningConfig(num_virtual_tokens=2)
        )


def ulysses_trains_as_the_stock_class_or_is_refused(backend):
    def arguments(**settings):
        handler = DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True, sp_attn_implementation="sdpa")
        config = ParallelismConfig(sp_size=2, sp_backend="deepspeed", sp_handler=handler)
        settings |= {"per_device_train_batch_size": 1, "max_steps": 3, "train_sampling_strategy": "sequential"}
        return backends.arguments(
            backend, SFTArguments, parallelism_config=config, learning_rate=1e-2, adam_epsilon=1e-3, **settings
        )

    ids = torch.randint(5, tiny.VOCABULARY, (4, 8), generator=torch.Generator().manual_seed(0)).tolist()
    rows = [{"input_ids": row, "position_ids": list(range(8)), "labels": [-100] * 3 + row[3:]} for row in ids]
    args = arguments()
    trainer = SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained("base"), args, transformers.default_data_collator, rows
    )
    trainer.train()
    trainer.save_model("ulysses")
    trainer.args.per_device_eval_batch_size = 1
    evaluated = trainer.evaluate(rows)["eval_loss"]
    for settings in ({"neftune_noise_alpha": 5.0}, {"label_smoothing_factor": 0.1}):
        with pytest.raises(ValueError, match="ring_attention_size"):
            SFTTrainer("base", arguments(**settings))
    with pytest.raises(ValueError, match="ring_attention_size"):
        RewardTrainer("base", arguments())
    return rows, tiny.logged(trainer), evaluated


SHARDED = [
    generation_keeps_ranks_in_step,
    only_one_rank_has_answers,
    only_one_rank_has_a_prompt,
    only_one_rank_needs_the_plain_path,
    a_new_head_and_new_tokens_are_learnt_and_saved,
    a_saved_adapter_goes_on_training_with_its_reference,
    a_learnt_prompt_is_refused,
]
