"""Training, checkpoints and predictions on real ranks equal those of one process."""

import importlib.util
import itertools
from dataclasses import replace
from functools import partial

import pytest
import transformers

from hf_rlhf_trainers import SFTArguments, SFTTrainer

from .. import agents, launching, released_runs, tiny
from . import backends, fault_jobs, ring_jobs, rollout_jobs, sharding_jobs
from .runs import Run, check_runs

pytestmark = [
    pytest.mark.launch,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed"),
]

MODELS = [
    ("reward", "stock"),
    ("reward", "reward_model"),
    ("reward", "value_head"),
    ("sft", "stock"),
    ("sft", "value_head"),
]
GRID = [Run(task, model, adapter) for task, model in MODELS for adapter in (None, {})]
TIED, CHECKPOINTING, BF16 = {"tie_word_embeddings": True}, {"gradient_checkpointing": True}, {"bf16": True}


def pairwise(backend):
    """Three runs that give this backend each task, each kind of model, and both LoRA and none."""
    tasks = {"stock": ["reward", "sft"], "reward_model": ["reward", "reward"], "value_head": ["sft", "reward"]}
    number = backends.BACKENDS.index(backend)
    adapters = [[None, {}][(number // 2 + place) % 2] for place in range(3)]
    return [Run(tasks[model][number % 2], model, adapter) for model, adapter in zip(tasks, adapters, strict=True)]


HARD_FOR_SHARDS = [
    Run("sft", adapter={"target_modules": ["q_proj", "lm_head"]}),  # Each chunk of logits gathers weights.
    Run("sft", "hydra", config=TIED, settings={"weight_decay": 0.1}),
    Run("reward", kind="fnet", fast=False),  # One pass for each row.
]
MORE = [
    Run("reward", "hydra", settings={"save_only_trainable": True, "weight_decay": 0.1}),
    Run("reward", "reward_model", {}, kind="gpt_neox", settings=CHECKPOINTING),
    Run("sft", kind="gpt2", settings=CHECKPOINTING),
    Run("sft", kind="bloom"),
    Run("sft", kind="mixtral"),
    Run("sft", "value_head", {}, settings=BF16),
    Run("reward", "reward_model", settings=BF16),
    Run("reward", adapter={}, settings=BF16),
]
# accelerate's way of wrapping for FSDP2 puts these models' shared weights into two groups, which torch refuses.
NOT_FOR_FSDP = [
    Run("sft", "value_head", {"modules_to_save": ["lm_head"]}, config=TIED),
    Run("sft", "value_head", kind="t5", fast=False),
    Run("reward", "reward_model", kind="bert", fast=False),
]
BUDGETS = [Run("grpo", budget=30), Run("reward", budget=40), Run("sft", budget=40), Run("dpo", budget=40)]
OWN = {
    "ddp": [
        Run("reward", "value_head", settings={"ddp_find_unused_parameters": False}),
        HARD_FOR_SHARDS[-1],
        BUDGETS[0],
    ],
    "zero2": [BUDGETS[1]],
    "zero3": [
        *HARD_FOR_SHARDS,
        Run("reward", "reward_model", backend_options={"stage3_gather_16bit_weights_on_model_save": False}),
    ],
    "fsdp2": [
        *HARD_FOR_SHARDS,
        Run("reward", "reward_model", backend_options={"state_dict_type": "SHARDED_STATE_DICT"}),
        Run("sft", "value_head", {}, backend_options={"activation_checkpointing": True}),
    ],
}
JOBS = {
    "ddp": [sharding_jobs.only_one_rank_has_answers, sharding_jobs.streams_and_uneven_batches_give_every_row_once],
    "zero2": [released_runs.released_checkpoints_resume],
    "zero3": [
        sharding_jobs.models_load_sharded_outside_a_trainer,
        sharding_jobs.what_deepspeed_cannot_do_is_refused,
        *sharding_jobs.SHARDED,
    ],
    "fsdp2": [*sharding_jobs.SHARDED, released_runs.released_checkpoints_resume],
}
REINFORCEMENT = [
    Run("ppo", "value_head"),
    Run("ppo", "critic", {}),
    Run("ilql", "ilql_heads", {}),
]
MORE_REINFORCEMENT = [
    Run("ppo", "critic", config=TIED, settings={"num_mini_batches": 2, **CHECKPOINTING}),
    Run("ppo", "hydra"),
    Run("ppo", "value_head", {"target_modules": ["q_proj", "lm_head"]}),
    Run("ppo", "value_head", kind="bloom"),
    Run("ppo", "value_head", {}, settings=BF16),
    Run("ilql", "ilql_heads"),
    Run("ilql", "ilql_heads", settings=BF16),
]
WITHOUT_CRITIC = [Run("dpo"), Run("dpo", adapter={}), Run("grpo", adapter={})]
PRECOMPUTED = {"precompute_ref_log_probs": True}
MORE_WITHOUT_CRITIC = [
    Run("dpo", config=TIED, settings=PRECOMPUTED | CHECKPOINTING),
    Run("dpo", settings=PRECOMPUTED, gives_reference=True),
    Run("dpo", "hydra", settings=CHECKPOINTING),
    Run("dpo", adapter={"target_modules": ["q_proj", "lm_head"]}, settings=CHECKPOINTING),
    Run("dpo", settings={"loss_type": "orpo"}),
    Run("dpo", adapter={}, settings=BF16),
    Run("grpo", settings={"num_generations": 8, "loss_type": "grpo", "mask_truncated_completions": True}),
    Run("grpo", settings={"beta": 0.0, "num_iterations": 1}),
    Run("grpo", kind="bloom", gives_reference=True),
]
# ZeRO-3 gathers weights for each module and sampled token, which makes sampling with an adapter its slowest run.
EACH_METHOD = [Run("ppo", "value_head"), Run("ilql", "ilql_heads"), Run("dpo", adapter={}), Run("grpo")]
REMAINING_FORMS = [run for run in REINFORCEMENT + WITHOUT_CRITIC if run not in EACH_METHOD]
# Each rank's rows branch in their own way, so its recurrent layers are called more or less often than another's.
BEYOND_PACKING = [Run("dpo", kind="qwen3_5_text", settings=CHECKPOINTING), Run("reward", kind="bloom", budget=50)]
MORE_BEYOND_PACKING = [
    Run("reward", "reward_model", {}, kind="qwen3_5_text"),
    Run("grpo", kind="qwen3_5_text"),
    Run("ppo", "value_head", kind="lfm2"),
    Run("sft", kind="nemotron_h"),
    Run("reward", kind="jamba", settings=CHECKPOINTING),
    Run("reward", kind="gpt_oss"),
    Run("dpo", adapter={}, kind="bloom", settings=CHECKPOINTING),
]
RINGS = [
    Run("reward", "reward_model", ring=2),
    Run("sft", ring=2, settings={"label_smoothing_factor": 0.1, **CHECKPOINTING}),
]


def test_the_chosen_runs_cover_every_pair_of_choices():
    def pairs(cells):
        choices = ((backend, run.task, run.model, run.adapter is None) for backend, run in cells)
        return {pair for each in choices for pair in itertools.combinations(each, 2)}

    chosen = [(backend, run) for backend in backends.BACKENDS for run in pairwise(backend)]
    assert pairs(chosen) == pairs(itertools.product(backends.BACKENDS, GRID))


@pytest.mark.parametrize(
    "backend",
    [
        each if each in ("ddp", "zero2") else pytest.param(each, marks=pytest.mark.exhaustive)
        for each in backends.BACKENDS
    ],
)
def test_two_ranks_equal_one_process(backend):
    sharding_jobs.prepare()
    fault_jobs.prepare()
    released_runs.copy()
    check_runs(
        backend, [*pairwise(backend), *OWN.get(backend, [])], [*JOBS.get(backend, []), *fault_jobs.JOBS[backend]]
    )


@pytest.mark.parametrize(
    ("backend", "runs"),
    [
        pytest.param("ddp", REINFORCEMENT + WITHOUT_CRITIC, id="ddp", marks=pytest.mark.exhaustive),
        pytest.param("zero3", EACH_METHOD, id="zero3"),
        pytest.param("zero3", REMAINING_FORMS, id="zero3-remaining", marks=pytest.mark.exhaustive),
    ],
)
def test_the_other_methods_on_two_ranks_equal_one_process(backend, runs):
    check_runs(backend, runs)


@pytest.mark.parametrize(
    "backend", ["fsdp2", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("ddp", "zero3"))]
)
@pytest.mark.parametrize(
    "runs",
    [
        pytest.param(BEYOND_PACKING, id="some"),
        pytest.param(MORE_BEYOND_PACKING, id="more", marks=pytest.mark.exhaustive),
    ],
)
def test_the_strategies_beyond_packing_equal_one_process(backend, runs):
    check_runs(backend, runs)


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["ddp", "zero2", "zero3", "fsdp2"])
def test_dpo_and_grpo_in_every_form_equal_one_process(backend):
    seq2seq = [Run("dpo", kind="t5", fast=False), Run("grpo", kind="t5", fast=False)]
    runs = {"zero2": WITHOUT_CRITIC, "fsdp2": WITHOUT_CRITIC + MORE_WITHOUT_CRITIC}
    check_runs(backend, runs.get(backend, seq2seq + MORE_WITHOUT_CRITIC))


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["ddp", "zero3", "fsdp2"])
def test_ppo_and_ilql_in_every_form_equal_one_process(backend):
    seq2seq = [Run("ppo", "critic", kind="t5", fast=False), Run("ilql", "ilql_heads", kind="t5", fast=False)]
    runs = [*(REINFORCEMENT if backend == "fsdp2" else []), *(seq2seq if backend != "fsdp2" else [])]
    check_runs(backend, [*runs, *MORE_REINFORCEMENT])


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["ddp", "zero2", "zero3", "fsdp2"])
def test_a_token_budget_on_two_ranks_equals_whole_batches_in_one_process(backend):
    others = [Run("ppo", "critic", budget=30), Run("ilql", "ilql_heads", budget=40), Run("sft", ring=2, budget=40)]
    check_runs(backend, [*BUDGETS, *others, Run("dpo", settings=PRECOMPUTED, budget=40)])


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["ddp", "zero2", "zero3", "fsdp2"])
def test_towers_stay_frozen_in_every_method(backend):
    fault_jobs.prepare()
    assert backends.on_ranks(backend, [fault_jobs.so_they_do_in_every_method]) == [(None, None)]


