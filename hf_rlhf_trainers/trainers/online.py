"""Training on what the model itself writes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice, repeat
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainerCallback, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from ..data.batches import TokenBatch
from ..data.chat.calls import CallReader
from ..data.chat.messages import message
from ..data.chat.rendering import ChatRenderer
from ..data.chat.replies import ReplyReader
from ..data.fields import Row
from ..data.processors.prompt import Prompt, PromptProcessor
from ..forward.hooks import overriding
from ..forward.readouts.language import LogProbs, TokenOutputs
from ..forward.runner import ModelRunner
from ..introspection import is_encoder_decoder, is_peft_model, unwrap_head
from ..kernels.cross_entropy import IGNORE_INDEX
from ..metrics.records import EvalRecord, mean_loss
from ..models.loading import VALUE_HEAD_CLASSES
from ..models.options import AdapterConfig
from ..rollouts.actor import Actor, Seeds
from ..rollouts.background import Caller
from ..rollouts.buffer import episode_rewards, outputs_where_advantaged, read_episodes, select_episodes
from ..rollouts.engines.base import RolloutEngine
from ..rollouts.rewards import Rewards
from ..rollouts.schedule import BatchPlan, SizedSchedule
from ..rollouts.tools import EnvironmentFactory, Tool, Toolbox
from ..rollouts.types import Advantages, Episode, Rollout, RolloutBatch, RolloutRequest, RolloutShape, Trajectory
from .arguments import OnlineArguments
from .base import BaseTrainer, Inputs, StepResult
from .components.checkpointer import CheckpointPart
from .components.critic import Critic, GivenModel
from .components.data_kinds import PromptPipeline
from .components.engine_setup import built_in_engine, check_sampling, request_settings, vllm_engine
from .components.episode_report import is_reward
from .components.episodes import EpisodeSampler
from .components.model_setup import ModelKind, ModelSource, PolicyKind
from .components.rollout_manager import RolloutManager
from .components.token_budget import EXAMPLES, Carried
from .validation import check_ranges


class OnlineTrainer(BaseTrainer[RolloutBatch, TokenOutputs]):
    """The base class for a method that samples completions, has them rewarded, and trains on them.

    Subclass it and define `advantages(rollout)` and `loss(batch, policy)`. The latter gets a `RolloutBatch` and
    `TokenOutputs`. The trainer samples a new rollout whenever the previous one is used up. It takes the arguments of
    `BaseTrainer`, except for `data_collator` and `compute_loss_func`, and those below.

    Args:
        train_dataset: Rows with a `prompt`, as text or messages. Their other columns are passed to the reward functions
            by name.
        compute_metrics: Gets the completions' tokens as `predictions`, padded with -100, and the rewards as
            `label_ids`.
        reward_funcs: A function `f(prompts, completions, **columns)` that returns one reward for each completion, a
            `RewardScorer`, or a classifier or its path. With a list of these, the reward is their weighted sum.
        reward_processing_classes: The classifiers' tokenizers, with one entry for each entry of `reward_funcs`.
        tools: Functions that the model may call. Each needs type hints and a docstring.
        environment_factory: A callable that makes an environment for each episode. The environment's `reset` starts the
            episode, its optional `get_reward` gives a reward, and its other public methods are tools. With a dict of
            factories, each row's column `environment` names the one to use.
        rollout_func: `f(prompts, trainer)`, which replaces the built-in sampling. It returns a dict with `prompt_ids`,
            `completion_ids` and `logprobs`, and optionally `env_mask` and any columns for the reward functions.
        value_model: A separate critic, for a trainer that sets `needs_values`: a `CriticModel`, a reward model or a
            name. By default, values come from a value head on the model.
        rollout_engine: A `RolloutEngine` that generates the completions. By default the model itself does, or vLLM with
            `use_vllm`.

    Attributes:
        needs_rewards: Set it to False for a method without `reward_funcs` and `advantages`. Evaluation then reports its
            `loss`.
        needs_values: Set it to True to give the model a value head, and rollouts their `values`.
        rollout_shape: A `RolloutShape`. By default a rollout has one completion for each prompt, fills one optimizer
            step, and is trained on once.
        skips_equal_groups: Set it to True if equal rewards give a group advantages of 0, and those give no gradient.
            Such episodes then skip the forward pass, and `loss` gets their `old_logprobs` as `logprobs`.
    """

    arguments_class = OnlineArguments
    supported_options = ()
    pipeline_class = PromptPipeline
    rollout_manager_class, toolbox_class = RolloutManager, Toolbox
    needs_rewards, needs_values, skips_equal_groups, rollout_shape = True, False, False, RolloutShape()

    args: OnlineArguments
    data_pipeline: PromptPipeline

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
        reward_processing_classes: object = None,
        tools: Sequence[Tool] | None = None,
        environment_factory: EnvironmentFactory | Mapping[str, EnvironmentFactory] | None = None,
        rollout_func: Callable[..., Row] | None = None,
    ) -> None:
        if data_collator is not None:
            raise ValueError(f"{type(self).__name__} makes its own batches from prompts, so leave out data_collator.")
        if value_model is not None and not self.needs_values:
            raise ValueError(f"{type(self).__name__} has no critic, so leave out value_model.")
        if model_init is not None and isinstance(value_model, nn.Module):
            raise ValueError(
                "With model_init, pass the value_model's name and not a loaded model, so that every run can start "
                "from fresh weights."
            )
        if rollout_func is not None and (tools or environment_factory):
            raise ValueError(
                "rollout_func cannot be combined with tools or environment_factory. It generates whole episodes, so "
                "call any tools and environments inside it."
            )
        if train_dataset is None and environment_factory is not None and getattr(args, "max_steps", 0) > 0:
            if isinstance(environment_factory, Mapping):
                raise ValueError(
                    "With several environments, pass a train_dataset whose column `environment` names one."
                )
            train_dataset = EndlessPrompts()
        self._reward_funcs, self._reward_tokenizers = reward_funcs, reward_processing_classes
        self._tools, self._environment_factory, self._rollout_func = tools, environment_factory, rollout_func
        self._value_model, self.rollout_engine = value_model, rollout_engine
        self._sampler: EpisodeSampler | None = None
        data = (data_collator, train_dataset, eval_dataset, processing_class)
        hooks = (model_init, compute_loss_func, compute_metrics, callbacks)
        rest = (optimizers, optimizer_cls_and_kwargs, preprocess_logits_for_metrics)
        super().__init__(model, args, *data, *hooks, *rest, ref_model=ref_model, peft_config=peft_config)

    def advantages(self, rollout: Rollout) -> Tensor | Advantages:
        """Return the advantage of each sampled token, [episodes, tokens] like `rollout.loss_mask`.

        It is called once for each rollout, with the episodes of all processes. Return `Advantages` to add returns,
        weights or metrics.
        """
        if self.needs_rewards:
            raise NotImplementedError(
                f"{type(self).__name__} must define advantages(rollout) and return a tensor from it."
            )
        return torch.zeros_like(rollout.logprobs)

    def play(self, actor: Actor, prompts: Sequence[Prompt], seeds: Seeds) -> list[Episode]:
        """One episode for each of this process's prompts. Every process must call the `actor`, if only with none."""
        return actor(prompts, seeds)

    def values(self, batch: RolloutBatch, policy: TokenOutputs) -> Tensor:
        """Return the critic's current values, [episodes, tokens], with a gradient.

        Call it inside `loss`, in a trainer that sets `needs_values`.
        """
        assert self.critic is not None, "Set needs_values = True."
        return self.critic.values(self.model, batch, policy)

    def sample(self, prompt_ids: Sequence[Sequence[int]], max_new_tokens: int | None = None) -> list[Trajectory]:
        """Generate one turn for each list of token ids, with the run's engine and sampling options.

        Call it inside a `rollout_func`.
        """
        if self._sampler is None:
            raise RuntimeError(
                "sample can be called only inside a rollout_func. Elsewhere, use predict or the model's generate."
            )
        return self._sampler.sample(prompt_ids, max_new_tokens)

    def method_state(self) -> dict[str, object]:
        """Return your method's own state as a dict for JSON, without the key `metrics`. It is saved in checkpoints."""
        return {}

    def load_method_state(self, state: Mapping[str, Any]) -> None:
        """Restore the state that `method_state` returned. A new run gets an empty dict."""

    @property
    def model_kind(self) -> ModelKind:
        return PolicyKind(VALUE_HEAD_CLASSES if self.needs_values else None)

    @property
    def is_on_policy(self) -> bool:
        """Whether every update is of the very policy that sampled, so that its probability ratios are 1."""
        return self.rollout_shape.is_on_policy

    def configure_method(self) -> None:
        args, shape = self.args, self.rollout_shape
        vars(self).setdefault("num_generations", shape.group_size)  # A `rollout_func` for TRL may read it.
        check_sampling(args, has_engine=self.rollout_engine is not None)
        check_ranges(args, not_negative=("num_logged_completions", "num_completions_to_print"))
        check_ranges(args, positive=("reward_timeout", "tool_timeout", "max_concurrent_tool_calls"))
        check_ranges(args, not_negative=["max_tool_calling_iterations"])
        check_ranges(args, positive=["ref_model_sync_steps"], shares=["ref_model_mixup_alpha"])
        if args.train_sampling_strategy not in ("random", "sequential"):
            raise ValueError(
                "train_sampling_strategy must be random or sequential in a trainer that samples completions, since "
                "it sorts the prompts of each rollout itself."
            )
        if "inputs" in args.include_for_metrics:
            raise ValueError(
                "include_for_metrics cannot hold 'inputs' in this trainer, since a batch of prompts is not a tensor."
            )
        if args.auto_find_batch_size and shape.group_size > 1:
            name = type(self).__name__
            raise ValueError(
                f"{name} does not support auto_find_batch_size, since a smaller batch could split a prompt's group of "
                "completions between rollouts. Set the batch size yourself."
            )
        check_ranges(shape, positive=("group_size", "mini_batches", "epochs"))
        self.check_rollout_size()

    def check_rollout_size(self) -> None:
        """Raise unless a rollout holds whole groups."""
        args, shape = self.args, self.rollout_shape
        step_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
        if step_size * shape.mini_batches % shape.group_size:
            raise ValueError(
                f"A rollout has {step_size * shape.mini_batches} completions (batch size x accumulation x processes x "
                f"num_mini_batches), which must be a multiple of num_generations={shape.group_size}."
            )

    def create_parts(self) -> list[CheckpointPart]:
        args, caller, self._toolbox = self.args, Caller(), None
        if self._tools or self._environment_factory is not None:
            limits = (args.tool_timeout, args.max_concurrent_tool_calls)
            warn = partial(self.warning_once, in_any_process=True)
            self._toolbox = self.toolbox_class(self._tools, self._environment_factory, caller, *limits, warn)
        self.data_pipeline.needs_prompt = self._environment_factory is None
        environments = () if self._toolbox is None else self._toolbox.rewarding_classes
        rewards = self.create_rewards(self._reward_funcs, self._reward_tokenizers, environments, caller)
        if self.needs_rewards and not rewards.names:
            raise ValueError(
                "Pass reward_funcs: a function f(prompts, completions), a RewardScorer or a reward model's path."
            )
        state = (self.method_state, self.load_method_state)
        self.rollout_manager = self.rollout_manager_class(args, rewards, *state, self.warning_once)
        self.load_method_state({})
        if self.needs_values:
            self.critic = Critic(self._value_model, self.args, self.parallel, self.warning_once)
        return [self.rollout_manager, *filter(None, [self.critic])]

    def create_rewards(
        self, reward_funcs: object, tokenizers: object, environment_classes: Sequence[type], caller: Caller
    ) -> Rewards:
        """What scores episodes, given the constructor's arguments and the environments that have a `get_reward`."""
        args = self.args
        return Rewards(
            reward_funcs, args.reward_weights, args.device, caller, tokenizers, environment_classes, args.reward_timeout
        )

    def finish_setup(self) -> None:
        super().finish_setup()
        args, model = self.args, self.model
        if (tokenizer := self.data_pipeline.tokenizer_for(model)) is None:
            raise ValueError("The trainer needs a tokenizer to decode completions. Pass it as processing_class.")
        if self._toolbox is not None and is_encoder_decoder(model):
            raise ValueError("Tools and environments need a decoder-only model.")
        if self._toolbox is not None and self._toolbox.has_tools:
            CallReader(ChatRenderer(tokenizer), ReplyReader(tokenizer))  # It raises now if calls could not be read.
        if args.use_vllm:
            self.rollout_engine = vllm_engine(args, model, tokenizer, partial(self.warning_once, in_any_process=True))
        if args.sync_ref_model:
            if self.reference is None or self.reference.is_given or is_peft_model(unwrap_head(model)):
                raise ValueError(
                    "sync_ref_model updates the trainer's own frozen copy of the model, so it needs a KL term (in "
                    "GRPO, beta above 0), no ref_model and no adapter."
                )
            self.add_callback(self.reference.synced(args.ref_model_sync_steps, args.ref_model_mixup_alpha))

    def readout(self) -> LogProbs:
        return LogProbs(self.args.temperature, entropy_gradient=self.has_custom_loss)

    def read_batch(self, inputs: Mapping[str, Any]) -> RolloutBatch:
        return read_episodes(inputs, is_encoder_decoder(self.model), self.loss_columns)

    def token_outputs(self, batch: TokenBatch) -> TokenOutputs:
        assert isinstance(batch, RolloutBatch)
        if not self.skips_equal_groups:
            return super().token_outputs(batch)
        return outputs_where_advantaged(batch, super().token_outputs)

    def collate_examples(self, examples: list[int]) -> Inputs:
        return select_episodes(self.rollout_manager.tensors, examples, is_encoder_decoder(self.model))

    def get_train_dataloader(self) -> DataLoader:
        """A loader of plans, each of which `get_batch_samples` turns into a batch of episodes."""
        if self.train_dataset is None:
            hint = ", or max_steps if the environment gives the prompts" if self._environment_factory else ""
            raise ValueError(f"Trainer: training requires a train_dataset{hint}.")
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
        plans = list(islice(epoch_iterator, num_batches))
        self.throughput.start()
        self.restore_random_state()  # Reward functions may draw from it.
        for plan in plans:
            if plan.starts_rollout or not manager.tensors:  # Another library's checkpoint holds none.
                self.roll_out(plan)
            examples = {} if self.token_budget is None else {EXAMPLES: Carried(plan.episodes)}
            batches.append(manager.batch(plan, encoder_decoder) | examples)
        self.metric_tracker.add({name: torch.tensor(value) for name, value in manager.metrics.items()})
        return super().get_batch_samples(iter(batches), len(batches), device)

    def roll_out(self, plan: BatchPlan) -> list[Episode]:
        """Make the rollout that `plan` starts the pending one, and return all processes' episodes."""
        manager, group_size = self.rollout_manager, self.rollout_shape.group_size
        sampler = self._new_sampler(self.model_wrapped, self.critic)
        with self.compute_loss_context_manager(), overriding(self, _sampler=sampler):
            episodes = manager.sample(plan.prompts, group_size, self.state, sampler, self.skips_equal_groups)
        if self.needs_rewards:
            manager.watch_signal(episodes, group_size)
        manager.store(episodes, self.state.global_step, *self._tabulate(episodes))
        return episodes

    def request_settings(self) -> RolloutRequest:
        """What every request of a rollout is like."""
        return request_settings(self.args, self.model, self._processor().records.tokenizer)

    def default_engine(self, runner: ModelRunner, reader: ReplyReader, settings: RolloutRequest) -> RolloutEngine:
        """What samples a rollout or an evaluation if there is no `rollout_engine`."""
        size = self.get_total_train_batch_size(self.args) * self.rollout_shape.mini_batches // self.args.world_size
        return built_in_engine(self.args, runner, reader, self.accelerator, settings, size)

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train as `BaseTrainer` does. If checkpoints are uploaded, the file of completions is hidden meanwhile."""
        with self.rollout_manager.report.hiding_file(self.args) if self.args.push_to_hub else nullcontext():
            return super().train(*args, **kwargs)

    def push_to_hub(
        self, commit_message: str | None = "End of training", blocking: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        """Upload as `Trainer` does, but without the file of completions, which holds the dataset's rows."""
        with self.rollout_manager.report.hiding_file(self.args, for_good=not blocking):
            return super().push_to_hub(commit_message, blocking, *args, **kwargs)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log as `BaseTrainer` does. The summary of a run starts with its last rollout's rewards."""
        manager = self.rollout_manager
        if "loss" in logs and self.args.log_completions:
            manager.report.print_table()
        if "train_loss" in logs:
            rewards = {f"final_{name}": each for name, each in manager.metrics.items() if is_reward(name)}
            logs.update(rewards | {name: logs.pop(name) for name in list(logs)})
        super().log(logs, start_time)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """Run the stock loop, with one sampler for all its batches."""
        with overriding(self, _sampler=None):
            try:
                return super().evaluation_loop(*args, **kwargs)
            finally:
                if self._sampler is not None:
                    self._sampler.engine.sleep()

    def evaluate_batch(
        self, model: nn.Module, inputs: Inputs, loss_only: bool, ignore_keys: list[str] | None = None
    ) -> StepResult:
        """Return the batch's loss, its completions [rows, length] filled with -100, and their rewards.

        The loss is minus the mean reward, if the trainer `needs_rewards`.
        """
        episodes = self.evaluation_episodes(model, inputs["prompts"])
        rewards = episode_rewards(episodes).float().to(self.args.device)
        loss: Tensor | None = -rewards.nanmean()
        if not self.needs_rewards:
            loss = super().evaluate_batch(model, self.evaluation_inputs(episodes)[0], loss_only=True)[0]
        if loss_only:
            return loss, None, None
        ids = pad_sequence([torch.tensor(each.trajectory.token_ids) for each in episodes], True, IGNORE_INDEX)
        return loss, ids.to(rewards.device), rewards

    def evaluation_episodes(self, model: nn.Module, prompts: Sequence[Prompt]) -> list[Episode]:
        """A rewarded episode for each of this process's prompts in an evaluated batch. They enter `eval_records`."""
        done = len(self.eval_records.records)
        if self._sampler is None or not done:
            self._sampler = self._new_sampler(model, None)
            self._sampler.sync()
        # The same random numbers in every evaluation, so that two of them differ by the policy alone.
        first, sampler = done + self.args.process_index * len(prompts), self._sampler
        seeds = [[self.args.seed, 0, first + row, 1] for row in range(len(prompts))]
        with self.compute_loss_context_manager():
            episodes = sampler.repeating_if_stale(lambda: sampler.measure(sampler.play(prompts, seeds)))
        self.rollout_manager.reward(episodes, sampler, self.state)
        self.eval_records.add(episode=episodes)
        return episodes

    def evaluation_inputs(self, episodes: list[Episode]) -> tuple[Inputs, dict[str, float]]:
        """These episodes as a batch for `compute_loss`, and the metrics of their rollout with all other processes'."""
        tensors, metrics = self._tabulate(gather_object(episodes))
        own = [self.args.process_index * len(episodes) + row for row in range(len(episodes))]
        return self.prepare_inputs(select_episodes(tensors, own, is_encoder_decoder(self.model))), metrics

    def summarize(self, records: list[EvalRecord]) -> dict[str, float | None]:
        metrics = self.rollout_manager.report.metrics([record["episode"] for record in records])
        return {"loss": -metrics.get("reward", math.nan) if self.needs_rewards else mean_loss(records), **metrics}

    def prediction_row(self, record: EvalRecord) -> Mapping[str, object]:
        return self.rollout_manager.report.describe(record["episode"])

    def _tabulate(self, episodes: list[Episode]) -> tuple[dict[str, Tensor], dict[str, float]]:
        encoder_decoder = is_encoder_decoder(self.model)
        return self.rollout_manager.tabulate(episodes, encoder_decoder, self.loss_columns, self.advantages)

    def _processor(self) -> PromptProcessor:
        return self.data_pipeline.processor(self.model, "train", is_file=False)

    def _new_sampler(self, model: nn.Module, critic: Critic | None) -> EpisodeSampler:
        args, runner = self.args, self.runner_for(model)
        runner.announce()
        processor, settings, rollout_func = self._processor(), self.request_settings(), self._rollout_func
        reader = ReplyReader(processor.records.tokenizer)
        actor = Actor(
            self.rollout_engine or self.default_engine(runner, reader, settings),
            runner.model,
            args.device,
            processor,
            reader,
            settings,
            batch_size=args.per_device_rollout_batch_size,
            toolbox=self._toolbox,
            max_tool_turns=args.max_tool_calling_iterations,
            rollout_func=None if rollout_func is None else lambda prompts: rollout_func(prompts, self),
        )
        return EpisodeSampler(actor, self.play, runner, self.reference, critic, args, self.is_on_policy)


class EndlessPrompts(IterableDataset):
    """The rows of a run whose environment gives the prompts."""

    def __iter__(self) -> Iterator[Row]:
        return repeat({"prompt": [message("user", "")]})
