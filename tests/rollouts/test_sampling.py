"""The built-in sampler's filters, stop strings and continuous batching."""

import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from hf_rlhf_trainers import RolloutRequest
from hf_rlhf_trainers.data.chat.replies import ReplyReader
from hf_rlhf_trainers.data.processors.prompt import Prompt
from hf_rlhf_trainers.rollouts.engines.draws import TokenDraws

from .. import agents, online, tiny

FILTERS = {"top_k": 12, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.7}
STOCK = {"repetition_penalty": RepetitionPenaltyLogitsProcessor, "temperature": TemperatureLogitsWarper}
STOCK |= {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}


def sampled(model=None, options=None, rows=online.PROMPTS, **settings):
    calls = []
    options = {
        "reward_funcs": online.recording(calls, lambda prompts, _: range(len(prompts))),
        "train_dataset": rows,
        **(options or {}),
    }
    (trainer := online.grpo(model, options, **{"max_steps": 1, **settings})).train()
    return calls[-1], trainer


@pytest.mark.parametrize("names", [*([name] for name in FILTERS), list(FILTERS)], ids=str)
def test_tokens_are_drawn_from_generates_distribution_and_scored_under_the_whole_one(names):
    settings, logits, count = {"temperature": 0.7} | {name: FILTERS[name] for name in names}, torch.randn(1, 30), 4000
    prompt = logits.topk(2).indices
    requests = [RolloutRequest(Prompt(prompt[0].tolist(), "", {}), [seed], 1, **settings) for seed in range(count)]
    (draws := TokenDraws(requests, ReplyReader(tiny.tokenizer())))(range(count), logits.repeat(count, 1))
    tokens, logprobs = (
        torch.tensor([getattr(each, key)[0] for each in draws.trajectories()]) for key in ("token_ids", "logprobs")
    )
    stock = LogitsProcessorList(kind(settings[name]) for name, kind in STOCK.items() if name in settings)
    expected, shares = stock(prompt, logits.clone()).softmax(-1)[0], tokens.bincount(minlength=30) / count
    assert ((shares - expected).abs().max() < 0.025, shares[expected == 0].sum()) == (True, 0)
    torch.testing.assert_close(logprobs, (logits[0] / 0.7).log_softmax(-1)[tokens])


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_penalty_under_top_1_gives_generates_greedy_completion(kind):
    model = tiny.language_model(kind)
    call, _ = sampled(
        tiny.saved(model), generation_kwargs={"top_k": 1}, repetition_penalty=3.0, max_completion_length=12
    )
    for prompt, ids in zip(call["prompts"], call["ids"], strict=True):
        start = torch.tensor([tiny.tokenizer().encode(prompt)])
        output = model.eval().generate(
            start, attention_mask=torch.ones_like(start), repetition_penalty=3.0, max_new_tokens=12
        )[0]
        assert ids == output[1 if kind == "t5" else start.shape[1] :].tolist()[: len(ids)]


def test_a_stop_string_ends_a_completion_with_the_token_that_completes_it():
    name, decode = tiny.saved(tiny.language_model()), tiny.tokenizer().decode
    free, _ = sampled(name, max_completion_length=20)
    # Two letters from different tokens, and a prompt's end with its completion's start, which must not count.
    across = next(
        a[-1] + b[0]
        for ids in free["ids"]
        for a, b in zip(map(decode, ids[2:]), map(decode, ids[3:]), strict=False)
        if a and b and (a + b).isalpha() and (a + b).isascii()
    )
    strings = [across, free["prompts"][0][-3:] + decode(free["ids"][0][0])]
    found, trainer = sampled(name, max_completion_length=20, stop_strings=strings)
    for whole, ids, text in zip(free["ids"], found["ids"], found["completions"], strict=True):
        end = next((at for at in range(len(whole)) if across in decode(whole[:at])), len(whole))
        assert (ids, across in text) == (whole[:end], across in decode(ids))
    assert found["ids"] != free["ids"] and tiny.logged(trainer, "stopped")[0] > 0


@pytest.mark.parametrize(
    ("kind", "options", "settings"),
    [
        ("llama", {}, {}),
        ("gpt_oss", {}, {**FILTERS, "stop_strings": ["a"]}),
        ("qwen3", {"peft_config": tiny.lora()}, {"temperature": 0.7}),
    ],
    ids=["llama", "gpt_oss", "lora"],
)
def test_continuous_batching_draws_the_same_tokens(kind, options, settings):
    settings = {
        "max_completion_length": 24,
        "per_device_train_batch_size": 16,
        "per_device_rollout_batch_size": 5,
        **settings,
    }
    runs = [
        sampled(online.base(kind), options, use_transformers_continuous_batching=flag, max_steps=2, **settings)
        for flag in (False, True)
    ]
    (expected, plain), (found, continuous) = runs
    assert found["ids"] == expected["ids"]
    assert tiny.logged(continuous, "entropy") == pytest.approx(tiny.logged(plain, "entropy"), abs=1e-4)


