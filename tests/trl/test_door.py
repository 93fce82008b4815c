"""What holds for every trainer in `hf_rlhf_trainers.trl`."""

import dataclasses
import inspect
from pathlib import Path

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from huggingface_hub import ModelCard
from peft import PeftModel

import hf_rlhf_trainers as ours
from hf_rlhf_trainers import trl as door
from hf_rlhf_trainers.trl import rows as steps
from hf_rlhf_trainers.trl.configs import added_fields

from .. import tiny
from . import parity, scripts

every_method = pytest.mark.parametrize("method", scripts.METHODS)


@every_method
def test_the_signature_and_the_config_are_trls(method):
    def signature(library):
        parameters = inspect.signature(getattr(library, f"{method}Trainer")).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters]

    assert signature(door) == signature(trl)
    assert getattr(door, f"{method}Config") is getattr(trl, f"{method}Config")


@every_method
def test_every_field_is_honoured_harmless_or_refused(method):
    options, fields = getattr(door, f"{method}Trainer").options, added_fields(getattr(trl, f"{method}Config"))
    assert fields.keys() - options.known == set()
    decided = [*options.honoured, *options.harmless, *options.refused]
    assert len(set(decided)) == len(decided)


@every_method
def test_a_refused_field_is_named_with_its_advice_before_any_weights_load(method):
    options, fields = getattr(door, f"{method}Trainer").options, added_fields(getattr(trl, f"{method}Config"))
    keywords = scripts.needs(method) | {"train_dataset": Dataset.from_list(tiny.pairs())}
    for name in fields.keys() & options.refused:
        args = parity.config(method, **scripts.OPTIONS.get(method, {}))
        setattr(args, name, "changed")
        with pytest.raises(ValueError, match=f"{name}='changed' is not supported") as error:
            getattr(door, f"{method}Trainer")("no-such-model", args=args, **keywords)
        assert options.refused[name] in str(error.value)
    assert all(advice.endswith(".") for advice in options.refused.values())


def test_a_field_of_a_later_trl_is_refused_once_it_is_set():
    later = dataclasses.make_dataclass("SFTConfig", [("novelty", int, 0)], bases=(trl.SFTConfig,))
    later.__module__, rows = "trl.later", Dataset.from_list(tiny.completions())
    door.SFTTrainer(tiny.saved(tiny.language_model()), tiny.arguments(later), train_dataset=rows)
    with pytest.raises(ValueError, match="novelty=1 is not supported"):
        door.SFTTrainer("base", tiny.arguments(later, novelty=1), train_dataset=rows)


@every_method
def test_a_script_sees_its_own_model_throughout(method, notices):
    model, seen = scripts.model_for(method), []

    class Watcher(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model=None, **_):
            seen.extend([model, trainer.model])

        on_train_begin = on_save = on_evaluate = on_prediction_step = on_step_end

    rows = Dataset.from_list(scripts.ROWS.get(method, scripts.PROMPTS))
    options = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "load_best_model_at_end": True}
    trainer = scripts.trainer(door, method, model, options=options, callbacks=[Watcher()], eval_dataset=rows)
    create = trainer.create_optimizer
    trainer.create_optimizer = lambda: seen.append(trainer.model) or create()
    trainer.train()
    assert len(seen) > 10 and all(each is model for each in [*seen, trainer.model])
    assert type(model).from_pretrained("out/checkpoint-2").state_dict().keys() == model.state_dict().keys()
    assert notices() == []

    theirs = scripts.trainer(trl, method, tiny.saved(scripts.model_for(method)))
    assert set(theirs.model.model_tags) <= set(model.model_tags)
    assert set(theirs.model.model_tags) <= set(ModelCard.load("out/README.md").data.tags)


@pytest.mark.parametrize("method", ["DPO", "KTO", "GRPO", "RLOO"])
def test_the_reference_is_a_frozen_copy_or_none_under_an_adapter(method):
    trainer = scripts.trainer(door, method)
    before = tiny.weights(trainer.model)
    trainer.train()
    assert type(trainer.ref_model) is type(trainer.model)
    assert tiny.relative_error(tiny.weights(trainer.ref_model), before) == 0
    assert tiny.relative_error(tiny.weights(trainer.model), before) > 0

    adapted = scripts.trainer(door, method, peft_config=tiny.lora())
    assert isinstance(adapted.model, PeftModel) and adapted.ref_model is None


