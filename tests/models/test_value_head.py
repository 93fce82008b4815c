"""`ValueHead`, the models that carry it, and their references."""

import copy
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, GenerationConfig

from hf_rlhf_trainers import AutoModelForCausalLMWithValueHead as Causal
from hf_rlhf_trainers import AutoModelForSeq2SeqLMWithValueHead as Seq2Seq
from hf_rlhf_trainers import SFTTrainer, ValueHead

from .. import tiny

KINDS = [*tiny.PACKABLE, "granite", "gemma2", "gemma3_text", "llama4_text", "bloom", "mamba", "lfm2", "t5", "bart"]


def with_head(model, **options):
    return (Seq2Seq if model.config.is_encoder_decoder else Causal).from_pretrained(model, **options)


def batch_for(model):
    batch = tiny.padded(tiny.branching_rows()[:3])
    return batch | ({"decoder_input_ids": batch["input_ids"][:, :5]} if model.config.is_encoder_decoder else {})


def disturb(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.05 * weight.requires_grad)
    return model


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("training", [True, False])
def test_one_pass_gives_the_stock_logits_and_the_head_on_the_last_states(kind, training):
    stock = tiny.language_model(kind).train(training)
    model, batch = with_head(stock), batch_for(stock)
    labels = batch.get("decoder_input_ids", batch["input_ids"]).contiguous()
    expected, found = stock(**batch, labels=labels, output_hidden_states=True), model(**batch, labels=labels)
    states = (expected.get("decoder_hidden_states") or expected.hidden_states)[-1]
    torch.testing.assert_close((found.logits, found.loss), (expected.logits, expected.loss))
    torch.testing.assert_close(found.value, states @ model.v_head.summary.weight[0])
    torch.testing.assert_close(model(**batch, values_only=True)["value"], found.value)
    assert torch.equal(model(**batch, return_dict=False)[-1], found.value)


def test_no_layers_states_are_kept():
    model, states = with_head(tiny.language_model()), []
    for layer in model.pretrained_model.model.layers:
        layer.register_forward_hook(lambda _, __, output: states.append(weakref.ref(output)))
    with torch.no_grad():
        output = model(**batch_for(model))
    assert (output.hidden_states, [each() for each in states]) == (None, [None, None])


@pytest.mark.parametrize(
    ("head_type", "shapes"), [("linear", [(1, 16), (1,)]), ("mlp", [(32, 16), (32,), (1, 32), (1,)])]
)
def test_the_head_has_the_projected_width_and_a_zero_bias_and_reloads(head_type, shapes):
    model = Causal.from_config(tiny.config("opt"), value_head_type=head_type).eval()
    assert [each.shape for each in model.v_head.parameters()] == shapes
    assert not any(each.any() for name, each in model.v_head.named_parameters() if "bias" in name)
    disturb(model).save_pretrained("saved")
    assert torch.equal(Causal.from_pretrained("saved")(**batch_for(model)).value, model(**batch_for(model)).value)


def test_the_head_computes_in_fp32_under_autocast_and_in_a_half_model():
    head, states = ValueHead(64), torch.randn(5, 64).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        found = head(states)
    torch.testing.assert_close(found, states.float() @ head.summary.weight.T)
    torch.testing.assert_close(head.bfloat16()(states), states.float() @ head.summary.weight.float().T)


def test_there_is_dropout_only_when_it_is_passed():
    config, states = tiny.config("gpt2", summary_dropout_prob=0.5), torch.ones(4, 32)
    plain, dropping = ValueHead(config), ValueHead(config, summary_dropout_prob=0.5)
    assert (torch.equal(plain(states), plain(states)), torch.equal(dropping(states), dropping(states))) == (True, False)
    Causal.from_config(config, summary_dropout_prob=0.25).save_pretrained("saved")
    assert Causal.from_pretrained("saved").v_head.dropout.p == 0.25


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [0, 1, "all"])
def test_the_hydra_equals_a_frozen_copy(kind, count, notices):
    stock = tiny.language_model(kind).eval()
    frozen, batch = copy.deepcopy(stock), batch_for(stock)
    model = disturb(with_head(stock, num_layers_unfrozen=(1 if kind == "bart" else 2) if count == "all" else count))
    both = model.train()(**batch, with_reference=True)
    torch.testing.assert_close(both.reference_logits, frozen(**batch).logits)
    torch.testing.assert_close(model.forward_hydra(**batch).logits, frozen(**batch).logits)
    assert (torch.allclose(both.logits, both.reference_logits), notices()) == (count == 0, [])


