"""Scripts that subclass a trainer, change it afterwards, or take over a run of TRL's."""

import inspect
import re
import shutil

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from peft import PeftModel, get_peft_model

from hf_rlhf_trainers import trl as door

from .. import online, tiny
from . import parity, sampling, scripts

SAMPLERS = ["GRPO", "RLOO", "Distillation"]
ACCUMULATED = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}


def trainer(library, method, methods=None, rows=None, peft_config=None, **options):
    """An instance of a subclass with these `methods`, on a model in a folder, where TRL finds its reference."""
    own = type("Own", (getattr(library, f"{method}Trainer"),), methods or {})
    model = online.base() if method in SAMPLERS else tiny.saved(scripts.model_for(method))
    args = parity.config(method, **scripts.OPTIONS.get(method, {}) | options)
    rows = Dataset.from_list(rows or scripts.ROWS.get(method, scripts.PROMPTS))
    needs = {"reward_funcs": sampling.letters} if method in ("GRPO", "RLOO") else scripts.needs(method)
    torch.manual_seed(0)
    return own(model=model, args=args, train_dataset=rows, peft_config=peft_config, **needs)


def changes(trainer, before):
    return {name: each - before[name] for name, each in tiny.weights(trainer.model).items() if ".ref" not in name}


def assert_same(script):
    """`script(library)` gives a trainer, which must train and log alike under both."""

    def run(library):
        before = tiny.weights((each := script(library)).model)
        each.train()
        return changes(each, before), each.state.log_history

    (expected, expected_logs), (found, logs) = run(trl), run(door)
    assert tiny.relative_error(found, expected) < 1e-3
    for own, theirs in zip(logs, expected_logs, strict=True):
        parity.assert_same_logs(own, theirs)


def parent(self):
    return super(type(self), self)


@pytest.mark.parametrize("method", scripts.METHODS)
def test_a_term_added_to_the_loss_has_trls_weight_under_accumulation(method):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return parent(self).compute_loss(model, inputs) + 0.01 * self.model.model.norm.weight.square().sum()

    assert_same(lambda library: trainer(library, method, {"compute_loss": compute_loss}, **ACCUMULATED))


@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
def test_compute_loss_gets_one_advantage_for_each_completion(method):
    def compute_loss(self, model, inputs, **stock):
        inputs["advantages"] = inputs["advantages"] - inputs["advantages"].mean() + torch.tensor([0.0, 1, 2, 3])
        return parent(self).compute_loss(model, inputs, **stock)

    assert_same(lambda library: trainer(library, method, {"compute_loss": compute_loss}))


@pytest.mark.parametrize("loss_type", ["dapo", "vespo"])
def test_compute_loss_may_give_each_token_its_own_advantage(loss_type):
    def compute_loss(self, model, inputs, **stock):
        width = inputs["completion_ids" if "completion_ids" in inputs else "log_probs"].shape[1]
        inputs["advantages"] = inputs["advantages"][:, None] + torch.arange(width) / 2
        return parent(self).compute_loss(model, inputs, **stock)

    def script(library):
        return trainer(library, "GRPO", {"compute_loss": compute_loss}, loss_type=loss_type)

    assert_same(script)


def test_a_subclass_keeps_advantages_that_differ_between_tokens():
    def advantages(self, rollout):
        return torch.arange(rollout.loss_mask.shape[1]) * rollout.loss_mask.float()

    def loss(self, batch, policy):
        seen.append(batch.advantages.equal(torch.arange(batch.loss_mask.shape[1]) * batch.loss_mask.float()))
        return parent(self).loss(batch, policy)

    seen = []
    trainer(door, "RLOO", {"advantages": advantages, "loss": loss}).train()
    assert seen == [True, True]


@pytest.mark.parametrize("method", ["SFT", "Reward", "DPO", "KTO"])
def test_a_collator_that_is_assigned_later_gets_the_other_columns(method):
    def compute_loss(self, model, inputs, **stock):
        return inputs.pop("weight").mean() * parent(self).compute_loss(model, inputs, **stock)

    def script(library):
        rows = [row | {"weight": at / 4, "notes": [{"a": "b"}]} for at, row in enumerate(scripts.ROWS[method])]
        own = trainer(library, method, {"compute_loss": compute_loss}, rows, remove_unused_columns=False)
        collate = own.data_collator
        own.data_collator = lambda rows: collate(rows) | {"weight": torch.tensor([row["weight"] for row in rows])}
        return own

    assert_same(script)


@pytest.mark.parametrize("method", ["DPO", "KTO"])
def test_a_key_that_nothing_reads_is_refused(method):
    collate = (own := trainer(door, method)).data_collator
    own.data_collator = lambda rows: collate(rows) | {"weight": torch.ones(len(rows))}
    with pytest.raises(ValueError, match="holds weight"):
        own.train()


