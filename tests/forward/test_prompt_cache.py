"""Generation that starts from a packed pass gives what each prompt gives alone, and computes no prompt twice."""

import pytest
import torch
import transformers

from hf_rlhf_trainers import AutoModelForCausalLMWithValueHead, SFTArguments, SFTTrainer
from hf_rlhf_trainers.forward.prompt_cache import PromptCache
from hf_rlhf_trainers.rollouts.generation import complete

from .. import tiny

PROMPTS = [*tiny.branching_rows(), [77]]
ROWS = [{"input_ids": [*ids, 8, 9], "labels": [-100] * len(ids) + [8, 9]} for ids in PROMPTS]
CPU = torch.device("cpu")


def endless(kind="llama", **config):
    model = tiny.language_model(kind, **config).eval()
    model.generation_config.eos_token_id = None
    return model


def alone(model, prompts=PROMPTS, max_new_tokens=5, **options):
    inputs = ({"input_ids": torch.tensor([ids]), "max_new_tokens": max_new_tokens, **options} for ids in prompts)
    return [model.generate(**each)[0, -max_new_tokens:].tolist() for each in inputs]


def predicting(model, trainer_class=SFTTrainer, peft_config=None, **settings):
    settings = {"predict_with_generate": True, "max_new_tokens": 5, "per_device_eval_batch_size": 8, **settings}
    trainer = trainer_class(model, tiny.arguments(SFTArguments, **settings), peft_config=peft_config)
    assert trainer.compute_path.fast
    return trainer


def watch(model):
    """The shapes of the token ids that `model` is given from now on."""
    shapes = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: shapes.append(tuple(inputs[0].shape)))
    return shapes


def distinct(rows):
    return len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})


@pytest.mark.parametrize("kind", [*tiny.PACKABLE, "gemma3_text"])
@pytest.mark.parametrize("labelled", [True, False])
def test_each_distinct_token_of_the_prompts_is_computed_once(kind, labelled):
    trainer = predicting(endless(kind))
    expected, shapes = alone(trainer.model), watch(trainer.model)
    assert (
        trainer.predict(ROWS if labelled else [{"input_ids": ids} for ids in PROMPTS]).predictions.tolist() == expected
    )
    first = distinct([row["input_ids"] for row in ROWS] if labelled else PROMPTS)
    assert shapes == [(1, first), *[(len(ROWS), 1)] * 5]


@pytest.mark.parametrize("variant", ["lora", "value head"])
def test_so_it_is_inside_a_wrapper(variant):
    model = endless() if variant == "lora" else AutoModelForCausalLMWithValueHead.from_pretrained(endless())
    trainer = predicting(model, peft_config=tiny.lora() if variant == "lora" else None)
    expected, shapes = alone(trainer.model.eval()), watch(trainer.model)
    assert (trainer.predict(ROWS).predictions.tolist(), len(shapes)) == (expected, 1 + 5)


def test_a_completion_may_outgrow_the_spare_room():
    model = endless()
    found = complete(model, PROMPTS, CPU, prefill=PromptCache(model), max_new_tokens=80)
    assert found == alone(model, max_new_tokens=80)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"cache_implementation": "static"}, {"use_cache": False}])
@pytest.mark.parametrize("in_config", [True, False])
def test_options_that_need_another_cache_keep_it(options, in_config):
    model = endless()
    expected = alone(model, **options)
    model.generation_config.update(**options if in_config else {})
    assert predicting(model).predict(ROWS, **{} if in_config else options).predictions.tolist() == expected


def test_a_pass_over_other_tokens_is_not_used():
    model = endless()
    cache, rows = PromptCache(model), [*PROMPTS[1:], PROMPTS[0][:20] + PROMPTS[1]]
    trainer, batch = predicting(model), tiny.padded([row for row in rows if row != PROMPTS[0]])
    with torch.no_grad(), cache.filling(trainer.runner):
        trainer.compute_loss(
            model, {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}
        )
    assert trainer.compute_path.fast
    assert complete(model, PROMPTS, CPU, prefill=cache, max_new_tokens=5) == alone(model)


