import random

import datasets
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from hf_rlhf_trainers import DataError, PairwiseDataCollator, SFTDataCollator
from hf_rlhf_trainers.data.branches import split_branches
from hf_rlhf_trainers.data.preprocess import Preprocessor
from hf_rlhf_trainers.data.processors.base import Limits
from hf_rlhf_trainers.data.processors.reward import RewardProcessor, TrainingRewardProcessor
from hf_rlhf_trainers.data.rows import RowSource

from .. import tiny
from ..samples import labelled_texts, say, sft_example
from ..tiny import BOS, EOS


class TestPairwiseCollator:
    @pytest.mark.parametrize(
        "names",
        [
            ("chosen_ids", "rejected_ids"),
            ("chosen_input_ids", "rejected_input_ids"),
            ("input_ids_chosen", "input_ids_rejected"),
            ("accept_ids", "reject_ids"),
        ],
    )
    def test_chosen_rows_come_before_rejected_rows(self, names):
        features = [dict(zip(names, pair, strict=True)) for pair in [([5, 6, 2], [5, 2]), ([7], torch.tensor([8, 9]))]]
        batch = PairwiseDataCollator(tiny.tokenizer(pad="</s>"))(features)
        assert {name: value.tolist() for name, value in batch.items()} == {
            "input_ids": [[5, 6, 2], [7, 2, 2], [5, 2, 2], [8, 9, 2]],
            "attention_mask": [[1, 1, 1], [1, 0, 0], [1, 1, 0], [1, 1, 0]],
        }

    def test_rows_that_are_only_to_be_scored(self):
        batch = PairwiseDataCollator(pad_to_multiple_of=4)([{"input_ids": [0, 5], "attention_mask": [0, 1]}])
        assert (batch["input_ids"].tolist(), batch["ranks"].tolist()) == ([[5, 0, 0, 0]], [[0]])

    def test_ranked_responses_beside_a_pair(self):
        ranked = {"responses_ids": [[5], [6], [7]], "scores": [1, 3, 1]}
        batch = PairwiseDataCollator()([{"chosen_ids": [8], "rejected_ids": [9], "margin": 2}, ranked])
        assert batch["input_ids"].flatten().tolist() == [8, 5, 9, 6, 7]
        assert (batch["ranks"].tolist(), batch["margin"].tolist()) == ([[0, 1, -100], [1, 0, 1]], [2, 0])


def test_with_pad_equal_to_eos_the_real_eos_keeps_its_label():
    tokenizer = tiny.tokenizer(pad="</s>")
    batch = SFTDataCollator(tokenizer)([sft_example({"text": " cat"}, tokenizer), {"input_ids": [7, 8, EOS]}])
    assert batch["input_ids"][0, 1:].tolist() == [EOS, EOS]
    assert batch["labels"][:, 1:].tolist() == [[EOS, -100], [8, EOS]]
    assert batch["attention_mask"].tolist() == [[1, 1, 0], [1, 1, 1]]