def test_trls_collator_keeps_packed_documents_apart_when_it_is_assigned_later():
    def script(library):
        own = trainer(library, "SFT", packing=True, max_length=64)
        own.data_collator = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(0, padding_free=True)
        return own

    assert_same(script)


ASSIGNMENTS = [
    ("DPO", {"ld_alpha": 0.2, "f_divergence_type": "js_divergence"}, {}),
    ("Distillation", {"temperature": 0.3}, {}),
    ("GRPO", {"max_completion_length": 2}, {"loss_type": "dr_grpo"}),
    ("GRPO", {"num_iterations": 2, "num_generations": 4, "shuffle_dataset": False}, {}),
    ("GRPO", {"reward_funcs": [sampling.is_short]}, {}),
    (
        "RLOO",
        {"reward_funcs": [sampling.letters, sampling.sometimes], "reward_func_names": ["a", "b"]}
        | {"reward_processing_classes": [None, None], "reward_weights": torch.tensor([1.0, 2.0])},
        {},
    ),
]


@pytest.mark.parametrize(("method", "values", "options"), ASSIGNMENTS, ids=[next(iter(a[1])) for a in ASSIGNMENTS])
def test_an_attribute_that_is_assigned_takes_effect(method, values, options):
    def script(library):
        own = trainer(library, method, **options)
        for name, value in values.items():
            setattr(own, name, value)
        return own

    assert_same(script)


def test_template_keywords_and_reward_functions_may_be_changed_in_place():
    def script(library):
        own = trainer(library, "GRPO", rows=sampling.CHATS)
        own.processing_class.chat_template = "{{ first }}{{ second }}" + tiny.CHATML
        own.chat_template_kwargs = {"first": " cat"}
        own.chat_template_kwargs["second"] = " dog"
        own.reward_funcs[0] = sampling.sometimes
        return own

    assert_same(script)


def test_assigning_leaves_the_earlier_value_as_it_was():
    own = trainer(door, "GRPO", chat_template_kwargs={"a": 1})
    functions, keywords = own.reward_funcs, own.chat_template_kwargs
    own.reward_funcs, own.chat_template_kwargs = [sampling.is_short], None
    assert (functions, keywords) == ([sampling.letters], {"a": 1})


@pytest.mark.parametrize("name", ["beta", "max_completion_length", "reward_funcs", "chat_template_kwargs", "ref_model"])
def test_the_constructor_replaces_what_a_subclass_assigned_before_it(name):
    def __init__(self, **stock):
        setattr(self, name, "early")
        assert getattr(self, name) == "early"
        parent(self).__init__(**stock)

    assert getattr(trainer(door, "GRPO", {"__init__": __init__}), name) != "early"


def test_a_trainer_without_a_reference_holds_a_scripts_own_but_cannot_take_up_a_kl_term():
    own = trainer(door, "GRPO", beta=0.0)
    own.ref_model, own.beta = (reference := tiny.language_model()), 0.1
    assert own.ref_model is reference
    with pytest.raises(ValueError, match="created with beta=0"):
        own.train()


@pytest.mark.parametrize(
    ("method", "options"), [("GRPO", ACCUMULATED), ("RLOO", sampling.REUSED), ("Distillation", {})]
)
def test_on_step_begin_comes_once_and_before_the_rollout(method, options):
    class Curriculum(transformers.TrainerCallback):
        def __init__(self, sampling_config):
            self.sampling_config = sampling_config

        def on_step_begin(self, *_, **__):
            self.sampling_config.max_new_tokens += 1

    def script(library):
        (own := trainer(library, method, **options)).add_callback(Curriculum(own.generation_config))
        return own

    assert_same(script)


def test_sft_averages_batches_if_a_script_says_that_the_model_takes_no_count():
    def script(library):
        (own := trainer(library, "SFT", **ACCUMULATED)).model_accepts_loss_kwargs = False
        return own

    assert_same(script)


def test_a_reward_function_cannot_be_added_without_its_name_and_weight():
    (own := trainer(door, "GRPO")).reward_funcs.append(sampling.is_short)
    with pytest.raises(ValueError, match="2 reward_funcs, so reward_func_names"):
        own.train()


# TRL reads these only in its constructor, or they concern speed, or they choose a part that is built there.
NOT_SETTINGS = {"padding_free", "pad_to_multiple_of", "precompute_ref_logps", "log_multimodal"}
NOT_SETTINGS |= {"top_p", "top_k", "min_p", "repetition_penalty", "use_transformers_continuous_batching", "use_vllm"}
NOT_SETTINGS |= {"vllm_mode", "vllm_gpu_memory_utilization", "vllm_tensor_parallel_size"}
READ_FROM_THE_TRAINER = {"epsilon_low", "epsilon_high", "num_generations_eval"}


