"""Training on what the model itself writes."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainingArguments

from ..forward.readouts.language import LogProbs, TokenOutputs
from ..introspection import is_encoder_decoder
from ..kernels.cross_entropy import IGNORE_INDEX
from ..metrics.records import EvalRecord
from ..models.loading import VALUE_HEAD_CLASSES
from ..models.options import AdapterConfig
from ..rollouts.buffer import read_episodes, select_episodes
from ..rollouts.engines.base import RolloutEngine
from ..rollouts.engines.local import LocalEngine
from ..rollouts.rewards import Rewards
from ..rollouts.schedule import BatchPlan, SizedSchedule
from ..rollouts.types import Advantages, Rollout, RolloutBatch, RolloutShape
from .arguments import OnlineArguments
from .base import BaseTrainer, Inputs, StepResult
from .components.checkpointer import CheckpointPart
from .components.critic import Critic, GivenModel
from .components.data_kinds import PromptPipeline
from .components.episodes import EpisodeSampler
from .components.model_setup import ModelKind, ModelSource, PolicyKind
from .components.rollout_manager import RolloutManager
from .components.token_budget import EXAMPLES, Carried
from .validation import check_ranges


class OnlineTrainer(BaseTrainer[RolloutBatch, TokenOutputs]):
    """A `BaseTrainer` that samples completions for prompts and has them rewarded, whenever its last ones are used up.

    A subclass writes `advantages(rollout)` and `loss(batch, policy)`, which gets a `RolloutBatch` and `TokenOutputs`.
    It takes no `data_collator` or `compute_loss_func`. Beyond the arguments of `BaseTrainer`:

    Args:
        train_dataset: Rows with a `prompt`, as text or messages. Their other columns reach the reward functions.
        compute_metrics: Gets the completions' tokens as `predictions`, filled with -100, and rewards as `label_ids`.
        reward_funcs: One or several of a function `f(prompts, completions, **columns)`, a `RewardScorer` or a reward
            model's path.
        value_model: If the trainer `needs_values`: a `CriticModel`, a reward model or a name, to give the values in
            place of the model's head.
        rollout_engine: What samples. By default the model itself.

    Attributes:
        needs_values: Whether the policy gets a value head, and rollouts get `values`.
        rollout_shape: By default a rollout has one completion for each prompt, holds one step, and is trained on once.
    """

    arguments_class = OnlineArguments
    supported_options = ()
    pipeline_class = PromptPipeline
    needs_values, rollout_shape = False, RolloutShape()

    args: OnlineArguments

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
        reward_funcs: object = None,
        ref_model: GivenModel | None = None,
        value_model: GivenModel | None = None,
        peft_config: AdapterConfig | None = None,
        rollout_engine: RolloutEngine | None = None,
    ) -> None:
        if data_collator is not None:
            raise ValueError(f"{type(self).__name__} makes its own batches from prompts, so it takes no data_collator.")
        if value_model is not None and not self.needs_values:
            raise ValueError(f"{type(self).__name__} uses no values, so leave out value_model.")
        if model_init is not None and isinstance(value_model, nn.Module):
            raise ValueError(
                "With model_init every run starts afresh, so pass the value_model's name and not a live one."
            )
        self._reward_funcs, self._value_model, self.rollout_engine = reward_funcs, value_model, rollout_engine
        data = (data_collator, train_dataset, eval_dataset, processing_class)
        hooks = (model_init, compute_loss_func, compute_metrics, callbacks)
        rest = (optimizers, optimizer_cls_and_kwargs, preprocess_logits_for_metrics)
        super().__init__(model, args, *data, *hooks, *rest, ref_model=ref_model, peft_config=peft_config)

    def advantages(self, rollout: Rollout) -> Tensor | Advantages:
        """How much better than expected each chosen token was, like `rollout.loss_mask`. It runs once a rollout."""
        raise NotImplementedError(f"{type(self).__name__} needs an advantages(rollout) that returns a tensor.")

    def values(self, batch: RolloutBatch, policy: TokenOutputs) -> Tensor:
        """Inside a `loss` that `needs_values`: the critic's values now, with a gradient, like `policy.logprobs`."""
        assert self.critic is not None, "Set needs_values = True."
        return self.critic.values(self.model, batch, policy)

    def method_state(self) -> dict[str, object]:
        """What a resumed run needs besides its pending rollout, as JSON."""
        return {}

    def load_method_state(self, state: Mapping[str, Any]) -> None:
        """Take back what `method_state` gave. An empty state starts afresh."""

    @property
    def model_kind(self) -> ModelKind:
        return PolicyKind(VALUE_HEAD_CLASSES if self.needs_values else None)

    def configure_method(self) -> None:
        args, shape = self.args, self.rollout_shape
        if args.max_completion_length is None:
            raise ValueError("max_completion_length must be a number, so that prompts can be cut to leave room.")
        check_ranges(args, positive=("per_device_rollout_batch_size", "max_completion_length", "temperature"))
        check_ranges(args, not_negative=("num_logged_completions",))
        if args.train_sampling_strategy not in ("random", "sequential"):
            raise ValueError(
                "A rollout sorts its own prompts, so train_sampling_strategy must be random or sequential."
            )
        if "inputs" in args.include_for_metrics:
            raise ValueError("include_for_metrics cannot hold 'inputs': a batch of prompts is no tensor.")
        if args.auto_find_batch_size and shape.group_size > 1:
            name = type(self).__name__
            raise ValueError(f"{name} takes no auto_find_batch_size, which would leave a rollout with parts of groups.")
        check_ranges(shape, positive=("group_size", "mini_batches", "epochs"))
        step_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
        if step_size * shape.mini_batches % shape.group_size:
            raise ValueError(
                f"A rollout has {step_size * shape.mini_batches} completions (batch size x accumulation x processes x "
                f"num_mini_batches), which must be a multiple of num_generations={shape.group_size}."
            )

    def create_parts(self) -> list[CheckpointPart]:
        rewards = Rewards(self._reward_funcs, self.args.reward_weights, self.args.device)
        self.rollout_manager = RolloutManager(self.args, rewards, self.method_state, self.load_method_state)
        self.load_method_state({})
        if self.needs_values:
            self.critic = Critic(self._value_model, self.args, self.parallel, self.warning_once)
        return [self.rollout_manager, *filter(None, [self.critic])]

    def finish_setup(self) -> None:
        super().finish_setup()
        if self.data_pipeline.tokenizer_for(self.model) is None:
            raise ValueError(
                "Rewards are given for text, so the trainer needs a tokenizer. Pass it as processing_class."
            )

    def readout(self) -> LogProbs:
        return LogProbs(self.args.temperature, entropy_gradient=self.has_custom_loss)

    def read_batch(self, inputs: Mapping[str, Any]) -> RolloutBatch:
        return read_episodes(inputs, is_encoder_decoder(self.model), self.loss_columns)

    def collate_examples(self, examples: list[int]) -> Inputs:
        return select_episodes(self.rollout_manager.tensors, examples, is_encoder_decoder(self.model))

    def get_train_dataloader(self) -> DataLoader:
        """A loader of plans, each of which `get_batch_samples` turns into a batch of episodes."""
        if self.train_dataset is None:
            raise ValueError("Trainer: training requires a train_dataset.")
        args, dataset = self.args, self.prepare_dataset(self.train_dataset, "train")
        step_size = self.get_total_train_batch_size(args)
        if self.is_deepspeed_enabled:  # accelerate reads an `auto` batch size from the loader, which has none.
            batch_size = step_size // (args.gradient_accumulation_steps * args.world_size)
            self.parallel.deepspeed_plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = batch_size
        return self.rollout_manager.loader(dataset, self.rollout_shape, step_size, lambda: int(self.state.epoch or 0))

    def num_examples(self, dataloader: DataLoader) -> int:
        """For training, how many episodes one pass trains on: each as often as it is used."""
        plans = dataloader.dataset
        return plans.number * plans.reuses if isinstance(plans, SizedSchedule) else super().num_examples(dataloader)

    def get_batch_samples(
        self, epoch_iterator: Iterator[BatchPlan], num_batches: int, device: torch.device
    ) -> tuple[list[Inputs], Tensor | int | None]:
        """The batches of one optimizer step, and their first denominator. The rollout is made first if it is due."""
        manager, encoder_decoder, batches = self.rollout_manager, is_encoder_decoder(self.model), []
        plans, group_size = list(islice(epoch_iterator, num_batches)), self.rollout_shape.group_size
        self.throughput.start()
        self.restore_random_state()  # Reward functions may draw from it.
        for plan in plans:
            if plan.starts_rollout:
                sampler = self._sampler(self.model_wrapped, self.critic)
                sampler.engine.sync_weights(self.model)
                with self.compute_loss_context_manager():
                    episodes = manager.sample(plan.prompts, group_size, self.state.global_step, sampler)
                manager.store(episodes, encoder_decoder, self.loss_columns, self.advantages)
            examples = {} if self.token_budget is None else {EXAMPLES: Carried(plan.episodes)}
            batches.append(manager.batch(plan, encoder_decoder) | examples)
        self.metric_tracker.add({name: torch.tensor(value) for name, value in manager.metrics.items()})
        return super().get_batch_samples(iter(batches), len(batches), device)

    def evaluate_batch(
        self, model: nn.Module, inputs: Inputs, loss_only: bool, ignore_keys: list[str] | None = None
    ) -> StepResult:
        """Return minus the batch's mean reward, its completions [rows, length] filled with -100, and their rewards."""
        prompts, sampler, done = inputs["prompts"], self._sampler(model, None), len(self.eval_records.records)
        if not done:
            sampler.engine.sync_weights(self.model)
        # The same random numbers in every evaluation, so that two of them differ by the policy alone.
        first = done + self.args.process_index * len(prompts)
        with self.compute_loss_context_manager():
            episodes = sampler(prompts, [[self.args.seed, 0, first + row, 1] for row in range(len(prompts))])
        self.eval_records.add(episode=self.rollout_manager.reward(episodes))
        rewards = torch.tensor([episode.reward for episode in episodes], device=self.args.device)
        ids = pad_sequence([torch.tensor(each.trajectory.token_ids) for each in episodes], True, IGNORE_INDEX)
        return (-rewards.mean(), None, None) if loss_only else (-rewards.mean(), ids.to(rewards.device), rewards)

    def summarize(self, records: list[EvalRecord]) -> dict[str, float | None]:
        metrics = self.rollout_manager.summarize([record["episode"] for record in records])
        return {"loss": -metrics["reward"], **metrics}

    def prediction_row(self, record: EvalRecord) -> Mapping[str, object]:
        return self.rollout_manager.describe(record["episode"])

    def _sampler(self, model: nn.Module, critic: Critic | None) -> EpisodeSampler:
        runner, tokenizer = self.runner_for(model), self.data_pipeline.tokenizer_for(self.model)
        assert tokenizer is not None
        runner.announce()
        engine = self.rollout_engine or LocalEngine(runner, tokenizer, self.accelerator)
        is_on_policy = self.rollout_shape.is_on_policy
        return EpisodeSampler(engine, tokenizer, runner, self.reference, critic, self.args, is_on_policy)
