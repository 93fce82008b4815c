"""Runs that would train less than they seem to, or something else, say so or refuse."""

import json
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, get_peft_model

import hf_rlhf_trainers as ours

from .. import commands, online, tiny

IDS = torch.tensor([[5, 6, 7]])


def about(topic, notices):
    return [notice for notice in notices() if topic in notice]


@pytest.mark.parametrize("method", online.METHODS)
def test_updates_that_bf16_would_lose_are_said_once_with_the_remedy(method, notices):
    model = (tiny.reward_model if method == "reward" else tiny.language_model)().bfloat16()
    trainer = online.METHODS[method](model, {"processing_class": tiny.tokenizer()}, learning_rate=1e-6, warmup_steps=1)
    trainer.train()
    (notice,) = about("round away", notices)
    assert "dtype=torch.float32" in notice


@pytest.mark.parametrize("rate", [1e-5, 1e-4, 3e-4])
def test_the_share_that_is_said_is_the_share_that_a_step_leaves_unchanged(rate, notices):
    model = tiny.language_model(tie_word_embeddings=True).bfloat16()
    before = tiny.weights(model)
    online.sft(model, {"processing_class": tiny.tokenizer()}, learning_rate=rate, max_steps=1).train()
    unchanged = torch.cat([(weight == before[name]).flatten() for name, weight in model.named_parameters()])
    said = float(about("round away", notices)[0].partition("about ")[2].partition("%")[0])
    assert said == pytest.approx(100 * unchanged.float().mean().item(), abs=6)


@pytest.mark.parametrize(
    ("dtype", "adapter", "rate"),
    [(torch.float32, None, 1e-6), (torch.bfloat16, {"r": 2}, 1e-6), (torch.bfloat16, None, 1e-2)],
)
def test_updates_that_are_kept_raise_no_alarm(dtype, adapter, rate, notices):
    options = {"processing_class": tiny.tokenizer(), "peft_config": adapter}
    online.sft(tiny.language_model().to(dtype), options, learning_rate=rate, bf16=True).train()
    assert notices() == []


def with_new_token(how):
    """A model, and its tokenizer with `<spam>`, whose embeddings were never trained."""
    size = len(tokenizer := tiny.tokenizer())
    tiny.saved(tiny.language_model(vocab_size=size + 8 * (how == "spare row")))
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    tokenizer.add_tokens(["<spam>", "<ham>"])
    if how != "spare row":
        model.resize_token_embeddings(len(tokenizer), mean_resizing=how != "random row")
    with torch.no_grad():
        for layer in (model.get_input_embeddings(), model.lm_head) if how.startswith("published") else ():
            layer.weight[size:] = {"zero": 0, "alike": torch.randn(32) / 10, "mean": layer.weight[size:]}[
                how.split()[1]
            ]
    return (tiny.saved(model, "published", tokenizer) if how.startswith("published") else model), tokenizer


def train_on_spam(how, method="sft", answer="<spam>", **adapter):
    model, tokenizer = with_new_token(how)
    row = {"prompt": " the cat", "completion": answer, "chosen": answer, "rejected": " dog", "reward": 1}
    unread = ["completion"] if method == "dpo" else ["chosen", "rejected"]
    rows = [{name: value for name, value in row.items() if name not in unread}] * 4
    options = {"train_dataset": rows, "processing_class": tokenizer, "peft_config": {"r": 2, **adapter}}
    online.METHODS[method](model, options, max_steps=2).train()


NEW_ROWS = ["mean row", "random row", "spare row", "published zero", "published alike", "published mean"]


@pytest.mark.parametrize(
    ("how", "method"), [*((how, "sft") for how in NEW_ROWS), ("mean row", "dpo"), ("mean row", "ilql")]
)
def test_a_frozen_token_that_was_never_trained_is_said_once(how, method, notices):
    train_on_spam(how, method)
    (notice,) = about("never trained", notices)
    assert "['<spam>']" in notice


