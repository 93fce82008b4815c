"""Saves that are partial on purpose, cut short, damaged or uploaded."""

import json
import shutil
import sys
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import HfApi, ModelCard
from huggingface_hub.errors import EntryNotFoundError
from peft import get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from hf_rlhf_trainers import (
    AutoModelForCausalLMWithValueHead,
    AutoModelForSeq2SeqLMWithValueHead,
    CriticModel,
    RewardArguments,
    RewardModel,
    RewardScorer,
    RewardTrainer,
    SFTTrainer,
)
from hf_rlhf_trainers.checkpoints.atomic import finish_interrupted_save, replacing

from .. import launching, tiny

Causal = AutoModelForCausalLMWithValueHead
IDS = torch.tensor([[5, 6, 7]])
TEXTS = [" the cat", " a dog ran"]


def base(kind="llama"):
    return tiny.saved(tiny.language_model(kind))


def trainer(model, **settings):
    settings = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "learning_rate": 1e-2, **settings}
    return RewardTrainer(model, tiny.arguments(RewardArguments, **settings), train_dataset=tiny.pairs())


def scores(trainer):
    return pytest.approx(trainer.predict([{"text": text} for text in TEXTS]).predictions[:, 0].tolist(), abs=1e-5)


def frozen_below_the_top(model):
    for name, weight in model.named_parameters():
        weight.requires_grad_(".1." in name or name.startswith("score"))
    return model


PARTLY_FROZEN = {
    "hydra": lambda kind: Causal.from_pretrained(base(kind), num_layers_unfrozen=1),
    "reward_model": lambda kind: frozen_below_the_top(RewardModel.from_backbone(base(kind))),
    "stock": lambda kind: frozen_below_the_top(
        AutoModelForSequenceClassification.from_pretrained(base(kind), num_labels=1)
    ),
}


@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "mixtral"])
@pytest.mark.parametrize("name", PARTLY_FROZEN)
def test_trainable_parameters_alone_resume_and_reload(name, kind):
    whole, resumed = (
        trainer(PARTLY_FROZEN[name](kind), output_dir=folder, save_only_trainable=True) for folder in ("out", "resumed")
    )
    whole.train()
    resumed.train(resume_from_checkpoint="out/checkpoint-2")
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), rtol=0, atol=0)

    whole.save_model()
    stored = sum(tensor.numel() for file in Path("out").glob("*.safetensors") for tensor in load_file(file).values())
    assert stored == whole.model.num_parameters(only_trainable=True)
    assert RewardScorer.from_pretrained("out")(TEXTS) == scores(whole)
    assert (
        tiny.current_gradients(trainer("out", output_dir="more").model).keys()
        == tiny.current_gradients(whole.model).keys()
    )
    if name == "hydra":
        expected = AutoModelForCausalLM.from_pretrained("base")(IDS).logits
        torch.testing.assert_close(Causal.from_pretrained("out").forward_hydra(IDS).logits, expected)


def test_trainable_parameters_include_those_that_the_loss_never_reaches():
    model = Causal.from_pretrained(base())
    model.lm_head.weight.data += 1
    trainer(model, save_only_trainable=True).train()
    resumed = trainer(Causal.from_pretrained("base"), save_only_trainable=True, output_dir="resumed")
    resumed.train(resume_from_checkpoint="out/checkpoint-2")
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(model), rtol=0, atol=0)


def test_a_checkpoint_of_another_backend_is_not_resumed_without_its_optimizer():
    trainer(base()).train()
    Path("out/checkpoint-2/global_step2").mkdir()
    with pytest.raises(ValueError, match="saved under DeepSpeed"):
        trainer("base").train(resume_from_checkpoint="out/checkpoint-2")


def test_trainable_parameters_insist_on_their_own_base():
    model = PARTLY_FROZEN["hydra"]("llama")
    model.save_pretrained("saved", only_trainable=True)
    with pytest.raises(ValueError, match="is the base of this model"):
        model.save_pretrained("base", only_trainable=True)
    Path("base").rename("moved")
    with pytest.raises(OSError, match="pass base_model"):
        Causal.from_pretrained("saved")
    torch.testing.assert_close(Causal.from_pretrained("saved", base_model="moved")(IDS).value, model(IDS).value)
    tiny.saved(tiny.language_model(initializer_range=0.2), "other")
    with pytest.raises(ValueError, match=r"frozen weights of .* are not those that"):
        Causal.from_pretrained("saved", base_model="other")
    with pytest.raises(ValueError, match="needs a base model to refer to"):
        RewardTrainer(tiny.reward_model(), tiny.arguments(RewardArguments, save_only_trainable=True))


def truncate(file):
    file.write_bytes(file.read_bytes()[:-20])


