"""Try every causal architecture of the installed transformers, and write the table of supported models.

    python benchmarks/architectures.py --write docs/supported-models.md
    python benchmarks/architectures.py qwen3_5_text gpt_oss

A small model of each computes SFTTrainer's loss on rows that branch. Its value and gradients must be those of the
model's own loss, one row at a time. The exit status is 1 if any architecture's are not.
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from small_models import VOCABULARY, ProjectionCounter, small_model
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_rlhf_trainers import SFTDataCollator, SFTTrainer

TOLERANCE, MOST_WORK = 1e-3, 1.1
PROMPT = 4  # Enough for the last layer to skip some tokens, and too few to hide other work.
MARK = "<!-- benchmarks/architectures.py writes the rest. -->"


class Outcome(NamedTuple):
    """What became of an architecture.

    Attributes:
        strategy: Its `compute_path.strategy`, or nothing if it does not build small or run.
        work: Its projections, over those that its distinct tokens need.
        error: The larger relative error of the loss and of the gradients.
        reason: Why it has no better strategy, or why it does not run.
    """

    architecture: str
    strategy: str = ""
    work: float = 0.0
    error: float = 0.0
    reason: str = ""

    @property
    def is_wrong(self) -> bool:
        """Whether that is more than rounding."""
        return not self.error <= TOLERANCE


def branching_rows() -> list[list[int]]:
    """Nested prefixes, a duplicate, a row that starts another, and a stranger. Some are longer than a chunk of 64."""
    generator = random.Random(0)
    trunk, a, b, c, d = (generator.choices(range(5, VOCABULARY - 8), k=size) for size in (70, 29, 3, 40, 17))
    return [trunk + a, d, trunk + b, trunk[:2] + c, trunk + a[:20] + b, trunk + a, trunk[:33]]


def try_architecture(architecture: str) -> Outcome:
    """Compare the trainer's batch with one row at a time."""
    rows = branching_rows()
    features = [{"input_ids": row, "labels": [-100] * PROMPT + row[PROMPT:]} for row in rows]
    batch, labels = SFTDataCollator()(features), sum(len(row) - PROMPT for row in rows)

    def one_row_at_a_time() -> torch.Tensor:
        losses = (model(**SFTDataCollator()([each]), use_cache=False).loss for each in features)
        return sum(loss * (len(row) - PROMPT) for loss, row in zip(losses, rows, strict=True)) / labels

    try:
        model = small_model(architecture).train()
        expected, all_work = _measured(model, one_row_at_a_time)
        stock, _ = _measured(model, lambda: model(**batch, use_cache=False).loss)
    except Exception as error:
        return Outcome(architecture, reason=f"{error!r:.120}")
    with tempfile.TemporaryDirectory() as folder:
        trainer = SFTTrainer(model, transformers.TrainingArguments(folder, use_cpu=True, report_to="none"))
    _ = trainer.compute_path  # The model's test is not a part of the work.
    found, work = _measured(model, lambda: trainer.compute_loss(model, dict(batch)))
    distinct = len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
    path, needed = trainer.compute_path, all_work * distinct / sum(map(len, rows))
    # If padding changes a model's own results, its padded batch is all that can be asked for.
    error = _relative_error(found, expected if _relative_error(stock, expected) <= TOLERANCE else stock)
    return Outcome(architecture, str(path.strategy), work / needed, error, path.reason)


def _measured(model: Any, loss_of: Any) -> tuple[list[torch.Tensor], int]:
    """The loss and the gradients, and the multiplications in their projections."""
    model.zero_grad()
    with ProjectionCounter() as counter:
        loss = loss_of()
        loss.backward()
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters()]
    return [loss.detach(), torch.cat([each.flatten() for each in gradients])], counter.total


def _relative_error(found: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]).max().item()


def table(outcomes: list[Outcome]) -> str:
    """The architectures by strategy, in Markdown."""
    ran, groups = [each for each in outcomes if each.strategy], defaultdict(list)
    for each in ran:
        groups[each.strategy].append(f"`{each.architecture}`" + f" ({each.work:.1f}x)" * (each.work > MOST_WORK))
    lean, wrong = sum(each.work <= MOST_WORK for each in ran), sum(each.is_wrong for each in ran)
    lines = [
        f"With transformers {transformers.__version__}, {len(ran)} of {len(outcomes)} causal architectures could be "
        f"tried, and {wrong or 'none'} gave a wrong result.\nFor {lean} of them ({lean / len(ran):.0%}), the linear "
        f"layers do at most {MOST_WORK} times the work of computing each token once.\nFor the others, that ratio is in "
        "brackets.\n",
        "| Strategy | Count | Architectures |\n| --- | --- | --- |",
    ]
    for strategy, names in sorted(groups.items(), key=lambda group: -len(group[1])):
        lines.append(f"| `{strategy}` | {len(names)} | {', '.join(names)} |")
    untried = [f"`{each.architecture}`" for each in outcomes if not each.strategy]
    return "\n".join([*lines, f"| Not tried | {len(untried)} | {', '.join(untried)} |"] if untried else lines) + "\n"


def _quietly() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.get_logger("hf_rlhf_trainers").setLevel("ERROR")


def main() -> int:
    """Print a line for each architecture, and then the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("architectures", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--write", type=Path, help="a page whose table to replace")
    options, outcomes = parser.parse_args(), []
    with multiprocessing.Pool(2, _quietly) as pool:
        for each in pool.imap(try_architecture, options.architectures):
            figures = f"{each.strategy} {each.work:.2f}x, error {each.error:.0e}" if each.strategy else "not tried"
            print(f"{each.architecture}: {figures}{' WRONG' * each.is_wrong}. {each.reason}", flush=True)
            outcomes.append(each)
    print(f"\n{table(outcomes)}")
    if options.write:
        start = options.write.read_text(encoding="utf-8").partition(MARK)[0]
        options.write.write_text(f"{start}{MARK}\n\n{table(outcomes)}", encoding="utf-8")
    return int(any(each.is_wrong for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
