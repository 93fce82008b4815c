"""`hf-rlhf chat`."""

import io
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model

from hf_rlhf_trainers import AutoModelForCausalLMWithILQLHeads, AutoModelForCausalLMWithValueHead
from hf_rlhf_trainers.cli import main
from hf_rlhf_trainers.cli.conversation import Conversation
from hf_rlhf_trainers.data.errors import printable

from .. import launching, published, tiny
from ..commands import jsonl, lines

exhaustive = pytest.mark.exhaustive
TEXT_TERMINATOR = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }} over hill{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def wordy(model):
    """Let it write only whole words, which a message gives back as the same tokens."""
    words = {tiny.tokenizer().encode(f" {word}")[0] for word in tiny.WORDS}
    model.generation_config.suppress_tokens = sorted({*range(tiny.VOCABULARY)} - words)
    return model.eval()


def scripted(text, tokenizer):
    """A model that answers with `text`, whatever it is asked."""
    model, ids = tiny.language_model().eval(), iter(tokenizer.encode(text))
    model.lm_head.register_forward_hook(lambda _, __, out: out.index_fill(-1, torch.tensor(next(ids)), 1e4))
    return model


def generated(model, messages):
    tokenizer = tiny.tokenizer()
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=5, do_sample=False)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.fixture
def chat(monkeypatch, capsys):
    def run(typed, *flags, model="base", status=0):
        typed = typed if isinstance(typed, bytes) else typed.encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8"))
        capsys.readouterr()
        assert main(["chat", "--model", model, "--use_cpu", "--max_new_tokens", "5", *flags]) == status
        out, err = capsys.readouterr()
        return out.split("\n")[:-1], err

    return run


def test_greedy_answers_are_those_of_generate_and_the_history_is_kept_until_cleared(chat):
    tiny.saved(model := wordy(tiny.language_model()))
    answers, _ = chat("the cat\r\n\na dog\n/clear\na dog\n/quit\nnever read\n", "--system_prompt", "very good")
    start = [{"role": "system", "content": "very good"}]
    first = generated(model, [*start, user("the cat")])
    second = generated(model, [*start, user("the cat"), assistant(first), user("a dog")])
    assert answers == [first, second, generated(model, [*start, user("a dog")])]
    assert len(set(answers)) == 3


def _saved(kind):
    model = tiny.language_model("t5" if "t5" in kind else "llama")
    model = wordy(published.model("qwen3_5") if kind == "multimodal" else model)
    model.generation_config.num_beams = 2 if kind == "beams" else 1
    if kind in ("value head", "ilql"):
        heads = AutoModelForCausalLMWithILQLHeads if kind == "ilql" else AutoModelForCausalLMWithValueHead
        model = heads.from_pretrained(model)
        model.beta = 50.0
    elif kind in ("lora", "t5 with a soft prompt"):
        soft_prompt = PromptTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=2)
        model = type(model).from_pretrained(tiny.saved(model, "under"))
        model = get_peft_model(model, tiny.lora(task_type="CAUSAL_LM") if kind == "lora" else soft_prompt)
    tiny.saved(model, text_tokenizer=tiny.tokenizer(chat_template=None) if kind == "no template" else None)


@pytest.mark.parametrize(
    "kind",
    ["lora", "t5"]
    + [pytest.param(kind, marks=exhaustive) for kind in ("ilql", "no template", "value head", "multimodal", "beams")]
    + [pytest.param("t5 with a soft prompt", marks=exhaustive)],
)
def test_answers_and_scores_are_those_of_predict_and_score(chat, capsys, kind):
    _saved(kind)
    tiny.saved(tiny.reward_model(), "reward")
    (first, first_score, second, second_score), _ = chat("the <|end|> cat\na dog\n", "--reward_model", "reward")
    messages = [user("the <|end|> cat"), assistant(first), user("a dog")]
    data = jsonl([{"messages": messages[:1]}, {"messages": messages}])
    assert main(f"predict --model base --data {data} --output_dir out --max_new_tokens 5 --use_cpu".split()) == 0
    assert [first, second] == [row["predict"] for row in lines(Path("out/generated_predictions.jsonl").read_text())]
    capsys.readouterr()
    assert main(["score", "--model", "reward", "--data", "out"]) == 0
    scores = [float(each.removeprefix("Score: ")) for each in (first_score, second_score)]
    assert scores == pytest.approx([row["score"] for row in lines(capsys.readouterr().out)], abs=1e-4)


def test_raw_prompts_have_no_template_and_no_history(chat):
    tiny.saved(model := wordy(tiny.language_model()))
    ids = tiny.tokenizer().encode("the cat\nsat")
    expected = tiny.tokenizer().decode(model.generate(torch.tensor([ids]), max_new_tokens=5)[0, len(ids) :])
    assert chat("the cat\\nsat\n" * 2, "--raw")[0] == [expected, expected]


