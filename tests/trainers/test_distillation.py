"""`DistillationTrainer` against the divergence of all the logits, one row at a time."""

import copy
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from peft import PromptTuningConfig, get_peft_model
from safetensors.torch import load_file

from hf_rlhf_trainers import DataError, DistillationTrainer, Loss, SFTArguments, SFTTrainer
from hf_rlhf_trainers.data.branches import split_branches

from .. import agents, distilling, online, tiny
from ..data.test_branches import CHATS, FORGETFUL
from ..distilling import divergences, teacher
from ..rollouts.server import Server
from ..samples import jsonl, say
from ..simulated_device import simulated_device

exhaustive = pytest.mark.exhaustive


def check_first_step(trainer, expected_loss):
    """`expected_loss(student)` is computed after the step, on a copy from before it."""
    student = copy.deepcopy(trainer.model.pretrained_model)
    gradients = {name.removeprefix("pretrained_model."): each for name, each in online.gradients(trainer)[0].items()}
    expected = expected_loss(student)
    assert tiny.logged(trainer)[0] == pytest.approx(expected.item(), rel=1e-4)
    assert tiny.relative_error(gradients, tiny.gradients(student, expected)) < 1e-4


def rollout_rows(trainer):
    """The rows of the latest step."""
    tensors = trainer.rollout_manager.tensors
    rows = zip(tensors["input_ids"], tensors["labels"], tensors["attention_mask"].bool(), strict=True)
    return [{"input_ids": ids[mask].tolist(), "labels": labels[mask].tolist()} for ids, labels, mask in rows]


def with_bias(model):
    model.lm_head.bias = torch.nn.Parameter(torch.randn(tiny.VOCABULARY))
    return model


def with_adapter(model, **options):
    return get_peft_model(model, tiny.lora(target_modules=["q_proj", "lm_head"], **options))


def with_own_forward(model):
    """Nothing is known of what it does after its head, so it is run whole."""

    class Shifted(type(model)):
        def forward(self, input_ids=None, attention_mask=None, **inputs):
            output = super().forward(input_ids, attention_mask, **inputs)
            output.logits = output.logits.roll(1, -1)
            return output

    model.__class__ = Shifted
    return model


def with_learnt_prompt(model):
    return get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


student = tiny.language_model
PAIRS = {
    "another width": lambda: (student(), teacher()),
    "tied, and a capped teacher": lambda: (student("gpt2"), teacher("gemma3_text")),
    "capped, and a scaled teacher": lambda: (student("gemma3_text"), teacher("granite")),
    "biases": lambda: (with_bias(student("granite")), with_bias(teacher())),
    "adapters on the heads": lambda: (with_adapter(student()), with_adapter(teacher(), lora_dropout=0.5)),
    "own forwards": lambda: (with_own_forward(student()), with_own_forward(teacher())),
    "dropout": lambda: (student("gpt2", resid_pdrop=0.5), teacher("gpt2", resid_pdrop=0.5)),
    "encoder-decoders": lambda: (student("t5"), teacher("bart")),
}
MORE_PAIRS = {
    "experts, and a hybrid teacher": lambda: (student("mixtral"), teacher("qwen3_5_text")),
    "a hybrid, and a teacher that cannot be packed": lambda: (student("jamba"), teacher("bloom")),
    "projected states": lambda: (student("opt"), teacher("opt")),
    "learnt prompts": lambda: (with_learnt_prompt(student()), with_learnt_prompt(teacher())),
    "a scaled decoder": lambda: (student("bart"), teacher("t5")),
}


@pytest.mark.parametrize("pair", [*PAIRS, *(pytest.param(each, marks=exhaustive) for each in MORE_PAIRS)])
def test_given_text_has_the_loss_and_gradient_of_all_the_logits(pair):
    model, teacher_model = (PAIRS | MORE_PAIRS)[pair]()
    rows = tiny.tokenized(32, model.config.is_encoder_decoder)  # More than one chunk of labels.
    trainer = distilling.trainer(
        model, teacher_model, rows, lmbda=0, beta=0.3, temperature=0.8, per_device_train_batch_size=32
    )
    check_first_step(trainer, lambda model: divergences(model, teacher_model, rows, 0.3, 0.8).mean())


