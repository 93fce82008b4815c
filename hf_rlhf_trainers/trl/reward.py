"""TRL's `RewardTrainer`."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from peft import PeftConfig
from torch import Tensor
from torch.optim import Optimizer
from transformers import TrainerCallback, TrainingArguments
from transformers.data.data_collator import DataCollator
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..data.batches import PreferenceBatch
from ..data.errors import DataError
from ..data.fields import Row
from ..losses.terms import Loss
from ..trainers import reward
from ..trainers.components import data_kinds
from ..trainers.components.model_setup import ModelSource
from ..trainers.components.pipeline import Split
from .base import TrlTrainer
from .options import Options
from .rows import Dataset, as_lists, first_row, kept, mapped
from .tokenizing import RowTokenizer, TrlPipeline

_SIDES = ("chosen", "rejected")
_IDS = ("chosen_ids", "rejected_ids")


class RewardPipeline(TrlPipeline, data_kinds.RewardPipeline):
    """Gives rows `chosen_ids` and `rejected_ids`, and drops the pairs that are too long."""

    def prepare(self, dataset: Dataset, split: Split) -> Dataset:
        dataset, columns, limit = as_lists(dataset), first_row(dataset).keys(), self.args.max_length
        if not {*_IDS} <= columns:
            if {*(older := {f"{side}_input_ids": f"{side}_ids" for side in _SIDES})} <= columns:
                dataset = dataset.rename_columns(older)
            elif {*_SIDES} <= columns:
                dataset = mapped(dataset, partial(_tokenized, tokenizer=self.row_tokenizer), self.args)
            else:
                raise DataError(f"A row needs `chosen` and `rejected`, or their ids; it has {sorted(columns)}.")
        if limit is None or split == "test":
            return dataset
        return kept(
            dataset,
            partial(_fits, limit=limit),
            self.args,
            f"the chosen or the rejected text is longer than max_length={limit}",
        )

    def collated_columns(self) -> Mapping[str, str]:
        return {name: name for name in (*_IDS, "margin")}


class RewardTrainer(TrlTrainer, reward.RewardTrainer):
    """Reward modelling with the arguments, the data and the logs of TRL's `RewardTrainer`."""

    method, tag = "Reward", "reward-trainer"
    options = Options(honoured=("max_length", "center_rewards_coefficient"))
    averages_each_batch = True
    pipeline_class = RewardPipeline

    def __init__(
        self,
        model: ModelSource,
        args: TrainingArguments | None = None,
        data_collator: DataCollator | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: object = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, object] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[Optimizer], dict[str, object]] | None = None,
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        quantization_config: QuantizationConfigMixin | None = None,
        peft_config: PeftConfig | None = None,
    ) -> None:
        super().__init__(
            model,
            args,
            quantization_config,
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
            peft_config=peft_config,
        )

    def loss(self, batch: PreferenceBatch, outputs: SequenceClassifierOutput, /) -> Loss:
        own = outputs["logits"][:, 0].detach().float()
        (chosen, rejected), lowest, highest = batch.pair(own), own.min(), own.max()
        extremes = self.accelerator.gather(torch.stack([lowest, highest]))
        self.record({"min_reward": extremes.min(), "mean_reward": own.mean(), "max_reward": extremes.max()})
        self.record({"accuracy": (chosen > rejected).float().mean(), "margin": (chosen - rejected).mean()})
        return super().loss(batch, outputs)


def _tokenized(row: Row, tokenizer: RowTokenizer) -> Row:
    return {f"{side}_ids": tokenizer.whole(row, side)["input_ids"] for side in _SIDES}


def _fits(row: Row, limit: int) -> bool:
    return all(len(row[name]) <= limit for name in _IDS)
