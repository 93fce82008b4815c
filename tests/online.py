"""Small PPO and ILQL runs."""

from hf_rlhf_trainers import ILQLArguments, ILQLTrainer, PPOArguments, PPOTrainer

from . import tiny

PROMPTS = [{"prompt": row["prompt"]} for row in tiny.pairs(12)]
EPISODES = [{**row, "reward": number % 3 - 1.0} for number, row in enumerate(tiny.completions(12))]


def stopping(model):
    """Let an eighth of the vocabulary end a completion, so that their lengths differ."""
    model.generation_config.eos_token_id = [tiny.EOS, *range(10, 60)]
    return model


def base(kind="llama", folder="base", **config):
    return tiny.saved(stopping(tiny.language_model(kind, **config)), folder)


def letters(prompts, completions):
    return [
        len(completion) / 10 - prompt.count("a") / 5 for prompt, completion in zip(prompts, completions, strict=True)
    ]


def ppo(model=None, options=None, **settings):
    options = {"train_dataset": PROMPTS, "eval_dataset": PROMPTS[:5], "reward_funcs": letters, **(options or {})}
    args = tiny.arguments(PPOArguments, **{"max_completion_length": 8, "max_steps": 4, **settings})
    return PPOTrainer(base() if model is None else model, args, **options)


def ilql(model=None, options=None, **settings):
    options = {"train_dataset": EPISODES, "eval_dataset": EPISODES[:5], **(options or {})}
    args = tiny.arguments(ILQLArguments, **{"max_steps": 4, "target_update_rate": 0.3, **settings})
    return ILQLTrainer(base() if model is None else model, args, **options)