@pytest.mark.parametrize("remedy", ["unused", "modules_to_save", "trainable_token_indices"])
def test_a_new_token_that_trains_or_is_not_used_raises_no_alarm(remedy, notices):
    layers, ids = ["embed_tokens", "lm_head"], [len(tiny.tokenizer())]
    options = {"answer": " bird", "modules_to_save": layers, "trainable_token_indices": dict.fromkeys(layers, ids)}
    name = "answer" if remedy == "unused" else remedy
    train_on_spam("mean row", **{name: options[name]})
    assert notices() == []


def trains_experts(trainer):
    return any(".experts." in name for name, weight in trainer.model.named_parameters() if weight.requires_grad)


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text", "mixtral"])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "down_proj"]])
def test_fused_experts_are_adapted_or_the_remedy_is_said_and_works(kind, targets, notices):
    adapter = {"r": 2, "target_modules": targets}
    if trains_experts(online.sft(online.base(kind), {"peft_config": adapter})):
        assert about("experts", notices) == []
        return
    (notice,) = about("experts frozen", notices)
    adapter["target_parameters"] = json.loads(notice[notice.index("[") : -1].replace("'", '"'))
    (trainer := online.sft("base", {"peft_config": adapter}, learning_rate=1e-2)).train()
    assert (trains_experts(trainer), len(about("experts", notices))) == (True, 1)
    trainer.save_model()
    torch.testing.assert_close(online.sft("out").model.eval()(IDS).logits, trainer.model.eval()(IDS).logits)


@pytest.mark.parametrize("given", ["live", "saved"])
def test_frozen_experts_are_said_for_an_adapter_that_the_trainer_did_not_add(given, notices):
    model = get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(online.base("gpt_oss")), tiny.lora())
    online.sft(model if given == "live" else tiny.saved(model, "adapter"))
    assert len(about("experts frozen", notices)) == 1


def test_an_adapter_on_chosen_layers_raises_no_alarm_about_experts(notices):
    online.sft(online.base("gpt_oss"), {"peft_config": {"target_modules": ["q_proj"]}})
    assert notices() == []


def test_the_command_has_both_remedies():
    flags = [
        "--lora_rank",
        "2",
        "--target_parameters",
        "experts.down_proj",
        "--modules_to_save",
        "embed_tokens,lm_head",
    ]
    assert commands.train("sft", *flags, model=online.base("gpt_oss")) == 0
    saved = " ".join(commands.saved_weights("out"))
    assert all(part in saved for part in ("experts.lora_A", "embed_tokens.weight", "lm_head.weight"))
    assert commands.train("sft", *flags[2:], output_dir="other") == 2


SIBLINGS = [
    (ours.DPOTrainer, ours.RewardArguments, tiny.pairs()),
    (ours.RewardTrainer, ours.SFTArguments, tiny.pairs()),
    (ours.SFTTrainer, ours.DPOArguments, tiny.completions()),
    (ours.ILQLTrainer, ours.SFTArguments, online.EPISODES),
]


@pytest.mark.parametrize(("trainer_class", "sibling", "rows"), SIBLINGS)
def test_shared_options_on_a_sibling_class_are_honoured(trainer_class, sibling, rows):
    def kept(arguments_class):
        args = tiny.arguments(arguments_class, max_length=14, max_length_strategy="drop", columns="prompt=question")
        renamed = [{name.replace("prompt", "question"): value for name, value in row.items()} for row in rows]
        return list(trainer_class(online.base(), args, train_dataset=renamed).train_dataset)

    assert kept(sibling) == kept(getattr(ours, trainer_class.__name__.replace("Trainer", "Arguments")))
    assert 0 < len(kept(sibling)) < len(rows)