def test_continuous_batching_works_under_autocast():
    sizes = {"per_device_rollout_batch_size": 3, "max_completion_length": 1, "bf16": True}
    plain, continuous = (sampled(use_transformers_continuous_batching=flag, **sizes)[1] for flag in (False, True))
    assert tiny.logged(continuous, "entropy") == pytest.approx(tiny.logged(plain, "entropy"), abs=0.01)


def test_a_finished_row_gives_its_place_to_a_waiting_one_and_a_group_shares_its_prompt():
    def passes(**settings):
        sizes, rows = [], [{"input_ids": [token] * 65} for token in range(300, 304)]
        sizes_in = {"max_completion_length": 40, "per_device_train_batch_size": 16, "per_device_rollout_batch_size": 4}
        trainer = online.grpo(None, {"train_dataset": rows}, max_steps=2, **sizes_in, **settings)
        trainer.model.get_input_embeddings().register_forward_hook(
            lambda _, ids, __: (
                sizes.append(ids[0].numel()) if trainer.state.global_step and not torch.is_grad_enabled() else None
            )
        )
        trainer.train()
        return len(sizes), sum(sizes), 16 * tiny.logged(trainer, "completion_length")[1]

    (count, tokens, completed), (plain_count, _, _) = (
        passes(use_transformers_continuous_batching=True),
        passes(use_transformers_continuous_batching=False),
    )
    assert count < 0.75 * plain_count
    assert tokens <= 4 * 65 + completed + 16  # transformers measures its cache with a short pass.


@pytest.mark.parametrize(("length", "waits"), [(4, False), (65, True)])
def test_long_rows_are_not_batched_continuously_without_flash_attention(length, waits, notices):
    rows = [{"input_ids": [token] * length} for token in (300, 301)]
    found, expected = (sampled(rows=rows, per_device_rollout_batch_size=size)[0]["ids"] for size in (3, 8))
    assert (found, any("Continuous batching is not used" in each for each in notices())) == (expected, waits)


def test_later_turns_are_batched_continuously_too():
    def run(flag):
        settings = {"per_device_train_batch_size": 8, "per_device_rollout_batch_size": 2, "max_completion_length": 150}
        (
            trainer := agents.trainer(model=agents.babbler(), use_transformers_continuous_batching=flag, **settings)
        ).train()
        return trainer.rollout_manager.tensors["labels"].tolist()

    assert run(True) == run(False)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "t5", "bloom"])
def test_a_model_that_cannot_batch_continuously_says_so_and_raises_if_that_was_asked_for(kind, notices):
    sampled(online.base(kind), per_device_rollout_batch_size=3, max_steps=2)
    assert sum("Continuous batching is not used" in each for each in notices()) == 1
    with pytest.raises(ValueError, match="use_transformers_continuous_batching=True cannot be used"):
        sampled("base", per_device_rollout_batch_size=3, use_transformers_continuous_batching=True)


def test_the_template_gets_the_runs_keywords_unless_a_row_has_its_own():
    tokenizer, engine = tiny.tokenizer(chat_template="{{ mood }}" + tiny.CHATML), agents.Scripted(["a"])
    rows = [{"prompt": agents.QUESTION}, {"prompt": agents.QUESTION, "chat_template_kwargs": {"mood": "bad"}}]
    online.grpo(
        None,
        {"processing_class": tokenizer, "rollout_engine": engine, "reward_funcs": agents.lengths},
        chat_template_kwargs='{"mood": "good"}',
    ).predict(rows)
    assert [tokenizer.decode(engine.turns[row][0][0]).partition("<")[0] for row in (0, 1)] == ["good", "bad"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"top_p": 0.0}, "top_p must be above 0"),
        ({"top_k": -2}, "top_k must be 0 or more"),
        ({"generation_kwargs": {"min_p": 2}}, "min_p must be between"),
        ({"generation_kwargs": {"num_beams": 2}}, "takes only .* got num_beams"),
        ({"stop_strings": [""]}, "non-empty strings"),
        ({"use_vllm": True, "use_transformers_continuous_batching": True}, "Choose one of"),
        ({"use_vllm": True, "vllm_server_base_url": "http://127.0.0.1:1"}, "Set vllm_mode='server'"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        online.grpo(**settings)
