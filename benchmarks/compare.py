"""Do the same work with this library and with its peers, and print a table of time, memory and agreement.

    python benchmarks/compare.py --work reward pairs.jsonl 32 8 --work sft tatsu-lab/alpaca:train 32 8

    reward   pairs, or `responses` with `scores`    against TRL
    sft      `prompt` + `completion`, or Alpaca     against the faster of Trainer and TRL
    equal    the same, made so that nothing can be saved; against Trainer
    dpo      pairs                                  against TRL
    kto      pairs, of which one side is taken      against TRL
    distill  `prompt`                               against TRL
    grpo     `prompt`                               against TRL
    agent    `prompt`, with agent.py's model        against TRL
    score    pairs                                  against a text-classification pipeline
    predict  as for sft                             against batched generate

Every run is a fresh process, in fp32. Ours and the peer's alternate. The peer's further settings run once each,
except that a sorted reward run alternates too. The exit status is 1 if the results of any row disagree.

    Over its defaults       TRL as it comes, with gradient checkpointing, but in fp32
    Over it sorted          the peer on rows sorted by length, and so in other batches
    Over it row by row      the peer accumulating each batch from single rows
    Share of product rate   FLOPs a second that the distinct tokens and labels need, over those of large products
"""

import argparse
import os
import statistics
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import datasets
import torch
from flops import needed_flops
from measuring import Run, device_name, largest_gap, measure, median_seconds, peak_gigabytes, timing
from sides import NEW_TOKENS, TASKS, Row, Side, Work, by_length, row_by_row

TOLERANCE = 0.01  # Relative. Rounding differences grow as the optimizer runs.
SAMPLED_TOLERANCE = 0.2  # Rounding may turn one draw, and so the rest of that completion.
IN_ORDER = ("score", "predict", "agent")  # The other tasks take a seeded sample of the rows.
FURTHER = ["defaults", "sorted", "row-by-row"]
COLUMNS = ["Work", "Rows, batch", "Ours", "Peer", "Speed-up", "Over its defaults", "Over it sorted"]
COLUMNS += ["Over it row by row", "Peak GB, ours and peer", "Share of product rate", "Agreement"]
IMPORTS = ["__main__", "transformers.pipelines", "deepspeed", "rouge_score.rouge_scorer", "sacrebleu"]
IMPORTS += ["trl.trainer.reward_trainer", "trl.trainer.sft_trainer", "hf_rlhf_trainers.metrics.text"]
IMPORTS += ["hf_rlhf_trainers.trainers.reward", "hf_rlhf_trainers.trainers.sft"]
IMPORTS += ["hf_rlhf_trainers.trl.kto", "hf_rlhf_trainers.trl.distillation"]


def sample(data: str, count: int, shuffled: bool) -> list[Row]:
    """`count` rows of a JSON or Parquet file, or of `hub_name:split`."""
    if Path(data).is_file():
        rows = datasets.load_dataset("parquet" if data.endswith(".parquet") else "json", data_files=data, split="train")
    else:
        name, _, split = data.partition(":")
        rows = datasets.load_dataset(name, split=split or "train")
    taken = [_plain(row) for row in (rows.shuffle(seed=0) if shuffled else rows).take(count)]
    if not taken[0] or any(not isinstance(taken[0].get(name, ""), str) for name in ("prompt", "completion", "chosen")):
        sys.exit(f"{data} has the columns {rows.column_names}. The benchmark takes plain text, not conversations.")
    return taken


def _plain(row: Row) -> Row:
    if "instruction" in row:
        prompt = "".join(f"{part}\n" for part in (row["instruction"], row.get("input")) if part)
        return {"prompt": prompt, "completion": row["output"]}
    return {
        name: row[name] for name in ("prompt", "completion", "chosen", "rejected", "responses", "scores") if name in row
    }


def agreement(task: str, ours: Run, peer: Run) -> tuple[bool, str]:
    """Whether two sides did the same work, and by what measure."""
    if task == "predict":
        same = sum(a == b for a, b in zip(ours.results, peer.results, strict=True))
        return same == len(peer.results), f"{same} of {len(peer.results)} texts"
    if task == "score":
        found, expected = torch.tensor(ours.results), torch.tensor(peer.results)
        gap = float((found - expected).abs().max() / expected.std())
        return gap <= TOLERANCE, f"scores {gap:.0e}"
    if task in ("grpo", "agent"):  # The sides draw other samples, so what can agree is the amount of work.
        lengths = [statistics.mean(ours.logged("completion_length"))]
        lengths += [statistics.mean(peer.logged("completions/mean_length"))]
        calls = [statistics.mean(each.logged("tools/call_frequency")) for each in (ours, peer) if task == "agent"]
        with_calls = ", with {:.2f} and {:.2f} calls".format(*calls) if calls else ""
        return max(lengths) <= 1.2 * min(lengths), "completions of {:.1f} and {:.1f} tokens".format(
            *lengths
        ) + with_calls
    tolerance = SAMPLED_TOLERANCE if task == "distill" else TOLERANCE
    return (gap := largest_gap(ours, peer)) <= tolerance, f"losses {gap:.0e}"