def test_a_seed_repeats_the_samples(chat):
    tiny.saved(wordy(tiny.language_model()))
    first, again, other = (chat(b"the \xff cat\n", "--temperature", "2", "--seed", seed)[0] for seed in "112")
    assert first == again != other


def test_a_long_conversation_loses_its_oldest_messages_and_says_so(chat):
    tiny.saved(model := wordy(tiny.language_model("gpt2", n_positions=44)))
    answers, notices = chat("the cat\na dog\na bird\n" + " cat" * 60)
    assert answers[2] == generated(model, [user("a dog"), assistant(answers[1]), user("a bird")])
    assert "its 2 oldest messages were dropped" in notices
    assert "reads only the last 33" in notices and len(answers) == 4


@pytest.mark.parametrize(
    ("template", "written", "stop_strings", "shown"),
    [
        (tiny.CHATML, " the 猫 sat<|end|> dog", None, " the 猫 sat"),
        (TEXT_TERMINATOR, "a cat over mat over hill dog", None, "a cat over mat"),
        (tiny.CHATML, " the cat sat on", ["cat sat"], " the cat sat"),
        (tiny.CHATML, " the cat</s>", None, " the cat"),
    ],
    ids=["half a character", "a terminator of text", "a stop string", "eos"],
)
def test_an_answer_is_streamed_up_to_its_end(template, written, stop_strings, shown):
    tokenizer, pieces, notices = tiny.tokenizer(chat_template=template), [], []
    conversation = Conversation(scripted(written, tokenizer), tokenizer, {"stop_strings": stop_strings}, notices.append)
    conversation.answer("a dog", pieces.append)
    assert "".join(pieces) == f"{shown}\n" and len(pieces) > 2
    assert conversation.history == [user("a dog"), assistant(shown)] and not notices


def test_ctrl_c_keeps_the_start_of_the_answer():
    def write(piece):
        if piece == " cat":
            signal.raise_signal(signal.SIGINT)

    conversation = Conversation(scripted(" the cat sat", tiny.tokenizer()), tiny.tokenizer(), {}, print)
    assert conversation.answer("a dog", write).is_interrupted
    assert conversation.history[-1] == assistant(" the cat")


@pytest.mark.parametrize("token", ["\x1b", "</s>"], ids=["escape", "nothing"])
def test_an_answer_of_escapes_or_of_nothing_is_shown_as_text_and_scored(chat, token):
    model = tiny.language_model()
    model.generation_config.sequence_bias = [[tiny.tokenizer().encode(token), 100.0]]
    tiny.saved(model)
    answers, _ = chat("the cat\na dog\n", "--reward_model", tiny.saved(tiny.reward_model(), "reward"))
    assert answers[::2] == [printable(token.replace("</s>", "")) * 5] * 2 and "\x1b" not in answers[0]
    assert all(line.startswith("Score: ") for line in answers[1::2])


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--model", "reward"], "is a reward model"),
        (["--reward_model", "base"], "no trained reward head"),
        (["--reward_model", "nowhere"], "There is no model nowhere"),
        (["--temperature", "0"], "--do_sample false"),
        (["--max_new_tokens", "0"], "1 or more"),
        (["--raw", "--system_prompt", "a"], "leave out --system_prompt"),
    ],
)
def test_a_mistake_is_named_before_the_first_message(chat, flags, error):
    tiny.saved(tiny.language_model())
    tiny.saved(tiny.reward_model(), "reward")
    answers, notices = chat("the cat\n", *flags, status=2)
    assert not answers and error in notices


def test_ctrl_c_ends_a_piped_chat(chat, monkeypatch):
    tiny.saved(wordy(tiny.language_model()))
    monkeypatch.setattr(Conversation, "_has_stop_string", lambda *_: signal.raise_signal(signal.SIGINT))
    answers, notices = chat("the cat\na dog\n", status=130)
    assert len(answers) == 1 and "interrupted" in notices


@pytest.mark.launch
@exhaustive
def test_in_a_terminal_the_chat_goes_on_after_ctrl_c_and_ends_with_ctrl_d():
    def read_until(text):
        shown = b""
        while text not in shown:
            assert select.select([keyboard], [], [], 300)[0], shown
            shown += os.read(keyboard, 4096)

    model = tiny.language_model(max_position_embeddings=10**5)
    model.generation_config.sequence_bias = [[tiny.tokenizer().encode(" hill"), 100.0]]
    tiny.saved(model)
    command = [sys.executable, "-m", "hf_rlhf_trainers", "chat", "--model", "base", "--max_new_tokens", "50000"]
    keyboard, terminal = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(launching.ROOT)}, **streams) as process:
        try:
            read_until(b"\n> ")
            os.write(keyboard, b"the cat\n")
            read_until(b"hill")  # Long before the answer's end.
            process.send_signal(signal.SIGINT)
            read_until(b"\n> ")
            os.write(keyboard, b"\x04")
            assert process.wait(300) == 0
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
