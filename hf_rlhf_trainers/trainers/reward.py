"""Reward modelling from preferences and ratings."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.trainer_utils import TrainOutput

from ..checkpoints.folder import is_name
from ..data.batches import PreferenceBatch, TokenBatch
from ..forward.readouts.base import Readout
from ..forward.readouts.scalar import row_scores, score_readout
from ..forward.router_loss import router_loss_coefficient, router_losses, trained_router_loss
from ..introspection import Model, forward_parameters
from ..losses.preference import ABSENT, bradley_terry_loss
from ..losses.terms import Loss
from ..metrics.records import EvalRecord
from ..models.attributes import Attributes
from ..models.normalization import Normalization
from ..models.options import Loading
from .arguments import RewardArguments, loading_options, own_value
from .components.data_kinds import RatingsPipeline, RewardPipeline
from .components.model_setup import ModelSource, RewardKind, attributes_of
from .components.ratings import denominators, predicted_attributes, rating_records, summarize_ratings, with_ratings
from .preference import PreferenceTrainer, recorded
from .validation import check_ranges


@dataclass
class RewardOutputs(SequenceClassifierOutput):
    """The rewards as `logits` [rows, 1], and from a head that predicts ratings its `attributes` [rows, attributes]."""

    attributes: Tensor | None = None


class RewardTrainer(PreferenceTrainer[SequenceClassifierOutput]):
    """Trains a reward model to score better responses higher, to predict their ratings, or both.

    It takes the arguments of `Trainer` in the same order, and only those that differ are listed here.

    Args:
        model: A Hub name, a folder, a config, an `AutoModelForSequenceClassification` with `num_labels=1`, a
            `PeftModel` of one, a `RewardModel`, or a model with a value head. A loaded language model is accepted if it
            is multimodal or transformers has no classifier for it. To learn ratings, pass a name, a config, or a
            classifier with one output for each attribute.
        args: `TrainingArguments` or `RewardArguments`.
        data_collator: By default a `PairwiseDataCollator`. Your own must return the same keys and shapes.
        train_dataset: Rows with `chosen` + `rejected`, with ranked or rated `responses`, or with one rated response.
            They may hold text, messages or token ids. A dataset may also be a file's path or `hub_name:split`.
        compute_loss_func: `f(outputs, labels, num_items_in_batch)`, which replaces the Bradley-Terry loss.
            `outputs.logits` [rows, 1] has each response's score, `labels` [examples, K] has their ranks, and
            `num_items_in_batch` is the number of comparisons in the whole optimizer step.
        compute_metrics: Gets the scores as `predictions` and the ranks as `label_ids`, both [examples, K].
        peft_config: A `PeftConfig`, or its fields as a dict, to train an adapter and the head instead of the whole
            model.
    """

    arguments_class = RewardArguments
    supported_options = ("compute_loss_func", "label smoothing", "ring attention", "parallelism_config")
    pipeline_class: type[RewardPipeline] = RatingsPipeline
    model_kind = RewardKind()
    needs_reference = False
    args: RewardArguments
    data_pipeline: RewardPipeline

    def loss(self, batch: PreferenceBatch, outputs: SequenceClassifierOutput, /) -> Loss:
        args, scores = self.args, batch.pair(outputs["logits"][:, 0])
        centering = args.center_rewards_coefficient or 0.0
        return Loss(bradley_terry_loss(*scores, args.margin + batch.margin, args.label_smoothing_factor, centering))

    def denominators(self, batch: PreferenceBatch, /) -> dict[str, Tensor]:
        return denominators(batch)

    def readout(self) -> Readout[Tensor]:
        return score_readout(self.model, self.data_pipeline.tokenizer)

    def score(self, batch: PreferenceBatch) -> SequenceClassifierOutput:
        """The raw scores as `logits` [rows, 1], and any `attributes`, from one forward pass."""
        accepted = {"input_ids", "attention_mask", *forward_parameters(self.model)}
        tokens = TokenBatch(
            {name: value for name, value in batch.inputs.items() if name in accepted}, groups=batch.owners
        )
        scores = row_scores(self.runner, tokens).view(len(tokens.input_ids), -1)
        if (attributes := Attributes.of(self.model.config)) is None:
            return RewardOutputs(logits=scores)
        return RewardOutputs(logits=attributes.reward(scores)[:, None], attributes=scores)

    def forward_batch(self, batch: PreferenceBatch) -> tuple[Loss, SequenceClassifierOutput]:
        """Also applies the rows' weights, and adds the ratings' loss and, in training, any router's."""
        coefficient = self._router_coefficient(self.model) if self.model.training else 0.0
        with router_losses(self.model, wanted=coefficient > 0) as passes:
            loss, outputs = super().forward_batch(batch)
        loss = with_ratings(batch, loss, outputs.get("attributes"), own_value(self.args, "pairwise_loss_weight"))
        if not passes:
            return loss, outputs
        mean = trained_router_loss(passes).to(loss.values.device)
        count = next(iter(self.denominators(batch).values()))
        return replace(loss, values=loss.values + coefficient * count * mean), outputs

    def response_lengths(self, batch: PreferenceBatch) -> Tensor:
        return (batch.inputs["attention_mask"] != 0).sum(1)

    def response_records(self, batch: PreferenceBatch, outputs: SequenceClassifierOutput) -> dict[str, Tensor]:
        fields = super().response_records(batch, outputs)
        if (attributes := Attributes.of(self.model.config)) is not None:
            fields |= rating_records(attributes, batch, outputs["attributes"])
        return fields | {"raw": fields["scores"], "scores": Normalization.of(self.model.config)(fields["scores"])}

    def summarize(self, records: list[EvalRecord]) -> dict[str, float | None]:
        metrics, attributes = super().summarize(records), Attributes.of(self.model.config)
        return metrics if attributes is None else {**metrics, **summarize_ratings(attributes, records)}

    def prediction_row(self, record: EvalRecord) -> Mapping[str, object]:
        row, attributes = super().prediction_row(record), Attributes.of(self.model.config)
        return row if attributes is None else {**row, "attributes": predicted_attributes(attributes, record)}

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train as the stock class does. With `normalize_reward`, then `measure_rewards`."""
        if measures := own_value(self.args, "normalize_reward"):
            self._measured_dataset()  # If there is none, say so before the work.
            Normalization().store(self.model.config)
        elif Normalization.of(self.model.config).normalize_reward:
            self.warning_once(
                "The mean and standard deviation that normalise this model's rewards date from before this training. "
                "To update them, set normalize_reward=True or call measure_rewards."
            )
        output = super().train(*args, **kwargs)
        if measures:
            self.measure_rewards()
        return output

    def measure_rewards(self, dataset: object = None, normalize_reward: bool = True) -> tuple[float, float]:
        """Measure the mean and standard deviation of the model's raw scores, save them in its config, and return them.

        Args:
            dataset: The rows to measure on. Each response counts once. By default the evaluation set, or the training
                set if there is none.
            normalize_reward: Whether `RewardScorer`, and a critic that starts from this model, should normalise their
                outputs with these numbers.
        """
        records = self.collect_records(self._measured_dataset() if dataset is None else dataset, "Measuring rewards")
        if not records:
            raise ValueError("The dataset has no rows, so rewards cannot be measured on it.")
        scores = recorded(records, "raw")[recorded(records, "ranks") != ABSENT]
        std, mean = map(float, torch.std_mean(scores.double(), correction=0))
        Normalization(normalize_reward, mean, std).store(self.model.config)
        return mean, std

    def prepare_model(self, source: ModelSource) -> Model:
        if (attributes := self.data_pipeline.attributes(attributes_of(source, self.args))) is not None:
            self.model_kind = RewardKind(attributes=attributes)
            if self.compute_loss_func is not None:
                raise ValueError("compute_loss_func replaces the built-in loss, so it cannot be used with ratings.")
        self._router_coefficient(model := super().prepare_model(source))
        if is_name(source) and not self.data_pipeline.has_training_set:
            # It is only evaluated, and must score as `RewardScorer` does.
            saved = Loading.parse(loading_options(self.args)).folder(source)
            self.data_pipeline.default_max_length = saved.metadata.max_length
        return model

    def configure_method(self) -> None:
        super().configure_method()
        args = self.args
        if not 0 <= (smoothing := args.label_smoothing_factor) < 0.5:
            raise ValueError(f"label_smoothing_factor must be at least 0 and below 0.5; got {smoothing}.")
        check_ranges(args, not_negative=("center_rewards_coefficient", "router_aux_loss_coef", "pairwise_loss_weight"))
        if args.neftune_noise_alpha:
            raise ValueError(
                "RewardTrainer does not support neftune_noise_alpha, since the two responses of a pair would get "
                "different noise. Leave it out."
            )
        options = ("margin", "label_smoothing_factor", "center_rewards_coefficient")
        unused = ", ".join(name for name in options if getattr(args, name))
        if unused and own_value(args, "pairwise_loss_weight") == 0:
            raise ValueError(f"With pairwise_loss_weight=0, {unused} would have no effect.")
        unused = unused or ("weight_column" if own_value(args, "weight_column") else "")
        if unused and self.compute_loss_func is not None:
            raise ValueError(f"compute_loss_func replaces the built-in loss, so {unused} would have no effect.")

    def finish_setup(self) -> None:
        if self.parallel.splits_model_or_rows:
            raise ValueError(
                "RewardTrainer does not support tensor, context or sequence parallelism. For long sequences, use "
                "ring_attention_size."
            )
        super().finish_setup()

    def _measured_dataset(self) -> object:
        has_one = self.eval_dataset is not None and not isinstance(self.eval_dataset, dict)
        if not has_one and not isinstance(self.train_dataset, Sized):
            raise ValueError("Measuring rewards needs a single eval_dataset, or a train_dataset that is not a stream.")
        return self.eval_dataset if has_one else self.train_dataset

    def _router_coefficient(self, model: Model) -> float:
        return router_loss_coefficient(model, own_value(self.args, "router_aux_loss_coef"))


def scored_responses(trainer: RewardTrainer, size: int = 256) -> tuple[str, Tensor, Tensor, Tensor] | None:
    """What was scored, and its scores, ranks and lengths [examples, K]; or None if that has no row.

    It is the latest evaluation, or without an evaluation set up to `size` training rows.
    """
    title, rows = "evaluation rows", trainer.eval_records.records
    if trainer.eval_dataset is None:
        sample = trainer.data_pipeline.sample(trainer.train_dataset, size)
        title, rows = "training rows", trainer.collect_records(sample, "Scoring")
    return (title, recorded(rows, "scores"), recorded(rows, "ranks"), recorded(rows, "whole_lengths")) if rows else None
