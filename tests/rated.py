"""Rated rows, as their datasets are published, and a trainer for them."""

from hf_rlhf_trainers import RewardArguments, RewardTrainer

from . import tiny

HELPSTEER = ("helpfulness", "correctness", "coherence", "complexity", "verbosity")
ULTRAFEEDBACK = ("helpfulness", "honesty", "instruction_following", "truthfulness")
NAMES = ["style", "facts"]  # Not in the order in which JSON sorts them.
# In batches of two, one has no comparison and one has no rating.
MIXED = [
    {"prompt": " the cat", "response": " sat", "style": 4, "facts": 1, "w": 2},
    {"prompt": " the cat", "response": " flew over", "style": 0, "facts": None, "w": 0.5},
    {"prompt": " a dog", "chosen": " ran", "rejected": " flew today", "w": 3},
    {"prompt": " a bird", "responses": [" flew", " sat on", " ran"], "scores": [2, 1, 1], "w": 1},
    {"prompt": " a hill", "chosen": " good", "rejected": " bad", "style": [3, 1], "facts": ["N/A", "2"], "w": 0},
    {
        "prompt": " a tree",
        "responses": [" on", " very bad"],
        "ratings": [{"style": 1, "facts": 3}, {"style": 2}],
        "w": 1,
    },
    {"text": " not a mat", "ratings": {"facts": 2.5}, "w": 1},
    {"prompt": " the mat", "chosen": " quite", "rejected": " not", "chosen_style": 2, "style_rejected": 1, "w": 4},
]
SGD = {"optim": "sgd", "learning_rate": 0.01, "max_grad_norm": 0, "train_sampling_strategy": "sequential"}


def helpsteer(count=8):
    return [
        {"prompt": row["prompt"], "response": row["chosen"]} | {name: (n + k) % 5 for k, name in enumerate(HELPSTEER)}
        for n, row in enumerate(tiny.pairs(count))
    ]


def ultrafeedback(*ratings):
    """A row with a completion for each text of four ratings, in which - is N/A."""

    def completion(number, given):
        notes = {
            name: {"Rating": rating.replace("-", "N/A"), "Rationale": "It is what it is."}
            for name, rating in zip(ULTRAFEEDBACK, given, strict=True)
        }
        notes["helpfulness"] |= {"Type": ["1"], "Rationale For Rating": "It says so."}
        others = {
            "model": "m",
            "principle": "honesty",
            "custom_system_prompt": "Be so kind.",
            "critique": "It is fine.",
        }
        scores = {"overall_score": 7.5 - number, "fine-grained_score": 3.0}
        return {"annotations": notes, "response": tiny.WORDS[number], **others, **scores}

    completions = [completion(*each) for each in enumerate(ratings)]
    answers = {"correct_answers": ["None"], "incorrect_answers": ["None"]}
    return {
        "source": "flan",
        "instruction": "the cat",
        "models": ["m"] * len(ratings),
        "completions": completions,
        **answers,
    }


def trainer(rows=MIXED, model=None, options=None, arguments=tiny.arguments, **settings):
    settings = {"attributes": NAMES, "weight_column": "w", **settings} if rows is MIXED else settings
    options = {"processing_class": tiny.tokenizer(), **(options or {})}
    args = arguments(RewardArguments, **{**SGD, **settings})
    return RewardTrainer(model or tiny.config("llama"), args, train_dataset=rows, **options)


def results(backend):
    """The losses and the evaluation, from one process if there is no `backend`, and otherwise from one of two."""
    from .distributed import backends

    def arguments(arguments_class, **settings):
        return backends.arguments(backend, arguments_class, **settings)

    built = trainer(MIXED, "base", None, arguments, per_device_train_batch_size=2 if backend else 4, num_train_epochs=2)
    built.train()
    metrics = built.evaluate(MIXED[:7])
    return [*tiny.logged(built), *tiny.logged(built, "rating_loss"), metrics["eval_loss"], metrics["eval_style_mse"]]