@every_method
def test_the_tokenizer_beside_a_loaded_model_is_the_trainers_and_is_saved(method):
    model = scripts.model_for(method)
    trainer = scripts.trainer(door, method, model.from_pretrained(tiny.saved(model)), processing_class=None)
    trainer.save_model("saved")
    saved = transformers.AutoTokenizer.from_pretrained("saved")
    assert saved.get_vocab() == trainer.processing_class.get_vocab() == tiny.tokenizer().get_vocab()


def test_the_reference_can_be_assigned_only_to_itself():
    trainer = scripts.trainer(door, "DPO")
    trainer.ref_model = reference = trainer.ref_model.to("cpu")
    with pytest.raises(AttributeError, match="pass it to the constructor"):
        trainer.ref_model = scripts.model_for("DPO")
    assert trainer.ref_model is reference


@pytest.mark.parametrize(
    "adapter", [None, pytest.param(tiny.lora(), marks=pytest.mark.exhaustive)], ids=["full", "LoRA"]
)
@every_method
def test_a_resumed_run_equals_an_uninterrupted_one(method, adapter):
    options = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch", "learning_rate": 1e-3}
    whole, resumed = (scripts.trainer(door, method, options=options, peft_config=adapter) for _ in range(2))
    whole.train()
    resumed.train("out/checkpoint-2")
    assert tiny.relative_error(tiny.weights(resumed.model), tiny.weights(whole.model)) < 1e-7


def test_a_checkpoint_holds_what_the_top_level_trainers_does_and_resumes_in_the_other():
    saving = {"save_strategy": "steps", "save_steps": 1}
    args = parity.config("DPO", output_dir="top", **saving)
    (top := ours.DPOTrainer(tiny.language_model(), args, None, tiny.pairs(), None, tiny.tokenizer())).train()
    (resumed := scripts.trainer(door, "DPO", options=saving)).train("top/checkpoint-1")
    assert tiny.relative_error(tiny.weights(resumed.model), tiny.weights(top.model.pretrained_model)) < 1e-6
    files = [{file.name for file in Path(folder, "checkpoint-2").iterdir()} for folder in ("top", "out")]
    assert files[0] == files[1]


def test_an_optimizer_on_the_scripts_own_names_trains_those_weights():
    model = tiny.language_model()
    before, chosen = tiny.weights(model), model.get_parameter("model.norm.weight")
    scripts.trainer(door, "DPO", model, optimizers=(torch.optim.SGD([chosen], lr=1.0), None)).train()
    assert [name for name, each in tiny.weights(model).items() if not each.equal(before[name])] == ["model.norm.weight"]


@pytest.mark.parametrize(
    ("name", "compute_metrics", "is_known"),
    [
        ("rewards/accuracies", None, True),
        ("own", lambda _: {"own": 1.0}, True),
        ("other", lambda _: {"own": 1.0}, False),
    ],
)
def test_metric_for_best_model_is_checked_before_the_first_step(name, compute_metrics, is_known):
    options = {"eval_strategy": "steps", "metric_for_best_model": name}
    rows = Dataset.from_list(tiny.pairs())
    trainer = scripts.trainer(door, "DPO", options=options, eval_dataset=rows, compute_metrics=compute_metrics)
    if is_known:
        trainer.train()
        assert trainer.state.best_metric == max(tiny.logged(trainer, f"eval_{name}"))
    else:
        with pytest.raises(ValueError, match=r"metric_for_best_model='other'.*eval_own"):
            trainer.train()
        assert trainer.state.global_step == 0


def test_a_name_is_loaded_with_the_quantization_config():
    pytest.importorskip("bitsandbytes")
    name, quantization = tiny.saved(tiny.language_model()), transformers.BitsAndBytesConfig(load_in_4bit=True)
    keywords = {"peft_config": tiny.lora(), "quantization_config": quantization}
    trainers = [scripts.trainer(library, "SFT", name, **keywords) for library in (trl, door)]
    assert trainers[1].model.is_loaded_in_4bit
    for each in trainers:
        each.train()
    assert tiny.logged(trainers[1]) == pytest.approx(tiny.logged(trainers[0]), rel=1e-3)
    with pytest.raises(ValueError, match="both"):
        scripts.trainer(door, "SFT", name, options={"model_init_kwargs": {"quantization_config": {}}}, **keywords)


