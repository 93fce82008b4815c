import itertools
import math
from functools import partial

import pyarrow.parquet as pq
import pytest
import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback

from hf_rlhf_trainers import trl as door

from .. import agents, tiny
from ..distributed import backends
from ..online import PROMPTS, stopping
from ..rollouts.server import Server
from ..simulated_device import simulated_device
from . import parity
from .parity import rarely
from .sampling import (
    CHATS,
    EXPERTS,
    LONG,
    LORA,
    REUSED,
    SIZES,
    assert_same_run,
    is_short,
    letters,
    policy,
    sometimes,
    trainer,
    vowels,
)

# In a batch that is one token wide, TRL counts the masked completions in its mean entropy, with 0.
MASKED = {"mask_truncated_completions": True, "unlike": ("entropy",)}


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (PROMPTS, {"gradient_accumulation_steps": 2, "rewards": is_short, "num_generations": 2}),
        (CHATS, {"peft_config": LORA, "beta": 0.2, "temperature": 0.7, "top_k": 50, "loss_type": "grpo"}),
        (LONG, {"model": EXPERTS, "beta": 0.2, "gradient_accumulation_steps": 2, "loss_type": "bnpo"}),
        rarely(PROMPTS, {"model": EXPERTS, "peft_config": LORA, "router_aux_loss_coef": 0.5}),
        rarely(CHATS, {"model": EXPERTS, "router_aux_loss_coef": 0.0}),
        rarely(LONG, {"peft_config": LORA}),
        rarely(PROMPTS, {"gradient_checkpointing": True, "beta": 0.1, "top_p": 0.8, "min_p": 0.05}),
    ],
)
def test_a_script_samples_trains_and_evaluates_as_under_trl(rows, options):
    assert_same_run("GRPO", rows, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "vespo", "off_policy_mask_threshold": 0.01, "steps_per_generation": 3, "max_steps": 3}
        | {"gradient_accumulation_steps": 2, "rewards": [vowels, sometimes], "reward_weights": [0.5, 2.0]},
        {"loss_type": "luspo", "importance_sampling_level": "sequence", "entropy_coef": 0.3, **REUSED}
        | {"multi_objective_aggregation": "normalize_then_sum", "rewards": [vowels, sometimes]},
        rarely({"loss_type": "dapo", "epsilon_high": 0.1, "delta": 1.2, "beta": 0.1, **REUSED}),
        rarely({"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True, **REUSED}),
        rarely({"loss_type": "cispo", "epsilon_high": 1.05, "scale_rewards": "batch", **REUSED}),
        rarely({"loss_type": "cispo", "epsilon_high": 1.01, "importance_sampling_level": "sequence", **REUSED}),
        rarely(
            {"loss_type": "sapo", "sapo_temperature_neg": 3.0, "beta": 0.1, "use_bias_correction_kl": False} | REUSED
        ),
        rarely({"loss_type": "vespo", "vespo_k_pos": 1.0, "vespo_lambda_neg": 0.5, **REUSED}),
        rarely({"loss_type": "bnpo", "gradient_accumulation_steps": 4, **MASKED}),
        rarely({"top_entropy_quantile": 0.4, "gradient_accumulation_steps": 2, "entropy_coef": 0.2}),
        rarely({"top_entropy_quantile": 0.4, "rewards": is_short, "num_generations": 2}),
        rarely({"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.3, "max_steps": 3}),
        rarely({"use_adaptive_entropy": True, "entropy_coef": 0.1, "gradient_accumulation_steps": 2}),
        rarely({"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 1, "max_steps": 3}),
        rarely({"steps_per_generation": 1, "gradient_accumulation_steps": 3, "scale_rewards": "batch"}),
        rarely(
            {"generation_batch_size": 20, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}
            | {"num_iterations": 2, "max_steps": 12, "learning_rate": 0.01}
        ),
        rarely({"num_generations_eval": 1, "shuffle_dataset": False, "seed": 3, "logging_steps": 5}),
        rarely({"num_generations_eval": 2, "multi_objective_aggregation": "normalize_then_sum"}),
        rarely(
            {
                **MASKED,
                "max_completion_length": 1,
                "per_device_train_batch_size": 4,
                "max_steps": 6,
            }
        ),
        rarely({"generation_kwargs": {"num_beams": 2, "length_penalty": -0.1, "top_k": 50}, "entropy_coef": 1.0}),
        rarely({"generation_kwargs": {"min_new_tokens": 3, "max_new_tokens": 5, "temperature": 0.5}}),
        rarely({"cache_implementation": "static"}),
    ],
    ids=lambda options: "-".join(options) or "defaults",
)
def test_each_option_means_what_it_means_in_trl(options):
    assert_same_run("GRPO", PROMPTS, **options)


@pytest.mark.parametrize("is_stream", [False, rarely(True)])
def test_reward_functions_get_what_trl_gives_them_epoch_after_epoch(is_stream):
    rows = Dataset.from_list([row | {"level": at, "completion": row["prompt"]} for at, row in enumerate(CHATS[:5])])
    seen = {}
    for library in (trl, door):
        calls = seen[library] = []

        async def judge(*args, calls=calls, **kwargs):
            kwargs["log_metric"]("judged", len(calls))
            steps = {"trainer_state": kwargs["trainer_state"].global_step}
            calls.append(
                (args, {name: "function" if callable(each) else each for name, each in kwargs.items()} | steps)
            )
            return [len(ids) for ids in kwargs["completion_ids"]]

        dataset = rows.to_iterable_dataset() if is_stream else rows
        (each := trainer(library, "GRPO", dataset, rewards=judge, max_steps=5, seed=5)).train()
        assert tiny.logged(each, "judged") == [0, 1, 2, 3, 4]
        assert each.train_dataset is dataset
    assert seen[door] == seen[trl]


@pytest.mark.parametrize("rows", [CHATS, rarely(PROMPTS)])
def test_a_reward_model_scores_as_under_trl(rows):
    folder = tiny.saved(tiny.reward_model(), "judge", tiny.tokenizer("<s> $A"))
    theirs, ours = assert_same_run("GRPO", rows, rewards=[folder, letters], reward_weights=[3.0, 0.5])
    assert ours.reward_func_names == theirs.reward_func_names == ["judge", "letters"]
    assert list(map(type, ours.reward_funcs)) == list(map(type, theirs.reward_funcs))
    assert [each is None for each in ours.reward_processing_classes] == [False, True]


def test_a_script_reads_and_changes_the_trainers_settings():
    class Schedule(TrainerCallback):
        def on_step_end(self, *_, **__):
            self.trainer.beta, self.trainer.epsilon_low = 2 * self.trainer.beta, 0.01
            self.trainer.reward_weights[0] += 1

    trainers = []
    for library in (trl, door):
        trainers.append(each := trainer(library, "GRPO", beta=0.3, rewards=[letters, is_short], **REUSED))
        each.add_callback(schedule := Schedule())
        schedule.trainer = each
        each.train()
    theirs, ours = trainers
    assert tiny.logged(ours, "grad_norm") == pytest.approx(tiny.logged(theirs, "grad_norm"), rel=1e-3)
    names = ["beta", "num_generations", "num_generations_eval", "max_completion_length", "temperature", "loss_type"]
    names += ["epsilon_low", "epsilon_high", "num_iterations", "reward_funcs", "scale_rewards", "generation_config"]
    assert {name: getattr(ours, name) for name in names} == {name: getattr(theirs, name) for name in names}


@pytest.mark.parametrize("is_stream", [False, rarely(True)])
@pytest.mark.parametrize("step", [3, rarely(4)])
def test_a_resumed_run_equals_an_uninterrupted_one(step, is_stream):
    rows = Dataset.from_list(PROMPTS[:4])
    options = {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.1, "beta": 0.1}
    options |= {"num_iterations": 2, "max_steps": 7, "save_strategy": "steps", "save_steps": step}
    whole, resumed = (trainer(door, "GRPO", rows.to_iterable_dataset() if is_stream else rows, **options) for _ in "ab")
    whole.train()
    resumed.train(f"out/checkpoint-{step}")
    assert tiny.relative_error(tiny.weights(resumed.model), tiny.weights(whole.model)) < 1e-6
    assert tiny.logged(resumed, "num_tokens") == tiny.logged(whole, "num_tokens")


def test_a_prompt_is_computed_once_and_an_equal_group_costs_no_training_pass():
    (ours := trainer(door, "GRPO", LONG, rewards=lambda completions, **_: [1.0] * len(completions))).compute_path  # noqa: B018
    tokens = []
    ours.model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: tokens.append(out.shape[:-1].numel()))
    ours.train()
    assert sum(tokens) < 0.35 * ours.state.num_input_tokens_seen  # TRL's is 2, and a group has 4.


def test_a_generate_that_the_script_has_replaced_is_trained_on():
    def generate(input_ids, **_):
        tokens = torch.tensor([[70 + row, 80, tiny.EOS if row % 2 else 90] for row in range(len(input_ids))])
        return torch.cat([input_ids, tokens], 1)

    def model():
        model = tiny.language_model()
        model.generate = generate
        return model

    assert_same_run("GRPO", PROMPTS, model=model, rewards=sometimes, mask_truncated_completions=True)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:You are using")
def test_a_rollout_func_is_trained_on_as_under_trl():
    def rollout(prompts, trainer):
        ids = [torch.randint(60, 300, (2 + row % 3,)).tolist() for row in range(len(prompts))]
        given = {"prompt_ids": trainer.processing_class(prompts)["input_ids"], "completion_ids": ids}
        given |= {"logprobs": [[-6.0] * len(each) for each in ids], "bonus": list(range(len(ids)))}
        return given | {"env_mask": [[at != 1 for at in range(len(each))] for each in ids]}

    options = {"rewards": lambda bonus, **_: bonus, "off_policy_mask_threshold": 0.0}
    assert_same_run("GRPO", PROMPTS, extras=lambda: {"rollout_func": rollout}, **options)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["qwen3_5_text", "gpt_oss", "gemma3_text", "granite"])
def test_other_architectures_sample_and_train_as_under_trl(kind):
    assert_same_run("GRPO", PROMPTS, model=partial(policy, kind), tolerance=1e-3)


@pytest.mark.exhaustive
def test_the_models_own_generation_config_counts_as_far_as_in_trl():
    def model():
        model = stopping(tiny.language_model())
        model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=2.0, min_p=0.3, suppress_tokens=[70])
        return model

    assert_same_run("GRPO", PROMPTS, model=model)


@pytest.mark.parametrize("is_tied", [True, rarely(False)])
def test_a_head_in_fp32_gives_fp32_logits_in_a_bf16_model(is_tied):
    options = {"model": partial(policy, tie_word_embeddings=is_tied), "model_init_kwargs": {"dtype": "bfloat16"}}
    (ours := trainer(door, "GRPO", cast_lm_head_to_fp32=True, bf16=True, beta=0.1, **options)).train()
    assert tiny.logged(ours, "kl")[0] == 0 < tiny.logged(ours, "kl")[1]
    for model in (ours.model, ours.ref_model):
        with torch.autocast("cpu"):
            states = model.model(torch.tensor([[70, 80]])).last_hidden_state
            logits = model.lm_head(states)
        assert model.model.norm.weight.dtype == torch.bfloat16
        torch.testing.assert_close(logits, states.float() @ model.lm_head.weight.T)


def test_the_table_of_completions_is_trls_without_secrets(monkeypatch):
    pytest.importorskip("datasets", minversion="4.7")  # What TRL requires.
    monkeypatch.setenv("JUDGE_API_KEY", "the judge's own")

    def noted(completions, log_extra, **_):
        log_extra("note", ["this is the judge's own"] * len(completions))
        return [len(each[0]["content"]) for each in completions]

    tables = []
    for library in (trl, door):
        trainer(library, "GRPO", CHATS, rewards=noted, log_completions=True, output_dir=library.__name__).train()
        tables.append(pq.read_table(f"{library.__name__}/completions/completions_00002.parquet").to_pydict())
    assert tables[1] == tables[0] | {"advantage": pytest.approx(tables[0]["advantage"], abs=1e-5)}
    assert tables[1]["note"][0] == "this is <REDACTED>"


def test_the_printed_table_shows_messages_as_the_dataset_has_them(capsys):
    pytest.importorskip("datasets", minversion="4.7")  # What TRL requires.
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    prompt = [  # Arrow gives each the keys of the others, as None.
        {"role": "user", "content": [{"type": "text", "text": "the hill"}]},
        {"role": "assistant", "tool_calls": [call]},
    ]
    options = {"rewards": is_short, "log_completions": True, "max_steps": 1}
    trainer(door, "GRPO", [{"prompt": prompt}] * 2, **options).train()
    output = capsys.readouterr().out
    assert "user: the hill" in output and "assistant: add({'a': 1})" in output


def test_an_environment_may_give_the_prompts_and_the_rewards():
    numbers = itertools.count()

    class Counter:
        def reset(self, **_):
            self.count = next(numbers)
            return "the cat"

        def get_reward(self):
            return self.count

    sizes = {"max_completion_length": 60, "per_device_train_batch_size": 4, "num_generations": 2}
    args = parity.config("GRPO", max_tool_calling_iterations=1, **sizes)
    ours = door.GRPOTrainer(agents.babbler(), args=args, environment_factory=Counter, tools=[agents.add])
    ours.train()
    assert ours.reward_func_names == ["Counter"]
    assert tiny.logged(ours, "rewards/Counter/mean") == tiny.logged(ours, "reward") == [1.5, 5.5]
    assert min(tiny.logged(ours, "grad_norm")) > 0
    assert tiny.logged(ours, "tools/call_frequency") == [0, 0]  # As in TRL, a call that cannot be read is none.


def test_an_observation_joins_a_prompt_of_content_blocks():
    class Hinting:
        def reset(self, **_):
            return " sat"

    def reward(prompts, **_):
        seen.extend(prompt[-1]["content"] for prompt in prompts)
        return [0.0] * len(prompts)

    seen, blocks = [], [{"type": "text", "text": text} for text in ("the cat", " sat")]
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": blocks[:1]}]}] * 2)
    args = parity.config("GRPO", max_completion_length=2, per_device_train_batch_size=2, num_generations=2)
    door.GRPOTrainer(agents.babbler(), reward, args, rows, environment_factory=Hinting).train()
    assert seen == [blocks] * 4


@pytest.mark.parametrize(
    "options",
    [{"loss_type": "vespo"}, rarely({"loss_type": "dapo", **REUSED})],
    ids=lambda options: "-".join(options) or "defaults",
)
def test_a_server_samples_and_its_gap_is_logged_under_trls_names(options):
    with Server(policy()) as server:
        server.noise = 1e-3
        engine = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url}
        engine |= {"vllm_importance_sampling_mode": "token_truncate", "vllm_importance_sampling_clip_max": 1.0}
        (ours := trainer(door, "GRPO", max_completion_length=3, **engine | options)).train()
    logs = ours.state.log_history[0]
    assert logs["sampling/sampling_logp_difference/mean"] == pytest.approx(1e-3, rel=0.05)
    assert logs["sampling/raw_importance_sampling_ratio/min"] == pytest.approx(math.exp(-1e-3), abs=1e-4)
    assert logs["grad_norm"] > 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"vllm_tensor_parallel_size": 2}, ValueError, "vllm_mode='server'"),
        ({"generation_kwargs": {"top_q": 2}}, ValueError, "top_q, which is not a field"),
        ({"multi_objective_aggregation": "mean"}, ValueError, "multi_objective_aggregation must be"),
        ({"loss_type": "vespo", "use_vllm": True}, ValueError, "token_truncate"),
        ({"sync_ref_model": True}, ValueError, "there is no reference"),
        (
            {"sync_ref_model": True, "beta": 0.1, "peft_config": LORA},
            NotImplementedError,
            "does not work with a PEFT model",
        ),
        ({"reward_weights": [1.0, 2.0]}, ValueError, "reward_weights must be 1"),
    ],
)
def test_what_cannot_be_honoured_raises_before_the_model_loads(options, error, message):
    with pytest.raises(error, match=message):
        trainer(door, "GRPO", model=lambda: "no-such-folder", **options)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"question": "the cat"}], "needs a column `prompt`"),
        ([{"prompt": "the cat", "image": "cat.png"}], "has images"),
        ([*PROMPTS[:1], {"prompt": ""}], "it has no tokens"),
        (PROMPTS[:1], "takes 2 prompts"),
    ],
)
def test_rows_that_cannot_be_sampled_for_are_named(rows, message):
    with pytest.raises(ValueError, match=message):
        trainer(door, "GRPO", rows).train()