@pytest.mark.parametrize("adapter_first", [True, False])
def test_nor_is_a_pass_with_other_weights(adapter_first):
    class AgainstBase(SFTTrainer):
        def compute_loss(self, model, inputs, **options):
            first = super().compute_loss(model, inputs, **options) if adapter_first else None
            with self.model.disable_adapter():
                base = super().compute_loss(model, inputs, **options)
            return (first or super().compute_loss(model, inputs, **options)) - base

    trainer = predicting(endless(), AgainstBase, tiny.lora())
    assert trainer.predict(ROWS).predictions.tolist() == alone(trainer.model)


def test_nor_is_a_pass_in_which_long_answers_rescaled_the_positions():
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 40, "factor": 3.2}
    model = endless(rope_parameters=rope | {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4})
    rows = [{"input_ids": ids + [9] * 40, "labels": [-100] * len(ids) + [9] * 40} for ids in PROMPTS]
    assert predicting(model).predict(rows).predictions.tolist() == alone(model)
    just_over = [(PROMPTS[0] * 2)[:41]]
    assert complete(model, just_over, CPU, prefill=PromptCache(model), max_new_tokens=5) == alone(model, just_over)


def test_a_model_that_remembers_its_positions_between_calls():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text = {**tiny.CONFIGS["llama"], "vocab_size": tiny.VOCABULARY, "initializer_range": 0.1, "rope_parameters": rope}
    vision = {"depth": 1, "embed_dim": 8, "hidden_size": 32, "num_heads": 1}
    config = transformers.Qwen2VLConfig(
        text_config=text | {"bos_token_id": 1, "eos_token_id": None}, vision_config=vision
    )
    trainer = predicting(transformers.Qwen2VLForConditionalGeneration(config), per_device_eval_batch_size=5)
    assert trainer.predict(ROWS).predictions.tolist() == alone(trainer.model)


def test_a_cache_that_generation_cannot_use_is_not_filled(monkeypatch):
    monkeypatch.setattr(PromptCache, "filling", None)
    trainer = predicting(endless())
    assert trainer.predict(ROWS, num_beams=2).predictions.tolist() == alone(trainer.model, num_beams=2)


def test_the_hybrid_cache_of_older_configs_is_the_usual_one():
    trainer = predicting(endless("gemma3_text"))
    trainer.model.generation_config.cache_implementation = "hybrid"
    expected, shapes = alone(trainer.model), watch(trainer.model)
    assert (trainer.predict(ROWS).predictions.tolist(), shapes[1:]) == (expected, [(len(ROWS), 1)] * 5)


def test_nor_is_a_pass_under_an_autocast_that_generation_lacks():
    trainer = predicting(endless(), peft_config=tiny.lora(), bf16=True)
    assert trainer.predict(ROWS).predictions.tolist() == alone(trainer.model)
    assert hasattr(trainer.model, "_original_forward")


def test_a_model_without_an_adapter_generates_under_that_autocast_too():
    trainer = predicting(endless(), bf16=True)
    shapes, found = watch(trainer.model), trainer.predict(ROWS).predictions.tolist()
    assert len(shapes) == 1 + 5
    assert sum(a == b for a, b in zip(found, alone(trainer.model), strict=True)) >= 6  # Rounding may turn a close call.


@pytest.mark.parametrize("generate", [True, False])
def test_evaluation_makes_no_logits_for_prompts_or_padding(generate):
    trainer, sizes = predicting(endless(), predict_with_generate=generate), []
    trainer.model.lm_head.register_forward_hook(lambda _, __, output: sizes.append(output.numel()))
    assert trainer.evaluate(ROWS)["eval_loss"] > 0
    assert 0 < max(sizes) <= len(ROWS) * tiny.VOCABULARY