@pytest.mark.parametrize(
    ("kind", "names"),
    [("llama", ["model.layers.0.mlp"]), ("t5", ["encoder.block.1.layer.0", "decoder.block.0.layer.0"])],
)
def test_the_trunk_is_computed_once_and_only_the_top_is_copied(kind, names):
    stock = tiny.language_model(kind)
    size, calls = stock.num_parameters(), []
    model = with_head(stock, num_layers_unfrozen=1)
    model(**batch_for(model), with_reference=True)  # The first call tests the model.
    for name in names:
        stock.get_submodule(name).register_forward_hook(lambda *_: calls.append(1))
    model(**batch_for(model), with_reference=True)
    assert len(calls) == len(names)
    assert model.num_parameters() == size + stock.num_parameters(only_trainable=True) + 33


def test_top_layers_that_read_inside_the_trunk_get_it_computed_again(notices):
    stock, left_behind = tiny.language_model().eval(), {}
    first, second = stock.model.layers
    first.mlp.register_forward_hook(lambda _, __, output: left_behind.update(states=output))
    second.mlp.register_forward_hook(lambda _, __, output: output + left_behind.pop("states"))
    expected = stock(**batch_for(stock)).logits
    model = disturb(with_head(stock, num_layers_unfrozen=1))
    for _ in range(2):
        torch.testing.assert_close(model(**batch_for(stock), with_reference=True).reference_logits, expected)
    assert ["runs the frozen lower layers again" in notice for notice in notices()] == [True]


@pytest.mark.parametrize("options", [{"num_layers_unfrozen": 1}, {"peft_config": tiny.lora(target_modules=["c_attn"])}])
def test_the_reference_has_no_dropout_and_no_graph(options):
    stock = tiny.language_model("gpt2", resid_pdrop=0.5, embd_pdrop=0.5)
    expected = stock.eval()(**batch_for(stock)).logits
    model = with_head(stock, **options).train()
    first, second = (model(**batch_for(stock), with_reference=True) for _ in range(2))
    torch.testing.assert_close(first.reference_logits, expected)
    assert (first.reference_logits.requires_grad, torch.equal(first.logits, second.logits)) == (False, False)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("options", [{"num_layers_unfrozen": 1}, {"peft_config": tiny.lora()}])
def test_gradient_checkpointing_keeps_the_gradients_and_the_cache(options, reentrant):
    def gradients():
        output = model.train()(**batch_for(model), with_reference=True)
        return tiny.gradients(model, output.value.sin().sum() + (output.logits - output.reference_logits).sin().sum())

    model, lengths = with_head(tiny.language_model(use_cache=False), **options), []
    expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert tiny.relative_error(gradients(), expected) < 1e-5

    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: lengths.append(ids[0].shape[1]))
    settings = GenerationConfig(max_new_tokens=3, min_new_tokens=3)
    assert torch.equal(
        model.generate(torch.tensor([[5, 6, 7]]), settings), model.eval().generate(torch.tensor([[5, 6, 7]]), settings)
    )
    assert lengths == [3, 1, 1] * 2


@pytest.mark.parametrize("adapter", [tiny.lora(modules_to_save=["norm"]), PromptTuningConfig(num_virtual_tokens=2)])
@pytest.mark.parametrize("live", [True, False])
def test_when_an_adapter_goes_on_training_the_reference_is_that_adapter(adapter, live):
    trainer = SFTTrainer(tiny.saved(tiny.language_model()), tiny.arguments(), peft_config=adapter)
    batch = batch_for(trainer.model)
    expected = disturb(trainer.model).eval()(**batch).logits[:, -batch["input_ids"].shape[1] :]
    trainer.save_model()
    model = disturb(Causal.from_pretrained(trainer.model if live else "out"))
    model.save_pretrained("saved")
    for each in (model, Causal.from_pretrained("saved")):
        torch.testing.assert_close(each.forward_hydra(**batch).logits, expected)
        torch.testing.assert_close(each(**batch).logits, model(**batch).logits)
        assert not torch.allclose(each(**batch).logits, expected, atol=1e-3)


@pytest.mark.parametrize("options", [{"num_layers_unfrozen": 1}, {"peft_config": tiny.lora()}])
def test_a_new_reference_is_the_model_as_it_was_saved(options):
    model = disturb(Causal.from_pretrained(tiny.saved(tiny.language_model()), **options))
    model.save_pretrained("saved")
    again = disturb(Causal.from_pretrained("saved", new_reference=True, num_layers_unfrozen=model.num_layers_unfrozen))
    torch.testing.assert_close(again.forward_hydra(**batch_for(model)).logits, model(**batch_for(model)).logits)


