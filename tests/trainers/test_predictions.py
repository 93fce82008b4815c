import json
import math

import datasets
import numpy as np
import pytest
import torch
from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments

from hf_rlhf_trainers import SFTArguments, SFTTrainer
from hf_rlhf_trainers.metrics.text import Rouge
from hf_rlhf_trainers.rollouts.generation import complete

from .. import tiny
from ..tiny import EOS, PAD

ROWS = tiny.completions(7)
TOKENIZER = tiny.tokenizer()


def build(model=None, settings=None, **options):
    settings = {"predict_with_generate": True, "max_new_tokens": 6, "per_device_eval_batch_size": 3, **(settings or {})}
    options = {"processing_class": tiny.tokenizer(), **options}
    return SFTTrainer(model or tiny.language_model(), tiny.arguments(SFTArguments, **settings), **options)


def generated_alone(model, prompts, **options):
    options = {"eos_token_id": [EOS, TOKENIZER.convert_tokens_to_ids("<|end|>")], **(options or {"max_new_tokens": 6})}
    outputs = (model.eval().generate(input_ids=torch.tensor([ids]), **options)[0].tolist() for ids in prompts)
    return [output[len(prompt) :] for output, prompt in zip(outputs, prompts, strict=True)]


def assert_generated(output, expected):
    width = output.predictions.shape[1]
    assert output.predictions.tolist() == [ids + [PAD] * (width - len(ids)) for ids in expected]


def prompts(rows=ROWS):
    return [TOKENIZER.encode(row["prompt"]) for row in rows]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "opt", "bloom", "mamba"])
def test_a_prediction_is_the_new_tokens_of_one_at_a_time_greedy_decoding(kind):
    trainer = build(tiny.language_model(kind))
    output, expected = trainer.predict(ROWS), generated_alone(trainer.model, prompts())
    assert_generated(output, expected)
    assert [row["predict"] for row in output.rows] == TOKENIZER.batch_decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("kind", ["rwkv", "xlstm", "recurrent_gemma", "mamba", "jamba", "lfm2"])
def test_padding_reaches_no_recurrent_models_predictions(kind):
    model = tiny.language_model(kind, tie_word_embeddings=kind == "recurrent_gemma").eval()
    for weight in model.parameters():  # Some start with their recurrence switched off.
        weight.data += 0.2 * torch.randn_like(weight)
    assert complete(model, prompts(), "cpu", max_new_tokens=4) == [
        model.generate(torch.tensor([prompt]), max_new_tokens=4)[0, len(prompt) :].tolist() for prompt in prompts()
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"max_length": 18},
        {"max_new_tokens": 5, "num_beams": 3},
        {"max_length": 18, "num_beams": 2},
        {"max_new_tokens": 9, "repetition_penalty": 5.0},
        {"max_new_tokens": 9, "no_repeat_ngram_size": 2},
        {"max_new_tokens": 9, "eos_token_id": list(range(100, 200))},
    ],
)
def test_generation_options_mean_what_they_mean_for_one_prompt(options):
    trainer = build()
    assert_generated(trainer.predict(ROWS, **options), generated_alone(trainer.model, prompts(), **options))


def test_a_prompt_near_the_end_of_the_context_does_not_shorten_its_neighbours():
    rows, trainer = [{"prompt": " cat" * 125}, {"prompt": " a"}], build(tiny.language_model("gpt2"))
    long, short = ([ids] for ids in prompts(rows))
    expected = generated_alone(trainer.model, long, max_new_tokens=3) + generated_alone(trainer.model, short)
    assert_generated(trainer.predict(rows), expected)


def test_every_form_of_the_same_rows_gives_the_same_predictions():
    trainer = build()
    expected = trainer.predict(ROWS)
    answers = [[*TOKENIZER.encode(row["completion"]), EOS] for row in ROWS]
    apart = [{"input_ids": prompt, "labels": answer} for prompt, answer in zip(prompts(), answers, strict=True)]
    table = datasets.Dataset.from_list(ROWS)
    left = build(data_collator=DataCollatorForSeq2Seq(tiny.tokenizer(padding_side="left")))

    labelled = [trainer.predict(rows) for rows in (table, table.to_iterable_dataset(), tiny.tokenized(7), apart)]
    for output in [*labelled, left.predict(ROWS), left.predict(apart)]:
        np.testing.assert_array_equal(output.predictions, expected.predictions)
        assert [[token for token in row if token != -100] for row in output.label_ids.tolist()] == answers
        assert output.rows == [tiny.approximately(row) for row in expected.rows]
    for rows in ([{"prompt": row["prompt"]} for row in ROWS], [{"input_ids": ids} for ids in prompts()]):
        output = trainer.predict(rows)
        np.testing.assert_array_equal(output.predictions, expected.predictions)
        assert not {"test_loss", "test_perplexity", "test_rouge-l"} & output.metrics.keys()