@pytest.mark.parametrize(
    ("trainer_class", "sibling", "option"),
    [
        (ours.DPOTrainer, ours.RewardArguments, {"margin": 0.5}),
        (ours.RewardTrainer, ours.SFTArguments, {"train_on": "all"}),
        (ours.GRPOTrainer, ours.PPOArguments, {"kl_coef": 0.2}),
        (ours.SFTTrainer, ours.ILQLArguments, {"tau": 0.9}),
    ],
)
def test_a_siblings_own_option_is_said_to_have_no_effect(trainer_class, sibling, option, notices):
    rewards = {"reward_funcs": online.letters} if trainer_class is ours.GRPOTrainer else {}
    trainer_class(online.base(), tiny.arguments(sibling, per_device_train_batch_size=8, **option), **rewards)
    assert len(about(f"{min(option)} is set in {sibling.__name__}, and has no effect", notices)) == 1


@pytest.fixture
def hub(monkeypatch):
    """Puts a model into a Hub cache of this test's own, as a revision of `maker/model`, and returns it."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr(huggingface_hub.utils._cache_manager, "HF_HUB_CACHE", Path("hub").absolute(), raising=False)

    def publish(revision, scale, subfolder=""):
        repository, commit = Path("hub/models--maker--model"), f"{scale:040}"
        model = tiny.language_model(initializer_range=scale / 10)
        tiny.saved(model, repository / "snapshots" / commit / subfolder)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / revision).write_text(commit)
        return model

    return publish


@pytest.mark.parametrize("place", [{"revision": "v2"}, {"revision": "v2", "subfolder": "inner"}])
@pytest.mark.parametrize("method", ["sft", "reward", "dpo", "ppo"])
def test_an_adapter_reopens_on_the_revision_that_it_was_trained_on(place, method, hub):
    hub("main", 1)
    hub("v2", 2, place.get("subfolder", ""))
    (trainer := online.METHODS[method]("maker/model", {"peft_config": tiny.lora()}, model_init_kwargs=place)).train()
    trainer.save_model()
    online.METHODS[method]("out", output_dir="again").save_model()
    for folder in ("out", "again"):
        assert json.loads(Path(folder, "adapter_config.json").read_text())["revision"] == "v2"
        assert not Path(folder, "base").exists()
        reopened = online.METHODS[method](folder, output_dir="unused").model.eval()
        torch.testing.assert_close(reopened(input_ids=IDS).logits, trainer.model.eval()(input_ids=IDS).logits)


@pytest.mark.parametrize("has_main", [False, True])
def test_a_live_models_revision_is_found_in_the_cache(has_main, hub):
    hub("main" if has_main else "v1", 1)
    hub("v2", 2)
    model = transformers.AutoModelForCausalLM.from_pretrained("maker/model", revision="v2")
    (trainer := online.sft(model, {"peft_config": tiny.lora()})).save_model()
    torch.testing.assert_close(AutoPeftModelForCausalLM.from_pretrained("out")(IDS).logits, trainer.model(IDS).logits)


def test_trainable_parameters_reopen_on_their_revision(hub):
    hub("main", 1)
    hub("v2", 2)
    model = ours.AutoModelForCausalLMWithValueHead.from_pretrained("maker/model", revision="v2", num_layers_unfrozen=1)
    model.save_pretrained("top", only_trainable=True)
    type(model).from_pretrained("top").save_pretrained("again", only_trainable=True)
    torch.testing.assert_close(type(model).from_pretrained("again").state_dict(), model.state_dict())


@pytest.mark.parametrize("method", ["dpo", "grpo", "ppo", "ilql"])
def test_several_gpus_are_refused_only_without_a_device_map(method, monkeypatch):
    def trainer(model):
        args = tiny.arguments(per_device_train_batch_size=8, max_steps=1)
        args._n_gpu = 3  # As `TrainingArguments` counts them on such a machine.
        options = {"reward_funcs": online.letters} if method in ("grpo", "ppo") else {}
        trainer_class = getattr(ours, f"{method.upper()}Trainer")
        return trainer_class(model, args, None, commands.ROWS[method], None, tiny.tokenizer(), **options)

    with pytest.raises(ValueError, match="does not support DataParallel"):
        trainer(tiny.language_model())
    (spread := online.stopping(tiny.language_model())).hf_device_map = {"model": 0, "lm_head": 1}
    assert trainer(spread).train().global_step == 1
