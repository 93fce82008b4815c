"""Templates with needs of their own, the choice of trained tokens, and tokens that a template brings."""

import random
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_rlhf_trainers import DataError, RewardArguments, RewardScorer, RewardTrainer, SFTArguments, SFTTrainer
from hf_rlhf_trainers.data.chat.replies import ReplyReader
from hf_rlhf_trainers.data.processors.base import Limits
from hf_rlhf_trainers.data.processors.reward import RewardProcessor
from hf_rlhf_trainers.data.processors.sft import SOURCE_COLUMN, SFTProcessor

from .. import tiny
from ..samples import jsonl, labelled_texts, say, sft_example

TURNS = [
    say("system", "very good"),
    say("user", "the"),
    say("assistant", "cat"),
    say("user", "a"),
    say("assistant", "dog"),
]
FOREIGN = tiny.CHATML.replace("<|start|>", "<|turn|>").replace("<|end|>", "<|done|>")
CHATS = [{"messages": [say("user", word), say("assistant", " cat")]} for word in tiny.WORDS[:8]]


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + tiny.CHATML,
        tiny.CHATML.replace("in messages", "in messages if m.role != 'system'"),
    ],
    ids=["rejects", "ignores"],
)
def test_a_template_without_a_system_role_gets_it_in_the_users_turn(template):
    tokenizer = tiny.tokenizer(chat_template=template)
    encoded = SFTProcessor(tokenizer, Limits())({"messages": TURNS})
    expected = tokenizer.apply_chat_template([say("user", "very good\n\nthe"), *TURNS[2:]], return_dict=False)
    assert (
        encoded.row["input_ids"]
        == expected
        == RewardProcessor(tokenizer, Limits())({"messages": TURNS}).row["input_ids"]
    )
    assert labelled_texts(encoded.row, tokenizer) == ["cat<|end|>", "dog<|end|>"]
    assert "system message merged into the user's" in encoded.warning
    assert tokenizer.chat_template == template


@pytest.mark.parametrize(
    ("template", "turn", "message"),
    [
        (tiny.CHATML, say("assistant", "", tool_calls=[{"name": "f"}]), "leaves out 1 of its 1 tool calls"),
        (tiny.CHATML, say("assistent", "a"), "`role` holds 'assistent'"),
        (
            tiny.CHATML.replace("in messages", "in messages if m.role != 'tool'"),
            say("tool", "a"),
            "leaves out message 1",
        ),
    ],
)
def test_what_a_template_would_lose_is_an_error(template, turn, message):
    with pytest.raises(DataError, match=message):
        sft_example(
            {"messages": [say("user", "a"), turn, say("assistant", "b")]}, tiny.tokenizer(chat_template=template)
        )


def test_unwritten_tools_and_a_missing_terminator_give_a_warning():
    def warning(template, **columns):
        return SFTProcessor(tiny.tokenizer(chat_template=template), Limits())(CHATS[0] | columns).warning

    assert warning(tiny.CHATML) == ""
    assert "`tools`" in warning(tiny.CHATML, tools=[{"name": "f"}])
    assert "cannot teach the model to stop" in warning(tiny.CHATML.replace("<|end|>", "").replace("<|start|>", ""))


def test_a_reply_is_read_under_a_template_without_a_terminator():
    tokenizer = tiny.tokenizer(chat_template="{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}")
    reader = ReplyReader(tokenizer)
    assert reader.reply(reader.text([*tokenizer.encode("the cat"), tiny.EOS]), []).answer == "the cat"


def test_the_trained_tokens_can_be_the_last_answer_or_all():
    tokenizer = tiny.tokenizer()
    answers, last, every = (
        sft_example({"messages": TURNS}, tokenizer, train_on=how) for how in ("answers", "last_answer", "all")
    )
    assert answers["input_ids"] == last["input_ids"] == every["input_ids"] == every["labels"]
    assert labelled_texts(last, tokenizer) == ["dog<|end|>"]
    assert sft_example(answers, train_on="last_answer") == last
    with pytest.raises(ValueError, match="decoder-only"):
        sft_example({"messages": TURNS}, encoder_decoder=True, train_on="all")