@pytest.mark.parametrize(
    "settings",
    [
        {"beta": 0.0, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
        {"beta": 1.0, "gradient_checkpointing": True, "max_tokens_per_forward": 20},
        {"beta": 0.5, "fast_path": False},
    ],
    ids=["accumulated", "budget", "padded"],
)
def test_samples_have_the_loss_and_gradient_of_all_the_logits(settings):
    trainer = distilling.trainer(rows=online.PROMPTS[:4], **settings)
    check_first_step(
        trainer, lambda model: divergences(model, teacher(), rollout_rows(trainer), settings["beta"]).mean()
    )
    assert trainer.compute_path.fast == settings.get("fast_path", True)
    for row, given in zip(rollout_rows(trainer), online.PROMPTS, strict=False):
        assert row["input_ids"][: row["labels"].count(-100)] == tiny.tokenizer().encode(given["prompt"])


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        ([{"text": " the cat sat"}, {"text": " the cat ran over"}], {}),
        (CHATS, {}),
        (tiny.completions(3), {"max_length": 9, "train_on": "all"}),
        ([{"input_ids": [0, 7, 8, 9], "attention_mask": [0, 1, 1, 1], "completion_mask": [0, 0, 0, 1]}], {}),
    ],
    ids=["texts", "branches", "cut", "masks"],
)
def test_given_text_is_what_fine_tuning_would_learn(rows, settings):
    options, rows = {"processing_class": tiny.tokenizer(chat_template=FORGETFUL)}, datasets.Dataset.from_list(rows)
    encoded = SFTTrainer(student(), tiny.arguments(SFTArguments, **settings), train_dataset=rows, **options)
    learnt = [branch for row in encoded.train_dataset for branch in split_branches(row)]
    learnt = learnt if "labels" in learnt[0] else [{"input_ids": [7, 8, 9], "labels": [-100, -100, 9]}]
    trainer = distilling.trainer(rows=rows, options=options, **settings)
    check_first_step(trainer, lambda model: divergences(model, teacher(), learnt).mean())


@pytest.mark.parametrize("rows", [tiny.completions(40), tiny.tokenized(40)], ids=["raw", "tokenised"])
def test_lmbda_is_the_share_of_rows_that_are_sampled_for(rows):
    trainer = distilling.trainer(rows=rows, lmbda=0.25, per_device_train_batch_size=40)
    check_first_step(trainer, lambda model: divergences(model, teacher(), rollout_rows(trainer)).mean())
    pairs = list(zip(rollout_rows(trainer), tiny.tokenized(40), strict=True))
    assert 4 <= sum(row["input_ids"] != given["input_ids"] for row, given in pairs) <= 16
    for row, given in pairs:
        prompt = given["labels"].count(-100)
        assert (row["labels"].count(-100), row["input_ids"][:prompt]) == (prompt, given["input_ids"][:prompt])


@pytest.mark.parametrize("budget", [None, 20])
def test_each_row_learns_from_the_teacher_that_it_names(budget):
    teachers = {"a": teacher(), "idle": teacher(seed=2), "b": teacher("gemma3_text")}
    rows = [row | {"teacher_id": "abb"[number % 3]} for number, row in enumerate(tiny.tokenized(32))]
    sizes = {"per_device_train_batch_size": 32, "per_device_eval_batch_size": 7, "max_tokens_per_forward": budget}
    trainer = distilling.trainer(None, teachers, rows, lmbda=0, **sizes)

    def loss(model):
        return torch.cat([divergences(model, teachers[row["teacher_id"]], [row]) for row in rows]).mean()

    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(loss(student()).item(), rel=1e-5)
    check_first_step(trainer, loss)
    with pytest.raises(ValueError, match="`teacher_id='c'`, which is not among the teachers"):
        trainer.evaluate([rows[0] | {"teacher_id": "c"}])


@pytest.mark.parametrize("container", [list, jsonl])
def test_by_default_only_the_rows_without_an_answer_are_sampled_for(container):
    asking, answered = CHATS[0]["messages"][:3], CHATS[1]["messages"]
    rows = [{"prompt": " a"}, {"prompt": " a", "completion": " cat"}, {"text": " the hill"}]
    rows += [{"messages": asking}, {"messages": answered}]
    trainer = distilling.trainer(rows=container(rows), per_device_train_batch_size=5)
    check_first_step(trainer, lambda model: divergences(model, teacher(), rollout_rows(trainer)).mean())
    predicted = trainer.predict(trainer.prepare_dataset(container(rows), "eval")).rows
    assert [row.get("label") for row in predicted] == [None, " cat", " hill", None, " dog"]

    tokenised = trainer.prepare_dataset([{"input_ids": [7, 8]}, *tiny.tokenized(1)], "eval")
    assert ["label" in row for row in trainer.predict(tokenised).rows] == [False, True]


