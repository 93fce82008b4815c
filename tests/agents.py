"""Chat templates that take tools, and a policy that says what it is told to."""

import json

from hf_rlhf_trainers import RolloutEngine, Trajectory

from . import online, tiny

END = 4  # <|end|>
QUESTION = [{"role": "user", "content": "the cat"}]


def template(opener="<call>", closer="</call>", forgets=False):
    """If it `forgets`, it leaves the thought out of every answer that another message follows."""
    content = "(m.content if loop.last else m.content.split('</think>')[-1])" if forgets else "m.content"
    return (
        "{% if tools %}<|start|>system\n{% for tool in tools %}{{ tool.function.name }} {% endfor %}<|end|>\n"
        "{% endif %}{% for m in messages %}<|start|>{{ m.role }}\n{{ " + content + " }}"
        "{% for call in m.tool_calls %}" + opener + "{{ call.function | tojson }}" + closer + "{% endfor %}<|end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )


def base(kind="llama", folder="base", **form):
    model = online.stopping(tiny.language_model(kind, max_position_embeddings=1024))
    return tiny.saved(model, folder, tiny.tokenizer(chat_template=template(**form)))


def babbler(kind="llama", folder="base"):
    """A random model that often starts a call, since one letter is enough. It is told that it cannot be read."""
    return base(kind, folder, opener="t", closer="")


def call(name, **arguments):
    return f"<call>{json.dumps({'name': name, 'arguments': arguments})}</call>"


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


class Scripted(RolloutEngine):
    """Each episode takes the turns of one of `scripts`, spelt out token by token as no tokenizer would."""

    def __init__(self, *scripts, tokenizer=None):
        self.scripts, self.tokenizer, self.turns = scripts, tokenizer or tiny.tokenizer(), {}

    def generate(self, requests):
        return list(map(self._turn, requests))

    def _turn(self, request):
        episode = request.seed[2]
        if len(request.seed) <= 4:
            self.turns[episode] = []
        text = self.scripts[episode % len(self.scripts)][len(self.turns[episode])]
        whole = self.spell(text)
        ids = whole[: request.max_new_tokens]
        self.turns[episode].append((request.prompt.ids, ids))
        return Trajectory(ids, [True] * len(ids), [-1.0] * len(ids), stopped=ids == whole)

    def spell(self, text):
        return [*(token for letter in text for token in self.tokenizer.encode(letter)), END]


def lengths(completion_ids):
    return [len(ids) / 10 for ids in completion_ids]


def trainer(method=online.grpo, model=None, options=None, **settings):
    options = {
        "train_dataset": [{"prompt": QUESTION}] * 4,
        "eval_dataset": None,
        "reward_funcs": lengths,
        "tools": [add],
        **(options or {}),
    }
    sizes = {"num_generations": 2} if method is online.grpo else {}
    sizes |= {"max_completion_length": 400, "max_steps": 1, "per_device_train_batch_size": 2}
    return method(model or base(), options, **sizes | settings)
