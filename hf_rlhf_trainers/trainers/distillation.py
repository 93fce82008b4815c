"""Distillation: a student learns a teacher's distribution over the next token."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import TrainerCallback, TrainingArguments

from ..data.batches import TokenBatch
from ..data.processors.prompt import Prompt
from ..forward.readouts.divergence import Divergence, StudentOutputs
from ..forward.readouts.language import TokenOutputs
from ..introspection import Model
from ..losses.terms import Loss
from ..metrics.records import EvalRecord, mean_loss
from ..models.options import AdapterConfig
from ..rollouts.actor import Actor, Seeds
from ..rollouts.engines.base import RolloutEngine
from ..rollouts.tools import EnvironmentFactory, Tool
from ..rollouts.types import Episode, RolloutBatch
from ..trl.configs import named_teacher
from .arguments import DistillationArguments
from .components.checkpointer import CheckpointPart
from .components.critic import GivenModel
from .components.data_kinds import PromptPipeline
from .components.distillation_data import DistillationPipeline, sample_or_replay
from .components.model_setup import ModelSource, Policy
from .components.teacher import TEACHER_COLUMN, Teachers
from .online import OnlineTrainer
from .validation import check_ranges


class DistillationTrainer(OnlineTrainer):
    """Trains a student to match a teacher's next-token distribution, on the student's own samples or on given text.

    It takes the arguments of `Trainer` in the same order. `tools` and its other keyword arguments are described under
    `OnlineTrainer`. In a subclass, `loss(batch, policy)` can read `policy.divergence` [episodes, tokens], which is each
    token's divergence from the teacher.

    Args:
        model: The student: a causal or encoder-decoder language model, with or without an adapter, or its name or
            config.
        args: `TrainingArguments` or `DistillationArguments`.
        train_dataset: Prompts for the student to complete, or rows with text to learn from, in the formats of
            `SFTTrainer`. The option `lmbda` chooses between sampling and given text.
        teacher_model: A model or its name. It may have any architecture, but needs the student's vocabulary. It is not
            saved. With a dict of teachers, each row's column `teacher_id` names the one to use.
    """

    arguments_class = DistillationArguments
    pipeline_class: type[PromptPipeline] = DistillationPipeline
    teachers_class = Teachers
    needs_rewards, strict_arguments = False, True
    args: DistillationArguments

    def __init__(
        self,
        model: ModelSource | None = None,
        args: TrainingArguments | None = None,
        data_collator: None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: object = None,
        model_init: Callable[..., nn.Module] | None = None,
        compute_loss_func: None = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, object] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[Optimizer], dict[str, object]] | None = None,
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        teacher_model: GivenModel | Mapping[str, GivenModel] | None = None,
        peft_config: AdapterConfig | None = None,
        rollout_engine: RolloutEngine | None = None,
        tools: Sequence[Tool] | None = None,
        environment_factory: EnvironmentFactory | Mapping[str, EnvironmentFactory] | None = None,
    ) -> None:
        teacher_model = named_teacher(args) if teacher_model is None else teacher_model
        if teacher_model in (None, "", {}):
            raise ValueError("Pass teacher_model: a language model with the student's vocabulary, or its name.")
        self._teacher_model, self._has_tools = teacher_model, bool(tools or environment_factory)
        super().__init__(
            *(model, args, data_collator, train_dataset, eval_dataset, processing_class),
            *(model_init, compute_loss_func, compute_metrics, callbacks),
            *(optimizers, optimizer_cls_and_kwargs, preprocess_logits_for_metrics),
            peft_config=peft_config,
            rollout_engine=rollout_engine,
            tools=tools,
            environment_factory=environment_factory,
        )

    def loss(self, batch: RolloutBatch, policy: TokenOutputs, /) -> Loss:
        return Loss(batch.corrected(cast(StudentOutputs, policy).divergence))

    def token_outputs(self, batch: TokenBatch) -> StudentOutputs:
        # The teacher goes first, so that its activations are gone when the student's are made.
        teacher, sized_for = self.teachers.logits(self.runner, batch), self.teachers.sized_for(batch)
        readout = Divergence(teacher, self.args.beta, self.args.temperature, self.has_custom_loss, sized_for)
        return self.runner.forward(batch, readout)

    def play(self, actor: Actor, prompts: Sequence[Prompt], seeds: Seeds) -> list[Episode]:
        return self.teachers.numbering(lambda each: sample_or_replay(actor, each, seeds, self.args.lmbda or 0), prompts)

    def configure_method(self) -> None:
        args = self.args
        check_ranges(args, shares=("lmbda", "beta"))
        if args.lmbda not in (None, 1) and self._has_tools:
            raise ValueError(
                "Tools and environments need lmbda=1, since they are used only in episodes that the student samples."
            )
        if (args.lmbda == 1 or self._has_tools) and args.train_on != "answers":
            raise ValueError(
                "train_on has no effect with lmbda=1 or with tools, since the student then samples all the text. "
                "Leave it out."
            )
        if args.lmbda == 0 and (args.use_vllm or self.rollout_engine is not None):
            raise ValueError("With lmbda=0 nothing is sampled, so leave out use_vllm and rollout_engine.")
        self.teachers = self.teachers_class(self._teacher_model, args)
        super().configure_method()

    def create_parts(self) -> list[CheckpointPart]:
        cast(DistillationPipeline, self.data_pipeline).always_samples = self._has_tools
        return super().create_parts()

    def prepare_model(self, source: ModelSource) -> Model:
        student = super().prepare_model(source)
        self.teachers.attach(cast(Policy, student), self.data_pipeline.tokenizer_for(student))
        return student

    def finish_setup(self) -> None:
        super().finish_setup()
        if self.teachers.ids:  # Only now, because the rows hold ids there, and it is `play` that numbers them.
            self.loss_columns = (*self.loss_columns, TEACHER_COLUMN)

    def prediction_row(self, record: EvalRecord) -> Mapping[str, object]:
        row = dict(super().prediction_row(record))
        if record["episode"].prompt.branches:  # A row of the trainer's own datasets, which kept its text.
            row["label"] = row.pop("predict")
        return row | {"loss": mean_loss([record])}
