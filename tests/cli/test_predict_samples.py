"""`hf-rlhf predict` with several answers, with an engine, and as a job that is resumed."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from accelerate import Accelerator
from transformers.utils import get_json_schema

from hf_rlhf_trainers import (
    AutoModelForCausalLMWithILQLHeads,
    RolloutEngine,
    SFTArguments,
    SFTTrainer,
    Trajectory,
)
from hf_rlhf_trainers.cli import main
from hf_rlhf_trainers.data.predictions import read_prediction

from .. import agents, online, tiny
from ..commands import jsonl, lines
from ..distributed import backends
from ..rollouts.server import Server
from .test_predict_and_score import generated, predict

OUTPUT = Path("out/generated_predictions.jsonl")
TOOLS = [get_json_schema(agents.add)]
CALL = {"role": "assistant", "content": ""}
CALL["tool_calls"] = [{"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}]
TALK = [*agents.QUESTION, CALL, {"role": "tool", "content": "3"}, {"role": "assistant", "content": "a dog"}]


class Quoting(RolloutEngine):
    """A prompt's answers are those in its row's column `say`."""

    def sync_weights(self, model):
        self.tokenizer = tiny.tokenizer()
        self.tokenizer.add_tokens(["<think>", "</think>"] * (model.config.vocab_size > tiny.VOCABULARY))

    def generate(self, requests):
        texts = (each.prompt.columns["say"][each.seed[-1]] for each in requests)
        answers = [[*self.tokenizer.encode(text), agents.END] for text in texts]
        return [Trajectory(ids, [True] * len(ids), [0.0] * len(ids), stopped=True) for ids in answers]


QUOTING = ["--rollout_engine", f"{__name__}:Quoting"]


def rounded(rows):
    return [row | {"perplexity": row["perplexity"] and pytest.approx(row["perplexity"], rel=1e-4)} for row in rows]


def metrics(folder="out"):
    found = json.loads(Path(folder, "predict_results.json").read_text())
    return {name: value for name, value in found.items() if not name.endswith(("time", "second"))}


def test_samples_follow_the_seed_alone_and_compute_each_prompt_once():
    rows, model, embedded = [{"prompt": f"{word}{' cat' * 30} sat"} for word in tiny.WORDS[:3]], online.base(), []
    prompts = [tiny.tokenizer().encode(row["prompt"]) for row in rows]

    def count(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            embedded.append(int((inputs[0] == prompts[0][5]).sum()))

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        found = predict(model, rows, "--num_return_sequences", "12")
    # The test of the model and the answers have a few of that token too.
    assert 1 <= sum(embedded) / sum(each.count(prompts[0][5]) for each in prompts) < 2
    assert [(len(row["responses"]), len({*row["responses"]}) > 6) for row in found] == [(12, True)] * 3
    assert [row["predict"] for row in found] == [row["responses"][0] for row in found]
    assert {each for row in found for each in row["stopped"]} == {True, False}
    fewer = predict(model, rows, "--num_return_sequences", "3", "--per_device_rollout_batch_size", "2", output_dir="b")
    assert [row["responses"] for row in fewer] == [row["responses"][:3] for row in found]
    other = predict(model, rows, "--num_return_sequences", "3", "--seed", "1", output_dir="c")
    assert [row["responses"] for row in other] != [row["responses"] for row in fewer]


@pytest.mark.parametrize(
    "flags",
    [
        ["--num_return_sequences", "2", "--top_k", "1"],
        pytest.param(["--use_transformers_continuous_batching"], marks=pytest.mark.exhaustive),
    ],
)
def test_an_engine_gives_the_answers_and_metrics_of_generate(flags):
    model, rows = tiny.language_model(), tiny.completions(5)
    plain = predict(tiny.saved(model), rows, output_dir="plain")
    found = predict("base", rows, *flags, "--per_device_rollout_batch_size", "10" if "2" in flags else "2")
    assert [{*row["responses"]} for row in found] == [{generated(model, row["prompt"])} for row in rows]
    assert [row | {name: row[name][:1] for name in ("responses", "stopped")} for row in found] == rounded(plain)
    assert metrics() == pytest.approx(metrics("plain"), rel=1e-4)


def test_a_line_keeps_columns_messages_and_tool_calls():
    say = [agents.call("add", a=1, b=2), "a dog", "<call>{</call>"]
    row = {"id": 7, "chat": TALK, "tools": json.dumps(TOOLS), "label": "hard", "input_label": 1, "say": say}
    flags = ["--columns", "messages=chat", "--num_return_sequences", "3", "--predict_turns", "all", *QUOTING]
    first, second = predict(agents.base(), [row], *flags)
    answers = [[CALL], *([{"role": "assistant", "content": text}] for text in say[1:])]
    kept = {"id": 7, "chat": TALK, "input_label": 1, "input_input_label": "hard", "tools": TOOLS, "responses": answers}
    assert first.items() >= (kept | {"row": 0, "turn": 0, "messages": TALK[:1], "predict": say[0]}).items()
    assert second.items() >= (kept | {"turn": 1, "messages": TALK[:3], "label": "a dog"}).items()
    assert second["prompt"].endswith("3<|end|>\n<|start|>assistant\n")
    assert (metrics()["predict_exact_match"], metrics()["predict_tool_call_accuracy"]) == (0.5, 1)
    record = read_prediction(second)
    assert (record.prompt, [*record.responses], record.template_options) == (TALK[:3], answers, {"tools": TOOLS})
    assert "input_tools" in second
    assert [*record.other_columns] == ["row", "turn", "id", "chat", "input_input_label", "input_label", "say"]


@pytest.mark.parametrize("flags", [["--temperature", "0.9"], ["--num_return_sequences", "2"]])
def test_a_resumed_job_ends_as_an_uninterrupted_one(flags, capsys):
    model = agents.base()
    rows = [{"messages": TALK[:end], "tools": TOOLS} for end in (4, 1, 2, 3, 4)]
    flags = [*flags, "--predict_turns", "all", "--per_device_eval_batch_size", "2"]
    flags += ["--per_device_rollout_batch_size", "4"] * ("--num_return_sequences" in flags)
    assert [row["row"] for row in predict(model, rows, *flags)] == [0, 0, 1, 2, 3, 3, 4, 4]
    whole, expected = OUTPUT.read_bytes(), metrics()
    OUTPUT.write_bytes(whole[: len(whole) * 2 // 3])
    Path("out/predict_results.json").unlink()
    assert predict(model, rows, *flags, "--seed", "1") == 2
    assert "differs in: seed" in capsys.readouterr().err
    assert main(["predict", "out/predict_config.yaml"]) == 0
    assert "Resuming after 2 of 5 rows" in capsys.readouterr().out
    assert (OUTPUT.read_bytes(), metrics()) == (whole, expected)


def test_the_metrics_are_those_of_one_loop_over_all_rows():
    rows = [*tiny.completions(3), *online.PROMPTS[:3], {"messages": TALK, "tools": TOOLS}]
    predict(agents.base(), rows, "--per_device_eval_batch_size", "2")
    args = tiny.arguments(SFTArguments, predict_with_generate=True, max_new_tokens=6, per_device_eval_batch_size=2)
    expected = SFTTrainer("base", args).predict(rows, metric_key_prefix="predict").metrics
    assert json.loads(Path("out/predict_results.json").read_text()).keys() == expected.keys()
    assert metrics() == pytest.approx({name: expected[name] for name in metrics()}, rel=1e-5)


def test_a_server_samples_from_the_models_weights_or_is_refused(capsys):
    tiny.saved(tiny.language_model(initializer_range=0.5), "other")
    with Server("other") as server:
        flags = ["--num_return_sequences", "2", "--use_vllm", "--vllm_mode", "server"]
        flags += ["--vllm_server_base_url", server.url]
        found = predict(online.base(), online.PROMPTS[:2], *flags)
        assert [len(row["responses"]) for row in found] == [2, 2]
        assert [path for path, _ in server.calls].count("/v1/completions") == 4
        server.restart()
        server.ignores_weights = True
        assert predict("base", online.PROMPTS[:2], *flags, output_dir="stale") == 1
    assert "sample from other weights" in capsys.readouterr().err
    assert not Path("stale", OUTPUT.name).read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--num_return_sequences", "0"], "must be from 1 to 1,024"),
        (["--num_return_sequences", "2", "--do_sample", "false"], "above 1 needs sampling"),
        (["--num_return_sequences", "2", "--generation_num_beams", "2"], "Beam search does not work"),
        (["--vllm_mode", "server"], "--vllm_mode needs --use_vllm"),
        (["--use_vllm", *QUOTING], "Choose one of"),
        (["--rollout_engine", "vllm"], "as module:Class"),
        (["--rollout_engine", "pathlib:Path"], "is not a RolloutEngine"),
        (["--rollout_engine", "tests.agents:add"], "without arguments"),
    ],
)
def test_options_are_refused_before_weights_load(flags, message, capsys):
    tiny.config("llama").save_pretrained("bare")
    assert predict("bare", online.PROMPTS, *flags) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        (lambda _: [], "Quoting returned 0 trajectories for"),
        (lambda _: None, "Quoting returned None; expected a list"),
        (lambda requests: [Trajectory([10**6], [True], [0.0], stopped=True)] * len(requests), "token id 1000000"),
    ],
)
def test_an_engine_that_returns_the_wrong_thing_gets_one_line(answers, message, capsys):
    with patch.object(Quoting, "generate", staticmethod(answers)):
        assert predict(tiny.saved(tiny.language_model(), "model"), online.PROMPTS, *QUOTING) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["t5", "bart", "gpt2", "qwen3_5_text", "ilql", "tokenized"])
def test_several_answers_of_other_models_and_rows(kind):
    model = tiny.language_model(kind if kind in tiny.CONFIGS else "llama")
    if kind == "ilql":
        model = AutoModelForCausalLMWithILQLHeads.from_pretrained(tiny.saved(model, "inner")).eval()
        model.beta = 50.0
    rows = {"ilql": online.EPISODES[:3], "tokenized": tiny.tokenized(3)}.get(kind, tiny.completions(3))
    plain = predict(tiny.saved(model), rows, output_dir="plain")
    found = predict("base", rows, "--num_return_sequences", "2", "--top_k", "1")
    if kind != "bart":  # Its generation config forces a last token.
        assert [row["responses"] for row in found] == [row["responses"] * 2 for row in plain]
        assert metrics() == pytest.approx(metrics("plain"), rel=1e-4)
    assert [row["responses"] for row in plain] == [[row["predict"]] for row in plain]


@pytest.mark.exhaustive
def test_reasoning_stays_apart_in_a_response():
    thinking = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    tokenizer = tiny.tokenizer(chat_template=agents.template().replace("{{ m.content }}", thinking))
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    model = tiny.saved(tiny.language_model(vocab_size=tiny.VOCABULARY + 8), "base", tokenizer)
    (row,) = predict(model, [{"prompt": agents.QUESTION, "say": ["<think>not a cat</think>a dog"]}], *QUOTING)
    assert row["responses"] == [[{"role": "assistant", "content": "a dog", "reasoning_content": "not a cat"}]]
    assert (row["predict"], row["reasoning"], "input_prompt" in row) == ("a dog", "not a cat", False)


LAUNCHED = {"one": [], "several": ["--num_return_sequences", "3", "--per_device_rollout_batch_size", "6"]}


def launched(backend):
    """Run each of those. The last chunk leaves the second process without a row."""
    flags = ["--model", "base", "--data", "rows.jsonl", "--use_cpu", "--max_new_tokens", "6"]
    flags += ["--deepspeed", json.dumps(backends.deepspeed_config(3))] * (backend == "zero3")
    flags += ["--per_device_eval_batch_size", "2"]
    with patch.object(Accelerator, "end_training"):  # It would end the process group.
        return [main(["predict", *flags, *own, "--output_dir", f"{backend}-{name}"]) for name, own in LAUNCHED.items()]


@pytest.mark.launch
@pytest.mark.parametrize("backend", ["ddp", pytest.param("zero3", marks=pytest.mark.exhaustive)])
def test_two_processes_write_what_one_does(backend):
    online.base(), jsonl([*tiny.completions(3), *online.PROMPTS[:2]])
    assert launched("alone") == [0, 0]
    assert backends.on_ranks(backend, [launched], timeout=100) == [([0, 0], [0, 0])]
    for name in LAUNCHED:
        found, expected = (lines(Path(f"{each}-{name}", OUTPUT.name).read_bytes()) for each in (backend, "alone"))
        assert found == rounded(expected)
        # The loss is a mean over batches, as in `Trainer`, and two processes make other batches.
        found, expected = (metrics(f"{each}-{name}") | {"predict_loss": 0} for each in (backend, "alone"))
        assert found == pytest.approx(expected, rel=1e-4)