@pytest.mark.parametrize("library", [door, ours], ids=["door", "top level"])
def test_remote_code_runs_only_if_the_config_trusts_it(library, monkeypatch, tmp_path):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = tiny.language_model()
    model.config.auto_map = {"AutoModelForCausalLM": "own.OwnForCausalLM"}
    model.save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    Path("base/own.py").write_text("import transformers\nclass OwnForCausalLM(transformers.LlamaForCausalLM): pass\n")
    config = Path("base/config.json")
    config.write_text(config.read_text().replace('"LlamaForCausalLM"', '"OwnForCausalLM"'))

    def class_name(**options):
        rows = Dataset.from_list(tiny.completions())
        return type(library.SFTTrainer("base", parity.config("SFT", **options), train_dataset=rows).model).__name__

    assert (class_name(), class_name(trust_remote_code=True)) == ("LlamaForCausalLM", "OwnForCausalLM")


def test_plain_arguments_become_a_config_and_other_kinds_are_refused():
    rows, name = Dataset.from_list(tiny.completions()), tiny.saved(tiny.language_model())
    args = door.SFTTrainer(name, tiny.arguments(learning_rate=0.5), train_dataset=rows).args
    assert (type(args), args.learning_rate, args.max_length) == (trl.SFTConfig, 0.5, 1024)
    with pytest.raises(TypeError, match="SFTConfig or TrainingArguments, not DPOConfig"):
        door.SFTTrainer(name, parity.config("DPO"), train_dataset=rows)
    with pytest.raises(ValueError, match="`train_dataset` is required"):
        door.SFTTrainer(name, parity.config("SFT"))
    with pytest.raises(TypeError, match="must be a `Dataset` or `IterableDataset`, not list"):
        door.SFTTrainer(name, parity.config("SFT"), train_dataset=tiny.completions())


@pytest.mark.parametrize("method", ["SFT", "Reward", "DPO", "KTO"])
def test_a_subclass_that_overrides_a_private_method_of_trls_is_refused(method):
    own = type("Own", (getattr(door, f"{method}Trainer"),), {"_prepare_dataset": lambda *_: None})
    with pytest.raises(TypeError, match="_prepare_dataset"):
        own("no-such-model", train_dataset=Dataset.from_list(tiny.pairs()))


@pytest.mark.parametrize("method", ["DPO", "KTO"])
def test_a_subclass_and_a_callback_reach_what_they_reach_in_trl(method):
    def run(library):
        class Own(getattr(library, f"{method}Trainer")):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
                mode = "train" if self.model.training else "eval"
                self._metrics[mode]["top"].append(outputs.logits[:, 0].max().item())
                return loss

        class Schedule(transformers.TrainerCallback):
            def on_step_end(self, *_, **__):
                trainer.beta *= 5
                setattr(trainer, *(("loss_weights", [2.0]) if method == "DPO" else ("desirable_weight", 2.0)))

        models, rows = (tiny.language_model(), tiny.language_model()), Dataset.from_list(tiny.pairs())
        trainer = Own(*models, parity.config(method), None, rows, rows, tiny.tokenizer(), callbacks=[Schedule()])
        trainer.train()
        return trainer.state.log_history[1] | trainer.evaluate()

    parity.assert_same_logs(run(door), run(trl))


def test_a_training_set_that_a_script_puts_in_place_is_not_prepared_again():
    def losses(library):
        trainer = scripts.trainer(library, "SFT", options={"shuffle_dataset": True})
        trainer.train_dataset = trainer.train_dataset.select(range(7))
        trainer.train()
        return tiny.logged(trainer)

    assert losses(door) == pytest.approx(losses(trl), rel=1e-4)


@pytest.mark.parametrize(
    "option", [{"eos_token": "<nope>"}, {"chat_template_path": "nope.jinja"}, {"dataset_text_field": "nope"}]
)
def test_a_name_that_does_not_exist_is_refused_before_any_weights_load(option):
    with pytest.raises((ValueError, FileNotFoundError), match="nope"):
        scripts.trainer(door, "SFT", "no-such-model", [{"text": "a"}], option)


def test_rows_that_another_release_cached_are_not_reused(monkeypatch):
    Dataset.from_list(tiny.pairs(2)).save_to_disk("rows")
    stored, args = Dataset.load_from_disk("rows"), parity.config("DPO")

    def cache_files():
        made = steps.mapped(stored, dict, args), steps.kept(stored, bool, args, "")
        return {file["filename"] for each in made for file in each.cache_files if "cache-" in file["filename"]}

    before = cache_files()
    assert len(before) == 2 and cache_files() == before
    monkeypatch.setattr(steps, "code_digest", lambda: "another")
    assert cache_files().isdisjoint(before)
