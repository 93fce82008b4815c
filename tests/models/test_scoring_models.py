"""`RewardModel` and `CriticModel`."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from peft import AutoPeftModelForSequenceClassification, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from hf_rlhf_trainers import CriticModel, RewardModel, RewardScorer, RewardTrainer, SFTTrainer

from .. import tiny
from ..tiny import EOS, PAD

ROWS = tiny.branching_rows()
DECODERS = [*tiny.PACKABLE, "bloom", "mamba", "gemma2"]


def values_alone(model, row):
    """The head on the backbone's states, for one row without padding."""
    ids = torch.tensor([row])
    decoder = {"decoder_input_ids": torch.tensor([[PAD, *row[:-1]]])} if model.config.is_encoder_decoder else {}
    return (model.pretrained_model(input_ids=ids, **decoder)[0][0, -len(row) :] @ model.head.weight.T)[:, 0]


def batches(rows):
    packed = {"input_ids": torch.tensor([sum(rows, [])]), "packed_seq_lens": list(map(len, rows))}  # noqa: RUF017
    return [tiny.padded(rows, "right"), tiny.padded(rows, "left", value=EOS), packed]


@pytest.mark.parametrize("kind", [*DECODERS, "bert", "roberta", "fnet", "t5"])
def test_rewards_and_gradients_are_those_of_each_row_alone(kind):
    model = RewardModel.from_backbone(tiny.config(kind))
    expected = torch.stack([values_alone(model, row)[-1] for row in ROWS])
    gradients = tiny.gradients(model, expected.sin().sum())
    for batch in batches(ROWS):
        rewards = model(**batch)
        torch.testing.assert_close(rewards, expected, atol=1e-5, rtol=1e-5)
        assert tiny.relative_error(tiny.gradients(model, rewards.sin().sum()), gradients) < 1e-4
    assert model.compute_path.fast == (kind in DECODERS)


@pytest.mark.parametrize("adapter", [PromptTuningConfig, PrefixTuningConfig])
def test_a_learnt_prompt_does_not_shift_the_token_that_is_read(adapter):
    model = RewardModel.from_backbone(tiny.saved(tiny.language_model()), peft_config=adapter(num_virtual_tokens=3))
    model.save_pretrained("saved")
    expected = torch.stack([values_alone(model, row)[-1] for row in ROWS])
    for each in (model, RewardModel.from_pretrained("saved")):
        torch.testing.assert_close(each(**tiny.padded(ROWS, "left")), expected, atol=1e-5, rtol=1e-5)


def test_the_reward_is_read_at_the_last_attended_token_whatever_its_id():
    model, rows = RewardModel.from_backbone(tiny.config("gpt2", pad_token_id=EOS)), [[7, EOS, 8, EOS], [7, 8], [EOS]]
    expected = torch.stack([values_alone(model, row)[-1] for row in rows])
    torch.testing.assert_close(model(**tiny.padded(rows, value=EOS)), expected)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom"])
@pytest.mark.parametrize("counts", [[3, 0, 1, 21, 2, 9, 4], 2, 0, None])
def test_a_critic_values_the_state_before_each_action(kind, counts):
    model = CriticModel.from_backbone(tiny.config(kind))
    each = counts if isinstance(counts, list) else [len(row) - 1 if counts is None else counts for row in ROWS]
    expected = torch.zeros(len(ROWS), max(each))
    for index, (row, count) in enumerate(zip(ROWS, each, strict=True)):
        for action in range(count):
            expected[index, action] = values_alone(model, row[: len(row) - count + action])[-1]
    for batch in batches(ROWS):
        torch.testing.assert_close(model(**batch, num_actions=counts), expected, atol=1e-5, rtol=1e-5)


