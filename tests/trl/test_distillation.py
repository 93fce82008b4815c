"""A distillation script samples, trains, evaluates and logs the same under both libraries."""

from functools import partial

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from peft import PromptTuningConfig

from hf_rlhf_trainers import trl as door

from .. import agents, distilling, online, tiny
from ..distributed import backends
from ..online import PROMPTS
from . import parity
from .parity import rarely
from .sampling import CHATS, EXPERTS, LONG, LORA, policy


def saved_teacher(kind="llama", dtype=torch.float32):
    return tiny.saved(distilling.teacher(kind).to(dtype), f"teacher-{kind}")


def script(rows=PROMPTS, teacher=distilling.teacher, model=policy, adapter=None, keywords=None, **options):
    def extras():
        given = {"teacher_model": teacher(), "peft_config": adapter and tiny.lora(**adapter)}
        return {"eval_dataset": Dataset.from_list(rows[:5]), **given, **(keywords or {})}

    settings = {"max_completion_length": 8, "eval_strategy": "steps", "eval_steps": 2}
    return {"method": "Distillation", "rows": rows, "model": model, "extras": extras, **settings, **options}


def assert_same_run(**options):
    return parity.assert_same_run(**script(**options))


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 2},
        {
            "rows": CHATS,
            "adapter": LORA,
            "beta": 0.3,
            "temperature": 0.7,
            "teacher": partial(saved_teacher, "gemma3_text"),
        },
        {"rows": LONG, "model": EXPERTS, "beta": 0.0, "top_k": 20},
        rarely({"model": EXPERTS, "adapter": LORA, "teacher": partial(distilling.teacher, "mixtral")}),
        rarely({"rows": CHATS, "model": EXPERTS, "gradient_checkpointing": True, "top_p": 0.8, "min_p": 0.05}),
        rarely({"rows": LONG, "adapter": LORA, "beta": 0.5, "shuffle_dataset": False, "logging_steps": 5}),
        rarely({"model": partial(policy, "granite", tie_word_embeddings=True), "max_steps": 4, "seed": 3}),
        rarely({"model": partial(policy, "gpt_neox", hidden_dropout=0.5), "disable_dropout": True}),
        rarely({"generation_kwargs": {"min_new_tokens": 3, "temperature": 0.5}, "repetition_penalty": 1.3}),
        rarely(
            {"teacher": partial(saved_teacher, dtype=torch.bfloat16), "teacher_model_init_kwargs": {"dtype": "float32"}}
        ),
    ],
    ids=lambda options: ",".join(options),
)
def test_a_script_samples_trains_and_evaluates_as_under_trl(options):
    assert_same_run(**options)


def test_several_teachers():
    def teachers():
        return {"a": distilling.teacher(), "b": saved_teacher("granite"), "idle": distilling.teacher(seed=2)}

    rows = [row | {"teacher_id": "abb"[number % 3]} for number, row in enumerate(PROMPTS)]
    theirs, ours = assert_same_run(
        rows=rows, teacher=teachers, gradient_accumulation_steps=2, unlike=["teacher/idle/jsd"]
    )
    assert list(ours.teacher_models) == list(theirs.teacher_models)
    assert tiny.logged(ours, "teacher/idle/jsd") == tiny.logged(theirs, "teacher/idle/jsd") == [None, None]


def on_two_ranks(_backend):
    def teachers():
        return {"a": distilling.teacher(), "b": distilling.teacher("granite")}

    rows = [row | {"teacher_id": "abb"[number % 3]} for number, row in enumerate(PROMPTS * 2)]
    options = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "eval_strategy": "no"}
    assert_same_run(rows=rows, teacher=teachers, model=lambda: online.stopping(tiny.language_model()), **options)


@pytest.mark.launch
@pytest.mark.exhaustive
def test_two_ranks_train_as_under_trl():
    backends.on_ranks("ddp", [on_two_ranks])


def test_an_environments_reward_is_only_logged():
    class Counter:
        def reset(self, level, **_):
            self.level = level
            return " cat" * level

        def get_reward(self):
            return float(self.level)

    rows = [{"prompt": agents.QUESTION, "level": number % 3} for number in range(8)]
    tokenizer = tiny.tokenizer(chat_template=agents.template())
    keywords = {"environment_factory": Counter, "processing_class": tokenizer}
    trainer = parity.trainer(door, **script(rows, keywords=keywords, shuffle_dataset=False, eval_strategy="no"))
    trainer.train()
    assert tiny.logged(trainer, "rewards/Counter/mean") == pytest.approx([3 / 4, 1])
    assert not tiny.logged(trainer, "reward")


def test_a_teacher_keeps_its_saved_dtype_and_is_no_part_of_the_model():
    name = saved_teacher(dtype=torch.bfloat16)
    theirs = parity.trainer(trl, **script(teacher=lambda: name))
    ours = parity.trainer(door, **script(teacher=lambda: None, teacher_model_name_or_path=name))
    assert ours.teacher_models[None].dtype == theirs.teacher_models[None].dtype == torch.bfloat16
    ours.train()
    assert tiny.weights(ours.model).keys() == tiny.weights(theirs.model).keys()
    ours.save_model("saved")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained("saved")
    torch.testing.assert_close(tiny.weights(reloaded), tiny.weights(ours.model))


def test_with_absolute_positions_padding_does_not_shift_a_prompt():
    """TRL gives its left-padded batches no positions, so its loss changes with the batch size."""

    def loss(library, size):
        model = partial(policy, "gpt2")
        options = script(PROMPTS[:4], model=model, top_k=1, per_device_eval_batch_size=size, max_completion_length=1)
        return parity.trainer(library, **options).evaluate()["eval_loss"]

    assert loss(door, 4) == pytest.approx(loss(trl, 1), rel=1e-5) != loss(trl, 4)


async def later(a: int) -> int:
    """Waits.

    Args:
        a: A number.
    """
    return a


class Waiting:
    def reset(self, **_):
        pass

    async def get_reward(self):
        return 0.0


WITH_TOOLS = {"processing_class": tiny.tokenizer(chat_template=agents.template())}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher": partial(distilling.teacher, vocab_size=410)}, "vocab_size"),
        ({"teacher_model_init_kwargs": {"dtype": "float32"}}, "already instantiated"),
        ({"teacher": lambda: {"a": "any"}, "teacher_model_init_kwargs": {"b": {}}}, "unknown teacher IDs"),
        ({"teacher": lambda: {"a": distilling.teacher()}}, "not among the teachers"),
        ({"adapter": {"target_modules": ["lm_head"]}}, "lm_head"),
        (
            {"keywords": {"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)}},
            "Prompt-learning",
        ),
    ],
)
def test_what_trl_refuses_is_refused(options, message):
    for library in (trl, door):
        with pytest.raises(ValueError, match=message):
            parity.trainer(library, **script(**options)).train()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keywords": {"tools": [later], **WITH_TOOLS}}, "Async tools"),
        ({"keywords": {"environment_factory": Waiting, **WITH_TOOLS}}, "Async `get_reward`"),
        ({"teacher": lambda: None}, "Pass teacher_model"),
    ],
)
def test_options_are_refused_before_anything_loads(options, message):
    with pytest.raises(ValueError, match=message):
        parity.trainer(door, **script(model=lambda: "no-such-model", **options))