def test_an_adapter_that_takes_a_part_of_its_base_still_has_the_base_for_reference():
    stock = tiny.language_model()
    expected = stock(**batch_for(stock)).logits
    model = disturb(Causal.from_pretrained(tiny.saved(stock), peft_config=LoraConfig(r=2, init_lora_weights="pissa")))
    model.save_pretrained("saved")
    for each in (model, Causal.from_pretrained("saved")):
        torch.testing.assert_close(each.forward_hydra(**batch_for(stock)).logits, expected, atol=1e-4, rtol=1e-4)


def test_a_reference_that_would_move_is_refused():
    biases = with_head(tiny.language_model("gpt_neox"), peft_config={"r": 2, "bias": "all"})
    thawed = with_head(tiny.language_model(), num_layers_unfrozen=1)
    thawed.get_input_embeddings().requires_grad_(True)
    for model in (biases, thawed):
        with pytest.raises(ValueError, match="the reference would change"):
            model.forward_hydra(**batch_for(model))


@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize(
    "adapter",
    [{"r": 2}, {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 2}, tiny.lora(modules_to_save=["lm_head"])],
)
def test_an_adapter_on_random_weights_takes_its_base_along(kind, adapter):
    config = type(tiny.config(kind)).from_pretrained(tiny.saved(tiny.language_model(kind)))
    config.name_or_path = "base"  # Other weights than the model is about to be given.
    model_class = Seq2Seq if kind == "t5" else Causal
    model = disturb(model_class.from_config(config, peft_config=adapter)).eval()
    model.save_pretrained("first")
    model_class.from_pretrained("first").save_pretrained("second")
    Path("first").rename("gone")
    torch.testing.assert_close(
        model_class.from_pretrained("second")(**batch_for(model)).logits, model(**batch_for(model)).logits
    )


@pytest.mark.parametrize(
    ("model_class", "kind", "options", "message"),
    [
        (Causal, "t5", {}, "needs AutoModelForSeq2SeqLMWithValueHead"),
        (Seq2Seq, "llama", {}, "needs AutoModelForCausalLMWithValueHead"),
        (Causal, "bert", {}, "is an encoder"),
        (Causal, "llama", {"num_layers_unfrozen": 3}, "between 0 and the model's 2"),
        (Causal, "llama", {"num_layers_unfrozen": 1, "peft_config": {"r": 2}}, "not both"),
        (Causal, "llama", {"num_layers_unfrozen": 1, "load_in_4bit": True}, "Quantised layers cannot be trained"),
        (Causal, "llama", {"value_head_type": "deep"}, "value_head_type must be"),
        (Causal, "llama", {"peft_config": LoraConfig(task_type="SEQ_CLS")}, "needs 'CAUSAL_LM'"),
        (
            Causal,
            "llama",
            {"peft_config": PrefixTuningConfig(num_virtual_tokens=2), "gradient_checkpointing": True},
            "gradient checkpointing",
        ),
    ],
)
def test_what_cannot_work_gets_a_clear_error(model_class, kind, options, message):
    with pytest.raises(ValueError, match=message):
        model_class.from_pretrained(tiny.saved(tiny.language_model(kind)), **options)


def test_prefix_tuning_and_a_trainers_gradient_checkpointing_are_refused():
    stock = AutoModelForCausalLM.from_pretrained(tiny.saved(tiny.language_model()))
    model = get_peft_model(stock, PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    for each in (model, Causal.from_pretrained(model)):
        with pytest.raises(ValueError, match="does not work with gradient checkpointing"):
            SFTTrainer(each, tiny.arguments(gradient_checkpointing=True))


def test_top_layers_train_under_checkpointing_in_a_model_whose_stack_decides_on_the_cache():
    batch = tiny.padded(tiny.branching_rows())
    models = [
        Causal.from_pretrained(tiny.language_model("gpt2"), num_layers_unfrozen=1, gradient_checkpointing=on).train()
        for on in (True, False)
    ]
    assert tiny.relative_error(*(tiny.gradients(each, each(**batch).logits.sin().sum()) for each in models)) < 1e-5


def test_an_output_can_be_pickled():
    output = Causal.from_pretrained(tiny.language_model())(torch.tensor([[5, 6]]), use_cache=False)
    torch.testing.assert_close(pickle.loads(pickle.dumps(output)).value, output.value)
