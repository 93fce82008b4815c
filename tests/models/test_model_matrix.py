"""Every way of training a model with a value head, on a causal model and on an encoder-decoder."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from peft import PeftModel, PrefixTuningConfig, PromptEncoderConfig, PromptTuningConfig
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from hf_rlhf_trainers import (
    AutoModelForCausalLMWithILQLHeads,
    AutoModelForCausalLMWithValueHead,
    AutoModelForSeq2SeqLMWithILQLHeads,
    AutoModelForSeq2SeqLMWithValueHead,
    SFTTrainer,
)
from hf_rlhf_trainers.models.quantization import keep_4bit_layout

from .. import online, tiny

METHODS = {
    "full": {},
    "top_layers": {"num_layers_unfrozen": 1},
    "lora": {"peft_config": tiny.lora()},
    "prompt": {"peft_config": PromptTuningConfig(num_virtual_tokens=3)},
    "prefix": {"peft_config": PrefixTuningConfig(num_virtual_tokens=3)},
    "modules_to_save": {"peft_config": tiny.lora(modules_to_save=["norm", "final_layer_norm"])},
    "4bit": {"peft_config": tiny.lora(), "load_in_4bit": True},
    "8bit": {"peft_config": tiny.lora(), "load_in_8bit": True},
}
ADAPTERS = [method for method, options in METHODS.items() if "peft_config" in options]
# Prompt learning with a module of its own, and prompts that a network makes, which peft does not save.
CAUSAL_ONLY = {
    "prompt_and_module": {"peft_config": PromptTuningConfig(num_virtual_tokens=3, modules_to_save=["norm"])},
    "p_tuning": {"peft_config": PromptEncoderConfig(num_virtual_tokens=3, encoder_hidden_size=8)},
}


@dataclass
class Cell:
    kind: str
    method: str

    def __str__(self):
        return f"{self.kind}-{self.method}"

    @property
    def model_class(self):
        return AutoModelForSeq2SeqLMWithValueHead if self.kind == "t5" else AutoModelForCausalLMWithValueHead

    @property
    def stock_class(self):
        return AutoModelForSeq2SeqLM if self.kind == "t5" else AutoModelForCausalLM

    @property
    def batch(self):
        batch = tiny.padded(tiny.branching_rows()[:3])
        return batch | ({"decoder_input_ids": batch["input_ids"][:, :5]} if self.kind == "t5" else {})

    def build(self, **overrides):
        # Tied embeddings, and more of them than the adapter has numbers.
        base = tiny.saved(tiny.language_model(self.kind, tie_word_embeddings=True, vocab_size=2000))
        return self.model_class.from_pretrained(base, **(METHODS | CAUSAL_ONLY)[self.method] | overrides)

    def base_logits(self):
        """From the stock class, quantised as the cell is."""
        quantization = getattr(self.build().config, "quantization_config", None)
        stock = self.stock_class.from_pretrained(
            "base", **{"quantization_config": quantization} if quantization else {}
        )
        keep_4bit_layout(stock)
        return stock(**self.batch).logits

    def step(self, model):
        output = model.train()(**self.batch)
        optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.1)
        (output.logits[..., 7].sin().mean() + (output.value - 1).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return model.eval()

    def should_train(self, name):
        if name.startswith(("v_head.", "reference.")):
            return name.startswith("v_head.")
        top = ".decoder.block.1." if self.kind == "t5" else ".layers.1."
        return {"full": True, "top_layers": top in name}.get(self.method, ".default" in name)

    def outputs(self, model):
        prompts = tiny.padded(tiny.branching_rows()[:3], "left")
        output = model(**self.batch)
        return output.logits, output.value, model.generate(**prompts, max_new_tokens=4, do_sample=False)


def cells(methods):
    causal_only = [Cell("llama", method) for method in CAUSAL_ONLY]
    chosen = [Cell(kind, method) for kind in ("llama", "t5") for method in methods] + causal_only
    return pytest.mark.parametrize("cell", chosen, ids=str)


@cells(METHODS)
def test_a_step_changes_exactly_the_parameters_that_it_should(cell):
    model = cell.build()
    before = tiny.weights(model)
    after = tiny.weights(cell.step(model))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == set(filter(cell.should_train, before))
    assert any(name.startswith("pretrained_model.") for name in changed)


@cells(ADAPTERS)
def test_turning_the_adapter_off_restores_the_first_logits_and_turning_it_on_undoes_that(cell):
    first, model = cell.base_logits(), cell.step(cell.build())
    trained = model(**cell.batch).logits
    assert not torch.allclose(trained, first, atol=1e-3)
    torch.testing.assert_close(model.forward_hydra(**cell.batch).logits, first)
    if cell.method != "prompt_and_module":  # peft's own switch forgets that module.
        with model.pretrained_model.disable_adapter():
            torch.testing.assert_close(model(**cell.batch).logits, first)
    torch.testing.assert_close(model(**cell.batch).logits, trained, rtol=0, atol=0)
    assert all(each.requires_grad == cell.should_train(name) for name, each in model.named_parameters())


@cells(["top_layers", *ADAPTERS])
def test_the_reference_never_moves(cell):
    first, model = cell.base_logits(), cell.step(cell.build())
    model.save_pretrained("saved")
    reloaded = cell.step(cell.model_class.from_pretrained("saved"))
    for each in (model, reloaded):
        both = each(**cell.batch, with_reference=True)
        assert not torch.allclose(both.logits, first, atol=1e-3)
        torch.testing.assert_close(both.reference_logits, first)
        torch.testing.assert_close(each.forward_hydra(**cell.batch).logits, first)


@pytest.mark.parametrize("cell", [Cell("llama", "full"), Cell("t5", "full")], ids=str)
def test_a_model_that_trains_whole_says_that_it_has_no_reference(cell):
    with pytest.raises(ValueError, match=r"no reference.*num_layers_unfrozen"):
        cell.build().forward_hydra(**cell.batch)


@cells(METHODS)
def test_a_reload_gives_the_same_logits_values_and_generations(cell):
    model = cell.step(cell.build())
    model.save_pretrained("saved")
    torch.manual_seed(99)
    reloaded = cell.model_class.from_pretrained("saved")
    torch.testing.assert_close(cell.outputs(reloaded), cell.outputs(model), rtol=0, atol=0)
    assert tiny.current_gradients(reloaded).keys() == tiny.current_gradients(model).keys()


@cells([method for method in METHODS if "bit" not in method])
def test_the_stock_classes_open_the_folder(cell):
    model = cell.step(cell.build())
    model.save_pretrained("saved")
    if "peft_config" in (METHODS | CAUSAL_ONLY)[cell.method]:
        stock = PeftModel.from_pretrained(cell.stock_class.from_pretrained("base"), "saved")
    else:
        stock = cell.stock_class.from_pretrained("saved")
    ours = model(**cell.batch).logits
    torch.testing.assert_close(stock(**cell.batch).logits[:, -ours.shape[1] :], ours)


@cells(ADAPTERS)
def test_an_adapters_checkpoint_holds_only_the_adapter_and_the_head(cell):
    cell.step(cell.build()).save_pretrained("saved")
    size = sum(file.stat().st_size for file in Path("saved").rglob("*"))
    assert size < Path("base/model.safetensors").stat().st_size / 8
    assert {"adapter_model.safetensors", "value_head.safetensors"} <= {file.name for file in Path("saved").iterdir()}


@cells(METHODS)
def test_generation_streams(cell):
    class Streamer:
        def __init__(self):
            self.tokens, self.ended = [], False

        def put(self, tokens):
            self.tokens += tokens.flatten().tolist()

        def end(self):
            self.ended = True

    streamer, ids = Streamer(), torch.tensor([[5, 6, 7]])
    output = cell.build().generate(ids, max_new_tokens=4, min_new_tokens=4, streamer=streamer)
    assert (streamer.tokens, streamer.ended) == (output[0].tolist(), True)


@cells(METHODS)
def test_four_steps_of_a_trainer_equal_two_and_a_resume_and_two(cell):
    def trainer(output_dir):
        args = tiny.arguments(output_dir=output_dir, save_strategy="steps", save_steps=2, max_steps=4)
        return SFTTrainer(cell.build(), args, train_dataset=tiny.completions(), processing_class=tiny.tokenizer())

    whole, resumed = trainer("out"), trainer("resumed")
    whole.train()
    with torch.no_grad():
        for weight in (*resumed.model.v_head.parameters(), *resumed.model.reference.parameters()):
            weight.add_(1)
    resumed.train(resume_from_checkpoint="out/checkpoint-2")
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), rtol=0, atol=0)
    assert tiny.logged(resumed) == tiny.logged(whole)


def changed_by_training(trainer):
    before = tiny.weights(trainer.model)
    trainer.train()
    return {name for name, weight in tiny.weights(trainer.model).items() if not torch.equal(weight, before[name])}


@cells(METHODS)
def test_ppo_starts_at_its_reference_trains_what_it_should_and_resumes(cell):
    def trainer(output_dir):
        torch.manual_seed(0)
        settings = {
            "save_strategy": "steps",
            "save_steps": 1,
            "num_ppo_epochs": 2,
            "max_steps": 3,
            "learning_rate": 1e-2,
        }
        return online.ppo(online.stopping(cell.build()), output_dir=output_dir, **settings)

    changed = changed_by_training(whole := trainer("out"))
    assert changed == {
        name for name in tiny.weights(whole.model) if cell.should_train(name) and "companions" not in name
    }
    assert (tiny.logged(whole, "ratio")[0], tiny.logged(whole, "kl")[2] != 0) == (pytest.approx(1, abs=1e-3), True)
    if cell.method in ("full", "top_layers"):  # The adapters here start away from their base.
        assert tiny.logged(whole, "kl")[0] == pytest.approx(0, abs=1e-5)
    (resumed := trainer("resumed")).train(resume_from_checkpoint="out/checkpoint-1")
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), rtol=0, atol=0)


@cells([method for method in ADAPTERS if method != "8bit"])  # LLM.int8() picks its outliers from a whole batch.
def test_padding_changes_no_sample(cell):
    def completions(batch_size):
        trainer = online.ppo(model, per_device_eval_batch_size=batch_size, temperature=0.1)
        return [row["predict"] for row in trainer.predict(online.PROMPTS[:4]).rows]

    model = online.stopping(cell.build())
    assert completions(4) == completions(1)


@cells(["full", *ADAPTERS])
def test_ilql_trains_what_it_should_resumes_and_reloads(cell):
    model_class = AutoModelForSeq2SeqLMWithILQLHeads if cell.kind == "t5" else AutoModelForCausalLMWithILQLHeads

    def trainer(output_dir):
        torch.manual_seed(0)
        model = model_class.from_pretrained(online.base(cell.kind), **(METHODS | CAUSAL_ONLY)[cell.method])
        return online.ilql(model, output_dir=output_dir, save_strategy="steps", save_steps=1, max_steps=2)

    changed = changed_by_training(whole := trainer("out"))
    assert changed == {
        name for name in tiny.weights(whole.model) if cell.should_train(name) or name.startswith("ilql_")
    }
    (resumed := trainer("resumed")).train(resume_from_checkpoint="out/checkpoint-1")
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), rtol=0, atol=0)
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    models = (model_class.from_pretrained("out/checkpoint-2"), whole.model)
    torch.testing.assert_close(*(model.generate(torch.tensor([[5, 6, 7]]), **options).logits for model in models))
