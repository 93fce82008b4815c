"""Make the model for `compare.py`'s `agent` work, which calls a tool twice and then answers.

python benchmarks/agent.py long-prompts.jsonl agent

A pretrained model is fine-tuned on such episodes, so that every library's own sampling gives three turns.
"""

import argparse
import random
import tempfile
from typing import Any

import datasets
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments
from transformers.utils import get_json_schema

import hf_rlhf_trainers

TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}\n\n{% endif %}{% for m in messages %}{{ m.role }}:\n{{ m.content }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "{{ eos_token if m.role == 'assistant' }}\n{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
)
CALLS = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
CALLS |= {"transform": {"type": "function", "function": "{content}"}}
RESPONSES = {"defaults": {"role": "assistant"}, "start_anchor": "assistant:\n"}
RESPONSES |= {"fields": {"tool_calls": CALLS, "content": {"close": "<|endoftext|>", "content": "text"}}}


def look_up(page: int) -> str:
    """Reads a page.

    Args:
        page: Its number.
    """
    return f"Page {page} holds nothing on the question, but it refers to some of the other pages."


def prompt(system: str, number: int) -> list[dict[str, Any]]:
    """A question under the system prompt."""
    return [{"role": "system", "content": system}, {"role": "user", "content": f"What does source {number} say?"}]


def episode(system: str, number: int) -> dict[str, Any]:
    """Its pages and its answer are random, so that samples part in their first turn."""
    messages = prompt(system, number)
    for page in random.sample(range(1, 100), 2):
        call = {"type": "function", "function": {"name": "look_up", "arguments": {"page": page}}}
        messages += [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": look_up(page)},
        ]
    answer = {"role": "assistant", "content": f"The answer is on page {random.randrange(100)}."}
    return {"messages": [*messages, answer], "tools": [get_json_schema(look_up)]}


def main() -> None:
    """Fine-tune and save."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="the file that compare.py will get, whose first `prompt` is the system prompt")
    parser.add_argument("output_dir")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    random.seed(0)
    system = datasets.load_dataset("json", data_files=options.data, split="train")[0]["prompt"]
    tokenizer = AutoTokenizer.from_pretrained(options.model, response_template=RESPONSES)
    tokenizer.chat_template = TEMPLATE
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(folder, 4, max_steps=options.steps, learning_rate=1e-4, save_strategy="no")
        rows = [episode(system, number % 8) for number in range(4 * options.steps)]
        (trainer := hf_rlhf_trainers.SFTTrainer(model, args, None, rows, None, tokenizer)).train()
        trainer.save_model(options.output_dir)


if __name__ == "__main__":
    main()