def misshape(file):
    tensors = load_file(file)
    name = max(name for name in tensors if name.endswith("weight"))
    save_file(tensors | {name: tensors[name][..., 1:].clone()}, file, {"format": "pt"})


def drop_a_tensor(file):
    save_file(dict(sorted(load_file(file).items())[:-1]), file, {"format": "pt"})


@pytest.mark.parametrize("damage", [truncate, misshape, drop_a_tensor, Path.unlink])
@pytest.mark.parametrize(
    ("options", "name"),
    [
        *[({"num_layers_unfrozen": 1}, name) for name in ("model", "value_head", "reference", "trainable")],
        ({"peft_config": tiny.lora()}, "adapter_model"),
    ],
)
def test_a_damaged_file_is_an_error_that_names_it(options, name, damage):
    def build(**settings):
        model = Causal.from_pretrained(base(), **options)
        return trainer(model, max_steps=2, save_only_trainable=name == "trainable", **settings)

    build().train()
    damage(Path(f"out/checkpoint-2/{name}.safetensors"))
    with pytest.raises((ValueError, OSError), match=f"{name}.safetensors"):
        Causal.from_pretrained("out/checkpoint-2")
    with pytest.raises(ValueError, match=f"{name}.safetensors"):
        build(output_dir="resumed").train(resume_from_checkpoint="out/checkpoint-2")


@pytest.mark.parametrize("damage", [truncate, Path.unlink])
@pytest.mark.parametrize("name", ["value_head.safetensors", "model.safetensors", "optimizer.pt", "trainer_state.json"])
def test_resuming_passes_over_an_incomplete_checkpoint(name, damage, notices):
    whole, resumed = (trainer(RewardModel.from_backbone(base())) for _ in range(2))
    whole.train()
    damage(Path("out/checkpoint-4", name))
    resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), rtol=0, atol=0)
    assert [name in notice and "checkpoint-2" in notice for notice in notices()] == [True]
    assert RewardScorer.from_pretrained("out/checkpoint-4")(TEXTS) == scores(whole)


@pytest.mark.launch
@pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch")
def test_a_save_that_is_killed_or_meets_a_full_disk_never_destroys_the_previous_one():
    launching.run("-m", "tests.crash_script")


def committed(staging, **files):
    """A save that was killed before it moved its files."""
    Path(staging).mkdir(parents=True)
    for name, text in {**files, "_manifest.json": json.dumps(list(files))}.items():
        Path(staging, name).write_text(text)


def test_a_save_that_an_earlier_release_had_committed_is_finished():
    committed("out/_saving", notes="new")
    Path("out/notes").write_text("old")
    finish_interrupted_save("out")
    assert {file.name: file.read_text() for file in Path("out").iterdir()} == {"notes": "new"}


def test_a_reader_that_is_slow_to_finish_one_save_leaves_the_next_alone(monkeypatch):
    committed("out/_saving", notes="first")
    writer, read_text = ExitStack(), Path.read_text

    def read_and_be_overtaken(path, **options):
        monkeypatch.setattr(Path, "read_text", read_text)
        manifest = read_text(path, **options)
        (writer.enter_context(replacing("out")) / "notes").write_text("second")
        return manifest

    monkeypatch.setattr(Path, "read_text", read_and_be_overtaken)
    with writer:
        finish_interrupted_save("out")
        assert Path("out/notes").read_text() == "first"
    assert {file.name: file.read_text() for file in Path("out").iterdir()} == {"notes": "second"}


def test_a_save_leaves_no_file_of_another_kind_of_model_behind():
    Causal.from_pretrained(base(), peft_config=tiny.lora()).save_pretrained("saved")
    Path("saved/notes.txt").touch()
    model = tiny.language_model(initializer_range=0.2)
    Causal.from_pretrained(model).save_pretrained("saved")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("saved")(IDS).logits, model(IDS).logits)
    assert Path("saved/notes.txt").exists()


@pytest.fixture
def hub(monkeypatch):
    """Uploads land in the folder `hub`."""

    def create_commit(_api, operations, **_):
        for operation in operations:
            Path("hub", operation.path_in_repo).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(operation.path_or_fileobj, Path("hub", operation.path_in_repo))

    def upload_folder(_api, folder_path, ignore_patterns, **_):
        shutil.copytree(folder_path, "hub", ignore=shutil.ignore_patterns(*ignore_patterns), dirs_exist_ok=True)
        (done := Future()).set_result(None)
        return done

    def no_card(*_, **__):
        raise EntryNotFoundError("The repository is new.")

    monkeypatch.setattr(HfApi, "create_repo", lambda _api, name, **_: SimpleNamespace(repo_id=name))
    monkeypatch.setattr(HfApi, "create_commit", create_commit)
    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    monkeypatch.setattr(ModelCard, "load", no_card)


