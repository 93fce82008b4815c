"""The benchmarks' arithmetic and verdicts. Nothing here is timed."""

import importlib
import json
import math
import re
from pathlib import Path

import pytest
import transformers
from torch.utils.flop_counter import FlopCounterMode

from . import launching, tiny


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(launching.ROOT / "benchmarks")
    return importlib.import_module


def test_needed_flops_are_those_that_torch_counts_less_the_masked_half_of_attention(script):
    model, batch = tiny.language_model(attn_implementation="eager"), tiny.padded([list(range(5, 15))])
    with FlopCounterMode(display=False) as counter:
        model(**batch).logits[:, :-1].sum().backward()
    masked, last_logits = 6 * 45 * 2 * 2 * 32, 6 * 32 * tiny.VOCABULARY  # 45 pairs, 2 products, 2 layers, width 32.
    counted = sum(count for name, count in counter.get_flop_counts()["Global"].items())
    rotary = sum(sum(ops.values()) for name, ops in counter.get_flop_counts().items() if name.endswith("rotary_emb"))
    needed = script("flops").needed_flops(model, [{**batch, "labels": batch["input_ids"]}])
    last_token = 6 * (2 * 32 * 32 + 3 * 32 * 48 + 10 * 2 * 32)  # The last layer's query, output, MLP and attention.
    assert needed == counted - rotary - masked - last_logits - last_token


def test_a_shared_prefix_is_needed_once_in_a_batch(script):
    def flops(*batches):
        return script("flops").needed_flops(tiny.reward_model(), map(tiny.padded, batches))

    assert flops([[5, 6], [5, 6, 7], [5, 6, 8, 9]]) == flops([[5, 6], [5, 6, 7]], [[5, 6], [5, 6, 8, 9]]) - flops(
        [[5, 6]]
    )


@pytest.mark.parametrize(
    ("losses", "agree"), [([1, 2.01], True), ([1, 2.1], False), ([1, math.nan], False), ([1], False)]
)
def test_losses_must_agree_at_every_step(script, losses, agree):
    ours, peer = (script("measuring").Run(1, 1, 1, [{"loss": x} for x in each]) for each in (losses, [1, 2]))
    assert script("compare").agreement("sft", ours, peer)[0] == agree


@pytest.mark.parametrize("task", ["SFT", "Log-probabilities"])
@pytest.mark.parametrize("trains_head", [True, False])
def test_the_vocabulary_loss_is_estimated_near_its_products_in_a_quarter_of_the_memory(script, task, trains_head):
    cost = script("vocabulary_cost")
    case = cost.Case(task, trains_head)
    ours, stock = (cost.estimate(case, loss) for loss in (case.ours, case.stock))
    assert 1 < ours.seconds / case.product_seconds < 1.25
    assert trains_head * 2 * case.width * case.vocabulary < ours.peak_bytes < stock.peak_bytes / 4
    # The stock loss holds the log-probabilities, their gradient and that of the logits, all in fp32.
    assert stock.peak_bytes == pytest.approx(3 * 4 * case.tokens * case.vocabulary, rel=0.01)


SAMPLE = "qwen3_next qwen4_moe_text olmo_hybrid lfm3 granitemoehybrid falcon_h1 mamba2 gemma4_text deepseek_v4"


@pytest.mark.parametrize("architecture", SAMPLE.split())
def test_a_sample_of_the_sweep_is_exact_and_does_no_more_work_than_its_distinct_tokens_need(script, architecture):
    if architecture not in transformers.CONFIG_MAPPING:
        pytest.skip(f"This transformers has no {architecture}.")
    outcome = script("architectures").try_architecture(architecture)
    assert (bool(outcome.strategy), outcome.is_wrong, outcome.work <= 1.1) == (True, False, True), outcome


@pytest.mark.launch
@pytest.mark.exhaustive
def test_the_comparison_prints_a_row_for_each_work():
    model = tiny.saved(tiny.language_model(), text_tokenizer=tiny.tokenizer())
    rankings = [
        {"prompt": row["prompt"], "responses": [row["chosen"], row["rejected"], " hill"], "scores": [2, 1, number % 2]}
        for number, row in enumerate(tiny.pairs(4))
    ]
    works = {"reward": rankings, "sft": tiny.completions(4), "score": tiny.pairs(4)}
    works |= {"kto": tiny.pairs(4), "distill": tiny.pairs(4)}
    flags = ["--model", model, "--repeats", 1, "--further", "sorted"]
    for task, rows in works.items():
        Path(f"{task}.json").write_text(json.dumps(rows))
        flags += ["--work", task, f"{task}.json", 4, 2]
    lines = launching.run(launching.ROOT / "benchmarks/compare.py", *flags).splitlines()
    assert [line.split(",")[0] for line in lines[4:]] == [f"| {task}" for task in works]


def test_the_manual_shows_the_measured_figures(script):
    publish = script("publish")
    _, results = publish.read_results()
    assert [each.name for each in results] == [case.name for case in script("suite").CASES]
    assert publish.table(results) in publish.PAGE.read_text(encoding="utf-8")
    measured = {f"{each.speed_up:.1f}x" for each in results if each.agrees}
    assert set(re.findall(r">([\d.]+x)<", publish.CHART.read_text(encoding="utf-8"))) == measured
    readme = (launching.ROOT / "README.md").read_text(encoding="utf-8")
    assert set() < set(re.findall(r"\b[\d.]+x\b", readme)) <= measured


def test_a_row_whose_sides_disagree_is_marked_and_left_out_of_the_chart(script):
    publish = script("publish")
    results = [publish.Result(name, "TRL", 1, 2, None, 1, 1, name == "Same", "losses") for name in ("Same", "Other")]
    assert ["differs" in row for row in publish.table(results).splitlines()[2:]] == [False, True]
    publish.draw_chart("a CPU", results, Path("chart.svg"))
    assert re.findall(r"(\w+) vs TRL", Path("chart.svg").read_text(encoding="utf-8")) == ["Same"]