def test_a_loss_of_ones_own_can_weigh_rows_and_add_the_labels():
    class Mixed(DistillationTrainer):
        loss_columns = ("weight",)

        def loss(self, batch, policy):
            return Loss(batch.columns["weight"][:, None] * policy.divergence - policy.logprobs)

    def loss(model):
        totals = [row["weight"] * divergences(model, teacher(), [row]).sum() for row in rows]
        totals += [tiny.nll_alone(model, row["input_ids"], row["labels"]) for row in rows]
        return sum(totals) / sum(label != -100 for row in rows for label in row["labels"])

    rows = [row | {"weight": number / 2} for number, row in enumerate(tiny.tokenized(4))]
    check_first_step(distilling.trainer(rows=rows, trainer_class=Mixed, lmbda=0), loss)


def test_a_tools_answer_is_read_and_not_learnt():
    model, tokenizer = agents.babbler(), transformers.AutoTokenizer.from_pretrained("base")
    options = {"tools": [agents.add], "processing_class": tokenizer}
    settings = {"max_completion_length": 150, "max_tool_calling_iterations": 1}
    trainer = distilling.trainer(
        model, None, [{"prompt": agents.QUESTION, "completion": [say("assistant", " 2")]}] * 4, options, **settings
    )
    check_first_step(trainer, lambda model: divergences(model, teacher(), rollout_rows(trainer)).mean())
    assert tiny.logged(trainer, "tools/call_frequency")[0] > 0


def test_the_student_comes_closer_and_predictions_are_its_own(notices):
    rows, options = tiny.completions(8), {"eval_dataset": tiny.completions(5)}
    trainer = distilling.trainer(rows=rows, options=options, lmbda=0, beta=0, learning_rate=2e-2, num_train_epochs=6)
    before = trainer.evaluate()["eval_loss"]
    assert before == pytest.approx(divergences(student(), teacher(), tiny.tokenized(5), 0).mean().item(), rel=1e-5)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.7 * before
    assert [row["label"] for row in trainer.predict(trainer.eval_dataset).rows] == [
        row["completion"] for row in rows[:5]
    ]

    predictions = trainer.predict(online.PROMPTS[:2])
    for row, ids in zip(predictions.rows, predictions.predictions.tolist(), strict=True):
        prompt, ids = tiny.tokenizer().encode(row["prompt"]), [each for each in ids if each >= 0]
        sample = {"input_ids": prompt + ids, "labels": [-100] * len(prompt) + ids}
        expected = divergences(trainer.model, teacher(), [sample], 0).mean().item()
        assert (row.keys(), row["loss"]) == ({"prompt", "predict", "loss"}, pytest.approx(expected, rel=1e-4))
    assert notices() == []


@pytest.mark.parametrize("adapter", [None, tiny.lora()], ids=["full", "lora"])
def test_a_resumed_run_equals_a_whole_one_and_no_file_holds_the_teacher(adapter):
    def run(output_dir, checkpoint=None):
        settings = {"lmbda": 0.5, "max_steps": 4, "save_strategy": "steps", "save_steps": 2, "output_dir": output_dir}
        settings["train_sampling_strategy"] = "random"
        trainer = distilling.trainer(base, name, tiny.completions(12), {"peft_config": adapter}, **settings)
        trainer.train(checkpoint)
        trainer.save_model()
        return trainer

    base, name = online.base(), tiny.saved(teacher(hidden_size=56), "teacher")
    whole, resumed = run("whole"), run("resumed", "whole/checkpoint-2")
    assert tiny.history(resumed) == tiny.history(whole)
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), rtol=0, atol=0)
    torch.testing.assert_close(tiny.weights(whole.teachers.models[0]), tiny.weights(teacher(hidden_size=56)))
    weights = [each for file in Path("whole").rglob("*model.safetensors") for each in load_file(file).values()]
    assert weights and not any(56 in each.shape for each in weights)
    assert {file.name for file in Path("whole").rglob("*.safetensors")} <= {
        *("model.safetensors", "adapter_model.safetensors", "rollout.safetensors")
    }
    assert sum(each.numel() for each in transformers.AutoModelForCausalLM.from_pretrained("whole").parameters()) == (
        whole.model.num_parameters()
    )


def test_a_teacher_is_loaded_with_its_own_keywords_and_bounds_the_rows():
    name = tiny.saved(teacher("gpt2", n_positions=12), "teacher")
    trainer = distilling.trainer(None, name, lmbda=0, teacher_model_init_kwargs={"dtype": "bfloat16"})
    trainer.train()
    assert trainer.teachers.models[0].dtype == torch.bfloat16
    assert max(len(row["input_ids"]) for row in rollout_rows(trainer)) == 12


