import copy
import gc
import pickle
import weakref
from collections import Counter

import pytest
from torch import nn

from hf_rlhf_trainers import AutoModelForCausalLMWithValueHead
from hf_rlhf_trainers.module_tree import all_modules

from . import online, tiny


def test_a_change_anywhere_in_the_model_is_seen():
    model = nn.Sequential(nn.Sequential(nn.ReLU()), nn.Tanh())
    for change in (
        lambda: None,
        lambda: model[0].append(nn.Dropout()),
        lambda: model[0].__setitem__(0, nn.GELU()),
        lambda: model.pop(1),
    ):
        change()
        assert all_modules(model) == list(model.modules())


def test_a_model_is_copied_pickled_and_freed_as_if_nothing_were_known_of_it():
    all_modules(model := nn.Sequential(nn.ReLU()))
    duplicate, alive = copy.deepcopy(model), weakref.ref(model)
    assert all_modules(duplicate) == [duplicate, duplicate[0]]
    assert b"hf_rlhf_trainers" not in pickle.dumps(model)
    gc.disable()
    try:
        del model
        assert alive() is None
    finally:
        gc.enable()


def model_and_options(form):
    if form == "trained adapter":
        return online.fine_tuned("live_adapter"), {}
    if form == "frozen layers":
        return AutoModelForCausalLMWithValueHead.from_pretrained(online.base(), num_layers_unfrozen=1), {}
    if form == "adapter":
        return online.base(), {"peft_config": tiny.lora(init_lora_weights=True, lora_dropout=0.1)}
    return online.base(form), {}


@pytest.mark.parametrize(
    ("method", "form"),
    [
        *((method, "adapter") for method in online.METHODS),
        *(("dpo", form) for form in ("llama", "trained adapter", "frozen layers", "qwen3_5_text", "bloom", "t5")),
        *((method, "gpt_oss") for method in ("sft", "reward")),
    ],
)
def test_a_batch_does_not_walk_the_model(method, form, monkeypatch):
    trainer, walks, counted = online.METHODS[method](*model_and_options(form), max_steps=3), Counter(), []
    step = trainer.training_step

    def counting(name):
        walk = getattr(nn.Module, name)
        return lambda module, *args, **kwargs: walks.update([(name, type(module))]) or walk(module, *args, **kwargs)

    def counted_step(model, inputs, count):
        walks.clear()
        loss = step(model, inputs, count)
        trainer.floating_point_ops(inputs)
        counted.append(dict(walks))
        return loss

    for name in ("named_modules", "named_children"):
        monkeypatch.setattr(nn.Module, name, counting(name))
    trainer.training_step = counted_step
    trainer.train()
    assert counted[0]  # The first batch finds out what the others need.
    assert counted[1:] == [{}, {}]