@pytest.mark.parametrize("method", scripts.METHODS)
def test_every_option_that_trl_copies_to_its_trainer_is_tied_to_ours(method):
    source, own = inspect.getsource(getattr(trl, f"{method}Trainer").__init__), getattr(door, f"{method}Trainer")
    copied = {*re.findall(r"self\.([a-z]\w*) = \(?\s*args\.\w+", source)} - NOT_SETTINGS - READ_FROM_THE_TRAINER
    copied -= {"temperature"} if method in ("GRPO", "RLOO") else set()  # There too, only the constructor reads it.
    assert {name for name in copied if not inspect.isdatadescriptor(inspect.getattr_static(own, name, None))} == set()


@pytest.mark.parametrize("method", scripts.METHODS)
def test_an_override_of_any_of_trls_methods_is_either_called_or_refused(method):
    theirs, own = (getattr(library, f"{method}Trainer") for library in (trl, door))
    names = {name for name in vars(theirs) if inspect.isfunction(getattr(theirs, name))}
    assert {name for name in names if not hasattr(own, name)} - {*own.private_hooks} == set()
    with pytest.raises(TypeError, match="remove_unused_columns=False"):
        trainer(door, method, {"_set_signature_columns_if_needed": lambda _: None})


def test_a_model_cannot_take_the_place_of_one_that_has_a_reference():
    own = trainer(door, "DPO")
    own.model = get_peft_model(own.model, tiny.lora())
    with pytest.raises(ValueError, match=r"trainer\.model was replaced"):
        own.train()


@pytest.mark.parametrize("method", SAMPLERS)
def test_tokens_count_when_they_are_sampled_also_if_trainer_would_count_them(method):
    assert_same(lambda library: trainer(library, method, include_num_input_tokens_seen="all"))


RESUMED = {
    **{method: (method, {}) for method in ("DPO", "KTO", *SAMPLERS)},
    "LoRA": ("DPO", {"peft_config": tiny.lora()}),
    "adaptive entropy": ("GRPO", {"use_adaptive_entropy": True, "entropy_target": 99.0, "entropy_coef_delta": 0.3}),
}


@pytest.mark.parametrize(("method", "options"), RESUMED.values(), ids=RESUMED)
def test_a_run_that_trl_checkpointed_ends_as_trls_uninterrupted_one(method, options):
    options = options | {"optim": "adamw_torch", "learning_rate": 1e-3, "max_steps": 4}
    whole, resumed = (trainer(each, method, save_strategy="steps", save_steps=2, **options) for each in (trl, door))
    before = tiny.weights(resumed.model)
    whole.train()
    shutil.rmtree("out/checkpoint-4")
    resumed.train(True)
    expected, found = (changes(each, before) for each in (whole, resumed))
    assert tiny.relative_error(found, expected) < 1e-3


def test_the_reference_adapter_in_trls_checkpoint_is_restored():
    def script(library, folder):
        model = PeftModel.from_pretrained(tiny.language_model().from_pretrained(base), folder, is_trainable=True)
        return scripts.trainer(
            library, "DPO", model, options={"max_steps": 3, "save_strategy": "steps", "save_steps": 2}
        )

    base = tiny.saved(tiny.language_model())
    get_peft_model(tiny.language_model(), tiny.lora(init_lora_weights=False)).save_pretrained("adapter")
    (whole := script(trl, "adapter")).train()
    (resumed := script(door, "out/checkpoint-2")).train("out/checkpoint-2")
    assert tiny.logged(resumed) == pytest.approx(tiny.logged(whole), rel=1e-4)


def test_a_run_that_trl_checkpointed_within_a_rollout_samples_again():
    trainer(trl, "GRPO", num_iterations=2, max_steps=1, save_strategy="steps", save_steps=1).train()
    (own := trainer(door, "GRPO", num_iterations=2)).train(True)
    assert len(tiny.logged(own, "reward")) == len(tiny.logged(own)) == 2


def test_a_precomputed_reference_is_not_taken_from_the_policy_that_trl_has_trained():
    trainer(trl, "DPO", max_steps=1, save_strategy="steps", save_steps=1).train()
    with pytest.raises(ValueError, match=r"by another library.*Pass the original model as ref_model"):
        trainer(door, "DPO", precompute_ref_log_probs=True).train(True)


def test_trls_helpers_can_be_imported_but_not_its_other_trainers():
    assert (door.TrlParser, door.ModelConfig) == (trl.TrlParser, trl.ModelConfig)
    others = [name for name in trl.__all__ if name.endswith("Trainer") and name not in door.__all__]
    assert others and not any(hasattr(door, name) for name in [*others, "nothing"])
