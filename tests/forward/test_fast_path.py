"""Packed = padded = one row at a time, in values and gradients."""

import copy
import gc

import pytest
import torch
import transformers

from hf_rlhf_trainers.data.batches import TokenBatch
from hf_rlhf_trainers.forward.readouts.model_loss import CrossEntropy

from .. import tiny
from .exactness import LABELS, ROWS, batched, build, errors, make


@pytest.mark.parametrize("task", ["sft", "reward"])
@pytest.mark.parametrize("kind", tiny.PACKABLE)
@pytest.mark.parametrize("variant", ["bare", "checkpointing", "reentrant", "lora", "padded", "eager", "autocast"])
def test_the_fast_path_equals_one_row_at_a_time(task, kind, variant, monkeypatch):
    model = make(task, kind, **({"attn_implementation": "eager"} if variant == "eager" else {}))
    if variant == "autocast" and kind == "mixtral":
        model = make(task, kind, num_experts_per_tok=4)  # Rounding would flip the choice of experts.
    if variant in ("checkpointing", "reentrant", "lora"):
        model.gradient_checkpointing_enable({"use_reentrant": variant == "reentrant"})
    if variant == "padded":
        monkeypatch.setenv("HF_RLHF_ATTENTION", "padded")
    trainer = build(task, model, peft_config=tiny.lora() if variant == "lora" else None)
    trainer.model.train()

    assert max(errors(trainer, "left", variant == "autocast")) < (0.05 if variant == "autocast" else 1e-5)
    assert trainer.compute_path.fast