@pytest.mark.parametrize("frame", [None, "<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize(("opening", "closing"), [("", ""), ("<s>", "</s>")])
def test_bos_and_eos_appear_once(frame, opening, closing):
    tokenizer = tiny.tokenizer(frame)
    prompt, completion = opening + "the cat", " sat" + closing
    expected = [BOS] * bool(frame or opening) + tokenizer.encode("the cat sat", add_special_tokens=False) + [EOS]

    row = sft_example({"prompt": prompt, "completion": completion}, tokenizer)
    assert (row["input_ids"], labelled_texts(row, tokenizer)) == (expected, [" sat</s>"])
    assert sft_example({"text": prompt + completion}, tokenizer)["input_ids"] == expected
    assert RewardProcessor(tokenizer, Limits())({"text": prompt + completion}).row["input_ids"] == expected


def sentencepiece_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.train_from_iterator([*tiny.WORDS, "\n"], trainers.BpeTrainer(special_tokens=["</s>"]))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.mark.parametrize("make_tokenizer", [tiny.tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize(("prompt", "completion"), [("the c", "at sat"), ("the ", "cat"), ("the cat", "")])
def test_no_token_straddles_the_end_of_the_prompt(make_tokenizer, prompt, completion):
    tokenizer = make_tokenizer()
    row, prompt_ids = sft_example({"prompt": prompt, "completion": completion}, tokenizer), tokenizer.encode(prompt)
    assert row["input_ids"][: len(prompt_ids)] == prompt_ids
    assert row["labels"].count(-100) == len(prompt_ids)
    assert tokenizer.decode(row["input_ids"]) == prompt + completion + "</s>"


CONVERSATION = [
    say("system", "very good"),
    say("user", "the cat"),
    say("assistant", "the cat"),  # The same as the question, so searching for the text would find that.
    say("user", "a dog"),
    say("assistant", "ran today"),
]
TEMPLATES = {
    "terminator is not eos": (tiny.CHATML, ["the cat<|end|>", "ran today<|end|>"]),
    "generation tags": (
        "{% for m in messages %}<|start|>{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
        "<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant:{% endif %}",
        ["the cat<|end|>", "ran today<|end|>"],
    ),
    "system folded into the last question": (
        "<s>{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
        "{% if loop.revindex <= 2 and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
        ["the cat</s>", "ran today</s>"],
    ),
    "eos after the last terminator": (
        tiny.CHATML.replace("{% endif %}", "{% else %}</s>{% endif %}"),
        ["the cat<|end|>", "ran today<|end|>"],
    ),
    "reasoning in the last turn only": (
        tiny.CHATML.replace("{{ m.c", "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.c"),
        ["<think></think>the cat<|end|>", "<think></think>ran today<|end|>"],
    ),
    "prompt opens a reasoning tag": (
        tiny.CHATML.replace("assistant\n{% endif", "assistant\n<think>{% endif"),
        ["the cat<|end|>", "ran today<|end|>"],
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_labels_cover_the_assistants_turns_and_terminators_only(name):
    template, expected = TEMPLATES[name]
    tokenizer = tiny.tokenizer("<s> $A", chat_template=template)
    row = sft_example({"messages": CONVERSATION}, tokenizer)
    assert labelled_texts(row, tokenizer) == expected
    assert split_branches(row)[-1]["input_ids"] == tokenizer.apply_chat_template(CONVERSATION, return_dict=False)
    split = sft_example({"prompt": CONVERSATION[:4], "completion": CONVERSATION[4:]}, tokenizer)
    assert labelled_texts(split, tokenizer) == expected[1:]


def test_reasoning_that_a_template_drops_from_the_history_is_still_learnt():
    content = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    tokenizer = tiny.tokenizer(chat_template=tiny.CHATML.replace("{{ m.content }}", content))
    turns = [say("user", "a"), say("assistant", "<think>cat</think>dog")] * 2
    row = sft_example({"messages": turns}, tokenizer)
    assert labelled_texts(row, tokenizer) == ["<think>cat</think>dog<|end|>"] * 2


def test_tool_calls_are_learnt_and_tool_results_are_not():
    calls = "{{ m.content }}{% if 'tool_calls' in m %}call {{ m.tool_calls[0].name }}{% endif %}"
    tokenizer = tiny.tokenizer(
        chat_template="{{ tools[0].name if tools }}" + tiny.CHATML.replace("{{ m.content }}", calls)
    )
    turns = [
        say("user", "a"),
        say("assistant", None, tool_calls=[{"name": "cat"}]),
        say("tool", "b"),
        say("assistant", "c"),
    ]
    row = sft_example(datasets.Dataset.from_list([{"messages": turns, "tools": '[{"name": "cat"}]'}])[0], tokenizer)
    assert labelled_texts(row, tokenizer) == ["call cat<|end|>", "c<|end|>"]
    assert tokenizer.decode(row["input_ids"]).startswith("cat<|start|>")


def test_a_tokenizer_without_a_template_gets_a_plain_one(notices):
    tokenizer = tiny.tokenizer("<s> $A", chat_template=None)
    row = sft_example({"messages": CONVERSATION[1:]}, tokenizer)
    text = "<s>User: the cat\n\nAssistant: the cat</s>\n\nUser: a dog\n\nAssistant: ran today</s>"
    assert tokenizer.decode(row["input_ids"]) == text
    assert labelled_texts(row, tokenizer) == [" the cat</s>", " ran today</s>"]
    assert RewardProcessor(tokenizer, Limits())({"messages": CONVERSATION[1:]}).row["input_ids"] == row["input_ids"]
    assert len(notices()) == 1


@pytest.mark.parametrize("max_length", [None, 6])
def test_a_pair_has_the_same_tokens_wherever_its_prompt_is(max_length):
    encode = RewardProcessor(tiny.tokenizer("<s> $A"), Limits(max_length))
    prompt = "the very very very good c"  # Ends inside a token.
    assert encode({"prompt": prompt, "chosen": "at", "rejected": "ow"}) == encode(
        {"chosen": prompt + "at", "rejected": prompt + "ow"}
    )

    question, good, bad = [say("user", "the cat")], [say("assistant", "sat")], [say("assistant", "flew")]
    whole = {"chosen": question + good, "rejected": question + bad}
    for row in (
        {"prompt": question, "chosen": good, "rejected": bad},
        {"prompt": question, "chosen": "sat", "rejected": "flew"},
        {"prompt": "the cat", "chosen": good, "rejected": bad},
        {"prompt": "the cat", **whole},
        {"prompt": question, **whole},
    ):
        assert encode(row) == encode(whole)


def test_truncation_keeps_answers_and_differences():
    tokenizer, generator = tiny.tokenizer("<s> $A"), random.Random(0)
    for row in tiny.pairs(100):
        max_length = generator.randint(3, 20)
        pair = RewardProcessor(tokenizer, Limits(max_length))(row)
        for side, word in (("chosen_ids", " good"), ("rejected_ids", " bad")):
            ids = pair.row[side]
            assert (ids[0], tokenizer.decode(ids[-2:]), len(ids) <= max_length) == (BOS, word + "</s>", True)

        answer = [*tokenizer.encode(row["chosen"], add_special_tokens=False), EOS]
        cut = sft_example({"prompt": row["prompt"], "completion": row["chosen"]}, tokenizer, max_length)
        kept = [label for label in cut["labels"] if label != -100]
        assert len(cut["input_ids"]) == len(cut["labels"]) <= max_length
        assert cut["input_ids"][0] == BOS
        assert cut["input_ids"][-len(kept) :] == kept == answer[: len(kept)]
        assert len(kept) >= min(len(answer), max_length // 2)


def test_an_encoder_decoder_gets_the_prompt_and_the_answer_apart():
    tokenizer = tiny.tokenizer("$A </s>")
    row = sft_example({"prompt": "the cat sat on", "completion": " a mat"}, tokenizer, 4, encoder_decoder=True)
    assert (tokenizer.decode(row["input_ids"]), tokenizer.decode(row["labels"])) == ("the cat sat</s>", " a mat</s>")


SAME_ENDING = {"chosen": " good" + " cat" * 9, "rejected": " bad" + " cat" * 9}
CONTAINERS = [list, datasets.Dataset.from_list, lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset()]


@pytest.mark.parametrize("container", CONTAINERS)
def test_what_is_cut_or_dropped_is_counted_and_reported(container, notices):
    rows = [{"chosen": " a", "rejected": " the"}, SAME_ENDING, {"chosen": " cat" * 8 + " good", "rejected": " bad"}]
    preprocessor = Preprocessor(TrainingRewardProcessor(tiny.tokenizer(), Limits(8)))
    kept = list(preprocessor.apply(RowSource("pairs", container(rows))))
    assert [len(row["chosen_ids"]) for row in kept] == [2, 8]
    assert notices()[-1] == (
        "pairs: 2 of 3 rows cut to max_length=8, by 8 tokens; "
        "1 of 3 rows dropped because its responses are identical once they are cut to max_length."
    )
    with pytest.raises(DataError, match="No row of pairs is left"):
        list(preprocessor.apply(RowSource("pairs", container([SAME_ENDING]))))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a"}, r"found the columns \['question'\]"),
        ({"chosen": "a"}, "`rejected` holds None"),
        ({"chosen": "a", "rejected": 7}, "`rejected` holds 7"),
        ({"chosen": [{"from": "gpt"}], "rejected": "a"}, "`role` and `content`"),
        ({"chosen": "a", "rejected": "b", "margin": float("nan")}, "`margin` holds nan"),
        ({"responses": ["a", "b"], "scores": [1]}, "`scores` has 1 entries"),
        ({"text": "a"}, "it has one response"),
        ({"chosen_ids": [], "rejected_ids": [5]}, r"`chosen_ids` holds \[\]"),
        ({"chosen_ids": [400], "rejected_ids": [5]}, "token id 400"),
        ({"chosen_ids": [5] * 21, "rejected_ids": [5]}, "20 positions"),
    ],
)
def test_a_bad_row_is_named_with_its_error(row, message):
    preprocessor = Preprocessor(TrainingRewardProcessor(tiny.tokenizer(), Limits(None, 20, 400)))
    with pytest.raises(DataError, match=f"pairs, row 1: .*{message}"):
        preprocessor.apply(RowSource("pairs", [{"chosen": "a", "rejected": "b"}, row]))


@pytest.mark.parametrize(
    "row", [{"prompt": "a"}, {"prompt": "a", "completion": None}, {"messages": [say("user", "a")]}]
)
def test_a_row_with_nothing_to_learn_is_an_error(row):
    with pytest.raises(DataError, match="completion"):
        sft_example(row)


def test_each_trainer_reads_its_own_columns_of_a_row_that_has_both():
    good, bad = ([say("user", "the cat"), say("assistant", answer)] for answer in ("sat", "flew"))
    row, encode = (
        {"prompt": "the cat", "chosen": good, "rejected": bad, "messages": good},
        RewardProcessor(tiny.tokenizer(), Limits()),
    )
    assert sft_example(row) == sft_example({"messages": good})
    assert encode(row) == encode({"chosen": good, "rejected": bad})
    with pytest.raises(DataError, match="`chosen` holds None"):
        encode({**row, "chosen": None, "rejected": None})


@pytest.mark.parametrize("sides", [([7], [8]), ([5, 6, 7], [5, 6, 8])])
def test_a_tokenised_prompt_comes_once_before_both_sides(sides):
    batch = PairwiseDataCollator()([{"prompt_ids": [5, 6], "chosen_ids": sides[0], "rejected_ids": sides[1]}])
    assert batch["input_ids"].tolist() == [[5, 6, 7], [5, 6, 8]]
