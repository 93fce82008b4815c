"""Small runs of each trainer."""

from hf_rlhf_trainers import (
    AutoModelForCausalLMWithValueHead,
    DPOArguments,
    DPOTrainer,
    GRPOArguments,
    GRPOTrainer,
    ILQLArguments,
    ILQLTrainer,
    PPOArguments,
    PPOTrainer,
    RewardArguments,
    RewardTrainer,
    SFTArguments,
    SFTTrainer,
)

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


def recording(calls, reward=letters):
    def function(prompts, completions, **columns):
        calls.append({"prompts": prompts, "completions": completions, "ids": columns["completion_ids"], **columns})
        return reward(prompts, completions)

    return function


def gradients(trainer):
    """Train, and return each step's gradients."""
    trainer.add_callback(recorder := tiny.GradientRecorder())
    trainer.train()
    return recorder.steps


def preferences(count):
    """Pairs, ranked responses and ties, so that batches differ in rows and in comparisons."""
    rows = []
    for number, row in enumerate(tiny.pairs(count)):
        responses = [row["chosen"], row["rejected"], " bird", " hill tree"][: 2 + number % 3]
        rows.append({"prompt": row["prompt"], "responses": responses, "scores": [2, 1, 1, 0][: len(responses)]})
    return rows


def sft(model="base", options=None, **settings):
    options = {"train_dataset": tiny.completions(16), "eval_dataset": tiny.completions(5), **(options or {})}
    return SFTTrainer(model, tiny.arguments(SFTArguments, **{"max_steps": 4, **settings}), **options)


def reward(model="base", options=None, **settings):
    options = {"train_dataset": preferences(16), "eval_dataset": preferences(5), **(options or {})}
    return RewardTrainer(model, tiny.arguments(RewardArguments, **{"max_steps": 4, **settings}), **options)


def ppo(model=None, options=None, **settings):
    options = {"train_dataset": PROMPTS, "eval_dataset": PROMPTS[:5], "reward_funcs": letters, **(options or {})}
    args = tiny.arguments(PPOArguments, **{"max_completion_length": 8, "max_steps": 4, **settings})
    return PPOTrainer(base() if model is None else model, args, **options)


def grpo(model=None, options=None, **settings):
    options = {"train_dataset": PROMPTS, "eval_dataset": PROMPTS[:5], "reward_funcs": letters, **(options or {})}
    defaults = {"max_completion_length": 8, "max_steps": 4, "num_generations": 4, "per_device_train_batch_size": 8}
    return GRPOTrainer(
        base() if model is None else model, tiny.arguments(GRPOArguments, **defaults | settings), **options
    )


def dpo(model=None, options=None, **settings):
    options = {"train_dataset": preferences(12), "eval_dataset": preferences(5), **(options or {})}
    args = tiny.arguments(DPOArguments, **{"max_steps": 4, **settings})
    return DPOTrainer(base() if model is None else model, args, **options)


def ilql(model=None, options=None, **settings):
    options = {"train_dataset": EPISODES, "eval_dataset": EPISODES[:5], **(options or {})}
    args = tiny.arguments(ILQLArguments, **{"max_steps": 4, "target_update_rate": 0.3, **settings})
    return ILQLTrainer(base() if model is None else model, args, **options)


METHODS = {"sft": sft, "reward": reward, "dpo": dpo, "grpo": grpo, "ppo": ppo, "ilql": ilql}
FINE_TUNED = [
    "saved_adapter",
    "live_adapter",
    "saved_adapter_with_head",
    "live_adapter_with_head",
    "saved_hydra",
    "live_hydra",
]


def fine_tuned(name):
    """A model or a folder that `SFTTrainer` has trained a part of."""
    model, options = base(), {"num_layers_unfrozen": 1} if "hydra" in name else {"peft_config": tiny.lora()}
    if not name.endswith("adapter"):
        model, options = AutoModelForCausalLMWithValueHead.from_pretrained(model, **options), {}
    trainer = SFTTrainer(model, tiny.arguments(learning_rate=1e-2), train_dataset=tiny.completions(4), **options)
    trainer.train()
    trainer.save_model("sft")
    return "sft" if name.startswith("saved") else trainer.model