def test_an_encoder_decoder_critic_values_its_decoders_tokens():
    model, answers = CriticModel.from_backbone(tiny.config("t5")), [[PAD, 9, 8, 7], [PAD, 6]]
    decoder = {f"decoder_{name}": value for name, value in tiny.padded(answers, "left").items()}
    values = model(**tiny.padded(ROWS[:2], "left"), **decoder)
    for found, prompt, answer in zip(values, ROWS, answers, strict=False):
        states = model.pretrained_model(input_ids=torch.tensor([prompt]), decoder_input_ids=torch.tensor([answer]))[0]
        torch.testing.assert_close(found[: len(answer) - 1], model.score(states)[0, :-1, 0])
    with pytest.raises(ValueError, match="decoder_input_ids"):
        model(**tiny.padded(ROWS))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"num_actions": 3}, "needs a token before it"),
        ({"num_actions": -1}, "cannot be negative"),
        ({"num_actions": [1, 1]}, "one for each of the 1 rows"),
        ({"packed_seq_lens": [2, 2]}, "add up to the 3 real tokens"),
        ({"packed_seq_lens": [3, 0]}, "must be positive"),
        ({"attention_mask": torch.zeros(1, 3)}, "no tokens"),
        ({"attention_mask": torch.ones(1, 2)}, "same shape"),
    ],
)
def test_a_batch_that_makes_no_sense_is_an_error(inputs, message):
    with pytest.raises(ValueError, match=message):
        CriticModel.from_backbone(tiny.config("llama"))(torch.tensor([[5, 6, 7]]), **inputs)


def test_the_backbones_states_come_back_in_the_places_of_the_input():
    model = RewardModel.from_backbone(tiny.config("gpt2"))
    alone = [model.pretrained_model(torch.tensor([row]), output_hidden_states=True) for row in ROWS]
    for batch in batches(ROWS):
        rewards, output = model(**batch, return_output=True, output_hidden_states=True)
        mask = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
        torch.testing.assert_close(rewards, model(**batch))
        torch.testing.assert_close(output.last_hidden_state[mask], torch.cat([each[0][0] for each in alone]))
        torch.testing.assert_close(output.hidden_states[1][mask], torch.cat([o.hidden_states[1][0] for o in alone]))


def test_a_mixture_of_experts_returns_the_language_models_own_balancing_loss():
    language_model, batch = tiny.language_model("mixtral"), tiny.padded(ROWS)
    _, output = RewardModel.from_backbone(language_model)(**batch, return_output=True)
    torch.testing.assert_close(output.aux_loss, language_model(**batch, output_router_logits=True).aux_loss)


def test_a_new_head_starts_small_and_raises_no_alarm(notices, capfd):
    base = tiny.saved(tiny.language_model(hidden_size=2048, num_hidden_layers=1))
    capfd.readouterr()
    head = RewardModel.from_backbone(base).score
    assert head.weight.std().item() == pytest.approx(2049**-0.5, rel=0.05)
    assert (head.bias, notices(), "REPORT" in capfd.readouterr().err) == (None, [], False)


@pytest.mark.parametrize("model_class", [RewardModel, CriticModel])
def test_from_pretrained_insists_on_a_trained_head(model_class):
    for source in (
        tiny.saved(tiny.language_model()),
        tiny.language_model(),
        tiny.saved(tiny.reward_model("bert"), "b"),
    ):
        with pytest.raises(ValueError, match="no trained reward head"):
            model_class.from_pretrained(source)


