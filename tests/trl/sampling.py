"""One script under both libraries, for the trainers that sample."""

import math
from functools import partial

from datasets import Dataset

from .. import online, tiny
from . import parity

CHATS = list(map(parity.chat, online.PROMPTS))
LONG = [{"prompt": " hill" * 125 + row["prompt"]} for row in online.PROMPTS]  # The models were built for 128 tokens.
LORA = {"target_modules": ["q_proj", "v_proj"]}
REUSED = {"num_iterations": 2, "max_steps": 3, "epsilon": 0.05}
SIZES = {"max_completion_length": 8, "num_generations": 4, "per_device_train_batch_size": 8}
SIZES |= {"per_device_eval_batch_size": 8}


def policy(kind="llama", **config):
    """A folder, since TRL loads its reference by the model's name."""
    return online.base(kind, **config)


EXPERTS = partial(policy, "mixtral", router_aux_loss_coef=0.1)


def letters(prompts, completions, **_):
    texts = (
        [each if isinstance(each, str) else each[0]["content"] for each in side] for side in (prompts, completions)
    )
    return online.letters(*texts)


def vowels(completions, **_):
    return [sum(map(each.count, "aeiou")) if len(each) % 3 else None for each in completions]


def sometimes(completion_ids, **_):
    return [math.nan if ids[0] % 4 == 0 else ids[0] / 400 for ids in completion_ids]


def is_short(completion_ids, **_):
    return [float(len(ids) < 3) for ids in completion_ids]


def _arguments(rows, rewards=letters, peft_config=None, model=policy, extras=dict, **options):
    def keywords():
        adapter = {} if peft_config is None else {"peft_config": tiny.lora(**peft_config)}
        sources = list(rewards) if isinstance(rewards, list) else rewards
        return {"reward_funcs": sources, **adapter, **extras()}

    return {"rows": rows, "model": model, "extras": keywords, **SIZES, **options}


def trainer(library, method, rows=online.PROMPTS, **options):
    return parity.trainer(library, method, **_arguments(rows, **options))


def assert_same_run(method, rows, extras=dict, **options):
    """With an evaluation after every other step, whose last batch is short. Returns TRL's trainer and ours."""
    evaluation = {"eval_strategy": "steps", "eval_steps": 2}

    def with_evaluation():
        return {"eval_dataset": Dataset.from_list(list(rows)[:3]), **extras()}

    return parity.assert_same_run(method, **_arguments(rows, extras=with_evaluation, **evaluation | options))
