"""TRL's `DistillationTrainer`."""

import inspect
import math
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, cast

import torch
from peft import PeftConfig
from torch import Tensor
from torch.optim import Optimizer
from transformers import ProcessorMixin, TrainerCallback, TrainingArguments
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..forward.readouts.divergence import StudentOutputs
from ..forward.readouts.language import TokenOutputs
from ..introspection import Model, virtual_tokens
from ..losses.terms import Loss
from ..rollouts.background import Caller
from ..rollouts.tools import EnvironmentFactory, Tool
from ..rollouts.types import RolloutBatch
from ..trainers import distillation
from ..trainers.components.critic import GivenModel
from ..trainers.components.model_setup import ModelSource, Policy
from ..trainers.components.teacher import TEACHER_COLUMN, Teachers
from .loading import as_trl_loads
from .online import SAMPLING_OPTIONS, TrlOnlineTrainer, extended
from .options import Setting
from .prompts import TrlPromptPipeline
from .reward_funcs import TrlRewards

_ONLY_AT_THE_TOP = "by TRL's DistillationTrainer. Use hf_rlhf_trainers.DistillationTrainer."


class _TrlTeachers(Teachers):
    args: Any

    def loading_options(self, name: str | PathLike[str], given: dict[str, Any], student: Policy) -> dict[str, Any]:
        """A teacher has the dtype that it was saved in, unless it is given another."""
        shared = {"dtype": "auto", "trust_remote_code": self.args.trust_remote_code}
        shared |= {"revision": self.args.teacher_model_revision} if self.args.teacher_model_revision else {}
        return as_trl_loads(name, shared | given, None)


class DistillationTrainer(TrlOnlineTrainer, distillation.DistillationTrainer):
    """On-policy distillation (Agarwal et al. 2024, arXiv 2306.13649), as in TRL's `DistillationTrainer`.

    The student always samples. If you pass no `teacher_model`, the config's `teacher_model_name_or_path` is loaded.
    """

    method, tag = "Distillation", "distillation"
    options = extended(
        SAMPLING_OPTIONS,
        honoured=("beta", "teacher_model_name_or_path", "teacher_model_revision", "teacher_model_init_kwargs"),
    )
    pipeline_class, teachers_class = TrlPromptPipeline, _TrlTeachers
    beta, temperature = Setting(), Setting()
    loss_is_scaled_for_ga = True

    def __init__(
        self,
        model: ModelSource,
        teacher_model: GivenModel | Mapping[str, GivenModel] | None = None,
        args: TrainingArguments | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: object = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, object] = (None, None),
        quantization_config: QuantizationConfigMixin | None = None,
        peft_config: PeftConfig | None = None,
        tools: Sequence[Tool] | None = None,
        environment_factory: EnvironmentFactory | Mapping[str, EnvironmentFactory] | None = None,
    ) -> None:
        if any(map(inspect.iscoroutinefunction, tools or ())):
            raise ValueError(f"Async tools are not yet supported {_ONLY_AT_THE_TOP}")
        super().__init__(
            model,
            args,
            quantization_config,
            teacher_model=teacher_model,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
            peft_config=peft_config,
            tools=tools,
            environment_factory=environment_factory,
        )

    @property
    def teacher_models(self) -> dict[str | None, Model]:
        """The teachers by their ids. One that was given alone has the id None."""
        ids: Sequence[str | None] = self.teachers.ids
        return dict(zip(ids or [None], self.teachers.models, strict=True))

    def loss(self, batch: RolloutBatch, policy: TokenOutputs, /) -> Loss:
        self.record({"entropy": self.batch_mean(policy.entropy, policy.loss_mask)})
        if self.teachers.ids:
            self._record_teachers(batch, cast(StudentOutputs, policy).divergence.detach())
        return super().loss(batch, policy)

    def known(self, metrics: Mapping[str, float]) -> dict[str, Tensor]:
        """An environment's reward is logged under its own name alone."""
        return super().known({name: each for name, each in metrics.items() if name not in ("reward", "reward_std")})

    def create_rewards(
        self, reward_funcs: object, tokenizers: object, environment_classes: Sequence[type[Any]], caller: Caller
    ) -> TrlRewards:
        if any(inspect.iscoroutinefunction(each.get_reward) for each in environment_classes):
            raise ValueError(f"Async `get_reward` is not yet supported {_ONLY_AT_THE_TOP}")
        return super().create_rewards(reward_funcs, tokenizers, environment_classes, caller)

    def configure_method(self) -> None:
        self.args.average_tokens_across_devices = True  # TRL always divides by the tokens of all processes.
        super().configure_method()

    def finish_setup(self) -> None:
        if virtual_tokens(self.model):
            raise ValueError(f"Prompt-learning PEFT methods are not supported {_ONLY_AT_THE_TOP}")
        if self.teachers.ids and (self.is_fsdp_enabled or isinstance(self.processing_class, ProcessorMixin)):
            setting = "FSDP" if self.is_fsdp_enabled else "vision-language models"
            raise ValueError(f"Multiple teachers are not supported with {setting} {_ONLY_AT_THE_TOP}")
        super().finish_setup()

    def _record_teachers(self, batch: RolloutBatch, divergence: Tensor) -> None:
        numbers = torch.arange(len(self.teachers.ids), device=divergence.device)
        is_own = (batch.columns[TEACHER_COLUMN] == numbers[:, None]).float()
        by_row = torch.stack([divergence.sum(1), batch.target_counts.float()])
        totals, counts = self.accelerator.reduce((by_row[:, None] * is_own).sum(-1), "sum").tolist()
        for name, total, count in zip(self.teachers.ids, totals, counts, strict=True):
            metrics = {"jsd": total / count if count else math.nan, "token_frac": count / sum(counts)}
            self.record(self.known({f"teacher/{name}/{kind}": value for kind, value in metrics.items()}))