@pytest.mark.parametrize("count", [2, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_rings_of_sharded_weights_equal_one_process(count):
    check_runs("zero3", RINGS, count=count)


@pytest.mark.exhaustive
@pytest.mark.parametrize("count", [2, 4])
def test_rings_of_two_and_of_all_ranks_equal_one_process(count):
    sharding_jobs.prepare()
    streams = partial(sharding_jobs.streams_and_uneven_batches_give_every_row_once, ring_attention_size=2)
    check_runs("ddp", RINGS, [*ring_jobs.JOBS, streams], count)


@pytest.mark.exhaustive
def test_ulysses_trains_as_one_process_does_or_is_refused():
    sharding_jobs.prepare()
    (((rows, losses, evaluated), _),) = backends.on_ranks(
        "zero2", [sharding_jobs.ulysses_trains_as_the_stock_class_or_is_refused]
    )
    settings = {"per_device_train_batch_size": 1, "max_steps": 3, "train_sampling_strategy": "sequential"}
    args = tiny.arguments(SFTArguments, learning_rate=1e-2, adam_epsilon=1e-3, **settings)
    (one := SFTTrainer("base", args, transformers.default_data_collator, rows)).train()
    assert [*losses, evaluated] == pytest.approx([*tiny.logged(one), one.evaluate(rows)["eval_loss"]], rel=1e-4)
    assert tiny.relative_error(tiny.weights(SFTTrainer("ulysses").model), tiny.weights(one.model)) < 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("backend", "name"), [("ddp", "multi_gpu"), ("zero2", "zero2"), ("zero3", "zero3"), ("fsdp2", "fsdp2")]
)
def test_the_example_configs_set_their_engines_up(backend, name):
    runs = [Run("reward"), Run("reward", "reward_model", {}), Run("sft", "hydra", config=TIED), Run("sft", adapter={})]
    sharding_jobs.prepare()
    jobs = [
        sharding_jobs.a_saved_adapter_goes_on_training_with_its_reference,
        sharding_jobs.trainable_parameters_go_on_training,
    ]
    check_runs(backend, runs, jobs, config=launching.ROOT / f"examples/accelerate/{name}.yaml")


@pytest.mark.exhaustive
@pytest.mark.parametrize("runs", [GRID, MORE], ids=["grid", "more"])
@pytest.mark.parametrize("backend", backends.BACKENDS)
def test_every_combination_equals_one_process(backend, runs):
    check_runs(backend, [*runs, *(NOT_FOR_FSDP if runs is MORE and backend != "fsdp2" else [])])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("backend", "count"), [*((backend, 2) for backend in backends.BACKENDS), ("ddp", 4), ("fsdp2", 4)]
)
def test_every_backend_takes_rings(backend, count):
    experts = {"kind": "mixtral", "config": {"output_router_logits": True, "router_aux_loss_coef": 0.1}}
    runs = [Run("reward", adapter={}), Run("reward", "value_head", kind="mistral"), Run("sft", "value_head", {})]
    # The balancing loss is measured within each batch, so one process has to take the ring's batches.
    runs += [Run(task, **experts, whole_batches=True) for task in ("reward", "sft") if count == 2]
    check_runs(backend, [*RINGS, *(replace(run, ring=2) for run in runs)], count=count)


@pytest.mark.parametrize(
    "backend", ["fsdp2", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("ddp", "zero3"))]
)
def test_tools_a_synced_reference_and_a_server_on_two_ranks(backend):
    agents.babbler(folder="babbler")
    compared = [rollout_jobs.logs_with_tools, rollout_jobs.logs_with_a_synced_reference]
    results = backends.on_ranks(backend, [*compared, rollout_jobs.the_server_gets_the_gathered_weights])
    for job, ranks in zip(compared, results, strict=False):
        assert list(ranks) == [pytest.approx(job(None, 1), rel=1e-3, abs=1e-4)] * 2