def test_a_subclass_with_one_of_trls_private_methods_is_refused():
    class Own(door.GRPOTrainer):
        def _calculate_rewards(self, *_): ...

    with pytest.raises(TypeError, match="_calculate_rewards, an internal method of TRL's"):
        Own("no-such-folder", letters, parity.config("GRPO", **SIZES), Dataset.from_list(PROMPTS))


def test_a_source_that_gives_no_reward_is_logged_as_none():
    def silent(completions, **_):
        return [None] * len(completions)

    (ours := trainer(door, "GRPO", rewards=[letters, silent], max_steps=1)).train()
    assert tiny.logged(ours, "rewards/silent/mean") == [None]
    assert ours.evaluate(Dataset.from_list(PROMPTS[:2]))["eval_rewards/silent/std"] is None


def fail(why: str) -> int:
    """Raises.

    Args:
        why: Its message.
    """
    raise RuntimeError(why)


CALLS = {
    "a call": '{"name": "add", "arguments": {"a": 1, "b": 2}}',
    "a failure": '{"name": "fail", "arguments": {"why": "bad"}}',
    "a failure without words": '{"name": "fail", "arguments": {"why": ""}}',
    "an unknown tool": '{"name": "other", "arguments": {}}',
    "no JSON": '{"name": "add", ',
    "no tools": None,
}