@pytest.mark.parametrize("options", [{"num_layers_unfrozen": 1}, {"peft_config": tiny.lora()}])
@pytest.mark.parametrize("pusher", ["model", "trainer", "checkpoint"])
@pytest.mark.usefixtures("hub")
def test_what_is_pushed_to_the_hub_has_the_head_and_the_reference(pusher, options):
    model = Causal.from_pretrained(base(), **options)
    run = trainer(model, push_to_hub=pusher == "checkpoint", hub_model_id="someone/model")
    run.train()
    if pusher != "checkpoint":
        model.push_to_hub("someone/model") if pusher == "model" else run.push_to_hub()
    found, expected = (each.eval()(IDS, with_reference=True) for each in (Causal.from_pretrained("hub"), model))
    torch.testing.assert_close(*((each.logits, each.value, each.reference_logits) for each in (found, expected)))


@pytest.mark.parametrize("change", ["trained", "merged"])
@pytest.mark.parametrize("wrap", ["critic", "policy", "trainer"])
def test_an_adapter_on_weights_that_are_no_longer_its_bases_takes_them_along(wrap, change, notices):
    model = AutoModelForCausalLM.from_pretrained(base())
    if change == "merged":
        model = get_peft_model(model, tiny.lora()).merge_and_unload()
    else:
        SFTTrainer(model, tiny.arguments(), train_dataset=tiny.completions()).train()
    if wrap == "trainer":
        (run := SFTTrainer(model, tiny.arguments(), peft_config=tiny.lora())).save_model("saved")
        torch.testing.assert_close(SFTTrainer("saved").model(IDS).logits, run.model(IDS).logits)
    else:
        model = (CriticModel.from_backbone if wrap == "critic" else Causal.from_pretrained)(model, lora_rank=2)
        model.save_pretrained("saved")
        reloaded = type(model).from_pretrained("saved")
        torch.testing.assert_close(*(each(IDS, values_only=True) for each in (reloaded, model)))
    assert "no longer those of base" in notices()[0]


def test_a_base_in_another_precision_is_still_that_base(notices):
    for dtype in (torch.bfloat16, torch.float16):
        Causal.from_pretrained(AutoModelForCausalLM.from_pretrained(base(), dtype=dtype).float(), lora_rank=2)
    assert notices() == []


@pytest.mark.parametrize(
    "change", [lambda model: model.resize_token_embeddings(500), lambda model: model.lm_head.weight.mul_(2)]
)
def test_frozen_weights_that_their_base_lacks_are_never_left_out(change):
    change(model := PARTLY_FROZEN["hydra"]("llama"))
    with pytest.raises(ValueError, match="no longer what base has"):
        model.save_pretrained("saved", only_trainable=True)


@pytest.mark.parametrize("options", [{}, {"new_reference": True, "num_layers_unfrozen": 0}])
def test_trainable_parameters_never_build_on_a_checkpoint_that_may_be_deleted(options):
    trainer(PARTLY_FROZEN["hydra"]("llama"), save_only_trainable=True).train()
    model = Causal.from_pretrained("out/checkpoint-4", **options)
    shutil.rmtree("out")
    model.save_pretrained("saved", only_trainable=True)
    found, expected = (each(IDS, with_reference=True) for each in (Causal.from_pretrained("saved"), model))
    torch.testing.assert_close(*((each.logits, each.value, each.reference_logits) for each in (found, expected)))


def test_trainable_parameters_of_a_model_with_buffers_reopen():
    model = AutoModelForSeq2SeqLMWithValueHead.from_pretrained(base("bart"), num_layers_unfrozen=1)
    model.save_pretrained("saved", only_trainable=True)
    reloaded = AutoModelForSeq2SeqLMWithValueHead.from_pretrained("saved")
    torch.testing.assert_close(reloaded.state_dict(), model.state_dict())


def test_a_critic_starts_from_a_stock_classifiers_trainable_parameters():
    (run := trainer(PARTLY_FROZEN["stock"]("llama"), save_only_trainable=True)).train()
    found = CriticModel.from_pretrained("out/checkpoint-4")(IDS, num_actions=1)
    torch.testing.assert_close(found, run.model(IDS[:, :-1]).logits)


@pytest.mark.parametrize("wrap", [str, RewardModel.from_backbone])
def test_an_adapter_that_is_saved_into_its_bases_folder_opens(wrap):
    args = tiny.arguments(output_dir=base(), save_strategy="epoch")
    run = RewardTrainer(wrap("base"), args, train_dataset=tiny.pairs(), peft_config=tiny.lora())
    run.train()
    run.save_model()
    for folder in ("base", "base/checkpoint-2"):
        assert RewardScorer.from_pretrained(folder)(TEXTS) == scores(run)
