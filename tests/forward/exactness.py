"""A batch through a trainer, beside the same rows one at a time through the model itself."""

import torch

from hf_rlhf_trainers import RewardArguments, RewardTrainer, SFTArguments, SFTTrainer

from .. import tiny

ROWS = tiny.branching_rows()
ROW_WEIGHTS = torch.linspace(-1, 2, len(ROWS))


def labels_of(rows):
    return [[-100] * 4 + row[4:] for row in rows]


LABELS = labels_of(ROWS)


def build(task, model, **options):
    trainer_class, arguments_class = (SFTTrainer, SFTArguments) if task == "sft" else (RewardTrainer, RewardArguments)
    peft_config = options.pop("peft_config", None)
    return trainer_class(model, tiny.arguments(arguments_class, **options), peft_config=peft_config)


def make(task, kind, **overrides):
    return (tiny.language_model if task == "sft" else tiny.reward_model)(kind, **overrides)


def batched(trainer, side="right", rows=ROWS):
    """The SFT loss, or each row's score."""
    batch = tiny.padded(rows, side)
    if isinstance(trainer, SFTTrainer):
        return trainer.compute_loss(
            trainer.model, {**batch, "labels": tiny.padded(labels_of(rows), side, -100)["input_ids"]}
        )
    batch["ranks"] = torch.zeros(len(rows), 1, dtype=torch.long)
    return trainer.compute_loss(trainer.model, batch, return_outputs=True)[1].logits[:, 0]


def alone(trainer, rows):
    if isinstance(trainer, SFTTrainer):
        total = sum(tiny.nll_alone(trainer.model, *row) for row in zip(rows, labels_of(rows), strict=True))
        return total / sum(len(row) - 4 for row in rows)
    return tiny.scores_alone(trainer.model, rows)


def errors(trainer, side="right", autocast=False, rows=ROWS):
    """The relative errors of the values and of the gradients."""
    results = []
    for compute in (lambda: batched(trainer, side, rows), lambda: alone(trainer, rows)):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            values = compute()
        results.append(({"values": values.detach()}, tiny.gradients(trainer.model, (values * ROW_WEIGHTS).sum())))
    return [tiny.relative_error(found, expected) for found, expected in zip(*results, strict=True)]