def test_a_saved_name_of_the_head_wins():
    model = RewardModel.from_backbone(tiny.saved(tiny.language_model()), value_head_prefix="value_head")
    model.save_pretrained("saved")
    assert json.loads(Path("saved/config.json").read_text())["value_head_prefix"] == "value_head"
    reloaded = RewardModel.from_pretrained("saved", value_head_prefix="other")
    assert torch.equal(reloaded.value_head.weight, model.value_head.weight)
    assert RewardModel.from_backbone("saved", value_head_prefix="other").head_name == "value_head"


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "opt", "mixtral"])
@pytest.mark.parametrize("adapter", [None, tiny.lora(), tiny.lora(target_modules=r".*\.0\..*(q_proj|c_attn|dense)")])
def test_a_decoders_folder_is_the_stock_classifiers_too(kind, adapter):
    model = RewardModel.from_backbone(tiny.saved(tiny.language_model(kind)), peft_config=adapter)
    model.save_pretrained("saved")
    if adapter is None:
        stock = AutoModelForSequenceClassification.from_pretrained("saved")
    else:
        stock = AutoPeftModelForSequenceClassification.from_pretrained("saved", num_labels=1)
    batch = tiny.padded(ROWS)
    torch.testing.assert_close(stock(**batch).logits[:, 0], model(**batch), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(RewardModel.from_pretrained("saved")(**batch), model(**batch), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["bert", "t5", "mamba"])
@pytest.mark.parametrize(
    "adapter", [None, {"r": 2, "target_modules": ["query", "q", "x_proj"], "init_lora_weights": False}]
)
def test_other_backbones_reload_too(kind, adapter):
    base = tiny.saved(AutoModel.from_config(tiny.config(kind)))
    model, batch = RewardModel.from_backbone(base, peft_config=adapter), tiny.padded(ROWS)
    model.save_pretrained("saved")
    torch.testing.assert_close(RewardModel.from_pretrained("saved")(**batch), model(**batch), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", "bart", "llama4_text"])
def test_a_live_language_model_gives_its_backbone(kind):
    language_model = tiny.language_model(kind).eval()
    by_name = RewardModel.from_backbone(tiny.saved(language_model))
    live = RewardModel.from_backbone(language_model)
    live.score.load_state_dict(by_name.score.state_dict())
    torch.testing.assert_close(live(**tiny.padded(ROWS)), by_name(**tiny.padded(ROWS)))


@pytest.mark.parametrize(
    "layers",
    [
        *({"target_modules": names} for names in ("all-linear", r"model\.layers\.1\..*_proj", ["lm_head", "q_proj"])),
        {"exclude_modules": r"model\.layers\.0\..*"},
    ],
)
def test_a_fine_tuned_adapter_is_a_backbone(layers):
    base = AutoModelForCausalLM.from_pretrained(tiny.saved(tiny.language_model()))
    tuned, ids = get_peft_model(base, tiny.lora(task_type="CAUSAL_LM", **layers)), torch.tensor(ROWS[:1])
    tuned.save_pretrained("tuned")
    started = RewardModel.from_backbone("tuned")
    torch.testing.assert_close(started.pretrained_model(ids)[0], base.model(ids)[0])
    started.save_pretrained("saved")
    torch.testing.assert_close(RewardModel.from_pretrained("saved")(ids), started(ids))


@pytest.mark.parametrize("excluded", [None, ["k_proj"], ".*k_proj"])
@pytest.mark.parametrize("kind", ["llama4_text", "phimoe"])
def test_an_adapter_on_every_linear_layer_leaves_out_routers(kind, excluded):
    base, adapter = tiny.saved(tiny.language_model(kind)), tiny.lora(exclude_modules=excluded)
    trainer = SFTTrainer(base, tiny.arguments(), train_dataset=tiny.completions(), peft_config=adapter)
    trainer.train()
    trainer.save_model("tuned")
    adapted = {name.split(".")[-1] for name, layer in trainer.model.named_modules() if hasattr(layer, "lora_A")}
    assert adapted & {"q_proj", "k_proj", "router"} == ({"q_proj"} if excluded else {"q_proj", "k_proj"})
    ids, stock = torch.tensor(ROWS[:1]), AutoModelForCausalLM.from_pretrained("tuned")
    torch.testing.assert_close(stock(ids).logits, trainer.model.eval()(ids).logits)
    torch.testing.assert_close(RewardModel.from_backbone("tuned").eval().pretrained_model(ids)[0], stock.model(ids)[0])


@pytest.mark.parametrize("adapter", [None, tiny.lora()])
@pytest.mark.parametrize("start", [str, RewardModel.from_backbone])
def test_a_critic_starts_from_a_trained_reward_model_with_its_normalisation(start, adapter):
    model, pairs = start(tiny.saved(tiny.language_model())), tiny.pairs()
    trainer = RewardTrainer(model, tiny.arguments(), train_dataset=pairs, peft_config=adapter)
    trainer.train()
    trainer.measure_rewards()
    trainer.save_model()
    text = pairs[0]["prompt"]
    ids, expected = (
        torch.tensor([[*tiny.tokenizer().encode(text), EOS, 9]]),
        RewardScorer.from_pretrained("out")([text]),
    )

    live = [] if start is str and adapter else [trainer.model.requires_grad_(False)]
    for source in ("out", *live):
        critic = CriticModel.from_pretrained(source).train()
        assert critic(ids, num_actions=1)[0].tolist() == pytest.approx(expected, abs=1e-4)
        assert len(tiny.current_gradients(critic)) > 1
        assert not {*map(id, critic.parameters())} & {*map(id, trainer.model.parameters())}


def test_loading_options_reach_the_backbone():
    base = tiny.saved(tiny.language_model())
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager", "device_map": "cpu"}
    lora = {"lora_rank": 3, "lora_alpha": 5, "lora_dropout": 0.1, "target_modules": ["v_proj"]}
    model = RewardModel.from_backbone(base, gradient_checkpointing=True, **options, **lora).train()
    adapter, layer = model.active_peft_config, model.transformers_model.layers[0]
    assert (adapter.r, adapter.lora_alpha, adapter.lora_dropout, adapter.target_modules) == (3, 5, 0.1, {"v_proj"})
    assert (model.config._attn_implementation, layer.gradient_checkpointing) == ("eager", True)
    assert {(each.requires_grad, each.dtype) for each in model.parameters()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }
    gradients = tiny.gradients(model, model(**tiny.padded(ROWS)).sum())
    assert all(gradient.any() for name, gradient in gradients.items() if "lora_A" not in name)


def test_flash_attention_is_asked_of_transformers_which_says_what_it_lacks():
    if torch.cuda.is_available():
        pytest.skip("It may well load here.")
    with pytest.raises((ImportError, ValueError, OSError), match=r"(?i)flash"):
        RewardModel.from_backbone(tiny.saved(tiny.language_model()), attn_implementation="flash_attention_2")


@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_training_has_fp32_norms_and_input_gradients(bits):
    base = tiny.saved(tiny.language_model().bfloat16())
    model = RewardModel.from_backbone(base, lora_rank=2, **{f"load_in_{bits}bit": True}).train()
    backbone, config = model.transformers_model, model.config.quantization_config
    assert type(backbone.layers[0].mlp.up_proj.base_layer).__name__ == {4: "Linear4bit", 8: "Linear8bitLt"}[bits]
    if bits == 4:
        found = (config.bnb_4bit_quant_type, config.bnb_4bit_use_double_quant, config.bnb_4bit_compute_dtype)
        assert found == ("nf4", True, torch.bfloat16)
    assert {each.dtype for name, each in backbone.named_parameters() if "norm" in name} == {torch.float32}
    assert backbone.embed_tokens(torch.tensor([5])).requires_grad
    assert backbone(torch.tensor([[5, 6]]))[0].dtype == torch.bfloat16
    assert model(**tiny.padded(ROWS)).dtype == torch.float32


def test_remote_code_runs_only_on_request(monkeypatch, tmp_path):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    base = Path(tiny.saved(AutoModel.from_config(tiny.config("llama"))))
    code = "from transformers import LlamaModel\nclass Own(LlamaModel): pass\n"
    (base / "modeling_own.py").write_text(code)
    config = json.loads((base / "config.json").read_text()) | {"auto_map": {"AutoModel": "modeling_own.Own"}}
    (base / "config.json").write_text(json.dumps(config))
    assert type(RewardModel.from_backbone(base).pretrained_model).__name__ == "LlamaModel"
    assert type(RewardModel.from_backbone(base, trust_remote_code=True).pretrained_model).__name__ == "Own"


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("name", {"load_in_4bit": True, "load_in_8bit": True}, "only one of"),
        ("name", {"lora_rank": 2, "peft_config": {"r": 2}}, "either lora_rank or peft_config"),
        ("name", {"lora_alpha": 2}, "need a lora_rank"),
        ("name", {"weights_only": False}, "refused"),
        ("name", {"value_head_prefix": "forward"}, "cannot be called"),
        ("live", {"load_in_4bit": True}, "loaded by name"),
    ],
)
def test_options_that_cannot_be_honoured_raise(source, options, message):
    model = tiny.language_model()
    with pytest.raises(ValueError, match=message):
        RewardModel.from_backbone(tiny.saved(model) if source == "name" else model, **options)


def test_the_sft_trainer_refuses_a_reward_model():
    with pytest.raises(ValueError, match="gives no logits"):
        SFTTrainer(RewardModel.from_backbone(tiny.config("llama")), tiny.arguments())


def test_a_new_head_on_a_live_reward_model_leaves_that_model_as_it_was():
    model, ids = RewardModel.from_backbone(tiny.config("llama")).eval(), torch.tensor([[5, 6]])
    vars(model.config).update(normalize_reward=True, mean=3.0, std=2.0)
    before = model(ids)
    CriticModel.from_backbone(model, lora_rank=2)
    torch.testing.assert_close(model(ids), before)
    assert all(weight.requires_grad for weight in model.parameters())
