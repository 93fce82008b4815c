"""The smallest script for each of TRL's trainers."""

from .. import online, tiny
from . import parity

METHODS = ["SFT", "Reward", "DPO", "KTO", "GRPO", "RLOO", "Distillation"]
PROMPTS = [{"prompt": row["prompt"]} for row in tiny.pairs()]
ROWS = {"SFT": tiny.completions(), "Reward": tiny.pairs(), "DPO": tiny.pairs(), "KTO": tiny.pairs()}
SAMPLING = {"max_completion_length": 4, "num_generations": 2, "beta": 0.1}
OPTIONS = {"GRPO": SAMPLING, "RLOO": SAMPLING, "Distillation": {"max_completion_length": 4}}


def model_for(method):
    return tiny.reward_model() if method == "Reward" else tiny.language_model()


def needs(method):
    if method == "Distillation":
        return {"teacher_model": tiny.language_model(initializer_range=0.2)}
    return {"reward_funcs": online.letters} if method in ("GRPO", "RLOO") else {}


def trainer(library, method, model=None, rows=None, options=None, **keywords):
    keywords = needs(method) | keywords
    model, options = model_for(method) if model is None else model, OPTIONS.get(method, {}) | (options or {})
    return parity.trainer(
        library, method, rows or ROWS.get(method, PROMPTS), lambda: model, lambda: keywords, **options
    )