def product_share(task: str, work: Work, runs: list[Run]) -> str:
    """Our needed FLOPs a second, over the rate of plain matrix products in the same runs."""
    if task not in ("reward", "sft", "equal"):
        return ""
    with tempfile.TemporaryDirectory() as folder:
        trainer = TASKS[task].ours(work, folder)
        flops = needed_flops(trainer.model, trainer.get_train_dataloader())
    rate = statistics.median(run.product_rate for run in runs)
    return f"{flops / median_seconds(runs) / rate:.0%} of {rate / 1e9:.0f} GFLOPS"


@dataclass
class Comparison:
    """Our runs, those of the fastest peer and of its further settings, and whether they did the same work."""

    ours: list[Run]
    peer_name: str
    peer: list[Run]
    further: dict[str, list[Run]]
    agrees: bool
    agreement: str


def compare(task: str, work: Work, repeats: int, further: list[str], peers: list[str] | None) -> Comparison:
    """Run the sides in turn."""

    def run(name: str, side: Side) -> Run:
        result = measure(partial(side, work), IMPORTS)
        print(f"{task}, {name}: {result.seconds:.1f} s, {result.peak_gigabytes:.2f} GB", file=sys.stderr, flush=True)
        return result

    sides = TASKS[task]
    ours = [run("ours", sides.ours)]
    first_runs = {name: run(name, side) for name, side in sides.peers.items() if not peers or name in peers}
    fastest = min(first_runs, key=lambda name: first_runs[name].seconds)
    peer, peer_side = [first_runs[fastest]], sides.peers[fastest]
    settings = {"defaults": sides.defaults}
    if task != "equal":
        settings["row-by-row"] = partial(row_by_row, peer_side)
    # Sorting must be able to change a batch. TRL's KTO shuffles its rows.
    if task not in ("equal", "grpo", "agent", "kto") and len(sides.inputs(work)) > work.batch_size:
        settings["sorted"] = partial(by_length, peer_side, sides.inputs)
    others = {name: [run(name, side)] for name in further if (side := settings.get(name))}
    for _ in range(repeats - 1):
        ours.append(run("ours", sides.ours))
        peer.append(run(fastest, peer_side))
        if task == "reward" and "sorted" in others:
            others["sorted"].append(run("sorted", settings["sorted"]))

    checks = [agreement(task, ours[0], each) for each in (peer[0], *first_runs.values())]
    return Comparison(ours, fastest, peer, others, *next((check for check in checks if not check[0]), checks[0]))


def cells(task: str, work: Work, found: Comparison) -> list[str]:
    """A row of the table, from `Ours` on."""

    def speed_up(runs: list[Run]) -> str:
        return f"{median_seconds(runs) / median_seconds(found.ours):.2f}x"

    return [
        timing(found.ours),
        f"{found.peer_name} {timing(found.peer)}",
        speed_up(found.peer),
        *(speed_up(found.further[name]) if name in found.further else "" for name in FURTHER),
        f"{peak_gigabytes(found.ours):.2f}, {peak_gigabytes(found.peer):.2f}",
        product_share(task, work, found.ours),
        found.agreement if found.agrees else f"DISAGREE: {found.agreement}",
    ]


def main() -> int:
    """Print each row of the table as it is measured."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = ("TASK", "DATA", "ROWS", "BATCH")
    parser.add_argument("--work", nargs=4, metavar=parts, action="append", required=True, help="one row of the table")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--new_tokens", type=int, default=NEW_TOKENS, help="for distill, grpo and predict")
    parser.add_argument("--accumulate", action="store_true", help="both sides accumulate each batch from single rows")
    parser.add_argument("--further", nargs="*", choices=FURTHER, default=FURTHER, help="which further columns to fill")
    peers = sorted({name for task in TASKS.values() for name in task.peers})
    parser.add_argument("--peers", nargs="+", choices=peers, help="the peers to try; by default all")
    options = parser.parse_args()
    works = []
    for task, data, rows, batch in options.work:  # All of them first, so that a mistake costs no time.
        if task not in TASKS or not (rows + batch).isdecimal() or min(int(rows), int(batch), options.repeats) < 1:
            parser.error(f"TASK is one of {', '.join(TASKS)}, and ROWS, BATCH and --repeats are 1 or more.")
        if options.peers and TASKS[task].peers.keys().isdisjoint(options.peers):
            parser.error(f"--peers must name one of those for {task}: {', '.join(TASKS[task].peers)}.")
        taken = sample(data, int(rows), task not in IN_ORDER)
        works.append(Work(options.model, taken, int(batch), options.new_tokens, options.accumulate))

    table = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Libraries print too, in every process.

    def show(row: list[str]) -> None:
        print(f"| {' | '.join(row)} |", file=table, flush=True)

    print(f"{options.model}, {device_name()}\n", file=table)
    show(COLUMNS)
    show(["---"] * len(COLUMNS))
    agreed = []
    for (task, data, *_), work in zip(options.work, works, strict=True):
        found = compare(task, work, options.repeats, options.further, options.peers)
        name = "/".join(Path(data).parts[-2:]).partition(".")[0]
        show([f"{task}, {name}", f"{len(work.rows)}, {work.batch_size}", *cells(task, work, found)])
        agreed.append(found.agrees)
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
