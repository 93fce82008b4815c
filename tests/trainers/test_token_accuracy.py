"""`mean_token_accuracy`, against the argmax of each row's own logits."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from hf_rlhf_trainers import SFTArguments, SFTTrainer

from .. import tiny


class OwnLoss(SFTTrainer):
    def loss(self, batch, policy):
        return super().loss(batch, policy)


def from_logits(outputs, labels, num_items_in_batch=None):
    return cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:])


def partly_greedy_rows(model):
    """Rows of different lengths, in which only the labels that are not the first of their three are the likeliest."""
    rows = []
    for length in (1, 2, 3, 5, 8, 9):
        ids = [10 + length, 20]
        for place in range(length):
            logits = model.eval()(torch.tensor([ids])).logits[0, -1]
            ids.append(int(logits.argmax() if place % 3 else logits.argmin()))
        rows.append({"input_ids": ids, "labels": [-100, -100, *ids[2:]]})
    return rows


@pytest.mark.parametrize(
    ("trainer_class", "kind", "settings", "options"),
    [
        (SFTTrainer, "llama", {}, {}),
        (SFTTrainer, "llama", {"fast_path": False, "label_smoothing_factor": 0.1}, {}),
        (SFTTrainer, "llama", {"max_tokens_per_forward": 12}, {}),
        (SFTTrainer, "bloom", {}, {"compute_metrics": lambda _: {}}),
        (SFTTrainer, "llama", {}, {"compute_loss_func": from_logits}),
        (OwnLoss, "llama", {}, {}),
    ],
)
def test_it_is_the_share_of_all_labels_since_the_last_log(trainer_class, kind, settings, options):
    rows = partly_greedy_rows(model := tiny.language_model(kind))
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 4, "train_sampling_strategy": "sequential"}
    steps = {"max_steps": 3, "logging_steps": 2, "learning_rate": 0, "lr_scheduler_type": "constant"}
    args = tiny.arguments(SFTArguments, **sizes, **steps, **settings)
    trainer = trainer_class(model, args, train_dataset=rows, **options)
    trainer.train()
    assert tiny.logged(trainer, "mean_token_accuracy") == pytest.approx([(0 + 1 + 2 + 3) / (1 + 2 + 3 + 5)])
    assert trainer.evaluate(rows)["eval_mean_token_accuracy"] == pytest.approx((6 + 5 + 6) / (11 + 8 + 9))
