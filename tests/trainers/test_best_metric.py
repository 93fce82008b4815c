import pytest
from transformers import TrainerCallback

from hf_rlhf_trainers import DPOTrainer, GRPOArguments, GRPOTrainer, SFTTrainer

from .. import online, tiny

SETTINGS = {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 2}


def dpo(eval_dataset=None, **options):
    args, rows = tiny.arguments(**SETTINGS | options), tiny.pairs(9)
    return DPOTrainer(tiny.language_model(), args, None, rows, eval_dataset or rows, tiny.tokenizer())


@pytest.mark.parametrize(
    ("name", "eval_dataset"), [("rewards/accuracies", None), ("loss", {"easy": tiny.pairs(2), "hard": tiny.pairs(2)})]
)
def test_an_unknown_metric_fails_before_the_first_step_and_names_those_that_there_are(name, eval_dataset):
    trainer = dpo(eval_dataset, metric_for_best_model=name)
    with pytest.raises(ValueError, match=f"metric_for_best_model='{name}'.*eval_(easy_)?accuracy"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("method", ["dpo", "sft", "grpo"])
def test_the_check_leaves_no_trace_in_a_run(method):
    def history(**options):
        if method == "dpo":
            trainer = dpo(**options)
        elif method == "sft":
            model, rows = tiny.language_model("gpt2", resid_pdrop=0.5), tiny.completions(9)
            trainer = SFTTrainer(model, tiny.arguments(**SETTINGS | options), None, rows, rows, tiny.tokenizer())
        else:
            args = tiny.arguments(GRPOArguments, num_generations=2, max_completion_length=4, **SETTINGS | options)
            rows = [{"prompt": row["prompt"]} for row in tiny.pairs(6)]
            trainer = GRPOTrainer(online.base(), args, None, rows, rows, reward_funcs=online.letters)
        trainer.train()
        return tiny.logged(trainer), tiny.logged(trainer, "eval_loss")

    name = {"dpo": "accuracy", "sft": "eval_perplexity", "grpo": "reward"}[method]
    assert history(metric_for_best_model=name) == history()


def test_a_callback_that_logs_may_add_the_metric_and_does_not_switch_the_check_off():
    class Adder(TrainerCallback):
        def on_log(self, args, state, control, logs=None, **_):
            logs["eval_added"] = 1.0

    known, unknown = (dpo(metric_for_best_model=name) for name in ("added", "other"))
    known.add_callback(Adder), unknown.add_callback(Adder)
    known.train()
    assert known.state.best_metric == 1.0
    with pytest.raises(ValueError, match="'other'"):
        unknown.train()