@exhaustive
@pytest.mark.parametrize(
    "settings",
    [
        {"bf16": True},
        {"teacher_model_init_kwargs": {"load_in_4bit": True}},
        {"model_init_kwargs": {"load_in_4bit": True}},
    ],
    ids=["autocast", "quantised teacher", "quantised student"],
)
def test_fewer_bits_give_nearly_the_same_losses(settings):
    def losses(**more):
        options, name = {"peft_config": tiny.lora()}, tiny.saved(teacher(hidden_size=64), "teacher")
        trainer = distilling.trainer(
            online.base(), name, tiny.completions(64), options, per_device_train_batch_size=32, **more
        )
        trainer.train()
        return tiny.logged(trainer)

    found, exact = losses(**settings), losses()
    assert found != exact and found == pytest.approx(exact, rel=0.05)


@exhaustive
def test_a_server_samples_what_the_student_would():
    with Server(base := online.base()) as server:
        settings = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url, "lmbda": 0.5}
        trainer = distilling.trainer(base, rows=tiny.completions(8), per_device_train_batch_size=8, **settings)
        check_first_step(trainer, lambda model: divergences(model, teacher(), rollout_rows(trainer)).mean())
    assert tiny.logged(trainer, "sampling/logprob_gap") == [pytest.approx(0, abs=1e-4)]


def test_each_run_of_a_model_init_has_the_teacher():
    args = tiny.arguments(max_steps=1)
    inputs = {"train_dataset": online.PROMPTS, "processing_class": tiny.tokenizer(), "teacher_model": teacher()}
    trainer = DistillationTrainer(None, args, model_init=lambda: online.stopping(student()), **inputs)
    assert trainer.train().training_loss == trainer.train().training_loss > 0


def test_an_accelerator_has_the_losses_of_the_cpu():
    def losses(use_cpu):
        rows = [row | {"teacher_id": "ab"[number % 2]} for number, row in enumerate(tiny.completions(8))]
        trainer = distilling.trainer(None, {"a": teacher(), "b": teacher("granite")}, rows, lmbda=0.5, use_cpu=use_cpu)
        trainer.train()
        return [*tiny.logged(trainer), trainer.evaluate(rows)["eval_loss"]]

    expected = losses(use_cpu=True)
    with simulated_device():
        assert losses(use_cpu=False) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"beta": 1.5}, "beta must be between 0 and 1"),
        ({"lmbda": -0.1}, "lmbda must be between 0 and 1"),
        ({"temperature": 0}, "temperature must be above 0"),
        ({"lmbda": 1, "train_on": "all"}, "train_on has no effect"),
        ({"lmbda": 0, "use_vllm": True}, "nothing is sampled"),
        ({"lmbda": 0.5, "options": {"tools": [agents.add]}}, "need lmbda=1"),
        ({"teacher_model_init_kwargs": {"dtype": "auto"}}, "already instantiated"),
        ({"teacher_model": "any", "teacher_model_init_kwargs": {"token": "secret"}}, "must not hold a token"),
        ({"teacher_model": {"a": "any"}, "teacher_model_init_kwargs": {"b": {}}}, "unknown teacher IDs"),
    ],
)
def test_bad_options_are_refused_before_anything_loads(settings, message):
    with pytest.raises(ValueError, match=message):
        distilling.trainer("no-such-model", **settings)


def test_a_teacher_that_does_not_fit_is_refused():
    swapped, model = tiny.tokenizer(), student()
    Path(tiny.saved(teacher(), "swapped"), "tokenizer.json").write_text(
        swapped.backend_tokenizer.to_str().replace('"!":', '"?!":').replace('"#":', '"!":').replace('"?!":', '"#":')
    )
    for teacher_model, message in [
        (teacher(vocab_size=410), "vocab_size 410 and the student 400"),
        ("swapped", "gives 2 tokens other ids"),
        (teacher("t5"), "both be causal"),
        (tiny.reward_model(), "both be causal"),
        (tiny.saved(tiny.reward_model(), "scorer"), "random. teacher_model must be a language model"),
        (model, "shares weights"),
    ]:
        with pytest.raises(ValueError, match=message):
            distilling.trainer(model, teacher_model)
    with pytest.raises(ValueError, match="Pass teacher_model"):
        DistillationTrainer(model)
    with pytest.raises(TypeError, match="dict of those by ID, not list"):
        distilling.trainer(model, [teacher()])


def test_a_row_must_have_what_lmbda_reads():
    with pytest.raises(DataError, match="no completion or assistant turn"):
        distilling.trainer(rows=online.PROMPTS, lmbda=0.5)
    with pytest.raises(DataError, match="no prompt"):
        distilling.trainer(rows=[{"text": " the cat"}], lmbda=0.5)


def test_a_teacher_that_gives_up_more_than_its_student_says_so_once(caplog):
    distilling.trainer(teacher_model=teacher("bloom"), max_steps=2).train()
    assert caplog.text.count("The teacher computes the linear layers once for each token") == 1