@pytest.mark.parametrize("task", ["sft", "reward"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_the_switch_turns_it_off_and_changes_no_number(task, kind, side, notices):
    trainer = build(task, make(task, kind), fast_path=False)
    assert max(errors(trainer, side)) < 1e-5
    assert (trainer.compute_path.fast, trainer.compute_path.reason, notices()) == (False, "fast_path=False", [])


@pytest.mark.parametrize("kind", ["granite", "gemma3_text"])
def test_scaled_and_soft_capped_logits_stay_so(kind):
    trainer = build("sft", tiny.language_model(kind))
    assert max(errors(trainer)) < 1e-5
    assert trainer.compute_path.fast


@pytest.mark.parametrize("options", [{"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_an_adapter_on_the_vocabulary_head(options):
    trainer = build("sft", tiny.language_model(), peft_config=tiny.lora(**options))
    assert max(errors(trainer)) < 1e-5
    assert trainer.compute_path.fast


def test_the_balancing_loss_counts_a_shared_token_once_for_each_row():
    model = tiny.language_model("mixtral", output_router_logits=True, router_aux_loss_coef=5.0)
    trainer = build("sft", model)
    found, stock = (
        batched(trainer),
        model(**tiny.padded(ROWS), labels=tiny.padded(LABELS, value=-100)["input_ids"]).loss,
    )
    torch.testing.assert_close(found, stock)
    assert tiny.relative_error(tiny.gradients(model, found), tiny.gradients(model, stock)) < 1e-5
    assert trainer.compute_path.fast


@pytest.mark.parametrize("task", ["sft", "reward"])
def test_each_distinct_token_is_computed_once(task):
    trainer, seen = build(task, make(task, "llama")), []
    assert trainer.compute_path.fast
    trainer.model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: seen.append(output.shape[:2]))
    batched(trainer)
    assert seen == [(1, len({tuple(row[: end + 1]) for row in ROWS for end in range(len(row))}))]


def test_editing_one_row_leaves_the_others_unchanged():
    trainer = build("sft", tiny.language_model())
    assert trainer.compute_path.fast

    def row_losses(rows):
        batch = TokenBatch({**tiny.padded(rows), "labels": tiny.padded(rows, value=-100)["input_ids"]})
        return trainer.runner.forward(batch, CrossEntropy()).row_nll

    before, after = row_losses(ROWS), row_losses([[*ROWS[0][:5], 9, 9, *ROWS[0][7:]], *ROWS[1:]])
    torch.testing.assert_close(after[1:], before[1:])
    assert abs(after[0] - before[0]) > 0.01


@pytest.mark.parametrize("task", ["sft", "reward"])
@pytest.mark.parametrize("kind", tiny.PACKABLE)
def test_bf16_weights_keep_the_fast_path(task, kind):
    assert build(task, make(task, kind).bfloat16()).compute_path.strategy == "packed"


def test_a_model_with_a_loss_of_its_own_keeps_it():
    model = tiny.language_model()

    def add_z_loss(_model, _inputs, output):
        output.loss = output.loss + 1e-4 * output.logits.logsumexp(-1).square().mean()

    model.register_forward_hook(add_z_loss)
    assert "not the next-token cross-entropy" in build("sft", model).compute_path.reason


def test_a_loss_that_no_sample_would_show_is_kept_too():
    class Penalised(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None, **rest):
            output = super().forward(input_ids, labels=labels, **rest)
            output.loss = output.loss + (100 if self.training else 0)
            return output

    assert batched(build("sft", Penalised(tiny.config("llama")))) > 100
    model = tiny.language_model()
    stock = model.loss_function
    model.loss_function = lambda **inputs: stock(**inputs) + (100 if model.training else 0)
    assert batched(build("sft", model)) > 100


def test_wrong_positions_are_found_in_bf16():
    model = tiny.language_model("roberta", is_decoder=True).bfloat16()  # It counts from after the padding index.
    assert "differ from those of a padded batch" in build("sft", model).compute_path.reason


def test_a_classifier_with_a_pooling_of_its_own_keeps_it():
    model = tiny.reward_model()
    model.register_forward_hook(lambda _, inputs, output: type(output)(logits=output.logits.tanh()))
    trainer = build("reward", model)
    assert max(errors(trainer)) < 1e-5
    assert "its score is not its head's output" in trainer.compute_path.reason


@pytest.mark.parametrize("task", ["sft", "reward"])
@pytest.mark.parametrize(("kind", "strategy"), [("llama", "packed"), *tiny.STRATEGIES.items()])
def test_detection_holds_in_4_bit(task, kind, strategy):
    pytest.importorskip("bitsandbytes")
    model = make(task, kind, hidden_size=64)
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=["lm_head", "score", "mamba", "dt_proj"]
    )
    model = type(model).from_pretrained(tiny.saved(model), quantization_config=quantization, device_map="cpu")
    quantized = [module for module in model.modules() if type(module).__name__ == "Linear4bit"]
    assert quantized
    for module in quantized:
        module.support_avx512bf16_for_cpu = True  # As on the CPUs where evaluation repacks weights for inference.
    trainer = build(task, model, peft_config=tiny.lora(target_modules=["q_proj", "query_key_value", "in_proj_qkv"]))
    assert trainer.compute_path.strategy == strategy
    assert max(errors(trainer)) < 1e-3


@pytest.mark.parametrize("task", ["sft", "reward"])
def test_dropout_keeps_the_fast_path_and_still_drops(task):
    for model, adapter in [
        (make(task, "gpt2", attn_pdrop=0.5), None),
        (make(task, "llama"), tiny.lora(lora_dropout=0.5)),
    ]:
        trainer = build(task, model, peft_config=adapter)
        trainer.model.train()
        assert not torch.equal(batched(trainer), batched(trainer))
        assert trainer.compute_path.fast


def fingerprint(model):
    notes = {"_hf_rlhf_module_tree"}  # Which modules it has. No copy or save gets that.
    hooks = [
        (len(m._forward_hooks), len(m._forward_pre_hooks), vars(m).keys() - notes, m.training) for m in model.modules()
    ]
    return hooks, copy.deepcopy(vars(model.config)), [weight.data_ptr() for weight in model.parameters()]


@pytest.mark.parametrize("task", ["sft", "reward"])
@pytest.mark.parametrize("kind", ["llama", *tiny.STRATEGIES])
def test_it_leaves_no_trace(task, kind):
    model = make(task, kind)
    model.gradient_checkpointing_enable()
    trainer = build(task, model)
    model.get_input_embeddings().eval()
    before, random_state = fingerprint(model), torch.get_rng_state()

    result = batched(trainer).sum()
    assert fingerprint(model) == before
    result.backward()
    assert fingerprint(model) == before
    assert torch.equal(torch.get_rng_state(), random_state)


def test_it_leaves_no_trace_when_backward_fails():
    def run_out_of_memory(_gradient):
        raise torch.OutOfMemoryError

    model = tiny.language_model()
    model.model.norm.weight.register_hook(run_out_of_memory)
    block = model.model.layers[-1].mlp
    block.forward = own_forward = block.forward  # As under a device map.
    with pytest.raises(torch.OutOfMemoryError):
        batched(build("sft", model)).backward()
    gc.collect()
    assert model.config._attn_implementation == "sdpa"
    assert [vars(each)["forward"] for each in model.modules() if "forward" in vars(each)] == [own_forward]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("fast_path", [True, False])
def test_without_a_count_of_items_the_loss_is_the_models_own_mean(kind, fast_path):
    trainer, batch = build("sft", tiny.language_model(kind), fast_path=fast_path), tiny.padded(ROWS)
    batch["labels"] = tiny.padded(ROWS, value=-100)["input_ids"]  # Nothing predicts the first of them.
    torch.testing.assert_close(trainer.compute_loss(trainer.model, batch), trainer.model(**batch).loss)