@pytest.mark.parametrize("written", CALLS.values(), ids=CALLS)
def test_reward_functions_get_reasoning_calls_and_their_results_as_under_trl(written):
    from trl.chat_template_utils import add_response_schema, qwen3_chat_template

    tokenizer = tiny.tokenizer(chat_template=qwen3_chat_template)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.eos_token = "<|im_end|>"
    call, tools = (f"<tool_call>\n{written}\n</tool_call>", [agents.add, fail]) if written else ("good", None)

    def generate(input_ids, **_):
        is_first = "tool_response" not in tokenizer.decode(input_ids[0])
        texts = [call if is_first and row % 2 else "<think>\ncat\n</think>\n\nbad" for row in range(len(input_ids))]
        return torch.cat(
            [input_ids, tiny.padded([tokenizer.encode(f"{each}<|im_end|>") for each in texts])["input_ids"]], 1
        )

    def noted(completions, **_):
        seen.append(completions)
        return [len(each) for each in completions]

    seen, extras = [], {"processing_class": add_response_schema(tokenizer), "tools": tools}
    for library in (trl, door):
        (model := tiny.language_model(vocab_size=512, max_position_embeddings=2048)).generate = generate
        options = {"rewards": noted, "max_completion_length": 256, "max_steps": 1}
        trainer(library, "GRPO", CHATS, model=lambda model=model: model, extras=extras.copy, **options).train()
    assert seen[1] == seen[0]
    assert seen[1][0] == [{"role": "assistant", "reasoning_content": "cat", "content": "bad"}]