@pytest.mark.parametrize("train_on", ["answers", "last_answer", "all"])
@pytest.mark.parametrize(
    "template", [tiny.CHATML, tiny.CHATML.replace("}}\n{{", "}} {{").replace("assistant\n", "assistant "), None]
)
def test_every_turns_prompt_has_the_same_tokens_in_training_and_generation(template, train_on):
    # The second template ends its prompt with a space, which would join the answer's first word in one token.
    tokenizer, generator = tiny.tokenizer("<s> $A", chat_template=template), random.Random(0)
    turns = [say(role, tiny.words(generator, 1, 4).strip()) for role in ["user", "assistant"] * 3]
    trained = sft_example({"messages": turns}, tokenizer, train_on=train_on)["input_ids"]
    evaluate = SFTProcessor(tokenizer, Limits(), training=False, train_on=train_on)
    for end in (1, 3, 5):
        rows = ({"prompt": turns[:end]}, {"messages": turns[:end]}, {"messages": turns[: end + 1]})
        first, *others = (evaluate(row).row[SOURCE_COLUMN]["prompt_ids"] for row in rows)
        assert [first, first] == others
        assert trained[: len(first)] == first
        text = tokenizer.apply_chat_template(turns[:end], add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(first).removeprefix("<s>") == text


def template_file(template=FOREIGN):
    Path("chat.jinja").write_text(template)
    return "chat.jinja"


def foreign_tokenizer():
    tokenizer = tiny.tokenizer(chat_template=FOREIGN)
    tokenizer.add_tokens(["<|turn|>", "<|done|>"], special_tokens=True)
    return tokenizer


@pytest.mark.parametrize("brought_by", ["file", "other tokenizer", "the given tokenizer"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize("spare_rows", [0, 8])
def test_new_tokens_are_embedded_trained_and_saved(brought_by, tied, adapter, spare_rows):
    size = len(tiny.tokenizer())
    base = tiny.saved(tiny.language_model(vocab_size=size + spare_rows, tie_word_embeddings=tied))
    foreign_tokenizer().save_pretrained("other")
    path = {"file": template_file(), "other tokenizer": "other"}.get(brought_by)
    args, tokenizer = tiny.arguments(SFTArguments, chat_template_path=path), None if path else foreign_tokenizer()
    trainer = SFTTrainer(base, args, None, CHATS, None, tokenizer, peft_config=tiny.lora() if adapter else None)
    layers = (trainer.model.get_input_embeddings(), trainer.model.get_output_embeddings())
    before = [layer.weight.detach().clone() for layer in layers]
    trainer.train()
    trainer.save_model()

    assert trainer.compute_path.fast
    assert labelled_texts(trainer.train_dataset[0], trainer.processing_class) == [" cat<|done|>"]
    for layer, start in zip(layers, before, strict=True):
        moved = (layer.weight != start).any(1)
        assert len(moved) == size + max(spare_rows, 2)
        assert moved[size : size + 2].all()
        assert moved[:size].any() != adapter

    ids = AutoTokenizer.from_pretrained("out").apply_chat_template(CHATS[0]["messages"], return_dict=False)
    assert ids == trainer.train_dataset[0]["input_ids"]
    torch.manual_seed(1)
    stock = (peft.AutoPeftModelForCausalLM if adapter else AutoModelForCausalLM).from_pretrained("out")
    for reloaded in (stock, SFTTrainer("out", tiny.arguments(), train_dataset=CHATS).model):
        torch.testing.assert_close(reloaded(torch.tensor([ids])).logits, trainer.model(torch.tensor([ids])).logits)
    assert adapter or size + 1 in stock.generation_config.eos_token_id


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize("lora", [{}, {"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [7]}])
def test_new_tokens_resume_exactly_under_lora(kind, lora):
    base = tiny.saved(tiny.language_model(kind, vocab_size=len(tiny.tokenizer())))

    def train(checkpoint=None):
        args = tiny.arguments(
            SFTArguments, chat_template_path=template_file(), max_steps=4, save_strategy="steps", save_steps=2
        )
        trainer = SFTTrainer(base, args, train_dataset=CHATS, peft_config=tiny.lora(**lora))
        embedding = (trainer.model.get_encoder() if kind == "t5" else trainer.model).get_input_embeddings()
        start = embedding.weight[-1].detach().clone()
        trainer.train(checkpoint)
        assert not torch.equal(start, embedding.weight[-1])
        return trainer.model.state_dict()

    torch.testing.assert_close(train(), train("out/checkpoint-2"))


@pytest.mark.parametrize("adapter", [False, True])
def test_a_reward_model_keeps_its_new_tokens(adapter):
    base = tiny.saved(tiny.language_model(vocab_size=len(tiny.tokenizer())))
    pairs = [{"instruction": row["prompt"], "output": [row["chosen"], row["rejected"]]} for row in tiny.pairs()]
    args = tiny.arguments(RewardArguments, chat_template_path=template_file())
    trainer = RewardTrainer(base, args, train_dataset=pairs, peft_config=tiny.lora() if adapter else None)
    trainer.train()
    trainer.save_model()
    expected = trainer.predict(CHATS).rows
    assert RewardScorer.from_pretrained("out")([row["messages"] for row in CHATS]) == pytest.approx(
        [row["score"] for row in expected], abs=1e-5
    )
    assert trainer.processing_class.pad_token == "<pad>"


def test_a_template_that_is_not_used_changes_nothing():
    model = tiny.language_model(vocab_size=len(tiny.tokenizer()))
    SFTTrainer(model, tiny.arguments(), None, tiny.tokenized(), None, foreign_tokenizer())
    assert (model.config.vocab_size, model.generation_config.eos_token_id) == (len(tiny.tokenizer()), tiny.EOS)


def test_new_tokens_that_could_not_be_learnt_are_refused():
    def build(model, **options):
        SFTTrainer(model, tiny.arguments(), None, CHATS, None, foreign_tokenizer(), **options)

    size = len(tiny.tokenizer())
    with pytest.raises(ValueError, match="its existing adapter cannot learn"):
        build(peft.get_peft_model(tiny.language_model(vocab_size=size), tiny.lora()))
    with pytest.raises(ValueError, match="PromptTuningConfig adapter cannot learn"):
        build(tiny.language_model(vocab_size=size), peft_config=peft.PromptTuningConfig(num_virtual_tokens=2))
    frozen = tiny.language_model(vocab_size=size)
    frozen.get_input_embeddings().requires_grad_(False)
    with pytest.raises(ValueError, match="frozen"):
        build(frozen)


@pytest.mark.parametrize("terminator", ["<|end|>", " over hill"])
def test_generation_stops_at_a_terminator_that_is_a_token_or_text(terminator):
    tokenizer = tiny.tokenizer(chat_template=tiny.CHATML.replace("<|end|>\n", terminator))
    options = {"predict_with_generate": True, "max_new_tokens": 12, "max_steps": 40, "learning_rate": 1e-2}
    model = tiny.language_model(vocab_size=len(tokenizer))
    trainer = SFTTrainer(model, tiny.arguments(SFTArguments, **options), None, CHATS, None, tokenizer)
    trainer.train()
    result = trainer.predict(CHATS[:3])
    assert [row["predict"] for row in result.rows] == [" cat"] * 3
    assert {tokenizer.decode(ids).replace("<pad>", "") for ids in result.predictions} == {" cat" + terminator}


def test_a_turn_with_weight_zero_is_not_learnt():
    turns = [*TURNS[:2], {**TURNS[2], "weight": 0}, *TURNS[3:]]
    assert labelled_texts(sft_example({"messages": turns}), tiny.tokenizer()) == ["dog<|end|>"]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(CHATS)


@pytest.mark.parametrize("rows", [[{"messages": None}, *CHATS], [{"text": "a"}, *CHATS], Stream()], ids=range(3))
def test_the_model_is_fitted_to_the_template_whatever_the_first_row(rows):
    args, size = tiny.arguments(SFTArguments, skip_bad_rows=True, max_steps=1), len(tiny.tokenizer())
    base = tiny.saved(tiny.language_model())
    model = SFTTrainer(base, args, None, rows, None, foreign_tokenizer(), peft_config=tiny.lora()).model
    assert model.active_peft_config.trainable_token_indices["lm_head"] == [size, size + 1]
    assert model.generation_config.eos_token_id == [tiny.EOS, size + 1]


@pytest.mark.parametrize("options", [{}, {"dataset_num_proc": 2}, {"dataloader_num_workers": 1}])
def test_the_plain_template_is_saved_after_the_cache_or_workers_did_the_tokenising(options):
    rows = Stream() if "dataloader_num_workers" in options else jsonl([{"text": "a"}, *CHATS])
    for folder in ("first", "cached"):
        args = tiny.arguments(SFTArguments, folder, max_steps=1, **options)
        trainer = SFTTrainer(tiny.language_model(), args, None, rows, None, tiny.tokenizer(chat_template=None))
        trainer.train()
        trainer.save_model()
        assert "Assistant:" in AutoTokenizer.from_pretrained(folder).chat_template