def test_a_conversation_is_continued_from_before_its_last_answer():
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, tiny.WORDS, strict=False)]
    trainer = build()
    output = trainer.predict([{"messages": turns}, {"messages": turns[:3]}])
    prompt = TOKENIZER.apply_chat_template(turns[:3], add_generation_prompt=True, return_dict=False)
    assert_generated(output, generated_alone(trainer.model, [prompt, prompt]))
    assert [row["label"] for row in output.rows] == [turns[3]["content"], ""]


def test_a_trained_chat_model_stops_at_its_terminator():
    row = {"messages": [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog"}]}
    trainer = build(settings={"num_train_epochs": 30, "learning_rate": 1e-2}, train_dataset=[row])
    trainer.train()
    output = trainer.predict([row])
    assert TOKENIZER.decode(output.predictions[0]).replace("<pad>", "") == "dog<|end|>"
    assert output.metrics["test_rouge-1"] == 100


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_the_file_has_each_row_once_in_order_with_its_source_text(kind):
    rows = [{"prompt": "the cat", "completion": " dog" * 50}, {"prompt": "你好 ", "completion": "  a , b .\n"}, *ROWS]
    settings = {"train_sampling_strategy": "group_by_length", "dataloader_drop_last": True, "max_length": 40}
    trainer = build(tiny.language_model(kind), {**settings, "per_device_eval_batch_size": 4})
    output = trainer.predict(datasets.Dataset.from_list(rows))
    lines = [json.loads(line) for line in trainer.save_predictions(output).read_text(encoding="utf-8").splitlines()]

    assert [(line["prompt"], line["label"]) for line in lines] == [(row["prompt"], row["completion"]) for row in rows]
    assert [line["predict"] for line in lines] == TOKENIZER.batch_decode(output.predictions, skip_special_tokens=True)
    assert list(lines[0]) == ["prompt", "predict", "label", "perplexity"]
    texts = {"predictions": [line["predict"] for line in lines], "references": [line["label"] for line in lines]}
    assert output.metrics["test_rouge-l"] == Rouge().compute(**texts)["rouge-l"]


def test_a_two_token_prompt_with_a_fifty_token_label():
    trainer = build()
    output = trainer.predict([{"input_ids": [7, 8], "labels": list(range(10, 60))}])
    assert_generated(output, generated_alone(trainer.model, [[7, 8]]))
    assert output.label_ids.tolist() == [list(range(10, 60))]


@pytest.mark.parametrize("kind", ["llama", "bloom", "t5"])
def test_the_loss_is_teacher_forced_with_or_without_generation(kind):
    generating, forcing = (build(tiny.language_model(kind), {"predict_with_generate": each}) for each in (True, False))
    found, expected = generating.evaluate(ROWS), forcing.evaluate(ROWS)
    assert found["eval_loss"] == pytest.approx(expected["eval_loss"])
    assert found["eval_perplexity"] == pytest.approx(expected["eval_perplexity"])
    names = ("exact_match", "rouge-1", "rouge-2", "rouge-l", "bleu-4")
    assert {f"eval_{name}" for name in names} == found.keys() - expected.keys()


@pytest.mark.parametrize("kind", ["llama", "bloom"])
@pytest.mark.parametrize("settings", [{}, {"predict_with_generate": False}, {"label_smoothing_factor": 0.3}])
def test_perplexity_overall_and_per_row(kind, settings):
    trainer, rows = build(tiny.language_model(kind), settings), tiny.tokenized(7)
    nll = [tiny.nll_alone(trainer.model, row["input_ids"], row["labels"]).item() for row in rows]
    counts = [len(row["labels"]) - row["labels"].count(-100) for row in rows]
    output = trainer.predict(rows)
    per_row = [math.exp(total / count) for total, count in zip(nll, counts, strict=True)]
    assert [row["perplexity"] for row in output.rows] == pytest.approx(per_row, rel=1e-4)
    assert output.metrics["test_perplexity"] == pytest.approx(math.exp(sum(nll) / sum(counts)), rel=1e-4)


def test_generation_during_training_with_checkpointing_and_lora():
    seen = []
    settings = {"eval_strategy": "epoch", "gradient_checkpointing": True, "learning_rate": 1e-2}
    options = {"compute_metrics": lambda evaluation: seen.append(evaluation) or {}, "peft_config": tiny.lora()}
    trainer = build(settings=settings, train_dataset=ROWS, eval_dataset={"a": ROWS}, **options)
    trainer.train()
    assert_generated(seen[0], generated_alone(trainer.model, prompts()))
    trainer.evaluate(max_new_tokens=2)
    assert seen[1].predictions.shape == (7, 2)


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_decoder_generates_as_in_the_stock_class(kind):
    outputs = []
    for trainer_class in (SFTTrainer, Seq2SeqTrainer):
        model = tiny.language_model(kind)
        args = tiny.arguments(Seq2SeqTrainingArguments, predict_with_generate=True, generation_max_length=20)
        trainer = trainer_class(model, args, DataCollatorForSeq2Seq(TOKENIZER, model), processing_class=TOKENIZER)
        outputs.append(trainer.predict(tiny.tokenized(7, encoder_decoder=True)))
    np.testing.assert_array_equal(outputs[0].predictions, outputs[1].predictions)
    assert outputs[0].metrics["test_loss"] == pytest.approx(outputs[1].metrics["test_loss"])


def test_what_cannot_be_predicted_or_saved_raises():
    with pytest.raises(ValueError, match="needs a prompt"):
        build().predict([{"text": " the cat"}])
    with pytest.raises(ValueError, match="leaves no room"):
        build().predict(ROWS, max_length=3)
    trainer = build(settings={"predict_with_generate": False})
    with pytest.raises(ValueError, match="predict_with_generate=True"):
        trainer.save_predictions(trainer.predict(ROWS))


@pytest.mark.parametrize(("max_length", "prompt_words"), [(32, 24), (32, 40), (None, 200)])
def test_cutting_a_row_never_lets_the_label_shape_the_prediction(max_length, prompt_words):
    prompt = "".join(f" {word}" for word in (tiny.WORDS * 10)[:prompt_words])
    rows = [{"prompt": prompt, "completion": " dog" * length} for length in (1, 4, 40)] + [{"prompt": prompt}]
    ids = TOKENIZER.encode(prompt)
    rows += [{"input_ids": ids + [9] * 30, "labels": [-100] * len(ids) + [9] * 30}] if max_length else []
    trainer, limit = build(settings={"max_length": max_length}), max_length or 128
    kept = ids if len(ids) < limit else ids[-limit * 3 // 4 :]
    output = trainer.predict(rows)
    assert_generated(output, generated_alone(trainer.model, [kept]) * len(rows))
    assert (output.label_ids[2] != -100).sum() == 41


def test_a_conversation_that_awaits_a_reply_is_still_scored_on_its_earlier_answers():
    turns = [{"role": role, "content": "cat"} for role in ("user", "assistant", "user")]
    longer, shorter = (build().evaluate([{"messages": each}])["eval_loss"] for each in (turns, turns[:2]))
    assert longer == pytest.approx(shorter)


@pytest.mark.parametrize("generate", [True, False])
@pytest.mark.parametrize("collator", [None, DataCollatorForSeq2Seq(TOKENIZER)])
def test_unlabelled_rows_get_no_labels(generate, collator):
    trainer = build(settings={"predict_with_generate": generate}, data_collator=collator)
    output = trainer.predict([{"input_ids": ids} for ids in prompts()])
    assert (len(output.predictions), output.label_ids) == (7, None)


def test_evaluating_rows_without_a_prompt_reports_the_loss_and_says_what_is_missing(notices):
    metrics = build().evaluate([{"text": " the cat"}] * 7)
    assert ("eval_loss" in metrics, "eval_rouge-l" in metrics, len(notices())) == (True, False, 1)


def test_a_mixture_of_experts_that_trains_with_its_balancing_loss_generates():
    def predictions(**config):
        args = tiny.arguments(SFTArguments, predict_with_generate=True, max_new_tokens=3)
        trainer = SFTTrainer(tiny.language_model("mixtral", **config), args, processing_class=tiny.tokenizer())
        return trainer.predict(tiny.completions(3)).predictions.tolist()

    assert predictions(output_router_logits=True) == predictions()