def same_run_on_a_rank(_backend, method, **options):
    assert_same_run(method, PROMPTS, model=lambda: "base", per_device_train_batch_size=3, **options)


@pytest.mark.launch
@pytest.mark.exhaustive
def test_two_processes_sample_and_train_as_under_trl():
    policy()
    sizes = {"num_generations": 2, "per_device_eval_batch_size": 3, "gradient_accumulation_steps": 2}
    adaptive = {"use_adaptive_entropy": True, "entropy_target": 9.0, "top_entropy_quantile": 0.5}
    runs = [("GRPO", {"beta": 0.1, **REUSED}), ("GRPO", adaptive), ("GRPO", {"rewards": is_short}), ("RLOO", {})]
    backends.on_ranks("ddp", [partial(same_run_on_a_rank, method=name, **sizes, **each) for name, each in runs])


def logs_on_a_rank(backend):
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "eval_strategy": "steps"}
    args = backends.arguments(backend, trl.GRPOConfig, **parity.SETTINGS | SIZES | sizes, beta=0.1)
    rows = Dataset.from_list(PROMPTS)
    (ours := door.GRPOTrainer("base", letters, args, rows, rows.select(range(2)))).train()
    return [each for name in ("reward", "kl", "grad_norm", "eval_reward") for each in tiny.logged(ours, name)]


@pytest.mark.launch
@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["fsdp2", "zero3"])
def test_a_sharded_model_samples_and_trains_as_a_whole_one(backend):
    policy()
    ((expected, _),) = backends.on_ranks("ddp", [logs_on_a_rank])
    ((found, _),) = backends.on_ranks(backend, [logs_on_a_rank])
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("GRPO", {"loss_type": "vespo", "use_adaptive_entropy": True, "off_policy_mask_threshold": 0.1, **REUSED}),
        rarely("GRPO", {"rewards": is_short, "num_generations": 2, "loss_type": "bnpo", "top_entropy_quantile": 0.5}),
        rarely("RLOO", {"mask_truncated_completions": True}),
    ],
)
def test_the_losses_on_an_accelerator_are_those_on_the_cpu(method, options):
    def losses(use_cpu):
        (ours := trainer(door, method, use_cpu=use_cpu, **options)).train()
        assert (ours.model.device.type == "cpu") == use_cpu
        return [*tiny.logged(ours, "grad_norm"), ours.evaluate(Dataset.from_list(PROMPTS[:2]))["eval_loss"]]

    expected = losses(use_cpu=True)
    with simulated_device():
        assert losses(use_cpu=False) == pytest.approx(expected, rel=1e-4, abs=1e-5)
